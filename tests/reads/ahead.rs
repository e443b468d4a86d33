//! Readahead: wide for streams, narrow for sparse reads, and within its memory.

use std::collections::HashSet;
use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;

use rig::{Action, Gate, KIB, Kind, Link, MIB, Reply, SmallDisk};

use crate::*;

#[test]
fn a_stream_widens_to_parallel_requests_of_several_blocks() {
    let rig = rig::new!();
    let source = store(&rig, "shard", 128 * MIB);
    let mount = rig.mount("data", "ram_cache=1G");
    rig.proxy.set_link(Link { latency_ms: 100, ..Link::default() });
    rig.proxy.reset();
    rig::assert_same(&mount.read("shard"), &source);
    assert_eq!(rig.proxy.bytes_down(), source.len() as u64);
    assert!(rig.proxy.peak_in_flight() >= 8, "{} at once", rig.proxy.peak_in_flight());
    assert!(gets(&rig) <= 80, "{} requests", gets(&rig));
}

#[test]
fn a_shard_like_one_that_was_read_through_starts_wide_and_another_file_does_not() {
    let rig = rig::new!();
    let [first, second, other] = ["0.tar", "1.tar", "2.bin"].map(|name| (name, store(&rig, name, 64 * MIB)));
    let mount = rig.mount("data", "ram_cache=1G,prefetch=off");
    rig::assert_same(&mount.read(first.0), &first.1);
    let [like, unlike] = [second, other].map(|(name, source)| {
        rig.proxy.reset();
        assert_range(&File::open(mount.join(name)).unwrap(), &source, 0, 256 * KIB);
        wait_for_quiet(&rig, Duration::from_millis(300));
        (rig.proxy.bytes_down() as usize / MIB, gets(&rig))
    });
    assert!(like == (32, 5) && unlike.0 <= 8, "{like:?} {unlike:?}");
}

#[test]
fn readahead_reaches_its_reader_from_memory_and_the_cache_past_the_page_cache() {
    let rig = rig::new!();
    let (source, gate) = (store(&rig, "shard", 48 * MIB + 5), Gate::closed());
    let mount = rig.mount("data", "ram_cache=1G,fast_path=off");
    // What comes after this block arrives long before its reader.
    let is_held = |get: &rig::Request| get.range().is_some_and(|it| it.contains(&(16 * MIB as u64)));
    rig.proxy.on(is_held, Action::Hold(gate.clone()));
    std::thread::scope(|scope| {
        scope.spawn(|| rig::assert_same(&mount.read("shard"), &source));
        gate.wait_for(1);
        rig::wait_until("blocks to land", || mount.figure("cache_written_bytes_total") >= 32 * MIB as u64);
        gate.open();
    });
    assert!(mount.figure("cache_ram_hit_bytes_total") >= 8 * MIB as u64);
    assert!(mount.figure("cache_direct_bytes_total") >= 8 * MIB as u64);

    rig.warmfs(["prefetch", &mount.arg("")]).ok();
    rig.proxy.reset();
    let mount = mount.remount();
    rig::assert_same(&mount.read("shard"), &source);
    assert_eq!(gets(&rig), 0);
}

/// With its cache on `disk`, which is never so slow that blocks are turned away.
fn mount_on(rig: &Rig, disk: &SmallDisk, options: &str) -> rig::Mount {
    rig.mount(
        "data",
        &format!("ram_cache=128M,fast_path=off,{options},cache_dir={}/cache", disk.path().display()),
    )
}

/// For a file opened with `O_DIRECT`. A longer read that the daemon notes late would count as a second stream, and
/// take half of the window.
fn read_in_order(file: &File, source: &[u8], range: std::ops::Range<usize>) {
    range.step_by(64 * KIB).for_each(|offset| assert_range(file, source, offset, 64 * KIB));
}

/// Waits until all requests have ended, with at least `bytes` fetched, and the drive has taken what they brought.
fn wait_for_landing(rig: &Rig, mount: &rig::Mount, bytes: usize) {
    rig::wait_until("readahead to land", || {
        let (fetched, is_idle) = (rig.proxy.bytes_down(), rig.proxy.in_flight() == 0);
        is_idle && fetched >= bytes as u64 && mount.figure("cache_written_bytes_total") >= fetched
    });
}

