//! What the journal is told, and taking up what it holds.

use std::collections::HashMap;
use std::time::Instant;

use crate::index::Kind;
use crate::write::change::{self};
use crate::write::janitor::Chore;
use crate::write::journal::{Head, LeaseRecord, Record, Replayed};
use crate::write::lease::Lease;
use crate::write::op::{Class, Op, Seq};
use crate::write::plan::Gaps;
use crate::write::report::Reason;
use crate::write::succession::Succession;

use super::Core;

impl Core {
    /// Takes up a journal's changes. `lost` are those whose bytes did not survive.
    pub fn restore(&mut self, journal: &Replayed, mut ops: Vec<Op>, lost: &[Op], now: Instant) {
        let numbers = ops.iter().chain(lost).map(|op| op.seq.0).chain(journal.multiparts.keys().copied());
        let numbers = numbers.chain(journal.head.cuts.iter().map(|cut| cut.0));
        self.last_seq = Seq(numbers.max().unwrap_or(0).min(u64::MAX / 2));
        let lease = journal.head.lease.unwrap_or(LeaseRecord { term: 0, is_held: !journal.noted.is_empty() });
        self.standing.is_unseen = journal.head.lease.is_some_and(|lease| !lease.is_held);
        self.standing.has_acted = lease.is_held;
        let mut homes: HashMap<String, Vec<_>> = HashMap::new();
        for blob in ops.iter().filter_map(|op| op.blob.as_deref()) {
            let key = blob.object().and_then(|it| Some(it.key.strip_prefix(&self.rules.prefix)?.to_owned()));
            key.into_iter()
                .for_each(|key| homes.entry(key).or_default().push(std::sync::Arc::downgrade(blob)));
            self.chores.push(Chore::Sync(None, std::sync::Arc::downgrade(blob)));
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
        self.plan.restore(ops, cuts, &listed, now);
        self.plan.hurry(self.last_seq, now);
        if self.rules.uploads {
            self.lease = Lease::inherited(lease, listed);
        }
        (self.multiparts, self.noted) = (journal.multiparts.clone(), journal.noted.clone());
        self.records.extend(journal.drafts.keys().map(|&file| Record::DraftEnded(file)));
        self.records.extend(lost.iter().map(|op| Record::OpEnded(op.seq)));
        if !lost.is_empty() && self.rules.uploads {
            let held = self.plan.dependents(&lost.iter().collect::<Vec<_>>(), &Gaps::default());
            self.give_up(|op| held.contains(&op.seq), Reason::HeldBack, now);
        }
    }

    /// For a change of which the journal says less than the planner needs.
    fn classify(&self, op: &mut Op) {
        if op.class == Class::Marker && self.rules.class_of(&op.key, Kind::File) == Class::Pointer {
            op.class = Class::Pointer;
        }
        op.checkpoint = self.rules.checkpoint_of(&op.key).map(str::len);
        op.is_vouched = op.checkpoint.is_some();
        op.fills = op.is_vouched && op.is_checkpoint_part() && !op.overwrites();
    }

    /// Passes on what the journal must be told. Only then may the bytes of replaced changes be dropped.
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
        // Any marker will do for a directory that is being filled, but not for one that may be torn.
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

    /// All that a new journal must say. Data files from `next_file` on will be named by later records.
    pub fn snapshot(&mut self, next_file: u64) -> Vec<Record> {
        self.head.next_file = next_file;
        let mut records = vec![Record::Head(self.head.clone()), Record::Noted(self.noted.clone())];
        records.extend(self.drafts.iter().map(|(file, draft)| change::record(file, draft)));
        records.extend(self.multiparts.iter().map(|(&id, upload)| Record::Multipart(id, upload.clone())));
        records.extend(self.plan.ops().chain(self.given_up.iter().map(|(op, _)| op)).flat_map(Record::op));
        records
    }
}
