//! Deciding: which batch is delivered, in which round, and which of its steps start now.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use super::launch::Launch;
use super::round::{Planner, Round};
use super::{Clearance, Facts, GRACE, Gaps, Gate, Permit, Plan, Step, Task, Underway, held, swap};
use crate::path::is_within;
use crate::write::draft::{Draft, Progress};
use crate::write::op::{Class, Op, Seq};

/// How often what is held back or unfinished is looked at again.
const REVIEW: Duration = Duration::from_millis(200);

/// A decision that comes this late shows that the node was frozen.
const FREEZE: Duration = Duration::from_millis(500);

/// How long a batch waits for other nodes before the next batch is merged into it. They may be waiting for that one.
const STANDOFF: Duration = Duration::from_secs(5);

/// A failed put in another mount of this daemon holds back our deletes that were made within this time after it. The
/// two may be halves of one `mv`.
const LONGEST_MOVE: Duration = Duration::from_secs(600);

#[derive(Default)]
pub struct Decision {
    pub steps: Vec<Step>,
    /// What to wait for from other nodes. The caller passes the number to [`Plan::clear`] when they are ready.
    pub gate: Option<(u64, Gate)>,
    pub wake_at: Option<Instant>,
}

impl Decision {
    pub fn wake_by(&mut self, time: Option<Instant>) {
        self.wake_at = self.wake_at.into_iter().chain(time).min();
    }
}

impl Plan {
    /// Decides what starts now.
    pub fn decide(&mut self, facts: &Facts) -> Decision {
        let (now, mut decision) = (facts.now, Decision::default());
        if self.ticks_at.is_some_and(|at| now > at + FREEZE) {
            self.pace.thaw(now);
            self.unfinished.thaw(now);
        }
        self.pace.see_peers(facts.others.are_committing);
        match self.pace.cut_at(facts.drafts) {
            Some((at, has_save_ended)) if at <= now => {
                self.backlog.open_ops_mut().for_each(|op| op.is_forced |= has_save_ended);
                self.cut_open(facts.last_seq, now, now);
            }
            due => decision.wake_by(due.map(|(at, _)| at)),
        }
        let hold = facts.drafts.oldest_hold();
        if std::mem::replace(&mut self.compacted, (self.cuts_made, hold)) != self.compacted {
            self.backlog.compact(hold.unwrap_or(Seq(u64::MAX)));
        }
        self.advance(facts, hold, &mut decision);
        self.is_in_standoff = self.clearance.as_ref().is_some_and(|clearance| {
            let is_overdue = !clearance.is_given && now >= clearance.asked + STANDOFF;
            is_overdue
                && matches!(clearance.gate, Gate::Withdrawn(_))
                && self.ops().any(|op| op.failure().is_some_and(|failure| failure.is_lasting))
        });
        if self.reviewed.is_none_or(|at| now >= at + REVIEW) || self.backlog.cancelled.len() > 1000 {
            self.review(facts.drafts, now, false);
        }
        if self.launch(facts, &mut decision) && self.pace.cut_at(facts.drafts).is_none() {
            self.pace.wait_for_cut(now, false);
            decision.wake_by(Some(if self.urgent > Seq(0) { now + REVIEW } else { now + GRACE }));
        }
        let is_waiting = self.has_unfinished() || hold.is_some() || self.pace.cut_at(facts.drafts).is_some();
        self.ticks_at = (is_waiting || !self.backlog.current().is_empty()).then(|| now + REVIEW);
        decision.wake_by(self.ticks_at);
        decision
    }

    /// Finds the next round, in the current batch or in the next that is ready.
    fn advance(&mut self, facts: &Facts, hold: Option<Seq>, decision: &mut Decision) {
        let (now, current) = (facts.now, self.backlog.current());
        if let Some(underway) = &mut self.underway {
            let is_owed = |key: &str, seq: Seq| {
                current.get(key).is_some_and(|op| op.seq == seq && op.failure().is_none())
            };
            while underway.waiting.pop_front_if(|(key, seq, _)| !is_owed(key, *seq)).is_some() {}
            if !underway.waiting.is_empty() || !underway.running.is_empty() {
                return;
            }
            (self.underway, self.idle_until) = (None, None);
        }
        loop {
            if self.idle_until.is_none_or(|until| until <= now) {
                self.idle_until = Some(now + REVIEW);
                if self.find_round(facts, decision) {
                    return;
                }
            }
            let is_awaited = self.clearance.as_ref().is_some_and(|clearance| {
                let is_stuck_behind = |op: &Op| {
                    op.is_guarded
                        || op.is_commit()
                            && (matches!(clearance.gate, Gate::Committed(_))
                                || op.class == Class::Marker && op.overwrites())
                };
                now < clearance.asked + STANDOFF || !self.backlog.later_ops().any(is_stuck_behind)
            });
            let takes_away =
                |op: &Op| op.is_guarded || !op.is_put() && self.backlog.current().get(&op.key).is_some();
            let is_awaited =
                is_awaited || self.is_retrying() && self.backlog.batches()[1].ops().any(takes_away);
            let Some(cut) =
                self.backlog.next_cut().filter(|cut| !is_awaited && hold.is_none_or(|it| it > cut.through))
            else {
                return;
            };
            let is_urgent = self.backlog.batches()[1].ops().any(|op| op.first <= self.urgent);
            if now < cut.ready_at && !is_urgent {
                return decision.wake_by(Some(cut.ready_at));
            }
            self.backlog.merge(0);
            (self.idle_until, self.clearance) = (None, None);
        }
    }

