//! The tiers without a mount. `tests/cache/` covers them through one.

use std::fs;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};
use std::str::FromStr;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

use futures_util::future::join_all;

use super::*;
use crate::config::Amount;
use crate::origin::ObjectRef;

const MIB: u64 = 1 << 20;

struct Bench {
    dir: tempfile::TempDir,
    options: Options,
}

impl Bench {
    fn new(cache_bytes: u64) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let mut options = Options::for_test(dir.path());
        options.cache_dirs = vec![dir.path().join("cache")];
        options.cache_size = Amount::Bytes(cache_bytes);
        Self { dir, options }
    }

    fn open(&self) -> (Arc<Cache>, Group) {
        self.open_prefix("data/")
    }

    fn open_prefix(&self, prefix: &str) -> (Arc<Cache>, Group) {
        let cache = Cache::open(&self.options).unwrap();
        let group = cache.group(
            "store",
            &Location { prefix: prefix.into(), ..Location::from_str("s3://bucket").unwrap() },
        );
        (cache, group)
    }

    fn path(&self, inside: &str) -> PathBuf {
        self.options.cache_dirs[0].join("blocks").join(inside)
    }

    fn data_of(&self, item: &Item) -> PathBuf {
        self.path(&format!("objects/{}", item.key))
    }

    fn allocated(&self) -> u64 {
        let files =
            ["", "objects", "segments"].into_iter().flat_map(|dir| fs::read_dir(self.path(dir)).unwrap());
        files.filter_map(|entry| entry.unwrap().metadata().ok()).map(|found| found.blocks() * 512).sum()
    }
}

fn hashed(group: Group, id: u64, size: u64, sha256: u8) -> Item {
    let etag = Some("etag".to_owned());
    let object = ObjectRef { key: id.to_string(), size, etag, version_id: None, sha256: Some([sha256; 32]) };
    Item::new("store", &object, group)
}

fn item(group: Group, id: u64, size: u64) -> Item {
    hashed(group, id, size, 1)
}

fn content(item: &Item) -> Bytes {
    let mut pattern = vec![0; item.size.min(4099) as usize];
    fastrand::Rng::with_seed(item.key.short()).fill(&mut pattern);
    Bytes::from(pattern.repeat(item.size.div_ceil(4099) as usize)).slice(..item.size as usize)
}

async fn offer(cache: &Arc<Cache>, item: &Item, fill: Fill) -> bool {
    let (bytes, mut all) = (content(item), true);
    for block in item.blocks(0..item.size, cache.block_size()) {
        let part = [bytes.slice(block.start as usize..block.end as usize).into()];
        all &= cache.insert(item, block.start, &part, block, fill).await;
    }
    all
}

fn has(cache: &Cache, item: &Item) -> bool {
    cache.read(item, 0, item.size as usize, |bytes| assert!(bytes == content(item))).is_some()
}

fn soon(mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(30);
    while !condition() {
        assert!(Instant::now() < deadline, "timed out");
        std::thread::sleep(Duration::from_millis(10));
    }
}

#[tokio::test]
async fn any_range_reads_back_under_another_block_size() {
    let mut bench = Bench::new(64 * MIB);
    let (cache, group) = bench.open();
    let items = [1, 63, 16 << 10, 100_001, MIB, MIB + 1, 3 * MIB + 5].map(|size| item(group, size, size));
    for item in &items {
        assert!(offer(&cache, item, Fill::Demand).await);
    }
    bench.options.block_size = 64 << 10;
    let (cache, mut rng) = (bench.open().0, fastrand::Rng::with_seed(1));
    for item in &items {
        assert_eq!(cache.missing(item, 0..u64::MAX), []);
        let bytes = content(item);
        for _ in 0..50 {
            let (start, len) = (rng.usize(..bytes.len()), rng.usize(..200_000));
            let wanted = &bytes[start..bytes.len().min(start + len)];
            assert_eq!(cache.read(item, start as u64, len, |found| found == wanted), Some(true));
        }
    }
}

