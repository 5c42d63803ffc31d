//! Connects to a daemon, and starts one if none is running.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use gpud_proto::v1::gpud_client::GpudClient;
use gpud_proto::{Code, Fault, VERSION, v1 as pb};
use gpud_wire::{beacon, paths};
use hyper_util::rt::TokioIo;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::SocketType;
use tokio::io::AsyncReadExt;
use tokio::net::UnixStream;
use tonic::transport::{Channel, Endpoint};

use crate::Target;
use crate::queue::OnWait;

/// How long a daemon may be silent before it counts as hung.
pub(crate) const PATIENCE: Duration = Duration::from_secs(15);

/// How long a daemon may take to be restarted.
const RESTART: Duration = Duration::from_secs(5);

/// A connection to one daemon. Clones share it. It does not reconnect, and retries nothing.
#[derive(Clone, Debug)]
pub struct Client {
    pub(crate) grpc: GpudClient<Channel>,
    pub(crate) socket: PathBuf,
    daemon: pb::Daemon,
    pub(crate) on_wait: OnWait,
    /// A copy of the connection's descriptor, to see a hang-up without making a call.
    stream_copy: Arc<std::os::fd::OwnedFd>,
}

impl Client {
    /// Connects, starting the daemon if there is none and the target allows that.
    pub async fn connect(target: &Target) -> Result<Self, Fault> {
        let began = Instant::now();
        let claim = (!target.is_warming && target.may_start().is_ok()).then(|| target.settings());
        loop {
            let target = &target.current();
            match Self::reach(target, claim.clone()).await {
                Ok(Some(client)) => return Ok(client),
                // The daemon may have been exiting just as we reached it.
                Err(fault) if fault.code() != Code::Unavailable || began.elapsed() > PATIENCE => {
                    return Err(fault);
                }
                Ok(None) if began.elapsed() > PATIENCE => {
                    let message = format!(
                        "a daemon holds {} but does not listen",
                        paths::lock(target.socket()).display()
                    );
                    return Err(Fault::precondition(
                        message,
                        "end that `gpud serve` process, and try again",
                    ));
                }
                // We may not start this daemon, but it has left learners, so it is probably being
                // restarted.
                Ok(None)
                    if began.elapsed() < RESTART
                        && target.has_orphans()
                        && target.may_start().is_err() =>
                {
                    tokio::time::sleep(Duration::from_millis(50)).await
                }
                Ok(None) if start(target).await? => continue,
                _ => tokio::time::sleep(Duration::from_millis(10)).await,
            }
        }
    }

    /// Connects, or returns `None` if no daemon is listening.
    pub async fn connect_if_running(target: &Target) -> Result<Option<Self>, Fault> {
        Self::reach(target, None).await
    }

    async fn reach(target: &Target, settings: Option<String>) -> Result<Option<Self>, Fault> {
        let chosen = target.current();
        let client = Self::greet(&chosen, settings.clone()).await?;
        // A daemon that was still starting has only now recorded its mounts. If they are another
        // container's, the target has changed.
        match target.current() {
            now if now.socket() == chosen.socket() => Ok(client),
            now => Self::greet(&now, settings).await,
        }
    }

    /// With `settings`, a daemon on standby is claimed, or makes way.
    pub(crate) async fn greet(
        target: &Target,
        settings: Option<String>,
    ) -> Result<Option<Self>, Fault> {
        let Some(stream) = dial(target.socket()).await? else { return Ok(None) };
        let stream_copy = rustix::io::fcntl_dupfd_cloexec(&stream, 0)
            .map_err(|error| Fault::system("connect", error))?;
        let stream = Mutex::new(Some(stream));
        let connector = tower::service_fn(move |_| {
            let stream = stream.lock().ok().and_then(|mut stream| stream.take());
            async { stream.map(TokioIo::new).ok_or(std::io::Error::from(ErrorKind::NotConnected)) }
        });
        let hello = async {
            // Pings turn a frozen daemon into an error, however long the call that waits on it.
            let endpoint = Endpoint::from_static("http://localhost")
                .http2_keep_alive_interval(Duration::from_secs(5));
            let channel =
                endpoint.keep_alive_timeout(PATIENCE).connect_with_connector(connector).await;
            let channel = channel
                .map_err(|error| Fault::unavailable(format!("cannot reach the daemon: {error}")))?;
            let mut grpc = GpudClient::new(channel).max_decoding_message_size(usize::MAX);
            let daemon = grpc
                .hello(pb::HelloRequest {
                    protocol: target.protocol,
                    version: VERSION.into(),
                    settings,
                })
                .await?;
            Ok(Some(Self {
                grpc,
                socket: target.socket().into(),
                daemon: daemon.into_inner(),
                on_wait: OnWait::default(),
                stream_copy: Arc::new(stream_copy),
            }))
        };
        tokio::time::timeout(PATIENCE, hello).await.unwrap_or_else(|_| Err(silent(target.socket())))
    }

