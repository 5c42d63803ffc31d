//! Ends a tree's work on an MPS server before the tree is killed.
//!
//! MPS clients share one server, and killing one that has work under way can hang or corrupt the
//! others. NVIDIA's remedy is `terminate_client`, after which the process can be killed safely.
//!
//! It is sent with `nvidia-cuda-mps-control`, as the learner's owner, and with the `PATH` and
//! `CUDA_MPS_PIPE_DIRECTORY` that the learner started with. The kill follows anyway if that fails
//! or takes over 3 s, or if the server is in another pid namespace.
//!
//! Assumed: that harm and its remedy, from NVIDIA's reference for `nvidia-cuda-mps-control` and
//! sglang-omni's pull request 1635.

use std::io::{Read, Write};
use std::process::{Child, Command, Stdio};
use std::time::Instant;

use gpud_wire::mps::{Mps, PATIENCE, PIPE_DIRECTORY, is_server};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

/// Terminates the clients that descend from this process. Without MPS it costs one `stat`.
pub fn terminate_clients(mps: &Mps) {
    if !mps.is_running() {
        return;
    }
    let deadline = Instant::now() + PATIENCE;
    let ask = |command: &str| ask(mps, command, deadline).unwrap_or_default();
    let ours = gpud_wire::descendants(std::process::id());
    // If a server's pid means something else here, so do its clients', and one could match ours.
    for server in ask("get_server_list").into_iter().filter(|&pid| is_server(pid)) {
        for client in ask(&format!("get_client_list {server}")) {
            if ours.contains(&client) {
                ask(&format!("terminate_client {server} {client}"));
            }
        }
    }
}

/// The numbers in the control daemon's answer.
fn ask(mps: &Mps, command: &str, deadline: Instant) -> Option<Vec<u32>> {
    let mut control = Command::new("nvidia-cuda-mps-control")
        .env("PATH", &mps.path)
        .env(PIPE_DIRECTORY, &mps.pipe_directory)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .ok()?;
    let answer = exchange(&mut control, command, deadline);
    let _ = control.kill();
    let _ = control.wait();
    Some(String::from_utf8_lossy(&answer?).split_whitespace().flat_map(str::parse).collect())
}

fn exchange(control: &mut Child, command: &str, deadline: Instant) -> Option<Vec<u8>> {
    writeln!(control.stdin.take()?, "{command}").ok()?;
    let (mut output, mut answer, mut piece) = (control.stdout.take()?, Vec::new(), [0; 4096]);
    loop {
        let left = Timespec::try_from(deadline.checked_duration_since(Instant::now())?).ok()?;
        if poll(&mut [PollFd::new(&output, PollFlags::IN)], Some(&left)) == Ok(1) {
            match output.read(&mut piece).ok()? {
                0 => return Some(answer),
                length => answer.extend(&piece[..length]),
            }
        }
    }
}
