//! Archives as directories. They are made by the system's `tar` and `zip`.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, symlink};
use std::path::PathBuf;

use rig::{Kind, MIB};

use super::dir::Dir;
use super::*;

/// Half of each 64 bytes can be compressed away.
fn text(seed: u64, len: usize) -> Vec<u8> {
    rig::data(seed, len)
        .into_iter()
        .enumerate()
        .map(|(at, byte)| if at % 64 < 32 { byte } else { b' ' })
        .collect()
}

fn sample(rig: &Rig) -> PathBuf {
    let top = rig.dir("tree");
    let long = format!("{}/{}.txt", "long".repeat(20), "name".repeat(20));
    let files = [
        ("a.txt", 100),
        ("empty", 0),
        ("d/é b.bin", 70_000),
        (&long, 5),
        ("d/large", 10 * MIB + 3),
        ("in.tar", 9),
    ];
    (1..).zip(files).for_each(|(seed, (path, size))| rig::write_file(top.join(path), text(seed, size)));
    fs::create_dir(top.join("hollow")).unwrap();
    symlink("../a.txt", top.join("d/soft")).unwrap();
    fs::hard_link(top.join("a.txt"), top.join("d/hard")).unwrap();
    top
}

/// Runs a command in `dir` that writes the file `$OUT`, and returns that.
fn packed(rig: &Rig, dir: &Path, script: &str) -> Vec<u8> {
    let (mut command, out) = (rig.program("sh"), rig.mount_point().join("out.zip"));
    command.args(["-ec", script]).env("OUT", &out).env("LC_ALL", "C.UTF-8").current_dir(dir);
    rig::run(command).ok();
    fs::read(out).unwrap()
}

fn tar_of(members: &[(&[u8], tar::EntryType, &str)]) -> Vec<u8> {
    let mut archive = tar::Builder::new(Vec::new());
    for (path, kind, content) in members {
        let (mut header, bytes) =
            (tar::Header::new_gnu(), if kind.is_file() { content.as_bytes() } else { b"" });
        header.as_old_mut().name[..path.len()].copy_from_slice(path);
        header.as_old_mut().linkname[..content.len() - bytes.len()]
            .copy_from_slice(&content.as_bytes()[bytes.len()..]);
        header.set_entry_type(*kind);
        header.set_size(bytes.len() as u64);
        header.set_cksum();
        archive.append(&header, bytes).unwrap();
    }
    archive.into_inner().unwrap()
}

fn errno<T>(outcome: std::io::Result<T>) -> Option<i32> {
    outcome.err()?.raw_os_error()
}

fn try_list(dir: PathBuf) -> std::io::Result<Vec<fs::DirEntry>> {
    fs::read_dir(dir)?.collect()
}

#[test]
fn each_kind_of_archive_shows_its_tree_in_each_fast_path() {
    let rig = rig::new!();
    let top = sample(&rig);
    let kinds = [
        ("ustar.tar", "tar --format=ustar -cf $OUT ."),
        ("gnu.tar", "tar --format=gnu -cf $OUT *"),
        ("pax.tar", "tar --format=pax --pax-option=comment=global -cf $OUT ."),
        ("stored.zip", "zip -qry0 $OUT ."),
        ("deflated.zip", "zip -qry $OUT ."),
        ("sixty-four.zip", "zip -qry -fz $OUT ."),
    ];
    kinds
        .iter()
        .for_each(|(name, script)| rig.bucket.put(&format!("data/sub/{name}"), packed(&rig, &top, script)));
    rig.bucket.put("data/plain", "bytes");
    for options in ["", "fast_path=passthrough", "consistency=ttl"] {
        let mount = rig.mount("data", &format!("archives=*.tar:*.zip,{options}"));
        for (name, _) in kinds {
            assert_eq!(tree(&mount.join("sub").join(name)), tree(&top), "{name}");
        }
        assert_eq!(
            (mount.read("plain"), mount.read("sub/gnu.tar/d/../d/soft")),
            (b"bytes".into(), text(1, 100))
        );
        assert_eq!(errno(fs::write(mount.join("sub/gnu.tar/new"), "")), Some(libc::EROFS));
        rig.warmfs(["refresh", &mount.arg("sub/gnu.tar/d")]).ok();
        mount.unmount();
    }
    assert!(rig.mount("data", "").join("sub/gnu.tar").is_file());
    rig.refused_mount(&rig.url("data"), "archives=*.tar,overlay").fails(1, "only on ro mounts");
}