    /// What the daemon said of itself.
    pub fn daemon(&self) -> &pb::Daemon {
        &self.daemon
    }

    /// Whether the daemon has not hung up.
    pub fn is_connected(&self) -> bool {
        poll(&mut [PollFd::new(&self.stream_copy, PollFlags::RDHUP)], Some(&Timespec::default()))
            == Ok(0)
    }
}

pub(crate) fn silent(socket: &Path) -> Fault {
    let message = format!("the daemon on {} does not answer", socket.display());
    Fault::new(
        Code::DeadlineExceeded,
        message,
        "it may be suspended or not be gpud; kill it, and its successor adopts its learners",
    )
}

/// Connects to the socket, unless nothing listens there.
pub(crate) async fn dial(socket: &Path) -> Result<Option<UnixStream>, Fault> {
    let refuse = |code, why: String| {
        let message = format!("cannot connect to {}: {why}", socket.display());
        Err(Fault::new(code, message, "check GPUD_SOCKET, or unset it to get a daemon of your own"))
    };
    let mut connected = UnixStream::connect(paths::address(socket)).await;
    if connected.as_ref().is_err_and(|error| error.kind() == ErrorKind::NotFound)
        && let Some(stream) = beacon::dial(socket, SocketType::STREAM)
    {
        connected = UnixStream::from_std(stream.into());
    }
    match connected {
        // A daemon is sent our environment and code, so it must be ours or the administrator's.
        Ok(stream) => match stream.peer_cred().map(|peer| peer.uid()) {
            Ok(uid) if uid == 0 || uid == paths::own_uid() => Ok(Some(stream)),
            _ => refuse(Code::PermissionDenied, "it belongs to another user".into()),
        },
        Err(error) => match error.kind() {
            ErrorKind::NotFound | ErrorKind::ConnectionRefused => Ok(None),
            ErrorKind::WouldBlock => refuse(Code::Unavailable, error.to_string()),
            ErrorKind::PermissionDenied => refuse(Code::PermissionDenied, error.to_string()),
            _ => refuse(Code::FailedPrecondition, error.to_string()),
        },
    }
}

/// Starts a daemon. Returns false if another holds the lock: it is starting too, or exiting.
async fn start(target: &Target) -> Result<bool, Fault> {
    target.may_start()?;
    let program = target.program()?;
    let mut command = tokio::process::Command::new(&program);
    command.args(["serve", "--on-demand", "--socket"]).arg(target.socket()).stdin(Stdio::null());
    if let Some(job) = &target.job {
        command.arg("--job").arg(serde_json::json!(job).to_string());
    }
    if target.is_warming {
        command.arg("--standby").arg(target.settings());
    }
    // The daemon closes its pipes once it listens, having written any error to them. A job's daemon
    // stays our child, so there is no exit to wait for; tokio reaps a child that is dropped.
    let report = async {
        let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
        let pipes = child.stdout.take().zip(child.stderr.take());
        let (mut out, mut err) = pipes.ok_or(ErrorKind::BrokenPipe)?;
        let (mut stdout, mut stderr) = (Vec::new(), Vec::new());
        // Both at once, or a daemon that has much to log would block on a full pipe.
        tokio::try_join!(out.read_to_end(&mut stdout), err.read_to_end(&mut stderr))?;
        if target.job.is_none() {
            child.wait().await?;
        }
        Ok::<_, std::io::Error>((stdout, stderr))
    };
    let report =
        tokio::time::timeout(PATIENCE, report).await.map_err(|_| silent(target.socket()))?;
    let (stdout, stderr) = report.map_err(|error| {
        Fault::precondition(
            format!("cannot run {}: {error}", program.display()),
            "run `pip install` with the path of gpud's wheel or source, and check GPUD_BINARY if it is set",
        )
    })?;
    match serde_json::from_slice::<Result<(), Fault>>(&stdout) {
        Ok(Ok(())) => Ok(true),
        Ok(Err(fault)) if fault.code() == Code::AlreadyExists => Ok(false),
        Ok(Err(fault)) => Err(fault),
        Err(_) => {
            let message =
                format!("the daemon did not start: {}", String::from_utf8_lossy(&stderr).trim());
            Err(Fault::precondition(message, "run `gpud serve` to see more"))
        }
    }
}
