//! Starts and stops the installed service through `systemctl`.

use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{env, fs};

use gpud_client::{Client, Fault, Target};
use gpud_daemon::platform::systemd::TOOLS_PATH;
use gpud_daemon::platform::users;
use gpud_wire::{Process, paths};
use rustix::process::Signal;

use super::layout::{SERVICE, SOCKET};
use crate::output::render::{self, say};

pub struct Service {
    is_user: bool,
    socket: PathBuf,
}

impl Service {
    /// Refuses if its manager is not running.
    pub fn find(is_user: bool) -> Result<Self, Fault> {
        let runtime = env::var_os("XDG_RUNTIME_DIR").map(PathBuf::from);
        let mut service = Self { is_user, socket: paths::SYSTEM_SOCKET.into() };
        let running = match runtime.filter(|path| paths::is_own_directory(path)) {
            None if is_user => Err("XDG_RUNTIME_DIR does not name a directory of yours".into()),
            _ => service.systemctl(&["show", "--property=Version"]).map_err(|fault| fault.message),
        };
        running.map_err(|why: String| {
            let hint = match is_user {
                true => "log in directly, not through su; without a service, a daemon starts on demand",
                false => "run `gpud serve --system` under another supervisor; --root / changes only files",
            };
            Fault::precondition(format!("cannot reach systemd: {why}"), hint)
        })?;
        if is_user {
            let hint = "set XDG_RUNTIME_DIR to a directory of your own";
            let unusable = |error: std::io::Error| Fault::precondition(error.to_string(), hint);
            service.socket = paths::user_socket().map_err(unusable)?;
        }
        Ok(service)
    }

    pub fn has_loaded_any(&self) -> Result<bool, Fault> {
        Ok(self.show("LoadState")?.iter().any(|state| state != "not-found"))
    }

    pub fn has_loaded_all(&self) -> Result<bool, Fault> {
        Ok(self.show("LoadState")?.iter().all(|state| state == "loaded"))
    }

    /// Whether a unit's files have changed since systemd read them.
    pub fn has_outdated_units(&self) -> Result<bool, Fault> {
        Ok(self.show("NeedDaemonReload")?.iter().any(|answer| answer == "yes"))
    }

    pub fn reload(&self) -> Result<(), Fault> {
        self.systemctl(&["daemon-reload"])
    }

    /// A property of each unit.
    fn show(&self, property: &str) -> Result<Vec<String>, Fault> {
        let output = self.output(&["show", "--value", "--property", property, SERVICE, SOCKET])?;
        Ok(output.split_whitespace().map(String::from).collect())
    }

    /// Starts the installed binary in the place of any daemon that is running.
    pub async fn start(&self) -> Result<(), Fault> {
        let target = Target::at(&self.socket)?;
        let other_daemon = match self.systemctl(&["is-active", SOCKET]) {
            Ok(()) => None,
            Err(_) => Self::other_daemon(&target).await,
        };
        let _ = self.systemctl(&["reset-failed", SERVICE, SOCKET]);
        // Start the socket unit first, so that no client starts another daemon of its own
        // meanwhile.
        self.systemctl(&["start", SOCKET])?;
        if let Some(other_daemon) = other_daemon {
            say(format!("taking over from the daemon with pid {}", other_daemon.pid()));
            other_daemon.signal(Signal::TERM);
            let _ = tokio::time::timeout(Duration::from_secs(30), other_daemon.exited()).await;
        }
        self.systemctl(&["restart", SERVICE])?;
        let client = Client::connect_if_running(&target).await?.ok_or_else(|| {
            let message = format!("the service runs, but not on {}", self.socket.display());
            Fault::precondition(message, "clients need GPUD_SOCKET set to its ListenStream=")
        })?;
        say(format!("gpud {} is serving on {}", client.daemon().version, self.socket.display()));
        if self.is_user {
            if !users::lingers(&users::name_or_number(paths::own_uid())) {
                say("it ends at your last logout, unless you run `loginctl enable-linger`");
            }
            if Path::new(paths::SYSTEM_SOCKET).exists() {
                say("clients prefer this machine's system daemon, unless GPUD_SOCKET is set");
            }
        }
        Ok(())
    }

