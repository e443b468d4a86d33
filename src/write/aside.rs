//! Keeping what can't be published, under `spool_dir/set-aside/`. Nothing here deletes anything.

use std::fs;
use std::io;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;

use super::books::Books;
use super::op::Op;
use super::report::{Reason, SetAside};
use super::spool::{Spool, private_dir};
use super::spool_file::SpoolFile;
use crate::origin::StoreError;
use crate::path::is_within;

pub struct Aside {
    spool: Arc<Spool>,
    dir: PathBuf,
    /// Each with whether `sync` should fail on it: a program on this mount counts on its being stored.
    entries: Mutex<Vec<(SetAside, bool)>>,
    collecting: Mutex<()>,
}

impl Aside {
    pub fn new(spool: &Arc<Spool>) -> Self {
        let dir = spool.root().join("set-aside").join(format!("{}-{}", spool.id(), spool.next_file_id()));
        Self { spool: spool.clone(), dir, entries: Mutex::default(), collecting: Mutex::default() }
    }

    pub fn all(&self) -> Vec<SetAside> {
        self.entries.lock().iter().map(|(entry, _)| entry.clone()).collect()
    }

    /// What this mount has given up under `path`, unless it was written again or its copy was removed.
    pub fn unresolved(&self, path: &str) -> Vec<SetAside> {
        let entries = self.entries.lock().clone().into_iter();
        let open = entries
            .filter(|(entry, is_open)| *is_open && is_within(&entry.path, path))
            .map(|(entry, _)| entry);
        open.filter(|entry| entry.kept_at.as_ref().is_none_or(|place| place.exists())).collect()
    }

    /// All so far is from before this mount.
    pub fn inherit(&self, earlier: Vec<SetAside>) {
        let entries = &mut *self.entries.lock();
        entries.splice(..0, earlier.into_iter().map(|entry| (entry, false)));
        entries.iter_mut().for_each(|(_, is_open)| *is_open = false);
    }

    pub fn stored(&self, ops: &[Op]) {
        for (entry, is_open) in self.entries.lock().iter_mut().filter(|(_, is_open)| *is_open) {
            *is_open = ops.iter().all(|op| op.path() != entry.path);
        }
    }

    /// Blocking. Notes a change, and keeps its bytes if it has any here.
    pub fn add(&self, path: &str, reason: Reason, file: Option<&SpoolFile>) -> io::Result<()> {
        let kept_at = file.map(|file| self.keep(path, file)).transpose()?;
        let entry = SetAside { path: path.to_owned(), reason, kept_at };
        tracing::warn!("set aside: {entry}");
        let entries = &mut *self.entries.lock();
        // An open log is given up again with every snapshot.
        if entries.last().is_none_or(|(last, _)| *last != entry) {
            entries.push((entry, true));
        }
        Ok(())
    }

    fn keep(&self, path: &str, file: &SpoolFile) -> io::Result<PathBuf> {
        let keep = |place: PathBuf| -> io::Result<PathBuf> {
            private_dir(place.parent().unwrap_or(&self.dir))?;
            match fs::hard_link(file.path(), &place) {
                Err(_) if is_same_file(&file.path(), &place) => {}
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => return Err(error),
                Err(_) => drop(fs::copy(file.path(), &place)?),
                Ok(()) => {}
            }
            Ok(place)
        };
        let is_plain = Path::new(path).components().all(|part| matches!(part, Component::Normal(_)));
        let by_name = is_plain.then(|| keep(self.dir.join(path)).ok()).flatten();
        let by_number = || keep(self.dir.join(format!("{}-{}", file.id, self.entries.lock().len())));
        // A full drive may have no room for a directory, but has some for a name.
        let beside = |_| keep(self.spool.root().join(format!("set-aside-{}-{}", self.spool.id(), file.id)));
        by_name.map_or_else(|| by_number().or_else(beside), Ok)
    }

    /// Blocking. Must precede the end of the changes in the journal.
    pub fn sync(&self) -> io::Result<()> {
        match self.entries.lock().iter().any(|(entry, _)| entry.kept_at.is_some()) {
            true => Ok(nix::unistd::syncfs(fs::File::open(self.spool.dir())?)?),
            false => Ok(()),
        }
    }

    pub async fn collect_often(self: Arc<Self>, books: Arc<Books>) {
        loop {
            books.until(|core| !core.given_up().is_empty()).await;
            if let Err(error) = self.collect(&books).await {
                let cause = error.to_string();
                books.stall(&StoreError::Local { key: self.dir.display().to_string(), cause });
                tokio::time::sleep(std::time::Duration::from_secs(2)).await;
            }
        }
    }

    /// Keeps the changes that were given up, and ends them in the journal.
    pub async fn collect(self: &Arc<Self>, books: &Arc<Books>) -> io::Result<()> {
        if books.read(|core| core.given_up().is_empty()) {
            return Ok(());
        }
        let aside = self.clone();
        books.blocking(move |books| aside.collect_now(books)).await
    }

    fn collect_now(&self, books: &Books) -> io::Result<()> {
        let _collecting = self.collecting.lock();
        let entry = |(op, reason): &(Op, Reason)| {
            let file = op.blob.as_ref().and_then(|blob| blob.spool_file());
            let is_worth_naming = !(op.is_bookkeeping() || op.is_put() && op.key.ends_with('/'));
            is_worth_naming.then(|| (op.path().to_owned(), *reason, file))
        };
        let entries: Vec<_> = books.read(|core| core.given_up().iter().map(entry).collect());
        for (path, reason, file) in entries.iter().flatten() {
            self.add(path, *reason, file.as_deref())?;
        }
        self.sync()?;
        books.edit(|core| core.end_given_up(entries.len()));
        Ok(())
    }
}

fn is_same_file(one: &Path, other: &Path) -> bool {
    use std::os::unix::fs::MetadataExt;
    let id = |path| fs::metadata(path).ok().map(|metadata| (metadata.dev(), metadata.ino()));
    id(one).is_some_and(|one| Some(one) == id(other))
}
