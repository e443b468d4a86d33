//! Carries out the policy's choices.
//!
//! Candidates come from the last survey. Last use only moves forward, so a candidate that is unchanged
//! when its turn comes is still the coldest; one that was used since is passed over until the next survey.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;
use std::{fs, io};

use parking_lot::Mutex;

use super::dir::{CacheDir, Refusal, Shortage, Space};
use super::layout::{self, Unit, allocated, is_unlinked};
use super::ledger::{Ledger, Totals};
use super::marks::Mark;
use super::object::Objects;
use super::segment::Segments;
use super::survey::Survey;
use crate::cache::checksum::{seal, unseal};
use crate::cache::item::Key;
use crate::cache::policy::{Candidate, Claim, Ghosts, Policy, Stamp};
use crate::cache::{Item, figures};

/// How often a write is retried, since another writer can take the room that was made for it.
const ATTEMPTS: usize = 16;

pub struct Evictor {
    dir: Arc<CacheDir>,
    objects: Arc<Objects>,
    segments: Arc<Segments>,
    policy: Mutex<Policy>,
    progress: Mutex<Progress>,
}

#[derive(Default)]
struct Progress {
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

impl Evictor {
    pub fn open(dir: Arc<CacheDir>, objects: Arc<Objects>, segments: Arc<Segments>) -> io::Result<Self> {
        let mut ghosts = Ghosts::new(dir.space()?.limit);
        ghosts.load(unseal(&fs::read(dir.layout.file("ghosts")).unwrap_or_default()).unwrap_or_default());
        Ok(Self {
            dir,
            objects,
            segments,
            policy: Mutex::new(Policy::new(ghosts)),
            progress: Mutex::default(),
        })
    }

    /// Runs `write`, evicting what `claim` allows whenever it finds the cache full. `spare` is not evicted.
    pub fn with_room(
        &self,
        claim: Claim,
        spare: Option<Unit>,
        mut write: impl FnMut() -> Result<(), Refusal>,
    ) -> bool {
        let mut repaired = false;
        for _ in 0..ATTEMPTS {
            match write() {
                Ok(()) => return true,
                Err(Refusal::Evicted) => {}
                Err(Refusal::Full(shortage)) => {
                    if self.dir.attempt(|| self.make_room(claim, shortage, spare)) != Some(true) {
                        return false;
                    }
                }
                // Someone cleared the directory. Upkeep would notice too, but this block would be lost.
                Err(Refusal::Failed(error)) if error.kind() == io::ErrorKind::NotFound && !repaired => {
                    repaired = true;
                    if is_unlinked(&self.dir.ledger.file) || self.dir.layout.prepare().is_err() {
                        return false;
                    }
                }
                Err(Refusal::Failed(error)) => {
                    self.dir.health.failed(&error);
                    return false;
                }
            }
        }
        false
    }

    /// Returns `claim`, or a stronger one if the block has earned it.
    pub fn note_miss(&self, item: &Item, offset: u64, bytes: &[u8], claim: Claim) -> Claim {
        if !claim.is_of_reader() {
            return claim;
        }
        let Space { high, low, .. } = self.dir.last_space();
        let block = Key::of(&[&item.key.0.to_le_bytes(), &offset.to_le_bytes()]).short();
        match self.policy.lock().on_miss(block, bytes.len() as u64, high.saturating_sub(low), Stamp::now()) {
            Claim::Demand => claim,
            repeated => repeated,
        }
    }

    /// Returns whether it is worth trying the write again.
    fn make_room(&self, claim: Claim, full: Shortage, spare: Option<Unit>) -> io::Result<bool> {
        let mut progress = self.progress.lock();
        let totals = self.totals()?;
        if Ledger::is_unknown(&totals) {
            *progress = Progress { survey: Some(self.survey()?), skipped: false };
            return Ok(true);
        }
        if totals.used() < full.used {
            return Ok(true);
        }
        if full.bytes > totals.used().saturating_sub(totals.pinned) {
            return Ok(false);
        }
        let space = self.dir.space()?;
        let may = full.bytes + space.high.saturating_sub(space.low);
        self.evict(&mut progress, Goal { claim, must: full.bytes, may, spare }).map(|freed| freed > 0)
    }

    /// Evicts about `bytes` of anything that isn't pinned or held, and returns what was freed.
    pub fn shrink_by(&self, bytes: u64) -> u64 {
        let goal = Goal { claim: Claim::Forced, must: bytes, may: bytes, spare: None };
        self.dir.attempt(|| self.evict(&mut self.progress.lock(), goal)).unwrap_or(0)
    }

    /// Surveys at start and now and then, and shrinks a cache that is over its limit or on a filling drive.
    pub fn tidy(&self) -> io::Result<()> {
        let mut progress = self.progress.lock();
        if progress.survey.as_ref().is_none_or(|survey| survey.is_older_than(1000, Duration::from_secs(5))) {
            *progress = Progress { survey: Some(self.survey()?), skipped: false };
        }
        let space = self.dir.space()?;
        if space.used > space.tolerated {
            let excess = space.used.saturating_sub(space.low);
            self.evict(&mut progress, Goal { claim: Claim::Forced, must: excess, may: excess, spare: None })?;
        }
        Ok(())
    }

