//! Carries out the policy's choices.
//!
//! Candidates come from the last survey. Last use only moves forward, so a candidate that is unchanged
//! when its turn comes is still the coldest; one that was used since is passed over until the next survey.

use std::io;
use std::time::Duration;

use super::layout::Unit;
use super::ledger::{Ledger, Totals};
use super::marks::Mark;
use super::survey::Survey;
use super::volume::{Shortage, Volume};
use crate::cache::figures;
use crate::cache::policy::{Candidate, Claim, Stamp};

#[derive(Default)]
pub struct Evictor {
    survey: Option<Survey>,
    /// Whether some candidate was passed over since the survey.
    skipped: bool,
}

/// How many bytes to free: `must` for the claim to fit, and up to `may` where that costs nothing in use.
struct Goal {
    claim: Claim,
    must: u64,
    may: u64,
    spare: Option<Unit>,
}

impl Volume {
    /// Returns whether it is worth trying the write again.
    pub fn make_room(&self, claim: Claim, full: Shortage, spare: Option<Unit>) -> io::Result<bool> {
        let mut evictor = self.evictor.lock();
        let totals = self.totals()?;
        if Ledger::is_unknown(&totals) {
            *evictor = Evictor { survey: Some(self.survey()?), skipped: false };
            return Ok(true);
        }
        if totals.used() < full.used {
            return Ok(true);
        }
        if full.bytes > totals.used().saturating_sub(totals.pinned) {
            return Ok(false);
        }
        let space = self.space()?;
        let may = full.bytes + space.high.saturating_sub(space.low);
        self.evict(&mut evictor, Goal { claim, must: full.bytes, may, spare }).map(|freed| freed > 0)
    }

    /// Evicts about `bytes` of anything that isn't pinned or held, and returns what was freed.
    pub fn shrink_by(&self, bytes: u64) -> u64 {
        let goal = Goal { claim: Claim::Forced, must: bytes, may: bytes, spare: None };
        self.attempt(|| self.evict(&mut self.evictor.lock(), goal)).unwrap_or(0)
    }

    /// Surveys at start and now and then, and shrinks a cache that is over its limit or on a filling drive.
    pub fn tidy(&self) -> io::Result<()> {
        let mut evictor = self.evictor.lock();
        if evictor.survey.as_ref().is_none_or(|survey| survey.is_older_than(1000, Duration::from_secs(5))) {
            *evictor = Evictor { survey: Some(self.survey()?), skipped: false };
        }
        let space = self.space()?;
        if space.used > space.tolerated {
            let excess = space.used.saturating_sub(space.low);
            self.evict(&mut evictor, Goal { claim: Claim::Forced, must: excess, may: excess, spare: None })?;
        }
        Ok(())
    }

    fn totals(&self) -> io::Result<Totals> {
        self.ledger.edit(|totals| Ok(*totals))
    }

    /// Returns the bytes freed, including those that a survey found to be gone already.
    fn evict(&self, evictor: &mut Evictor, goal: Goal) -> io::Result<u64> {
        let (mut freed, mut fresh) = (0, false);
        while freed < goal.may {
            let short = freed < goal.must;
            let Some((last_use, unit)) = self.next_victim(evictor, goal.claim, short) else {
                if fresh || !short || !self.is_worth_surveying(evictor, goal.claim)? {
                    break;
                }
                let before = self.space()?.used;
                let survey = self.survey()?;
                freed += before.saturating_sub(survey.totals.used());
                (*evictor, fresh) = (Evictor { survey: Some(survey), skipped: false }, true);
                continue;
            };
            // Just after a survey a forced claim takes even a unit in use, as all of them may be.
            let insists = fresh && short && !matches!(goal.claim, Claim::Demand | Claim::Speculative);
            let bytes = if goal.spare == Some(unit) { 0 } else { self.evict_unit(unit, last_use, insists)? };
            evictor.skipped |= bytes == 0;
            freed += bytes;
        }
        Ok(freed)
    }

    fn is_worth_surveying(&self, evictor: &Evictor, claim: Claim) -> io::Result<bool> {
        let Some(survey) = &evictor.survey else { return Ok(true) };
        let outdated = evictor.skipped || survey.totals != self.totals()?;
        Ok(match claim {
            Claim::Forced | Claim::Written(_) if outdated => true,
            Claim::Demand if outdated && self.policy.lock().has_evidence() => {
                survey.is_older_than(4, Duration::ZERO)
            }
            _ => survey.is_older_than(100, Duration::ZERO),
        })
    }

    fn next_victim(&self, evictor: &mut Evictor, claim: Claim, short: bool) -> Option<(Stamp, Unit)> {
        let groups = &mut evictor.survey.as_mut()?.candidates;
        let coldest = groups.iter().filter_map(|(&group, units)| {
            Some(Candidate {
                group,
                last_use: units.first()?.0,
                idle: !self.marks.is_set(Mark::Mounted(group)),
            })
        });
        let coldest: Vec<_> = coldest.collect();
        let victim = self.policy.lock().victim(claim, short, &coldest)?;
        groups.get_mut(&victim.group)?.pop_first()
    }

    fn evict_unit(&self, unit: Unit, last_use: Stamp, even_if_used: bool) -> io::Result<u64> {
        if self.usage.is_touched(unit) && !even_if_used {
            return Ok(0);
        }
        let bytes = self.ledger.edit(|totals| {
            let unused = self
                .inspect(unit)
                .is_some_and(|facts| !facts.pinned && (even_if_used || facts.last_use <= last_use));
            if unused && !self.marks.is_set(Mark::Held(unit)) { self.unlink(totals, unit) } else { Ok(0) }
        })?;
        if bytes > 0 {
            self.policy.lock().on_evicted(bytes);
            figures::EVICTIONS.add(1);
            figures::EVICTED_BYTES.add(bytes);
        }
        Ok(bytes)
    }
}