#[tokio::test]
async fn a_partial_object_reports_its_gaps_and_is_not_offered_whole() {
    let bench = Bench::new(64 * MIB);
    let (cache, group) = bench.open();
    let large = item(group, 1, 4 * MIB + 7);
    assert!(
        cache
            .insert(
                &large,
                MIB,
                &[content(&large).slice(1 << 20..2 << 20).into()],
                MIB..2 * MIB,
                Fill::Demand
            )
            .await
    );
    assert_eq!(cache.missing(&large, 5..large.size), [0..MIB, 2 * MIB..large.size]);
    assert!(cache.read(&large, 2 * MIB - 1, 2, |_| ()).is_none() && cache.whole_file(&large).is_none());
    assert!(offer(&cache, &large, Fill::Demand).await);
    assert!(cache.whole_file(&large).is_some() && bench.open().0.whole_file(&large).is_some());
}

#[tokio::test]
async fn the_table_grows_under_another_daemons_feet() {
    let bench = Bench::new(64 * MIB);
    let ((writer, group), (reader, _)) = (bench.open(), bench.open());
    let items: Vec<_> = (0..5000).map(|id| item(group, id, 100)).collect();
    for batch in items.chunks(500) {
        let inserts = batch.iter().map(|item| offer(&writer, item, Fill::Requested));
        assert!(join_all(inserts).await.into_iter().all(|is_stored| is_stored));
        assert!(batch.iter().all(|item| has(&reader, item)));
    }
    assert!(items.iter().all(|item| has(&reader, item)));
    assert!(bench.allocated().abs_diff(reader.status().disk_bytes) < 32 << 10);
}

#[tokio::test]
async fn a_changed_file_is_checked_before_it_is_offered_again() {
    let bench = Bench::new(64 * MIB);
    let (cache, group) = bench.open();
    let large = item(group, 1, 3 * MIB);
    assert!(offer(&cache, &large, Fill::Demand).await);
    std::thread::sleep(Duration::from_millis(20));
    fs::set_permissions(bench.data_of(&large), fs::Permissions::from_mode(0o640)).unwrap();
    assert!(cache.whole_file(&large).is_none());
    soon(|| cache.whole_file(&large).is_some());

    std::thread::sleep(Duration::from_millis(20));
    File::options().write(true).open(bench.data_of(&large)).unwrap().write_all_at(b"rot", 2 * MIB).unwrap();
    soon(|| {
        assert!(cache.whole_file(&large).is_none());
        !bench.data_of(&large).exists()
    });
}

#[tokio::test]
async fn damage_during_a_fill_is_not_sealed_in() {
    let bench = Bench::new(64 * MIB);
    let (cache, group) = bench.open();
    let large = item(group, 1, 2 * MIB);
    cache.insert(&large, 0, &[content(&large).slice(..1 << 20).into()], 0..MIB, Fill::Demand).await;
    std::thread::sleep(Duration::from_millis(20));
    File::options().write(true).open(bench.data_of(&large)).unwrap().write_all_at(b"rot", 0).unwrap();
    cache
        .insert(&large, MIB, &[content(&large).slice(1 << 20..).into()], MIB..large.size, Fill::Demand)
        .await;
    assert!(cache.whole_file(&large).is_none() && !has(&cache, &large));
}

#[tokio::test]
async fn the_strict_view_sees_only_what_was_checked_against_its_hash() {
    let bench = Bench::new(64 * MIB);
    let (cache, group) = bench.open();
    for size in [5000, 2 * MIB + 1] {
        let plain = item(group, size, size);
        assert!(offer(&cache, &plain, Fill::Demand).await);
        assert!(!has(&cache, &plain.strict()) && cache.whole_file(&plain.strict()).is_none());
        cache.mark_verified(&plain, 0..size - 1);
        assert_eq!(cache.missing(&plain.strict(), 0..size), [cache.block_at(&plain, size - 1)]);
        cache.mark_verified(&plain, 0..size);
        assert!(has(&cache, &plain.strict()) && !has(&cache, &hashed(group, size, size, 2).strict()));
        assert_eq!(cache.whole_file(&plain.strict()).is_some(), !plain.is_small());
    }
}

