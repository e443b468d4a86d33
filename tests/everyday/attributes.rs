//! What is kept of modes, owners and times.

use std::os::unix::fs::{chown, symlink};

use rig::{Action, Gate, Kind, Reply, Request, wait_until};

use super::*;

fn segments(rig: &Rig) -> Vec<String> {
    rig.bucket.list("out/.warmfs/attributes-")
}

fn owner(mount: &Mount, name: &str) -> (u32, u32, u32) {
    let found = fs::symlink_metadata(mount.join(name)).unwrap();
    (found.mode() & 0o7777, found.uid(), found.gid())
}

#[test]
fn each_level_keeps_what_it_promises_and_uploads_nothing_again() {
    for (level, script, private, dir) in [
        ("off", (0o644, 0, 0), (0o644, 0, 0), (0o755, 0, 0)),
        ("basic", (0o755, 0, 0), (0o644, 0, 0), (0o755, 0, 0)),
        ("full", (0o750, 0, 0), (0o600, 7, 8), (0o2770, 7, 8)),
    ] {
        let rig = rig::new!();
        rig.bucket.put_many([("out/script", "a"), ("out/dir/private", "b")]);
        let mount = rig.mount("out", &format!("rw,attributes={level}"));
        symlink("script", mount.join("link")).unwrap();
        shell(&rig, &mount, "touch -h -d @1000000.123456789 link");
        for name in ["dir/private", "dir"] {
            chown(mount.join(name), Some(7), Some(8)).unwrap();
            backdate(&mount, name);
        }
        for (name, mode) in [("script", 0o4750), ("dir/private", 0o600), ("dir", 0o2770)] {
            chmod(&mount, name, mode);
        }
        mount.sync().ok();
        assert!(
            !rig.proxy.stored_keys().iter().any(|key| key.ends_with("script") || key.ends_with("private"))
        );

        let other = rig.node();
        let mount = other.mount("out", &format!("attributes={level}"));
        other.proxy.reset();
        assert_eq!(
            ["script", "dir/private", "dir"].map(|name| owner(&mount, name)),
            [script, private, dir],
            "{level}"
        );
        assert_eq!(
            ["dir/private", "dir", "link"].map(|name| mtime(&mount, name) == long_ago()),
            [level != "off"; 3]
        );
        assert_eq!(other.proxy.count(Kind::Head) + other.proxy.count(Kind::Get), 0);
    }
}

#[test]
fn files_with_default_attributes_cost_nothing() {
    for level in ["basic", "full"] {
        let rig = rig::new!();
        let mount = rig.mount("out", &format!("rw,attributes={level}"));
        shell(
            &rig,
            &mount,
            "umask 022; mkdir d; echo a > d/a; touch b; chmod 644 d/a; mv d e; echo b >> e/a; rm b",
        );
        mount.unmount();
        assert_eq!(segments(&rig), [""; 0], "{level}");
    }
}

#[test]
fn an_attribute_follows_its_file_and_no_other_version() {
    let rig = rig::new!();
    let mount = rig.mount("out", "rw");
    let names = ["dir/moved", "edited", "replaced", "again", "reset", "covered"];
    for name in names {
        mount.write(name, "same");
        chmod(&mount, name, 0o755);
        backdate(&mount, name);
    }
    let mount = mount.remount();
    shell(&rig, &mount, "mv dir new; echo more >> edited; rm again; printf same > again; chmod -x reset");
    shell(&rig, &mount, "printf same > plain; mv plain covered; ln new/moved linked");
    rig.bucket.put("out/replaced", "else");
    let mount = mount.remount_with("cache_dir=none");
    let found = ["new/moved", "linked", "edited", "replaced", "again", "reset", "covered"];
    let found = found.map(|name| (mode(&mount, name) == 0o755, mtime(&mount, name) == long_ago()));
    let [both, none] = [(true, true), (false, false)];
    assert_eq!(found, [both, both, (true, false), none, none, (false, true), none]);
}

