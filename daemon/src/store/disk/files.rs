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
    /// Held while it is read into host memory.
    pub loading: Arc<tokio::sync::Mutex<()>>,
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
        let (file, id) = (Arc::downgrade(file), id.into());
        known.push(Known { file, id, uid, length, unchecked, loading: Arc::default() });
    }

    pub fn with<T>(&self, file: &Arc<OwnedFd>, read: impl FnOnce(&mut Known) -> T) -> Option<T> {
        lock(&self.known).iter_mut().find(|each| each.file.as_ptr() == Arc::as_ptr(file)).map(read)
    }

    /// The bytes of this user's other things, and those of this thing, which a new file replaces.
    pub fn held(&self, id: &str, uid: u32) -> [u64; 2] {
        let known = lock(&self.known);
        let theirs = known.iter().filter(|each| each.uid == uid && each.file.strong_count() > 0);
        [false, true].map(|is_own| {
            theirs.clone().filter(|each| (each.id == id) == is_own).map(|each| each.length).sum()
        })
    }
}
