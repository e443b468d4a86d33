//! Mounts of revisions.

use std::fs;
use std::os::unix::fs::FileExt;

use rig::{Action, Bucket, Mount};

use super::*;

#[track_caller]
pub fn assert_refused(mount: &Mount, name: &str) {
    assert_eq!(
        fs::read(mount.join(name)).map(|bytes| bytes.len()).unwrap_err().raw_os_error(),
        Some(libc::EIO)
    );
    rig::wait_until("the log to name the file", || mount.daemon.log().contains(name));
}

#[test]
fn the_manifest_is_the_index() {
    let (rig, files) = (rig::new!(), numbered(1, 60));
    published(&rig, &files, &[]);
    rig.bucket.put("rev/d1/intruder", "x");
    rig.proxy.reset();
    let mount = rig.mount("rev", "");
    let mut shown = rig::files_under(mount.path());
    shown.remove("_SUCCESS.json");
    assert!(shown == files);
    let listings: Vec<_> = rig.proxy.log().into_iter().filter(|r| r.kind == Kind::List).collect();
    assert!(listings.len() <= 1, "one look for the manifest, and no listing of the data: {listings:?}");
    assert_eq!(data_requests(&rig, Kind::Head), [""; 0]);
}

#[test]
fn a_file_that_does_not_match_is_eio_and_is_named() {
    for with_etags in [true, false] {
        let (rig, files) = (rig::new!(), sample(1));
        if with_etags {
            published(&rig, &files, &[]);
        } else {
            store(&rig, &files);
            rig.bucket.put(MANIFEST, complete(&files).to_string());
        }
        rig.bucket.put("rev/a/b.bin", rig::data(90, 9000));
        rig.bucket.put("rev/large", rig::data(91, files["large"].len()));
        rig.bucket.delete("rev/a/c/d.bin");
        let mount = rig.mount("rev", "verify=require");
        ["a/b.bin", "large", "a/c/d.bin"].iter().for_each(|name| assert_refused(&mount, name));
        rig::assert_same(&mount.read("a.txt"), &files["a.txt"]);
    }
}

#[test]
fn a_ranged_read_is_checked_by_its_chunk() {
    let (rig, files) = (rig::new!(), Files::from([("large".into(), rig::data(1, 24 * MIB))]));
    published(&rig, &files, &[]);
    const ROTTEN: u64 = 20 * MIB as u64 + 5;
    let rot = rig.proxy.rule(|request| match request.range().filter(|range| range.contains(&ROTTEN)) {
        Some(range) => Action::edit(move |reply| reply.body[(ROTTEN - range.start) as usize] ^= 1),
        None => Action::Pass,
    });
    let mount = rig.mount("rev", "prefetch=off");
    let (file, mut bytes) = (fs::File::open(mount.join("large")).unwrap(), [0; 100]);
    file.read_exact_at(&mut bytes, 7 * MIB as u64).unwrap();
    assert_eq!(bytes, files["large"][7 * MIB..][..100]);
    assert!(rig.proxy.bytes_down() < 4 * MIB as u64);
    let refusal = file.read_exact_at(&mut bytes, ROTTEN + 500_000).unwrap_err();
    assert_eq!((refusal.raw_os_error(), rot.fired() > 0), (Some(libc::EIO), true));
}

#[test]
fn version_ids_outlive_an_overwrite() {
    let (rig, files) = (rig::new!(Bucket::versioned()), sample(1));
    published(&rig, &files, &[]);
    rig.bucket.put("rev/a.txt", "overwritten");
    rig.bucket.delete("rev/large");
    let mount = rig.mount("rev", "");
    files.iter().for_each(|(path, bytes)| rig::assert_same(&mount.read(path), bytes));
}

#[test]
fn a_revision_copied_by_another_tool_still_mounts() {
    let (rig, copy, mut files) = (rig::new!(Bucket::versioned()), rig::new!(), sample(1));
    files.insert("multipart".into(), rig::data(7, 33 * MIB));
    published(&rig, &files, &["--pack"]);
    rig.bucket.list("rev/").iter().for_each(|key| copy.bucket.put(key, rig.bucket.get(key)));
    let mount = copy.mount("rev", "verify=require");
    files.iter().for_each(|(path, bytes)| rig::assert_same(&mount.read(path), bytes));
    assert_revision_is(&copy, &files);
}

#[test]
fn a_sealed_prefix_takes_no_writes() {
    let rig = rig::new!();
    published(&rig, &sample(1), &[]);
    rig.refused_mount(&rig.url("rev"), "rw").fails(1, "sealed revision");
}

#[test]
fn a_pending_revision_is_refused_unless_asked_for() {
    let (rig, files) = (rig::new!(), sample(1));
    store(&rig, &files);
    rig.bucket.put(MANIFEST, r#"{"format": 1, "status": "pending"}"#);
    rig.refused_mount(&rig.url("rev"), "").fails(1, "allow_pending");
    rig::assert_same(&rig.mount("rev", "allow_pending").read("a/b.bin"), &files["a/b.bin"]);
}

#[test]
fn a_stored_revision_of_format_1_opens() {
    let rig = rig::new!();
    let fixture = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/revisions/format-1");
    store(&rig, &rig::files_under(fixture));
    assert_eq!(verify(&rig, fixture).ok().json()["files"], 3);
    verify(&rig, &rig.url("rev")).ok();
    let mount = rig.mount("rev", "verify=require,prefetch=all");
    assert_eq!(mount.read("labels/train.csv"), b"id,label\n1,cat\n2,dog\n");
    assert_eq!(mount.read("latest"), b"A revision of format 1.\n");
}
