//! Revisions mounted from above and from below.

use std::fs;

use rig::{Action, Gate, Mount, Reply};

use super::mounting::assert_refused;
use super::*;

const PENDING: &str = r#"{"format": 1, "status": "pending"}"#;

fn read_all(mount: &Mount, dir: &str) -> Files {
    let mut found = rig::files_under(mount.join(dir));
    found.remove("_SUCCESS.json");
    found
}

fn notices(mount: &Mount) -> String {
    mount.status()["mounts"][0]["notices"].to_string()
}

#[test]
fn an_altered_object_is_refused_and_an_added_one_is_hidden() {
    let (rig, files) = (rig::new!(), sample(1));
    published(&rig, &files, &[]);
    rig.bucket.put_many([
        ("rev/a/b.bin", rig::data(90, 9000)),
        ("rev/a/intruder", vec![1]),
        ("plain", vec![2]),
    ]);
    let views = ["", "rw", "overlay", "consistency=open"].map(|options| ("", options, "rev/a/"));
    for (prefix, options, a) in
        views.into_iter().chain([("rev/a", "verify=require", ""), ("rev/a", "overlay", "")])
    {
        let mount = rig.node().mount(prefix, options);
        assert_eq!(mount.read(&format!("{a}c/d.bin")), files["a/c/d.bin"]);
        assert_refused(&mount, &format!("{a}b.bin"));
        assert_eq!(mount.list(a), ["b.bin", "c"]);
        assert_eq!(fs::canonicalize(mount.join(format!("{a}c/.."))).unwrap(), mount.join(a));
        assert_eq!(notices(&mount), "[]");
    }
}

#[test]
fn packs_serve_a_prefetch_at_any_depth() {
    let (rig, files) = (rig::new!(), numbered(1, 700));
    published(&rig, &files, &["--pack"]);
    for (prefix, dir, count) in [("", "rev", 700), ("rev/d3", "", 100)] {
        let node = rig.node();
        let mount = node.mount(prefix, "prefetch=off");
        node.warmfs(["prefetch", &mount.arg("")]).ok();
        let found = read_all(&mount, dir);
        let lead = prefix.strip_prefix("rev/").map(|dir| format!("{dir}/")).unwrap_or_default();
        assert!(
            found.len() == count
                && found.iter().all(|(path, bytes)| files[&format!("{lead}{path}")] == *bytes)
        );
        assert_eq!(data_requests(&node, Kind::Get), [""; 0]);
    }
}

#[test]
fn a_directory_of_a_revision_has_its_hash_and_takes_no_writes() {
    let rig = rig::new!();
    let hash = published(&rig, &sample(1), &[])["manifest_sha256"].as_str().unwrap().to_owned();
    let status = rig.mount("rev/a/c", &format!("revision={hash}")).status()["mounts"][0].clone();
    assert_eq!(
        (&status["revision"]["manifest_sha256"], &status["index"]["files"]),
        (&json!(hash), &json!(1))
    );
    assert_eq!(status["revision"]["above"], rig.url("rev/"));
    for prefix in ["rev/a", "rev/new/dir"] {
        rig.refused_mount(&rig.url(prefix), "rw").fails(1, "rev/ is a sealed revision");
    }
    rig.bucket.put("rev/extra/file", "x");
    let extra = rig.mount("rev/extra", "");
    assert_eq!(extra.read("file"), b"x");
    assert!(notices(&extra).contains("whose manifest doesn't list it"));
}

