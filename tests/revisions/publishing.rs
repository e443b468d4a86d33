//! `publish`, one at a time.

use std::fs;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, symlink};

use rig::{Action, Bucket, Gate, Reply, Signal};

use super::*;

#[test]
fn pending_comes_first_and_complete_last_with_every_hash() {
    let (rig, files) = (rig::new!(), sample(1));
    let outcome = published(&rig, &files, &[]);

    let writes: Vec<_> = rig.proxy.log().into_iter().filter(|r| r.kind == Kind::Put).collect();
    let writes: Vec<_> = writes.iter().filter(|r| !r.key.contains(".warmfs/")).collect();
    let status = |request: &Request| {
        serde_json::from_slice::<Value>(request.body.as_ref().unwrap()).unwrap()["status"].clone()
    };
    let (first, last) = (writes[0], writes[writes.len() - 1]);
    assert_eq!((status(first), status(last)), (json!("pending"), json!("complete")));
    for data in writes.iter().filter(|request| is_data(request)) {
        assert!(first.answered.unwrap() <= data.arrived && data.answered.unwrap() <= last.arrived);
    }

    let manifest = manifest(&rig);
    assert_eq!(manifest["format"], 1);
    assert_eq!(outcome["manifest_sha256"], rig::sha256(&rig.bucket.get(MANIFEST)));
    assert_eq!((&outcome["files"], &outcome["conditional_writes"]), (&json!(5), &json!(true)));
    let listed = manifest["files"].as_array().unwrap();
    for (listed, (path, bytes)) in listed.iter().zip(&files) {
        for field in ["path", "size", "sha256"] {
            assert_eq!(listed[field], entry(path, bytes)[field]);
        }
    }
    let chunks: Vec<_> = files["large"].chunks(MIB).map(rig::sha256).collect();
    assert_eq!(listed[4]["chunks"], json!({"size": MIB, "sha256": chunks}));
    assert_eq!(rig.bucket.list("rev/.warmfs/"), [""; 0]);
    assert_revision_is(&rig, &files);
}

#[test]
fn a_complete_revision_is_never_written_again() {
    let (rig, files) = (rig::new!(), sample(1));
    published(&rig, &files, &[]);
    rig.proxy.reset();
    publish(&rig, &directory(&rig, "other", &sample(9)), &[]).fails(1, "already a complete revision");
    seal(&rig, &[]).fails(1, "already a complete revision");
    assert!(rig.proxy.log().iter().all(|request| request.method == "GET"));
    assert_revision_is(&rig, &files);
}

#[test]
fn a_killed_run_resumes_and_trusts_no_stale_object() {
    let (rig, mut files) = (rig::new!(), sample(1));
    files.insert("multipart".into(), rig::data(7, 33 * MIB + 1));
    files.insert("unfinished".into(), rig::data(8, 33 * MIB));
    let dir = directory(&rig, "source", &files);
    let gate = Gate::closed();
    let hold = |r: &Request| r.key == "rev/unfinished" && r.kind == Kind::CompleteUpload;
    let held = rig.proxy.on(hold, Action::Hold(gate.clone()));
    let first = start_publish(&rig, &dir, &[]);
    gate.wait_for(1);
    rig::wait_until("the other files", || rig.bucket.list("rev/").len() == files.len());
    first.kill();
    held.remove();
    assert_eq!(manifest(&rig)["status"], "pending");
    assert_eq!(rig.bucket.open_uploads().len(), 1);

    // Both keep their sizes: one changed in the store, one at the source.
    rig.bucket.put("rev/a.txt", rig::data(99, 100));
    files.insert("a/b.bin".into(), rig::data(98, 9000));
    rig::write_file(format!("{dir}/a/b.bin"), &files["a/b.bin"]);
    rig.proxy.reset();
    let outcome = publish(&rig, &dir, &[]).ok().json();
    assert_eq!(outcome["uploaded_files"], 3);
    assert!(rig.proxy.bytes_up() < 34 * MIB as u64);
    let mut read_back = data_requests(&rig, Kind::Get);
    read_back.sort();
    assert_eq!(read_back, ["rev/a.txt", "rev/a/b.bin"], "a matching ETag needs no download");
    assert_eq!(rig.bucket.open_uploads(), []);
    assert_revision_is(&rig, &files);
}

