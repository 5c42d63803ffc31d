//! Reads what `--data` names: a file of arrays, or a function that makes the data.

use std::collections::BTreeMap;
use std::io::Read;
use std::path::{Path, PathBuf};

use gpud_client::Fault;

use crate::context::python::split_model;

/// One `name=value`.
pub type Argument = (String, String);

pub fn argument(text: &str) -> Result<Argument, &'static str> {
    match text.split_once('=') {
        // Flags are spelled with hyphens, so people write these that way too.
        Some((name, value)) if !name.trim().is_empty() => {
            Ok((name.trim().replace('-', "_"), value.into()))
        }
        _ => Err("write name=value"),
    }
}

pub fn arguments(given: &[Argument]) -> BTreeMap<String, String> {
    given.iter().cloned().collect()
}

/// The directory of a source file, from which it imports its neighbours as under `python FILE`.
pub fn import_path(file: &Path) -> Vec<String> {
    let file = std::fs::canonicalize(file).ok().filter(|file| file.is_file());
    file.and_then(|file| Some(file.parent()?.to_str()?.to_owned())).into_iter().collect()
}

/// The file, and the function in it if it is Python source.
pub fn split(data: &Path) -> Result<(PathBuf, Option<String>), Fault> {
    if let Some(text) = data.to_str() {
        let (file, entry) = split_model(text);
        if file != data {
            return Ok((file.into(), Some(entry.into())));
        }
    }
    if suffix(data) == "py" {
        return Ok((data.into(), Some("data".into())));
    }
    refuse_other_formats(data)?;
    Ok((data.into(), None))
}

fn suffix(path: &Path) -> String {
    path.extension().unwrap_or_default().to_string_lossy().to_lowercase()
}

/// gpud has no readers of its own for these, so the error shows the lines that load each.
fn refuse_other_formats(path: &Path) -> Result<(), Fault> {
    let name = format!("{:?}", path.to_string_lossy());
    let table = |read: &str| {
        format!(
            "import pandas\ndef load():\n    table = pandas.{read}\n    \
             y = table.pop(\"label\")  # the column of targets\n    \
             return list(zip(table.to_numpy(\"float32\"), y))"
        )
    };
    let images = |folder: &str| {
        format!(
            "from torchvision import datasets, transforms as t\ndef load():\n    \
             steps = t.Compose([t.Resize((224, 224)), t.ToTensor()])\n    \
             return datasets.ImageFolder({folder}, steps)  # with a folder for each class"
        )
    };
    let (what, lines) = match suffix(path).as_str() {
        _ if path.is_dir() => ("a folder", images(&name)),
        _ if !path.is_file() || has_arrays(path) => return Ok(()),
        "csv" => ("a CSV file", table(&format!("read_csv({name})"))),
        "tsv" => ("a TSV file", table(&format!("read_table({name})"))),
        "parquet" | "pq" => ("a Parquet file", table(&format!("read_parquet({name})"))),
        "jsonl" => ("a file of JSON lines", table(&format!("read_json({name}, lines=True)"))),
        "xlsx" | "xls" => ("a spreadsheet", table(&format!("read_excel({name})"))),
        "jpg" | "jpeg" | "png" | "webp" | "bmp" | "gif" | "tif" | "tiff" => {
            ("an image", images("\"FOLDER\""))
        }
        _ => return Ok(()),
    };
    Err(Fault::invalid(
        format!("{} is {what}, and gpud itself reads only arrays", path.display()),
        format!("put this in data.py, and give --data data.py:load\n{lines}"),
    ))
}

/// Whether it begins as an .npz, .npy or safetensors file does, whatever its name.
fn has_arrays(path: &Path) -> bool {
    let mut start = Vec::new();
    let _ = std::fs::File::open(path).and_then(|file| file.take(9).read_to_end(&mut start));
    let is_npz = start.starts_with(b"PK") && suffix(path) != "xlsx";
    is_npz || start.starts_with(b"\x93NUMPY") || start.get(6..) == Some(b"\0\0{")
}