#[test]
fn an_archive_can_be_the_source() {
    let source = Dir::new();
    let (rig, top) = (source.rig(), sample(source.rig()));
    source.put("x.tar", &packed(rig, &top, "tar -cf $OUT ."));
    rig.bucket.put("x.zip", packed(rig, &top, "zip -qry $OUT ."));
    for url in [format!("{}/x.tar", source.url()), rig.url("x.zip")] {
        let mount = rig.mount_at(&rig.mount_point(), [url], "");
        assert_eq!(tree(mount.path()), tree(&top));
        assert_eq!(mount.status()["mounts"][0]["index"]["files"], 8);
        assert_eq!(rig.warmfs(["prefetch", &mount.arg("d"), "--json"]).ok().json()["files"], 1);
    }
    rig.bucket.put("x.tar.gz", packed(rig, &top, "tar -czf $OUT a.txt"));
    rig.refused_mount(&rig.url("x.tar.gz"), "").fails(1, "compressed with gzip");
    rig.bucket.put("dir.tar/a", "bytes");
    assert_eq!(rig.mount("dir.tar", "").list(""), ["a"]);
}

#[test]
fn a_deflated_member_is_read_in_any_order() {
    let (rig, bytes) = (rig::new!(), text(1, 20 * MIB));
    rig::write_file(rig.path("tree/large"), &bytes);
    rig.bucket.put("x.zip", packed(&rig, &rig.path("tree"), "zip -q1 $OUT large"));
    let mount = rig.mount("x.zip", "");
    let (file, mut random, mut read) =
        (File::open(mount.join("large")).unwrap(), fastrand::Rng::with_seed(1), vec![0; 5000]);
    for offset in (0..30).map(|_| random.usize(..bytes.len() - 5000)) {
        file.read_exact_at(&mut read, offset as u64).unwrap();
        rig::assert_same(&read, &bytes[offset..][..5000]);
    }
    rig::assert_same(&mount.read("large"), &bytes);
}

#[test]
fn a_zip_is_indexed_from_its_tail_and_a_tar_once_with_no_second_copy() {
    let rig = rig::new!();
    let files: Files = (0..2000).map(|n| (format!("d{}/{n}", n % 9), rig::data(n, 10_000))).collect();
    files.iter().for_each(|(path, bytes)| rig::write_file(rig.path("tree").join(path), bytes));
    let tar = packed(&rig, &rig.path("tree"), "tar -cf $OUT .");
    rig.bucket.put("data/x.tar", &tar);
    rig.bucket.put("data/x.zip", packed(&rig, &rig.path("tree"), "zip -qr0 $OUT ."));
    let mount = rig.mount("data", "archives=x.*");
    assert_eq!((mount.list(""), rig.proxy.count(Kind::Get)), (vec!["x.tar".into(), "x.zip".into()], 0));
    assert_eq!(mount.list("x.zip").len(), 9);
    assert!(rig.proxy.bytes_down() <= 3 * MIB as u64);

    rig.proxy.reset();
    assert_files(&rig::files_under(mount.join("x.tar")), &files);
    assert!(rig.proxy.bytes_down() <= tar.len() as u64 && rig.proxy.count(Kind::Get) < 30);
    assert!(mount.status()["cache"]["disk_bytes"].as_u64().unwrap() < (tar.len() + 5 * MIB) as u64);

    rig.warmfs(["evict", &mount.arg("x.tar")]).ok();
    let mount = mount.remount();
    rig.proxy.reset();
    assert_eq!((mount.list("x.tar").len(), rig.proxy.count(Kind::Get)), (9, 0));

    for table in fs::read_dir(rig.cache_dir().join("index/archives")).unwrap() {
        File::options()
            .write(true)
            .open(table.unwrap().path())
            .unwrap()
            .write_all_at(b"damage", 100)
            .unwrap();
    }
    assert_files(&rig::files_under(mount.remount().join("x.tar")), &files);
}

