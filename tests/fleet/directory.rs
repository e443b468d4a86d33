//! The shared tier on a file system that all nodes have.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rig::{Freezer, SmallDisk};

use super::*;

fn tier(dir: &Path) -> String {
    format!("shared_cache=file://{}", dir.display())
}

/// Each file below `dir`, less those that go meanwhile.
fn files(dir: &Path) -> Vec<(std::path::PathBuf, u64)> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    let found = entries.filter_map(|entry| Some((entry.path(), entry.metadata().ok()?)));
    found
        .flat_map(|(path, it)| if it.is_dir() { files(&path) } else { vec![(path, it.blocks() * 512)] })
        .collect()
}

#[test]
fn eight_mounts_fetch_a_cold_file_once() {
    let fleet = Fleet::new(96 * MIB);
    let option = tier(&fleet.origin.dir("tier"));
    let mounts = [(); 8].map(|()| fleet.join(&format!("{option},cache_dir=none,ram_cache=128M")));
    let copies = fleet.copies_fetched(&mounts);
    assert!(copies <= 1.1, "the origin sent {copies} copies");
}

#[test]
fn the_size_limit_holds_while_several_nodes_write() {
    let (fleet, limit) = (Fleet::new(240 * MIB), 64 * MIB);
    // A full disk shows in the log, at any moment.
    let disk = SmallDisk::new(limit);
    let mounts = [0, 1, 2].map(|n| {
        (n, fleet.join(&format!("{},shared_size=64M,cache_dir=none,ram_cache=64M", tier(disk.path()))))
    });
    thread::scope(|scope| {
        for (n, mount) in &mounts {
            scope.spawn(|| fleet.read_part(mount, *n * 80 * MIB..(*n + 1) * 80 * MIB));
        }
    });
    let written: u64 = mounts.iter().map(|(_, mount)| shared(mount, "written_bytes_total")).sum();
    assert!(written > 2 * limit as u64, "only {written} bytes were shared");
    assert!(files(disk.path()).iter().map(|(_, bytes)| bytes).sum::<u64>() > limit as u64 / 3);
    assert!(mounts.iter().all(|(_, mount)| !mount.daemon.log().contains("No space")));
}

#[test]
fn no_failure_of_it_fails_a_read() {
    let fleet = Fleet::new(8 * MIB);
    let dir = fleet.origin.dir("tier");
    fleet.fill(&tier(&dir));
    assert_eq!(fleet.copies_fetched([&fleet.join(&tier(&dir))]), 0.0);
    for (number, (path, _)) in files(&dir).into_iter().filter(|(_, bytes)| *bytes > 0).enumerate() {
        fs::write(path, rig::data(2, [0, 1000, MIB + 8, 2 * MIB][number % 4])).unwrap();
    }
    assert_eq!(fleet.copies_fetched([&fleet.join(&tier(&dir))]), 1.0);

    let mount = fleet.join(&tier(&dir));
    fs::rename(&dir, fleet.origin.path("away")).unwrap();
    assert_eq!(fleet.copies_fetched([&mount]), 1.0);
    assert!(problem(&mount).is_some() && !dir.exists());

    let full = SmallDisk::new(2 * MIB);
    assert_eq!(fleet.copies_fetched([&fleet.join(&tier(full.path()))]), 1.0);

    let freezer = Freezer::new();
    let mount = fleet.join(&tier(freezer.path()));
    freezer.freeze();
    let copies = fleet.copies_fetched([&mount]);
    freezer.thaw();
    assert_eq!(copies, 1.0);
}
