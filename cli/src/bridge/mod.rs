//! `gpud bridge`: a child of the user's Python process that makes gRPC calls for it.
//!
//! grpcio does not survive the forks that data loaders make, so Python sends JSON here instead.
//! A request that wants an answer brings a channel of its own for it. So threads need no lock, and
//! a request that Ctrl-C abandons leaves nothing half read: closing its channel cancels it.

mod requests;
mod work;

use std::os::fd::{AsFd, OwnedFd};
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use gpud_client::{Client, Code, Fault, PROTOCOL, Target};
use gpud_wire::{AsyncChannel, Channel, Process};
use serde_json::{Value, json};
use tokio::sync::{Mutex, RwLock};

use crate::context::process::own_path;
use requests::{Answer, Request};

/// How often one request is made again. A daemon that is exiting refuses it a few times.
const MOST_REPEATS: u32 = 100;

#[derive(clap::Args)]
pub struct Options {
    #[arg(long)]
    protocol: u32,
    #[arg(long, allow_hyphen_values = true)]
    label: String,
    /// The session of an earlier bridge of the same process
    #[arg(long)]
    resume: Option<String>,
}

struct Bridge {
    target: Result<Target, Fault>,
    label: String,
    link: Mutex<Link>,
    /// Read-locked by each end that Python does not wait for. A create or a resume waits for
    /// those first, so that it finds their memory free.
    pending_destroys: Arc<RwLock<()>>,
}

#[derive(Default)]
struct Link {
    client: Option<Client>,
    session: Option<String>,
    /// Whether `session` has been confirmed with `client`.
    joined: bool,
}

pub async fn run(target: Result<Target, Fault>, options: Options) -> Result<ExitCode, Fault> {
    let failed = |error| Fault::system("start the bridge", error);
    let requests = Channel::from_stdin().and_then(AsyncChannel::new).map_err(failed)?;
    let parent = Process::open(std::os::unix::process::parent_id()).map_err(failed)?;
    let target = target.map(|target| target.with_protocol(options.protocol));
    let link = Mutex::new(Link { session: options.resume, ..Link::default() });
    let bridge =
        Arc::new(Bridge { target, label: options.label, link, pending_destroys: Arc::default() });
    let mismatched = options.protocol != PROTOCOL;
    loop {
        let (request, mut fds) = tokio::select! {
            received = requests.recv::<Value>() => match received {
                Ok(Some(received)) => received,
                Ok(None) => break,
                Err(_) => continue,
            },
            // A forked child of the parent may hold the channel open.
            () = parent.exited() => break,
        };
        let reply =
            (!fds.is_empty()).then(|| fds.remove(0)).and_then(|fd| AsyncChannel::new(fd).ok());
        let bridge = bridge.clone();
        let request = serde_json::from_value(request)
            .map_err(|error| Fault::invalid(format!("bad request: {error}"), ""));
        match (reply, request) {
            (Some(reply), request) => drop(tokio::spawn(async move {
                match bridge.check(mismatched).await.and(request) {
                    Ok(request) => bridge.serve(request, fds.pop(), reply).await,
                    Err(fault) => drop(reply.send(&Err::<(), _>(fault), &[]).await),
                }
            })),
            (None, Ok(request)) => {
                // Taken before the next request is read, so that a create after this one sees it.
                let pending_destroys = bridge.pending_destroys.clone().try_read_owned();
                tokio::spawn(async move {
                    (bridge.answer(request, None, None).await, pending_destroys)
                });
            }
            (None, Err(_)) => {}
        }
    }
    // A parent that has called exec keeps its pid, so the daemon would not see its session end.
    let link = bridge.link.lock().await;
    if let Some((client, session)) = link.client.as_ref().zip(link.session.as_ref()) {
        client.close_session(session).await?;
    }
    Ok(ExitCode::SUCCESS)
}

impl Bridge {
    /// Refuses a Python package of another protocol. If the daemon refuses it too, its error is
    /// preferred.
    async fn check(&self, mismatched: bool) -> Result<(), Fault> {
        if !mismatched {
            return Ok(());
        }
        Client::connect_if_running(&self.target.clone()?).await?;
        let message =
            format!("the gpud package and {} are of incompatible versions", own_path().display());
        Err(Fault::precondition(
            message,
            "reinstall both with `pip install --force-reinstall` and the path of gpud's wheel or source, and restart Python",
        ))
    }

    async fn serve(&self, request: Request, fd: Option<OwnedFd>, reply: AsyncChannel) {
        let reply = Arc::new(reply);
        let undo: Option<fn(String) -> Request> = match request {
            Request::Create { .. } => Some(|id| Request::Destroy { id }),
            Request::Store { .. } => Some(|id| Request::Release { id }),
            _ => None,
        };
        let cancellable = matches!(
            request,
            Request::Create { .. }
                | Request::Attach { .. }
                | Request::Checkpoint { .. }
                | Request::Wait { .. }
                | Request::Finish { .. }
                | Request::Park { .. }
                | Request::Resume { .. }
        );
        let answer = tokio::select! {
            answer = self.answer(request, fd, Some(reply.clone())) => answer,
            _ = reply.recv::<Value>(), if cancellable => return,
        };
        let (message, fd) = match answer {
            Ok(answer) => answer,
            Err(fault) => return drop(reply.send(&Err::<(), _>(fault), &[]).await),
        };
        let _ = reply.send(&Ok::<_, ()>(&message), fd.as_ref().map(AsFd::as_fd).as_slice()).await;
        drop(fd);
        // Python acknowledges the answer once one of its objects owns the new learner or handle.
        // Without that, nothing would ever release it.
        if let Some((undo, id)) = undo.zip(message["id"].as_str())
            && !matches!(reply.recv::<Value>().await, Ok(Some(_)))
        {
            let _ = self.answer(undo(id.into()), None, None).await;
        }
    }

    /// A request that is harmless to repeat outlasts a restart of the daemon.
    async fn answer(
        &self,
        request: Request,
        fd: Option<OwnedFd>,
        reply: Option<Arc<AsyncChannel>>,
    ) -> Answer {
        let mut repeats = 0;
        loop {
            let (began, before) =
                (std::time::Instant::now(), self.link.lock().await.client.clone());
            let reply = reply.clone();
            let on_wait = move |line: String| {
                reply.iter().for_each(|reply| drop(reply.try_send(&json!({"Waiting": line}), &[])));
            };
            let mut answer = self.forward(request.clone(), fd.as_ref(), on_wait).await;
            // Python reads its own session's id from every answer, so it must not see the kept
            // session's.
            if let Ok((message, _)) = &mut answer
                && message["kept"] == true
            {
                message["session"] = json!(self.link.lock().await.session);
            }
            if !answer.as_ref().is_err_and(|fault| fault.code() == Code::Unavailable) {
                return answer;
            }
            // A create has a request id, by which the daemon knows it again.
            let can_repeat = !matches!(request, Request::Store { .. });
            repeats += 1;
            let is_frozen = began.elapsed() > Duration::from_secs(10)
                && before.is_some_and(|used| used.is_connected());
            // A connection that has timed out stays useless, though the daemon may have recovered.
            self.link.lock().await.client = None;
            if !can_repeat || repeats > MOST_REPEATS || is_frozen {
                return answer;
            }
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    }
}
