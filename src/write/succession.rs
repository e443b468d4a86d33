//! Taking over from the writers that were lost when we mounted.

use std::time::Instant;

use super::op::{Op, Seq};
use super::plan::Plan;

/// What revoking their leases has shown.
#[derive(Clone, Debug)]
pub struct Takeover {
    /// The directories that their notes still list, and that our mount does not hide.
    pub remains: Vec<String>,
    /// If one had come back: when the last step that its lease allowed is over.
    pub quiet_at: Option<Instant>,
}

#[derive(Default)]
enum Stage {
    #[default]
    Alone,
    Expected,
    Revoked(Instant),
    Done,
}

#[derive(Default)]
pub struct Succession {
    stage: Stage,
    /// The last change that we inherited from our own spool.
    inherited: Option<Seq>,
    /// The last change that need not wait for them. It is an earlier one if our last daemon died meanwhile.
    waits_after: Option<Seq>,
    /// The last change that may have been made on a listing to which they have added since.
    contested: Seq,
    /// What they began after we mounted. Each stays hidden by their note until we write there.
    remains: Vec<String>,
}

impl Succession {
    pub fn resumed(waits_after: Option<Seq>) -> Self {
        Self { waits_after, ..Self::default() }
    }

    /// What the journal must keep for [`Self::resumed`].
    pub fn waits_after(&self) -> Option<Seq> {
        self.waits_after.filter(|_| !matches!(self.stage, Stage::Done) || !self.remains.is_empty())
    }

    /// They must be shut out before any change after `last` shows.
    pub fn expect(&mut self, last: Seq) {
        self.waits_after = Some(self.waits_after.map_or(last, |earlier| earlier.min(last)));
        (self.stage, self.inherited, self.contested) = (Stage::Expected, Some(last), Seq(u64::MAX));
    }

    pub fn inherited(&self) -> Option<Seq> {
        self.inherited
    }

    pub fn revoked(&mut self, takeover: Takeover) {
        self.remains = takeover.remains;
        match takeover.quiet_at {
            _ if matches!(self.stage, Stage::Done) => {}
            Some(at) => self.stage = Stage::Revoked(at),
            None => (self.stage, self.contested) = (Stage::Done, Seq(0)),
        }
    }

    /// Returns when to be called again. `last` is the newest change.
    pub fn tick(&mut self, last: Seq, now: Instant) -> Option<Instant> {
        match self.stage {
            Stage::Revoked(at) if now < at => return Some(at),
            Stage::Revoked(_) => (self.stage, self.contested) = (Stage::Done, last),
            _ => {}
        }
        None
    }

    /// Whether one of them may still add to the store.
    pub fn has_rivals(&self) -> bool {
        matches!(self.stage, Stage::Expected | Stage::Revoked(_))
    }

    /// Whether it may be one of them that has changed this key since the mount saw it.
    pub fn is_contested(&self, op: &Op) -> bool {
        Some(op.first) > self.waits_after && op.first <= self.contested
    }

    /// The remains that we have begun to write in.
    pub fn touched<'a>(&'a self, plan: &'a Plan) -> impl Iterator<Item = &'a String> {
        self.remains.iter().filter(|dir| plan.has_below(dir))
    }

    /// Whether our changes must not show yet.
    pub fn blocks(&self, plan: &Plan) -> bool {
        self.has_rivals() && plan.ops().any(|op| Some(op.seq) > self.waits_after)
            || self.touched(plan).next().is_some()
    }

    /// Whether that is for want of a request.
    pub fn is_due(&self, plan: &Plan) -> bool {
        !matches!(self.stage, Stage::Revoked(_)) && self.blocks(plan)
    }
}
