//! Writing checkpoints, and getting files into the store.

use std::collections::BTreeSet;
use std::path::Path;
use std::time::{Duration, Instant};

use rig::{GIB, Kind, Link, MIB, Mount, Process, Rig};

use super::Group;
use crate::bare::Prototype;
use crate::bench::{Bench, DISTANT, Turn, finish, s5cmd, s5cmd_command, timed, touch_free_memory};
use crate::datasets::Dataset;
use crate::loads;
use crate::peers::{Job, Peer};
use crate::row::Target::{Beside, Speed, Time};
use crate::row::{LOCAL, PEERS, Row, S5CMD, WARMFS};

pub const CLOSE: Group = Group {
    rows: &[
        Row::main("write-close", "Write and close 1 GiB", &[Speed(0.9, &[LOCAL]), Beside(PEERS)]),
        Row::extra("plain-write", "Write and close 1 GiB, without passthrough", &[Speed(0.5, &[LOCAL])]),
    ],
    run: close,
};

pub const STALL: Group = Group {
    rows: &[Row::main(
        "write-stall",
        "A trainer's stall for 4 saves of 512 MiB, 1 s apart, store at 100 MB/s",
        &[Time(1.1, &[LOCAL])],
    )],
    run: stall,
};

pub const LARGE_UPLOAD: Group = Group {
    rows: &[
        Row::main(
            "write-durable",
            "From the `close` of 1 GiB until it is in the store",
            &[Time(1.1, &[S5CMD])],
        ),
        Row::main("publish-large", "`publish` of 1 GiB, hashing included", &[Speed(0.8, &[S5CMD])]),
    ],
    run: large_upload,
};

pub const SMALL_UPLOADS: Group = Group {
    rows: &[
        Row::main(
            "write-small",
            "5,000 small files written and in the store",
            &[Speed(0.8, &[S5CMD]), Speed(1.0, PEERS)],
        ),
        Row::main(
            "publish-small",
            "`publish` of 5,000 small files, hashing included",
            &[Speed(0.8, &[S5CMD])],
        ),
    ],
    run: small_uploads,
};

/// The seconds spent in writing `count` files of `size` bytes, which are then removed. Between two, a second passes,
/// in which uploads run. `saved` hears of each file.
fn time_shards(dir: &Path, count: usize, size: usize, mut saved: impl FnMut(&Path)) -> f64 {
    touch_free_memory();
    let save = |shard| {
        std::thread::sleep(Duration::from_secs((shard > 0).into()));
        let (name, start) = (format!("shard-{shard}.bin"), Instant::now());
        loads::write_files(dir, &[(name.clone(), size)]);
        let seconds = start.elapsed().as_secs_f64();
        saved(&dir.join(name));
        seconds
    };
    let (_, seconds) = timed(|| (0..count).map(save).sum());
    let (names, sizes): (Vec<_>, Vec<_>) = loads::sizes_in(dir).into_iter().unzip();
    assert_eq!(sizes, vec![size; count], "sizes in {}", dir.display());
    names.iter().for_each(|name| std::fs::remove_file(dir.join(name)).expect("removing a shard"));
    seconds
}

/// Writes the shards locally and through a mount. The uploads are abandoned: they are another row's.
fn shards_against_local(bench: &Bench, row: &str, link: Link, count: usize, size: usize) {
    let machine = bench.machine(link);
    let (mount, dir) = match row {
        "plain-write" => (bench.mount(&machine, &bench.new_output(), "rw,fast_path=off"), ""),
        _ => (bench.mount_job(&machine, "").0, "out"),
    };
    bench.against_local(row, &machine.dir("local"), &mount, dir, |dir| {
        let seconds = time_shards(dir, count, size, |_| {});
        // The mount frees its spool in the background, which must not fall into the next sample.
        rig::wait_until("the spool is empty", || {
            let mounts = mount.status()["mounts"].take();
            mounts.as_array().into_iter().flatten().all(|mount| mount["uploads"]["spool_bytes"] == 0)
        });
        seconds
    });
    assert!(count == 1 || machine.proxy.bytes_up() > size as u64, "no upload ran between the saves");
}

fn close(bench: &Bench) {
    let size = bench.scaled(GIB);
    for turn in bench.turns() {
        match turn {
            Turn::Warmfs => {
                for row in ["write-close", "plain-write"].into_iter().filter(|row| bench.wants(&[row])) {
                    shards_against_local(bench, row, DISTANT, 1, size);
                }
            }
            Turn::Peer(peer) if bench.wants(&["write-close"]) => {
                let (machine, output) = (bench.machine(DISTANT), bench.new_output());
                peer.prepare(bench, Job::Write(&output));
                let mount = peer.mount(bench, &machine, Job::Write(&output));
                bench.sample("write-close", &[(peer.name(), &mount.path)], |dir| {
                    time_shards(dir, 1, size, |_| {})
                });
            }
            _ => {}
        }
    }
}

fn stall(bench: &Bench) {
    let link = Link { total_up: 100_000_000, ..DISTANT };
    let (count, size) = (4, bench.scaled(512 * MIB));
    shards_against_local(bench, "write-stall", link, count, size);
    for prototype in bench.prototypes(&["write-stall"], &[Prototype::Writable]) {
        let (machine, to) = (bench.machine(link), format!("{}/", bench.new_output()));
        bench.sample("write-stall", &[(prototype.column(), &machine.dir("local"))], |dir| {
            // The least that can deliver them: no mount, and s5cmd started on each. Those end with the sample.
            let mut uploads = Vec::new();
            time_shards(dir, count, size, |shard| {
                let upload = s5cmd_command(&machine, &shard.to_string_lossy(), &machine.url(&to));
                uploads.push(Process::spawn(upload));
            })
        });
    }
}

