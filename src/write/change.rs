//! Telling the ledger what a system call did.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use super::blob::Blob;
use super::janitor::Chore;
use super::op::{Class, Op, Seq, key_of};
use super::record::{Draft, Record};
use super::spool_file::SpoolFile;
use super::{Ledger, State};
use crate::index::Kind;
use crate::path::split;
use crate::store::HIDDEN_DIR;

/// The pause between uploads of a file that keeps changing and is not a live file.
pub(super) const REWRITE_PAUSE: Duration = Duration::from_secs(2);

/// New content for a name.
pub struct Publication<'a> {
    pub path: &'a str,
    pub kind: Kind,
    pub blob: &'a Arc<Blob>,
    pub mtime: SystemTime,
    /// What the name held until now, as far as the store and the ledger know.
    pub replaces: Option<&'a Arc<Blob>>,
    /// The place in the order that it inherits: from its close, or from its earlier name.
    pub first: Option<Seq>,
    /// A copy of a file that is still open.
    pub is_snapshot: bool,
}

/// Changes that are journalled together.
pub struct Change<'a> {
    ledger: &'a Ledger,
    state: &'a mut State,
    records: Vec<Record>,
    now: Instant,
}

impl Ledger {
    /// After a crash, all that `make` did has happened or none of it.
    pub fn change<T>(&self, make: impl FnOnce(&mut Change) -> T) -> T {
        let state = &mut *self.state.lock();
        let mut change = Change { ledger: self, state, records: Vec::new(), now: Instant::now() };
        let made = make(&mut change);
        let records = change.records;
        self.commit(state, records);
        self.work.notify_one();
        made
    }

    fn class_of(&self, path: &str, kind: Kind) -> Class {
        let (dir, name) = split(path);
        match kind {
            Kind::Dir => Class::Directory,
            Kind::Symlink => Class::Link,
            Kind::File if dir == HIDDEN_DIR => Class::Snapshot,
            Kind::File if self.options.commit_markers.matches(name) => Class::Marker,
            Kind::File if self.is_live(path) => Class::Live,
            Kind::File => Class::Data,
        }
    }
}

impl Change<'_> {
    /// `file` is being written, under this name from now on.
    pub fn draft(&mut self, file: &SpoolFile, path: &str) {
        let flushed = self.state.drafts.get(&file.id).and_then(|draft| draft.flushed);
        self.set_draft(file, Draft { path: path.to_owned(), flushed });
        self.ledger.want_noted(self.state, path);
    }

    /// `file` seems closed: later markers and deletes wait for it.
    pub fn hold(&mut self, file: &SpoolFile) {
        if let Some(draft) = self.state.drafts.get(&file.id).filter(|draft| draft.flushed.is_none()).cloned()
        {
            let flushed = Some(self.state.next_seq());
            self.set_draft(file, Draft { flushed, ..draft });
        }
    }

    /// Ends a hold, and returns its place in the order.
    pub fn lift_hold(&mut self, file: &SpoolFile) -> Option<Seq> {
        let draft = self.state.drafts.get(&file.id).filter(|draft| draft.flushed.is_some())?.clone();
        let flushed = draft.flushed;
        self.set_draft(file, Draft { flushed: None, ..draft });
        flushed
    }

    /// The writing goes on in another spool file.
    pub fn move_draft(&mut self, from: &SpoolFile, to: &SpoolFile) {
        if let Some(draft) = self.state.drafts.get(&from.id).cloned() {
            self.end_draft(from);
            self.set_draft(to, draft);
        }
    }

    /// Returns the place of its hold, if it had one.
    pub fn end_draft(&mut self, file: &SpoolFile) -> Option<Seq> {
        let draft = self.state.drafts.remove(&file.id)?;
        self.records.push(Record::DraftEnded(file.id));
        draft.flushed
    }

    fn set_draft(&mut self, file: &SpoolFile, draft: Draft) {
        self.records.push(Record::Draft(file.id, draft.clone()));
        self.state.drafts.insert(file.id, draft);
    }

    /// The place in the order of what is owed for this name.
    pub fn place_of(&self, path: &str, kind: Kind) -> Option<Seq> {
        self.state.queue.get(&key_of(path, kind)).map(|op| op.first)
    }

    pub fn put(&mut self, new: Publication) {
        let class = match self.ledger.class_of(new.path, new.kind) {
            // Open or not, a marker vouches for the files before it.
            class if class == Class::Marker || !new.is_snapshot => class,
            _ => Class::Snapshot,
        };
        let mut op = self.op(new.path, new.kind, class, Some(new.blob), new.replaces);
        op.mtime = new.mtime;
        op.first = new.first.unwrap_or(op.seq);
        op.unsent = op.first;
        let spooled = new.blob.places().spooled.as_ref().map(|spooled| spooled.synced);
        if let (Some(&last), Some(_)) = (self.state.recent.get(&op.key), spooled) {
            let is_live = matches!(class, Class::Live | Class::Snapshot);
            op.quiet_until = last + if is_live { self.ledger.options.live_interval } else { REWRITE_PAUSE };
        }
        if spooled == Some(false) {
            self.state.unsynced.push_back((Some(self.now), Arc::downgrade(new.blob)));
        }
        if class == Class::Data {
            (self.state.last_close, self.state.last_dir) = (Some(self.now), Some(op.dir().into()));
        }
        self.state.largest_file = self.state.largest_file.max(new.blob.len());
        self.ledger.want_noted(self.state, &op.key);
        self.push(op);
    }

    /// The program has asked for `blob` to be on disk.
    pub fn sync_soon(&mut self, blob: &Arc<Blob>) {
        self.state.unsynced.push_front((None, Arc::downgrade(blob)));
        self.ledger.sync_work.notify_one();
    }

    /// Gives a directory a marker, so that it outlives its last file.
    pub fn keep_dir(&mut self, path: &str, marker: &Arc<Blob>) {
        let op = self.op(path, Kind::Dir, Class::Kept, Some(marker), Some(marker));
        self.push(op);
    }

    pub fn delete(&mut self, path: &str, kind: Kind, held: &Arc<Blob>) {
        let op = self.op(path, kind, self.ledger.class_of(path, kind), None, Some(held));
        if self.state.queue.get(&op.key).is_some_and(|older| older.blob.is_some()) {
            self.state.last_cancel = Some(op.seq);
            self.records.push(Record::Cancelled(op.seq));
        }
        self.push(op);
    }

    /// Nothing will read `blob` under any name again, so the cache need not keep it.
    pub fn forget(&mut self, blob: &Blob) {
        let object = blob.object().filter(|object| object.size > 0 && self.ledger.uploads());
        self.state.chores.extend(object.map(Chore::Evict));
    }

    fn op(
        &mut self,
        path: &str,
        kind: Kind,
        class: Class,
        new: Option<&Arc<Blob>>,
        old: Option<&Arc<Blob>>,
    ) -> Op {
        let mut op = Op::new(self.state.next_seq(), key_of(path, kind), class, new, self.now);
        (op.stored, op.overwrites) = (old.is_some(), old.is_some());
        op.displaced
            .extend(old.filter(|old| new.is_none_or(|new| !Arc::ptr_eq(old, new))).map(Arc::downgrade));
        if op.is_barrier() {
            op.follows = self.state.last_dir.clone();
        }
        op
    }

    fn push(&mut self, op: Op) {
        self.records.extend(self.state.successors.remove(&op.key).map(|done| Record::OpEnded(done.seq)));
        self.records.extend(self.state.queue.push(op, self.now).into_iter().flat_map(Record::op));
    }
}