#[tokio::test]
async fn pinned_and_held_objects_outlast_another_daemons_pressure() {
    let bench = Bench::new(24 * MIB);
    let (cache, group) = bench.open();
    let [pinned, held, loose] = [0, 10, 20].map(|id| [item(group, id, 9000), item(group, id + 1, 2 * MIB)]);
    let holds = held.map(|item| cache.hold(&item));
    for item in [pinned, held, loose].as_flattened() {
        assert!(offer(&cache, item, Fill::Demand).await);
    }
    assert!(pinned.iter().all(|item| cache.set_pinned(item, true) && cache.is_pinned(item)));

    let (other, other_group) = bench.open_prefix("other/");
    let mut ids = 100..;
    let mut press = async || {
        for id in ids.by_ref().take(20) {
            assert!(offer(&other, &item(other_group, id, 2 * MIB), Fill::Requested).await);
            assert!(bench.allocated() <= 24 * MIB);
        }
    };
    press().await;
    assert!(pinned.iter().chain(&held).all(|item| other.evict(item) == 0 && has(&other, item)));
    assert!(!has(&other, &loose[1]));

    drop(holds);
    assert!(pinned.iter().all(|item| cache.set_pinned(item, false)));
    press().await;
    assert!(pinned.iter().chain(&held).all(|item| !other.missing(item, 0..1).is_empty()));
    assert_eq!(other.status().pinned_bytes, 0);
}

#[tokio::test]
async fn a_prefetch_that_fits_the_room_stays_whole_in_a_full_cache() {
    for size in [50_000, MIB + 50_000] {
        let bench = Bench::new(16 * MIB);
        let (cache, group) = bench.open();
        for id in 0..20 * MIB / size {
            offer(&cache, &item(group, id, size), Fill::Demand).await;
        }
        let wanted: Vec<_> =
            (0..cache.room() / Cache::footprint(size)).map(|id| item(group, 9000 + id, size)).collect();
        assert!(!offer(&cache, &wanted[0], Fill::Speculative).await);
        for item in &wanted {
            assert!(offer(&cache, item, Fill::Requested).await);
        }
        assert!(wanted.iter().all(|item| cache.unkept(item).is_empty()), "objects of {size} bytes");
    }
}

#[tokio::test]
async fn evicting_every_small_object_frees_their_segments() {
    let bench = Bench::new(16 * MIB);
    let (cache, group) = bench.open();
    let items: Vec<_> = (0..100).map(|id| item(group, id, 10_000)).collect();
    assert!(items.iter().all(|item| cache.insert_small(item, content(item))));
    assert_eq!(items.iter().map(|item| cache.evict(item)).sum::<u64>(), 1_000_000);
    assert_eq!(fs::read_dir(bench.path("segments")).unwrap().count(), 0);
}

#[tokio::test]
async fn an_upload_is_adopted_renamed_and_given_up_for_the_spool() {
    let bench = Bench::new(16 * MIB);
    let (cache, group) = bench.open();
    let spooled = bench.dir.path().join("spooled");
    for size in [5000, 3 * MIB + 1] {
        let (temporary, last) = (item(group, 1, size), item(group, 2, size));
        fs::write(&spooled, content(&last)).unwrap();
        assert!(cache.adopt(&temporary, &spooled) && !spooled.exists());
        cache.rekey(&temporary, &last);
        assert!(has(&cache, &last) && !has(&cache, &temporary));
        assert_eq!(cache.whole_file(&last).is_some(), !last.is_small());
    }
    assert!(bench.allocated().abs_diff(cache.status().disk_bytes) < 32 << 10);

    let too_large = item(group, 3, 17 * MIB);
    fs::write(&spooled, content(&too_large)).unwrap();
    assert!(!cache.adopt(&too_large, &spooled) && spooled.exists());
    assert!(cache.give_way(bench.dir.path(), 2 * MIB) > 3 * MIB);
}

#[tokio::test]
async fn a_read_joins_blocks_from_ram_and_disk() {
    let bench = Bench::new(3 * MIB);
    let (cache, group) = bench.open();
    let large = item(group, 1, 5 * MIB + 3);
    assert!(!offer(&cache, &large, Fill::Demand).await);
    let status = cache.status();
    assert!(status.disk_bytes > MIB && status.ram_bytes > MIB && has(&cache, &large));
}

#[tokio::test]
async fn a_lowered_limit_shrinks_the_cache() {
    let mut bench = Bench::new(32 * MIB);
    let (cache, group) = bench.open();
    for id in 0..10 {
        assert!(offer(&cache, &item(group, id, 2 * MIB), Fill::Demand).await);
    }
    bench.options.cache_size = Amount::Bytes(8 * MIB);
    let _smaller = bench.open();
    soon(|| bench.allocated() < 7 * MIB);
}

