//! The first pass over a data set, as each column makes it. The time includes the mount.

use rig::{Mount, Rig};

use crate::bench::{Bench, DISTANT, s5cmd, timed};
use crate::datasets::Dataset;
use crate::loads;
use crate::peers::{Job, Peer, PeerMount};

pub fn warmfs(bench: &Bench, machine: &Rig, dataset: &Dataset, options: &str) -> (f64, Mount) {
    let order = dataset.shuffled(1);
    timed(|| {
        let mount = bench.mount(machine, dataset.name, options);
        dataset.read(mount.path(), &order);
        mount
    })
}

pub fn peer(bench: &Bench, machine: &Rig, dataset: &Dataset, peer: Peer) -> (f64, PeerMount) {
    let order = dataset.shuffled(1);
    peer.prepare(bench, Job::Read(dataset));
    timed(|| {
        let mount = peer.mount(bench, machine, Job::Read(dataset));
        dataset.read(&mount.path, &order);
        mount
    })
}

/// `s5cmd cp` to the local disk.
pub fn download(bench: &Bench, dataset: &Dataset) -> f64 {
    let machine = bench.machine(DISTANT);
    let (from, to) = (machine.url(&format!("{}/*", dataset.name)), machine.dir("copy"));
    let (seconds, ()) = timed(|| s5cmd(&machine, &from, &format!("{}/", to.display())));
    assert_eq!(loads::find_and_stat(&to), (dataset.files.len(), dataset.bytes()), "files and bytes copied");
    seconds
}
