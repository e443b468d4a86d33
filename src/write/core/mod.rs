//! The write path's state machine: the planner, the lease and the drafts. It does no I/O and reads no clock, so the
//! simulation runs this same code.
//!
//! After each call, the records from [`Core::take_records`] must be appended to the journal as one frame, before the
//! caller acts on what the call returned.

mod note;
mod records;
mod standing;

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::time::Instant;

pub use self::standing::Errand;
use self::standing::Standing;
use super::change::{self, Change};
use super::draft::{Drafts, HOLD_STEP};
use super::history::{Recent, Saves};
use super::janitor::Chore;
use super::journal::{Head, Multipart, Record};
use super::lease::{Lease, Revoked};
use super::op::{Key, Op, Seq, key_of};
use super::plan::{Decision, Elsewhere, Facts, Gaps, Others, Outcome, Permit, Plan, Step};
use super::report::Reason;
use super::rules::Rules;
use super::succession::Succession;
use crate::index::Kind;
use crate::path::is_within;

/// The state of other nodes, and of this daemon's other mounts.
#[derive(Default)]
pub struct World {
    pub others: Others,
    /// Directories in which a lost node's files have just been given up for good.
    pub abandoned: Vec<String>,
    pub elsewhere: Elsewhere,
}

pub struct Core {
    rules: Rules,
    host: String,
    plan: Plan,
    drafts: Drafts,
    lease: Lease,
    saves: Saves,
    recent: Recent,
    last_seq: Seq,
    delivered: u64,
    multiparts: BTreeMap<u64, Multipart>,
    /// Changes that were given up. They stay in the journal until their bytes are kept elsewhere.
    given_up: Vec<(Op, Reason)>,
    succession: Succession,
    /// Lost writers' directories that system calls are waiting to take over, with an entry for each call.
    wanted: Vec<String>,
    standing: Standing,
    /// Set once a successor has revoked our lease.
    revoked: Option<Revoked>,
    /// The last values of these two that were written to the journal.
    head: Head,
    noted: BTreeSet<String>,
    records: Vec<Record>,
    chores: Vec<Chore>,
}

impl Core {
    pub fn new(rules: Rules, host: String, head: Head) -> Self {
        Self {
            rules,
            host,
            head,
            plan: Plan::default(),
            drafts: Drafts::default(),
            lease: Lease::default(),
            saves: Saves::default(),
            recent: Recent::default(),
            last_seq: Seq(0),
            delivered: 0,
            multiparts: BTreeMap::new(),
            given_up: Vec::new(),
            succession: Succession::default(),
            wanted: Vec::new(),
            standing: Standing::default(),
            revoked: None,
            noted: BTreeSet::new(),
            records: Vec::new(),
            chores: Vec::new(),
        }
    }

    pub fn rules(&self) -> &Rules {
        &self.rules
    }

    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    pub fn drafts(&self) -> &Drafts {
        &self.drafts
    }

    pub fn lease(&self) -> &Lease {
        &self.lease
    }

    pub fn last_seq(&self) -> Seq {
        self.last_seq
    }

    pub fn delivered(&self) -> u64 {
        self.delivered
    }

    /// Whether nothing is left for a later daemon to do.
    pub fn is_done(&self) -> bool {
        let is_empty = self.plan.len() + self.drafts.len() + self.given_up.len() + self.multiparts.len() == 0;
        is_empty && self.lease.is_absent()
    }

    pub fn revoked(&self) -> Option<Revoked> {
        self.revoked
    }

    pub fn is_revoked(&self) -> bool {
        self.revoked.is_some()
    }

    pub fn change<T>(&mut self, now: Instant, make: impl FnOnce(&mut Change) -> T) -> T {
        let mut change = Change {
            rules: &self.rules,
            plan: &mut self.plan,
            drafts: &mut self.drafts,
            saves: &mut self.saves,
            recent: &self.recent,
            last_seq: &mut self.last_seq,
            records: &mut self.records,
            chores: &mut self.chores,
            now,
            has_commit: false,
        };
        let made = make(&mut change);
        change.end();
        self.yield_to_successor(now);
        made
    }

    pub fn take_chores(&mut self) -> Vec<Chore> {
        std::mem::take(&mut self.chores)
    }

    pub fn journal(&mut self, record: Record) {
        self.records.push(record);
    }

    pub fn multiparts(&self) -> &BTreeMap<u64, Multipart> {
        &self.multiparts
    }

    /// Journals a multipart upload that may be open in the store. Returns its number, which is new unless one is
    /// given.
    pub fn set_multipart(&mut self, number: Option<u64>, upload: Multipart) -> u64 {
        let number = number.unwrap_or_else(|| {
            self.last_seq.0 += 1;
            self.last_seq.0
        });
        self.multiparts.insert(number, upload.clone());
        self.records.push(Record::Multipart(number, upload));
        number
    }

