//! Writes a command's result to where `-o` says.

use std::fs::{self, Permissions};
use std::io::{self, ErrorKind};
use std::os::fd::{BorrowedFd, OwnedFd, RawFd};
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use gpud_client::training::Content;
use gpud_client::v1::Format;
use gpud_client::{Error, Fault, Handle};
use rustix::fs::{Access, OFlags};
use rustix::io::{Errno, FdFlags};
use tempfile::NamedTempFile;

use crate::output::render::{self, say};

/// As many as Linux follows.
const MOST_LINKS: usize = 40;

/// Where a result is to go.
pub enum Destination {
    Stdout,
    /// One that this process was started with, such as `/dev/stderr` or `/dev/fd/3`. It is written
    /// as the shell opened it, so `>>` appends.
    Descriptor(PathBuf, OwnedFd),
    /// A pipe, a device or another process's descriptor, which cannot be replaced.
    Stream(PathBuf),
    File(PathBuf),
}

impl Destination {
    /// Checks the path, so that a typo is found before the work and not after it.
    pub fn at(path: &Path, json: bool) -> Result<Self, Fault> {
        match Self::find(path).map_err(|error| unwritable(path, error))? {
            Self::Stdout if json => {
                let message =
                    format!("--json and `-o {}` both use standard output", path.display());
                Err(Fault::invalid(message, "name a file"))
            }
            found => Ok(found),
        }
    }

    fn find(path: &Path) -> io::Result<Self> {
        if path == Path::new("-") {
            return Ok(Self::Stdout);
        }
        if path.is_dir() || path.as_os_str().as_encoded_bytes().ends_with(b"/") {
            return Err(ErrorKind::IsADirectory.into());
        }
        // A link is written through, as a shell would.
        let mut real = path.to_owned();
        for _ in 0..MOST_LINKS {
            match own_descriptor(&real) {
                Some(1) => return Ok(Self::Stdout),
                Some(number) => return Ok(Self::Descriptor(path.into(), inherited(number)?)),
                None if descriptor(&real).is_some() => {
                    // The link's own mode says whether it is open for writing.
                    let is_readonly = fs::symlink_metadata(&real)?.permissions().readonly();
                    return if is_readonly {
                        Err(Errno::BADF.into())
                    } else {
                        Ok(Self::Stream(path.into()))
                    };
                }
                None if real.is_symlink() => real = real.with_file_name("").join(real.read_link()?),
                None if fs::metadata(path).is_ok_and(|meta| !meta.is_file()) => {
                    rustix::fs::access(path, Access::WRITE_OK)?;
                    return Ok(Self::Stream(path.into()));
                }
                None => return draft(&real).map(|_| Self::File(real)),
            }
        }
        Err(Errno::LOOP.into())
    }

