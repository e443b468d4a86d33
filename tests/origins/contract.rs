//! What must hold for every origin, and for every one that takes writes.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, symlink};

use rig::MIB;

use super::*;

macro_rules! on {
    ($($module:ident: $source:ty => $($test:ident)*;)*) => {
        $(mod $module {
            $(#[test]
            fn $test() {
                super::$test(&<$source as crate::Source>::new());
            })*
        })*
    };
}

macro_rules! contract {
    (reading $($module:ident: $source:ty),*) => {
        on! { $($module: $source =>
            any_names_and_sizes_are_read_once
            a_long_listing_is_whole_and_answers_a_stat_storm
            prefetch_fills_the_cache_and_the_shared_tier
            doctor_and_bench_work
            it_can_be_published
            a_missing_source_is_named;)* }
    };
    (writing $($module:ident: $source:ty),*) => {
        on! { $($module: $source =>
            a_changed_file_gives_no_mixed_bytes
            changes_come_out_as_on_a_disk
            a_checkpoint_is_replaced_whole_and_survives_a_crash
            a_writer_that_was_replaced_changes_nothing;)* }
    };
}

contract!(reading s3: crate::S3, dir: crate::dir::Dir, hub: crate::mock_hub::Hub, azure: crate::azurite::Container);
contract!(writing s3_rw: crate::S3, dir_rw: crate::dir::Dir, azure_rw: crate::azurite::Container);

fn sample() -> Files {
    let sizes = [
        ("a.txt", 100),
        ("a-b/c", 1),
        ("a0/deep/er/still", 70_000),
        ("empty", 0),
        ("odd/ sp ace+%20&?#=<é>'\"", 9),
        ("two.bin", 2 * MIB + 1),
        ("weights.bin", 19 * MIB + 5),
    ];
    (1..).zip(sizes).map(|(seed, (path, size))| (path.to_owned(), rig::data(seed, size))).collect()
}

fn any_names_and_sizes_are_read_once(source: &impl Source) {
    let files = sample();
    source.fill(&files);
    let mount = source.mount("prefetch=off");
    let mut middle = vec![0; 5000];
    File::open(mount.join("weights.bin")).unwrap().read_exact_at(&mut middle, 11 * MIB as u64 - 7).unwrap();
    rig::assert_same(&middle, &files["weights.bin"][11 * MIB - 7..][..5000]);
    assert!(figure(&mount, "read_bytes") <= 4 * MIB as u64);
    assert_files(&rig::files_under(mount.path()), &files);
    assert!(!mount.join("absent").exists() && !mount.join("a").exists());

    let mount = mount.remount();
    assert_files(&rig::files_under(mount.path()), &files);
    assert_eq!(figure(&mount, "get"), 0);
}

fn a_long_listing_is_whole_and_answers_a_stat_storm(source: &impl Source) {
    let files =
        small_files(
            1250,
            |n| if n < 1100 { format!("flat/{n}") } else { format!("d{}/{}.{n}", n % 30, n % 3) },
        );
    source.fill(&files);
    for options in ["prefetch=off", "prefetch=off,consistency=ttl,metadata_ttl=1h"] {
        let mount = source.mount_afresh(options);
        assert_eq!(mount.read("flat/999"), files["flat/999"]);
        assert_eq!((mount.list("").len(), mount.list("flat").len()), (31, 1100));
        rig::wait_until("all is listed", || mount.status()["mounts"][0]["index"]["complete"] == true);
        rig::wait_until("no request runs", || mount.figure("store_requests_in_flight") == 0);
        let before = requests(&mount);
        for (path, bytes) in &files {
            assert_eq!(mount.join(path).metadata().unwrap().len(), bytes.len() as u64);
            assert!(!mount.join(format!("{path}.json")).exists());
        }
        assert_eq!(requests(&mount), before);
    }
}

fn prefetch_fills_the_cache_and_the_shared_tier(source: &impl Source) {
    let files = sample();
    source.fill(&files);
    let tier = format!("shared_cache=file://{}", source.rig().dir("tier").display());
    let first = source.mount(&tier);
    source.rig().warmfs(["prefetch", &first.arg("")]).ok();
    let gets = figure(&first, "get");
    assert_files(&rig::files_under(first.path()), &files);
    assert_eq!(figure(&first, "get"), gets);
    first.unmount();

    let second = source.mount_afresh(&tier);
    assert_files(&rig::files_under(second.path()), &files);
    assert_eq!(figure(&second, "get"), 0);
}

fn doctor_and_bench_work(source: &impl Source) {
    source.fill(&small_files(20, |n| format!("{n}")));
    let report = source.rig().warmfs_with(["doctor", &source.url()], "").stdout;
    assert!(report.contains("accepted for listing") && report.contains("a sample came at"), "{report}");
    assert_eq!(source.rig().warmfs_with(["bench", &source.url(), "--json"], "").ok().json()["files"], 20);
}