    pub fn end_multipart(&mut self, number: u64) {
        self.records.extend(self.multiparts.remove(&number).map(|_| Record::MultipartEnded(number)));
    }

    /// Whether a put to this path is owed, or its file seems closed.
    pub fn owes(&self, path: &str) -> bool {
        let is_put = |kind| self.plan.get(&key_of(path, kind)).is_some_and(Op::is_put);
        is_put(Kind::File)
            || is_put(Kind::Symlink)
            || self.drafts.all().any(|draft| draft.progress.hold().is_some() && draft.path == path)
    }

    pub fn owes_or_writes(&self, path: &str) -> bool {
        !self.is_revoked() && (self.owes(path) || self.drafts.all().any(|draft| draft.path == path))
    }

    /// Whether all our changes to `path`, and to anything below it, were in the store before `time`.
    pub fn was_settled(&self, path: &str, time: Instant) -> bool {
        let is_busy = |key: Key| self.plan.get(&key).is_some() || self.recent.of(&key) >= Some(time);
        !(!self.recent.knows(time)
            || is_busy(key_of(path, Kind::File))
            || is_busy(key_of(path, Kind::Symlink))
            || self.plan.has_below(path)
            || self.recent.below(path) >= Some(time)
            || self.drafts.all().any(|draft| is_within(&draft.path, path)))
    }

    pub fn forget_before(&mut self, time: Instant) {
        self.recent.forget_before(time);
    }

    /// Ends the pauses of all changes so far, and retries the failed ones. Returns the newest sequence number.
    pub fn hurry(&mut self, now: Instant) -> Seq {
        self.change(now, |change| change.hold_mapped());
        self.plan.hurry(self.last_seq, now);
        self.lease.hurry();
        self.standing.pause_until = None;
        self.last_seq
    }

    /// Makes the changes under `path`, up to `through`, go on even if their save is not over.
    pub fn force(&mut self, path: &str, through: Seq, now: Instant) {
        self.plan.force(path, through, self.last_seq, now);
    }

    /// Called when the spool is full. Returns whether any upload can free room, and if so starts all without pauses.
    pub fn drain(&mut self, now: Instant) -> bool {
        let can_go = |op: &Op| op.bytes() > 0 && op.failure().is_none() && !self.plan.is_held(op);
        let will_drain = self.plan.ops().any(can_go);
        if will_drain {
            self.plan.end_pauses(self.last_seq);
            self.force("", self.last_seq, now);
        }
        will_drain
    }

    /// Treats the saves with nothing left to upload as complete. Returns whether the stored lease has stopped listing
    /// them, or with `releases`, whether it is gone if it is no longer needed.
    pub fn conclude(&mut self, releases: bool, now: Instant) -> bool {
        self.plan.conclude_saves(&self.drafts, now);
        if releases && !self.needs_lease() {
            self.lease.end_soon();
            return self.lease.is_absent();
        }
        let unfinished = self.plan.unfinished(self.rules.has_peers);
        self.lease.maybe_listed().keys().all(|dir| unfinished.contains_key(dir))
    }

    /// Lists a lost writer's directory on our lease until [`Self::take_over`] is called.
    pub fn want(&mut self, dir: &str) {
        self.wanted.push(dir.to_owned());
    }

    /// Lists a lost writer's directory as our own unfinished save, for as long as something is being saved there.
    pub fn take_over(&mut self, dir: &str, now: Instant) {
        self.wanted.iter().position(|wanted| wanted == dir).map(|at| self.wanted.swap_remove(at));
        self.plan.take_over(dir, now);
    }

    /// Holds back every change after `inherited` until the lost writers' leases are revoked.
    pub fn expect_succession(&mut self, inherited: Seq) {
        self.last_seq = self.last_seq.max(inherited);
        self.succession.expect(inherited);
        self.plan.expect_rivals(true);
    }

    pub fn clear(&mut self, gate: u64) {
        self.plan.clear(gate);
    }

    pub fn lapse(&mut self) {
        self.lease.lapse();
    }

    pub fn needs_lease(&self) -> bool {
        let is_shared = self.rules.has_peers && self.drafts.all().any(|draft| !draft.class.is_log());
        let is_owed = self.plan.ops().any(Op::needs_lease) || !self.given_up.is_empty();
        let is_hiding = self.plan.has_unfinished() || !self.wanted.is_empty();
        self.revoked != Some(Revoked::Writing) && (is_owed || is_shared || is_hiding)
    }

