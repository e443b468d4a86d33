//! Taking over from the writers that were lost when we mounted.

use std::time::Instant;

use super::op::{Op, Seq};
use super::plan::Plan;

/// The result of revoking the lost writers' leases.
#[derive(Clone, Debug)]
pub struct Takeover {
    /// The directories that their notes still list, and that our mount does not hide.
    pub remains: Vec<String>,
    /// If one of them came back before that: the time until which its last renewal allows it to write.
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
    /// Changes after this one wait until the lost writers can no longer write. It is older than `inherited` if our
    /// last daemon died during that wait.
    waits_after: Option<Seq>,
    /// Changes up to this one may be based on a listing that a lost writer has since added to.
    contested: Seq,
    /// Directories that lost writers began after we mounted. Their notes hide each until we write there.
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

    /// Holds back the changes after `last` until the lost writers can no longer write.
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

    /// Whether a lost writer may still add to the store.
    pub fn has_rivals(&self) -> bool {
        matches!(self.stage, Stage::Expected | Stage::Revoked(_))
    }

    /// Whether a lost writer may have changed the op's key since this mount saw it.
    pub fn is_contested(&self, op: &Op) -> bool {
        Some(op.first) > self.waits_after && op.first <= self.contested
    }

    /// The directories in `remains` in which we owe a change.
    pub fn touched<'a>(&'a self, plan: &'a Plan) -> impl Iterator<Item = &'a String> {
        self.remains.iter().filter(|dir| plan.has_below(dir))
    }

    /// Whether our visible steps must wait.
    pub fn blocks(&self, plan: &Plan) -> bool {
        self.has_rivals() && plan.ops().any(|op| Some(op.seq) > self.waits_after)
            || self.touched(plan).next().is_some()
    }

    /// Whether they wait for an `Errand::Succeed`, and not just for time to pass.
    pub fn is_due(&self, plan: &Plan) -> bool {
        !matches!(self.stage, Stage::Revoked(_)) && self.blocks(plan)
    }
}
