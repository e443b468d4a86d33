//! Changes to the names below the mounted directory. All of it blocks, and is durable when it returns.
//!
//! No symlink below the root is followed, so nothing outside it is ever changed.

use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use parking_lot::Mutex;
use rustc_hash::FxHashSet;
use rustix::fs::FileType;

use super::path::{Facts, kind_of, path_of, unless_absent};
use crate::origin::HIDDEN_DIR;

/// Below the root: staged files and locks. No listing shows it.
pub const SCRATCH_DIR: &str = ".warmfs/tmp/";

pub struct Tree {
    root: PathBuf,
    dir_mode: u32,
    /// Directories whose markers were deleted before their last files. Each goes with that file.
    unmarked: Mutex<FxHashSet<PathBuf>>,
}

/// Succeeds also if it is there.
pub fn make_dir(path: &Path, mode: u32) -> io::Result<()> {
    match DirBuilder::new().mode(mode).create(path) {
        Err(error) if error.kind() != io::ErrorKind::AlreadyExists => Err(error),
        // Whoever made it may not have synced yet.
        _ => sync_parent(path),
    }
}

pub fn sync_parent(path: &Path) -> io::Result<()> {
    match File::open(path.parent().unwrap_or(path)).and_then(|dir| dir.sync_all()) {
        // Some file systems can't sync a directory, and a directory that is gone has nothing to keep.
        Err(error) if matches!(error.raw_os_error(), Some(libc::EINVAL | libc::ENOENT)) => Ok(()),
        outcome => outcome,
    }
}

fn is_dir(path: &Path) -> io::Result<bool> {
    Ok(unless_absent(fs::symlink_metadata(path))?.is_some_and(|found| found.is_dir()))
}

/// Removes a directory that holds nothing but directories. Returns whether it is gone.
fn remove_if_hollow(path: &Path) -> io::Result<bool> {
    if !is_dir(path)? {
        return Ok(false);
    }
    for entry in fs::read_dir(path)? {
        if !remove_if_hollow(&entry?.path())? {
            return Ok(false);
        }
    }
    remove_if_empty(path)
}

fn remove_if_empty(path: &Path) -> io::Result<bool> {
    match unless_absent(fs::remove_dir(path)) {
        Err(error) if matches!(error.raw_os_error(), Some(libc::ENOTEMPTY | libc::EEXIST)) => Ok(false),
        outcome => outcome.map(|_| true),
    }
}

impl Tree {
    pub fn new(root: &str, dir_mode: u32) -> Self {
        Self { root: path_of(root), dir_mode, unmarked: Mutex::default() }
    }

    pub fn scratch(&self) -> PathBuf {
        self.root.join(SCRATCH_DIR)
    }

    pub fn dir_mode(&self) -> u32 {
        self.dir_mode
    }

    /// The directories from the root down to `path`, without either.
    fn between<'a>(&self, path: &'a Path) -> io::Result<Vec<&'a Path>> {
        if !path.starts_with(&self.root) || path.iter().any(|name| name == "..") {
            return Err(io::Error::other("it is outside the mounted directory"));
        }
        let mut dirs: Vec<_> = path.ancestors().take_while(|dir| *dir != self.root).skip(1).collect();
        dirs.reverse();
        Ok(dirs)
    }

    fn ensure_dir(&self, dir: &Path, mode: u32) -> io::Result<()> {
        if is_dir(dir)? {
            return Ok(());
        }
        make_dir(dir, mode)?;
        let in_the_way = || io::Error::other(format!("{} is there, and is no directory", dir.display()));
        is_dir(dir)?.then_some(()).ok_or_else(in_the_way)
    }

    /// Makes the directories above `path`, but never the root.
    pub fn make_way(&self, path: &Path) -> io::Result<()> {
        self.between(path)?.into_iter().try_for_each(|dir| self.ensure_dir(dir, self.dir_mode))
    }

    pub fn make(&self, dir: &Path, mode: u32) -> io::Result<()> {
        self.unmarked.lock().remove(dir);
        self.make_way(dir)?;
        self.ensure_dir(dir, mode)
    }

    /// Renames a staged file or symlink into place.
    pub fn place(&self, staged: &Path, path: &Path) -> io::Result<()> {
        match fs::rename(staged, path) {
            // A crash can leave a directory that was to go with its last file.
            Err(error) if error.kind() == io::ErrorKind::IsADirectory && remove_if_hollow(path)? => {
                fs::rename(staged, path)
            }
            outcome => outcome,
        }?;
        sync_parent(path)
    }

    /// Removes what `key` names, if the name is that kind of thing.
    pub fn remove(&self, key: &str) -> io::Result<()> {
        let path = path_of(key);
        for dir in self.between(&path)? {
            if !is_dir(dir)? {
                return fs::metadata(&self.root).map(drop);
            }
        }
        match unless_absent(Facts::at(&path))?.map(|facts| facts.kind()).filter(|kind| *kind == kind_of(key))
        {
            None => return fs::metadata(&self.root).map(drop),
            Some(FileType::Directory) => _ = self.unmarked.lock().insert(path.clone()),
            Some(_) => {
                unless_absent(fs::remove_file(&path))?;
                sync_parent(&path)?;
            }
        }
        self.prune(if key.ends_with('/') { &path } else { path.parent().unwrap_or(&path) })
    }

    /// Removes `dir` and those above it, as far as they are unmarked and empty.
    fn prune(&self, dir: &Path) -> io::Result<()> {
        let mut unmarked = self.unmarked.lock();
        for dir in dir.ancestors().take_while(|dir| *dir != self.root) {
            // A mount of that directory itself leaves its hidden one behind.
            let is_gone = unmarked.contains(dir)
                && (remove_if_empty(dir)?
                    || remove_if_hollow(&dir.join(HIDDEN_DIR))? && remove_if_empty(dir)?);
            if !is_gone {
                break;
            }
            unmarked.remove(dir);
            sync_parent(dir)?;
        }
        Ok(())
    }
}
