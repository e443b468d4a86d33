//! Reading one large file.

use std::path::Path;

use rig::SecureServer;

use super::{Group, cold};
use crate::bare::Prototype;
use crate::bench::{
    Bench, DISTANT, LOOPBACK, Turn, drop_kernel_caches, finish, on_scattered_pages, timed, touch_free_memory,
};
use crate::datasets::Dataset;
use crate::loads;
use crate::row::Target::{Beside, Speed, Time};
use crate::row::{BASELINE, LOCAL, PEERS, Row, S5CMD, WARMFS};

pub const READS: Group = Group {
    rows: &[
        Row::main("large-warm", "1 GiB file, sequential, warm", &[Speed(0.9, &[LOCAL]), Beside(PEERS)]),
        Row::main("large-mmap", "The same by mmap", &[Speed(0.9, &[LOCAL]), Beside(PEERS)]),
        Row::main(
            "large-random",
            "The same, 50,000 random reads of 4 KiB",
            &[Speed(0.7, &[LOCAL]), Beside(PEERS)],
        ),
        Row::main(
            "large-dropped",
            "The same, sequential, kernel caches dropped",
            &[Speed(0.9, &[LOCAL]), Beside(PEERS)],
        ),
        Row::main("large-cold", "The same, sequential, cold", &[Speed(1.0, &[S5CMD]), Speed(1.0, PEERS)]),
        Row::extra("large-cpu", "The daemon's CPU time for that", &[Time(0.6, &[BASELINE])]),
        Row::extra(
            "plain-large",
            "1 GiB file, sequential, warm, without passthrough",
            &[Speed(0.7, &[LOCAL])],
        ),
    ],
    run: reads,
};

pub const SECURE: Group = Group {
    rows: &[Row::extra(
        "tls-cpu",
        "The daemon's CPU time for a cold GiB over TLS, with no added latency",
        &[Time(0.6, &[BASELINE])],
    )],
    run: secure,
};

const WARM_ROWS: [&str; 4] = ["large-warm", "large-mmap", "large-random", "large-dropped"];

fn time_warm_row(bench: &Bench, row: &str, dataset: &Dataset, dir: &Path) -> f64 {
    let (path, size) = (dir.join(&dataset.files[0].0), dataset.bytes());
    match row {
        "large-mmap" => timed(|| assert_eq!(loads::touch_pages(&path), size)).0,
        "large-random" => timed(|| loads::read_scattered(&path, size, bench.scaled(50_000))).0,
        "large-dropped" => {
            drop_kernel_caches();
            dataset.time_pass(dir)
        }
        _ => dataset.time_pass(dir),
    }
}

fn reads(bench: &Bench) {
    let dataset = bench.large();
    for turn in bench.turns() {
        let machine = bench.machine(DISTANT);
        match turn {
            Turn::Warmfs => {
                let (seconds, mount) = cold::warmfs(bench, &machine, &dataset, "");
                bench.sheet.add("large-cpu", WARMFS, mount.daemon.cpu_seconds());
                bench.record("large-cold", seconds, &mount);
                mount.unmount();
                if bench.wants(&WARM_ROWS) {
                    let (job, _) = bench.mount_job(&machine, "");
                    for row in WARM_ROWS {
                        let load = |dir: &Path| time_warm_row(bench, row, &dataset, dir);
                        bench.against_local(row, &dataset.local, &job, "model", load);
                    }
                    job.unmount();
                }
                if bench.wants(&["plain-large"]) {
                    let mount = bench.mount(&machine, dataset.name, "fast_path=no_open");
                    on_scattered_pages(2 * dataset.bytes(), || dataset.time_pass(mount.path()));
                    bench.against_local("plain-large", &dataset.local, &mount, "", |dir| {
                        dataset.time_pass(dir)
                    });
                }
            }
            Turn::S5cmd if bench.wants(&["large-cold"]) => {
                bench.sheet.add("large-cold", S5CMD, cold::download(bench, &dataset));
            }
            Turn::Peer(peer) if bench.wants(&["large-cold"]) || bench.wants(&WARM_ROWS) => {
                let (seconds, mount) = cold::peer(bench, &machine, &dataset, peer);
                bench.sheet.add("large-cold", peer.name(), seconds);
                for row in WARM_ROWS {
                    let load = |dir: &Path| time_warm_row(bench, row, &dataset, dir);
                    bench.sample(row, &[(peer.name(), &mount.path)], load);
                }
            }
            _ => {}
        }
    }
    for prototype in bench.prototypes(&["large-cold", "large-cpu"], &Prototype::FOR_LARGE_FILES) {
        let machine = bench.machine(DISTANT);
        let (seconds, mount) = cold::bare(bench, &machine, &dataset, prototype);
        bench.sheet.add("large-cpu", prototype.column(), mount.daemon.cpu_seconds());
        bench.sheet.add("large-cold", prototype.column(), seconds);
    }
}

fn secure(bench: &Bench) {
    let (dataset, machine) = (bench.large(), bench.machine(LOOPBACK));
    let server = SecureServer::start(&machine.bucket.endpoint, &machine.dir("tls"));
    let options = server.trusting("ca.pem");
    let writer = bench.mount_source(&machine, [SecureServer::URL], &format!("rw,cache_dir=none,{options}"));
    loads::write_files(writer.path(), &dataset.files);
    finish(machine.command(["unmount", &writer.arg("")]));

    let mount = bench.mount_source(&machine, [SecureServer::URL], &options);
    touch_free_memory();
    dataset.time_pass(mount.path());
    bench.record("tls-cpu", mount.daemon.cpu_seconds(), &mount);
}
