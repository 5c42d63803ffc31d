//! Removes the named shared memory and semaphores that an ended learner has made.
//!
//! Its processes list each in a folder that is named after the learner, so the list outlasts
//! workers and daemons. An entry is a symbolic link with the file's name, whose text is its inode.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

const SHARED: &str = "/dev/shm";

/// The path of a learner's list, which exists only once it has had an entry.
pub fn list_of(learner: &str) -> String {
    format!("{SHARED}/gpud-{learner}")
}

/// Removes a list and what it names, unless someone other than `uid` has made it.
pub fn remove(list: &str, uid: u32) {
    if !fs::symlink_metadata(list).is_ok_and(|found| found.is_dir() && found.uid() == uid) {
        return;
    }
    for entry in fs::read_dir(list).into_iter().flatten().flatten() {
        let file = Path::new(SHARED).join(entry.file_name());
        // Another program may have taken the name since.
        if let (Ok(found), Ok(inode)) = (fs::symlink_metadata(&file), fs::read_link(entry.path()))
            && inode == Path::new(&found.ino().to_string())
        {
            let _ = fs::remove_file(file);
        }
        let _ = fs::remove_file(entry.path());
    }
    let _ = fs::remove_dir(list);
}
