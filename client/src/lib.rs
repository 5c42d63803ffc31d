//! An async client for the gpud daemon.
//!
//! A [`Session`] owns [`Handle`]s, which hold files, and [`Learner`]s, which train on them.
//! Destroying a learner gives all its memory back and leaves the handles for the next one.
//!
//! ```no_run
//! # async fn example() -> gpud_client::Result<()> {
//! use gpud_client::{Client, Length, Plan, Target};
//!
//! let client = Client::connect(&Target::from_env()?).await?;
//! let session = client.session("example").await?;
//! let source = session.put_file("model.py").await?;
//! let data = session.put_file("train.npz").await?;
//!
//! let learner = session.create("net", source.model("build")).await?;
//! let training = learner.train(Plan::new(data.data(), Length::Epochs(10))).await?;
//! println!("loss: {:?}", training.finish().await?.epoch_loss);
//! let weights = learner.export().await?.bytes().await?;
//! println!("freed: {:?} bytes", learner.destroy().await?.freed_bytes);
//! # Ok(())
//! # }
//! ```
//!
//! The methods of [`Client`] that return a [`Fault`] are the plain gRPC calls.

#![warn(missing_docs)]

mod calls;
mod checkpoints;
mod connect;
mod descriptors;
mod error;
mod handle;
mod learner;
mod queue;
mod session;
mod target;
mod warming;
mod work;

pub use checkpoints::full_path;
pub use connect::Client;
pub use error::{Error, Result};
pub use gpud_proto::{CPU, Code, Fault, PROTOCOL, Reason, VERSION, training, units, v1};
pub use handle::Handle;
pub use learner::{Learner, Length, Plan, Training};
pub use session::Session;
pub use target::Target;
pub use work::Waiting;
