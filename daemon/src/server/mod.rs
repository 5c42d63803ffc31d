//! Starts the daemon's parts, runs them, and shuts them down.

mod leaving;
mod reload;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use gpud_proto::{Fault, PROTOCOL, VERSION, v1 as pb};
use gpud_wire::scheduler::Job;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::Signal as Number;
use tokio::net::{UnixListener, UnixStream};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::{Notify, mpsc, oneshot, watch};
use tokio::task::JoinHandle;
use tokio::time::timeout;

use crate::api::connections;
use crate::api::metrics;
use crate::api::service::{self, Service};
use crate::api::standby::Standby;
use crate::config::{self, Config, Source};
use crate::platform::listener::SocketClaim;
use crate::platform::scheduler;
use crate::platform::systemd::Manager;
use crate::store::disk::Place;
use crate::store::holder::Link;
use crate::store::records::Record;
use crate::supervisor::{Load, Supervisor, SupervisorHandle, is_going_down};
use crate::telemetry::usage::{self, History};
use crate::workers::Context;
use crate::workers::cgroup::{self, Cgroups};
use crate::workers::children::Children;
use crate::workers::logout::Logout;
use crate::workers::slices::Slices;
use crate::workers::tree::TreeMaker;

const ON_DEMAND_IDLE_EXIT: Duration = Duration::from_secs(60 * 60);
const RECLAIM_TIMEOUT: Duration = Duration::from_secs(10);

/// How a daemon is to run.
pub struct Options {
    /// The absolute path of its socket.
    pub socket: PathBuf,
    /// That socket, if systemd has bound it.
    pub passed: Option<std::os::unix::net::UnixListener>,
    /// Whether a client started it, in which case a client may also start its successor.
    pub on_demand: bool,
    /// If it is started only to warm a fork server: the digest of its starter's settings.
    pub standby: Option<String>,
    /// The scheduler's job that it belongs to.
    pub job: Option<Job>,
    /// Its config file.
    pub source: Source,
    /// The flags, which outrank the file.
    pub flags: config::Daemon,
}

/// A daemon that has its socket and has adopted what its predecessor left.
pub struct Server {
    options: Options,
    config: watch::Sender<Config>,
    history: History,
    claim: SocketClaim,
    listener: UnixListener,
    context: Arc<Context>,
    supervisor: SupervisorHandle,
    load: watch::Receiver<Load>,
    holder: (Link, JoinHandle<()>),
    signals: [Signal; 4],
}

