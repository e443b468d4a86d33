//! Telling the write side what a system call did.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use super::blob::Blob;
use super::draft::{Draft, Drafts, LONGEST_HOLD, Progress};
use super::history::{Recent, Saves};
use super::janitor::Chore;
use super::journal::{DraftRecord, Record};
use super::op::{Base, Class, Op, Seq, key_of};
use super::plan::Plan;
use super::rules::Rules;
use super::spool_file::{SpoolFile, Stamp};
use crate::index::Kind;

/// The pause between uploads of a file that keeps changing and is not a live file.
pub const REWRITE_PAUSE: Duration = Duration::from_secs(2);
/// The end of a mapping is polled for, and seen within this.
const MAPPED_HOLD: Duration = Duration::from_millis(400);

/// What the mount has around a name.
#[derive(Clone, Copy, Default)]
pub struct Site {
    /// A directory above it holds a commit.
    pub is_vouched: bool,
    /// Its checkpoint directory has a marker, or was renamed into place.
    pub is_committed: bool,
}

/// Why a name gets new content.
#[derive(Clone, Copy, PartialEq)]
pub enum Cause {
    Written,
    /// Written by changing what it held.
    Edited,
    /// As it stands while still open.
    Snapshot {
        is_edit: bool,
    },
    /// A directory is renamed into place. All in it must have been put before.
    Placed,
}

/// New content for a name.
pub struct Publication<'a> {
    pub path: &'a str,
    pub kind: Kind,
    pub blob: &'a Arc<Blob>,
    pub mtime: SystemTime,
    /// What the name held until now, as far as the store and the journal know.
    pub replaces: Option<&'a Arc<Blob>>,
    pub site: Site,
    pub cause: Cause,
    pub place: Place,
}

/// Where in the order a put belongs.
#[derive(Clone, Copy)]
pub enum Place {
    Now,
    /// At its close, which was a moment ago.
    Held(Seq),
    /// Now, but it was owed since then under another name.
    Renamed(Seq),
}

/// Changes that are journalled together.
pub struct Change<'a> {
    pub(super) rules: &'a Rules,
    pub(super) plan: &'a mut Plan,
    pub(super) drafts: &'a mut Drafts,
    pub(super) saves: &'a mut Saves,
    pub(super) recent: &'a Recent,
    pub(super) last_seq: &'a mut Seq,
    pub(super) records: &'a mut Vec<Record>,
    pub(super) chores: &'a mut Vec<Chore>,
    pub(super) now: Instant,
    pub(super) has_commit: bool,
}

pub(super) fn record(file: u64, draft: &Draft) -> Record {
    Record::Draft(
        file,
        DraftRecord { path: draft.path.clone(), flushed: draft.progress.hold(), synced: draft.synced },
    )
}

