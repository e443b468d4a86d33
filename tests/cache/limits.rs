//! Space, drives and descriptors.

use std::thread;

use super::*;

/// Streams all files through the mounts with 64 readers, and returns the most that `dir` ever took.
fn peak_while_streaming(mounts: &[Mount], files: &Files, dir: &Path) -> u64 {
    thread::scope(|scope| {
        let readers: Vec<_> = (0..64)
            .map(|reader| {
                let share = Files(files.0.iter().skip(reader).step_by(64).cloned().collect());
                scope.spawn(move || (0..4).for_each(|_| share.read(&mounts[reader % mounts.len()])))
            })
            .collect();
        let mut peak = 0;
        while !readers.iter().all(|reader| reader.is_finished()) {
            peak = peak.max(allocated(dir));
            thread::sleep(std::time::Duration::from_millis(2));
        }
        peak
    })
}

#[test]
fn two_daemons_with_64_readers_stay_within_one_limit() {
    let rig = rig::new!();
    let large = Files::put(&rig, "data", "large", (48, 3 * MIB / 2));
    let files = Files([large.0, Files::put(&rig, "data", "small", SMALL).0].concat());
    let options = |block| format!("cache_size=8M,ram_cache=64M,prefetch=off,block_size={block}");
    let mounts = ["1M", "256K"].map(|block| rig.mount("data", &options(block)));
    let peak = peak_while_streaming(&mounts, &files, &rig.cache_dir());
    assert!((6 * MIB as u64..=8 * MIB as u64).contains(&peak), "the cache took {peak} bytes");
}

#[test]
fn two_daemons_fill_the_same_files_and_use_each_others_blocks() {
    let rig = rig::new!();
    let (together, alone) = (Files::mixed(&rig), Files::put(&rig, "data", "alone", (3, 3 * MIB + 1)));
    let [one, two] =
        ["4M", "64K"].map(|block| rig.mount("data", &format!("prefetch=off,block_size={block}")));
    thread::scope(|scope| {
        scope.spawn(|| together.read(&one));
        together.read(&two);
    });
    alone.read(&two);
    two.unmount();
    assert_eq!(together.fetched(&rig, &one) + alone.fetched(&rig, &one), 0);
    assert_eq!(one.figure("cache_corrupt_total"), 0);
    assert!(allocated(&rig.cache_dir()) < together.bytes() + alone.bytes() + MIB as u64);
}

#[test]
fn several_drives_share_the_data_in_any_order_and_fail_separately() {
    let rig = rig::new!();
    let files = Files::mixed(&rig);
    let drives = ["a", "b", "c"].map(|name| rig.path(name));
    let options = |order: [usize; 3]| {
        let dirs = order.map(|drive| format!("cache_dir={}", drives[drive].display()));
        format!("prefetch=off,cache_size=48M,{}", dirs.join(","))
    };
    let mount = rig.mount("data", &options([0, 1, 2]));
    files.warm(&mount);
    assert!(drives.iter().all(|drive| (MIB as u64..16 * MIB as u64).contains(&allocated(drive))));
    let mount = mount.remount_with(&options([2, 0, 1]));
    assert_eq!(files.fetched(&rig, &mount), 0);

    mount.unmount();
    let lost = allocated(&drives[1]);
    fs::remove_dir_all(&drives[1]).unwrap();
    assert!((1..=lost).contains(&files.fetched(&rig, &rig.mount("data", &options([0, 1, 2])))));
}

#[test]
fn without_a_cache_dir_ram_serves_what_fits_and_stays_bounded() {
    let rig = rig::new!();
    let (fits, more) = (Files::mixed(&rig), Files::put(&rig, "data", "more", (1, 64 * MIB)));
    let mount = rig.mount("data", "cache_dir=none,ram_cache=64M,prefetch=off");
    fits.read(&mount);
    assert_eq!(fits.fetched(&rig, &mount), 0);
    assert!(mount.figure("cache_ram_hit_bytes_total") >= fits.bytes());
    more.read(&mount);
    assert!(mount.figure("cache_ram_bytes") <= 24 * MIB as u64);
    assert!(mount.daemon.memory("VmHWM") < (64 + 150) * MIB as u64);
    assert!(!rig.cache_dir().join("blocks").exists());
}