#[test]
fn a_directory_keeps_a_set_time_until_its_entries_change() {
    let rig = rig::new!();
    let mount = rig.mount("out", "rw");
    for dir in ["kept", "changed"] {
        mount.write(&format!("{dir}/file"), "");
        backdate(&mount, dir);
    }
    let mount = mount.remount();
    mount.write("changed/other", "");
    let mount = mount.remount();
    assert_eq!(["kept", "changed"].map(|dir| mtime(&mount, dir) == long_ago()), [true, false]);
}

#[test]
fn two_nodes_keep_and_see_each_others_changes() {
    let (rig, options) = (rig::new!(), "rw,attributes=full,metadata_ttl=1s");
    rig.bucket.put_many([("out/both", "a"), ("out/first", "b"), ("out/second", "c")]);
    let (other, third) = (rig.node(), rig.node());
    let (first, second, snapshot) =
        (rig.mount("out", options), other.mount("out", options), third.mount("out", ""));
    assert_eq!(mode(&snapshot, "first"), 0o644);
    ["both", "first"].into_iter().for_each(|name| chmod(&first, name, 0o700));
    ["both", "second"].into_iter().for_each(|name| backdate(&second, name));
    [&first, &second].into_iter().for_each(|mount| drop(mount.sync().ok()));
    wait_until("each sees the other's", || {
        mode(&second, "both") == 0o700 && mtime(&first, "both") == long_ago()
    });
    third.warmfs(["refresh", &snapshot.arg("")]).ok();
    assert_eq!(mode(&snapshot, "first"), 0o755);

    shell(&other, &second, "echo more >> first");
    second.unmount();
    let mount = first.remount();
    assert_eq!(["both", "first", "second"].map(|name| mode(&mount, name)), [0o700, 0o700, 0o644]);
    assert_eq!(["both", "second"].map(|name| mtime(&mount, name)), [long_ago(); 2]);
}

#[test]
fn they_outlive_a_server_and_a_daemon_but_a_time_is_never_put_on_old_bytes() {
    let rig = rig::new!();
    rig.bucket.put("out/file", "old");
    let (mount, gate) = (rig.mount("out", "rw,attributes=full"), Gate::closed());
    rig.proxy.on(|r: &Request| r.writes() && r.key == "out/file", Action::Hold(gate.clone()));
    mount.write("file", "new");
    chmod(&mount, "file", 0o600);
    backdate(&mount, "file");
    mount.kill_server();
    wait_until("its mode is stored", || !segments(&rig).is_empty());
    let seen = rig.node().mount("out", "attributes=full");
    assert!(seen.read("file") == b"old" && mtime(&seen, "file") != long_ago());

    mount.kill();
    gate.open();
    rig.warmfs_with(["recover"], "").ok();
    let mount = mount.remount();
    assert_eq!((mount.read("file"), mode(&mount, "file")), (b"new".into(), 0o600));
    backdate(&mount, "file");
    mount.kill_server();
    let mount = mount.remount();
    mount.kill_server();
    assert_eq!((mode(&mount, "file"), mtime(&mount, "file")), (0o600, long_ago()));
}

#[test]
fn an_overlay_keeps_its_own_and_stores_none() {
    let rig = rig::new!();
    rig.bucket.put("out/stored", "a");
    let mount = rig.mount("out", "overlay");
    mount.write("own", "b");
    for name in ["stored", "own"] {
        chmod(&mount, name, 0o755);
        backdate(&mount, name);
    }
    let mount = mount.remount().remount();
    assert_eq!(
        ["stored", "own"].map(|name| (mode(&mount, name), mtime(&mount, name))),
        [(0o755, long_ago()); 2]
    );
    assert_eq!(rig.bucket.list(""), ["out/stored"]);
}

