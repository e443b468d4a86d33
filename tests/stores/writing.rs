//! Uploads that fail halfway, or succeed without saying so.

use rig::{Action, Gate, Reply};

use crate::*;

#[test]
fn each_step_of_an_upload_is_tried_again_and_nothing_stays_open() {
    let rig = rig::new!();
    let mount = rig.mount("out", "rw");
    let at = |kind| move |request: &Request| request.kind == kind && is_upload(request);
    let mut rules = Vec::new();
    for kind in [Kind::Put, Kind::CreateUpload, Kind::UploadPart, Kind::CompleteUpload] {
        for fault in [Reply::slow_down().into(), Action::Reset, Action::LoseReply] {
            rules.push(rig.proxy.first(1, at(kind), fault));
        }
    }
    save(&rig, &mount, "small", 1000);
    save(&rig, &mount, "large", LARGE);
    assert!(rules.iter().all(|rule| rule.fired() == 1));
    assert!(rig.bucket.open_uploads().is_empty());
    // A completion whose answer was lost doesn't make the file go up again.
    assert_eq!(rig.proxy.count(Kind::UploadPart), 3 + 3);
}

#[test]
fn an_error_inside_a_200_is_an_error() {
    let rig = rig::new!();
    let mount = rig.mount("out", "rw");
    let late_error = || Reply::error(200, "InternalError");
    let unfinished = Reply::new(200, "<CopyObjectResult></CopyObjectResult>");
    let rules = [
        rig.proxy.first(1, |r| r.kind == Kind::CompleteUpload, late_error()),
        rig.proxy.first(1, |r| r.kind == Kind::Copy, late_error()),
        rig.proxy.first(1, |r| r.kind == Kind::Copy, unfinished),
        rig.proxy.first(1, |r| r.kind == Kind::Put && r.key == "out/small", late_error()),
    ];
    let small = save(&rig, &mount, "small", 1000);
    let bytes = save(&rig, &mount, "old", LARGE);
    std::fs::rename(mount.join("old"), mount.join("new")).unwrap();
    mount.sync().ok();
    assert!(rig.bucket.files("out") == [("new".to_owned(), bytes), ("small".to_owned(), small)].into());
    assert!(rules.iter().all(|rule| rule.fired() == 1));
}

#[test]
fn a_small_file_goes_past_the_sdk_with_the_headers_that_it_would_send() {
    for checksum in ["md5", "crc32"] {
        let rig = rig::new!();
        let mount =
            rig.mount("out", &format!("rw,storage_class=REDUCED_REDUNDANCY,upload_checksum={checksum}"));
        for extension in ["json", "unknown"] {
            let [lean, general] = [1000, MIB].map(|len| {
                let name = format!("a +%é{len}.{extension}");
                save(&rig, &mount, &name, len);
                rig.proxy.requests(Kind::Put).into_iter().rfind(|put| put.key.ends_with(&name)).unwrap()
            });
            let is_lean = |put: &Request| put.header("user-agent").unwrap().starts_with("warmfs/");
            assert!(is_lean(&lean) && !is_lean(&general));
            for name in ["content-type", "if-none-match", "x-amz-content-sha256", "x-amz-storage-class"] {
                assert_eq!(lean.header(name), general.header(name), "{name}");
            }
            let name = if checksum == "md5" { "content-md5" } else { "x-amz-checksum-crc32" };
            assert!(lean.header(name).is_some() && lean.header("authorization").unwrap().contains(name));
        }
    }
}

#[test]
fn a_conditional_put_is_not_beaten_by_its_own_first_try() {
    let rig = rig::new!();
    let dir = rig.dir("source");
    rig::write_file(dir.join("file"), "bytes");
    let lose = |header| {
        let conditional =
            move |r: &Request| r.key == "rev/_SUCCESS.json" && r.writes() && r.header(header).is_some();
        rig.proxy.first(1, conditional, Action::LoseReply)
    };
    let rules = [lose("if-none-match"), lose("if-match")];
    rig.warmfs_with(["publish", dir.to_str().unwrap(), &rig.url("rev")], "").ok();
    assert!(rules.iter().all(|rule| rule.fired() == 1));
    assert_eq!(rig.mount("rev", "").read("file"), b"bytes");
}

