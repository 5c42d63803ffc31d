//! Lists the open files of bytes: whose each is, how large, and whether it has been checked.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, Weak};

use super::format::Content;
use crate::base::lock;

/// A file takes room for as long as it is open, whether or not it still has a name.
#[derive(Default)]
pub struct Files {
    known: Mutex<Vec<Known>>,
    /// One copy at a time, so that the room that it has found is still there.
    pub copying: tokio::sync::Mutex<()>,
    /// The same for what is not kept, which must never delay what is.
    pub offloading: tokio::sync::Mutex<()>,
}

pub struct Known {
    file: Weak<OwnedFd>,
    pub id: String,
    uid: u32,
    length: u64,
    /// What an earlier daemon said of it, until that has been checked.
    pub unchecked: Option<Content>,
}

impl Files {
    pub fn add_unchecked(&self, file: File, id: &str, uid: u32, content: Content) -> Arc<OwnedFd> {
        let file = Arc::new(file.into());
        self.add(&file, id, uid, content.length, Some(content));
        file
    }

    pub fn add(
        &self,
        file: &Arc<OwnedFd>,
        id: &str,
        uid: u32,
        length: u64,
        unchecked: Option<Content>,
    ) {
        let mut known = lock(&self.known);
        known.retain(|each| each.file.strong_count() > 0);
        known.push(Known { file: Arc::downgrade(file), id: id.into(), uid, length, unchecked });
    }

    pub fn with<T>(&self, file: &Arc<OwnedFd>, read: impl FnOnce(&mut Known) -> T) -> Option<T> {
        lock(&self.known).iter_mut().find(|each| each.file.as_ptr() == Arc::as_ptr(file)).map(read)
    }

    /// Without the file that this thing's new one will replace.
    pub fn held_beside(&self, id: &str, uid: u32) -> u64 {
        let counts =
            |each: &&Known| each.uid == uid && each.id != id && each.file.strong_count() > 0;
        lock(&self.known).iter().filter(counts).map(|each| each.length).sum()
    }
}