    /// Decides what starts now.
    pub fn decide(&mut self, now: Instant, world: &World) -> (Decision, Option<Errand>) {
        for file in self.drafts.expire(now) {
            self.records.extend(self.drafts.get(file).map(|draft| change::record(file, draft)));
        }
        if !self.rules.uploads {
            self.plan.conclude_saves(&self.drafts, now);
            return (
                Decision {
                    wake_at: self.drafts.oldest_hold().map(|_| now + HOLD_STEP),
                    ..Decision::default()
                },
                None,
            );
        }
        if !world.abandoned.is_empty() {
            let held = self.plan.dependents(&[], &Gaps { files: world.abandoned.clone(), dirs: Vec::new() });
            let last = self.succession.inherited().unwrap_or(self.last_seq);
            self.give_up(|op| op.seq <= last && held.contains(&op.seq), Reason::HeldBack, now);
        }
        let quiet_at = self.succession.tick(self.last_seq, now);
        self.plan.expect_rivals(self.succession.has_rivals());
        self.leave_lease();
        for dir in self.succession.touched(&self.plan).cloned().collect::<Vec<_>>() {
            self.plan.take_over(&dir, now);
        }
        let permit = match self.revoked {
            Some(Revoked::Writing) => Permit::Creates,
            _ if self.succession.blocks(&self.plan)
                || self.lease.is_unsure() && self.lease.renewed().is_none() =>
            {
                Permit::Nothing
            }
            _ if self.lease.allows_steps(now) => Permit::All,
            _ if self.lease.renewed().is_none() && !self.lease.record().is_held => Permit::Logs,
            _ => Permit::Nothing,
        };
        let mut decision = self.plan.decide(&Facts {
            now,
            prefix: &self.rules.prefix,
            drafts: &self.drafts,
            last_seq: self.last_seq,
            permit,
            is_strict: self.revoked.is_some(),
            listed: self.lease.listed(),
            maybe_listed: self.lease.maybe_listed(),
            has_peers: self.rules.has_peers && self.revoked != Some(Revoked::Writing),
            others: &world.others,
            elsewhere: &world.elsewhere,
        });
        let has_acted = decision.steps.iter().any(|step| step.needs_lease && step.task.is_visible());
        self.standing.has_acted = self.lease.record().is_held && (self.standing.has_acted || has_acted);
        let errand = self.errand(now);
        decision.wake_by(self.lease.wake_at(now));
        decision.wake_by(quiet_at);
        decision.wake_by(self.standing.pause_until.filter(|&until| until > now));
        (decision, errand)
    }

    fn give_up_with_dependents(&mut self, lost: &HashSet<Seq>, now: Instant) {
        if lost.is_empty() {
            return;
        }
        let held = self.plan.dependents(
            &self.plan.ops().filter(|op| lost.contains(&op.seq)).collect::<Vec<_>>(),
            &Gaps::default(),
        );
        self.give_up(|op| lost.contains(&op.seq), Reason::Conflict, now);
        self.give_up(|op| held.contains(&op.seq), Reason::HeldBack, now);
    }

    fn give_up(&mut self, is_given_up: impl Fn(&Op) -> bool, reason: Reason, now: Instant) {
        for op in self.plan.take_if(is_given_up) {
            self.recent.add(&op.key, now);
            if self.revoked.is_some() {
                self.plan.leave_unfinished(&op.key);
            }
            let is_delete = !op.is_put();
            self.given_up.push((op, if is_delete { Reason::DeleteHeldBack } else { reason }));
        }
    }

    /// Oldest first.
    pub fn given_up(&self) -> &[(Op, Reason)] {
        &self.given_up
    }

    /// Ends the first `count` of them in the journal, once their bytes have been set aside.
    pub fn end_given_up(&mut self, count: usize) {
        self.records.extend(self.given_up.drain(..count).map(|(op, _)| Record::OpEnded(op.seq)));
    }

    /// Returns the change if the step completed it.
    pub fn finish(&mut self, step: &Step, outcome: Outcome, now: Instant) -> Option<Op> {
        let is_conflict = matches!(outcome, Outcome::Conflict);
        let is_beaten = is_conflict && (step.is_strict || self.is_revoked());
        if step.task.is_visible() {
            self.recent.add(&step.key, now);
        }
        let done = self.plan.finish(step, if is_beaten { Outcome::Interrupted } else { outcome }, now);
        if is_beaten {
            let beaten = || self.plan.ops().filter(|op| op.key == step.key);
            let is_part = beaten().any(|op| op.is_checkpoint_part() && (op.is_vouched || op.is_commit()));
            let beaten = beaten().filter(|op| self.is_revoked() || op.seq == step.seq || op.is_edit);
            let beaten = beaten.map(|op| op.seq).collect();
            if self.is_revoked() && is_part {
                self.revoke(Revoked::Writing, now);
            }
            self.give_up_with_dependents(&beaten, now);
        } else if is_conflict && self.lease.record().is_held {
            // The conflicting object may be a successor's. Renew the lease before overwriting it, to find out if we
            // were replaced.
            self.lease.doubt(now);
        }
        self.delivered += u64::from(done.is_some());
        self.chores.extend(done.as_ref().and_then(|op| op.blob.as_deref().cloned()).map(Chore::Adopt));
        done
    }
}