#[test]
fn a_reader_that_never_waits_is_read_ahead_no_further_than_memory_holds() {
    const READ: usize = 128 * MIB;
    const STEP: usize = 8 * MIB;
    let (rig, disk) = (rig::new!(), SmallDisk::new(1024 * MIB));
    let source = store(&rig, "shard", READ + 48 * MIB);
    // Memory holds a window of 19 MiB, and the link would take 32.
    let mount = mount_on(&rig, &disk, "max_requests=2");
    let file = File::options().read(true).custom_flags(libc::O_DIRECT).open(mount.join("shard")).unwrap();
    rig.proxy.reset();
    for offset in (0..READ).step_by(STEP) {
        read_in_order(&file, &source, offset..offset + STEP);
        wait_for_landing(&rig, &mount, offset + 2 * STEP);
    }
    wait_for_quiet(&rig, Duration::from_millis(300));
    let ahead = rig.proxy.bytes_down() as usize - READ;
    assert!(ahead <= 20 * MIB, "{} MiB", ahead / MIB);
}

#[test]
fn a_block_among_readahead_that_outgrew_memory_keeps_to_the_page_cache() {
    const PAUSE: usize = 64 * MIB;
    const LAST: usize = PAUSE + 40 * MIB;
    let (rig, early, last) = (rig::new!(), Gate::closed(), Gate::closed());
    let (source, disk) = (store(&rig, "shard", LAST + MIB), SmallDisk::new(1024 * MIB));
    let mount = mount_on(&rig, &disk, "readahead=64M,max_requests=8");
    let start = |get: &rig::Request| get.range().map_or(0, |range| range.start as usize);
    rig.proxy.on(move |get| (PAUSE..LAST).contains(&start(get)), Action::Hold(early.clone()));
    rig.proxy.on(move |get| start(get) == LAST, Action::Hold(last.clone()));
    let file = File::options().read(true).custom_flags(libc::O_DIRECT).open(mount.join("shard")).unwrap();
    let wait_for = |bytes: usize| {
        rig::wait_until("blocks to land", || mount.figure("cache_written_bytes_total") >= bytes as u64);
    };
    read_in_order(&file, &source, 0..PAUSE);
    early.open();
    wait_for(LAST);
    // This frees memory for the last block.
    read_in_order(&file, &source, PAUSE..LAST);
    let direct = mount.figure("cache_direct_bytes_total");
    last.open();
    wait_for(source.len());
    assert_eq!(mount.figure("cache_direct_bytes_total"), direct);
}

#[test]
fn a_read_that_later_ones_overtook_is_still_served_from_memory() {
    let rig = rig::new!();
    let (source, piece, late) = (store(&rig, "shard", 48 * MIB), 256 * KIB, 17 * MIB - 256 * KIB);
    let mount = rig.mount("data", "ram_cache=1G,fast_path=off");
    // The kernel then sends exactly these reads, in this order.
    let file = File::options().read(true).custom_flags(libc::O_DIRECT).open(mount.join("shard")).unwrap();
    for offset in (0..18 * MIB + 2 * piece).step_by(piece).filter(|offset| *offset != late) {
        assert_range(&file, &source, offset, piece);
    }
    wait_for_quiet(&rig, Duration::from_millis(200));
    let from_the_drive = mount.figure("cache_disk_hits_total");
    assert_range(&file, &source, late, piece);
    assert_eq!(mount.figure("cache_disk_hits_total"), from_the_drive);
}

#[test]
fn two_columns_of_twenty_fetch_at_most_twice_their_bytes() {
    const COLUMN: usize = 9 * MIB / 2 + 12_345;
    let rig = rig::new!();
    let source = store(&rig, "table.parquet", 2 * 20 * COLUMN);
    let mount = rig.mount("data", "");
    rig.proxy.reset();
    let file = File::open(mount.join("table.parquet")).unwrap();
    assert_range(&file, &source, source.len() - 64 * KIB, 64 * KIB);
    wait_for_quiet(&rig, Duration::from_millis(100));
    assert_eq!(gets(&rig), 1);
    for group in 0..2 {
        in_threads(2, |column| assert_range(&file, &source, (20 * group + 11 * column) * COLUMN, COLUMN));
    }
    wait_for_quiet(&rig, Duration::from_millis(300));
    let blocks: Vec<_> = rig
        .proxy
        .log()
        .iter()
        .filter_map(|get| get.range())
        .map(|range| range.start >> 20..range.end >> 20)
        .collect();
    assert!(rig.proxy.bytes_down() <= 2 * 4 * COLUMN as u64, "{blocks:?}");
}

