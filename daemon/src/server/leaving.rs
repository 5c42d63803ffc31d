//! Gets kept learners and handles onto the disk before the daemon exits.

use std::time::Duration;

use tokio::time::{sleep, timeout};

use crate::platform::systemd::Manager;
use crate::supervisor::{SupervisorHandle, is_going_down};
use crate::workers::children::Children;

/// At a restart the holder keeps everything, so the next daemon can finish the writes.
const AT_A_RESTART: Duration = Duration::from_secs(5);
/// systemd cuts a shutdown short after 30 minutes.
const AT_A_SHUTDOWN: Duration = Duration::from_secs(20 * 60);
/// How far ahead systemd's own limit is kept meanwhile.
const EXTENSION: Duration = Duration::from_secs(30);

/// For a signal. `is_shutdown` if it said so itself; otherwise systemd is asked.
pub async fn save(
    supervisor: &SupervisorHandle,
    children: &Children,
    manager: Manager,
    is_shutdown: bool,
) {
    if !supervisor.ask(|supervisor| Ok(supervisor.keeps_anything())).await.unwrap_or(false) {
        return;
    }
    if !(is_shutdown || is_going_down(children).await) {
        return timeout(AT_A_RESTART, supervisor.until_all_written()).await.unwrap_or(());
    }
    tracing::info!("the machine is shutting down; parking the kept learners");
    manager.stopping("parking the kept learners, and writing them to disk");
    let saved = async {
        supervisor.park_kept().await;
        supervisor.until_all_written().await;
    };
    let ask_for_time = async {
        loop {
            manager.needs_more_time(EXTENSION);
            sleep(EXTENSION / 6).await;
        }
    };
    tokio::select! {
        () = saved => {}
        _ = timeout(AT_A_SHUTDOWN, ask_for_time) => tracing::warn!("not everything is on the disk"),
    }
}
