//! Runs systemd's programs for the daemon, which reaps every child itself and so gets no exit code.
//!
//! A D-Bus library would be a large dependency for so few calls.

use std::ffi::OsStr;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::Duration;

use gpud_wire::Process;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::unix::pipe::{Receiver, Sender};
use tokio::time::timeout;

use super::children::{Children, KnownChild};
use crate::platform::systemd::TOOLS_PATH;

/// systemd answers nobody while it reloads, which takes seconds on a large machine.
const PATIENCE: Duration = Duration::from_secs(30);
const ECHO: &str = "echo\n";

/// A running program. It is killed when this is dropped.
pub struct Tool {
    name: &'static str,
    child: KnownChild,
    input: Sender,
    /// Its standard output and error.
    output: BufReader<Receiver>,
}

impl Tool {
    pub fn start(
        children: &Children,
        name: &'static str,
        words: &[impl AsRef<OsStr>],
    ) -> io::Result<Self> {
        let ((stdin, input), (output, stdout)) = (io::pipe()?, io::pipe()?);
        let mut command = Command::new(name);
        // With a process group of its own, it outlasts a Ctrl-C for as long as the daemon does.
        command.args(words).env_clear().env("PATH", TOOLS_PATH).process_group(0);
        // By which `systemctl --user` finds the user's systemd.
        command.envs(std::env::var_os("XDG_RUNTIME_DIR").map(|it| ("XDG_RUNTIME_DIR", it)));
        command.stdin(Stdio::from(stdin)).stderr(stdout.try_clone()?).stdout(stdout);
        let child = command.spawn().map_err(|error| failure(name, error))?;
        Ok(Self {
            name,
            child: children.claim(Process::open(child.id())?),
            input: Sender::from_owned_fd(OwnedFd::from(input))?,
            output: BufReader::new(Receiver::from_owned_fd(OwnedFd::from(output))?),
        })
    }

    /// Runs a program to its end, and returns all that it wrote. If that is nothing, it runs again.
    pub async fn ask(
        children: &Children,
        name: &'static str,
        words: &[&str],
    ) -> io::Result<String> {
        let mut text = String::new();
        // systemd stops the daemon's scope with rounds of signals, which can hit a new child too.
        for _ in 0..3 {
            let mut tool = Self::start(children, name, words)?;
            let read = timeout(PATIENCE, tool.output.read_to_string(&mut text)).await;
            if read.map_err(|_| failure(name, "it does not answer"))?? > 0 {
                break;
            }
        }
        Ok(text)
    }

    /// Waits until it has become `cat`. If it exits instead, the error has its last line.
    pub async fn echo(&mut self) -> io::Result<()> {
        let _ = self.input.write_all(ECHO.as_bytes()).await;
        let echoed = async {
            let (mut last, mut line) = (String::new(), String::new());
            while self.output.read_line(&mut line).await? > 0 {
                if line == ECHO {
                    return Ok(());
                }
                last = std::mem::take(&mut line);
            }
            Err(failure(self.name, last.trim()))
        };
        let name = self.name;
        timeout(PATIENCE, echoed).await.map_err(|_| failure(name, "it does not answer"))?
    }

    pub fn pid(&self) -> u32 {
        self.child.process.pid()
    }
}

impl Drop for Tool {
    fn drop(&mut self) {
        self.child.process.kill();
    }
}

fn failure(name: &str, why: impl std::fmt::Display) -> io::Error {
    io::Error::other(format!("{name} failed: {why}"))
}