    /// A file appears whole or not at all.
    async fn write(&self, handle: &Handle) -> Result<(), Fault> {
        let written = match self {
            Self::Stdout => handle.download(tokio::io::stdout()).await,
            Self::Descriptor(path, fd) => {
                let file = fs::File::from(fd.try_clone().map_err(|error| unwritable(path, error))?);
                handle.download(tokio::fs::File::from(file)).await
            }
            Self::Stream(path) => {
                let stream =
                    tokio::fs::File::options().write(true).append(path.is_file()).open(path).await;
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
            Self::File(path) | Self::Stream(path) | Self::Descriptor(path, _) if json => {
                let path = path.to_string_lossy();
                say(render::json(&serde_json::json!({"path": path, "nbytes": nbytes})))
            }
            Self::File(path) => {
                let path = render::plain(&path.to_string_lossy());
                say(format!("wrote {path} ({})", render::bytes(Some(nbytes))))
            }
            Self::Stream(_) | Self::Descriptor(..) | Self::Stdout => {}
        }
        Ok(ExitCode::SUCCESS)
    }
}

/// Refuses to copy predictions or weights that gpud has made to a name of another format.
pub fn check_copy(handle: &Handle, path: &Path) -> Result<(), Fault> {
    let label = &handle.info().label;
    let format_of = |path: &Path| Content::Predictions.format_of(path).ok();
    let is_result = label.starts_with("predictions.") || label.starts_with("weights.");
    match (format_of(Path::new(label)).filter(|_| is_result), format_of(path)) {
        (None | Some(Format::Unspecified), _) | (_, Some(Format::Unspecified)) => Ok(()),
        // Without a format, several outputs make an .npz under the same label.
        (Some(Format::Npy), Some(Format::Npz)) => Ok(()),
        (held, named) if held == named => Ok(()),
        (Some(held), _) => Err(Fault::invalid(
            format!("{} holds {label}, and {} names another format", handle.id(), path.display()),
            format!("name the file .{held}; `gpud predict` and `gpud export` write other formats"),
        )),
    }
}

/// If this path stands for a process's descriptor: its directory in `/proc`, and its number.
fn descriptor(path: &Path) -> Option<(PathBuf, RawFd)> {
    let number = path.file_name()?.to_str()?.parse().ok()?;
    let directory = fs::canonicalize(std::path::absolute(path).ok()?.parent()?).ok()?;
    (directory.starts_with("/proc") && directory.ends_with("fd")).then_some((directory, number))
}

/// The number of this process's descriptor that the path stands for, as `/proc/$$/fd/3` may too.
fn own_descriptor(path: &Path) -> Option<RawFd> {
    let (directory, number) = descriptor(path)?;
    let own = fs::canonicalize("/proc/self/fd").ok()?;
    let file = |path: &Path| fs::metadata(path).ok().map(|meta| (meta.dev(), meta.ino()));
    let is_inherited = file(path).is_some() && file(path) == file(&own.join(number.to_string()));
    (directory == own || is_inherited).then_some(number)
}

/// A copy of a descriptor that this process was given for writing.
#[allow(unsafe_code)]
fn inherited(number: RawFd) -> io::Result<OwnedFd> {
    fs::symlink_metadata(format!("/proc/self/fd/{number}")).map_err(|_| Errno::BADF)?;
    // SAFETY: it is open, and it is used further only if it was inherited. Nothing closes those.
    let fd = unsafe { BorrowedFd::borrow_raw(number) };
    // All that this process has opened itself, such as its connection, close on exec.
    let is_ours = rustix::io::fcntl_getfd(fd)?.contains(FdFlags::CLOEXEC);
    if is_ours || rustix::fs::fcntl_getfl(fd)? & OFlags::RWMODE == OFlags::RDONLY {
        return Err(Errno::BADF.into());
    }
    fd.try_clone_to_owned()
}

/// A temporary file beside `path`, which can be renamed over it.
fn draft(path: &Path) -> io::Result<NamedTempFile> {
    let old = fs::metadata(path).ok();
    // A rename ignores the file's own permissions, and `access` lets root write anything.
    if let Some(old) = &old {
        if old.permissions().readonly() {
            return Err(io::Error::new(ErrorKind::PermissionDenied, "it is read-only"));
        }
        rustix::fs::access(path, Access::WRITE_OK)?;
    }
    let directory = std::path::absolute(path)?.with_file_name("");
    // Checked first, since tempfile's error would name the temporary file and not the user's.
    rustix::fs::access(&directory, Access::WRITE_OK)?;
    let mut builder = tempfile::Builder::new();
    let draft = builder.prefix(".gpud-").permissions(Permissions::from_mode(0o666));
    let draft = draft.tempfile_in(directory)?;
    if let Some(old) = old {
        // Only root can keep another's ownership, but a member can keep the group.
        let _ = fchown(&draft, Some(old.uid()), Some(old.gid()))
            .or_else(|_| fchown(&draft, None, Some(old.gid())));
        draft.as_file().set_permissions(old.permissions())?;
    }
    Ok(draft)
}

fn unwritable(path: &Path, error: io::Error) -> Fault {
    let hint = match error.kind() {
        ErrorKind::PermissionDenied if path.exists() => {
            "name another file, or allow writing to this one and its directory with `chmod u+w`"
        }
        _ => "name a file in a directory that exists, has room, and that you can write",
    };
    Fault::precondition(format!("cannot write {}: {error}", path.display()), hint)
}
