//! A daemon that was started only to warm a fork server, until a client claims it.
//!
//! A daemon takes its settings from the client that starts it, and an import must not decide them
//! for everyone. So it leaves for a client that would have started another kind, or if none comes.

use std::sync::Arc;

use gpud_proto::Fault;
use tokio::sync::watch;
use tokio::time::sleep;

use crate::config::Source;
use crate::supervisor::Load;
use crate::workers::UNUSED_EXIT;

#[derive(Clone)]
pub struct Standby(Arc<watch::Sender<State>>);

enum State {
    Unclaimed { settings: String, source: Source, config: Option<Vec<u8>> },
    Claimed,
    Leaving,
}

impl Standby {
    /// `settings` is the digest of its starter's. Without one, the daemon is an ordinary one.
    pub fn new(settings: Option<String>, source: &Source) -> Self {
        let unclaimed = |settings| State::Unclaimed {
            settings,
            source: source.clone(),
            config: source.contents(),
        };
        Self(Arc::new(watch::Sender::new(settings.map_or(State::Claimed, unclaimed))))
    }

    /// For a client that would otherwise have started a daemon with these settings.
    pub fn claim(&self, wanted: &str) -> Result<(), Fault> {
        let is_alike = matches!(&*self.0.borrow(), State::Unclaimed { settings, source, config }
            if settings == wanted && source.contents() == *config);
        if !is_alike {
            self.settle(State::Leaving);
        }
        self.keep()
    }

    /// For a client that begins to rely on this daemon, whether or not it has sent settings.
    pub fn keep(&self) -> Result<(), Fault> {
        self.settle(State::Claimed);
        match *self.0.borrow() {
            State::Leaving => Err(Fault::unavailable("the daemon is making way for another")),
            _ => Ok(()),
        }
    }

    /// Starts the wait for a client again.
    pub fn renew(&self) {
        self.0.send_modify(|_| {});
    }

    /// Returns once the daemon is an ordinary one.
    pub async fn claimed(&self) {
        let _ = self.0.subscribe().wait_for(|state| matches!(state, State::Claimed)).await;
    }

    /// Returns when the daemon is to exit.
    pub async fn over(&self, mut load: watch::Receiver<Load>) {
        let mut state = self.0.subscribe();
        while matches!(*state.borrow_and_update(), State::Unclaimed { .. }) {
            tokio::select! {
                biased;
                // Such as a drain, which needs no session.
                _ = load.wait_for(|load| *load != Load::Nothing) => self.settle(State::Claimed),
                _ = state.changed() => {}
                () = sleep(UNUSED_EXIT) => self.settle(State::Leaving),
            }
        }
        let _ = state.wait_for(|state| matches!(state, State::Leaving)).await;
    }

    fn settle(&self, outcome: State) {
        if matches!(*self.0.borrow(), State::Unclaimed { .. }) {
            self.0.send_replace(outcome);
        }
    }
}
