//! `gpud kernel install` and `uninstall`, which write and remove a Jupyter kernelspec.

use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::{env, fs};

use gpud_client::Fault;
use serde_json::{Value, json};

use crate::context::python::interpreter;
use crate::output::render::say;

/// The one that the wheel ships.
const SPEC: &str = include_str!("../../../wheel-data/data/share/jupyter/kernels/gpud/kernel.json");
const FILE: &str = "kernel.json";
/// The key in a kernelspec's metadata that says who wrote it.
const MARK: &str = "written_by";
const WRITER: &str = "gpud kernel install";
/// Prints the modules that the kernel needs and the interpreter lacks.
const FIND_MISSING: &str = "from importlib.util import find_spec
print(*(name for name in ('ipykernel', 'gpud_kernel') if not find_spec(name)))";

#[derive(clap::Subcommand)]
pub enum Action {
    /// Offer this environment's gpud kernel to any Jupyter installation
    #[command(after_long_help = details!("kernel-install"))]
    Install(InstallOptions),
    /// Remove a kernel that `gpud kernel install` registered
    #[command(after_long_help = details!("kernel-uninstall"))]
    Uninstall(Place),
}

#[derive(clap::Args)]
pub struct Place {
    /// The kernel's name
    #[arg(long, default_value = "gpud")]
    name: String,
    /// For the Jupyter that is installed in this environment [default: for you, in any]
    #[arg(long, value_name = "DIR")]
    prefix: Option<PathBuf>,
    /// For every user of this machine
    #[arg(long, conflicts_with = "prefix")]
    system: bool,
}

#[derive(clap::Args)]
pub struct InstallOptions {
    #[command(flatten)]
    place: Place,
    /// What the list of kernels shows [default: Python (NAME)]
    #[arg(long, value_name = "TEXT")]
    display_name: Option<String>,
    /// The memory that a notebook reserves once it uses its GPU, which is also its limit
    #[arg(long, value_name = "SIZE")]
    memory: Option<String>,
    /// cpu, cuda, cuda:N or a GPU's UUID [default: the GPU with the most room, or cpu]
    #[arg(long)]
    device: Option<String>,
    /// Come back from a crash at a snapshot that is renewed this often, such as 5m or 0
    #[arg(long, value_name = "DURATION")]
    recover: Option<String>,
    /// The interpreter that runs notebooks [default: the one that gpud is installed for]
    #[arg(long, value_name = "PATH")]
    python: Option<PathBuf>,
}

pub fn run(action: Action) -> Result<ExitCode, Fault> {
    match action {
        Action::Install(options) => install(options),
        Action::Uninstall(place) => uninstall(&place),
    }
    .map(|()| ExitCode::SUCCESS)
}

fn install(options: InstallOptions) -> Result<(), Fault> {
    let InstallOptions { place, display_name, memory, device, recover, python } = options;
    gpud_daemon::check_options(memory.as_deref(), device.as_deref())?;
    recover.as_deref().map(gpud_client::units::parse_duration).transpose()?;
    let folder = place.folder()?;
    is_ours(&folder, "choose another name with --name")?;
    let python = interpreter(python.as_deref())?;
    check_interpreter(&python)?;

    let mut spec: Value =
        serde_json::from_str(SPEC).map_err(|e| Fault::system("read a spec", e))?;
    spec["argv"][0] = json!(python);
    for (flag, value) in [("--memory", memory), ("--device", device), ("--recover", recover)] {
        if let Some((argv, value)) = spec["argv"].as_array_mut().zip(value) {
            argv.extend([json!(flag), json!(value)]);
        }
    }
    let shown = display_name.unwrap_or(format!("Python ({})", place.name));
    spec["display_name"] = json!(shown);
    spec["metadata"][MARK] = json!(WRITER);
    write(&folder, &spec).map_err(|error| cannot("write", &folder, error))?;
    say(format!("the kernel {shown:?} is installed in {}", folder.display()));
    Ok(())
}

fn uninstall(place: &Place) -> Result<(), Fault> {
    let folder = place.folder()?;
    if !is_ours(&folder, "`jupyter kernelspec remove NAME` removes any kernel")? {
        let hint = "give the --name, --prefix or --system with which it was installed";
        return Err(Fault::not_found(format!("there is no kernel in {}", folder.display()), hint));
    }
    fs::remove_file(folder.join(FILE)).map_err(|error| cannot("remove", &folder, error))?;
    // It stays if someone has added files of their own, such as a logo.
    let _ = fs::remove_dir(&folder);
    say(format!("the kernel in {} is removed", folder.display()));
    Ok(())
}

impl Place {
    /// Where Jupyter looks for this kernel.
    fn folder(&self) -> Result<PathBuf, Fault> {
        let is_allowed = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
        if !self.name.chars().all(is_allowed) || self.name.chars().all(|c| c == '.') {
            let message = format!("{:?} cannot be a kernel's name", self.name);
            let hint = "use ASCII letters, digits and ._- only; --display-name takes any text";
            return Err(Fault::invalid(message, hint));
        }
        let set = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        let data = match &self.prefix {
            Some(prefix) => Some(prefix.join("share/jupyter")),
            None if self.system => Some("/usr/local/share/jupyter".into()),
            None => set("JUPYTER_DATA_DIR").or_else(|| {
                let home = || Some(env::home_dir()?.join(".local/share"));
                Some(set("XDG_DATA_HOME").or_else(home)?.join("jupyter"))
            }),
        };
        let data = data.ok_or_else(|| Fault::precondition("you have no home", "give --prefix"))?;
        // Jupyter's names are in lower case.
        Ok(data.join("kernels").join(self.name.to_lowercase()))
    }
}

/// Whether there is a kernelspec of this command's. Anyone else's is an error.
fn is_ours(folder: &Path, hint: &str) -> Result<bool, Fault> {
    let text = match fs::read(folder.join(FILE)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(false),
        text => text.map_err(|error| cannot("read", folder, error))?,
    };
    if serde_json::from_slice::<Value>(&text).is_ok_and(|spec| spec["metadata"][MARK] == WRITER) {
        return Ok(true);
    }
    let message = format!("the kernel in {} was not written by `{WRITER}`", folder.display());
    Err(Fault::precondition(message, hint))
}

fn check_interpreter(python: &str) -> Result<(), Fault> {
    let hint = format!(
        "run `{python} -m pip install 'PATH[kernel]'` with the path of gpud's wheel or source, or give another --python"
    );
    // From elsewhere, so that the present directory's modules do not count.
    let output = Command::new(python).args(["-c", FIND_MISSING]).current_dir("/").output();
    let Some(output) = output.ok().filter(|output| output.status.success()) else {
        return Err(Fault::precondition(format!("{python} cannot be run as Python"), hint));
    };
    match String::from_utf8_lossy(&output.stdout).lines().last().unwrap_or_default() {
        "" => Ok(()),
        names => {
            let message = format!("{python} lacks {}", names.replace(' ', " and "));
            Err(Fault::precondition(message, hint))
        }
    }
}

/// Jupyter never sees half of the file, and every user can read it.
fn write(folder: &Path, spec: &Value) -> io::Result<()> {
    fs::create_dir_all(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    writeln!(file, "{spec:#}")?;
    file.as_file().set_permissions(fs::Permissions::from_mode(0o644))?;
    file.persist(folder.join(FILE))?;
    Ok(())
}

fn cannot(verb: &str, folder: &Path, error: io::Error) -> Fault {
    let message = format!("cannot {verb} the kernel in {}: {error}", folder.display());
    Fault::precondition(message, "--system needs root; without it or --prefix the kernel is yours")
}
