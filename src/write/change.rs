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
/// The kernel doesn't report the end of a mapping. Polling finds it within this time.
const MAPPED_HOLD: Duration = Duration::from_millis(400);

/// What the mount knows of the directories above a name.
#[derive(Clone, Copy, Default, serde::Serialize, serde::Deserialize)]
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
    /// An edit of the previous content.
    Edited,
    /// A copy of a file that is still open.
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

/// Which sequence number a put gets.
#[derive(Clone, Copy)]
pub enum Place {
    Now,
    /// The one that was reserved when the file was closed.
    Held(Seq),
    /// A new one. The file has been owed under another name since this one.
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

    /// Starts a draft in `file` under `path`, or renames it. `overwrites`: the name has a closed version.
    pub fn draft(&mut self, file: u64, path: &str, site: Site, overwrites: bool) {
        let class = self.rules.class_of(path, Kind::File);
        let draft = self.drafts.remove(file).unwrap_or_else(|| Draft::new(path, class, self.now));
        let held = draft.progress.hold();
        self.drafts.insert(file, Draft { path: path.to_owned(), class, ..draft });
        self.situate(file, site, overwrites);
        if let Some(held) = held {
            let place = self.next_seq();
            self.drafts.move_hold(file, place);
            self.has_commit |= self.plan.uncut(held) || class.is_commit();
        }
        self.journal(file);
    }

    /// Sets the fields of a draft that the journal doesn't keep.
    pub fn situate(&mut self, file: u64, site: Site, overwrites: bool) {
        let Some(draft) = self.drafts.get_mut(file) else { return };
        let dir = self.rules.checkpoint_of(&draft.path).filter(|_| !overwrites && !draft.class.is_log());
        draft.fills = dir.is_some_and(|dir| self.plan.fill(dir, &draft.path, site.is_committed, self.now));
        draft.overwrites = overwrites;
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

    /// Makes later commits wait briefly for the files that are only mapped, in case their mappings have just ended.
    pub(super) fn hold_mapped(&mut self) {
        let mapped = self.drafts.iter().filter(|(_, draft)| matches!(draft.progress, Progress::Mapped));
        mapped
            .map(|(file, _)| file)
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|file| self.hold(file, MAPPED_HOLD));
    }

    /// Records that `file` is still open after a close. Returns the sequence number that was reserved for it.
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

    /// Turns a closed draft into a blob. If the program had synced the draft, the blob is synced at once.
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

    /// The sequence number of the oldest change that is owed for this name.
    pub fn owed_since(&self, path: &str, kind: Kind) -> Option<Seq> {
        self.plan.get(&key_of(path, kind)).map(|op| op.first)
    }

    pub fn put(&mut self, new: Publication) {
        let class = match (self.rules.class_of(new.path, new.kind), new.cause) {
            (_, Cause::Placed) => Class::Placed,
            // A marker commits the files before it even while it is open, so it keeps its class.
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
        // A commit with a reserved sequence number has already cut the batch, at its close.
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

    /// Puts a file of warmfs's own, which nothing waits for.
    pub fn put_bookkeeping(&mut self, path: &str, blob: &Arc<Blob>, replaces: Option<&Arc<Blob>>) {
        let (kind, mtime, site, cause) =
            (Kind::File, SystemTime::now(), Site::default(), Cause::Snapshot { is_edit: false });
        self.put(Publication { path, kind, blob, mtime, replaces, site, cause, place: Place::Now });
        replaces.iter().for_each(|old| self.forget(old));
    }

    /// The puts that follow fill a directory that is being renamed into place.
    pub fn begin_placing(&mut self, dir: &str) {
        self.plan.fill(dir, &key_of(dir, Kind::Dir), false, self.now);
    }

    /// Puts a directory marker, so that the directory stays in the store when its last file is deleted.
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

    /// Cuts the batch if this system call made a commit.
    pub(super) fn end(mut self) {
        if self.has_commit && self.rules.uploads {
            self.hold_mapped();
            self.plan.cut(*self.last_seq, self.now);
        }
    }
}