fn it_can_be_published(source: &impl Source) {
    let (files, rig) = (sample(), source.rig());
    source.fill(&files);
    rig.warmfs_with(["publish", &source.url(), &rig.url("rev"), "--pack"], "").ok();
    assert_eq!(rig.warmfs_with(["verify", &rig.url("rev"), "--json"], "").ok().json()["files"], files.len());
    let mut stored = rig.bucket.files("rev");
    stored.retain(|path, _| is_data(path) && path != "_SUCCESS.json");
    assert_files(&stored, &files);

    let again = rig
        .warmfs_with(["publish", &source.url(), &rig.url("next"), "--base", &rig.url("rev"), "--json"], "");
    assert_eq!(again.ok().json()["uploaded_bytes"], 0);
    rig.warmfs_with(["verify", &rig.url("next")], "").ok();
}

fn a_missing_source_is_named(source: &impl Source) {
    let (url, cause) = source.missing();
    source.rig().refused_mount(&url, "").fails(1, cause);
    source.put("a", b"bytes");
    let output = source.rig().refused_mount(&format!("{}/mistyped", source.url()), "");
    assert!(output.stderr.contains("mistyped"), "{output}");
}

fn a_changed_file_gives_no_mixed_bytes(source: &impl Writable) {
    let (old, new) = (rig::data(1, 12 * MIB), rig::data(2, 12 * MIB));
    source.put("weights", &old);
    let mount = source.mount("prefetch=off,readahead=0");
    let (file, mut bytes) = (File::open(mount.join("weights")).unwrap(), vec![0; 4096]);
    file.read_exact_at(&mut bytes, 0).unwrap();
    source.put("weights", &new);
    let refused = file.read_exact_at(&mut bytes, 9 * MIB as u64).unwrap_err();
    assert_eq!(refused.raw_os_error(), Some(libc::ESTALE));
    drop(file);
    rig::assert_same(&mount.remount().read("weights"), &new);
}

/// Few names, so that each comes to be every kind of thing.
fn change_at_random(top: &Path, seed: u64) -> bool {
    let mut random = fastrand::Rng::with_seed(seed);
    let mut path = || {
        (0..random.usize(1..=3)).fold(top.to_owned(), |path, _| path.join(["a", "b", "c"][random.usize(..3)]))
    };
    let (one, other) = (path(), path());
    match random.u8(..10) {
        0..3 => fs::write(one, rig::data(seed, random.usize(..3000))),
        3..5 => fs::create_dir_all(one),
        5 => symlink("no/where", one),
        6 => fs::remove_file(one),
        7 => fs::remove_dir_all(one),
        _ => fs::rename(one, other),
    }
    .is_ok()
}

fn changes_come_out_as_on_a_disk(source: &impl Writable) {
    let (disk, mut mount) = (source.rig().dir("disk"), source.mount("rw"));
    for round in 0..8 {
        for seed in round * 25..(round + 1) * 25 {
            assert_eq!(change_at_random(mount.path(), seed), change_at_random(&disk, seed), "change {seed}");
        }
        mount.sync().ok();
        if round % 2 == 1 {
            mount.unmount();
            mount = source.mount_afresh("rw");
        }
        assert_eq!(tree(mount.path()), tree(&disk), "after round {round}");
        let stored = source.files().into_iter().map(|(path, bytes)| (path, Node::File(rig::sha256(&bytes))));
        let expected = tree(&disk).into_iter().filter(|(_, node)| matches!(node, Node::File(_)));
        assert_eq!(Vec::from_iter(stored), Vec::from_iter(expected), "after round {round}");
    }
}

fn save(mount: &Mount, seed: u64, shard_bytes: usize) -> Files {
    let files = [("step/shard-0", shard_bytes), ("step/shard-1", 5000), ("step/_SUCCESS", 8)];
    let files = (seed..).zip(files).map(|(seed, (path, size))| (path.to_owned(), rig::data(seed, size)));
    files.inspect(|(path, bytes)| mount.write(path, bytes)).collect()
}

fn a_checkpoint_is_replaced_whole_and_survives_a_crash(source: &impl Writable) {
    let mount = source.mount("rw");
    let first = save(&mount, 10, 17 * MIB);
    mount.sync().ok();
    assert_files(&source.files(), &first);

    let mount = mount.remount_with("rw,upload_limit=1M");
    let second = save(&mount, 20, 17 * MIB);
    rig::wait_until("the shard is on its way", || figure(&mount, "written_bytes") > 100_000);
    mount.kill();
    assert_files(&source.files(), &first);
    source.rig().warmfs_with(["recover"], "").ok();
    assert_files(&source.files(), &second);
}

fn a_writer_that_was_replaced_changes_nothing(source: &impl Writable) {
    let frozen = source.mount("rw,upload_limit=1M");
    save(&frozen, 10, 17 * MIB);
    rig::wait_until("the shard is on its way", || figure(&frozen, "written_bytes") > 100_000);
    frozen.daemon.signal(rig::Signal::SIGSTOP);
    let successor = source.mount_afresh("rw");
    let files = save(&successor, 20, MIB);
    successor.sync().ok();
    frozen.daemon.signal(rig::Signal::SIGCONT);
    frozen.sync();
    assert_files(&source.files(), &files);
}
