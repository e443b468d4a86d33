//! Links, holes, types, and what a fast path must not change.

use std::fs::File;
use std::io::{ErrorKind, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};

use rig::{Action, GIB, Gate, MIB, Request};

use super::*;

#[test]
fn a_link_is_a_copy_that_replaces_nothing() {
    for options in FAST_PATHS {
        let rig = rig::new!();
        let large = rig::data(1, 5 * MIB);
        rig.bucket.put("out/stored", &large);
        let mount = rig.mount("out", options);
        let mut open = File::create(mount.join("staged")).unwrap();
        open.write_all(b"commit").unwrap();
        let link =
            |from: &str, to: &str| fs::hard_link(mount.join(from), mount.join(to)).map_err(|it| it.kind());
        assert_eq!([link("staged", "1"), link("stored", "2")], [Ok(()); 2]);
        assert_eq!([link("stored", "1"), link("staged", "stored")], [Err(ErrorKind::AlreadyExists); 2]);
        let inode = |name| fs::metadata(mount.join(name)).unwrap().ino();
        assert_eq!([inode("2"), inode("2")].map(|it| it == inode("stored")), [true, false]);
        open.write_all(b" and more").unwrap();
        drop(open);
        shell(&rig, &mount, "rm staged stored; ln -s 1 soft; ln -P soft also");
        let mount = mount.remount();
        assert_eq!((mount.read("1"), mount.read("also")), (b"commit".into(), b"commit".into()));
        rig::assert_same(&rig.bucket.get("out/2"), &large);
    }
}

#[test]
fn of_two_nodes_that_commit_by_link_one_is_told_that_it_lost() {
    let (rig, gate) = (rig::new!(), Gate::closed());
    let mount = rig.mount("out", "rw,metadata_ttl=1h");
    mount.write("_delta_log/staged", "ours");
    let commit = |name| fs::hard_link(mount.join("_delta_log/staged"), mount.join("_delta_log").join(name));
    rig.bucket.put("out/_delta_log/1.json", "theirs");
    assert_eq!(commit("1.json").unwrap_err().kind(), ErrorKind::AlreadyExists);

    rig.proxy.on(|r: &Request| r.writes() && r.key.ends_with("2.json"), Action::Hold(gate.clone()));
    commit("2.json").unwrap();
    rig.bucket.put("out/_delta_log/2.json", "theirs");
    gate.open();
    mount.sync().fails(1, "2.json was changed in the store by another writer");
    assert_eq!(rig.bucket.get("out/_delta_log/2.json"), b"theirs");
}

#[test]
fn a_writer_and_a_reader_of_a_large_file_share_its_inode_bytes_and_locks() {
    for (options, is_stored) in
        FAST_PATHS.into_iter().chain(["overlay"]).flat_map(|it| [(it, true), (it, false)])
    {
        let rig = rig::new!();
        rig.bucket.put("out/db", rig::data(1, 20 * MIB));
        let mount = rig.mount("out", options);
        if !is_stored {
            mount.write("db", rig::data(1, 20 * MIB));
        }
        mount.read("db");
        rig.warmfs(["prefetch", &mount.arg("")]).ok();
        let reader = File::open(mount.join("db")).unwrap();
        reader.lock_shared().unwrap();
        let writer = File::options().read(true).write(true).open(mount.join("db")).unwrap();
        assert_eq!(writer.metadata().unwrap().ino(), reader.metadata().unwrap().ino(), "{options}");
        assert!(writer.try_lock().is_err());
        writer.write_all_at(b"new", 5).unwrap();
        let mut seen = [0; 3];
        reader.read_exact_at(&mut seen, 5).unwrap();
        assert_eq!(&seen, b"new");
    }
}

#[test]
fn a_reader_that_came_during_a_write_sees_the_next_one() {
    for options in FAST_PATHS {
        let rig = rig::new!();
        let mount = rig.mount("out", options);
        let mut first = File::create(mount.join("db")).unwrap();
        first.write_all(&rig::data(1, 20 * MIB)).unwrap();
        let reader = File::open(mount.join("db")).unwrap();
        drop(first);
        mount.sync().ok();
        File::options().write(true).open(mount.join("db")).unwrap().write_all(b"new").unwrap();
        let mut seen = [0; 3];
        reader.read_exact_at(&mut seen, 0).unwrap();
        assert_eq!(&seen, b"new", "{options}");
        mount.sync().ok();
        assert_eq!(&rig.bucket.get("out/db")[..3], b"new");
    }
}