    /// The daemon that is serving on the socket without systemd, if there is one.
    async fn other_daemon(target: &Target) -> Option<Process> {
        let peer = tokio::net::UnixStream::connect(target.socket()).await.ok()?.peer_cred().ok()?;
        let pid = Client::connect_if_running(target).await.ok()??.daemon().pid;
        // The kernel gives the peer's pid, and the gRPC answer shows that the peer is gpud.
        Process::open(pid).ok().filter(|_| peer.pid() == Some(pid as i32))
    }

    /// Stops the units, unless that would leave learners or handles with no daemon.
    pub async fn stop(&self) -> Result<(), Fault> {
        self.refuse_if_in_use().await?;
        self.stop_units()?;
        // Something may have been created meanwhile. And a daemon that is drained, or has a
        // detached session, leaves its holder behind unless it is told to stop.
        if let Some(client) = self.refuse_if_in_use().await? {
            client.stop().await?;
            self.stop_units()?;
        }
        Ok(())
    }

    fn stop_units(&self) -> Result<(), Fault> {
        for unit in [SOCKET, SERVICE] {
            // A unit whose file has gone cannot be stopped, and need not be.
            if let Err(fault) = self.systemctl(&["stop", unit]) {
                self.systemctl(&["is-active", unit]).map_or(Ok(()), |()| Err(fault))?;
            }
        }
        Ok(())
    }

    /// Returns the daemon, if there was one to ask.
    async fn refuse_if_in_use(&self) -> Result<Option<Client>, Fault> {
        if !paths::has_holder(&self.socket) && !gpud_daemon::has_kept(&self.socket) {
            return Ok(None);
        }
        if UnixStream::connect(&self.socket).is_err() {
            self.systemctl(&["start", SOCKET])?;
        }
        let client = Client::connect_if_running(&Target::at(&self.socket)?).await;
        let Ok(Some(client)) = client else {
            let message = "learners may be running, and the daemon does not start to say so";
            return Err(Fault::precondition(message, self.log_hint()));
        };
        let status = client.status().await?;
        if status.learners.is_empty() && status.handles.is_empty() {
            return Ok(Some(client));
        }
        let (learners, handles) = (status.learners.len(), status.handles.len());
        let mut message =
            format!("the service is in use (learners: {learners}, handles: {handles})");
        for learner in &status.learners {
            let (title, owner) = (render::title(learner), render::user(learner.uid));
            message += &format!("\n{title} of {owner}, {}", learner.state());
        }
        let hint =
            "wait for them, or destroy them all with `gpud stop --force`; then uninstall again";
        Err(Fault::precondition(message, hint))
    }

    /// Removes the socket and its files after an uninstall. Clients would go on choosing a system
    /// socket that was left behind.
    pub fn remove_remains(&self) {
        if UnixStream::connect(&self.socket).is_err() {
            let socket = &self.socket;
            for path in [socket.clone(), paths::lock(socket), paths::holder(socket)] {
                let _ = fs::remove_file(path);
            }
            socket.parent().into_iter().for_each(|directory| drop(fs::remove_dir(directory)));
        }
        let _ = self.systemctl(&["reset-failed", SERVICE, SOCKET]);
    }

    fn systemctl(&self, words: &[&str]) -> Result<(), Fault> {
        self.output(words).map(drop)
    }

    fn output(&self, words: &[&str]) -> Result<String, Fault> {
        let mut command = Command::new("systemctl");
        command.env("PATH", TOOLS_PATH).args(self.is_user.then_some("--user")).args(words);
        let why = match command.stdin(Stdio::null()).output() {
            Ok(output) if output.status.success() => {
                return Ok(String::from_utf8_lossy(&output.stdout).into());
            }
            Ok(output) => {
                String::from_utf8_lossy(&output.stderr).lines().next().unwrap_or("").into()
            }
            Err(error) => error.to_string(),
        };
        let message = format!("`systemctl {}` failed: {why}", words.join(" "));
        Err(Fault::precondition(message, self.log_hint()))
    }

    fn log_hint(&self) -> String {
        let scope = if self.is_user { " --user" } else { "" };
        format!("`journalctl{scope} -u gpud-supervisor` says why")
    }
}