impl Server {
    /// Claims the socket. Clients can connect from now on.
    pub async fn bind(mut options: Options) -> Result<Self, Fault> {
        let failed = |error| Fault::system("start the daemon", error);
        // Each handle is a descriptor, and each learner a few.
        if let Ok((_, most)) = getrlimit(Resource::RLIMIT_NOFILE) {
            let _ = setrlimit(Resource::RLIMIT_NOFILE, most, most);
        }
        let mut config = options.source.load()?;
        if let Some(job) = options.job.clone() {
            scheduler::enter(job, options.socket.clone());
            // All of a user's jobs read the same config, and cannot all have its port and folder.
            (config.metrics, config.usage.enabled) = (None, false);
        }
        let (flags, file) = (options.flags, config.daemon);
        config.warnings().iter().for_each(|warning| tracing::warn!("{warning}"));
        let history = usage::default_directory(&options.socket, options.passed.is_some());
        let (claim, listener) = match options.passed.take() {
            Some(passed) => SocketClaim::inherit(&options.socket, passed)?,
            None => SocketClaim::take(&options.socket, !options.on_demand, config.policy.system)?,
        };
        let listen = |number: Number| signal(SignalKind::from_raw(number as i32)).map_err(failed);
        let signals = [
            listen(Number::SIGINT)?,
            listen(Number::SIGTERM)?,
            listen(Number::SIGPWR)?,
            listen(Number::SIGHUP)?,
        ];

        let children = Children::become_subreaper().map_err(failed)?;
        let logout = match config.policy.system || options.job.is_some() {
            true => Logout::None,
            false => Logout::settle(&children, options.on_demand).await,
        };
        let (link, old_records, mirror) =
            Link::open(&options.socket, children.clone()).await.map_err(|error| {
                Fault::system("reach the holder, which keeps learners between daemons", error)
            })?;
        let records =
            old_records.into_iter().map(|(record, fds)| Ok((Record::decode(record)?, fds)));
        let records = records.collect::<Result<Vec<_>, String>>().map_err(|error| {
            let message = format!("cannot adopt what the last daemon left: {error}");
            Fault::precondition(
                message,
                "start the release that left it; its learners are still running",
            )
        })?;

        let wants_cgroups = flags.cgroups.or(file.cgroups).unwrap_or(true);
        let slices = match config.policy.system && wants_cgroups {
            true => Slices::find(&children, cgroup::directory_name(&options.socket)).await,
            false => None,
        };
        let cgroups = if let Some(job) = &options.job {
            // A cgroup of ours inside the job's would survive a SIGKILL of the job, and the
            // scheduler could then not remove its own.
            Err(format!("workers stay in the cgroup of {job}"))
        } else if wants_cgroups {
            Cgroups::create(&options.socket)
        } else {
            Err("they are turned off".into())
        };
        let shelters =
            options.on_demand && options.job.is_none() && wants_cgroups && logout != Logout::Own;
        let tree_maker = Arc::new(TreeMaker { children, cgroups, slices, logout, shelters });
        let reclaim_timeout = flags.reclaim_timeout.or(file.reclaim_timeout);
        let context = Context::new(
            options.socket.to_string_lossy().into(),
            tree_maker,
            reclaim_timeout.unwrap_or(RECLAIM_TIMEOUT),
            config.policy.clone(),
        );
        let context = Arc::new(context.map_err(failed)?);
        let (supervisor, load) = Supervisor::start(context.clone(), link.clone());
        let place = Place::of(&options.socket, &config);
        supervisor.tell(|supervisor| supervisor.adopt(records, place));
        // Wait for the adoption. Before it the daemon looks empty, and a SIGTERM would make it
        // discard the old records.
        supervisor.ask(|_| Ok(())).await?;
        supervisor.until_open().await;
        link.restore_socket();
        let config = watch::Sender::new(config);
        Ok(Self {
            options,
            history: History::new(config.subscribe(), history),
            config,
            claim,
            listener,
            context,
            supervisor,
            load,
            holder: (link, mirror),
            signals,
        })
    }

