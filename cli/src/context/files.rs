//! Uploads the files that a command names, and writes its results to files.

use std::fs::{self, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use gpud_client::{Client, Error, Fault, Handle, Session, Target};
use tempfile::NamedTempFile;

use crate::output::render::{self, say};

/// Turns arguments that are a path or an id into handles, for as long as one command runs.
pub struct Scratch {
    pub client: Client,
    /// It ends with this process, so an upload is never left behind.
    pub session: Session,
}

impl Scratch {
    /// Runs a command, and returns once its uploads have been released.
    pub async fn during(
        target: &Target,
        label: &str,
        command: impl AsyncFnOnce(&Self) -> Result<ExitCode, Fault>,
    ) -> Result<ExitCode, Fault> {
        let client = crate::context::admission::connect(target).await?;
        let scratch = Self { session: client.session(label).await?, client };
        let result = command(&scratch).await;
        let _ = scratch.session.close().await;
        result
    }

    pub async fn handle(&self, path_or_id: &Path) -> Result<Handle, Fault> {
        let digits = |id: &str| id.len() == 10 && id.chars().all(|c| c.is_ascii_hexdigit());
        let id = path_or_id.to_str().filter(|text| text.strip_prefix("h-").is_some_and(digits));
        Ok(match id.filter(|_| !path_or_id.exists()) {
            Some(id) => self.client.find_handle(id).await?,
            None => upload(&self.session, path_or_id).await?,
        })
    }
}

pub async fn upload(session: &Session, path: &Path) -> Result<Handle, Error> {
    match path == Path::new("-") {
        true => session.put("stdin", tokio::io::stdin()).await,
        false => session.put_file(path).await,
    }
}

/// Where a result is to go.
pub enum Destination {
    Stdout,
    /// A pipe or a device, which cannot be replaced.
    Stream(PathBuf),
    File(PathBuf),
}

impl Destination {
    /// Checks the path, so that a typo is found before the work and not after it.
    pub fn at(path: &Path, json: bool) -> Result<Self, Fault> {
        if path == Path::new("-") {
            let both = Fault::invalid("--json and `-o -` both use standard output", "name a file");
            return if json { Err(both) } else { Ok(Self::Stdout) };
        }
        let is_directory = path.is_dir() || path.as_os_str().as_encoded_bytes().ends_with(b"/");
        if is_directory {
            return Err(unwritable(path, ErrorKind::IsADirectory.into()));
        }
        if fs::metadata(path).is_ok_and(|meta| !meta.is_file()) {
            return Ok(Self::Stream(path.into()));
        }
        // A link is written through, as a shell would.
        let real = if path.is_symlink() { fs::canonicalize(path) } else { Ok(path.into()) };
        let checked = real.and_then(|real| draft(&real).map(|_| Self::File(real)));
        checked.map_err(|error| unwritable(path, error))
    }

    /// A file appears whole or not at all.
    pub async fn write(&self, handle: &Handle) -> Result<(), Fault> {
        let written = match self {
            Self::Stdout => handle.download(tokio::io::stdout()).await,
            Self::Stream(path) => {
                let stream = tokio::fs::File::options().write(true).open(path).await;
                handle.download(stream.map_err(|error| unwritable(path, error))?).await
            }
            Self::File(path) => {
                let failed = |error| unwritable(path, error);
                let (file, draft) = draft(path).map_err(failed)?.into_parts();
                let mut file = tokio::fs::File::from(file);
                handle.download(&mut file).await.map_err(|error| match error {
                    Error::Io { source, .. } => failed(source),
                    other => other.into(),
                })?;
                file.sync_all().await.map_err(failed)?;
                return draft.persist(path).map_err(|refusal| failed(refusal.error));
            }
        };
        match written {
            Err(Error::Io { source, .. }) if source.kind() == ErrorKind::BrokenPipe => Ok(()),
            other => Ok(other?),
        }
    }

    /// Writes the handle, and says so unless that would spoil the output.
    pub async fn deliver(&self, handle: &Handle, json: bool) -> Result<ExitCode, Fault> {
        self.write(handle).await?;
        let nbytes = handle.info().nbytes;
        match self {
            Self::File(path) | Self::Stream(path) if json => {
                let path = path.to_string_lossy();
                say(render::json(&serde_json::json!({"path": path, "nbytes": nbytes})))
            }
            Self::File(path) => {
                let path = render::plain(&path.to_string_lossy());
                say(format!("wrote {path} ({})", render::bytes(Some(nbytes))))
            }
            Self::Stream(_) | Self::Stdout => {}
        }
        Ok(ExitCode::SUCCESS)
    }
}

/// A temporary file beside `path`, which can be renamed over it.
fn draft(path: &Path) -> io::Result<NamedTempFile> {
    let directory = std::path::absolute(path)?.with_file_name("");
    // Checked first, since tempfile's error would name the temporary file and not the user's.
    rustix::fs::access(&directory, rustix::fs::Access::WRITE_OK)?;
    let mut builder = tempfile::Builder::new();
    let draft = builder.prefix(".gpud-").permissions(Permissions::from_mode(0o666));
    let draft = draft.tempfile_in(directory)?;
    if let Ok(old) = fs::metadata(path) {
        draft.as_file().set_permissions(old.permissions())?;
    }
    Ok(draft)
}

fn unwritable(path: &Path, error: io::Error) -> Fault {
    let hint = "name a file in a directory that exists, has room, and that you can write";
    Fault::precondition(format!("cannot write {}: {error}", path.display()), hint)
}

pub fn announce(handle: &Handle, json: bool) -> ExitCode {
    say(if json { render::json(handle.info()) } else { handle.id().into() });
    ExitCode::SUCCESS
}
