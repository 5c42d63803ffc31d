//! An async client for the gpud daemon.
//!
//! ```no_run
//! # async fn example() -> Result<(), gpud_client::Fault> {
//! use gpud_client::{Client, Target, v1};
//!
//! let client = Client::connect(&Target::from_env()?).await?;
//! let session = client.open_session(v1::OpenSessionRequest::default()).await?;
//! let command = vec!["/bin/sleep".into(), "60".into()];
//! let request = v1::CreateLearnerRequest { session: session.id, command, ..Default::default() };
//! let learner = client.create_learner(request).await?;
//! println!("{:?}", client.destroy_learner(&learner.id).await?.receipt);
//! # Ok(())
//! # }
//! ```

mod calls;
mod connect;
mod descriptors;
mod target;

pub use connect::Client;
pub use gpud_proto::{CPU, Code, Fault, PROTOCOL, VERSION, v1};
pub use target::Target;
