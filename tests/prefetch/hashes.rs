//! SHA-256 checks under each `verify` mode.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use rig::MIB;
use serde_json::json;

use crate::*;

fn small_and_large() -> Files {
    [("small".into(), rig::data(1, 9000)), ("large".into(), rig::data(2, 20 * MIB + 5))].into()
}

/// The same sizes, with one bit flipped three quarters of the way through each file.
fn damaged(files: &Files) -> Files {
    let mut files = files.clone();
    for bytes in files.values_mut() {
        let at = bytes.len() / 4 * 3;
        bytes[at] ^= 1;
    }
    files
}

/// A manifest as a person would write it: no ETags and no chunk hashes.
fn write_manifest(rig: &Rig, files: &Files) {
    let entry = |(name, bytes): (&String, &Vec<u8>)| json!({"path": name, "size": bytes.len(), "sha256": rig::sha256(bytes)});
    let manifest =
        json!({"format": 1, "status": "complete", "files": files.iter().map(entry).collect::<Vec<_>>()});
    rig.bucket.put("data/_SUCCESS.json", manifest.to_string());
}

fn page(mount: &Mount, name: &str, offset: usize) -> Result<Vec<u8>, Option<i32>> {
    let mut page = vec![0; 4096];
    let read = File::open(mount.join(name)).and_then(|file| file.read_exact_at(&mut page, offset as u64));
    read.map(|()| page).map_err(|error| error.raw_os_error())
}

fn assert_unreadable(mount: &Mount, name: &str) {
    assert_eq!(
        fs::read(mount.join(name)).err().and_then(|error| error.raw_os_error()),
        Some(libc::EIO),
        "{name}"
    );
    rig::wait_until("the file's name in the log", || mount.daemon.log().contains(&format!("data/{name}")));
}

#[test]
fn a_changed_file_is_eio_and_only_its_bad_chunk_is() {
    let (rig, files) = (rig::new!(), small_and_large());
    publish(&rig, &files, &[]);
    store(&rig, &damaged(&files));
    let mount = rig.mount("data", "");
    assert_eq!(page(&mount, "small", 0), Err(Some(libc::EIO)));
    assert_eq!(page(&mount, "large", 15 * MIB), Err(Some(libc::EIO)));
    assert!(page(&mount, "large", 3 * MIB).unwrap() == files["large"][3 * MIB..][..4096]);
    assert_unreadable(&mount, "small");
    assert_unreadable(&mount, "large");
    rig.warmfs(["prefetch", &mount.arg("")]).fails(1, "does not match the SHA-256");
    assert!(mount.figure("read_hash_failures_total") >= 2);

    store(&rig, &files);
    assert_files(&mount, &files);
}

#[test]
fn a_deleted_file_is_eio() {
    let rig = rig::new!();
    publish(&rig, &small_and_large(), &[]);
    rig.bucket.delete("data/small");
    assert_unreadable(&rig.mount("data", ""), "small");
}

#[test]
fn a_copy_of_a_revision_with_other_etags_is_served() {
    let (rig, files) = (rig::new!(), images(20));
    store(&rig, &files);
    let entry = |(name, bytes): (&String, &Vec<u8>)| json!({"path": name, "size": bytes.len(), "sha256": rig::sha256(bytes), "etag": "elsewhere"});
    let manifest =
        json!({"format": 1, "status": "complete", "files": files.iter().map(entry).collect::<Vec<_>>()});
    rig.bucket.put("data/_SUCCESS.json", manifest.to_string());
    assert_files(&rig.mount("data", "prefetch=off"), &files);
    assert_eq!(fetched(&rig).len(), files.len() + 1);
}

