//! The planner, the lease and the drafts, joined. It does no I/O and reads no clock, so the simulation runs
//! exactly this.
//!
//! After each call, what [`Core::take_records`] gives must be appended to the journal as one frame, before
//! anything that the call returned is acted on.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::time::Instant;

use super::change::{self, Change};
use super::draft::{Drafts, HOLD_STEP};
use super::history::{Recent, Saves};
use super::janitor::Chore;
use super::journal::{Head, LeaseRecord, Multipart, Record, Replayed};
use super::lease::{BEAT, Lease, Note, OwedFile, Reply, Request, Revoked, SILENCE};
use super::op::{Base, Class, Key, Op, Seq, dirs_above, key_of};
use super::plan::{Decision, Elsewhere, Facts, Gaps, Others, Outcome, Permit, Plan, Step};
use super::report::Reason;
use super::rules::Rules;
use super::succession::{Succession, Takeover};
use crate::index::Kind;
use crate::path::{is_within, split};

/// Beyond this many files, the note lists their directories instead.
const MOST_FILES: usize = 256;

/// Work for the lease. One is under way at a time.
#[derive(Clone, Debug)]
pub enum Errand {
    /// To be answered by [`Core::answer`].
    Lease(Request),
    /// Find these keys' ETags, for [`Core::looked`].
    Look(Vec<Key>),
    /// Shut out the writers that were lost when we mounted, strike these directories off their notes, and call
    /// [`Core::succeeded`].
    Succeed(Vec<String>),
}

/// What others are doing.
#[derive(Default)]
pub struct World {
    pub others: Others,
    /// The directories of which it has just become clear that files there will never come.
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
    standing: Standing,
    /// How far this writer has been replaced.
    revoked: Option<Revoked>,
    /// What the journal was last told.
    head: Head,
    noted: BTreeSet<String>,
    records: Vec<Record>,
    chores: Vec<Chore>,
}