#[test]
fn nothing_in_a_revision_can_be_changed_from_above() {
    let (rig, files) = (rig::new!(), sample(1));
    let dir = directory(&rig, "source", &files);
    rig.warmfs_with(["publish", &dir, &rig.url("lib/set/rev")], "").ok();
    let mount = rig.mount("lib", "rw");
    mount.write("set/free", "free");
    let at = |path: &str| mount.join("set").join(path);
    let attempts = [
        fs::rename(mount.join("set"), mount.join("moved")),
        fs::rename(at("rev"), at("moved")),
        fs::rename(at("rev/a.txt"), at("out")),
        fs::rename(at("free"), at("rev/a/in")),
        fs::write(at("rev/a.txt"), "over"),
        fs::write(at("rev/a/c/new"), "new"),
        fs::File::options().append(true).open(at("rev/large")).map(drop),
        fs::File::open(at("rev/large")).unwrap().set_modified(std::time::UNIX_EPOCH),
        fs::remove_file(at("rev/_SUCCESS.json")),
        fs::remove_dir_all(at("rev/a")),
        fs::create_dir(at("rev/dir")),
        std::os::unix::fs::symlink("a.txt", at("rev/link")),
    ];
    for (number, attempt) in attempts.into_iter().enumerate() {
        assert_eq!(attempt.map_err(|error| error.raw_os_error()), Err(Some(libc::EROFS)), "attempt {number}");
    }
    mount.unmount();
    verify(&rig, &rig.url("lib/set/rev")).ok();
    assert_eq!(rig.bucket.get("lib/set/free"), b"free");

    let overlay = rig.mount("lib", "overlay");
    overlay.write("set/rev/a.txt", "mine");
    assert_eq!(overlay.read("set/rev/a.txt"), b"mine");
}

#[test]
fn a_revision_can_be_copied_in_through_a_mount_manifest_first() {
    let (rig, files) = (rig::new!(), sample(1));
    let mount = rig.mount("", "rw,metadata_ttl=0s");
    fs::create_dir(mount.join("rev")).unwrap();
    mount.write(MANIFEST, complete(&files).to_string());
    mount.sync().ok();
    assert_eq!(mount.list("rev"), ["_SUCCESS.json"]);
    files.iter().for_each(|(path, bytes)| rig::write_file(mount.join("rev").join(path), bytes));
    mount.unmount();
    assert_revision_is(&rig, &files);
}

#[test]
fn a_pending_revision_shows_nothing_until_it_is_complete() {
    let (rig, files) = (rig::new!(), sample(1));
    store(&rig, &files);
    rig.bucket.put(MANIFEST, PENDING);
    rig.refused_mount(&rig.url("rev/a"), "").fails(1, "allow_pending");
    assert_eq!(rig.mount("rev/a", "allow_pending").list(""), ["b.bin", "c"]);
    assert!(read_all(&rig.mount("", "allow_pending"), "rev") == files);

    let (snapshot, writer) = (rig.mount("", ""), rig.mount("", "rw,metadata_ttl=100ms"));
    for mount in [&snapshot, &writer] {
        assert!(!mount.join("rev/a/b.bin").exists() && mount.list("rev").is_empty());
        assert!(notices(mount).contains("pending"));
    }
    assert_eq!(fs::write(writer.join("rev/a.txt"), "x").unwrap_err().raw_os_error(), Some(libc::EROFS));
    rig.bucket.put(MANIFEST, complete(&files).to_string());
    rig.warmfs(["refresh", &snapshot.arg("")]).ok();
    assert!(read_all(&snapshot, "rev") == files);
    rig::wait_until("the revision to show", || writer.join("rev/a/b.bin").exists());
    assert!(read_all(&writer, "rev") == files);
}

#[test]
fn a_mount_follows_a_directory_that_is_sealed_and_then_replaced() {
    let (rig, files, other) = (rig::new!(), sample(1), numbered(50, 9));
    store(&rig, &files);
    let mount = rig.mount("", "prefetch=off");
    assert_eq!(mount.list("rev/a"), ["b.bin", "c"]);
    seal(&rig, &[]).ok();
    rig.bucket.put("rev/a/b.bin", rig::data(90, 9000));
    rig.warmfs(["refresh", &mount.arg("")]).ok();
    assert_refused(&mount, "rev/a/b.bin");
    rig.bucket.delete_all("rev/");
    published(&rig, &other, &[]);
    rig.warmfs(["refresh", &mount.arg("rev")]).ok();
    assert!(read_all(&mount, "rev") == other);
}

