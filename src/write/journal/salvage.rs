//! Deciding which of a dead mount's files can be trusted, and setting aside the rest.
//!
//! Nothing is deleted here. Files are linked into `set-aside/`, and the originals become garbage, which is
//! collected only once the journal no longer names them.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::sync::Arc;
use std::time::{Instant, SystemTime};

use bytes::Bytes;

use super::{BlobRecord, DraftRecord, Replayed, SpooledRecord};
use crate::index::Kind;
use crate::origin::HIDDEN_DIR;
use crate::path::is_within;
use crate::write::aside::Aside;
use crate::write::blob::{Blob, Places, Spooled};
use crate::write::op::{Base, Op, Seq};
use crate::write::report::Reason;
use crate::write::rules::Rules;
use crate::write::spool::Spool;
use crate::write::spool_file::{SpoolFile, Stamp, checksum};

pub struct Salvage {
    /// The changes that can go on, oldest first.
    pub ops: Vec<Op>,
    /// The changes whose bytes are lost. A commit that depends on one must not be delivered.
    pub lost: Vec<Op>,
    pub aside: Aside,
    /// None of the spool's files is garbage while this is held.
    pub files: BTreeMap<u64, Arc<SpoolFile>>,
}

struct Examiner<'a> {
    spool: &'a Arc<Spool>,
    journal: &'a Replayed,
    rules: &'a Rules,
    /// Whether every checksum is compared now, rather than before its upload.
    thorough: bool,
    now: Instant,
    found: Salvage,
}

pub fn salvage(
    spool: &Arc<Spool>,
    journal: &Replayed,
    rules: &Rules,
    thorough: bool,
    now: Instant,
) -> io::Result<Salvage> {
    let files = SpoolFile::all(spool, journal)?;
    Blob::skip_ids(journal.blobs.keys().max().copied().unwrap_or(0));
    let found = Salvage { ops: Vec::new(), lost: Vec::new(), aside: Aside::new(spool), files };
    let mut examiner = Examiner { spool, journal, rules, thorough, now, found };
    examiner.closed_files()?;
    examiner.open_files()?;
    examiner.unnamed_files()?;
    examiner.found.aside.sync()?;
    examiner.found.ops.sort_by_key(|op| op.seq);
    Ok(examiner.found)
}

impl Examiner<'_> {
    fn closed_files(&mut self) -> io::Result<()> {
        let mut blobs = HashMap::new();
        for (&seq, record) in &self.journal.ops {
            match record.blob.map(|id| blobs.entry(id).or_insert_with(|| self.blob(id)).clone()) {
                Some(None) => {
                    self.found.lost.push(record.op(seq, Some(&Blob::inline(Bytes::new())), self.now));
                    if !is_within(&record.key, HIDDEN_DIR) {
                        let file = record.blob.and_then(|id| self.journal.blobs.get(&id)?.spooled);
                        self.set_aside(&record.key, Reason::Damaged, file.map(|spooled| spooled.file))?;
                    }
                }
                blob => self.found.ops.push(record.op(seq, blob.flatten().as_ref(), self.now)),
            }
        }
        Ok(())
    }

    fn open_files(&mut self) -> io::Result<()> {
        let journal = self.journal;
        let held = journal.drafts.values().filter_map(|draft| draft.flushed);
        let taken = journal.ops.keys().chain(&journal.head.cuts).copied().chain(held);
        let mut last = taken.max().unwrap_or_default().0.min(u64::MAX / 2);
        for (&file, draft) in &journal.drafts {
            let class = self.rules.class_of(&draft.path, Kind::File);
            let op = |seq, blob| Op::new(seq, draft.path.as_str().into(), class, Some(&blob), self.now);
            // A marker that was still open is not trusted: the program may have synced it before writing it.
            match self.synced(file, draft).filter(|_| draft.flushed.is_some() || !class.is_commit()) {
                Some((blob, mtime)) => {
                    let is_newest =
                        |held: &Seq| journal.ops.range(held..).all(|(_, op)| op.key != draft.path);
                    last += 1;
                    let seq = draft.flushed.filter(is_newest).unwrap_or(Seq(last));
                    self.found.ops.push(Op { base: Base::Unknown, mtime, ..op(seq, blob) });
                }
                None => {
                    self.found.lost.extend(draft.flushed.map(|held| op(held, Blob::inline(Bytes::new()))));
                    self.set_aside(&draft.path, Reason::StillOpen, Some(file))?;
                }
            }
        }
        Ok(())
    }

    /// An open file that is just as `fsync` acknowledged it.
    fn synced(&self, file: u64, draft: &DraftRecord) -> Option<(Arc<Blob>, SystemTime)> {
        let file = self.found.files.get(&file)?;
        let (stamp, mtime) = file.look().ok().filter(|(stamp, _)| Some(*stamp) == draft.synced)?;
        let spooled = Some(Spooled { synced: true, ..Spooled::new(file.clone(), stamp) });
        Some((Blob::new(stamp.len, Places { spooled, ..Places::default() }), mtime))
    }

    /// `None` if its bytes are neither in the spool nor in the store.
    fn blob(&self, id: u64) -> Option<Arc<Blob>> {
        let BlobRecord { len, inline, spooled, stored } = self.journal.blobs.get(&id)?.clone();
        let places = Places {
            inline: inline.map(Into::into),
            spooled: spooled.and_then(|record| self.trust(record, len)),
            stored: stored.map(|stored| stored.object(len)),
            ..Places::default()
        };
        (places.inline.is_some() || places.spooled.is_some() || places.stored.is_some())
            .then(|| Blob::restored(id, len, places))
    }

    fn trust(&self, record: SpooledRecord, len: u64) -> Option<Spooled> {
        let file = self.found.files.get(&record.file)?;
        let found: Stamp = file.look().ok()?.0;
        let is_longer =
            |other: &BlobRecord| other.spooled.is_some_and(|it| it.file == record.file && it.stamp == found);
        let was_appended_to = found != record.stamp
            && found.len >= len
            && (self.journal.drafts.contains_key(&record.file) || self.journal.blobs.values().any(is_longer));
        let looks_right =
            (found == record.stamp || was_appended_to) && (record.synced || self.kept_its_memory());
        let check_now = record.crc.filter(|_| self.thorough || !looks_right);
        let has_crc = |crc| checksum(&file.path(), len, || true).is_ok_and(|found| found == crc);
        let (file, stamp) = (file.clone(), found);
        check_now.map_or(looks_right, has_crc).then(|| Spooled {
            file,
            stamp,
            synced: record.synced,
            crc: record.crc,
            recovered: check_now.is_none(),
        })
    }

    /// Whether writes that were never synced have survived.
    fn kept_its_memory(&self) -> bool {
        self.journal.head.epoch == self.spool.epoch()
    }

    /// Keeps the files whose records were lost with the end of the journal.
    fn unnamed_files(&self) -> io::Result<()> {
        if self.kept_its_memory() && !self.journal.torn {
            return Ok(());
        }
        let unnamed = self.found.files.range(self.journal.head.next_file..);
        let unnamed = unnamed.filter(|(id, _)| !self.journal.named_files.contains(id));
        let mut unnamed = unnamed.filter(|(_, file)| file.look().is_ok_and(|it| it.0.len > 0));
        unnamed.try_for_each(|(&id, _)| self.set_aside(&format!("unnamed-{id}"), Reason::Damaged, Some(id)))
    }

    fn set_aside(&self, path: &str, reason: Reason, file: Option<u64>) -> io::Result<()> {
        self.found.aside.add(path, reason, file.and_then(|id| self.found.files.get(&id)).map(|file| &**file))
    }
}