#[test]
fn a_large_object_from_another_uploader_is_judged_by_its_bytes() {
    let rig = rig::new!();
    let files =
        Files::from([("right".into(), rig::data(1, 33 * MIB)), ("stale".into(), rig::data(2, 9 * MIB))]);
    rig.bucket.put("rev/right", &files["right"]);
    rig.bucket.put("rev/stale", rig::data(3, 9 * MIB));
    assert_eq!(published(&rig, &files, &[])["uploaded_bytes"], 9 * MIB);
    assert_revision_is(&rig, &files);
}

#[test]
fn an_interrupted_or_failed_run_frees_the_prefix_at_once() {
    let (rig, files) = (rig::new!(), sample(1));
    let dir = directory(&rig, "source", &files);
    let gate = Gate::closed();
    let held = rig.proxy.on(|r| r.key == "rev/a.txt", Action::HoldReply(gate.clone()));
    let first = start_publish(&rig, &dir, &[]);
    gate.wait_for(1);
    first.signal(Signal::SIGINT);
    std::thread::sleep(std::time::Duration::from_secs(2));
    gate.open();
    first.wait().fails(1, "interrupted");
    held.remove();
    assert_eq!(manifest(&rig)["holder"]["lease_seconds"], 0);

    rig.bucket.delete("rev/large");
    let denied = rig.proxy.on(|r| r.key == "rev/large", Reply::error(403, "AccessDenied"));
    publish(&rig, &dir, &[]).fails(1, "denied");
    denied.remove();
    seal(&rig, &[]).fails(1, "did not finish");
    publish(&rig, &dir, &[]).ok();
    assert_revision_is(&rig, &files);
}

#[test]
fn lost_answers_to_conditional_writes_do_not_fail_the_run() {
    let (rig, files) = (rig::new!(), sample(1));
    let says = |word: &'static str| {
        move |r: &Request| {
            r.key == MANIFEST && String::from_utf8_lossy(r.body.as_deref().unwrap_or_default()).contains(word)
        }
    };
    let rules = [
        rig.proxy.first(1, says("pending"), Action::LoseReply),
        rig.proxy.first(1, |r| r.key == "rev/a.txt", Action::LoseReply),
        rig.proxy.first(1, says("complete"), Action::LoseReply),
    ];
    published(&rig, &files, &[]);
    assert!(rules.iter().all(|rule| rule.fired() == 1));
    assert_revision_is(&rig, &files);
}

#[test]
fn a_source_that_changes_meanwhile_is_an_error() {
    let edit =
        |path: &Path| fs::File::options().write(true).open(path).unwrap().write_all_at(b"new", 0).unwrap();
    let add = |path: &Path| fs::write(path, "late").unwrap();
    let remove = |path: &Path| fs::remove_file(path).unwrap();
    for (name, change) in [("a.txt", edit as fn(&Path)), ("multipart", edit), ("new", add), ("empty", remove)]
    {
        let (rig, mut files) = (rig::new!(), sample(1));
        files.insert("multipart".into(), rig::data(7, 9 * MIB));
        let dir = directory(&rig, "source", &files);
        let gate = Gate::closed();
        let slow = |r: &Request| ["rev/a.txt", "rev/empty", "rev/multipart"].contains(&&*r.key);
        rig.proxy.on(slow, Action::Hold(gate.clone()));
        let run = start_publish(&rig, &dir, &[]);
        gate.wait_for(3);
        change(&Path::new(&dir).join(name));
        gate.open();
        run.wait().fails(1, &format!("{name} changed while it was being published"));
        assert_eq!(manifest(&rig)["status"], "pending");
        assert_eq!(rig.bucket.open_uploads(), []);
    }
}

