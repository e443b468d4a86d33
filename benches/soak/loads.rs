//! The data, and one round of each kind of work. Every byte that is read is compared with its source.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::FileExt;
use std::thread::sleep;
use std::time::Duration;

use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};
use parking_lot::Mutex;
use rig::{KIB, MIB, Mount, Rig, assert_same};

/// No load touches it or its directory, so it stays cold.
pub const UNREAD: &str = "cold/unread";
const PREFIX: &str = "job";
const CLASSES: usize = 10;
const KEPT_CHECKPOINTS: u64 = 2;

/// Does the round with this number.
pub type Load = fn(&World, u64);

type Source = (String, Vec<u8>);

pub struct World {
    pub rig: Rig,
    pub mount: Mount,
    small: Vec<Source>,
    large: Vec<Source>,
    /// What the writers have saved and not pruned, by path.
    saved: Mutex<BTreeMap<String, Vec<u8>>>,
}

impl World {
    /// Stores about 350 MiB, and mounts it.
    pub fn new(rig: &Rig, options: &str) -> Self {
        let small = |n| (format!("data/{}/{n}", n % CLASSES), rig::data(n as u64, n * 7919 % (128 * KIB)));
        let large = |n| (format!("data/shards/{n}"), rig::data(u64::MAX - n as u64, 48 * MIB + n));
        let (small, large): (Vec<_>, Vec<_>) = ((0..1000).map(small).collect(), (0..6).map(large).collect());
        rig.bucket.put_many(small.iter().chain(&large).map(|(name, bytes)| (key(name), bytes)));
        rig.bucket.put(&key(UNREAD), rig::data(0, 4 * MIB));
        Self { rig: rig.clone(), mount: rig.mount(PREFIX, options), small, large, saved: Mutex::default() }
    }

    /// The bucket holds what the writers kept, and nothing else of theirs.
    pub fn check_bucket(&self) {
        let (bucket, saved) = (&self.rig.bucket, self.saved.lock());
        let mut stored = bucket.list(&key("out/"));
        stored.retain(|key| !key.ends_with('/'));
        assert_eq!(stored, saved.keys().map(|name| key(name)).collect::<Vec<_>>());
        saved.iter().for_each(|(name, bytes)| assert_same(&bucket.get(&key(name)), bytes));
        assert!(bucket.open_uploads().is_empty(), "a multipart upload was left open");
        println!("The bucket holds the {} files that were kept, and no others", saved.len());
    }

    /// Without the file's pages, which would keep most reads from the daemon.
    fn open(&self, name: &str) -> File {
        let file = File::open(self.mount.join(name)).unwrap_or_else(|error| panic!("{name}: {error}"));
        posix_fadvise(&file, 0, 0, PosixFadviseAdvice::POSIX_FADV_DONTNEED).expect("fadvise");
        file
    }

    fn read_through(&self, (name, bytes): &Source) {
        let (mut file, mut buffer) = (self.open(name), vec![0; 256 * KIB]);
        for expected in bytes.chunks(buffer.len()) {
            let buffer = &mut buffer[..expected.len()];
            file.read_exact(buffer).unwrap_or_else(|error| panic!("{name}: {error}"));
            assert_same(buffer, expected);
        }
        assert_eq!(file.read(&mut buffer).expect("the end"), 0, "{name} is too long");
    }
}

fn key(name: &str) -> String {
    format!("{PREFIX}/{name}")
}

fn any(sources: &[Source]) -> &Source {
    &sources[fastrand::usize(..sources.len())]
}

/// A few runs of a file, at random places.
fn runs(bytes: &[u8]) -> impl Iterator<Item = (usize, &[u8])> {
    (0..8).map(|_| {
        let start = fastrand::usize(..bytes.len());
        (start, &bytes[start..bytes.len().min(start + fastrand::usize(1..MIB))])
    })
}

pub fn read_small_in_order(world: &World, round: u64) {
    world.read_through(&world.small[round as usize % world.small.len()]);
}

pub fn read_small_at_random(world: &World, _: u64) {
    world.read_through(any(&world.small));
}

pub fn stream_large(world: &World, _: u64) {
    world.read_through(any(&world.large));
}

pub fn read_large_at_random(world: &World, _: u64) {
    let (name, bytes) = any(&world.large);
    let file = world.open(name);
    for (start, expected) in runs(bytes) {
        let mut buffer = vec![0; expected.len()];
        file.read_exact_at(&mut buffer, start as u64).unwrap_or_else(|error| panic!("{name}: {error}"));
        assert_same(&buffer, expected);
    }
}

pub fn map_large(world: &World, _: u64) {
    let (name, bytes) = any(&world.large);
    // SAFETY: nothing changes these files.
    let map = unsafe { memmap2::Mmap::map(&world.open(name)) }.expect("a mapping");
    runs(bytes).for_each(|(start, expected)| assert_same(&map[start..][..expected.len()], expected));
}

/// Saves a checkpoint under a temporary name, renames it, moves the marker, prunes, and reads it back.
pub fn save(world: &World, round: u64, run: &str, most_bytes: usize) {
    let World { mount, saved, .. } = world;
    let rename = |from: &str, to: &str| fs::rename(mount.join(from), mount.join(to)).expect("a rename");
    let checkpoint = |step: u64| format!("out/{run}/checkpoint-{step}");
    let (draft, marker) = (format!("out/{run}/draft"), format!("out/{run}/latest"));
    let mut files = Vec::new();
    for shard in 0..3 {
        let bytes = rig::data(fastrand::u64(..), fastrand::usize(..most_bytes));
        mount.write(&format!("{draft}/{shard}"), &bytes);
        files.push((format!("{}/{shard}", checkpoint(round)), bytes));
    }
    // Some renames then find their files in the store, and others in the spool.
    if round.is_multiple_of(3) {
        world.rig.warmfs(["sync", &mount.arg(&draft)]).ok();
    }
    rename(&draft, &checkpoint(round));
    mount.write(&draft, round.to_string());
    rename(&draft, &marker);
    files.push((marker, round.to_string().into()));
    if let Some(old) = round.checked_sub(KEPT_CHECKPOINTS).map(checkpoint) {
        fs::remove_dir_all(mount.join(&old)).expect("a prune");
        saved.lock().retain(|name, _| !name.starts_with(&format!("{old}/")));
    }
    files.iter().for_each(|file| world.read_through(file));
    saved.lock().extend(files);
    sleep(Duration::from_millis(500));
}

/// `warmfs prefetch` or `evict` of a large file or a directory of small ones.
pub fn command(world: &World, verb: &str) {
    let class = format!("data/{}", fastrand::usize(..CLASSES));
    let name = if fastrand::bool() { &any(&world.large).0 } else { &class };
    world.rig.warmfs([verb, &world.mount.arg(name)]).ok();
    sleep(Duration::from_secs(1));
}

pub fn outage(world: &World, _: u64) {
    sleep(Duration::from_secs(fastrand::u64(10..20)));
    world.rig.proxy.set_down(true);
    sleep(Duration::from_millis(fastrand::u64(500..4000)));
    world.rig.proxy.set_down(false);
}