#[test]
fn without_chunk_hashes_auto_checks_when_whole_and_require_before_the_first_byte() {
    let (rig, files) = (rig::new!(), small_and_large());
    write_manifest(&rig, &files);
    store(&rig, &damaged(&files));
    let mount = rig.mount("data", "verify=auto");
    assert!(page(&mount, "large", 0).is_ok());
    assert_unreadable(&mount, "small");
    assert_unreadable(&mount, "large");

    let mount = mount.remount_with("verify=require");
    assert_eq!(page(&mount, "large", 0), Err(Some(libc::EIO)));
    rig.warmfs(["prefetch", &mount.arg("large")]).fails(1, "data/large does not match");
    assert_files(&mount.remount_with("verify=off"), &damaged(&files));
}

#[test]
fn a_good_file_is_fetched_once_and_stays_checked_across_mounts() {
    let (rig, files) = (rig::new!(), small_and_large());
    write_manifest(&rig, &files);
    store(&rig, &files);
    for options in ["verify=auto", "verify=require"] {
        let node = rig.node();
        let mount = node.mount("data", options);
        node.proxy.reset();
        assert_files(&mount, &files);
        assert_eq!(node.proxy.bytes_down(), total_bytes(&files));
        node.proxy.reset();
        assert_files(&mount.remount_with("verify=require"), &files);
        assert_eq!(fetched(&node), [""; 0]);
    }
}

#[test]
fn require_checks_again_what_the_cache_could_not_keep() {
    let (rig, files) = (rig::new!(), small_and_large());
    write_manifest(&rig, &files);
    store(&rig, &files);
    let mount = rig.mount("data", "verify=require,cache_dir=none,ram_cache=16M");
    assert!(page(&mount, "large", 0).unwrap() == files["large"][..4096]);
    let mut changed = files["large"].clone();
    changed[5 * MIB] ^= 1;
    rig.bucket.put("data/large", changed);
    assert_eq!(page(&mount, "large", 5 * MIB), Err(Some(libc::EIO)));
}

#[test]
fn wrong_bytes_cached_under_verify_off_are_not_served_under_require() {
    for has_chunks in [false, true] {
        let (rig, files) = (rig::new!(), small_and_large());
        if has_chunks {
            publish(&rig, &files, &[]);
        } else {
            write_manifest(&rig, &files);
            store(&rig, &files);
        }
        // A store that gives wrong bytes under the right ETag.
        let flip = rig::Action::edit(|reply| reply.body[0] ^= 1);
        let rot =
            rig.proxy.on(|r| r.kind == Kind::Get && (r.key == "data/small" || r.key == "data/large"), flip);
        let mount = rig.mount("data", "verify=off,fast_path=passthrough");
        assert!(files.iter().all(|(name, bytes)| mount.read(name) != *bytes));
        rot.remove();
        assert_files(&mount.remount_with("verify=require,fast_path=passthrough"), &files);
    }
}

#[test]
fn right_bytes_cached_under_verify_off_are_checked_in_place() {
    let (rig, files) = (rig::new!(), small_and_large());
    publish(&rig, &files, &[]);
    let mount = rig.mount("data", "verify=off,prefetch=all");
    rig.proxy.reset();
    assert_files(&mount.remount_with("verify=require"), &files);
    assert_eq!(fetched(&rig), [""; 0]);
}

#[test]
fn wrong_bytes_in_the_shared_tier_are_fetched_again_from_the_origin() {
    let (rig, files) = (rig::new!(), small_and_large());
    publish(&rig, &files, &[]);
    let tier = rig::Bucket::fresh();
    let options = |verify| {
        format!(
            "verify={verify},cache_dir=none,shared_cache={},shared_endpoint={}",
            tier.url("tier"),
            tier.endpoint.url()
        )
    };
    let flip = rig::Action::edit(|reply| reply.body[0] ^= 1);
    let rot = rig.proxy.on(|r| r.kind == Kind::Get && (r.key == "data/small" || r.key == "data/large"), flip);
    let mount = rig.mount("data", &options("off"));
    assert!(files.iter().all(|(name, bytes)| mount.read(name) != *bytes));
    rot.remove();

    let mount = mount.remount_with(&options("require"));
    assert_files(&mount, &files);
    assert!(mount.figure("read_hash_failures_total") > 0);
}
