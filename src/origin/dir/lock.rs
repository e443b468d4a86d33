//! The right to change one name, among all nodes, from nothing but `rename`. All of it blocks.
//!
//! The lock is a directory, and its holder's staged file lies in it: a directory can be renamed only over an empty
//! one. Another node breaks a lock that stays by removing that file. The holder then has nothing left to rename
//! into place, so a node that was frozen in the middle of a commit changes nothing when it comes back.

use std::fs;
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use sha2::{Digest, Sha256};

use super::path::unless_absent;

/// A holder needs a few calls. One that is broken too soon only has to stage its file again.
const LONGEST_HOLD: Duration = Duration::from_secs(2);
const POLL: Duration = Duration::from_millis(5);

/// The places that one staged file can be in.
pub struct Places {
    pub staged: PathBuf,
    /// In the directory that is to become the lock.
    offered: PathBuf,
    pub locked: PathBuf,
}

fn parent(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}

impl Places {
    /// `name` is the target's path below the root, which is the same on every node.
    pub fn new(scratch: &Path, name: &str, id: &str) -> Self {
        let own = scratch.join(nix::unistd::geteuid().to_string());
        let lock = scratch.join(format!("lock-{}", hex::encode(&Sha256::digest(name)[..16])));
        Self { staged: own.join(id), offered: own.join(format!("{id}.lock/{id}")), locked: lock.join(id) }
    }

    /// Moves the staged file to [`Self::locked`].
    pub fn lock(&self, dir_mode: u32) -> io::Result<()> {
        let (offer, lock) = (parent(&self.offered), parent(&self.locked));
        fs::DirBuilder::new().mode(dir_mode).create(offer)?;
        fs::rename(&self.staged, &self.offered)?;
        let mut watched = (None, Instant::now());
        loop {
            match fs::rename(offer, lock) {
                Err(error) if matches!(error.raw_os_error(), Some(libc::ENOTEMPTY | libc::EEXIST)) => {}
                outcome => return outcome,
            }
            let first = unless_absent(fs::read_dir(lock))?.and_then(|mut entries| entries.next());
            match first.transpose()?.map(|entry| entry.path()) {
                holder if holder != watched.0 => watched = (holder, Instant::now()),
                _ if watched.1.elapsed() < LONGEST_HOLD => std::thread::sleep(POLL),
                Some(holder) => _ = unless_absent(fs::remove_file(holder))?,
                None => {
                    return Err(io::Error::other("the file system does not rename over an empty directory"));
                }
            }
        }
    }

    /// Takes the file back, if it has not been placed.
    pub fn unlock(&self) {
        for place in [&self.offered, &self.locked] {
            _ = fs::rename(place, &self.staged);
            // This fails if the lock is another's by now.
            _ = fs::remove_dir(parent(place));
        }
    }

    pub fn clear(&self) -> io::Result<()> {
        self.unlock();
        unless_absent(fs::remove_file(&self.staged)).map(drop)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_holder_that_stays_is_broken_and_can_then_place_nothing() {
        let dir = tempfile::tempdir().unwrap();
        let [frozen, next] = ["frozen", "next"].map(|id| Places::new(dir.path(), "name", id));
        fs::create_dir(parent(&frozen.staged)).unwrap();
        for places in [&frozen, &next] {
            fs::write(&places.staged, "").unwrap();
            places.lock(0o755).unwrap();
        }
        assert!(!frozen.locked.exists());
        frozen.clear().unwrap();
        assert!(next.locked.exists());
        next.unlock();
        assert!(next.staged.exists() && !parent(&next.locked).exists());
    }
}