fn assert_stored(bench: &Bench, output: &str, dataset: &Dataset) {
    let stored = bench.bucket.sizes(&format!("{output}/"));
    for (name, size) in &dataset.files {
        assert_eq!(stored.get(&format!("{output}/{name}")), Some(&(*size as u64)), "stored size of {name}");
    }
}

/// The seconds that `send` takes to get the data set to the prefix that it is given.
fn time_upload(bench: &Bench, dataset: &Dataset, send: impl FnOnce(&Rig, &str) -> f64) -> f64 {
    let output = bench.new_output();
    let seconds = send(&bench.machine(DISTANT), &output);
    assert_stored(bench, &output, dataset);
    if dataset.files.len() == 1 {
        bench.bucket.delete_all(&format!("{output}/"));
    }
    seconds
}

fn time_s5cmd(bench: &Bench, dataset: &Dataset) -> f64 {
    let from = format!("{}/", dataset.local.display());
    time_upload(bench, dataset, |machine, to| {
        timed(|| s5cmd(machine, &from, &machine.url(&format!("{to}/")))).0
    })
}

fn time_publish(bench: &Bench, dataset: &Dataset) -> f64 {
    let from = dataset.local.to_string_lossy();
    time_upload(bench, dataset, |machine, to| {
        timed(|| finish(machine.command_with(["publish", &from, &machine.url(to)], ""))).0
    })
}

fn write_copy(dataset: &Dataset, dir: &Path) {
    let parents: BTreeSet<_> =
        dataset.files.iter().filter_map(|(name, _)| Some(name.rsplit_once('/')?.0)).collect();
    parents.iter().for_each(|parent| std::fs::create_dir(dir.join(parent)).expect("a new directory"));
    loads::write_files(dir, &dataset.files);
}

fn sync(machine: &Rig, mount: &Mount) {
    finish(machine.command(["sync", &mount.arg("")]));
}

/// Measures warmfs's and s5cmd's columns of a row of writes and a row of `publish`. The clock of the first
/// starts after the last `close` if `from_close`. Each peer's turn goes to `peer`.
fn uploads(bench: &Bench, dataset: &Dataset, rows: [&str; 2], from_close: bool, peer: impl Fn(Peer)) {
    let [write_row, publish_row] = rows;
    let through_mount = |machine: &Rig, to: &str| {
        let mount = bench.mount(machine, to, "rw");
        let (seconds, since_close) = timed(|| {
            write_copy(dataset, mount.path());
            let closed = Instant::now();
            sync(machine, &mount);
            closed.elapsed().as_secs_f64()
        });
        bench.sheet.add_memory(write_row, &mount);
        if from_close { since_close } else { seconds }
    };
    for turn in bench.turns() {
        match turn {
            Turn::Warmfs => {
                if bench.wants(&[write_row]) {
                    bench.sheet.add(write_row, WARMFS, time_upload(bench, dataset, through_mount));
                }
                if bench.wants(&[publish_row]) {
                    bench.sheet.add(publish_row, WARMFS, time_publish(bench, dataset));
                }
            }
            Turn::S5cmd => bench.sheet.add_to_each(&rows, S5CMD, time_s5cmd(bench, dataset)),
            Turn::Peer(turn) if bench.wants(&[write_row]) => peer(turn),
            Turn::Peer(_) => {}
        }
    }
}

fn large_upload(bench: &Bench) {
    uploads(bench, &bench.large(), ["write-durable", "publish-large"], true, |_| {});
}

fn small_uploads(bench: &Bench) {
    let dataset = bench.few();
    uploads(bench, &dataset, ["write-small", "publish-small"], false, |peer| {
        // Their `close` waits for the store, so they take ten minutes between them.
        if matches!(peer, Peer::S3fs | Peer::Mountpoint) {
            return;
        }
        let (machine, output) = (bench.machine(DISTANT), bench.new_output());
        peer.prepare(bench, Job::Write(&output));
        let mount = peer.mount(bench, &machine, Job::Write(&output));
        let (seconds, ()) = timed(|| {
            write_copy(&dataset, &mount.path);
            wait_for_uploads(&machine, &dataset);
        });
        // JuiceFS stores blocks under names of its own.
        if peer != Peer::Juicefs {
            assert_stored(bench, &output, &dataset);
        }
        bench.sheet.add("write-small", peer.name(), seconds);
    });
}

/// The peers have no command that waits for uploads, so this watches the link.
fn wait_for_uploads(machine: &Rig, dataset: &Dataset) {
    let (proxy, start) = (&machine.proxy, Instant::now());
    let stored = || proxy.count(Kind::Put) + proxy.count(Kind::CompleteUpload);
    while stored() < dataset.files.len() || proxy.bytes_up() < dataset.bytes() as u64 || proxy.in_flight() > 0
    {
        assert!(start.elapsed() < Duration::from_secs(1800), "a peer stored only {} files", stored());
        std::thread::sleep(Duration::from_millis(10));
    }
}
