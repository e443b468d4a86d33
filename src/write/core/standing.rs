//! Finding out whether this writer has been replaced, and giving way if so.

use std::collections::{HashMap, HashSet};
use std::time::Instant;

use crate::write::lease::{BEAT, Reply, Request, Revoked, SILENCE};
use crate::write::op::{Base, Class, Key, Op, dirs_above};
use crate::write::report::Reason;
use crate::write::succession::Takeover;

use super::Core;

/// A request that maintains the lease. Only one runs at a time.
#[derive(Clone, Debug)]
pub enum Errand {
    /// To be answered by [`Core::answer`].
    Lease(Request),
    /// Find these keys' ETags, for [`Core::looked`].
    Look(Vec<Key>),
    /// Revoke the leases of the writers that were lost when we mounted, remove these directories from their notes,
    /// and call [`Core::succeeded`].
    Succeed(Vec<String>),
}

/// What this writer knows of whether it has been replaced, and the errand that is finding out.
#[derive(Default)]
pub struct Standing {
    /// The changes come from a dead daemon that held no lease, so none of them can have been sent.
    pub is_unseen: bool,
    pub looked_at: Option<Instant>,
    /// Whether the present lease has allowed a step.
    pub has_acted: bool,
    pub is_busy: bool,
    pub pause_until: Option<Instant>,
}

impl Core {
    pub fn errand(&mut self, now: Instant) -> Option<Errand> {
        if self.standing.is_busy || self.standing.pause_until > Some(now) {
            return None;
        }
        let (is_needed, must_look) = (self.needs_lease(), self.must_look(now));
        // Our lease must list a directory before it is removed from the lost writer's, so that it stays hidden
        // throughout.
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

    /// The changes for which we know what the store should hold. Another ETag under such a key shows another writer.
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

    pub(super) fn revoke(&mut self, level: Revoked, now: Instant) {
        self.revoked = self.revoked.max(Some(level));
        self.yield_to_successor(now);
    }

    /// Gives up whatever could change what a successor wrote or relies on.
    pub(super) fn yield_to_successor(&mut self, now: Instant) {
        let Some(mut level) = self.revoked else { return };
        let overwrites = |op: &Op| op.is_checkpoint_part() && op.overwrites() && !op.key.ends_with('/');
        let commits = self.plan.ops().filter(|op| op.is_commit() && !op.class.is_pointer());
        let committed: HashSet<_> = commits.map(|op| op.dir().to_owned()).collect();
        let is_under = |op: &Op, skip| dirs_above(&op.key).skip(skip).any(|dir| committed.contains(dir));
        // A save that overwrites a checkpoint can't be finished with new keys alone, so the writer must stop
        // altogether.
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
        // Leave the note in place only if we sent something under it. Otherwise it would just hide what the successor
        // saved.
        if is_out && (self.standing.has_acted || self.lease.revoked().is_some()) {
            self.lease.abandon();
        }
    }

    /// Once a replaced writer has delivered all that it may, it leaves its note in the store. The note keeps hiding
    /// the directories that it could not finish or remove.
    pub(super) fn leave_lease(&mut self) {
        let is_over = self.is_revoked() && self.plan.len() == 0 && self.given_up.is_empty();
        if is_over && self.plan.is_left_unfinished(self.lease.maybe_listed()) {
            self.lease.abandon();
            self.revoked = Some(Revoked::Writing);
        }
    }
}