#[test]
fn packs_are_plain_tars_and_offsets_lead_to_the_bytes() {
    let (rig, mut files) = (rig::new!(), sample(1));
    files.extend((0..18).map(|n| (format!("{}/{n}", "long".repeat(40)), rig::data(n, MIB))));
    assert_eq!(published(&rig, &files, &["--pack"])["packs"], 2);
    let manifest = manifest(&rig);
    let fetch =
        |pack: &Value| rig.bucket.get(&format!("rev/.warmfs/packs/{}.tar", pack["sha256"].as_str().unwrap()));
    let packs: Vec<_> = manifest["packs"].as_array().unwrap().iter().map(fetch).collect();
    let mut small = files.clone();
    small.retain(|_, bytes| (1..=MIB).contains(&bytes.len()));

    let mut unpacked = Files::new();
    for pack in &packs {
        for member in tar::Archive::new(&pack[..]).entries().unwrap() {
            let mut member = member.unwrap();
            let bytes = unpacked.entry(text(member.path().unwrap())).or_default();
            member.read_to_end(bytes).unwrap();
        }
    }
    assert!(unpacked == small);
    for listed in manifest["files"].as_array().unwrap() {
        let Some(bytes) = small.get(listed["path"].as_str().unwrap()) else { continue };
        let [index, offset] =
            ["index", "offset"].map(|field| listed["pack"][field].as_u64().unwrap() as usize);
        rig::assert_same(&packs[index][offset..][..bytes.len()], bytes);
    }
    assert_revision_is(&rig, &files);
}

#[test]
fn a_long_list_goes_in_parts_named_by_their_hashes() {
    let rig = rig::new!();
    let deep = vec!["n".repeat(200); 4].join("/");
    let files: Files = (0..1200).map(|n| (format!("{deep}/{n}"), rig::data(n, 10))).collect();
    published(&rig, &files, &[]);
    let manifest = manifest(&rig);
    assert_eq!((&manifest["files"], &manifest["file_count"]), (&Value::Null, &json!(1200)));
    let [key] = &rig.bucket.list("rev/.warmfs/")[..] else { panic!("expected one part") };
    let stored = rig.bucket.get(key);
    assert_eq!((key, &manifest["parts"][0]["sha256"]), (&part_key(&stored), &json!(rig::sha256(&stored))));
    let lines = String::from_utf8(zstd::decode_all(&stored[..]).unwrap()).unwrap();
    let paths = lines.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()["path"].clone());
    assert!(paths.eq(files.keys().map(|path| json!(path))));

    let mount = rig.mount("rev", "prefetch=off");
    assert_eq!(mount.list(&deep).len(), 1200);
    assert_eq!(rig.warmfs(["verify", &mount.arg(""), "--json"]).ok().json()["files"], 1200);
}

#[test]
fn inputs_are_named_by_their_manifest_hashes() {
    let rig = rig::new!();
    let dir = directory(&rig, "source", &sample(1));
    rig.bucket.put("plain/a", "a");
    publish(&rig, &dir, &["--input", &rig.url("plain")]).fails(1, "no warmfs manifest");
    assert_eq!(rig.bucket.list("rev/"), [""; 0]);
    rig.warmfs_with(["seal", &rig.url("plain")], "").ok();
    publish(&rig, &dir, &["--input", &rig.url("plain")]).ok();
    let hash = rig::sha256(&rig.bucket.get("plain/_SUCCESS.json"));
    assert_eq!(manifest(&rig)["inputs"], json!([{"source": rig.url("plain/"), "manifest_sha256": hash}]));
}

#[test]
fn lock_retains_every_version_that_the_manifest_names() {
    let (rig, files) = (rig::new!(Bucket::with_object_lock()), sample(1));
    rig.bucket.put("rev/a.txt", &files["a.txt"]);
    assert_eq!(published(&rig, &files, &["--lock", "2h", "--pack"])["uploaded_files"], 4);
    let (bucket, manifest) = (&rig.bucket, manifest(&rig));
    let now = std::time::UNIX_EPOCH.elapsed().unwrap().as_secs() as i64;
    for key in bucket.list("rev/") {
        let head = bucket.call(bucket.client.head_object().bucket(&bucket.name).key(&key).send());
        let seconds = head.object_lock_retain_until_date.expect(&key).secs() - now;
        assert!((7000..=7201).contains(&seconds), "{key} is locked for {seconds} s");
        let mut listed = manifest["files"].as_array().unwrap().iter();
        if let Some(listed) = listed.find(|listed| listed["path"] == key["rev/".len()..]) {
            assert_eq!(listed["version_id"], head.version_id.unwrap());
        }
    }

    let plain = rig::new!();
    publish(&plain, &directory(&plain, "source", &files), &["--lock", "2h"]).fails(1, "Object Lock");
    publish(&plain, "source", &["--lock", "soon"]).fails(2, "soon");
}

