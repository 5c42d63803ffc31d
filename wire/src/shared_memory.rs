//! Removes the named shared memory and semaphores that an ended learner has made.
//!
//! Its processes list each in a folder that is named after the learner, so the list outlasts
//! workers and daemons. An entry is a symbolic link with the file's name, whose text is its inode.
//! For a folder of an import's drafts, the text is its path.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

/// The variable that gives the path of the list to the programs that a learner runs.
pub const LIST: &str = "GPUD_SHARED_MEMORY";
const SHARED: &str = "/dev/shm";
/// How `python/gpud/_runtime/drafts.py` begins the name of a folder.
const DRAFTS: &str = "gpud-drafts-";
/// How torch, joblib and loky begin their names. The id of the process that made each comes next.
const BEFORE_A_PID: [&str; 3] = ["torch_", "joblib_memmapping_folder_", "sem.loky-"];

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
        if entry.file_name().to_string_lossy().starts_with(DRAFTS)
            && let Ok(folder) = fs::read_link(entry.path())
            && folder.is_absolute()
            && folder.ends_with(entry.file_name())
        {
            let _ = fs::remove_dir_all(folder);
        }
        let _ = fs::remove_file(entry.path());
    }
    let _ = fs::remove_dir(list);
}

/// Removes this user's files that are named after these processes, which have been killed together
/// with the helpers that would have removed them.
pub fn remove_named_after(pids: &[u32]) {
    for entry in fs::read_dir(SHARED).into_iter().flatten().flatten() {
        let name = entry.file_name().to_string_lossy().into_owned();
        let rest = BEFORE_A_PID.iter().find_map(|prefix| name.strip_prefix(prefix));
        let pid = rest.and_then(|rest| rest.split(['_', '-']).next()?.parse().ok());
        if pid.is_some_and(|pid| pids.contains(&pid))
            && entry.metadata().is_ok_and(|found| found.uid() == crate::paths::own_uid())
        {
            let _ = fs::remove_file(entry.path()).or_else(|_| fs::remove_dir_all(entry.path()));
        }
    }
}
