//! A link of 100 Gb/s in slowed time. This simulates the concurrency that it takes, and says nothing of CPU.

use std::collections::VecDeque;
use std::fs::File;
use std::path::Path;
use std::time::{Duration, Instant};

use memmap2::{Advice, Mmap};
use rig::{GIB, Link, MIB, Mount, Process, Rig};

use super::Group;
use super::scale::{PREFIX, serve};
use crate::bench::Bench;
use crate::loads;
use crate::row::Row;
use crate::row::Target::AtLeast;

/// 80 times slower than 20 ms, 80 MB/s a connection and 12.5 GB/s.
const SLOWED: Link = Link {
    latency_ms: 1600,
    connection_down: 1_000_000,
    connection_up: 1_000_000,
    total_down: RATE,
    total_up: RATE,
};
const RATE: u64 = 156_000_000;
const BEST_SECONDS: usize = 10;
const LONGEST: Duration = Duration::from_secs(60);
const FULL: f64 = 0.95;
const SHARE: &str = "of the link";
const SHARDS: usize = 8;

const fn row(name: &'static str, work: &'static str) -> Row {
    Row::extra(name, work, &[AtLeast(0.8, SHARE)])
}

pub const SLOW_MOTION: Group = Group {
    rows: &[
        row("link-read", "Simulated 100 Gb/s: one sequential reader"),
        row("link-shards", "The same: eight readers of a shard each"),
        row("link-weights", "The same: a `.safetensors` file by mmap, tensors in name order"),
        row("link-prefetch", "The same: `prefetch`"),
        row("link-upload", "The same: upload of one file"),
        row("link-save", "The same: upload of eight shards"),
    ],
    run: |bench| {
        let (one, shards) = (files(bench, 1, "bin"), files(bench, SHARDS, "tar"));
        download(bench, "link-read", &one, read_through);
        download(bench, "link-shards", &shards, read_through);
        download(bench, "link-weights", &files(bench, 1, "safetensors"), read_tensors);
        prefetch(bench, &one);
        upload(bench, "link-upload", &one);
        upload(bench, "link-save", &shards);
    },
};

fn files(bench: &Bench, count: usize, extension: &str) -> Vec<(String, usize)> {
    (0..count).map(|number| (format!("{number}.{extension}"), bench.scaled(6 * GIB) / count)).collect()
}

/// Stops at the first error: the mount is killed when the time is up.
fn read_through(path: &Path, _: usize) -> std::io::Result<()> {
    std::io::copy(&mut std::io::BufReader::with_capacity(MIB, File::open(path)?), &mut std::io::sink())
        .map(drop)
}

/// Layer 10 comes before layer 2, so the page faults jump about the file. The kernel is asked to take them, since
/// a touch of our own would raise SIGBUS when the mount is killed.
fn read_tensors(path: &Path, size: usize) -> std::io::Result<()> {
    const TENSOR: usize = 16 * MIB;
    // SAFETY: no byte of the mapping is looked at.
    let map = unsafe { Mmap::map(&File::open(path)?) }?;
    let mut order: Vec<_> = (0..size / TENSOR).collect();
    order.sort_by_key(|number| number.to_string());
    order.into_iter().try_for_each(|number| map.advise_range(Advice::PopulateRead, number * TENSOR, TENSOR))
}

/// Records the link's share in its best seconds, until `total` bytes have `moved`, the link was full or the time is up.
fn watch(bench: &Bench, row: &str, mount: &Mount, total: usize, moved: impl Fn() -> u64) {
    let (began, mut recent, mut best) =
        (Instant::now(), VecDeque::from([(Instant::now(), moved())]), 0.0_f64);
    while began.elapsed() < LONGEST
        && best < FULL * RATE as f64
        && (moved() < total as u64 || recent.len() < BEST_SECONDS)
    {
        std::thread::sleep(Duration::from_secs(1));
        recent.push_back((Instant::now(), moved()));
        if let Some((since, before)) = (recent.len() > BEST_SECONDS).then(|| recent.pop_front()).flatten() {
            best = best.max((moved() - before) as f64 / since.elapsed().as_secs_f64());
        }
    }
    bench.sheet.add(row, SHARE, best / RATE as f64);
    bench.sheet.add_memory(row, mount);
    mount.kill();
}

fn total(files: &[(String, usize)]) -> usize {
    files.iter().map(|(_, size)| size).sum()
}

fn mount_served(bench: &Bench, files: &[(String, usize)]) -> (Rig, Mount) {
    let machine = bench.machine(Link::default());
    serve(&machine, files);
    let mount = bench.mount(&machine, PREFIX, "");
    machine.proxy.set_link(SLOWED);
    (machine, mount)
}

fn download(
    bench: &Bench,
    row: &str,
    files: &[(String, usize)],
    read: fn(&Path, usize) -> std::io::Result<()>,
) {
    if bench.wants(&[row]) {
        let (machine, mount) = mount_served(bench, files);
        std::thread::scope(|scope| {
            for (name, size) in files {
                let path = mount.join(name);
                scope.spawn(move || read(&path, *size));
            }
            watch(bench, row, &mount, total(files), || machine.proxy.bytes_down());
        });
    }
}

fn prefetch(bench: &Bench, files: &[(String, usize)]) {
    if bench.wants(&["link-prefetch"]) {
        let (machine, mount) = mount_served(bench, files);
        let _prefetch = Process::spawn(machine.command(["prefetch", &mount.arg("")]));
        watch(bench, "link-prefetch", &mount, total(files), || machine.proxy.bytes_down());
    }
}

fn upload(bench: &Bench, row: &str, files: &[(String, usize)]) {
    if bench.wants(&[row]) {
        let machine = bench.machine(Link::default());
        let mount = bench.mount(&machine, &bench.new_output(), "rw");
        machine.proxy.set_link(SLOWED);
        loads::write_files(mount.path(), files);
        watch(bench, row, &mount, total(files), || machine.proxy.bytes_up());
    }
}
