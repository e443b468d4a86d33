//! Writing the core's state to the journal, and loading it from there.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use crate::index::Kind;
use crate::write::blob::Blob;
use crate::write::change::{self};
use crate::write::draft::{Draft, LONGEST_HOLD};
use crate::write::janitor::Chore;
use crate::write::journal::{Head, LeaseRecord, Record, Replayed};
use crate::write::lease::{Lease, Revoked};
use crate::write::op::{Class, Op, Seq};
use crate::write::plan::Gaps;
use crate::write::report::Reason;
use crate::write::succession::Succession;

use super::Core;

impl Core {
    /// Loads a dead mount's journal. `lost` are the changes whose bytes did not survive.
    pub fn restore(&mut self, journal: &Replayed, ops: Vec<Op>, lost: &[Op], now: Instant) {
        let blobs: Vec<_> = ops.iter().filter_map(|op| op.blob.as_deref().cloned()).collect();
        self.take_up(journal, ops, blobs.iter(), lost.iter().map(|op| op.seq), false, now);
        self.records.extend(journal.drafts.keys().map(|&file| Record::DraftEnded(file)));
        self.records.extend(lost.iter().map(|op| Record::OpEnded(op.seq)));
        if !lost.is_empty() && self.rules.uploads {
            let held = self.plan.dependents(&lost.iter().collect::<Vec<_>>(), &Gaps::default());
            self.give_up(|op| held.contains(&op.seq), Reason::HeldBack, now);
        }
    }

