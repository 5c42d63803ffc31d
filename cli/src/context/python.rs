//! Reads the arguments that name Python code: `--model` and `--python`.

use std::path::Path;

use gpud_client::Fault;
use gpud_wire::paths;

use crate::context::process::own_path;

/// The file and the entry of `model.py:build`. A path may have colons of its own.
pub fn split_model(model: &str) -> (&Path, &str) {
    let is_name =
        |entry: &str| !entry.is_empty() && entry.chars().all(|c| c.is_alphanumeric() || c == '_');
    match model.rsplit_once(':') {
        Some((file, entry)) if is_name(entry) && !Path::new(model).exists() => {
            (Path::new(file), entry)
        }
        _ => (Path::new(model), "build"),
    }
}

pub fn interpreter(given: Option<&Path>) -> Result<String, Fault> {
    let found = given.map_or_else(|| paths::default_python(&own_path()), paths::find_program);
    found.map(|python| python.to_string_lossy().into()).ok_or_else(|| {
        Fault::invalid(
            format!("there is no interpreter {}", given.unwrap_or(Path::new("python3")).display()),
            "give --python the path of one that has gpud, torch and numpy",
        )
    })
}