#[test]
fn links_empty_directories_and_odd_names_come_back_in_a_mount() {
    let rig = rig::new!();
    let names =
        ["a+b", "a b", "a%2Bb", "caf\u{e9}/\u{1f600}", "back\\slash", "new\nline", "sub/_SUCCESS.json"];
    let mut files: Files = names.iter().map(|name| (name.to_string(), name.as_bytes().to_vec())).collect();
    let dir = directory(&rig, "source", &files);
    let outside = directory(&rig, "blobs", &Files::from([("x".into(), b"outside".to_vec())]));
    fs::create_dir_all(format!("{dir}/hollow/inner")).unwrap();
    rig::write_file(format!("{dir}/sub/.warmfs/mtimes.json"), "{}");
    symlink("../a b", format!("{dir}/sub/inner")).unwrap();
    symlink("../blobs/x", format!("{dir}/outer")).unwrap();
    symlink(&outside, format!("{dir}/outer-dir")).unwrap();
    assert_eq!(publish(&rig, &dir, &["--pack"]).ok().json()["files"], names.len() + 3);
    assert_eq!(verify(&rig, &rig.url("rev")).ok().json()["files"], names.len() + 3);
    rig.warmfs_with(["verify", &dir, "--against", &rig.url("rev")], "").ok();

    let mount = rig.mount("rev", "");
    files.extend(["outer", "outer-dir/x"].map(|name| (name.into(), b"outside".to_vec())));
    let mut shown = rig::files_under(mount.path());
    shown.remove("_SUCCESS.json");
    assert_eq!(shown, files);
    assert_eq!(fs::read_link(mount.join("sub/inner")).unwrap(), Path::new("../a b"));
    assert_eq!(mount.list("hollow/inner"), [""; 0]);
    verify(&rig, &mount.arg("")).ok();
}

#[test]
fn what_a_revision_cannot_hold_is_refused_before_any_request() {
    let rig = rig::new!();
    type Make = fn(&Path) -> std::io::Result<()>;
    let cases: [(&str, Make); 7] = [
        ("not UTF-8", |dir| fs::write(dir.join(std::ffi::OsStr::from_bytes(b"caf\xe9")), "")),
        ("leads nowhere", |dir| symlink("gone", dir.join("link"))),
        ("leads back", |dir| symlink(dir, dir.join("link"))),
        ("socket", |dir| std::os::unix::net::UnixListener::bind(dir.join("s")).map(drop)),
        ("marks symlinks", |dir| fs::write(dir.join("a.warmfs-symlink"), "")),
        ("name that the manifest needs", |dir| fs::write(dir.join("_SUCCESS.json"), "{}")),
        ("nothing to publish", |_| Ok(())),
    ];
    for (number, (cause, make)) in cases.into_iter().enumerate() {
        let dir = rig.dir(&number.to_string());
        make(&dir).unwrap();
        publish(&rig, &text(dir), &[]).fails(1, cause);
    }
    publish(&rig, "no-such-directory", &[]).fails(1, "no-such-directory");
    assert_eq!(rig.proxy.log().len(), 0);
}

#[test]
fn other_peoples_objects_are_left_alone() {
    let rig = rig::new!();
    let dir = directory(&rig, "source", &sample(1));
    rig.bucket.put("rev/theirs", "x");
    publish(&rig, &dir, &[]).fails(1, "theirs");
    rig.bucket.put(MANIFEST, r#"{"rows": 5}"#);
    publish(&rig, &dir, &[]).fails(1, "not a warmfs manifest");
    seal(&rig, &[]).fails(1, "not a warmfs manifest");
    assert!(rig.proxy.log().iter().all(|request| request.method == "GET"));
}
