//! Defines the requests that Python sends to the bridge, and answers each by calling the daemon.

use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use gpud_client::{Client, Code, Fault, units, v1 as pb};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::sleep;

use super::Bridge;
use crate::context::admission::connect_if_needed;

/// How long a learner that is finishing holds up a user who has not asked to wait for it.
const BRIEF_WAIT: Duration = Duration::from_secs(5);

#[derive(Clone, Deserialize)]
#[serde(tag = "op", rename_all = "snake_case")]
pub enum Request {
    Status,
    Create {
        request: Box<pb::CreateLearnerRequest>,
    },
    Attach {
        name: String,
    },
    Info {
        id: String,
    },
    /// Waits until the learner has ended, or has been parked more than `parkings` times.
    Wait {
        id: String,
        #[serde(default)]
        parkings: Option<u32>,
    },
    Park {
        id: String,
        #[serde(default)]
        device: Option<String>,
        #[serde(default)]
        reason: Option<String>,
        #[serde(default)]
        lossless: bool,
        #[serde(default)]
        with_loss: bool,
    },
    Resume {
        id: String,
    },
    Destroy {
        id: String,
    },
    Checkpoint {
        request: pb::CheckpointRequest,
    },
    Acknowledge {
        id: String,
    },
    Confirm {
        id: String,
    },
    /// Ends a learner once it has finished its work. If `is_brief`, this waits only a little.
    Finish {
        id: String,
        #[serde(default)]
        is_brief: bool,
    },
    Store {
        label: String,
    },
    Open {
        id: String,
    },
    Release {
        id: String,
    },
    /// Parses a size, so that Python needs no parser of its own.
    Size {
        text: String,
        total: u64,
    },
    /// The answer is a socket, on which the updates come.
    WaitWork(pb::WaitWorkRequest),
    CancelWork {
        id: String,
    },
    Close,
}

pub type Answer = Result<(Value, Option<OwnedFd>), Fault>;

fn value(message: impl serde::Serialize) -> (Value, Option<OwnedFd>) {
    (json!(message), None)
}

/// If the learner has ended or been parked already, Python finds that out by the missing socket.
async fn with_socket(client: &Client, learner: pb::Learner) -> Answer {
    match client.connect_to_learner(&learner.id).await {
        Err(fault) if fault.code() == Code::FailedPrecondition => Ok(value(learner)),
        socket => Ok((json!(learner), Some(socket?))),
    }
}

async fn until(
    client: &Client,
    id: &str,
    reached: impl Fn(&pb::Learner) -> bool,
) -> Result<pb::Learner, Fault> {
    let mut changes = client.watch_learner(id).await?;
    while let Some(learner) = changes.message().await? {
        if reached(&learner) {
            return Ok(learner);
        }
    }
    Err(Fault::unavailable("the daemon is stopping"))
}

