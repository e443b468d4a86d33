//! Right bytes, each fetched once.

use std::fs::File;
use std::io::Read;
use std::sync::Barrier;

use rig::{Action, Gate, KIB, Kind, MIB};

use crate::*;

#[test]
fn a_second_epoch_makes_no_request_and_a_second_mount_no_get() {
    let rig = rig::new!();
    let mut files = store_images(&rig, 5, 200);
    files.push(("weights".into(), store(&rig, "weights", 9 * MIB + 1)));
    let mount = rig.mount("data", "");
    epoch(&mount, &files);
    wait_for_quiet(&rig, Duration::from_millis(300));

    rig.proxy.reset();
    epoch(&mount, &files);
    files.iter().for_each(|(name, _)| drop_pages(&mount.join(name)));
    epoch(&mount, &files);
    assert_eq!(rig.proxy.total(), 0);

    epoch(&mount.remount(), &files);
    assert_eq!(gets(&rig), 0);
}

#[test]
fn thirty_two_readers_of_a_cold_file_fetch_each_byte_once() {
    let rig = rig::new!();
    let source = store(&rig, "file", 32 * MIB + 5);
    let mount = rig.mount("data", "");
    rig.proxy.reset();
    let start = Barrier::new(32);
    in_threads(32, |reader| {
        let file = File::open(mount.join("file")).unwrap();
        start.wait();
        // Each starts in its own place, or the page cache would merge them before the daemon could.
        for step in 0..65 {
            assert_range(&file, &source, (2 * reader + step) % 65 * 512 * KIB, 512 * KIB);
        }
    });
    assert_eq!(rig.proxy.bytes_down(), source.len() as u64);
}

#[test]
fn random_reads_equal_the_source_under_every_setting() {
    let rig = rig::new!();
    let sizes = [0, 1, 4095, 4096, 200 * KIB + 3, MIB - 1, MIB, MIB + 1, 3 * MIB, 13 * MIB + 77];
    let files = sizes.map(|size| (format!("f{size}"), store(&rig, &format!("f{size}"), size)));
    let settings = [
        "fast_path=auto",
        "fast_path=no_open",
        "fast_path=passthrough",
        "fast_path=off",
        "block_size=64K",
        "block_size=4M,readahead=0",
    ];
    let ram_only = "cache_dir=none,ram_cache=16M";
    for (seed, options) in settings.into_iter().chain([ram_only]).enumerate() {
        let node = rig.node();
        let mount = node.mount("data", options);
        in_threads(6, |thread| {
            let mut random = fastrand::Rng::with_seed((seed * 10 + thread) as u64);
            for _ in 0..60 {
                let (name, source) = &files[random.usize(..files.len()).max(random.usize(..files.len()))];
                let (offset, longest) = (random.usize(..=source.len()), 1 << random.usize(1..22));
                assert_range(
                    &File::open(mount.join(name)).unwrap(),
                    source,
                    offset,
                    random.usize(1..=longest),
                );
                if random.usize(..8) == 0 {
                    drop_pages(&mount.join(name));
                }
            }
        });
        epoch(&mount, &files);
    }
}

#[test]
fn a_file_that_becomes_whole_while_it_is_open_still_opens() {
    let rig = rig::new!();
    let source = store(&rig, "model", 20 * MIB);
    let mount = rig.mount("data", "fast_path=passthrough");
    let mut first = File::open(mount.join("model")).unwrap();
    let mut bytes = Vec::new();
    first.read_to_end(&mut bytes).unwrap();
    rig::assert_same(&bytes, &source);
    rig.warmfs(["prefetch", &mount.arg("model")]).ok();

    rig::assert_same(&mount.read("model"), &source);
    assert_range(&first, &source, 7 * MIB, MIB);
    drop(first);
    rig::assert_same(&mount.read("model"), &source);
}

#[test]
fn a_file_read_to_its_end_is_whole_and_then_bypasses_the_daemon() {
    let rig = rig::new!();
    let source = store(&rig, "model", 24 * MIB);
    let mount = rig.mount("data", "fast_path=passthrough");
    // The pass begins after the start, as it does for the daemon when the page cache holds that part.
    assert_range(&File::open(mount.join("model")).unwrap(), &source, 5 * MIB, 19 * MIB);
    rig::wait_until("the start to be fetched", || rig.proxy.bytes_down() == source.len() as u64);

    let served = || mount.figure("read_served_bytes_total");
    rig::wait_until("a pass that the daemon doesn't see", || {
        drop_pages(&mount.join("model"));
        let before = served();
        rig::assert_same(&mount.read("model"), &source);
        served() == before
    });
    assert_eq!(rig.proxy.bytes_down(), source.len() as u64);
}

#[test]
fn the_first_block_of_a_request_is_served_before_the_rest_arrives() {
    let rig = rig::new!();
    let source = store(&rig, "shard", 96 * MIB);
    let mount = rig.mount("data", "");
    let gate = Gate::closed();
    let is_long = |r: &Request| {
        r.kind == Kind::Get && r.range().is_some_and(|range| range.end - range.start > 3 * MIB as u64)
    };
    let stall = rig.proxy.first(1, is_long, Action::StallBody(5 * MIB / 2, gate.clone()));
    let file = File::open(mount.join("shard")).unwrap();
    let mut offset = 0;
    while rig.proxy.log().iter().all(|request| !is_long(request)) {
        assert_range(&file, &source, offset, 128 * KIB);
        offset += 128 * KIB;
    }
    stall.wait_for(1);
    let stalled = rig.proxy.log().iter().find(|request| is_long(request)).unwrap().range().unwrap();
    assert_range(&file, &source, stalled.start as usize, 64 * KIB);
    let resumed =
        |r: &Request| r.range().is_some_and(|range| range.start > stalled.start && range.start < stalled.end);
    assert!(!rig.proxy.log().iter().any(|request| resumed(request)));
    gate.open();
    assert_range(&file, &source, 0, source.len());
}
