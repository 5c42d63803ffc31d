//! What outlives the machine: a folder with the records and bytes of kept learners and handles.
//!
//! A disk can hang for ever, so it is touched only on threads that nothing waits for at an exit.

mod bytes;
mod files;
mod folder;
mod format;
mod place;
mod writer;

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

pub use bytes::Owner;
pub use folder::{Contents, Folder, Found};
pub use format::{Content, Entry, Subject, boot_id};
pub use place::{Place, has_kept};
pub use writer::{Wanted, Writer};

/// Tells work on another thread that no one wants it any more.
#[derive(Clone, Default)]
struct Cancel(Arc<AtomicBool>);

impl Cancel {
    fn set(&self) {
        self.0.store(true, Ordering::Relaxed);
    }

    fn check(&self) -> io::Result<()> {
        match self.0.load(Ordering::Relaxed) {
            true => Err(io::Error::other("it was cancelled")),
            false => Ok(()),
        }
    }
}

/// Runs `work` on a thread of its own. Dropping the future cancels it.
async fn on_thread<T: Send + 'static>(
    work: impl FnOnce(&Cancel) -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    struct CancelOnDrop(Cancel);
    impl Drop for CancelOnDrop {
        fn drop(&mut self) {
            self.0.set();
        }
    }
    let (guard, (reply, result)) =
        (CancelOnDrop(Cancel::default()), tokio::sync::oneshot::channel());
    let cancel = guard.0.clone();
    let thread = std::thread::Builder::new().name("gpud-disk".into());
    thread.spawn(move || drop(reply.send(work(&cancel))))?;
    result.await.map_err(io::Error::other)?
}