/// What this writer knows of whether it has been replaced, and the errand that is finding out.
#[derive(Default)]
struct Standing {
    /// The changes are from a daemon that had no lease, so none of them was tried.
    is_unseen: bool,
    looked_at: Option<Instant>,
    /// Whether the present lease has allowed a step.
    has_acted: bool,
    is_busy: bool,
    pause_until: Option<Instant>,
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
            standing: Standing::default(),
            revoked: None,
            noted: BTreeSet::new(),
            records: Vec::new(),
            chores: Vec::new(),
        }
    }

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
        let listed = journal.noted.iter().map(|dir| (dir.clone(), None)).collect();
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

    /// Passes on what the journal must be told. Only then may the bytes of replaced changes be dropped.
    pub fn take_records(&mut self, append: impl FnOnce(Vec<Record>)) {
        let (mut records, replaced) = self.plan.take_changes();
        records.append(&mut self.records);
        for op in &replaced {
            super::figures::SKIPPED.add(u64::from(op.bytes() > 0));
            let stored = op.blob.as_deref().filter(|blob| blob.object().is_some());
            self.chores.extend(stored.cloned().map(Chore::Adopt));
        }
        let (cuts, lease) = (self.plan.cuts(), Some(self.lease.record()));
        if self.head.cuts != cuts || self.head.lease != lease {
            (self.head.cuts, self.head.lease) = (cuts, lease);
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

    pub fn take_chores(&mut self) -> Vec<Chore> {
        std::mem::take(&mut self.chores)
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

    pub fn journal(&mut self, record: Record) {
        self.records.push(record);
    }

    pub fn multiparts(&self) -> &BTreeMap<u64, Multipart> {
        &self.multiparts
    }

    /// Notes an upload that may be open, under a new number or the one that it had.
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

    /// Whether the store had all our changes to `path` before `time`; for a directory, all below it too.
    pub fn was_settled(&self, path: &str, time: Instant) -> bool {
        let is_busy = |key: Key| self.plan.get(&key).is_some() || self.recent.of(&key) >= Some(time);
        !(is_busy(key_of(path, Kind::File))
            || is_busy(key_of(path, Kind::Symlink))
            || self.plan.has_below(path)
            || self.recent.below(path) >= Some(time)
            || self.drafts.all().any(|draft| is_within(&draft.path, path)))
    }

    pub fn forget_before(&mut self, time: Instant) {
        self.recent.forget_before(time);
    }

    /// Ends the pauses of all that has changed so far, and retries what has failed. Returns the last change.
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

    /// The spool is full. Returns whether an upload will free some of it, and if so lets none wait.
    pub fn drain(&mut self, now: Instant) -> bool {
        let can_go = |op: &Op| op.bytes() > 0 && op.failure().is_none() && !self.plan.is_held(op);
        let will_drain = self.plan.ops().any(can_go);
        if will_drain {
            self.plan.end_pauses(self.last_seq);
            self.force("", self.last_seq, now);
        }
        will_drain
    }

    /// The saves that look complete are taken to be. Returns whether the stored note agrees.
    pub fn conclude(&mut self, releases: bool, now: Instant) -> bool {
        self.plan.conclude_saves(&self.drafts, now);
        if releases && !self.needs_lease() {
            self.lease.end_soon();
            return self.lease.is_absent();
        }
        let unfinished = self.plan.unfinished(self.rules.has_peers);
        self.lease.maybe_listed().keys().all(|dir| unfinished.contains_key(dir))
    }

    /// Makes a lost writer's directory ours to hide.
    pub fn take_over(&mut self, dir: &str, now: Instant) {
        self.plan.take_over(dir, now);
    }

    /// Lost writers must be shut out before any change from now on shows.
    pub fn expect_succession(&mut self) {
        self.succession.expect(self.last_seq);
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
        self.revoked != Some(Revoked::Writing) && (is_owed || is_shared || self.plan.has_unfinished())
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

    pub fn errand(&mut self, now: Instant) -> Option<Errand> {
        if self.standing.is_busy || self.standing.pause_until > Some(now) {
            return None;
        }
        let (is_needed, must_look) = (self.needs_lease(), self.must_look(now));
        // Our note hides a directory before theirs stops to.
        let taken: Vec<_> = self.succession.touched(&self.plan).cloned().collect();
        let can_succeed = !self.is_revoked() && taken.iter().all(|dir| self.lease.listed().contains_key(dir));
        let (mut lease, mut is_due) = (std::mem::take(&mut self.lease), false);
        let request = lease.next(now, is_needed, || {
            is_due = true;
            (!must_look).then(|| self.note())
        });
        self.lease = lease;
        let errand = match request {
            Some(request) => Errand::Lease(request),
            None if is_due => Errand::Look(self.looks().map(|op| op.key.clone()).collect()),
            None if can_succeed && self.succession.is_due(&self.plan) => Errand::Succeed(taken),
            None => return None,
        };
        self.standing.is_busy = true;
        Some(errand)
    }

    /// Whether it is still to be found out if we have been replaced.
    pub fn is_unsure(&self, now: Instant) -> bool {
        self.lease.is_unsure()
            || self.rules.uploads && self.revoked != Some(Revoked::Writing) && self.must_look(now)
    }

    /// Whether changes have waited without a lease for so long that another node may have replaced us.
    fn must_look(&self, now: Instant) -> bool {
        let is_recent = |time: Option<Instant>| time.is_some_and(|time| now < time + SILENCE);
        !is_recent(self.lease.renewed())
            && !is_recent(self.standing.looked_at)
            && self.looks().any(|op| self.standing.is_unseen || !is_recent(Some(op.since)))
    }

    /// The changes that can tell whether someone else has written their key.
    fn looks(&self) -> impl Iterator<Item = &Op> {
        let can_tell = |op: &&Op| op.base != Base::Unknown && (!op.was_tried || self.standing.is_unseen);
        let is_contested = |op: &Op| self.lease.record().is_held && self.succession.is_contested(op);
        self.plan
            .ops()
            .filter(move |op| op.needs_lease() && !op.key.ends_with('/') && !is_contested(op))
            .filter(can_tell)
    }

    fn errand_ended(&mut self, has_failed: bool, now: Instant) {
        (self.standing.is_busy, self.standing.pause_until) = (false, has_failed.then(|| now + BEAT));
    }

    /// `found` has the ETag of each key that exists. It is absent if the look failed.
    pub fn looked(&mut self, found: Option<HashMap<Key, String>>, now: Instant) {
        self.errand_ended(found.is_none(), now);
        let Some(found) = found else { return };
        let is_changed =
            |op: &&Op| found.get(&op.key).is_some_and(|etag| op.base != Base::Version(etag.clone()));
        let changed: Vec<_> = self.looks().filter(is_changed).collect();
        let is_replaced = changed.iter().any(|op| op.is_vouched || op.class.is_commit());
        let changed = changed.iter().map(|op| op.seq).collect();
        (self.standing.looked_at, self.standing.is_unseen) = (Some(now), false);
        match is_replaced {
            true => self.revoke(Revoked::Writing, now),
            false => self.give_up_with_dependents(&changed, now),
        }
    }

    /// `takeover` is absent after a failure.
    pub fn succeeded(&mut self, takeover: Option<Takeover>, now: Instant) {
        self.errand_ended(takeover.is_none(), now);
        takeover.into_iter().for_each(|takeover| self.succession.revoked(takeover));
    }

    pub fn answer(&mut self, reply: Reply, now: Instant) {
        self.errand_ended(false, now);
        let (was_valid, is_written) = (self.lease.allows_steps(now), matches!(reply, Reply::Written(_)));
        self.lease.answer(reply, now);
        if is_written {
            self.standing.is_unseen = false;
            if !was_valid {
                self.plan.forget_outage();
            }
        }
        self.lease.revoked().into_iter().for_each(|level| self.revoke(level, now));
    }

    fn revoke(&mut self, level: Revoked, now: Instant) {
        self.revoked = self.revoked.max(Some(level));
        self.yield_to_successor(now);
    }

    /// Gives up whatever could change what a successor wrote or relies on.
    fn yield_to_successor(&mut self, now: Instant) {
        let Some(mut level) = self.revoked else { return };
        let overwrites = |op: &Op| op.is_checkpoint_part() && op.overwrites() && !op.key.ends_with('/');
        let commits = self.plan.ops().filter(|op| op.is_commit() && !op.class.is_pointer());
        let committed: HashSet<_> = commits.map(|op| op.dir().to_owned()).collect();
        let is_under = |op: &Op, skip| dirs_above(&op.key).skip(skip).any(|dir| committed.contains(dir));
        // A save that replaces a checkpoint can't be finished by adding to it.
        let replaces =
            |op: &Op| overwrites(op) && op.class == Class::Data && (op.is_vouched || is_under(op, 0));
        if self.plan.ops().any(|op| op.is_guarded || replaces(op)) {
            level = Revoked::Writing;
        }
        let is_out = level == Revoked::Writing;
        let in_checkpoint = |op: &Op| op.checkpoint.is_some() || is_under(op, 1);
        let is_unsafe = |op: &Op| {
            let is_blind = op.base == Base::Unknown && !op.key.ends_with('/');
            !op.is_put()
                || overwrites(op)
                || is_blind
                || op.is_bookkeeping()
                || is_out && (op.is_barrier() || op.is_guarded || in_checkpoint(op))
        };
        self.give_up(is_unsafe, Reason::TakenOver, now);
        self.revoked = Some(level);
        // A note under which nothing was done would only hide what the successor saved.
        if is_out && (self.standing.has_acted || self.lease.revoked().is_some()) {
            self.lease.abandon();
        }
    }

    /// A replaced writer that has done all it may leaves its note to hide what it could not finish or remove.
    fn leave_lease(&mut self) {
        let is_over = self.is_revoked() && self.plan.len() == 0 && self.given_up.is_empty();
        if is_over && self.plan.is_left_unfinished(self.lease.maybe_listed()) {
            self.lease.abandon();
            self.revoked = Some(Revoked::Writing);
        }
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

    /// The bytes of the first `count` of them are kept elsewhere now.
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
            // It may be a successor's, so the lease is renewed before it is overwritten.
            self.lease.doubt(now);
        }
        self.delivered += u64::from(done.is_some());
        self.chores.extend(done.as_ref().and_then(|op| op.blob.as_deref().cloned()).map(Chore::Adopt));
        done
    }

    fn note(&self) -> Note {
        let mut note = Note { host: self.host.clone(), clock: self.last_seq, ..Note::default() };
        note.hide(self.plan.unfinished(self.rules.has_peers));
        if self.rules.has_peers {
            note.files = self.owed_files();
            note.replacing = self.plan.standing_markers().map(|op| op.dir().to_owned()).collect();
            let open = self.drafts.all().filter(|draft| draft.overwrites && !draft.class.is_log());
            let paths = open.map(|draft| draft.path.as_str()).chain(self.plan.mid_save().map(Op::path));
            note.saving = paths
                .map(|path| self.rules.checkpoint_of(path).unwrap_or(split(path).0).to_owned())
                .collect();
        }
        note
    }

    fn owed_files(&self) -> Vec<OwedFile> {
        let open = self.drafts.all().filter(|draft| !draft.class.is_log()).map(|draft| OwedFile {
            path: draft.path.clone(),
            closed: draft.progress.hold(),
            marker: draft.class.is_commit(),
            ..OwedFile::default()
        });
        let closed =
            self.plan.ops().filter(|op| op.is_put() && !matches!(op.class, Class::Snapshot | Class::Kept));
        let closed = closed.map(|op| OwedFile {
            path: op.path().to_owned(),
            closed: Some(op.first),
            marker: op.is_barrier(),
            staged: op.is_staged(),
            stuck: op.is_checkpoint_part() && (op.failure().is_some() || self.plan.is_held_here(op)),
            held: self.plan.is_held(op) && !self.plan.is_held_here(op),
        });
        let mut files: Vec<_> = open.chain(closed).collect();
        if files.len() > MOST_FILES {
            files.iter_mut().for_each(|file| file.path = format!("{}/", split(&file.path).0));
        }
        // Of those that differ only in their time, the oldest is kept.
        let kind = |file: &OwedFile| {
            (file.path.clone(), file.closed.is_some(), file.marker, file.staged, file.stuck, file.held)
        };
        files.sort_by_cached_key(|file| (kind(file), file.closed));
        files.dedup_by_key(|file| kind(file));
        files
    }
}
