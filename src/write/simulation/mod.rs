//! The planner, the journal and the lease against a model store, with every fault drawn from one seed.
//!
//! `WARMFS_SEEDS=FIRST..END` chooses the seeds. With one seed, every event is printed.

mod link;
mod mount;
mod node;
mod promises;
mod store;
mod trainer;
mod world;

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;

use self::promises::Broken;
use self::world::{Sabotage, World};

const SEEDS: Range<u64> = 0..2000;

fn seeds() -> Range<u64> {
    let Ok(text) = std::env::var("WARMFS_SEEDS") else { return SEEDS };
    let number = |text: &str| text.parse::<u64>().expect("WARMFS_SEEDS is SEED or FIRST..END");
    text.split_once("..")
        .map_or_else(|| number(&text)..number(&text) + 1, |(first, end)| number(first)..number(end))
}

#[test]
fn the_five_promises_hold() {
    let (seeds, broken, steps) = (seeds(), Mutex::new(Vec::new()), AtomicU64::new(0));
    let (next, is_traced) = (AtomicU64::new(seeds.start), seeds.end - seeds.start == 1);
    let work = || {
        while let Some(seed) = Some(next.fetch_add(1, Relaxed)).filter(|seed| seeds.contains(seed)) {
            match World::new(seed, Sabotage::None, is_traced).run() {
                Ok(summary) => _ = steps.fetch_add(summary.changes, Relaxed),
                Err(promise) => broken.lock().push(format!("WARMFS_SEEDS={seed}: {promise}")),
            }
        }
    };
    std::thread::scope(|scope| {
        (0..crate::config::cores()).for_each(|_| drop(scope.spawn(work)));
    });
    let broken = broken.into_inner();
    assert!(broken.is_empty(), "{} seeds fail:\n{}", broken.len(), broken[..broken.len().min(30)].join("\n"));
    println!("seeds {seeds:?}: {} changes of the store, each checked", steps.into_inner());
}

fn first_broken(sabotage: Sabotage, promise: u8) -> Option<Broken> {
    SEEDS
        .into_iter()
        .find_map(|seed| World::new(seed, sabotage, false).run().err().filter(|it| it.promise == promise))
}

#[test]
fn without_the_fence_a_lost_writer_harms_its_successor() {
    assert!(first_broken(Sabotage::NoFence, 3).is_some());
}

#[test]
fn without_staging_the_store_has_no_checkpoint_for_a_whole_upload() {
    assert!(first_broken(Sabotage::NoStaging, 2).is_some());
}

#[test]
fn a_seed_replays() {
    for seed in 0..40 {
        let run = || World::new(seed, Sabotage::None, false).run().map_err(|broken| broken.to_string());
        assert_eq!(run(), run());
    }
}