#[test]
fn no_node_scans_a_tar_that_was_sealed_or_that_another_has_shared() {
    let rig = rig::new!();
    let (top, is_tar) = (sample(&rig), |request: &&rig::Exchange| request.key.ends_with("x.tar"));
    rig.bucket.put_many(["rev/x.tar", "plain/x.tar"].map(|key| (key, packed(&rig, &top, "tar -cf $OUT ."))));
    rig.warmfs_with(["seal", &rig.url("rev")], "archives=*.tar").ok();
    rig.proxy.reset();
    let mount = rig.mount("rev", "archives=*.tar");
    assert_eq!(mount.list("x.tar/d").len(), 4);
    assert_eq!(rig.proxy.log().iter().filter(is_tar).count(), 0);
    assert_eq!(tree(&mount.join("x.tar")), tree(&top));

    rig.bucket.put(&rig.bucket.list("rev/.warmfs/archives/")[0], "damaged");
    assert_eq!(tree(&rig.node().mount("rev", "archives=*.tar").join("x.tar")), tree(&top));

    let options = format!(
        "archives=*.tar,endpoint={},shared_cache=file://{}",
        rig.proxy.url(),
        rig.dir("tier").display()
    );
    assert_eq!(rig.node().mount("plain", &options).list("x.tar/d").len(), 4);
    let second = rig.node().mount("plain", &options);
    assert_eq!(second.list("x.tar/d").len(), 4);
    assert_eq!((figure(&second, "get"), second.figure("cache_shared_hits_total")), (0, 0));
}

#[test]
fn members_that_lead_outside_are_hidden_and_counted() {
    use tar::EntryType::{Fifo, Link, Regular, Symlink};
    let rig = rig::new!();
    let members: [(&[u8], _, _); 11] = [
        (b"/etc/absolute", Regular, "x"),
        (b"a/../../up", Regular, "x"),
        (b"link", Symlink, "/tmp"),
        (b"link/below", Regular, "x"),
        (b"link/deeper/below", Regular, "x"),
        (b"latin-\xe9", Regular, "x"),
        (b"fifo", Fifo, ""),
        (b"dangling", Link, "nowhere"),
        (b"./twice", Regular, "first"),
        (b"hard", Link, "twice"),
        (b"twice", Regular, "second"),
    ];
    rig.bucket.put("data/x.tar", tar_of(&members));
    let mount = rig.mount("data", "archives=*.tar");
    assert_eq!(mount.list("x.tar"), ["hard", "link", "twice"]);
    assert!(mount.join("x.tar/link").is_symlink());
    assert_eq!([mount.read("x.tar/hard"), mount.read("x.tar/twice")], [&b"first"[..], b"second"]);
    assert_eq!(mount.status()["mounts"][0]["index"]["hidden_keys"], 7);
}

