//! Deciding what a dead mount's spool can still deliver, and setting aside the rest.
//!
//! Nothing is deleted here. Files are linked into `set-aside/`, and the originals become garbage, which is
//! collected only after the journal has been rewritten.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs;
use std::io;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use super::blob::{Blob, Places, Spooled};
use super::op::{Class, Op, Seq};
use super::record::{BlobRecord, OpRecord, Replayed, SpooledRecord};
use super::report::{Reason, SetAside};
use super::spool::{Spool, private_dir};
use super::spool_file::{SpoolFile, Stamp, checksum};
use crate::path::is_within;
use crate::store::{HIDDEN_DIR, ObjectRef};

struct Replay<'a> {
    spool: &'a Arc<Spool>,
    journal: &'a Replayed,
    /// Whether every checksum is compared now, rather than before its upload.
    thorough: bool,
    files: BTreeMap<u64, Arc<SpoolFile>>,
    shelf: PathBuf,
    set_aside: Vec<SetAside>,
}

/// The changes that can go on, oldest first, and those that can't.
pub fn replay(
    spool: &Arc<Spool>,
    journal: &Replayed,
    prefix: &str,
    taken_over: &BTreeSet<String>,
    thorough: bool,
) -> io::Result<(Vec<Op>, Vec<SetAside>)> {
    private_dir(&spool.data_dir())?;
    let mut files = BTreeMap::new();
    for entry in fs::read_dir(spool.data_dir())? {
        if let Some(id) = entry?.file_name().to_str().and_then(|name| name.parse().ok()) {
            files.insert(id, SpoolFile::at(spool, id));
        }
    }
    let highest = files.keys().chain(&journal.named_files).max().copied().unwrap_or(0);
    spool.skip_file_ids(highest.max(journal.next_file));
    let shelf = spool.root().join("set-aside").join(format!("{}-{}", spool.id(), spool.next_file_id()));
    let mut replay = Replay { spool, journal, thorough, files, shelf, set_aside: Vec::new() };
    let ops = replay.run(prefix, taken_over)?;
    if !replay.set_aside.is_empty() {
        nix::unistd::syncfs(fs::File::open(spool.dir())?)?;
    }
    Ok((ops, replay.set_aside))
}