/// Keys hold the endpoint, and a test server's port varies, so the stored cache is opened without a mount.
#[tokio::test]
async fn a_stored_cache_of_format_1_opens() {
    let bench = Bench::new(16 * MIB);
    let stored = zstd::Decoder::new(&include_bytes!("../../tests/cache/format-1.tar.zst")[..]).unwrap();
    tar::Archive::new(stored).unpack(bench.dir.path()).unwrap();
    let (cache, group) = bench.open();
    for (size, pinned) in [(300, false), (40_000, true), (MIB + 9, true)] {
        let stored = item(group, size, size).strict();
        let is_right = |bytes: &[u8]| bytes.iter().copied().eq((0..size).map(|at| (at % 251) as u8));
        assert_eq!(cache.read(&stored, 0, size as usize, is_right), Some(true));
        assert_eq!(cache.is_pinned(&stored), pinned);
    }
    // Its seal is from another inode and another boot.
    let large = item(group, MIB + 9, MIB + 9).strict();
    assert!(cache.whole_file(&large).is_none());
    soon(|| cache.whole_file(&large).is_some());
}

#[tokio::test]
async fn one_file_is_filled_by_many_writers_at_once_and_stays_sealed() {
    const AT_ONCE: usize = 16;
    let bench = Bench::new(256 * MIB);
    let (cache, group) = bench.open();
    let (large, writing) = (item(group, 1, 2 * AT_ONCE as u64 * MIB), Arc::new(AtomicUsize::new(0)));
    let (bytes, (seen, counts)) = (content(&large), std::sync::mpsc::channel());
    cache.disk.before_write(move || {
        writing.fetch_add(1, SeqCst);
        let began = Instant::now();
        while writing.load(SeqCst) < AT_ONCE && began.elapsed() < Duration::from_secs(1) {
            std::thread::sleep(Duration::from_millis(1));
        }
        seen.send(writing.load(SeqCst)).unwrap();
    });
    let insert = async |block: Range<u64>| {
        let part = bytes.slice(block.start as usize..block.end as usize);
        cache.insert(&large, block.start, &[part.into()], 0..large.size, Fill::Requested).await
    };
    assert!(join_all(large.blocks(0..large.size, MIB).map(insert)).await.into_iter().all(|it| it));
    assert!(counts.try_iter().all(|in_flight| in_flight >= AT_ONCE));
    assert!(has(&cache, &large) && cache.whole_file(&large).is_some());
}

#[tokio::test]
async fn adjacent_units_are_written_together_up_to_a_ragged_end() {
    let bench = Bench::new(64 * MIB);
    let (cache, group) = bench.open();
    let (large, writes) = (item(group, 1, RUN_BYTES + 2 * MIB + 5), Arc::new(AtomicUsize::new(0)));
    let counted = writes.clone();
    cache.disk.before_write(move || _ = counted.fetch_add(1, SeqCst));
    let with_some_crcs = |unit: &[u8]| {
        let mut crcs = Crcs::default();
        [100, 40_000, unit.len() / 2].into_iter().for_each(|len| crcs.catch_up(&unit[..len.min(unit.len())]));
        Offered { bytes: buffer::copy(&[unit]), crcs }
    };
    let units_of = |len| content(&large).chunks(len).map(with_some_crcs).collect::<Vec<_>>();
    assert!(!cache.insert(&large, 0, &units_of(3 << 19), 0..large.size, Fill::Parked).await);
    assert!(cache.insert(&large, 0, &units_of(3 << 20), 0..large.size, Fill::Parked).await);
    assert_eq!(writes.load(SeqCst), 2);
    assert!(has(&cache, &large) && cache.whole_file(&large).is_some());
}

#[tokio::test]
async fn what_the_kernel_has_not_cached_is_read_only_in_the_drives_queue() {
    let bench = Bench::new(256 * MIB);
    let (cache, group) = bench.open();
    let large = item(group, 1, 3 * MIB);
    assert!(offer(&cache, &large, Fill::Requested).await);
    let data = fs::File::open(bench.data_of(&large)).unwrap();
    data.sync_all().unwrap();
    nix::fcntl::posix_fadvise(&data, 0, 0, nix::fcntl::PosixFadviseAdvice::POSIX_FADV_DONTNEED).unwrap();
    assert_eq!(cache.try_read(&large, MIB, 4096, <[u8]>::len), None);
    assert_eq!(cache.load(large, 0..large.size).await, Some(content(&large)));
    assert_eq!(cache.status().drives[0].problem, None);
}
