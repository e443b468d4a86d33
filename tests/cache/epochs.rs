//! Eviction under epochs of a data set twice the cache.

use super::*;

const OPTIONS: &str = "cache_size=16M,ram_cache=16M,prefetch=off";

struct Training {
    rig: Rig,
    mount: Mount,
    shuffled: Option<fastrand::Rng>,
    remounts: bool,
}

impl Training {
    /// The hit ratio of one pass, and the share of the files that the cache then holds.
    fn epoch(mut self, files: &mut Files) -> (Self, f64, f64) {
        if self.remounts {
            self.mount = self.mount.remount();
        }
        if let Some(rng) = &mut self.shuffled {
            rng.shuffle(&mut files.0);
        }
        let share = |bytes: u64| bytes as f64 / files.bytes() as f64;
        let hits = 1.0 - share(files.fetched(&self.rig, &self.mount));
        let held = share(self.mount.status()["cache"]["disk_bytes"].as_u64().unwrap());
        (self, hits, held)
    }
}

fn epochs_hit_then_new_files_take_over((count, size): (usize, usize), shuffled: bool, remounts: bool) {
    let rig = rig::new!();
    let mut old = Files::put(&rig, "data", "old", (4 * count, size));
    let mut new = Files::put(&rig, "data", "new", (count + count / 2, size));
    let (mount, shuffled) = (rig.mount("data", OPTIONS), shuffled.then(|| fastrand::Rng::with_seed(7)));
    let mut training = Training { rig, mount, shuffled, remounts };
    let (mut hits, mut held);
    for epoch in 0..4 {
        (training, hits, held) = training.epoch(&mut old);
        assert!(held > 0.4, "the cache holds only {held} of the data set");
        assert!(epoch == 0 || hits >= 0.9 * held, "epoch {epoch} hit {hits} with {held} held");
    }
    assert!(training.mount.figure("cache_refused_total") > 0);
    for _ in 0..3 {
        (training, ..) = training.epoch(&mut new);
    }
    (_, hits, _) = training.epoch(&mut new);
    assert!(hits >= 0.9, "the fourth pass over new files hit {hits}");
}

#[test]
fn small_files_in_order() {
    epochs_hit_then_new_files_take_over(SMALL, false, false);
}

#[test]
fn small_files_shuffled_across_remounts() {
    epochs_hit_then_new_files_take_over(SMALL, true, true);
}

#[test]
fn large_files_in_order_across_remounts() {
    epochs_hit_then_new_files_take_over(LARGE, false, true);
}

#[test]
fn large_files_shuffled_across_remounts() {
    epochs_hit_then_new_files_take_over(LARGE, true, true);
}

#[test]
fn new_files_take_over_though_the_drive_is_behind_their_reader() {
    let rig = rig::new!();
    let old = Files::put(&rig, "data", "old", (8, 2 * MIB));
    let new = Files::put(&rig, "data", "new", (4, 2 * MIB));
    let mut mount = rig.mount("data", "cache_size=16M,prefetch=off");
    for files in [&old, &new, &new] {
        files.read(&mount);
        mount = mount.remount();
    }
    // Every block misses for the third time before any of them gets room.
    let ledger = File::open(rig.cache_dir().join("blocks/ledger")).unwrap();
    ledger.lock().unwrap();
    new.read(&mount);
    ledger.unlock().unwrap();
    assert_eq!(new.fetched(&rig, &mount.remount()), 0);
}

#[test]
fn one_file_twice_the_cache() {
    let rig = rig::new!();
    let file = Files::put(&rig, "data", "shard", (1, 32 * MIB));
    let mount = rig.mount("data", OPTIONS);
    file.read(&mount);
    for _ in 0..4 {
        assert!(file.fetched(&rig, &mount) <= 20 * MIB as u64);
    }
}

#[test]
fn an_unmounted_prefix_gives_way_at_once_and_a_mounted_one_does_not() {
    let rig = rig::new!();
    let [busy, idle] = ["busy", "idle"].map(|prefix| Files::put(&rig, prefix, "f", (3, 2 * MIB)));
    let fresh = Files::put(&rig, "fresh", "f", (96, 64 * KIB));
    let busy_mount = rig.mount("busy", OPTIONS);
    busy.warm(&busy_mount);
    let idle_mount = rig.mount("idle", OPTIONS);
    idle.warm(&idle_mount);
    idle_mount.unmount();

    let mount = rig.mount("fresh", OPTIONS);
    fresh.warm(&mount);
    assert!(mount.figure("cache_evictions_total") > 0);
    assert_eq!(fresh.fetched(&rig, &mount.remount()), 0);
    assert_eq!(busy.fetched(&rig, &busy_mount.remount()), 0);
}
