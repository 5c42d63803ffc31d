//! `gpud batch-size`: checks the flags, then executes the Python package's search.

use std::num::NonZeroU32;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, ExitCode};

use gpud_client::{Fault, units};

use crate::context::data::{self, Argument};
use crate::context::python::{interpreter, split_model};

const DTYPES: [&str; 8] =
    ["float32", "float16", "bfloat16", "float64", "int64", "int32", "uint8", "bool"];

/// It first takes the working directory off `sys.path`, so that no file there hides a library.
const PROGRAM: &str = r#"
import sys
sys.path[:] = filter(None, sys.path)
try:
    from gpud._sizing.command import main
except ImportError as error:
    sys.exit("error: %s cannot run gpud: %s\nhint: give --python the path of an interpreter "
             "that has this release of gpud, and torch" % (sys.executable, error))
main(sys.argv[1])
"#;

#[derive(clap::Args, serde::Serialize)]
#[command(group = clap::ArgGroup::new("example").required(true))]
pub struct Options {
    /// Python source, and the function in it that returns an nn.Module [default entry: build]
    #[arg(long, value_name = "FILE[:ENTRY]")]
    model: String,
    /// An argument for that function. It can be repeated
    #[arg(long, value_name = "NAME=VALUE", value_parser = data::argument)]
    arg: Vec<Argument>,
    /// One example's shape, without the batch: 3,256,256. Repeat it for each input
    #[arg(long, group = "example", value_name = "N,N,..", value_parser = shape)]
    shape: Vec<Shape>,
    /// The type of every input, or of each in turn; int64 for token ids [default: the model's]
    #[arg(long, conflicts_with_all = ["sample", "data"], ignore_case = true, value_parser = DTYPES)]
    dtype: Vec<String>,
    /// Instead of --shape, a function in the source that returns one example
    #[arg(long, group = "example", value_name = "FUNCTION")]
    sample: Option<String>,
    /// Instead of --shape, the data as for `gpud train`
    #[arg(long, group = "example", value_name = "FILE[:ENTRY]")]
    #[serde(skip)]
    data: Option<PathBuf>,
    /// An argument for the data's function. It can be repeated
    #[arg(long, value_name = "NAME=VALUE", value_parser = data::argument, requires = "data")]
    data_arg: Vec<Argument>,
    /// Processes that load the data's first batches
    #[arg(long, value_name = "N", requires = "data", value_parser = clap::value_parser!(u32).range(..=256))]
    workers: Option<u32>,
    /// The data's inputs, as for `gpud train`
    #[arg(long, value_name = "ARRAY|KEYS|N", requires = "data")]
    inputs: Option<String>,
    /// The data's targets, as for `gpud train`
    #[arg(long, value_name = "ARRAY|KEY", requires = "data")]
    targets: Option<String>,
    /// The budget, context included: 8GiB or 50% [default: what is free]
    #[arg(long, value_name = "SIZE")]
    memory: Option<String>,
    /// Try no batch larger than this
    #[arg(long, value_name = "N")]
    at_most: Option<NonZeroU32>,
    /// Only estimate the memory that a batch of N needs
    #[arg(long, value_name = "N", conflicts_with_all = ["memory", "at_most"])]
    estimate: Option<NonZeroU32>,
    /// Size a forward pass in eval mode, not a training step
    #[arg(long, conflicts_with_all = ["loss", "optimizer"])]
    inference: bool,
    /// cross-entropy, mse, bce, or a function in the source [default: the outputs' mean square]
    #[arg(long)]
    loss: Option<String>,
    /// sgd, adam, adamw, or a function of the parameters in the source [default: adam]
    #[arg(long)]
    optimizer: Option<String>,
    /// A function step(model, batch, optimizer) in the source that takes a whole step
    #[arg(long, value_name = "FUNCTION", conflicts_with_all = ["loss", "precision"])]
    step: Option<String>,
    /// The precision of the forward pass [default: fp32]
    #[arg(long, ignore_case = true, value_parser = ["fp32", "bf16", "fp16"])]
    precision: Option<String>,
    /// An interpreter with gpud and torch [default: the python3 beside gpud, else on PATH]
    #[arg(long, value_name = "PATH")]
    #[serde(skip)]
    python: Option<PathBuf>,
    /// cpu, cuda, cuda:N or a UUID [default: the GPU with the most free memory, or cpu]
    #[arg(long)]
    device: Option<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Clone, serde::Serialize)]
struct Shape(Vec<NonZeroU32>);

fn shape(text: &str) -> Result<Shape, &'static str> {
    let inner = text.trim().trim_matches(['(', ')', '[', ']']).trim_end_matches(',');
    let lengths: Result<_, _> = inner.split([',', 'x']).map(|n| n.trim().parse()).collect();
    lengths.map(Shape).map_err(|_| "give lengths of 1 or more, such as 3,256,256")
}

pub fn run(socket: Option<PathBuf>, options: Options) -> Result<ExitCode, Fault> {
    let python = interpreter(options.python.as_deref())?;
    if let Some(memory) = &options.memory {
        memory.parse::<units::Size>()?;
    }
    let (types, shapes) = (options.dtype.len(), options.shape.len());
    if types > 1 && types != shapes {
        let message = format!("there are {types} of --dtype and {shapes} of --shape");
        return Err(Fault::invalid(message, "give one --dtype for all inputs, or one for each"));
    }
    let (file, entry) = split_model(&options.model);
    let data = options.data.as_deref().map(data::split).transpose()?;
    let data = data.map(|(file, entry)| (file.to_string_lossy().into_owned(), entry));
    let request =
        serde_json::json!({ "file": file, "entry": entry, "data": data, "options": options });
    let mut command = Command::new(&python);
    command.args(["-c", PROGRAM, &request.to_string()]);
    command.envs(socket.map(|socket| ("GPUD_SOCKET", socket)));
    command.envs(std::env::current_exe().map(|binary| ("GPUD_BINARY", binary)));
    let error = command.exec();
    Err(Fault::invalid(
        format!("cannot run {python}: {error}"),
        "give --python the path of an interpreter that has gpud and torch",
    ))
}