    /// Whether a checkpoint's file is being retried and will probably succeed. No other checkpoint is removed
    /// meanwhile.
    fn is_retrying(&self) -> bool {
        self.backlog.current().ops().any(|op| op.is_retrying() && op.is_checkpoint_part())
    }

    /// Returns whether a round is under way now, or waits only for the lease.
    fn find_round(&mut self, facts: &Facts, decision: &mut Decision) -> bool {
        // A failed commit or delete is retried within a round. A file is retried outside the rounds, since it may
        // take long.
        for op in self.backlog.ops_mut().filter(|op| op.is_barrier()) {
            if matches!(&op.progress, Progress::Failed(failure) if failure.retry_at <= facts.now) {
                op.progress = Progress::Queued;
            }
        }
        let round = self.next_round(facts);
        // After a recovery, the changes that finish a torn directory are in the first waiting batch until the first
        // merge.
        let backlog = &self.backlog;
        let batch = if backlog.current().cut.is_some() { backlog.current() } else { &backlog.batches()[1] };
        self.unfinished.mend(batch);
        let Some(mut round) = round else {
            self.clearance = None;
            return false;
        };
        // Wait for the lease to allow steps before listing the directories, or they would be hidden for nothing.
        if !round.hides.is_empty() && facts.permit == Permit::Nothing {
            self.idle_until = None;
            return true;
        }
        if let Some(gate) = round.gate.take().filter(|_| facts.has_peers) {
            if self.clearance.as_ref().is_none_or(|clearance| clearance.gate != gate) {
                self.clearances += 1;
                decision.gate = Some((self.clearances, gate.clone()));
                self.clearance = Some(Clearance { gate, asked: facts.now, is_given: false });
            }
            if self.clearance.as_ref().is_some_and(|clearance| !clearance.is_given) {
                return false;
            }
        } else {
            self.clearance = None;
        }
        self.unfinished.tear(&round.hides);
        round.named.iter().for_each(|dir| self.unfinished.commit(dir));
        if round.is_destructive {
            self.review(facts.drafts, facts.now, true);
        }
        let waiting = std::mem::take(&mut round.steps).into();
        self.underway = Some(Underway { round, waiting, running: HashSet::new() });
        true
    }

