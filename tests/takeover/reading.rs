use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::{DirEntryExt, FileExt};
use std::thread;

use rig::{Action, Kind, MIB, Reply};

use crate::{drop_pages, hold, inode, replace_server};

#[test]
fn descriptors_mappings_and_inode_numbers_carry_on_in_every_fast_path() {
    for options in
        ["fast_path=no_open", "fast_path=passthrough", "fast_path=off", "overlay", "consistency=open"]
    {
        let (rig, large) = (rig::new!(), rig::data(1, 20 * MIB));
        rig.bucket.put("data/dir/large", &large);
        rig.bucket.put("data/dir/small", "small");
        let mount = rig.mount("data", options);
        rig.warmfs(["prefetch", &mount.arg("dir/large")]).ok();
        let names = ["dir", "dir/large", "dir/small"];
        let [dir, file, small] = names.map(|name| File::open(mount.join(name)).unwrap());
        // SAFETY: nothing changes the file.
        let mapping = unsafe { memmap2::Mmap::map(&file) }.unwrap();
        let (inodes, fast_path) =
            (names.map(|it| inode(mount.join(it))), mount.status()["mounts"][0]["fast_path"].take());
        small.lock().unwrap();

        replace_server(&mount);
        replace_server(&mount);
        rig::assert_same(&mapping, &large);
        assert_eq!(std::io::read_to_string(&small).unwrap(), "small", "{options}");
        assert!(File::open(mount.join("dir/small")).unwrap().try_lock().is_err());
        let by_descriptor =
            fs::read_dir(format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(&dir))).unwrap();
        assert_eq!(
            by_descriptor.map(|entry| entry.unwrap().ino()).collect::<Vec<_>>(),
            inodes[1..],
            "{options}"
        );
        rig::assert_same(&mount.read("dir/large"), &large);
        assert_eq!(mount.status()["mounts"][0]["fast_path"], fast_path);
        drop((dir, file, small, mapping));
        mount.unmount();
    }
}

#[test]
fn a_read_that_waits_for_the_store_is_answered_by_the_next_server() {
    let rig = rig::new!();
    rig.bucket.put("data/a", "alpha");
    let (mount, gate) =
        (rig.mount("data", "prefetch=off"), hold(&rig, |r: &rig::Request| r.kind == Kind::Get));
    thread::scope(|scope| {
        let reader = scope.spawn(|| mount.read("a"));
        for servers in 1..=2 {
            gate.wait_for(servers);
            mount.kill_server();
        }
        gate.wait_for(3);
        gate.open();
        assert_eq!(reader.join().unwrap(), b"alpha");
    });
}

#[test]
fn a_takeover_needs_no_request_and_the_snapshot_stays() {
    let rig = rig::new!();
    rig.bucket.put_many((0..300).map(|n| (format!("data/d{}/f{n}", n % 7), n.to_string())));
    let mount = rig.mount("data", "");
    let files = rig::files_under(mount.path());
    // What a killed server had yet to write to the cache is fetched again.
    let bytes = files.values().map(|bytes| bytes.len() as u64).sum();
    rig::wait_until("the files are cached", || mount.figure("cache_written_bytes_total") >= bytes);
    rig.bucket.put("data/d0/later", "later");
    let index = mount.status()["mounts"][0]["index"].take();
    rig.proxy.reset();
    replace_server(&mount);
    fs::write("/proc/sys/vm/drop_caches", "2").ok();
    assert_eq!(rig::files_under(mount.path()), files);
    assert_eq!(mount.status()["mounts"][0]["index"], index);
    assert_eq!(rig.proxy.total(), 0);
    rig.warmfs(["refresh", &mount.arg("")]).ok();
    replace_server(&mount);
    assert_eq!(mount.read("d0/later"), b"later");
}

#[test]
fn a_directory_stream_goes_on_where_it_was_though_the_directory_has_changed() {
    let rig = rig::new!();
    let names: Vec<_> = (0..1500).map(|n| format!("{n:05}-{}", "x".repeat(100))).collect();
    rig.bucket.put_many(names[300..].iter().map(|name| (format!("out/{name}"), "")));
    let mount = rig.mount("out", "rw");
    names[..300].iter().for_each(|name| mount.write(name, ""));
    let mut stream =
        fs::read_dir(mount.path()).unwrap().map(|it| it.unwrap().file_name().into_string().unwrap());
    let mut seen: Vec<_> = stream.by_ref().take(10).collect();
    seen.iter().for_each(|name| fs::remove_file(mount.join(name)).unwrap());
    replace_server(&mount);
    seen.extend(stream);
    assert_eq!(seen, names);
}

