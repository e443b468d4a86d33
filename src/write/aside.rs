//! Keeping what can't be published, under `spool_dir/set-aside/`. Nothing here deletes anything.

use std::ffi::OsString;
use std::fs;
use std::io;
use std::path::{Component, Path, PathBuf};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use super::books::Books;
use super::op::Op;
use super::report::{Reason, SetAside};
use super::spool::Spool;
use super::spool_file::SpoolFile;
use crate::handover::{Handover, Table, Tag};
use crate::origin::StoreError;
use crate::path::is_within;
use crate::private_dir::private_dir;

pub(super) const ASIDE_DIR: &str = "set-aside";

/// The entries, by position.
const ENTRIES: Table<usize, (String, Reason, Option<OsString>, bool)> = Table::new(Tag::Aside);

pub struct Aside {
    spool: Arc<Spool>,
    dir: PathBuf,
    /// The flag is true if `sync` should fail for the entry, because a program on this mount expects it to be stored.
    entries: Mutex<Vec<(SetAside, bool)>>,
    collecting: Mutex<()>,
    handover: OnceLock<Handover>,
}

impl Aside {
    pub fn new(spool: &Arc<Spool>) -> Self {
        let dir = spool.root().join(ASIDE_DIR).join(format!("{}-{}", spool.id(), spool.next_file_id()));
        let (entries, collecting, handover) = Default::default();
        Self { spool: spool.clone(), dir, entries, collecting, handover }
    }

    pub fn resume(&self, handover: &Handover) -> io::Result<()> {
        let mut rows = handover.take(ENTRIES)?;
        rows.sort_by_key(|(position, _)| *position);
        self.entries.lock().extend(rows.into_iter().map(|(_, (path, reason, place, is_open))| {
            (SetAside { path, reason, kept_at: place.map(Into::into) }, is_open)
        }));
        Ok(())
    }

    /// From now on, records the entries in the handover for the next server.
    pub fn keep_in(&self, handover: &Handover) {
        _ = self.handover.set(handover.clone());
        self.entries.lock().iter().enumerate().for_each(|(position, entry)| self.record(position, entry));
    }

    fn record(&self, position: usize, (entry, is_open): &(SetAside, bool)) {
        let row = (entry.path.clone(), entry.reason, entry.kept_at.clone().map(Into::into), *is_open);
        self.handover.get().into_iter().for_each(|handover| handover.put(ENTRIES, &position, &row));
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

    /// Adds the `earlier` entries, and marks all so far as from before this mount, so that `sync` doesn't fail for
    /// them.
    pub fn inherit(&self, earlier: Vec<SetAside>) {
        let entries = &mut *self.entries.lock();
        entries.splice(..0, earlier.into_iter().map(|entry| (entry, false)));
        entries.iter_mut().for_each(|(_, is_open)| *is_open = false);
    }

    pub fn stored(&self, ops: &[Op]) {
        for (position, entry) in self.entries.lock().iter_mut().enumerate() {
            if entry.1 && ops.iter().any(|op| op.path() == entry.0.path) {
                entry.1 = false;
                self.record(position, entry);
            }
        }
    }

    /// Blocking. Notes a change, and keeps its bytes if it has any here.
    pub fn add(&self, path: &str, reason: Reason, file: Option<&SpoolFile>) -> io::Result<()> {
        let kept_at = file.map(|file| self.keep(path, file)).transpose()?;
        let entry = SetAside { path: path.to_owned(), reason, kept_at };
        tracing::warn!("set aside: {entry}");
        let entries = &mut *self.entries.lock();
        // An open log is given up again with every snapshot, but needs only one entry.
        if entries.last().is_none_or(|(last, _)| *last != entry) {
            self.record(entries.len(), &(entry.clone(), true));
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
        // A full drive may have no room for a new directory, but still have some for a link in an existing one.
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
