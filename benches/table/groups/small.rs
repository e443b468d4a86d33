//! Many small files.

use std::path::Path;
use std::time::Duration;

use super::{Group, cold};
use crate::bare::Prototype;
use crate::bench::{
    Bench, DISTANT, LOOPBACK, Turn, drop_kernel_caches, finish, on_scattered_pages, settle, timed,
};
use crate::datasets::Dataset;
use crate::loads;
use crate::peers::{Job, Peer};
use crate::row::Target::{Beside, Speed, Time};
use crate::row::{BASELINE, LOCAL, PEERS, Row, S5CMD, WARMFS};

pub const FIND: Group = Group {
    rows: &[Row::main("small-find", "`find` and stat over 20,000 files, cold", &[Speed(2.0, PEERS)])],
    run: find,
};

pub const EPOCHS: Group = Group {
    rows: &[
        Row::main(
            "small-warm",
            "20,000 files of 4-12 KB, shuffled, warm",
            &[Speed(0.9, &[LOCAL]), Speed(15.0, PEERS)],
        ),
        Row::main("small-dropped", "The same, kernel caches dropped", &[Speed(1.0, &[LOCAL]), Beside(PEERS)]),
        Row::main("small-cold", "The same, cold", &[Speed(0.8, &[S5CMD]), Speed(2.5, PEERS)]),
        Row::extra("small-cpu", "The daemon's CPU time for that", &[Time(0.33, &[BASELINE])]),
        Row::main(
            "small-packed",
            "The same, cold, from a packed revision",
            &[Speed(6.0, &[S5CMD]), Speed(20.0, PEERS)],
        ),
        Row::main("small-prefetch", "`prefetch` of the same, not packed", &[Speed(0.9, &[S5CMD])]),
        Row::extra("plain-small", "20,000 small files, warm, without passthrough", &[Speed(0.9, &[LOCAL])]),
    ],
    run: epochs,
};

pub const WRITABLE: Group = Group {
    rows: &[
        Row::extra(
            "rw-warm",
            "20,000 small files on an `rw` mount, warm, 6 s between epochs",
            &[Speed(0.35, &[LOCAL])],
        ),
        Row::extra("overlay-warm", "The same on an `overlay` mount", &[Speed(0.35, &[LOCAL])]),
    ],
    run: writable,
};

pub const MIXED: Group = Group {
    rows: &[Row::extra(
        "mixed-warm",
        "A revision of 20,000 small files and ten of 100 MiB, warm",
        &[Speed(0.75, &[LOCAL])],
    )],
    run: mixed,
};

const DIRECTLY: &str = "reading it directly";

pub const SLOW_DIRECTORY: Group = Group {
    rows: &[Row::extra(
        "slow-directory",
        "Later epochs over 5,000 small files in a directory that adds 2 ms to each call",
        &[Speed(10.0, &[DIRECTLY])],
    )],
    run: slow_directory,
};

fn find(bench: &Bench) {
    let dataset = bench.small();
    let walk = |dir: &Path| assert_eq!(loads::find_and_stat(dir), (dataset.files.len(), dataset.bytes()));
    for turn in bench.turns() {
        let machine = bench.machine(DISTANT);
        bench.warm_store(&dataset);
        match turn {
            Turn::Warmfs => {
                let (seconds, mount) = timed(|| {
                    let mount = bench.mount(&machine, dataset.name, "");
                    walk(mount.path());
                    mount
                });
                bench.record("small-find", seconds, &mount);
            }
            Turn::Peer(peer) => {
                peer.prepare(bench, Job::Read(&dataset));
                let (seconds, _mount) = timed(|| {
                    let mount = peer.mount(bench, &machine, Job::Read(&dataset));
                    walk(&mount.path);
                    mount
                });
                bench.sheet.add("small-find", peer.name(), seconds);
            }
            Turn::S5cmd => {}
        }
    }
}

fn epochs(bench: &Bench) {
    let dataset = bench.small();
    for turn in bench.turns() {
        match turn {
            Turn::Warmfs => {
                if bench.wants(&["small-cold", "small-cpu", "small-warm", "small-dropped", "plain-small"]) {
                    warmfs_epochs(bench, &dataset);
                }
                if bench.wants(&["small-packed"]) {
                    let (seconds, mount) = cold::warmfs(bench, &bench.machine(DISTANT), &bench.packed(), "");
                    bench.record("small-packed", seconds, &mount);
                }
                if bench.wants(&["small-prefetch"]) {
                    prefetch(bench, &dataset);
                }
            }
            Turn::S5cmd => {
                let rows = ["small-cold", "small-packed", "small-prefetch"];
                if bench.wants(&rows) {
                    bench.sheet.add_to_each(&rows, S5CMD, cold::download(bench, &dataset));
                }
            }
            // It takes nine minutes, and is the slowest in each row.
            Turn::Peer(Peer::S3fs) => {}
            Turn::Peer(peer) => {
                if bench.wants(&["small-cold", "small-packed", "small-warm", "small-dropped"]) {
                    peer_epochs(bench, &dataset, peer);
                }
            }
        }
    }
    for prototype in bench.prototypes(&["small-cpu", "small-warm", "small-dropped"], &[Prototype::NoOpen]) {
        let machine = bench.machine(DISTANT);
        let (_, mount) = cold::bare(bench, &machine, &dataset, prototype);
        bench.sheet.add("small-cpu", prototype.column(), mount.daemon.cpu_seconds());
        let column = [(prototype.column(), mount.path())];
        bench.sample("small-warm", &column, |dir| dataset.time_pass(dir));
        bench.sample("small-dropped", &column, |dir| time_dropped_pass(&dataset, dir));
    }
}