    fn next_round(&mut self, facts: &Facts) -> Option<Round> {
        let batch = self.backlog.current();
        let mut ops: Vec<_> = batch.ops().filter(|op| !op.is_put() || op.class != Class::Snapshot).collect();
        let swaps = swap::find(&ops, facts.has_peers);
        let is_removed_later = |op: &Op, times: &[Instant]| {
            let before = &times[..times.partition_point(|&at| at <= op.made)];
            !op.is_put() && before.last().is_some_and(|&at| op.made < at + LONGEST_MOVE)
        };
        let mut stuck = ops.clone();
        stuck.retain(|op| op.failure().is_some() || is_removed_later(op, &facts.elsewhere.stuck));
        self.held = held::find(&ops, &swaps, &stuck, &facts.others.broken, &self.delivered);

        self.held_by_peers = match facts.others.broken.is_empty() {
            true => HashSet::new(),
            false => &self.held - &held::find(&ops, &swaps, &stuck, &Gaps::default(), &self.delivered),
        };

        // The changes added below only wait. They hold back the same things as failed ones, but are not reported as
        // held.
        let failed = stuck.len();
        for swap in swaps.iter().filter(|swap| !swap.is_closed && !swap.files.iter().any(|op| op.is_forced)) {
            let since = swap.files.iter().map(|op| op.since).min().unwrap_or(facts.now);
            stuck.extend(swap.ops().filter(|_| facts.now < self.pace.save_end(since, facts.drafts)));
        }
        // If a later batch has the marker that ends this swap's save, wait to be merged with that batch.
        let is_closed_later = |swap: &&swap::Swap| {
            let closes =
                |op: &Op| op.is_commit() && op.class == Class::Marker && is_within(swap.dir, op.dir());
            !swap.is_closed && self.backlog.later_ops().any(closes)
        };
        stuck.extend(swaps.iter().filter(is_closed_later).flat_map(swap::Swap::ops));
        if self.is_retrying() {
            let (begun, others): (Vec<_>, Vec<_>) =
                swaps.iter().partition(|swap| swap.has_begun(&self.unfinished));
            let in_begun: HashSet<_> = begun.iter().flat_map(|swap| swap.ops()).map(|op| op.seq).collect();
            stuck.extend(others.iter().flat_map(|swap| swap.ops()));
            stuck.extend(ops.iter().filter(|op| !op.is_put() && !in_begun.contains(&op.seq)));
        }
        // If our next save has begun in this directory, another node may already have stored its files. The old
        // marker must not be put over those.
        let is_overtaken = |op: &Op| {
            let is_newer = |later: &Op| {
                later.is_guarded && is_within(later.dir(), op.dir()) || later.is_put() && later.key == op.key
            };
            let is_rewritten = |draft: &Draft| {
                draft.overwrites
                    && !draft.class.is_log()
                    && draft.opened > op.made
                    && is_within(&draft.path, op.dir())
            };
            op.is_put()
                && op.class == Class::Marker
                && (self.backlog.later_ops().any(is_newer) || facts.drafts.all().any(is_rewritten))
        };
        let may_be_moved =
            |op: &Op| !op.is_put() && facts.elsewhere.stored_before.is_some_and(|at| at <= op.made);
        stuck.extend(ops.iter().filter(|op| may_be_moved(op) || facts.has_peers && is_overtaken(op)));
        let waiting = match stuck.len() > failed {
            true => &held::find(&ops, &swaps, &stuck, &facts.others.broken, &self.delivered),
            false => &self.held,
        };

        ops.retain(|op| !waiting.contains(&op.seq));
        let can_go =
            |swap: &&swap::Swap| swap.is_staged && swap.files.iter().all(|op| !waiting.contains(&op.seq));
        let mut swaps: Vec<_> = swaps.iter().filter(can_go).cloned().collect();
        swaps.iter_mut().for_each(|swap| swap.deletes.retain(|op| op.failure().is_none()));
        Planner {
            batch,
            prefix: facts.prefix,
            ops,
            swaps: swaps.iter().collect(),
            unfinished: &self.unfinished,
            others: facts.others,
            standing: self.standing_markers().filter(|_| facts.has_peers).collect(),
        }
        .next()
    }

    /// Starts the steps that can run now. Returns whether one of the others can't until the open batch is cut.
    fn launch(&mut self, facts: &Facts, decision: &mut Decision) -> bool {
        let mut launch = Launch {
            backlog: &self.backlog,
            unfinished: &self.unfinished,
            facts,
            load: &mut self.load,
            urgent: self.urgent,
            save_ended: self.pace.last_close(facts.drafts),
            started: Vec::new(),
            wake_at: None,
        };
        let mut is_sending = false;
        if let Some(Underway { round, waiting, running }) = &mut self.underway {
            let listed = round.is_destructive.then(|| self.unfinished.listed(|_| false));
            let is_covered = round.hides.iter().all(|(dir, unless)| facts.lists(dir, unless.as_ref()))
                && listed.is_none_or(|listed| facts.maybe_listed.keys().all(|dir| listed.contains_key(dir)));
            for _ in 0..waiting.len() {
                let Some((key, seq, task)) = waiting.pop_front_if(|_| is_covered && !launch.is_full()) else {
                    break;
                };
                match self.backlog.current().get(&key).filter(|op| op.seq == seq && op.failure().is_none()) {
                    Some(op) if matches!(task, Task::Stage) && op.is_staged() => {}
                    Some(op) if launch.start(op, &task) => _ = running.insert(key),
                    Some(_) => waiting.push_back((key, seq, task)),
                    None => {}
                }
            }
            is_sending = round.gate.is_none() && !round.is_destructive;
        }
        let wants_cut = launch.start_early(is_sending);
        decision.wake_by(launch.wake_at);
        for (key, task, share) in launch.started {
            decision.steps.extend(self.begin(key, task, share, facts));
        }
        wants_cut
    }
}