#[test]
fn a_large_index_carries_over_whether_it_was_listed_or_saved() {
    const FILES: usize = 200_000;
    let (rig, name) = (rig::new!(), |n: usize| format!("d{:03}/file-{n:09}", n / 1000));
    rig.proxy.rule(move |r| match r.kind {
        Kind::List => Reply::listing(r, FILES, |n| (format!("data/{}", name(n)), n as u64)).into(),
        _ => Action::Pass,
    });
    let mut mount = rig.mount("data", "index=reuse");
    let entries = |mount: &rig::Mount, dir: usize| -> BTreeMap<_, _> {
        let entries = fs::read_dir(mount.join(format!("d{dir:03}"))).unwrap().map(Result::unwrap);
        entries.map(|entry| (entry.ino(), entry.metadata().unwrap().len())).collect()
    };
    let all: Vec<_> = (0..FILES / 1000).map(|dir| entries(&mount, dir)).collect();
    for is_saved in [false, true] {
        if is_saved {
            mount = mount.remount();
            fs::remove_dir_all(rig.cache_dir().join("index")).unwrap();
        }
        rig.proxy.reset();
        for dir in [0, 199, 77] {
            replace_server(&mount);
            let size = fs::metadata(mount.join(name(dir * 1000 + 5))).unwrap().len();
            assert_eq!((size, &entries(&mount, dir)), (dir as u64 * 1000 + 5, &all[dir]));
        }
        assert_eq!(rig.proxy.total(), 0);
    }
}

#[test]
fn revisions_and_archives_below_the_root_keep_their_ids() {
    let (rig, bytes) = (rig::new!(), rig::data(2, 3 * MIB));
    let mut tar = tar::Builder::new(Vec::new());
    let mut header = tar::Header::new_gnu();
    header.set_size(bytes.len() as u64);
    tar.append_data(&mut header, "inner/member", &bytes[..]).unwrap();
    let tar = tar.into_inner().unwrap();
    rig::write_file(rig.path("local/sub/file"), &bytes);
    rig::write_file(rig.path("local/shard.tar"), &tar);
    rig.warmfs_with(["publish", rig.path("local").to_str().unwrap(), &rig.url("data/v1")], "").ok();
    rig.bucket.put("data/plain.tar", &tar);
    let mounts = [
        (
            rig.mount("data", "archives=*.tar"),
            &["v1/sub/file", "v1/shard.tar/inner/member", "plain.tar/inner/member"][..],
        ),
        (rig.mount("data/v1/sub", ""), &["file"]),
        (rig.mount("data/plain.tar", ""), &["inner/member"]),
    ];
    for (mount, names) in mounts {
        let files: Vec<_> = names.iter().map(|name| File::open(mount.join(name)).unwrap()).collect();
        let inodes: Vec<_> = names.iter().map(|name| inode(mount.join(name))).collect();
        replace_server(&mount);
        for ((name, mut file), before) in names.iter().zip(files).zip(inodes) {
            let mut read = Vec::new();
            file.read_to_end(&mut read).unwrap();
            rig::assert_same(&read, &bytes);
            let siblings = fs::read_dir(mount.join(name).parent().unwrap()).unwrap();
            assert_eq!(siblings.map(|entry| entry.unwrap().ino()).collect::<Vec<_>>(), [before], "{name}");
        }
    }
}

#[test]
fn an_open_file_stays_readable_after_its_object_is_deleted_by_the_next_server() {
    let rig = rig::new!();
    rig.bucket.put_many([("out/before", "one"), ("out/after", "two")]);
    let mount = rig.mount("out", "rw,prefetch=off");
    let files = ["before", "after"].map(|name| File::open(mount.join(name)).unwrap());
    let gate = hold(&rig, |r: &rig::Request| r.kind == Kind::Get);
    fs::remove_file(mount.join("before")).unwrap();
    replace_server(&mount);
    gate.open();
    fs::remove_file(mount.join("after")).unwrap();
    mount.sync().ok();
    assert!(rig.bucket.files("out").is_empty());
    replace_server(&mount);
    for (file, expected) in files.iter().zip([b"one", b"two"]) {
        let mut bytes = [0; 3];
        drop_pages(file);
        file.read_exact_at(&mut bytes, 0).unwrap();
        assert_eq!(&bytes, expected);
    }
}

#[test]
fn the_names_of_a_watched_directory_still_expire() {
    let rig = rig::new!();
    rig.bucket.put_many((0..20).map(|n| (format!("data/dir/{n}"), "old")));
    let mount = rig.mount("data", "consistency=ttl,metadata_ttl=1s");
    let began = std::time::Instant::now();
    while began.elapsed().as_secs() < 2 {
        mount.list("dir").iter().for_each(|name| drop(mount.read(&format!("dir/{name}"))));
    }
    replace_server(&mount);
    rig.bucket.put("data/dir/7", "newer");
    rig::wait_until("the new size shows", || fs::metadata(mount.join("dir/7")).unwrap().len() == 5);
}

#[test]
fn prefetches_go_on() {
    for flags in [&["--background"][..], &[]] {
        let rig = rig::new!();
        rig.bucket.put_many((0..5).map(|n| (format!("data/{n}"), rig::data(n, 2 * MIB))));
        let (mount, gate) =
            (rig.mount("data", "prefetch=off"), hold(&rig, |r: &rig::Request| r.kind == Kind::Get));
        let command = rig::Process::spawn(rig.command([&["prefetch", &mount.arg("")], flags].concat()));
        gate.wait_for(1);
        flags.iter().for_each(|_| drop(command.wait().ok()));
        replace_server(&mount);
        gate.open();
        command.wait().ok();
        rig::wait_until("all is cached", || {
            mount.status()["cache"]["drives"][0]["bytes"].as_u64() >= Some(10 * MIB as u64)
        });
    }
}
