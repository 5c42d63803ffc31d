//! Reads the config again on SIGHUP.

use tokio::signal::unix::Signal;
use tokio::sync::watch;

use crate::config::{Config, Source};
use crate::platform::systemd::Manager;
use crate::supervisor::SupervisorHandle;

pub(crate) async fn on_hangup(
    mut hangup: Signal,
    mut source: Source,
    current: watch::Sender<Config>,
    supervisor: SupervisorHandle,
    manager: Manager,
) {
    let at_start = (current.borrow().daemon, current.borrow().disk.clone());
    while hangup.recv().await.is_some() {
        // Looking up a user can wait for a directory server.
        let loading = tokio::task::spawn_blocking(move || (source.load(), source));
        let Ok((loaded, returned)) = loading.await else { return };
        source = returned;
        match loaded {
            Ok(config) => {
                if (config.daemon, config.disk.clone()) != at_start {
                    tracing::warn!(
                        "changes under [daemon] and [disk] take effect at the next start"
                    );
                }
                config.warnings().iter().for_each(|warning| tracing::warn!("{warning}"));
                let policy = config.policy.clone();
                current.send_replace(config);
                supervisor.tell(move |supervisor| {
                    supervisor.reconfigure(policy);
                    tracing::info!("reloaded the config");
                    manager.ready("serving");
                });
            }
            Err(fault) => {
                tracing::error!("keeping the old config: {fault}; {}", fault.hint);
                manager.ready(&format!("serving with the old config: {fault}"));
            }
        }
    }
}
