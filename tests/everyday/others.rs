//! What other clients do to the prefix.

use std::fs::File;
use std::io::Read;

use rig::{MIB, wait_until};

use super::*;

const TTL: &str = "metadata_ttl=400ms";

fn outwait_ttl() {
    std::thread::sleep(Duration::from_millis(900));
}

#[test]
fn a_directorys_mtime_moves_when_its_names_change_and_only_then() {
    for (access, dir) in
        [("consistency=ttl", "marked"), ("rw", "marked"), ("rw", "touched"), ("rw", "made"), ("rw", "")]
    {
        let rig = rig::new!();
        rig.bucket.put_many([
            ("out/marked/", ""),
            ("out/marked/a", "a"),
            ("out/touched/a", "a"),
            ("out/a", "a"),
        ]);
        let (mount, path) = (rig.mount("out", &format!("{access},{TTL}")), |name| format!("{dir}/{name}"));
        let key = |name| format!("out/{}", path(name).trim_start_matches('/'));
        let own = ["touched", "made"].contains(&dir);
        if own {
            mount.write(&path("own"), "own");
            mount.write(&path("gone"), "gone");
            mount.sync().ok();
            fs::remove_file(mount.join(path("gone"))).unwrap();
            mount.sync().ok();
        }
        let mut last = mtime(&mount, dir);
        let mut has_moved = || {
            outwait_ttl();
            let now = mtime(&mount, dir);
            now > std::mem::replace(&mut last, now)
        };
        assert!(!has_moved(), "{access} {dir}");
        rig.bucket.put(&key("module.py"), "1");
        assert!(has_moved(), "{access} {dir}");
        rig.bucket.put(&key("module.py"), "2");
        assert!(!has_moved(), "{access} {dir}");
        rig.bucket.delete(&key("module.py"));
        assert!(has_moved(), "{access} {dir}");
        if own {
            rig.bucket.delete(&key("own"));
            assert!(has_moved(), "{access} {dir}");
        }
    }
}

#[test]
fn a_checkpoint_that_another_node_adds_to_stays_older_than_the_next() {
    let rig = rig::new!();
    let mount = rig.mount("out", &format!("rw,{TTL}"));
    ["checkpoint-1/a", "checkpoint-2/a"].into_iter().for_each(|name| mount.write(name, ""));
    let before = mtime(&mount, "checkpoint-1");
    rig.bucket.put("out/checkpoint-1/b", "");
    outwait_ttl();
    assert!(
        before < mtime(&mount, "checkpoint-1")
            && mtime(&mount, "checkpoint-1") < mtime(&mount, "checkpoint-2")
    );
}

#[test]
fn an_open_live_file_shows_what_is_added_and_never_a_mix() {
    for (access, size) in
        [("consistency=ttl", 5), ("consistency=ttl", 2 * MIB + 5), ("rw", 5), ("rw", 2 * MIB + 5)]
    {
        let rig = rig::new!();
        let (key, mut bytes) = ("out/events.out.tfevents.1", rig::data(1, size));
        rig.bucket.put(key, &bytes);
        let mount = rig.mount("out", &format!("{access},{TTL},prefetch=all"));
        let (mut file, mut read) = (File::open(mount.join("events.out.tfevents.1")).unwrap(), Vec::new());
        file.read_to_end(&mut read).unwrap();
        for round in 0..2 {
            bytes.extend(b"added");
            rig.bucket.put(key, &bytes);
            wait_until("the reader has it", || {
                file.read_to_end(&mut read).is_ok() && read.len() == bytes.len()
            });
            if round == 0 {
                // The next server has only the cache to compare with.
                rig.warmfs(["prefetch", &mount.arg("")]).ok();
                mount.kill_server();
            }
        }
        rig::assert_same(&read, &bytes);

        bytes[0] ^= 1;
        rig.bucket.put(key, [&bytes[..], b"of another file"].concat());
        outwait_ttl();
        assert_eq!(file.read_to_end(&mut read).unwrap(), 0);
        assert!(mount.read("events.out.tfevents.1").ends_with(b"of another file"));
    }
}

#[test]
fn hadoops_folder_objects_are_directories_and_go_with_them() {
    let rig = rig::new!();
    let empty = ["out/full_$folder$", "out/empty_$folder$", "out/full/deep_$folder$"].map(|key| (key, ""));
    rig.bucket.put_many(empty.into_iter().chain([("out/full/part", "a"), ("out/data_$folder$", "bytes")]));
    let mount = rig.mount("out", &format!("rw,{TTL}"));
    for _ in ["as scanned", "as asked for again"] {
        assert!(mount.join("empty").is_dir() && !mount.join("empty_$folder$").exists());
        assert_eq!(mount.list(""), ["data_$folder$", "empty", "full"]);
        assert_eq!((mount.list("full"), mount.list("empty").len()), (vec!["deep".into(), "part".into()], 0));
        outwait_ttl();
    }
    shell(&rig, &mount, "rmdir empty; mv full moved");
    let mount = mount.remount();
    assert_eq!(
        (mount.list(""), mount.list("moved").len()),
        (vec!["data_$folder$".into(), "moved".into()], 2)
    );
}