#[test]
fn a_refused_part_is_reported_and_its_upload_aborted() {
    let rig = rig::new!();
    let mount = rig.mount("out", "rw");
    rig.proxy.on(|r| r.query("partNumber").as_deref() == Some("3"), Reply::error(403, "AccessDenied"));
    mount.write("file", rig::data(1, LARGE));
    mount.sync().fails(1, "AccessDenied");
    rig::wait_until("the abort", || rig.bucket.open_uploads().is_empty());
    assert!(!rig.bucket.exists("out/file"));
}

#[test]
fn a_small_file_does_not_wait_for_the_parts_of_a_large_one() {
    let rig = rig::new!();
    let mount = rig.mount("out", "rw");
    let gate = Gate::closed();
    rig.proxy.on(|r| r.kind == Kind::UploadPart, Action::Hold(gate.clone()));
    // One part more than the window starts with.
    mount.write("large", vec![1; 17 * 8 * MIB]);
    gate.wait_for(16);
    mount.write("small", "bytes");
    rig::wait_until("the small file", || rig.bucket.exists("out/small"));
    assert_eq!(rig.proxy.count(Kind::UploadPart), 16);
    gate.open();
    mount.unmount();
}

#[test]
fn the_parts_of_an_older_upload_go_first() {
    let rig = rig::new!();
    let mount = rig.mount("out", "rw,ram_cache=32M");
    let [older, younger] = ["out/older", "out/younger"].map(|key| {
        let gate = Gate::closed();
        rig.proxy.on(move |r| r.kind == Kind::UploadPart && r.key == key, Action::Hold(gate.clone()));
        gate
    });
    mount.write("older", rig::data(1, 128 * MIB));
    older.wait_for(5);
    mount.write("younger", rig::data(2, 64 * MIB));
    rig::wait_until("the second upload", || rig.bucket.open_uploads().len() == 2);
    older.open();
    // Had the younger upload's parts taken every slot, this would never end.
    rig::wait_until("the older file", || rig.bucket.sizes("out/older").len() == 1);
    younger.open();
    mount.unmount();
}

#[test]
fn storage_class_and_encryption_go_with_every_new_object() {
    let rig = rig::new!();
    rig.bucket.allow_anonymous(&["s3:*"]);
    rig.set_env("WARMFS_COPY_LIMIT", (9 * MIB).to_string());
    // MinIO refuses encryption without a key service.
    rig.proxy.on(Request::writes, Action::Ignore("x-amz-server-side-encryption"));
    let mount = rig.mount("out", "rw,storage_class=REDUCED_REDUNDANCY,sse=AES256");
    for (name, len) in [("small", 1000), ("large", LARGE)] {
        save(&rig, &mount, "old", len);
        std::fs::rename(mount.join("old"), mount.join(name)).unwrap();
        mount.sync().ok();
        let head = rig.bucket.client.head_object().bucket(&rig.bucket.name).key(format!("out/{name}"));
        assert_eq!(rig.bucket.call(head.send()).storage_class.unwrap().as_str(), "REDUCED_REDUNDANCY");
    }
    for kind in [Kind::Put, Kind::Copy, Kind::CreateUpload] {
        let requests = rig.proxy.requests(kind);
        assert!(!requests.is_empty());
        assert!(requests.iter().all(|r| r.header("x-amz-server-side-encryption") == Some("AES256")));
    }
}

#[test]
fn storage_options_that_the_store_refuses_stop_the_mount() {
    let rig = rig::new!();
    rig.refused_mount(&rig.url("out"), "rw,storage_class=GLACIER_IR").fails(1, "storage_class");
    rig.refused_mount(&rig.url("out"), "rw,sse_kms_key=some-key").fails(1, "KMS");
    let put = rig.proxy.requests(Kind::Put).pop().unwrap();
    assert_eq!(put.header("x-amz-server-side-encryption"), Some("aws:kms"));
    assert_eq!(put.header("x-amz-server-side-encryption-aws-kms-key-id"), Some("some-key"));
}