#[test]
fn o_direct_needs_no_alignment_on_any_path() {
    for options in FAST_PATHS {
        let rig = rig::new!();
        let (mount, bytes) = (rig.mount("out", options), rig::data(1, 2 * MIB + 77));
        mount.write("in", &bytes);
        shell(&rig, &mount, "dd if=in of=copy bs=1M oflag=direct iflag=direct");
        let direct = |mount: &Mount, name, write| {
            File::options()
                .read(true)
                .write(write)
                .custom_flags(libc::O_DIRECT)
                .open(mount.join(name))
                .unwrap()
        };
        let plain = File::create(mount.join("joined")).unwrap();
        direct(&mount, "joined", true).write_all_at(b"odd", 1).unwrap();
        drop(plain);
        let (mount, mut seen) = (mount.remount_with("prefetch=all"), [0; 3]);
        assert_eq!(mount.read("joined"), b"\0odd");
        direct(&mount, "copy", false).read_exact_at(&mut seen, 1).unwrap();
        assert_eq!(seen, bytes[1..4]);
        rig::assert_same(&mount.read("copy"), &bytes);
    }
}

#[test]
fn holes_take_no_room_in_the_spool() {
    for options in FAST_PATHS {
        let rig = rig::new!();
        let mount = rig.mount("out", &format!("{options},spool_size=8M"));
        let file = File::create(mount.join("sparse")).unwrap();
        file.set_len(GIB as u64).unwrap();
        file.write_all_at(b"middle", GIB as u64 / 2).unwrap();
        fs::hard_link(mount.join("sparse"), mount.join("copy")).unwrap();
        let mut seen = [1; 8];
        File::open(mount.join("copy")).unwrap().read_exact_at(&mut seen, GIB as u64 / 2 - 1).unwrap();
        assert_eq!(&seen, b"\0middle\0");
        assert!(mount.status()["mounts"][0]["uploads"]["spool_bytes"].as_u64().unwrap() < 1 << 20);
        fs::remove_file(mount.join("copy")).unwrap();
        file.set_len(20 * MIB as u64).unwrap();
        drop(file);
        mount.sync().ok();
        rig::assert_same(&rig.bucket.get("out/sparse"), &vec![0; 20 * MIB]);
    }
}

#[test]
fn an_object_gets_a_type_from_its_name_and_keeps_its_labels_through_edits_and_renames() {
    let rig = rig::new!();
    let (bucket, large) = (&rig.bucket, rig::data(1, 9 * MIB));
    for (key, bytes) in
        [("out/small", &large[..5]), ("out/large", &large), ("out/moved", &large), ("out/new.css", b"a")]
    {
        let request = bucket.client.put_object().bucket(&bucket.name).key(key).body(bytes.to_vec().into());
        bucket
            .call(request.content_type("text/x-own").cache_control("no-cache").metadata("by", "them").send());
    }
    let mount = rig.mount("out", "rw,copy_limit=6M");
    for (name, bytes) in
        [("page.HTML", &large[..5]), ("large.png", &large), (".tmp1", &large[..5]), ("new.css", b"b")]
    {
        mount.write(name, bytes);
    }
    mount.sync().ok();
    shell(&rig, &mount, "echo >> small; echo >> large; mv moved elsewhere; mv .tmp1 config.json");
    mount.sync().ok();
    let labels = |name: &str| {
        let head =
            bucket.call(bucket.client.head_object().bucket(&bucket.name).key(format!("out/{name}")).send());
        let is_kept =
            head.metadata().is_some_and(|it| it.contains_key("by")) && head.cache_control().is_some();
        (head.content_type.unwrap(), is_kept)
    };
    assert_eq!(
        ["small", "large", "elsewhere"].map(labels),
        ["text/x-own"; 3].map(|it| (it.to_owned(), true))
    );
    let types = ["text/html", "image/png", "application/json", "text/css"];
    assert_eq!(
        ["page.HTML", "large.png", "config.json", "new.css"].map(labels),
        types.map(|it| (it.to_owned(), false))
    );
}

#[test]
fn a_mount_whose_cache_is_on_overlayfs_can_be_a_lower_layer() {
    let rig = rig::new!();
    rig.use_overlayfs();
    rig.bucket.put("data/file", "bytes");
    let cache = rig.spool_dir().with_file_name("cache");
    for fast_path in ["off", "no_open"] {
        let mount = rig.mount("data", &format!("fast_path={fast_path},cache_dir={}", cache.display()));
        let (merged, layers) =
            (rig.mount_point(), format!("lowerdir={}:{}", mount.arg(""), rig.dir("empty").display()));
        nix::mount::mount(
            Some("overlay"),
            &merged,
            Some("overlay"),
            nix::mount::MsFlags::empty(),
            Some(&*layers),
        )
        .unwrap();
        assert_eq!(fs::read(merged.join("file")).unwrap(), b"bytes");
        nix::mount::umount2(&merged, nix::mount::MntFlags::MNT_DETACH).unwrap();
    }
}