impl Change<'_> {
    fn next_seq(&mut self) -> Seq {
        self.last_seq.0 += 1;
        *self.last_seq
    }

    fn journal(&mut self, file: u64) {
        self.records.extend(self.drafts.get(file).map(|draft| record(file, draft)));
    }

    /// `file` is being written, under this name from now on. `overwrites`: the name has a closed version.
    pub fn draft(&mut self, file: u64, path: &str, site: Site, overwrites: bool) {
        let class = self.rules.class_of(path, Kind::File);
        let dir = self.rules.checkpoint_of(path).filter(|_| !overwrites && !class.is_log());
        let fills = dir.is_some_and(|dir| self.plan.fill(dir, path, site.is_committed, self.now));
        let (path, opened) = (path.to_owned(), self.now);
        let new = Draft {
            path,
            class,
            progress: Progress::Open,
            opened,
            flushed: None,
            overwrites,
            fills,
            synced: None,
        };
        let draft = match self.drafts.remove(file) {
            Some(old) => Draft { path: new.path, class, overwrites, fills, ..old },
            None => new,
        };
        let held = draft.progress.hold();
        self.drafts.insert(file, draft);
        if let Some(held) = held {
            let place = self.next_seq();
            self.drafts.move_hold(file, place);
            self.has_commit |= self.plan.uncut(held) || class.is_commit();
        }
        self.journal(file);
    }

    /// A descriptor of `file` was closed. Until it proves to be open, later commits and deletes wait for it.
    pub fn flush(&mut self, file: u64) {
        self.hold(file, LONGEST_HOLD);
        if let Some(draft) = self.drafts.get_mut(file) {
            draft.flushed = Some(self.now);
            self.has_commit |= draft.class.is_commit();
        }
    }

    fn hold(&mut self, file: u64, length: Duration) {
        let place = self.next_seq();
        if self.drafts.hold(file, place, length, self.now) {
            self.journal(file);
        }
    }

    /// Gives the files that are only mapped a moment to show that they no longer are.
    pub(super) fn hold_mapped(&mut self) {
        let mapped = self.drafts.iter().filter(|(_, draft)| matches!(draft.progress, Progress::Mapped));
        mapped
            .map(|(file, _)| file)
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|file| self.hold(file, MAPPED_HOLD));
    }

    /// `file` has proved to be open. Returns the place that it had been holding.
    pub fn reopen(&mut self, file: u64) -> Place {
        let Some(draft) = self.drafts.get_mut(file) else { return Place::Now };
        let hold = std::mem::replace(&mut draft.progress, Progress::Open).hold();
        draft.flushed = None;
        hold.into_iter().for_each(|_| self.journal(file));
        hold.map_or(Place::Now, Place::Held)
    }

    /// Only a mapping keeps `file` open.
    pub fn mapped(&mut self, file: u64) {
        if let Some(draft) =
            self.drafts.get_mut(file).filter(|draft| matches!(draft.progress, Progress::Open))
        {
            draft.progress = Progress::Mapped;
        }
    }

    /// `file` is on disk as it looked at `stamp`.
    pub fn synced(&mut self, file: u64, stamp: Stamp) {
        self.drafts.get_mut(file).into_iter().for_each(|draft| draft.synced = Some(stamp));
        self.journal(file);
    }

    /// The writing goes on in another spool file.
    pub fn move_draft(&mut self, from: u64, to: u64) {
        if let Some(draft) = self.drafts.remove(from) {
            self.records.push(Record::DraftEnded(from));
            self.drafts.insert(to, Draft { synced: None, ..draft });
            self.journal(to);
        }
    }

    /// All that a draft holds at its close. If the program synced it, that is not lost with the draft.
    pub fn closed_version(&mut self, file: Arc<SpoolFile>, stamp: Stamp) -> Arc<Blob> {
        let synced = self.drafts.get(file.id).and_then(|draft| draft.synced);
        let blob = Blob::spooled(file, stamp);
        blob.places().spooled.iter_mut().for_each(|spooled| spooled.synced = synced == Some(stamp));
        self.chores.extend(synced.map(|_| Chore::Sync(None, Arc::downgrade(&blob))));
        blob
    }

    /// `file` has lost its name, and will never be published.
    pub fn drop_draft(&mut self, file: u64) {
        if let Place::Held(held) = self.end_draft(file) {
            self.has_commit |= self.plan.uncut(held);
        }
    }

    pub fn end_draft(&mut self, file: u64) -> Place {
        let draft = self.drafts.remove(file);
        self.records.extend(draft.as_ref().map(|_| Record::DraftEnded(file)));
        draft.and_then(|draft| draft.progress.hold()).map_or(Place::Now, Place::Held)
    }

    /// Since when something is owed for this name.
    pub fn owed_since(&self, path: &str, kind: Kind) -> Option<Seq> {
        self.plan.get(&key_of(path, kind)).map(|op| op.first)
    }

    pub fn put(&mut self, new: Publication) {
        let class = match (self.rules.class_of(new.path, new.kind), new.cause) {
            (_, Cause::Placed) => Class::Placed,
            // Open or not, a marker vouches for the files before it.
            (class, Cause::Snapshot { .. }) if !class.is_commit() => Class::Snapshot,
            (class, _) => class,
        };
        let newest = self.plan.get(&key_of(new.path, new.kind)).map(|op| op.seq);
        let held = if let Place::Held(held) = new.place { Some(held) } else { None };
        let seq = held.filter(|&held| newest < Some(held));
        let mut op = self.op(seq, new.path, new.kind, class, (Some(new.blob), new.replaces), new.site);
        if let Place::Held(first) | Place::Renamed(first) = new.place {
            (op.first, op.unsent) = (first, first);
        }
        op.mtime = new.mtime;
        op.is_edit = matches!(new.cause, Cause::Edited | Cause::Snapshot { is_edit: true });
        let spooled = new.blob.places().spooled.as_ref().map(|spooled| spooled.synced);
        if let (Some(last), Some(_)) = (self.recent.of(&op.key), spooled) {
            op.quiet_until = last + if class.is_log() { self.rules.live_interval } else { REWRITE_PAUSE };
        }
        if spooled == Some(false) {
            self.chores.push(Chore::Sync(Some(self.now), Arc::downgrade(new.blob)));
        }
        // A held commit cut the batch when it was closed.
        self.has_commit |= class.is_commit() && seq.is_none();
        if seq.is_some() && self.saves.is_last(&op) {
            self.plan.precede(&op);
        }
        self.saves.place(&mut op, newest.is_none() && new.replaces.is_none());
        if let Some(dir) = op.checkpoint_dir().filter(|_| op.is_checkpoint_part() && !op.overwrites()) {
            op.fills =
                self.plan.fill(dir, &op.key, new.site.is_committed && class != Class::Directory, self.now);
        }
        self.plan.push(op, self.rules.has_peers, self.now);
    }

    /// The puts that follow fill a directory that is being renamed into place.
    pub fn begin_placing(&mut self, dir: &str) {
        self.plan.fill(dir, &key_of(dir, Kind::Dir), false, self.now);
    }

    /// Gives a directory a marker, so that it outlives its last file.
    pub fn keep_dir(&mut self, path: &str, marker: &Arc<Blob>) {
        let op = self.op(None, path, Kind::Dir, Class::Kept, (Some(marker), Some(marker)), Site::default());
        self.plan.push(op, self.rules.has_peers, self.now);
    }

    pub fn delete(&mut self, path: &str, kind: Kind, held: &Arc<Blob>, site: Site) {
        let mut op = self.op(None, path, kind, self.rules.class_of(path, kind), (None, Some(held)), site);
        self.saves.place(&mut op, false);
        self.plan.push(op, self.rules.has_peers, self.now);
    }

    /// Nothing will read `blob` under any name again, so the cache need not keep it.
    pub fn forget(&mut self, blob: &Blob) {
        let object = blob.object().filter(|object| object.size > 0 && self.rules.uploads);
        self.chores.extend(object.map(Chore::Evict));
    }

    fn op(
        &mut self,
        seq: Option<Seq>,
        path: &str,
        kind: Kind,
        class: Class,
        (new, old): (Option<&Arc<Blob>>, Option<&Arc<Blob>>),
        site: Site,
    ) -> Op {
        let seq = seq.unwrap_or_else(|| self.next_seq());
        let mut op = Op::new(seq, key_of(path, kind), class, new, self.now);
        if let Some(old) = old {
            let here =
                old.object().filter(|object| object.key.strip_prefix(&self.rules.prefix) == Some(&op.key));
            op.base = here.and_then(|object| object.etag).map_or(Base::Unknown, Base::Version);
            op.displaced.push(Arc::downgrade(old));
        }
        op.checkpoint = self.rules.checkpoint_of(&op.key).map(str::len);
        op.is_vouched = site.is_vouched || op.checkpoint.is_some();
        op
    }

    /// A commit makes the state that this call leaves one that the store should reach.
    pub(super) fn end(mut self) {
        if self.has_commit && self.rules.uploads {
            self.hold_mapped();
            self.plan.cut(*self.last_seq, self.now);
        }
    }
}
