//! Indexes that outlive a mount: a revision's, and a listing under `index=reuse`.

use std::fs;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use rig::{Kind, Reply, Rig, SmallDisk};
use serde_json::json;
use sha2::{Digest, Sha256};

use crate::{Mock, figure, index_status, numbered, size, walk};

/// Stores the manifest of a revision at `rev/`. Each file holds its path, but only the first is stored.
fn put_revision(rig: &Rig, paths: &[String]) {
    let hash = |bytes: &[u8]| hex::encode(Sha256::digest(bytes));
    let line = |path: &String| {
        format!(r#"{{"path":"{path}","size":{},"sha256":"{}"}}"#, path.len(), hash(path.as_bytes()))
    };
    let part =
        zstd::bulk::compress(paths.iter().map(line).collect::<Vec<_>>().join("\n").as_bytes(), 1).unwrap();
    rig.bucket.put(&format!("rev/.warmfs/parts/{}.jsonl.zst", hash(&part)), &part);
    rig.bucket.put(&format!("rev/{}", paths[0]), &paths[0]);
    let parts = [json!({"sha256": hash(&part), "size": part.len()})];
    let head = json!({"format": 1, "status": "complete", "sorted": true, "parts": parts});
    rig.bucket.put("rev/_SUCCESS.json", head.to_string());
}

fn with_manifest(paths: &[String]) -> Vec<String> {
    [&["_SUCCESS.json".to_owned()], paths].concat()
}

fn saved_files(rig: &Rig) -> Vec<PathBuf> {
    fs::read_dir(rig.cache_dir().join("index")).unwrap().map(|entry| entry.unwrap().path()).collect()
}

/// A revision that has been mounted once, and its saved index.
fn mounted_once(paths: &[String]) -> (Rig, PathBuf) {
    let rig = rig::new!();
    put_revision(&rig, paths);
    rig.mount("rev", "").unmount();
    let [saved] = saved_files(&rig).try_into().unwrap();
    (rig, saved)
}

/// The LISTs that are for more than finding the manifest and writers' notes.
fn data_listings(rig: &Rig) -> usize {
    let is_of_data = |prefix: String| !prefix.ends_with("_SUCCESS.json") && !prefix.ends_with(".warmfs/");
    rig.proxy.requests(Kind::List).iter().filter(|list| list.query("prefix").is_some_and(is_of_data)).count()
}

#[test]
fn a_revision_is_never_listed_and_its_second_mount_takes_one_request() {
    let paths = [numbered("a/", 3000), numbered("b/c/", 10)].concat();
    let (rig, saved) = mounted_once(&paths);
    assert_eq!((data_listings(&rig), rig.proxy.count(Kind::Head)), (0, 0));
    assert_eq!(saved.parent().unwrap().metadata().unwrap().mode() & 0o777, 0o700);

    rig.bucket.put("rev/not-in-the-manifest", "");
    rig.proxy.reset();
    let (mount, twin) = (rig.mount("rev", "prefetch=off,consistency=open"), rig.mount("rev", ""));
    assert_eq!(walk(mount.path()), with_manifest(&paths));
    assert_eq!(walk(twin.path()), with_manifest(&paths));
    assert_eq!((index_status(&mount)["complete"].as_bool(), figure(&mount, "files")), (Some(true), 3011));
    assert_eq!(rig.proxy.total(), 2);
    assert_eq!(mount.read("a/00000"), b"a/00000");
}

#[test]
fn a_saved_index_is_not_used_for_another_manifest() {
    let (rig, _) = mounted_once(&numbered("old", 3));
    put_revision(&rig, &numbered("other", 2));
    let mount = rig.mount("rev", "");
    assert_eq!(walk(mount.path()), with_manifest(&numbered("other", 2)));
    mount.kill_server();
    assert_eq!(mount.read("other00000"), b"other00000");
    mount.unmount();
    assert_eq!(saved_files(&rig).len(), 1);
}

#[test]
fn a_saved_index_is_loaded_while_the_store_is_asked_and_not_shown_if_that_refuses() {
    let (rig, saved) = mounted_once(&numbered("file", 3));
    let long_ago = SystemTime::now() - Duration::from_secs(3600);
    fs::File::open(&saved).unwrap().set_modified(long_ago).unwrap();
    rig.proxy.rule(move |_| {
        // Loading marks it as used.
        rig::wait_until("the index to be loaded", || {
            saved.metadata().unwrap().modified().unwrap() > long_ago
        });
        Reply::error(403, "AccessDenied").into()
    });
    rig.refused_mount(&rig.url("rev"), "").fails(1, "AccessDenied");
}

#[test]
fn a_pending_revision_is_refused_unless_allowed() {
    let rig = rig::new!();
    rig.bucket.put_many([("rev/_SUCCESS.json", r#"{"format": 1, "status": "pending"}"#), ("rev/early", "")]);
    rig.refused_mount(&rig.url("rev"), "").fails(1, "allow_pending");
    assert_eq!(rig.mount("rev", "allow_pending").list(""), ["_SUCCESS.json", "early"]);
}

#[test]
fn a_damaged_or_cut_index_is_rebuilt() {
    let paths = numbered("file", 2000);
    let (rig, saved) = mounted_once(&paths);
    let whole = fs::read(&saved).unwrap();
    let flipped =
        |position: usize| [&whole[..position], &[!whole[position]], &whole[position + 1..]].concat();
    for damaged in [flipped(40), flipped(whole.len() / 2), whole[..whole.len() - 1].to_vec(), Vec::new()] {
        fs::write(&saved, damaged).unwrap();
        let mount = rig.mount("rev", "");
        assert_eq!(walk(mount.path()), with_manifest(&paths));
        mount.unmount();
        assert!(mount.daemon.log().contains("rebuilding the saved index"));
    }
}

#[test]
fn a_damaged_listing_is_warned_of_once() {
    let rig = rig::new!();
    rig.bucket.put("data/file", "");
    rig.mount("data", "index=reuse").unmount();
    let [saved] = saved_files(&rig).try_into().unwrap();
    fs::write(saved, "damaged, and longer than the lead").unwrap();
    let mount = rig.mount("data", "index=reuse");
    assert_eq!(mount.list(""), ["file"]);
    mount.unmount();
    assert_eq!(mount.daemon.log().matches("rebuilding the saved index").count(), 1);
}

/// Too large to be checked at the mount.
#[test]
fn damage_found_later_is_an_error_and_the_next_mount_rebuilds() {
    let name = "n".repeat(240);
    let paths: Vec<_> = (0..30_000).map(|number| format!("d{}/{number:05}{name}", number / 10_000)).collect();
    let (rig, saved) = mounted_once(&paths);
    let mount = rig.mount("rev", "");
    let file = fs::OpenOptions::new().write(true).open(&saved).unwrap();
    file.write_all_at(b"rot", file.metadata().unwrap().len() / 2).unwrap();

    let listed = mount.join("d1").read_dir().and_then(|entries| entries.collect::<Result<Vec<_>, _>>());
    assert_eq!(listed.unwrap_err().raw_os_error(), Some(libc::EIO));
    assert_eq!(size(&mount, &paths[0]), Some(paths[0].len() as u64));
    file.set_len(0).unwrap();
    assert_eq!(mount.join(&paths[25_000]).metadata().unwrap_err().raw_os_error(), Some(libc::EIO));
    assert_eq!(mount.remount().list("d1").len(), 10_000);
}

#[test]
fn an_index_of_a_newer_format_is_left_alone_and_idle_ones_are_pruned() {
    let paths = numbered("file", 3);
    let (rig, saved) = mounted_once(&paths);
    let mut newer = fs::read(&saved).unwrap();
    let idle = saved.with_file_name("idle.index");
    fs::write(&idle, &newer).unwrap();
    newer[8] = 2;
    fs::write(&saved, &newer).unwrap();
    for path in [&idle, &saved] {
        fs::File::open(path)
            .unwrap()
            .set_modified(SystemTime::now() - Duration::from_secs(40 * 86_400))
            .unwrap();
    }

    let mount = rig.mount("rev", "");
    assert_eq!(walk(mount.path()), with_manifest(&paths));
    mount.unmount();
    assert!(mount.daemon.log().contains("it has format 2"));
    rig.bucket.put("other/file", "");
    rig.mount("other", "index=reuse").unmount();
    assert_eq!((fs::read(&saved).unwrap(), idle.exists()), (newer, false));
}

#[test]
fn the_index_needs_no_room_on_a_drive() {
    let (rig, disk) = (rig::new!(), SmallDisk::new(rig::MIB));
    let name = "n".repeat(240);
    let paths: Vec<_> = (0..20_000).map(|number| format!("{number:05}{name}")).collect();
    put_revision(&rig, &paths);
    for cache_dir in [disk.path().to_str().unwrap(), "none"] {
        let mount = rig.mount("rev", &format!("cache_dir={cache_dir}"));
        assert!(figure(&mount, "index_bytes") > 5 << 20);
        assert_eq!(size(&mount, &paths[19_999]), Some(245));
        mount.unmount();
    }
}

#[test]
fn reuse_trusts_the_last_listing_until_refresh() {
    let rig = rig::new!();
    let mock = Mock::new(numbered("data/dir/", 2500)).serve(&rig);
    let mount = rig.mount("data", "index=reuse");
    let first = walk(mount.path());
    mock.set("data/dir/new", Some(1));
    mount.unmount();

    rig.proxy.reset();
    let mount = mount.remount();
    assert_eq!(walk(mount.path()), first);
    assert_eq!((data_listings(&rig), rig.proxy.total()), (0, 3));

    rig.warmfs(["refresh", &mount.arg("")]).ok();
    let mount = mount.remount();
    assert_eq!(size(&mount, "dir/new"), Some(1));

    mock.set("data/dir/new", None);
    let mount = mount.remount_with("index=fresh");
    assert_eq!(walk(mount.path()), first);
    assert_eq!(walk(mount.remount_with("index=reuse").path()), first);
}

#[test]
fn reuse_does_not_hide_what_this_machine_wrote() {
    let rig = rig::new!();
    rig.bucket.put("data/old", "");
    let mount = rig.mount("data", "index=reuse").remount_with("rw");
    mount.write("new", "");
    assert_eq!(mount.remount_with("index=reuse").list(""), ["new", "old"]);
}

#[test]
fn a_fleet_lists_once_and_reads_a_manifests_parts_once() {
    let rig = rig::new!();
    let paths = numbered("file", 300);
    put_revision(&rig, &paths);
    rig.bucket.put_many(paths.iter().map(|path| (format!("data/{path}"), "")));
    let tier = format!(
        "shared_cache={},shared_endpoint={}",
        rig::Bucket::fresh().url("tier"),
        rig.bucket.endpoint.url()
    );
    let options = format!("endpoint={},index=reuse,{tier}", rig.proxy.url());
    for (prefix, expected) in [("data", paths.clone()), ("rev", with_manifest(&paths))] {
        std::thread::scope(|scope| {
            for _ in 0..3 {
                scope.spawn(|| {
                    let mount = rig.node().mount(prefix, &options);
                    assert_eq!(mount.list(""), expected);
                    mount.unmount();
                });
            }
        });
    }
    assert_eq!(data_listings(&rig), 1);
    assert_eq!(rig.proxy.requests(Kind::Get).iter().filter(|get| get.key.contains("/parts/")).count(), 1);
}
