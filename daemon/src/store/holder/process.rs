//! The holder's own process, `gpud holder`. Its standard input is its listening socket, and its
//! standard output that socket's beacon, if it has one.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, OwnedFd};

use gpud_wire::{Channel, Process};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::SocketFlags;

use super::Message;

/// How often owners are looked at while there is no daemon to do so.
const OWNER_POLL: Timespec = Timespec { tv_sec: 0, tv_nsec: 250_000_000 };

type Records = BTreeMap<String, (Message, Vec<OwnedFd>)>;

/// Serves one daemon after another, until none is left and there is nothing to keep.
pub fn run() -> io::Result<()> {
    let (stdin, stdout) = (io::stdin(), io::stdout());
    let mut listeners = vec![stdin.as_fd(), stdout.as_fd()];
    listeners.retain(|fd| rustix::net::sockopt::socket_acceptconn(fd) == Ok(true));
    let _ = rustix::process::setsid();
    nix::sys::prctl::set_name(c"gpud-holder")?;
    let mut records = Records::new();
    loop {
        let mut polled: Vec<_> =
            listeners.iter().map(|fd| PollFd::new(fd, PollFlags::IN)).collect();
        let _ = poll(&mut polled, Some(&OWNER_POLL));
        if let Some(listener) = polled.iter().find(|each| !each.revents().is_empty()) {
            let daemon = rustix::net::accept_with(listener, SocketFlags::CLOEXEC)?;
            let peer = rustix::net::sockopt::socket_peercred(&daemon)?;
            if peer.uid.as_raw() == gpud_wire::paths::own_uid()
                && serve(&daemon.into(), &mut records).unwrap_or(false)
            {
                return Ok(());
            }
        }
        records.retain(|_, (record, _)| {
            !matches!(record, Message::Put { owner: Some(owner), .. } if Process::reopen(*owner).has_exited())
        });
        if records.is_empty() {
            return Ok(());
        }
    }
}

/// Returns whether the daemon said to quit.
fn serve(daemon: &Channel, records: &mut Records) -> io::Result<bool> {
    for (record, fds) in records.values() {
        daemon.send(record, &fds.iter().map(AsFd::as_fd).collect::<Vec<_>>())?;
    }
    daemon.send(&Message::Done { holder: std::process::id() }, &[])?;
    while let Some((message, fds)) = daemon.recv()? {
        match &message {
            Message::Put { key, .. } => drop(records.insert(key.clone(), (message, fds))),
            Message::Drop { key } => drop(records.remove(key)),
            Message::Done { .. } => {}
            Message::Quit => return Ok(true),
        }
    }
    Ok(false)
}