    /// Loads the last server's journal, while the programs that made its changes still run. `blobs` are all that the
    /// changes or the mount's nodes refer to.
    pub fn resume<'a>(
        &mut self,
        journal: &Replayed,
        mut ops: Vec<Op>,
        blobs: impl Iterator<Item = &'a Arc<Blob>> + Clone,
        revoked: Option<Revoked>,
        now: Instant,
    ) {
        ops.iter_mut().for_each(|op| self.saves.resume(op));
        let held = journal.drafts.values().filter_map(|draft| draft.flushed);
        self.take_up(journal, ops, blobs.clone(), held, true, now);
        for (&file, record) in &journal.drafts {
            let class = self.rules.class_of(&record.path, Kind::File);
            let new = Draft::new(&record.path, class, now);
            self.drafts
                .insert(file, Draft { synced: record.synced, flushed: record.flushed.map(|_| now), ..new });
            record.flushed.into_iter().for_each(|place| _ = self.drafts.hold(file, place, LONGEST_HOLD, now));
        }
        let is_moving = |blob: &&Arc<Blob>| blob.object().is_some() && blob.spool_file().is_some();
        self.chores.extend(blobs.filter(is_moving).cloned().map(Chore::Adopt));
        self.recent.begin_at(now);
        revoked.into_iter().for_each(|level| self.revoke(level, now));
    }

    /// `taken` are further sequence numbers that are in use, and must not be given out again.
    fn take_up<'a>(
        &mut self,
        journal: &Replayed,
        mut ops: Vec<Op>,
        blobs: impl Iterator<Item = &'a Arc<Blob>>,
        taken: impl Iterator<Item = Seq>,
        saves_go_on: bool,
        now: Instant,
    ) {
        let numbers = ops.iter().map(|op| op.seq).chain(taken).map(|seq| seq.0);
        let numbers = numbers.chain(journal.multiparts.keys().copied());
        let numbers = numbers.chain(journal.head.cuts.iter().map(|cut| cut.0));
        self.last_seq = Seq(numbers.max().unwrap_or(0).min(u64::MAX / 2));
        let lease = journal.head.lease.unwrap_or(LeaseRecord { term: 0, is_held: !journal.noted.is_empty() });
        self.standing.is_unseen = journal.head.lease.is_some_and(|lease| !lease.is_held);
        self.standing.has_acted = lease.is_held;
        let mut homes: HashMap<String, Vec<_>> = HashMap::new();
        for blob in blobs {
            let key = blob.object().and_then(|it| Some(it.key.strip_prefix(&self.rules.prefix)?.to_owned()));
            key.into_iter().for_each(|key| homes.entry(key).or_default().push(Arc::downgrade(blob)));
            self.chores.push(Chore::Sync(None, Arc::downgrade(blob)));
        }
        for op in &mut ops {
            op.displaced = homes.get(&*op.key).cloned().unwrap_or_default();
            op.is_edit &= !lease.is_held;
            if journal.head.lease.is_none() || !journal.ops.contains_key(&op.seq) {
                self.classify(op);
            }
        }
        self.succession = Succession::resumed(journal.head.succeeds_after);
        let listed = journal.noted.iter().map(|dir| (dir.clone(), journal.head.markers.get(dir).cloned()));
        let listed = listed.collect();
        let cuts = if self.rules.uploads { Some(journal.head.cuts.as_slice()) } else { None };
        self.plan.restore(ops, cuts, &listed, saves_go_on, now);
        self.plan.hurry(self.last_seq, now);
        if self.rules.uploads {
            self.lease = Lease::inherited(lease, listed);
        }
        (self.multiparts, self.noted) = (journal.multiparts.clone(), journal.noted.clone());
    }

    /// Derives the fields that older journals don't store, or that a recovered draft has no record of.
    fn classify(&self, op: &mut Op) {
        if op.class == Class::Marker && self.rules.class_of(&op.key, Kind::File) == Class::Pointer {
            op.class = Class::Pointer;
        }
        op.checkpoint = self.rules.checkpoint_of(&op.key).map(str::len);
        op.is_vouched = op.checkpoint.is_some();
        op.fills = op.is_vouched && op.is_checkpoint_part() && !op.overwrites();
    }

    /// Passes the new journal records to `append`. The blobs of replaced changes are dropped only after that.
    pub fn take_records(&mut self, append: impl FnOnce(Vec<Record>)) {
        let (mut records, replaced) = self.plan.take_changes();
        records.append(&mut self.records);
        for op in &replaced {
            crate::write::figures::SKIPPED.add(u64::from(op.bytes() > 0));
            let stored = op.blob.as_deref().filter(|blob| blob.object().is_some());
            self.chores.extend(stored.cloned().map(Chore::Adopt));
        }
        let (cuts, lease) = (self.plan.cuts(), Some(self.lease.record()));
        let succeeds_after = self.succession.waits_after();
        let markers = self.lease.listed().iter().filter_map(|(dir, marker)| Some((dir, marker.as_ref()?)));
        // "Any marker" is not journalled: recovery treats listed directories as torn, and for those it would be
        // wrong.
        let markers = markers.filter(|(_, marker)| !marker.ends_with('/'));
        if (&self.head.cuts, self.head.lease, self.head.succeeds_after) != (&cuts, lease, succeeds_after)
            || !markers.clone().eq(&self.head.markers)
        {
            let markers = markers.map(|(dir, marker)| (dir.clone(), marker.clone())).collect();
            self.head = Head { cuts, lease, markers, succeeds_after, ..std::mem::take(&mut self.head) };
            records.push(Record::Head(self.head.clone()));
        }
        if !self.noted.iter().eq(self.lease.listed().keys()) {
            self.noted = self.lease.listed().keys().cloned().collect();
            records.push(Record::Noted(self.noted.clone()));
        }
        if !records.is_empty() {
            append(records);
        }
    }

    /// The records of a new journal with the whole current state. Later records will name the data files from
    /// `next_file` on.
    pub fn snapshot(&mut self, next_file: u64) -> Vec<Record> {
        self.head.next_file = next_file;
        let mut records = vec![Record::Head(self.head.clone()), Record::Noted(self.noted.clone())];
        records.extend(self.drafts.iter().map(|(file, draft)| change::record(file, draft)));
        records.extend(self.multiparts.iter().map(|(&id, upload)| Record::Multipart(id, upload.clone())));
        records.extend(self.plan.ops().chain(self.given_up.iter().map(|(op, _)| op)).flat_map(Record::op));
        records
    }
}
