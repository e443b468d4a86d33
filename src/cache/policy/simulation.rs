//! Seeded epochs against a model of one drive.

use std::collections::{BTreeMap, HashMap};

use super::*;

const LIMIT: u64 = 256 << 20;
const HIGH: u64 = LIMIT / 10 * 9;
const LOW: u64 = LIMIT / 10 * 8;
const SEGMENT: u64 = LIMIT / 64;

#[derive(Clone)]
struct Object {
    group: Group,
    blocks: Vec<u64>,
    block_bytes: u64,
}

struct Unit {
    group: Group,
    last_use: Stamp,
    bytes: u64,
    turn: Turn,
}

struct Drive {
    policy: Policy,
    units: BTreeMap<u64, Unit>,
    homes: HashMap<u64, u64>,
    open_segment: u64,
    used: u64,
    clock: u64,
}

impl Drive {
    fn new() -> Self {
        let policy = Policy::new(Ghosts::new(LIMIT / 16));
        Self { policy, units: BTreeMap::new(), homes: HashMap::new(), open_segment: 0, used: 0, clock: 0 }
    }

    fn remount(&mut self) {
        let mut ghosts = Ghosts::new(LIMIT / 16);
        ghosts.load(&self.policy.ghosts.encode());
        ghosts.forget_before(self.units.values().map(|unit| unit.last_use).min().unwrap_or_default());
        self.policy = Policy::new(ghosts);
        self.units.values_mut().for_each(|unit| unit.turn = Turn::default());
        self.open_segment += 1;
    }

    fn make_room(&mut self, claim: Claim, bytes: u64, mounted: Group) -> bool {
        while self.used + bytes > LOW {
            let candidate = |unit: &Unit| Candidate {
                group: unit.group,
                idle: unit.group != mounted,
                last_use: unit.last_use,
            };
            let candidates: Vec<_> = self.units.values().map(candidate).collect();
            let Some(victim) = self.policy.victim(claim, self.used + bytes > HIGH, &candidates) else {
                break;
            };
            let (id, unit) =
                self.units.extract_if(.., |_, unit| unit.last_use == victim.last_use).next().unwrap();
            self.homes.retain(|_, home| *home != id);
            self.used -= unit.bytes;
            self.policy.on_evicted(unit.bytes);
        }
        self.used + bytes <= HIGH
    }

    fn read(&mut self, object: &Object, block: u64) -> bool {
        self.clock += 1;
        let (now, bytes, small) = (Stamp(self.clock), object.block_bytes, object.blocks.len() == 1);
        if let Some(unit) = self.homes.get(&block).and_then(|home| self.units.get_mut(home)) {
            if !small || unit.turn.completes(bytes, unit.bytes) {
                unit.last_use = now;
            }
            return true;
        }
        let claim = self.policy.on_miss(block, bytes, HIGH - LOW, now);
        if self.used + bytes <= HIGH || self.make_room(claim, bytes, object.group) {
            if self.units.get(&self.open_segment).is_some_and(|unit| unit.bytes >= SEGMENT) {
                self.open_segment += 1;
            }
            let home = if small { self.open_segment } else { object.blocks[0] };
            let fresh = Unit { group: object.group, last_use: now, bytes: 0, turn: Turn::default() };
            let unit = self.units.entry(home).or_insert(fresh);
            (unit.last_use, unit.bytes) = (now, unit.bytes + bytes);
            self.used += bytes;
            self.homes.insert(block, home);
        }
        false
    }

    /// The hit ratio of one pass.
    fn epoch(&mut self, objects: &[Object]) -> f64 {
        let reads = objects.iter().flat_map(|object| object.blocks.iter().map(move |block| (object, *block)));
        let hits: Vec<bool> = reads.map(|(object, block)| self.read(object, block)).collect();
        hits.iter().filter(|hit| **hit).count() as f64 / hits.len() as f64
    }
}

#[derive(Clone, Copy, Debug)]
struct Case {
    blocks: u64,
    block_bytes: u64,
    shuffled: bool,
    remounts: bool,
}

impl Case {
    fn all() -> impl Iterator<Item = Self> {
        [(1, 64 << 10), (8, 1 << 20), (128, 1 << 20)].into_iter().flat_map(|(blocks, block_bytes)| {
            (0..4).map(move |bits| Self {
                blocks,
                block_bytes,
                shuffled: bits & 1 != 0,
                remounts: bits & 2 != 0,
            })
        })
    }