#[test]
fn a_damaged_archive_or_a_bomb_gives_eio_with_the_cause_and_harms_nothing_beside_it() {
    let rig = rig::new!();
    rig::write_file(rig.path("tree/a"), text(1, 50_000));
    let make = |script| packed(&rig, &rig.path("tree"), script);
    let changed =
        |mut bytes: Vec<u8>, at: usize, new: &[u8]| (bytes[at..][..new.len()].copy_from_slice(new), bytes).1;
    let (tar, zip) = (make("tar -cf $OUT a"), make("zip -q $OUT a"));
    let directory = zip.windows(4).rposition(|four| four == b"PK\x01\x02").unwrap();
    let mut long = tar::Header::new_gnu();
    long.set_entry_type(tar::EntryType::GNULongName);
    long.set_size(6 << 20);
    long.set_cksum();
    let unlisted = [
        ("cut.tar", tar[..30_000].to_vec(), "cut short"),
        ("noise.tar", rig::data(1, 5000), "cannot read the archive data/noise.tar"),
        ("packed.tar", make("tar -czf $OUT a"), "decompress it"),
        ("long.tar", [long.as_bytes(), &vec![b'a'; 7 << 20][..]].concat(), "longer than 4 MiB"),
        ("cut.zip", zip[..zip.len() / 2].to_vec(), "cannot read the archive data/cut.zip"),
        (
            "bomb.zip",
            changed(zip.clone(), directory + 24, &(3u32 << 30).to_le_bytes()),
            "unpacks to more than",
        ),
    ];
    let unread = [
        ("flipped.zip", changed(make("zip -q0 $OUT a"), 1000, b"flip"), "does not match its CRC"),
        (
            "short.zip",
            changed(zip.clone(), directory + 24, &60_000u32.to_le_bytes()),
            "shorter than its stated size",
        ),
        ("secret.zip", make("zip -q -P password $OUT a"), "encrypted"),
    ];
    rig.bucket
        .put_many(unlisted.iter().chain(&unread).map(|(name, bytes, _)| (format!("data/{name}"), bytes)));
    rig.bucket.put("data/good.tar", &tar);
    let mount = rig.mount("data", "archives=*.tar:*.zip");
    for (name, _, cause) in &unlisted {
        assert_eq!(errno(try_list(mount.join(name))), Some(libc::EIO), "{name}");
        assert!(mount.daemon.log().contains(cause), "{name}");
    }
    for (name, _, cause) in &unread {
        assert_eq!(errno(fs::read(mount.join(name).join("a"))), Some(libc::EIO), "{name}");
        assert!(mount.daemon.log().contains(cause), "{name}");
    }
    assert_eq!((mount.list("").len(), mount.read("good.tar/a")), (10, text(1, 50_000)));
}

#[test]
fn a_replaced_archive_shows_its_new_members_and_a_failed_scan_is_tried_again() {
    let rig = rig::new!();
    let version = |content| tar_of(&[(b"d/a", tar::EntryType::Regular, content)]);
    rig.bucket.put("data/x.tar", version("first"));
    let mount = rig.mount("data", "archives=*.tar,timeout=1s");
    let denied = rig.proxy.on(|request| request.kind == Kind::Get, rig::Reply::error(403, "AccessDenied"));
    assert_eq!(errno(try_list(mount.join("x.tar"))), Some(libc::EIO));
    denied.remove();
    assert_eq!(mount.read("x.tar/d/a"), b"first");
    rig.bucket.put("data/x.tar", version("second"));
    rig.warmfs(["refresh", &mount.arg("")]).ok();
    assert_eq!(mount.read("x.tar/d/a"), b"second");
}

#[test]
fn a_member_takes_under_100_bytes_of_index() {
    let (source, count) = (Dir::new(), 100_000);
    let names: Vec<_> = (0..count).map(|n| format!("class-{:03}/image-{n:08}.jpg", n % 500)).collect();
    source.put(
        "x.tar",
        &tar_of(&Vec::from_iter(names.iter().map(|name| (name.as_bytes(), tar::EntryType::Regular, "")))),
    );
    let mount = source.rig().mount_at(&source.rig().mount_point(), [format!("{}/x.tar", source.url())], "");
    let index = mount.status()["mounts"][0]["index"].take();
    assert_eq!(index["files"], count);
    assert!(index["index_bytes"].as_u64().unwrap() <= 100 * count, "{index}");
}