#[test]
fn many_segments_are_merged_and_only_once_where_deletes_are_refused() {
    for may_delete in [true, false] {
        let rig = rig::new!();
        rig.bucket.put_many((0..40).map(|number| (format!("out/{number}"), "a")));
        if !may_delete {
            rig.proxy.on(|r: &Request| r.kind == Kind::Delete, Reply::error(403, "AccessDenied"));
        }
        let mount = rig.mount("out", "rw");
        for number in 0..40 {
            chmod(&mount, &number.to_string(), 0o755);
            mount.sync().ok();
        }
        chmod(&mount, "0", 0o644);
        wait_until("they are merged", || {
            segments(&rig).len() < 16 || mount.daemon.log().contains("cannot merge")
        });
        let mount = mount.remount_with("ro");
        assert_eq!(
            (0..40).filter(|number| mode(&mount, &number.to_string()) == 0o755).collect::<Vec<_>>(),
            Vec::from_iter(1..40)
        );
        assert!(segments(&rig).len() <= 42);
    }
}

#[test]
fn format_1_is_read_and_a_segment_that_cannot_be_is_named_and_left() {
    let rig = rig::new!();
    rig.bucket.put("out/bin/run", "#!/bin/sh\n");
    rig.bucket.put("out/.warmfs/attributes-1", include_bytes!("../fixtures/attributes-1.zst"));
    rig.bucket.put("out/.warmfs/attributes-2", "damaged");
    let mount = rig.mount("out", "attributes=full");
    assert_eq!((owner(&mount, "bin/run"), mtime(&mount, "bin/run")), ((0o750, 7, 8), long_ago()));
    assert_eq!(owner(&mount, "bin"), (0o700, 0, 0));
    assert!(mount.status()["mounts"][0]["notices"][0].as_str().unwrap().contains("attributes-2"));
}

#[test]
fn manifests_and_directories_carry_them() {
    let rig = rig::new!();
    let (local, out) = (rig.dir("local"), rig.mount("out", "rw,attributes=full"));
    for dir in [&local, &out.join("model")] {
        for (name, mode) in [("run", 0o750), ("private", 0o600)] {
            rig::write_file(dir.join(name), name);
            fs::set_permissions(dir.join(name), fs::Permissions::from_mode(mode)).unwrap();
        }
    }
    out.unmount();
    let (local, as_source) = (local.to_str().unwrap(), format!("file://{}", local.display()));
    rig.warmfs_with(["publish", local, &rig.url("basic")], "").ok();
    for (from, to) in [
        (local, "full"),
        (&as_source, "from-dir"),
        (&rig.url("out/model"), "from-out"),
        (&rig.url("full"), "copy"),
    ] {
        rig.warmfs_with(["publish", from, &rig.url(to)], "attributes=full").ok();
    }
    rig.warmfs_with(["seal", &rig.url("out/model")], "attributes=full").ok();
    let modes =
        |mount: &Mount, dir: &str| ["run", "private"].map(|name| mode(mount, &format!("{dir}/{name}")));
    let mount = rig.mount("", "attributes=full");
    assert_eq!(modes(&mount, "basic"), [0o755, 0o644]);
    for dir in ["full", "from-dir", "from-out", "copy", "out/model"] {
        assert_eq!(modes(&mount, dir), [0o750, 0o600], "{dir}");
    }
    for _ in ["from the manifest", "from the saved index"] {
        let mount = rig.mount("full", "");
        assert_eq!(modes(&mount, "."), [0o755, 0o644]);
        mount.unmount();
    }
    assert!(rig.warmfs_with(["diff", &rig.url("basic"), &rig.url("full")], "").stdout.contains("2 changed"));

    let mount = rig.mount_at(&rig.mount_point(), [as_source], "rw");
    assert_eq!(modes(&mount, "."), [0o755, 0o644]);
    shell(&rig, &mount, "chmod -x run; chmod +x private");
    assert_eq!(modes(&mount.remount(), "."), [0o644, 0o755]);
}