    fn totals(&self) -> io::Result<Totals> {
        self.dir.ledger.edit(|totals| Ok(*totals))
    }

    /// Returns the bytes freed, including those that a survey found to be gone already.
    fn evict(&self, progress: &mut Progress, goal: Goal) -> io::Result<u64> {
        let (mut freed, mut fresh) = (0, false);
        while freed < goal.may {
            let short = freed < goal.must;
            let Some((last_use, unit)) = self.next_victim(progress, goal.claim, short) else {
                if fresh || !short || !self.is_worth_surveying(progress, goal.claim)? {
                    break;
                }
                let before = self.dir.space()?.used;
                let survey = self.survey()?;
                freed += before.saturating_sub(survey.totals.used());
                (*progress, fresh) = (Progress { survey: Some(survey), skipped: false }, true);
                continue;
            };
            // Right after a survey, a prefetch or an upload may evict even a unit that is in use. Otherwise it would
            // fail when all are.
            let insists = fresh && short && matches!(goal.claim, Claim::Forced | Claim::Written(_));
            let bytes = if goal.spare == Some(unit) { 0 } else { self.evict_unit(unit, last_use, insists)? };
            progress.skipped |= bytes == 0;
            freed += bytes;
        }
        Ok(freed)
    }

    fn is_worth_surveying(&self, progress: &Progress, claim: Claim) -> io::Result<bool> {
        let Some(survey) = &progress.survey else { return Ok(true) };
        let outdated = progress.skipped || survey.totals != self.totals()?;
        Ok(match claim {
            Claim::Forced | Claim::Written(_) if outdated => true,
            _ if outdated
                && claim.is_of_reader()
                && self.policy.lock().stale_before(claim, true).is_some() =>
            {
                survey.is_older_than(4, Duration::ZERO)
            }
            _ => survey.is_older_than(100, Duration::ZERO),
        })
    }

    fn next_victim(&self, progress: &mut Progress, claim: Claim, short: bool) -> Option<(Stamp, Unit)> {
        let groups = &mut progress.survey.as_mut()?.candidates;
        let coldest = groups.iter().filter_map(|(&group, units)| {
            Some(Candidate {
                group,
                last_use: units.first()?.0,
                idle: !self.dir.marks.is_set(Mark::Mounted(group)),
            })
        });
        let coldest: Vec<_> = coldest.collect();
        let victim = self.policy.lock().victim(claim, short, &coldest)?;
        groups.get_mut(&victim.group)?.pop_first()
    }

    fn evict_unit(&self, unit: Unit, last_use: Stamp, even_if_used: bool) -> io::Result<u64> {
        if self.dir.usage.is_touched(unit) && !even_if_used {
            return Ok(0);
        }
        let bytes = self.dir.ledger.edit(|totals| {
            let unused = self
                .dir
                .inspect(unit)
                .is_some_and(|facts| !facts.pinned && (even_if_used || facts.last_use <= last_use));
            if unused && !self.dir.marks.is_set(Mark::Held(unit)) { self.unlink(totals, unit) } else { Ok(0) }
        })?;
        if bytes > 0 {
            self.policy.lock().on_evicted(bytes);
            figures::EVICTIONS.add(1);
            figures::EVICTED_BYTES.add(bytes);
        }
        Ok(bytes)
    }

    /// The history of misses matters only when the cache is nearly full, so it is not saved before that.
    pub fn save_ghosts(&self) -> io::Result<()> {
        let space = self.dir.space()?;
        if space.used < space.low / 2 || space.high == 0 {
            return Ok(());
        }
        let ghosts = seal(self.policy.lock().ghosts.encode(), 0);
        self.dir.ledger.edit(|totals| {
            let path = self.dir.layout.file("ghosts");
            let size = || fs::metadata(&path).map_or(0, |found| allocated(&found));
            let before = size();
            if totals.used().saturating_sub(before) + (ghosts.len() as u64).next_multiple_of(layout::PAGE)
                <= space.limit
            {
                layout::overwrite(&path, &ghosts)?;
                totals.resize(before, size(), false);
            }
            Ok(())
        })
    }

    fn survey(&self) -> io::Result<Survey> {
        let survey = Survey::take(&self.dir, &|totals, unit| self.unlink(totals, unit))?;
        if let Some((coldest, _)) = survey.candidates.values().filter_map(BTreeSet::first).min() {
            self.policy.lock().ghosts.forget_before(*coldest);
        }
        Ok(survey)
    }

    fn unlink(&self, totals: &mut Totals, unit: Unit) -> io::Result<u64> {
        match unit {
            Unit::Object(key) => self.objects.unlink(totals, key),
            Unit::Segment(id) => self.segments.unlink(totals, id),
        }
    }
}
