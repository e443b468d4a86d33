//! Each kind of request, with no faults. `scripts/stores.sh` runs these on every real store.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::FileExt;

use rig::{Action, Gate, Kind, MIB, assert_same};

use crate::*;

const ODD_NAMES: [&str; 8] =
    ["a b", "a+b", "a%2Bb", "a&b=c?d#e", "caf\u{e9} \u{1f600}", "<tag>'\"", "back\u{8}space", "x~y*z"];

#[test]
fn ranges_of_a_large_object_are_right() {
    let bytes = rig::data(1, LARGE);
    let rig = rig_with(&bytes);
    let mount = rig.mount("data", "prefetch=off");
    let file = fs::File::open(mount.join("file")).unwrap();
    for offset in [LARGE - 1000, 5 * MIB - 500, 0] {
        let mut read = [0; 1000];
        file.read_exact_at(&mut read, offset as u64).unwrap();
        assert_same(&read, &bytes[offset..][..1000]);
    }
    assert_same(&mount.read("file"), &bytes);
}

#[test]
fn a_listing_of_several_pages_is_whole() {
    let rig = rig::new!();
    let names = put_small_files(&rig, 2100);
    rig.bucket.put("data/sub/dir/file", "deep");
    let mount = rig.mount("data", "prefetch=off");
    assert_eq!(mount.list(""), [names, vec!["sub".to_owned()]].concat());
    assert_eq!(mount.read("sub/dir/file"), b"deep");
}

#[test]
fn odd_names_are_written_renamed_listed_and_read() {
    let rig = rig::new!();
    let mount = rig.mount("out", "rw");
    ODD_NAMES.iter().for_each(|name| mount.write(&format!("from/{name}"), name));
    mount.sync().ok();
    fs::rename(mount.join("from"), mount.join("to +%")).unwrap();
    mount.unmount();
    let expected: BTreeMap<_, _> =
        ODD_NAMES.map(|name| (format!("to +%/{name}"), name.as_bytes().to_vec())).into();
    assert_eq!(rig::files_under(rig.node().mount("out", "").path()), expected);
}

#[test]
fn files_of_each_size_are_stored_renamed_and_deleted() {
    let rig = rig::new!();
    rig.set_env("WARMFS_COPY_LIMIT", (9 * MIB).to_string());
    let mount = rig.mount("out", "rw");
    for len in [0, 1, 8 * MIB, LARGE] {
        let bytes = save(&rig, &mount, "old", len);
        fs::rename(mount.join("old"), mount.join("new")).unwrap();
        mount.sync().ok();
        assert_eq!(rig.bucket.files("out"), [("new".to_owned(), bytes.clone())].into());
        assert_same(&rig.node().mount("out", "").read("new"), &bytes);
        fs::remove_file(mount.join("new")).unwrap();
    }
    mount.unmount();
    assert!(rig.bucket.files("out").is_empty() && rig.bucket.open_uploads().is_empty());
    assert_eq!((rig.proxy.count(Kind::UploadPart), rig.proxy.count(Kind::CopyPart)), (3, 3));
}

#[test]
fn crc_checksums_are_taken() {
    let rig = rig::new!();
    let mount = rig.mount("out", "rw,upload_checksum=crc32");
    save(&rig, &mount, "small", 1000);
    save(&rig, &mount, "large", LARGE);
    for request in rig.proxy.log().iter().filter(|r| matches!(r.kind, Kind::Put | Kind::UploadPart)) {
        assert!(request.header("x-amz-checksum-crc32").is_some() && request.header("content-md5").is_none());
    }
}

#[test]
fn a_replaced_object_is_stale() {
    let rig = rig_with(b"old bytes");
    let mount = rig.mount("data", "prefetch=off");
    let file = fs::File::open(mount.join("file")).unwrap();
    rig.bucket.put("data/file", "new bytes");
    assert_eq!(file.read_at(&mut [0; 9], 0).unwrap_err().raw_os_error(), Some(libc::ESTALE));
    assert_logged(&mount, "replaced");
}

#[test]
fn recovery_leaves_only_other_peoples_uploads_open() {
    let rig = rig::new!();
    let theirs = rig.bucket.start_upload("out/theirs");
    let gate = Gate::closed();
    let held = rig.proxy.on(|r| r.query("partNumber").as_deref() == Some("2"), Action::Hold(gate.clone()));
    let mount = rig.mount("out", "rw");
    let bytes = rig::data(1, LARGE);
    mount.write("file", &bytes);
    gate.wait_for(1);
    mount.kill();
    held.remove();
    rig.warmfs_with(["recover"], "").ok();
    assert_same(&rig.bucket.get("out/file"), &bytes);
    assert_eq!(
        rig.bucket.open_uploads().into_iter().map(|upload| upload.id).collect::<Vec<_>>(),
        [theirs.id]
    );
}

#[test]
fn a_packed_revision_is_published_verified_and_mounted() {
    let rig = rig::new!();
    let dir = rig.dir("source");
    (0..50).for_each(|seed| rig::write_file(dir.join(format!("small/{seed}")), rig::data(seed, 3000)));
    rig::write_file(dir.join("large"), rig::data(99, LARGE));
    rig.warmfs_with(["publish", dir.to_str().unwrap(), &rig.url("rev"), "--pack"], "").ok();
    rig.warmfs_with(["verify", &rig.url("rev")], "").ok();
    let mut mounted = rig::files_under(rig.mount("rev", "verify=require").path());
    mounted.remove("_SUCCESS.json");
    assert!(mounted == rig::files_under(&dir));
}

#[test]
fn the_region_is_found_when_none_is_given() {
    let rig = rig_with(b"bytes");
    rig.unset_env("AWS_REGION");
    assert_eq!(rig.mount("data", "").read("file"), b"bytes");
}

#[test]
fn a_wrong_bucket_or_key_is_named() {
    let rig = rig_with(b"bytes");
    rig.refused_mount("s3://no-such-bucket/data", "").fails(1, "no bucket no-such-bucket");
    rig.set_env("AWS_SECRET_ACCESS_KEY", "a-wrong-secret");
    let refusal = rig.refused_mount(&rig.url("data"), "").fails(1, "check the credentials");
    assert!(!refusal.stderr.contains("a-wrong-secret"));
}
