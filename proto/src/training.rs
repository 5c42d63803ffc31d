//! What clients and the daemon agree on about typed calls: the format that a file's name stands
//! for, and which requests the first release would misread.

use std::path::Path;

use crate::Fault;
use crate::v1::{self as pb, Format};

/// Suffixes that promise a format which gpud does not write.
const OTHER_FORMATS: &str = "7z arrow avro bmp bz2 db engine feather gguf gif gz h5 hdf hdf5 html \
    joblib jpeg jpg json jsonl keras mat md mlmodel mp3 mp4 msgpack nc ndjson ods onnx orc parquet \
    pb pdf pickle pkl png pq pt2 py rds sqlite svg tar tflite tfrecord tgz tif tiff toml tsv txt wav \
    webp xls xlsx xml xz yaml yml zarr zip zst";

/// What a file is to hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Content {
    /// A model's outputs.
    Predictions,
    /// Its state_dict.
    Weights,
    /// Its state_dict, and all else from which training resumes.
    Checkpoint,
}

impl Content {
    /// What an export holds.
    pub fn of_export(optimizer_state: bool) -> Self {
        if optimizer_state { Self::Checkpoint } else { Self::Weights }
    }

    fn formats(self) -> &'static [Format] {
        match self {
            Self::Predictions => {
                &[Format::Npy, Format::Npz, Format::Safetensors, Format::Pt, Format::Csv]
            }
            Self::Weights => &[Format::Safetensors, Format::Pt, Format::Npz],
            Self::Checkpoint => &[Format::Safetensors, Format::Pt],
        }
    }

    /// Refuses a format that cannot hold this.
    pub fn check(self, format: i32) -> Result<Format, Fault> {
        match Format::try_from(format) {
            Ok(known) if known == Format::Unspecified || self.formats().contains(&known) => {
                Ok(known)
            }
            Ok(known) => Err(self.refusal(&format!("as .{known}"))),
            Err(_) => Err(self.refusal(&format!("in format {format}"))),
        }
    }

    /// The format that a file's name promises, which is unspecified if it promises none.
    pub fn format_of(self, path: &Path) -> Result<Format, Fault> {
        let suffix = path.extension().unwrap_or_default().to_string_lossy().to_lowercase();
        let name = if suffix == "pth" { "pt" } else { &suffix };
        match Format::from_str_name(&format!("FORMAT_{}", name.to_uppercase())) {
            Some(format) => self.check(format.into()),
            None if OTHER_FORMATS.split(' ').any(|other| other == suffix) => {
                Err(self.refusal(&format!("as .{suffix}")))
            }
            None => Ok(Format::Unspecified),
        }
    }

    fn refusal(self, how: &str) -> Fault {
        let what = match self {
            Self::Predictions => "predictions",
            Self::Weights => "weights",
            Self::Checkpoint => "a checkpoint",
        };
        let suffixes: Vec<_> = self.formats().iter().map(|format| format!(".{format}")).collect();
        let hint = format!("use one of {}", suffixes.join(", "));
        Fault::invalid(format!("gpud cannot write {what} {how}"), hint)
    }
}

/// A request that a daemon or a worker of the first release may get. Those ignore fields that they
/// do not know, and would do something else than was asked.
pub trait Request {
    /// Whether it uses anything that `Daemon.knows_recipes` stands for.
    fn needs_recipes(&self) -> bool;
}

impl<T: Request> Request for Option<T> {
    fn needs_recipes(&self) -> bool {
        self.as_ref().is_some_and(T::needs_recipes)
    }
}

impl Request for pb::Model {
    fn needs_recipes(&self) -> bool {
        !self.args.is_empty() || self.partial_weights
    }
}

impl Request for pb::Data {
    fn needs_recipes(&self) -> bool {
        self.function.is_some()
    }
}

impl Request for pb::TrainRequest {
    fn needs_recipes(&self) -> bool {
        self.data.needs_recipes()
            || self.validation.needs_recipes()
            || self.recipe.as_ref().is_some_and(|recipe| *recipe != pb::Recipe::default())
    }
}

impl Request for pb::EvaluateRequest {
    fn needs_recipes(&self) -> bool {
        self.data.needs_recipes() || !self.metrics.is_empty()
    }
}

impl Request for pb::PredictRequest {
    fn needs_recipes(&self) -> bool {
        self.data.needs_recipes() || !matches!(self.format(), Format::Unspecified | Format::Npy)
    }
}

impl Request for pb::ExportRequest {
    fn needs_recipes(&self) -> bool {
        !matches!(self.format(), Format::Unspecified | Format::Safetensors)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_gives_its_format_or_none_or_is_refused() {
        let of = |content: Content, name: &str| content.format_of(Path::new(name)).ok();
        assert_eq!(of(Content::Predictions, "a.b/My preds.CSV"), Some(Format::Csv));
        assert_eq!(of(Content::Checkpoint, "last.pth"), Some(Format::Pt));
        for name in ["-", "/dev/fd/3", "a.csv/weights", "lr0.01", "run.v2", ".pt"] {
            assert_eq!(of(Content::Weights, name), Some(Format::Unspecified), "{name}");
        }
        for name in ["w.csv", "w.npy", "w.onnx", "w.pt.gz", "w.7z", "w.JPEG"] {
            assert_eq!(of(Content::Weights, name), None, "{name}");
        }
        assert_eq!(of(Content::Checkpoint, "last.npz"), None);
    }
}
