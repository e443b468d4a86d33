//! The first pass over a data set, as each column makes it. The time includes the mount.

use std::path::PathBuf;

use rig::{Mount, Rig};

use crate::bare::{BareMount, Prototype};
use crate::bench::{self, Bench, DISTANT, s5cmd, touch_memory_for};
use crate::datasets::Dataset;
use crate::loads;
use crate::peers::{Job, Peer, PeerMount};

/// Readies the machine for this many mounts to read the data set.
pub fn prepare(bench: &Bench, dataset: &Dataset, mounts: usize) {
    bench.warm_store(dataset);
    nix::unistd::sync();
    // A mount has each byte in two sets of pages: its own, and those of its cache file.
    touch_memory_for(2 * mounts * dataset.bytes());
}

fn timed<T>(bench: &Bench, dataset: &Dataset, work: impl FnOnce() -> T) -> (f64, T) {
    prepare(bench, dataset, 1);
    bench::timed(work)
}

pub fn bare(bench: &Bench, machine: &Rig, dataset: &Dataset, prototype: Prototype) -> (f64, BareMount) {
    let order = dataset.shuffled(1);
    timed(bench, dataset, || {
        let mount = prototype.mount(bench, machine, dataset);
        dataset.read(mount.path(), &order);
        mount
    })
}

pub fn warmfs(bench: &Bench, machine: &Rig, dataset: &Dataset, options: &str) -> (f64, Mount) {
    let order = dataset.shuffled(1);
    timed(bench, dataset, || {
        let mount = bench.mount(machine, dataset.name, options);
        dataset.read(mount.path(), &order);
        mount
    })
}

pub fn peer(bench: &Bench, machine: &Rig, dataset: &Dataset, peer: Peer) -> (f64, PeerMount) {
    let order = dataset.shuffled(1);
    peer.prepare(bench, Job::Read(dataset));
    timed(bench, dataset, || {
        let mount = peer.mount(bench, machine, Job::Read(dataset));
        dataset.read(&mount.path, &order);
        mount
    })
}

/// `s5cmd cp` to the local disk.
pub fn download(bench: &Bench, dataset: &Dataset) -> f64 {
    download_to(bench, &bench.machine(DISTANT), dataset).0
}

/// Also gives the copy, which lasts as long as the machine.
pub fn download_to(bench: &Bench, machine: &Rig, dataset: &Dataset) -> (f64, PathBuf) {
    let (from, to) = (machine.url(&format!("{}/*", dataset.name)), machine.dir("copy"));
    let (seconds, ()) = timed(bench, dataset, || s5cmd(machine, &from, &format!("{}/", to.display())));
    assert_eq!(loads::find_and_stat(&to), (dataset.files.len(), dataset.bytes()), "files and bytes copied");
    (seconds, to)
}