fn time_dropped_pass(dataset: &Dataset, dir: &Path) -> f64 {
    drop_kernel_caches();
    dataset.time_pass(dir)
}

fn warmfs_epochs(bench: &Bench, dataset: &Dataset) {
    let machine = bench.machine(DISTANT);
    let (seconds, mount) = cold::warmfs(bench, &machine, dataset, "");
    bench.sheet.add("small-cpu", WARMFS, mount.daemon.cpu_seconds());
    bench.record("small-cold", seconds, &mount);
    mount.unmount();
    if bench.wants(&["small-warm", "small-dropped"]) {
        let (job, _) = bench.mount_job(&machine, "");
        bench.against_local("small-warm", &dataset.local, &job, "data", |dir| dataset.time_pass(dir));
        bench.against_local("small-dropped", &dataset.local, &job, "data", |dir| {
            time_dropped_pass(dataset, dir)
        });
        job.unmount();
    }
    if bench.wants(&["plain-small"]) {
        let mount = bench.mount(&machine, dataset.name, "fast_path=no_open");
        bench.against_local("plain-small", &dataset.local, &mount, "", |dir| dataset.time_pass(dir));
    }
}

fn peer_epochs(bench: &Bench, dataset: &Dataset, peer: Peer) {
    let machine = bench.machine(DISTANT);
    let (seconds, mount) = cold::peer(bench, &machine, dataset, peer);
    bench.sheet.add_to_each(&["small-cold", "small-packed"], peer.name(), seconds);
    let column = [(peer.name(), &*mount.path)];
    bench.sample("small-warm", &column, |dir| dataset.time_pass(dir));
    // Mountpoint takes three minutes, six times as long as the fastest peer.
    if peer != Peer::Mountpoint {
        bench.sample("small-dropped", &column, |dir| time_dropped_pass(dataset, dir));
    }
}

fn prefetch(bench: &Bench, dataset: &Dataset) {
    let machine = bench.machine(DISTANT);
    let (seconds, mount) = timed(|| {
        let mount = bench.mount(&machine, dataset.name, "");
        finish(machine.command(["prefetch", &mount.arg("")]));
        mount
    });
    assert!(machine.proxy.bytes_down() >= dataset.bytes() as u64, "prefetch left files out");
    bench.record("small-prefetch", seconds, &mount);
}

fn writable(bench: &Bench) {
    let (dataset, machine) = (bench.small(), bench.machine(DISTANT));
    for (row, access) in
        [("rw-warm", "rw"), ("overlay-warm", "overlay")].into_iter().filter(|(row, _)| bench.wants(&[row]))
    {
        let bare_machine = bench.machine(DISTANT);
        let prototypes = bench.prototypes(&[row], &[Prototype::Writable]);
        let bare = prototypes.first().map(|it| (it.column(), it.mount(bench, &bare_machine, &dataset)));
        bare.iter().for_each(|(_, mount)| _ = dataset.time_pass(mount.path()));
        let mount = bench.mount(&machine, dataset.name, access);
        dataset.time_pass(mount.path());
        let mut columns = vec![(LOCAL, &*dataset.local), (WARMFS, mount.path())];
        columns.extend(bare.iter().map(|(column, mount)| (*column, mount.path())));
        bench.sample(row, &columns, |dir| {
            // Each column's epoch follows the same pause, and a mount's are further apart than `metadata_ttl`.
            std::thread::sleep(Duration::from_secs(6) / columns.len() as u32);
            dataset.time_pass(dir)
        });
        bench.sheet.add_memory(row, &mount);
        mount.unmount();
    }
}

fn mixed(bench: &Bench) {
    let (dataset, machine) = (bench.mixed(), bench.machine(LOOPBACK));
    let mount = bench.mount(&machine, dataset.name, "");
    on_scattered_pages(2 * dataset.bytes(), || dataset.time_pass(mount.path()));
    settle(&machine);
    bench.against_local("mixed-warm", &dataset.local, &mount, "", |dir| dataset.time_pass(dir));
}

fn slow_directory(bench: &Bench) {
    let (dataset, machine) = (bench.few(), bench.machine(LOOPBACK));
    let slow = rig::SlowDir::over(&dataset.local);
    let mount = bench.mount_source(&machine, [format!("file://{}", slow.path().display())], "");
    bench.sample("slow-directory", &[(DIRECTLY, slow.path()), (WARMFS, mount.path())], |dir| {
        dataset.time_pass(dir)
    });
    bench.sheet.add_memory("slow-directory", &mount);
}