    /// Serves until it is stopped, idle or signalled.
    ///
    /// SIGTERM and SIGINT leave learners and handles for the next daemon, except in a job, where
    /// they are how the scheduler cancels. So does SIGPWR, which says that the machine is shutting
    /// down. The other ways out destroy them.
    pub async fn run(self) {
        let Self {
            options,
            history,
            config,
            mut claim,
            listener,
            context,
            supervisor,
            load,
            holder: (link, mirror),
            signals,
        } = self;
        let [mut interrupt, mut terminate, mut power, hangup] = signals;
        let cgroups = context.tree_maker.cgroups.as_ref();
        let daemon = pb::Daemon {
            version: VERSION.into(),
            protocol: PROTOCOL,
            parks_losslessly: true,
            recovers: true,
            knows_recipes: true,
            detaches: true,
            pid: std::process::id(),
            socket: options.socket.to_string_lossy().into(),
            cgroup: context.tree_maker.cgroup().ok(),
            no_cgroup_reason: cgroups.err().cloned(),
            system: context.policy().system,
            drain_reason: None,
            disk_directory: supervisor
                .ask(|s| Ok(s.keeping.path().map(|path| path.to_string_lossy().into())))
                .await
                .unwrap_or_default(),
        };
        tracing::info!(socket = daemon.socket, pid = daemon.pid, version = VERSION, "serving");

        let stopped = Arc::new(Notify::new());
        let standby = Standby::new(options.standby, &options.source);
        let service = Service {
            daemon,
            context: context.clone(),
            supervisor: supervisor.clone(),
            stopped: stopped.clone(),
            standby: standby.clone(),
            usage: history.clone(),
        };
        let manager = Manager { is_ours: !options.on_demand };
        tokio::spawn(feed_watchdog(manager, supervisor.clone()));
        tokio::spawn(metrics::serve(service.clone(), config.subscribe()));
        tokio::spawn(usage::record(
            history.clone(),
            context.clone(),
            supervisor.clone(),
            load.clone(),
        ));
        let (close, closed) = oneshot::channel::<()>();
        let (arrivals, to_serve) = mpsc::unbounded_channel();
        let serving = tokio::spawn(connections::serve(listener, to_serve, service, closed));

        let idle_exit = options.flags.idle_exit.or(config.borrow().daemon.idle_exit);
        let idle_exit = idle_exit.unwrap_or(options.on_demand.then_some(ON_DEMAND_IDLE_EXIT));
        let in_job = options.job.is_some();
        if !in_job {
            let (source, supervisor) = (options.source, supervisor.clone());
            tokio::spawn(reload::on_hangup(hangup, source, config, supervisor, manager));
        }
        manager.ready("serving");

        let signalled = async {
            tokio::select! {
                _ = interrupt.recv() => false,
                _ = terminate.recv() => false,
                _ = power.recv() => true,
            }
        };
        let hand_over = tokio::select! {
            () = stopped.notified() => false,
            () = idle(load.clone(), idle_exit) => false,
            () = standby.over(load.clone()) => false,
            () = scheduler::ended() => false,
            never = serve_beacon(&mut claim, arrivals, &link) => match never {},
            is_shutdown = signalled => {
                leaving::save(&supervisor, &context.tree_maker.children, manager, is_shutdown).await;
                !in_job && supervisor.ask(|s| Ok(s.retire())).await.unwrap_or(true)
            }
        };
        tracing::info!(hand_over, "exiting");
        if hand_over {
            tracing::info!("learners and handles stay; `gpud stop --force` ends them");
        }
        manager.stopping(match hand_over {
            true => "learners and handles are left for the next daemon",
            false => "no learner or handle is left",
        });
        if !hand_over {
            let _ = service::stop(&supervisor).await;
            supervisor.close_folder().await;
        }
        drop(close);
        // The holder that has replaced a signalled one would hold up the stop of this daemon's scope.
        let is_last =
            hand_over && options.on_demand && is_going_down(&context.tree_maker.children).await;
        link.close(hand_over && !is_last);
        // Replies get a moment to leave. Streams of events never end by themselves.
        let replies = timeout(Duration::from_millis(200), serving);
        let servers = timeout(Duration::from_secs(10), context.pool.close());
        let _ = tokio::join!(
            replies,
            mirror,
            servers,
            timeout(Duration::from_secs(5), history.flush())
        );
        if !hand_over {
            let _ =
                timeout(Duration::from_secs(1), context.tree_maker.children.sweep_orphans()).await;
        }
        cgroups.iter().for_each(|root| root.remove());
        drop(claim);
    }
}

/// Serves the clients that find the socket removed, and makes it again where that is possible.
async fn serve_beacon(
    claim: &mut SocketClaim,
    arrivals: mpsc::UnboundedSender<(UnixStream, Option<UnixListener>)>,
    link: &Link,
) -> std::convert::Infallible {
    loop {
        let client = claim.accept_by_beacon().await;
        let restored = claim.restore();
        if restored.is_some() {
            tracing::warn!("the socket was removed, and has been made again");
            link.restore_socket();
        }
        let _ = arrivals.send((client, restored));
    }
}

/// Feeds systemd's watchdog for as long as the supervisor answers. The driver is not checked,
/// because a restart cures no hung driver, and destroys must go on working.
async fn feed_watchdog(manager: Manager, supervisor: SupervisorHandle) {
    let Some(limit) = manager.watchdog_limit() else { return };
    while supervisor.ask(|_| Ok(())).await.is_ok() {
        manager.still_alive();
        tokio::time::sleep(limit / 3).await;
    }
}

async fn idle(mut load: watch::Receiver<Load>, limit: Option<Duration>) {
    let Some(limit) = limit else { return std::future::pending().await };
    while load.wait_for(|load| *load == Load::Nothing).await.is_ok()
        && timeout(limit, load.changed()).await.is_ok()
    {}
}
