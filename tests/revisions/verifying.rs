//! `verify` of a prefix, a mount and a local copy.

use std::fs;

use super::*;

#[track_caller]
fn assert_differences(output: Output, missing: &[&str], changed: &[&str], extra: &[&str]) {
    let report = output.fails(1, "").json();
    let found = json!([report["ok"], report["missing"], report["changed"], report["extra"]]);
    assert_eq!(found, json!([false, missing, changed, extra]));
}

#[test]
fn a_prefix_is_read_to_the_last_byte() {
    let (rig, mut files) = (rig::new!(), sample(1));
    published(&rig, &files, &["--pack"]);
    *files.get_mut("large").unwrap().last_mut().unwrap() ^= 1;
    rig.bucket.put("rev/large", &files["large"]);
    rig.bucket.put("rev/a.txt", "shorter");
    rig.bucket.put("rev/a/b.bin", &files["a/b.bin"]);
    rig.bucket.put("rev/z/new", "x");
    rig.bucket.delete("rev/a/c/d.bin");
    let pack = &rig.bucket.list("rev/.warmfs/packs/")[0];
    rig.bucket.delete(pack);
    let missing = [&pack["rev/".len()..], "a/c/d.bin"];
    assert_differences(verify(&rig, &rig.url("rev")), &missing, &["a.txt", "large"], &["z/new"]);
    let shown = rig.warmfs_with(["verify", &rig.url("rev")], "").stdout;
    assert!(shown.contains("missing a/c/d.bin\nchanged a.txt\nchanged large\nextra   z/new\n"), "{shown}");
}

#[test]
fn a_local_copy_needs_no_store() {
    let (rig, files) = (rig::new!(), sample(1));
    published(&rig, &files, &[]);
    let copy = directory(&rig, "copy", &rig.bucket.files("rev"));
    rig.proxy.reset();
    verify(&rig, &copy).ok();
    fs::write(format!("{copy}/a.txt"), rig::data(77, 100)).unwrap();
    fs::remove_file(format!("{copy}/large")).unwrap();
    fs::remove_file(format!("{copy}/empty")).unwrap();
    rig::write_file(format!("{copy}/empty/inside"), "x");
    std::os::unix::fs::symlink("nowhere", format!("{copy}/link")).unwrap();
    assert_differences(verify(&rig, &copy), &["large"], &["a.txt", "empty"], &["empty/inside", "link"]);
    assert_eq!(rig.proxy.log().len(), 0);
}

#[test]
fn a_mount_is_checked_through_its_files() {
    let (rig, files) = (rig::new!(), sample(1));
    published(&rig, &files, &[]);
    rig.bucket.put("rev/a.txt", rig::data(77, 100));
    let mount = rig.mount("rev", "");
    // The endpoint comes from the mount.
    rig.set_env("AWS_ENDPOINT_URL", format!("http://127.0.0.1:{}", rig::free_port()));
    assert_differences(rig.warmfs(["verify", &mount.arg(""), "--json"]), &[], &["a.txt"], &[]);
}

#[test]
fn only_a_complete_manifest_can_be_verified_against() {
    let rig = rig::new!();
    store(&rig, &sample(1));
    verify(&rig, &rig.url("rev")).fails(1, "no warmfs manifest");
    verify(&rig, &directory(&rig, "copy", &sample(1))).fails(1, "--against");
    rig.bucket.put(MANIFEST, r#"{"format": 1, "status": "pending"}"#);
    verify(&rig, &rig.url("rev")).fails(1, "pending");
    verify(&rig, "https://bucket/rev").fails(2, "s3://");
}