/// A Parquet footer in Thrift's compact encoding: one row group of `count` adjacent chunks, fewer than 128.
fn footer_of_chunks(count: usize, chunk_bytes: usize) -> Vec<u8> {
    let zigzag = |number: usize| {
        [0, 7, 14, 21, 28].map(|bit| (number << 1 >> bit) as u8 | 0x80).into_iter().chain([0])
    };
    let mut footer = vec![0x49, 0x1c, 0x19, 0xfc, count as u8];
    for chunk in 0..count {
        footer.extend([0x3c, 0x76].into_iter().chain(zigzag(chunk_bytes)));
        footer.extend([0x26].into_iter().chain(zigzag(chunk * chunk_bytes)).chain([0, 0]));
    }
    footer.extend([0, 0]);
    [&footer[..], &(footer.len() as u32).to_le_bytes(), b"PAR1"].concat()
}

#[test]
fn column_chunks_that_readers_have_begun_do_not_wait_for_the_window_to_widen() {
    const READERS: usize = 24;
    const CHUNK: usize = 2 * MIB;
    let (rig, gate) = (rig::new!(), Gate::closed());
    let source = [rig::data(1, 4 * READERS * CHUNK), footer_of_chunks(4 * READERS, CHUNK)].concat();
    rig.bucket.put("data/table.parquet", &source);
    let mount = rig.mount("data", "ram_cache=2G");
    let file = File::open(mount.join("table.parquet")).unwrap();
    assert_range(&file, &source, source.len() - 8, 8);
    assert_range(&file, &source, 4 * READERS * CHUNK, 8);
    rig.proxy.on(is_get, Action::Hold(gate.clone()));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            in_threads(READERS, |reader| assert_range(&file, &source, 4 * reader * CHUNK, 4 * KIB))
        });
        let is_all_asked = || {
            let starts = rig.proxy.log().into_iter().filter_map(|get| Some(get.range()?.start));
            starts.filter(|at| *at as usize % CHUNK == MIB).collect::<HashSet<_>>().len() == READERS
        };
        rig::wait_until("the second half of each chunk to be asked for", is_all_asked);
        gate.open();
    });
}

#[test]
fn eight_workers_on_one_mapping_fetch_each_byte_once() {
    let rig = rig::new!();
    let source = store(&rig, "weights", 64 * MIB);
    let mount = rig.mount("data", "");
    rig.proxy.reset();
    // SAFETY: nothing changes the file.
    let map = unsafe { memmap2::Mmap::map(&File::open(mount.join("weights")).unwrap()) }.unwrap();
    in_threads(8, |worker| {
        let region = worker * 8 * MIB..(worker + 1) * 8 * MIB;
        rig::assert_same(&map[region.clone()], &source[region]);
    });
    assert_eq!(rig.proxy.bytes_down(), source.len() as u64);
}

fn assert_the_rest_comes_once(rig: &Rig, file: &File, source: &[u8]) {
    rig::wait_until("the rest to be fetched", || rig.proxy.bytes_down() >= source.len() as u64);
    assert_range(file, source, 0, source.len());
    assert_eq!(rig.proxy.bytes_down(), source.len() as u64);
}

#[test]
fn misses_all_over_a_file_fetch_the_rest() {
    let rig = rig::new!();
    let source = store(&rig, "weights", 64 * MIB);
    let mount = rig.mount("data", "");
    rig.proxy.reset();
    let file = File::open(mount.join("weights")).unwrap();
    (0..24).for_each(|tensor| assert_range(&file, &source, tensor * 27 % 64 * MIB + 4096, 4096));
    assert_the_rest_comes_once(&rig, &file, &source);
}

#[test]
fn a_few_tensors_fetch_the_rest_of_the_weights_and_their_header_does_not() {
    let rig = rig::new!();
    let source = store(&rig, "model.safetensors", 128 * MIB);
    let mount = rig.mount("data", "");
    rig.proxy.reset();
    let file = File::open(mount.join("model.safetensors")).unwrap();
    assert_range(&file, &source, 0, 16 * KIB);
    wait_for_quiet(&rig, Duration::from_millis(300));
    assert_eq!(rig.proxy.bytes_down(), MIB as u64);
    [100, 20, 80, 40].into_iter().for_each(|at| assert_range(&file, &source, at * MIB, 3 * MIB));
    assert_the_rest_comes_once(&rig, &file, &source);
}

