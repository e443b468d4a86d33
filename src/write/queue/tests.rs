//! A simulated trainer and link, with jobs that end in any order or fail.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::*;

const NAMES: [(&str, Class); 3] = [("a", Class::Data), ("b", Class::Data), ("marker", Class::Marker)];

struct World {
    queue: Queue,
    now: Instant,
    /// The trainer's calls so far. Each checkpoint is three puts, then three deletes of the one before.
    calls: u64,
    running: Vec<Job>,
    local: BTreeSet<Key>,
    store: BTreeSet<Key>,
    newest_whole: Option<u64>,
}

impl World {
    fn new() -> Self {
        let (queue, running, local, store) = Default::default();
        Self { queue, now: Instant::now(), calls: 0, running, local, store, newest_whole: None }
    }

    fn call(&mut self) {
        let (step, at) = (self.calls / 6 + 1, self.calls as usize % 6);
        self.calls += 1;
        let (step, (name, class)) = if at < 3 { (step, NAMES[at]) } else { (step - 1, NAMES[5 - at]) };
        let key: Key = format!("{step}/{name}").into();
        let blob = (at < 3).then(|| Blob::inline(Bytes::new()));
        let mut op = Op::new(Seq(self.calls), key.clone(), class, blob.as_ref(), self.now);
        op.stored = if at < 3 { !self.local.insert(key) } else { self.local.remove(&key) };
        self.queue.push(op, self.now);
    }

    fn plan(&mut self) {
        let facts = Facts {
            now: self.now,
            prefix: "",
            oldest_hold: None,
            save_ended: None,
            may_upload: &|_| true,
            is_parked: &|_| false,
        };
        let plan = self.queue.plan(&facts);
        self.running.extend(plan.jobs);
        plan.clearance.into_iter().for_each(|(batch, phase)| self.queue.grant_clearance(batch, phase));
    }

    fn finish(&mut self, which: usize, succeeds: bool) {
        if self.running.is_empty() {
            return;
        }
        let job = self.running.remove(which % self.running.len());
        match (succeeds, &job.task) {
            (false, _) => false,
            (true, Task::Put(_)) => self.store.insert(job.key.clone()),
            (true, _) => self.store.remove(&job.key),
        };
        self.queue.finish(&job, if succeeds { Ok(()) } else { Err(Some("refused".into())) }, self.now);

        let mut dirs: BTreeMap<u64, Vec<&str>> = BTreeMap::new();
        for (dir, name) in self.store.iter().filter_map(|key| key.split_once('/')) {
            dirs.entry(dir.parse().unwrap()).or_default().push(name);
        }
        dirs.retain(|_, names| names.contains(&"marker"));
        assert!(dirs.values().all(|names| names.len() == 3), "a marker is ahead of its shards: {dirs:?}");
        let newest = dirs.keys().max().copied();
        assert!(
            newest >= self.newest_whole,
            "the store fell back from {:?} to {newest:?}",
            self.newest_whole
        );
        self.newest_whole = newest;
    }
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn the_store_is_always_whole_and_ends_equal(events in prop::collection::vec((0..12u8, 0..8usize), 0..300)) {
        let mut world = World::new();
        for (event, which) in events {
            match event {
                0..4 => world.call(),
                4..9 => world.finish(which, true),
                9 => world.finish(which, false),
                10 => world.now += GRACE * which as u32,
                _ => world.queue.hurry(Seq(world.calls), world.now),
            }
            world.plan();
        }
        for _ in 0..1000 {
            world.now += LONGEST_RETRY_PAUSE;
            world.plan();
            world.finish(0, true);
        }
        prop_assert_eq!(world.queue.ops().count() + world.running.len(), 0);
        prop_assert_eq!(world.store, world.local);
    }
}

#[test]
fn the_store_advances_when_saves_outrun_the_link() {
    let mut world = World::new();
    for _ in 0..200 {
        (0..6).for_each(|_| world.call());
        world.now += 2 * GRACE;
        for job in world.running.extract_if(.., |job| job.cancel.load(SeqCst)) {
            world.queue.finish(&job, Err(None), world.now);
        }
        world.plan();
        // The link carries one of the three files of each save. Deletes cost it nothing.
        world.finish(0, true);
        while let Some(delete) = world.running.iter().position(|job| matches!(job.task, Task::Delete)) {
            world.finish(delete, true);
        }
    }
    assert!(world.newest_whole > Some(150), "{:?}", world.newest_whole);
    assert!(world.queue.ops().count() < 30);
}