#[test]
fn a_manifest_that_cannot_be_used_leaves_plain_files_and_a_notice() {
    let rig = rig::new!();
    rig.bucket.put_many([
        ("lib/newer/_SUCCESS.json", r#"{"format": 7, "status": "complete"}"#),
        ("lib/newer/file", "1"),
        ("lib/foreign/_SUCCESS.json", r#"{"rows": 5}"#),
        ("lib/foreign/file", "2"),
    ]);
    let mount = rig.mount("lib", "rw");
    assert_eq!([mount.read("newer/file"), mount.read("foreign/file")], [b"1", b"2"]);
    fs::remove_dir_all(mount.join("foreign")).unwrap();
    let notices = notices(&mount);
    assert!(notices.contains("lib/newer/ is checked") && !notices.contains("foreign"), "{notices}");
}

#[test]
fn the_first_page_of_a_plain_prefix_does_not_wait_for_the_look_above() {
    let (rig, gate) = (rig::new!(), Gate::closed());
    rig.bucket.put("plain/set/file", "x");
    let lists = |prefix: &'static str| move |r: &Request| r.query("prefix").as_deref() == Some(prefix);
    let look = rig.proxy.on(lists("plain/_SUCCESS.json"), Action::Hold(gate.clone()));
    std::thread::scope(|scope| {
        let mount = scope.spawn(|| rig.mount("plain/set", ""));
        rig::wait_until("the first page", || rig.proxy.log().iter().any(|it| lists("plain/set/")(it)));
        gate.wait_for(1);
        assert!(!mount.is_finished());
        gate.open();
        assert_eq!(mount.join().unwrap().read("file"), b"x");
    });
    assert_eq!(look.fired(), 1);
}

#[test]
fn a_policy_that_forbids_looking_above_still_mounts_and_says_so() {
    let (rig, files) = (rig::new!(), sample(1));
    published(&rig, &files, &[]);
    let is_outside = |r: &Request| !r.query("prefix").unwrap_or(r.key.clone()).starts_with("rev/a/");
    rig.proxy.on(is_outside, Reply::error(403, "AccessDenied"));
    let mount = rig.mount("rev/a", "");
    assert_eq!(mount.read("b.bin"), files["a/b.bin"]);
    assert!(rig.warmfs(["status", &mount.arg("")]).ok().stdout.contains("rev/a/ is checked"));
    rig.refused_mount(&rig.url("rev/a"), "verify=require").fails(1, "verify=require");
}

#[test]
fn a_failed_read_of_a_manifest_is_an_error_and_is_tried_again() {
    let (rig, files) = (rig::new!(), sample(1));
    published(&rig, &files, &[]);
    let mount = rig.mount("", "timeout=1s");
    let outage = rig.proxy.on(|request| request.key == MANIFEST, Reply::error(500, "InternalError"));
    assert_eq!(fs::read(mount.join("rev/a.txt")).unwrap_err().raw_os_error(), Some(libc::EIO));
    outage.remove();
    rig::wait_until("the store to be tried again", || mount.join("rev/a.txt").exists());
    assert!(read_all(&mount, "rev") == files);
}

#[test]
fn an_archive_in_a_revision_below_shows_by_its_path_in_the_mount() {
    let rig = rig::new!();
    let mut tar = tar::Builder::new(Vec::new());
    let mut header = tar::Header::new_gnu();
    header.set_size(6);
    tar.append_data(&mut header, "x/member", &b"inside"[..]).unwrap();
    published(&rig, &Files::from([("a/shard.tar".into(), tar.into_inner().unwrap())]), &[]);
    assert_eq!(rig.mount("", "archives=rev/a/*.tar").read("rev/a/shard.tar/x/member"), b"inside");
    assert_eq!(rig.mount("rev/a", "archives=*.tar").read("shard.tar/x/member"), b"inside");
}

#[test]
fn a_pinned_revision_mounts_while_the_store_is_down_but_not_when_it_says_no() {
    let (rig, files) = (rig::new!(), sample(1));
    published(&rig, &files, &[]);
    let mount = rig.mount("rev", "");
    rig.warmfs(["prefetch", "--pin", &mount.arg("")]).ok();
    mount.unmount();

    rig.proxy.set_down(true);
    let (whole, part) = (rig.mount("rev", "timeout=1s"), rig.mount("rev/a", "timeout=1s"));
    assert!(read_all(&whole, "") == files && part.read("c/d.bin") == files["a/c/d.bin"]);
    assert!(notices(&whole).contains("only cached files can be read"));
    rig.refused_mount(&rig.url("other"), "timeout=1s").fails(1, "check the endpoint");

    rig.proxy.set_down(false);
    rig.proxy.on(|_| true, Reply::error(403, "AccessDenied"));
    rig.refused_mount(&rig.url("rev"), "").fails(1, "denied");
}