    fn dataset(self, rng: &mut fastrand::Rng, group: u64, bytes: u64) -> Vec<Object> {
        let mut object = || Object {
            group: Group(group),
            blocks: (0..self.blocks).map(|_| rng.u64(..)).collect(),
            block_bytes: self.block_bytes,
        };
        (0..bytes / self.blocks / self.block_bytes).map(|_| object()).collect()
    }

    fn run(
        self,
        rng: &mut fastrand::Rng,
        drive: &mut Drive,
        objects: &mut [Object],
        epochs: usize,
    ) -> Vec<f64> {
        let mut epoch = || {
            if self.shuffled {
                rng.shuffle(objects);
            }
            if self.remounts {
                drive.remount();
            }
            drive.epoch(objects)
        };
        (0..epochs).map(|_| epoch()).collect()
    }

    /// A drive that has been through some epochs of a data set twice its size, and their hit ratios.
    fn warmed(self, rng: &mut fastrand::Rng) -> (Drive, Vec<Object>, Vec<f64>) {
        let (mut drive, mut objects) = (Drive::new(), self.dataset(rng, 1, 2 * LIMIT));
        let ratios = self.run(rng, &mut drive, &mut objects, 6);
        (drive, objects, ratios)
    }
}

const BEST: f64 = HIGH as f64 / (2 * LIMIT) as f64;

#[test]
fn epochs_over_twice_the_cache_hit_what_it_holds() {
    for case in Case::all() {
        let (_, _, ratios) = case.warmed(&mut fastrand::Rng::with_seed(1));
        assert!(ratios[1..].iter().all(|ratio| *ratio >= 0.98 * BEST), "{case:?}: {ratios:?}");
    }
}

#[test]
fn other_files_of_the_same_prefix_take_over_in_three_passes() {
    for case in Case::all() {
        for (bytes, best) in [(LIMIT / 2, 1.0), (2 * LIMIT, BEST)] {
            let rng = &mut fastrand::Rng::with_seed(2);
            let (mut drive, ..) = case.warmed(rng);
            let mut moved = case.dataset(rng, 1, bytes);
            let ratios = case.run(rng, &mut drive, &mut moved, 6);
            assert!(ratios[3..].iter().all(|ratio| *ratio >= 0.9 * best), "{case:?}: {ratios:?}");
        }
    }
}

#[test]
fn an_idle_prefix_gives_way_at_once() {
    for case in Case::all() {
        let rng = &mut fastrand::Rng::with_seed(3);
        let (mut drive, ..) = case.warmed(rng);
        drive.remount();
        let mut other = case.dataset(rng, 2, LIMIT / 2);
        assert_eq!(case.run(rng, &mut drive, &mut other, 2)[1], 1.0, "{case:?}");
    }
}

#[test]
fn a_few_live_files_do_not_keep_their_segments() {
    let case = Case { blocks: 1, block_bytes: 64 << 10, shuffled: true, remounts: false };
    let rng = &mut fastrand::Rng::with_seed(4);
    let (mut drive, objects, _) = case.warmed(rng);
    let mut tenth: Vec<_> = objects.into_iter().step_by(10).collect();
    let ratios = case.run(rng, &mut drive, &mut tenth, 8);
    assert!(ratios[7] >= 0.9, "{ratios:?}");
}

#[test]
fn uploads_displace_older_uploads_before_the_data_set() {
    let unit = |group, idle, last_use| Candidate { group: Group(group), idle, last_use: Stamp(last_use) };
    let policy = Policy::new(Ghosts::new(LIMIT));
    let pick = |claim, units: &[Candidate]| policy.victim(claim, true, units).map(|unit| unit.group.0);
    let units = [unit(1, false, 1), unit(2, false, 2), unit(3, true, 3)];
    assert_eq!(pick(Claim::Written(Group(2)), &units), Some(3));
    assert_eq!(pick(Claim::Written(Group(2)), &units[..2]), Some(2));
    assert_eq!(pick(Claim::Forced, &units[..2]), Some(1));
    assert_eq!(pick(Claim::Speculative, &units[..2]), None);
}
