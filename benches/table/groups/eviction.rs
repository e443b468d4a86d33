//! A data set that doesn't fit the cache.

use std::path::Path;

use rig::MIB;

use super::Group;
use crate::bench::{Bench, DISTANT, Turn, drop_kernel_caches, timed};
use crate::datasets::Dataset;
use crate::peers::{Job, Peer};
use crate::row::Target::Speed;
use crate::row::{PEERS, Row};

pub const EPOCHS: Group = Group {
    rows: &[Row::extra(
        "third-epoch",
        "Third shuffled epoch over 512 MiB, with a cache of half that",
        &[Speed(1.5, PEERS)],
    )],
    run: epochs,
};

fn time_third_epoch(dataset: &Dataset, dir: &Path) -> f64 {
    let epoch = |seed| {
        let order = dataset.shuffled(seed);
        // A data set that outgrows the cache drive has outgrown memory long before.
        drop_kernel_caches();
        timed(|| dataset.read(dir, &order)).0
    };
    [1, 2, 3].map(epoch)[2]
}

fn epochs(bench: &Bench) {
    let dataset = bench.clips();
    let cache_mib = dataset.bytes() / 2 / MIB;
    for turn in bench.turns() {
        let machine = bench.machine(DISTANT);
        match turn {
            Turn::Warmfs => {
                // The default RAM tier alone would hold all of it.
                let mount =
                    bench.mount(&machine, dataset.name, &format!("cache_size={cache_mib}M,ram_cache=32M"));
                bench.record("third-epoch", time_third_epoch(&dataset, mount.path()), &mount);
            }
            // Its cache has no limit on size.
            Turn::Peer(Peer::S3fs) => {}
            Turn::Peer(peer) => {
                let job = Job::ReadThrough(&dataset, cache_mib);
                peer.prepare(bench, job);
                let mount = peer.mount(bench, &machine, job);
                bench.sheet.add("third-epoch", peer.name(), time_third_epoch(&dataset, &mount.path));
            }
            Turn::S5cmd => {}
        }
    }
}