#[test]
fn the_rest_of_the_weights_comes_as_widely_as_the_window_allows() {
    const READ_BYTES: usize = 128 * MIB;
    let rig = rig::new!();
    let source = store(&rig, "model.safetensors", READ_BYTES + 192 * MIB);
    let mount = rig.mount("data", "ram_cache=2G,max_requests=64");
    let (gate, size) = (Gate::closed(), source.len() as u64);
    let last =
        rig.proxy.on(move |it| it.range().is_some_and(|it| it.end == size), Action::Hold(gate.clone()));
    rig.proxy.on(|it| it.range().is_some_and(|it| it.start >= READ_BYTES as u64), Action::Hold(gate.clone()));
    let file = File::open(mount.join("model.safetensors")).unwrap();
    [100, 20, 80, 40].into_iter().for_each(|at| assert_range(&file, &source, at * MIB, 3 * MIB));
    rig::wait_until("all the rest to be asked for", || last.fired() > 0);
    gate.open();
    assert_range(&file, &source, 0, source.len());
}

#[test]
fn a_parquet_file_can_be_mapped_and_read_whatever_its_footer_holds() {
    let rig = rig::new!();
    let mut source = rig::data(1, 6 * MIB);
    source.extend(b"\0\x10\0\0PAR1");
    rig.bucket.put("data/table.parquet", &source);
    let mount = rig.mount("data", "");
    let file = File::open(mount.join("table.parquet")).unwrap();
    assert_range(&file, &source, source.len() - 8, 8);
    assert_range(&file, &source, MIB + 1, 2 * MIB);
    // SAFETY: nothing changes the file.
    rig::assert_same(&unsafe { memmap2::Mmap::map(&file) }.unwrap(), &source);
    rig::assert_same(&mount.read("table.parquet"), &source);
}

#[test]
fn with_no_room_on_disk_nothing_read_ahead_is_lost_before_its_use() {
    let rig = rig::new!();
    let shards = [0, 1, 2].map(|at| store(&rig, &format!("shard{at}"), 48 * MIB + at));
    for options in ["cache_dir=none,ram_cache=64M", "cache_size=8M,ram_cache=64M"] {
        let node = rig.node();
        let mount = node.mount("data", options);
        node.proxy.reset();
        in_threads(3, |at| {
            let file = File::open(mount.join(format!("shard{at}"))).unwrap();
            for offset in (0..shards[at].len()).step_by(MIB) {
                assert_range(&file, &shards[at], offset, MIB);
                // One reader is much slower than the others, whose blocks then flood the RAM tier.
                std::thread::sleep(Duration::from_millis(if at == 0 && offset == 8 * MIB {
                    1500
                } else {
                    5
                }));
            }
        });
        let total: usize = shards.iter().map(Vec::len).sum();
        assert!(
            node.proxy.bytes_down() <= total as u64 * 21 / 20,
            "{options}: {} bytes",
            node.proxy.bytes_down()
        );
        assert!(mount.figure("read_readahead_bytes_total") > total as u64 / 2);
    }
}

#[test]
fn memory_stays_bounded_with_1200_streams() {
    const FILES: usize = 1200;
    let rig = rig::new!();
    let source = std::sync::Arc::new(rig::data(1, 32 * MIB));
    let (object, size) = (source.clone(), source.len() as u64);
    rig.proxy.rule(move |request| match request.kind {
        Kind::List => Reply::listing(request, FILES, |at| (format!("data/{at:04}"), size)).into(),
        _ if is_get(request) => Reply::object(request, &object).into(),
        _ => Action::Pass,
    });
    rig.proxy.stop_logging();
    let mount = rig.mount("data", "cache_dir=none,ram_cache=64M,block_size=256K,prefetch=off");
    in_threads(48, |thread| {
        let mut random = fastrand::Rng::with_seed(thread as u64);
        for at in (thread..FILES).step_by(48) {
            // One stream in eight starts at byte 0, and so gets a window at once.
            let offset = if at % 8 == 0 { 0 } else { random.usize(..30 * MIB) };
            assert_range(&File::open(mount.join(format!("{at:04}"))).unwrap(), &source, offset, 300 * KIB);
        }
    });
    assert!(rig.proxy.bytes_down() > 400 * MIB as u64);
    let peak = mount.daemon.memory("VmHWM");
    assert!(peak < (64 + 150) * MIB as u64, "{} MiB", peak >> 20);
}