impl Replay<'_> {
    fn run(&mut self, prefix: &str, taken_over: &BTreeSet<String>) -> io::Result<Vec<Op>> {
        let journal = self.journal;
        let mut hold = None;
        let mut hold_from = |seq: Seq| hold = Some(hold.map_or(seq, |earlier: Seq| earlier.min(seq)));
        for (&file, draft) in &journal.drafts {
            draft.flushed.into_iter().for_each(&mut hold_from);
            self.shelve(&draft.path, Reason::StillOpen, Some(file))?;
        }
        self.shelve_unnamed()?;

        // Of two changes to one key only the newer counts, in the older one's place.
        let mut newest: HashMap<&str, (Seq, OpRecord)> = HashMap::new();
        for (&seq, record) in &journal.ops {
            let mut merged = record.clone();
            if let Some((_, older)) = newest.get(record.key.as_str()) {
                (merged.first, merged.overwrites) = (merged.first.min(older.first), older.overwrites);
            }
            newest.insert(&record.key, (seq, merged));
        }
        let mut records: Vec<_> = newest.into_values().collect();
        records.sort_by_key(|(seq, _)| *seq);

        let mut blobs = HashMap::new();
        let mut ops = Vec::new();
        for (seq, record) in records {
            let blob = record.blob.map(|id| blobs.entry(id).or_insert_with(|| self.blob(id)).clone());
            let fault = match &blob {
                Some(None) => Some(Reason::Damaged),
                Some(_) if taken_over.iter().any(|dir| is_within(&record.key, dir)) => {
                    Some(Reason::TakenOver)
                }
                _ => None,
            };
            match fault {
                Some(reason) => {
                    (record.class != Class::Snapshot).then(|| hold_from(record.first));
                    if !is_within(&record.key, HIDDEN_DIR) {
                        self.shelve(&record.key, reason, self.file_of(&record))?;
                    }
                }
                None => ops.push((op(seq, &record, blob.flatten().as_ref()), record)),
            }
        }

        // A delete after the hold may have cancelled the upload that an earlier marker or delete counted on.
        let hold = hold.map(|hold| if journal.last_cancel > Some(hold) { Seq(0) } else { hold });
        let (held, mut ops): (Vec<_>, Vec<_>) =
            ops.into_iter().partition(|(op, _)| op.is_barrier() && hold.is_some_and(|hold| op.seq > hold));
        for (op, record) in &held {
            let reason = if op.blob.is_some() { Reason::HeldBack } else { Reason::DeleteHeldBack };
            self.shelve(op.path(), reason, self.file_of(record))?;
        }

        let mut homes: HashMap<String, Vec<_>> = HashMap::new();
        for blob in blobs.values().flatten() {
            let key = blob.object().and_then(|object| Some(object.key.strip_prefix(prefix)?.to_owned()));
            key.into_iter().for_each(|key| homes.entry(key).or_default().push(Arc::downgrade(blob)));
        }
        ops.iter_mut().for_each(|(op, _)| op.displaced = homes.remove(&*op.key).unwrap_or_default());
        Ok(ops.into_iter().map(|(op, _)| op).collect())
    }

    fn file_of(&self, record: &OpRecord) -> Option<u64> {
        Some(self.journal.blobs.get(&record.blob?)?.spooled?.file)
    }

    /// `None` if its bytes are nowhere to be had.
    fn blob(&self, id: u64) -> Option<Arc<Blob>> {
        let BlobRecord { len, inline, spooled, stored } = self.journal.blobs.get(&id)?.clone();
        let places = Places {
            inline: inline.map(Into::into),
            spooled: spooled.and_then(|record| self.trust(record, len)),
            stored: stored.map(|it| ObjectRef {
                key: it.key,
                size: len,
                etag: it.etag,
                version_id: it.version_id,
                sha256: None,
            }),
            node: None,
        };
        (places.inline.is_some() || places.spooled.is_some() || places.stored.is_some())
            .then(|| Blob::new(len, places))
    }

    fn trust(&self, record: SpooledRecord, len: u64) -> Option<Spooled> {
        let file = self.files.get(&record.file)?;
        let found: Stamp = file.look().ok()?.0;
        let was_appended_to = self.journal.drafts.contains_key(&record.file) && found.len >= len;
        let looks_right =
            (found == record.stamp || was_appended_to) && (record.synced || self.kept_its_memory());
        let check_now = record.crc.filter(|_| self.thorough || !looks_right);
        let is_right =
            check_now.map_or(looks_right, |crc| checksum(&file.path(), len).is_ok_and(|found| found == crc));
        let (file, stamp) = (file.clone(), Stamp { len, ..found });
        is_right.then(|| Spooled {
            file,
            stamp,
            synced: record.synced,
            crc: record.crc,
            recovered: check_now.is_none(),
        })
    }

    /// Whether writes that were never synced have survived.
    fn kept_its_memory(&self) -> bool {
        self.journal.epoch.as_ref() == Some(&self.spool.epoch())
    }

    /// Keeps the files whose records were lost with the end of the journal.
    fn shelve_unnamed(&mut self) -> io::Result<()> {
        if self.kept_its_memory() && !self.journal.torn {
            return Ok(());
        }
        let unnamed = self
            .files
            .range(self.journal.next_file..)
            .filter(|(id, _)| !self.journal.named_files.contains(id));
        let ids: Vec<_> =
            unnamed.filter(|(_, file)| file.look().is_ok_and(|it| it.0.len > 0)).map(|(&id, _)| id).collect();
        ids.into_iter().try_for_each(|id| self.shelve(&format!("unnamed-{id}"), Reason::Damaged, Some(id)))
    }

    fn shelve(&mut self, path: &str, reason: Reason, file: Option<u64>) -> io::Result<()> {
        let mut kept_at = None;
        if let Some(file) = file.and_then(|id| self.files.get(&id)) {
            let keep = |place: PathBuf| -> io::Result<PathBuf> {
                private_dir(place.parent().unwrap_or(&self.shelf))?;
                fs::hard_link(file.path(), &place).or_else(|error| match error.kind() {
                    io::ErrorKind::AlreadyExists => Err(error),
                    _ => fs::copy(file.path(), &place).map(drop),
                })?;
                Ok(place)
            };
            let is_plain = Path::new(path).components().all(|part| matches!(part, Component::Normal(_)));
            let by_name = is_plain.then(|| keep(self.shelf.join(path)).ok()).flatten();
            let by_number = || keep(self.shelf.join(format!("{}-{}", file.id, self.set_aside.len())));
            kept_at = Some(by_name.map_or_else(by_number, Ok)?);
        }
        self.set_aside.push(SetAside { path: path.to_owned(), reason, kept_at });
        Ok(())
    }
}

fn op(seq: Seq, record: &OpRecord, blob: Option<&Arc<Blob>>) -> Op {
    Op {
        first: record.first,
        unsent: record.first,
        mtime: SystemTime::UNIX_EPOCH + Duration::from_nanos(record.mtime_ns),
        // Its upload may have ended just before the crash.
        stored: true,
        overwrites: record.overwrites,
        withdrawn: record.withdrawn,
        follows: record.follows.as_deref().map(Into::into),
        ..Op::new(seq, record.key.as_str().into(), record.class, blob, Instant::now())
    }
}