impl Bridge {
    pub(super) async fn forward(
        &self,
        request: Request,
        fd: Option<&OwnedFd>,
        on_wait: impl Fn(String) + Send + Sync + 'static,
    ) -> Answer {
        match request {
            Request::Status => Ok(value(self.client(true).await?.status().await?)),
            Request::Create { request } => {
                drop(self.pending_destroys.write().await);
                let (client, session) = self.session().await?;
                let request = pb::CreateLearnerRequest { session, ..*request };
                let learner = client.clone().on_wait(on_wait).create_learner(request).await?;
                let id = learner.id.clone();
                let answer = with_socket(&client, learner).await;
                if answer.is_err() {
                    // Python never gets this learner's id, so destroy it here.
                    let _ = async { self.client(false).await?.destroy_learner(&id).await }.await;
                }
                answer
            }
            Request::Attach { name } => {
                let (client, _) = self.session().await?;
                // One that is starting for the first time has no socket yet.
                let has_begun = |each: &pb::Learner| {
                    each.pid.is_some() || each.end.is_some() || each.parkings > 0
                };
                // An id also reaches a learner that ends with another process.
                let id = match client.learner(&name).await {
                    Ok(learner) if learner.id == name && learner.end.is_none() => name,
                    _ => match client.kept_learner(&name).await {
                        Ok(learner) => learner.id,
                        Err(fault) => {
                            return super::work::ended_unseen(&client, name)
                                .await
                                .ok_or(fault)
                                .map(value);
                        }
                    },
                };
                let learner = until(&client, &id, has_begun).await?;
                with_socket(&client, learner).await
            }
            Request::Park { id, device, reason, lossless, with_loss } => {
                let request = pb::ParkRequest { learner: id, device, reason, lossless, with_loss };
                let client = self.client(false).await?;
                if lossless && !client.daemon().parks_losslessly {
                    let message = "the daemon is older too, and could lose a part of it";
                    let hint = format!(
                        "restart the daemon with systemctl or `kill {}`, which keep every learner; `gpud stop` does not",
                        client.daemon().pid
                    );
                    return Err(Fault::precondition(message, hint));
                }
                Ok(value(client.park_learner(request).await?))
            }
            Request::Resume { id } => {
                drop(self.pending_destroys.write().await);
                let client = self.client(false).await?.on_wait(on_wait);
                with_socket(&client, client.resume_learner(&id).await?).await
            }
            Request::Info { id } => Ok(value(self.client(false).await?.learner(&id).await?)),
            Request::Wait { id, parkings } => {
                let is_over = |each: &pb::Learner| {
                    each.receipt.is_some()
                        // The count is behind if it has come back from an older file.
                        || (parkings.is_some() && each.state() == pb::State::Parked)
                        || (each.end.is_none() && parkings.is_some_and(|n| each.parkings > n))
                };
                Ok(value(until(&self.client(false).await?, &id, is_over).await?))
            }
            Request::Destroy { id } => {
                Ok(value(self.client(false).await?.destroy_learner(&id).await?))
            }
            Request::Checkpoint { request } => {
                Ok(value(self.client(false).await?.checkpoint_learner(request).await?))
            }
            Request::Acknowledge { id } => {
                Ok(value(self.client(false).await?.acknowledge_crash(&id).await?))
            }
            Request::Confirm { id } => match self.client(false).await?.confirm_learner(&id).await {
                // An older system daemon has replaced the namesake already.
                Err(fault) if fault.code() == Code::Unimplemented => Ok(value([(); 0])),
                confirmed => confirmed.map(|learner| value(learner.replacing)),
            },
            Request::Finish { id, is_brief } => {
                let client = self.client(false).await?;
                tokio::select! {
                    ended = client.finish_learner(&id) => Ok(value(ended?)),
                    () = sleep(BRIEF_WAIT), if is_brief => Ok(value(client.learner(&id).await?)),
                }
            }
            Request::Store { label } => {
                let memfd = fd.ok_or_else(|| Fault::invalid("the memfd is missing", ""))?;
                let (client, session) = self.session().await?;
                Ok(value(client.store_memfd(&session, &label, memfd.as_fd()).await?))
            }
            Request::Open { id } => {
                Ok((Value::Null, Some(self.client(false).await?.open_memfd(&id).await?)))
            }
            Request::Release { id } => {
                Ok(value(self.client(false).await?.release_handle(&id).await?))
            }
            Request::Size { text, total } => Ok(value(text.parse::<units::Size>()?.of(total))),
            Request::WaitWork(request) => {
                Ok((Value::Null, Some(super::work::relay(&self.target.clone()?, request).await?)))
            }
            Request::CancelWork { id } => {
                Ok(value(self.client(false).await?.cancel_work(&id).await?))
            }
            Request::Close => {
                let Some(session) = self.link.lock().await.session.clone() else {
                    return Ok(value(()));
                };
                Ok(value(self.client(false).await?.finish_session(&session).await?))
            }
        }
    }

    /// The connection to the daemon. Unless `start` is set, a daemon is started only if it would
    /// have something to adopt.
    async fn client(&self, start: bool) -> Result<Client, Fault> {
        let mut link = self.link.lock().await;
        if let Some(client) = link.client.clone().filter(Client::is_connected) {
            return Ok(client);
        }
        let target = self.target.clone()?;
        let client = if start {
            Some(Client::connect(&target).await?)
        } else {
            connect_if_needed(&target).await?
        };
        (link.client, link.joined) = (client.clone(), false);
        client.ok_or_else(|| {
            Fault::new(
                Code::NotFound,
                "the daemon was stopped, which ends every learner and handle",
                "create it again",
            )
        })
    }

    /// The daemon and this process's session with it, resumed after a restart.
    async fn session(&self) -> Result<(Client, String), Fault> {
        let client = self.client(true).await?;
        let mut link = self.link.lock().await;
        if !link.joined {
            let request = pb::OpenSessionRequest {
                label: self.label.clone(),
                tie: pb::Tie::Parent.into(),
                resume: link.session.clone(),
                lease_seconds: None,
            };
            (link.session, link.joined) = (Some(client.open_session(request).await?.id), true);
        }
        Ok((client, link.session.clone().unwrap_or_default()))
    }
}
