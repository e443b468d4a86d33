//! `file://` sources.

use std::fs::{self, File, Permissions};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, PermissionsExt, symlink};
use std::path::PathBuf;

use rig::{MIB, SlowDir};

use super::*;

pub struct Dir(Rig);

impl Dir {
    fn path(&self) -> PathBuf {
        self.0.path("source")
    }
}

impl Source for Dir {
    fn new() -> Self {
        let rig = rig::new!();
        rig.dir("source");
        Self(rig)
    }

    fn rig(&self) -> &Rig {
        &self.0
    }

    fn url(&self) -> String {
        format!("file://{}", self.path().display())
    }

    fn put(&self, path: &str, bytes: &[u8]) {
        rig::write_file(self.path().join(path), bytes);
    }

    fn missing(&self) -> (String, &'static str) {
        (format!("{}-2/data", self.url()), "there is no directory")
    }
}

impl Writable for Dir {
    fn files(&self) -> Files {
        let files = tree(&self.path()).into_iter().filter(|(_, node)| matches!(node, Node::File(_)));
        files.map(|(path, _)| (path.clone(), fs::read(self.path().join(path)).unwrap())).collect()
    }
}

#[test]
fn a_file_rewritten_in_place_with_its_old_time_is_another_version() {
    let source = Dir::new();
    source.put("a", b"first");
    let mount = source.mount("");
    assert_eq!(mount.read("a"), b"first");
    let file = File::options().write(true).open(source.path().join("a")).unwrap();
    let time = file.metadata().unwrap().modified().unwrap();
    file.write_all_at(b"later", 0).and_then(|()| file.set_modified(time)).unwrap();
    assert_eq!(mount.remount().read("a"), b"later");
}

#[test]
fn symlinks_and_empty_directories_show_and_special_files_do_not() {
    let source = Dir::new();
    source.put("sub/a", b"bytes");
    fs::create_dir_all(source.path().join("hollow/inner")).unwrap();
    symlink("sub", source.path().join("link")).unwrap();
    let expected = tree(&source.path());
    nix::unistd::mkfifo(&source.path().join("fifo"), nix::sys::stat::Mode::S_IRWXU).unwrap();
    fs::write(source.path().join(std::ffi::OsStr::from_bytes(b"latin-\xe9")), "").unwrap();
    symlink("source", source.0.path("alias")).unwrap();
    let url = format!("file://{}//alias/", source.0.path("").display());
    let mount = source.0.mount_at(&source.0.mount_point(), [url], "");
    assert_eq!(tree(mount.path()), expected);
    assert_eq!(mount.read("link/a"), b"bytes");
    assert!(mount.daemon.log().contains("fifo"));
}

#[test]
fn what_is_written_is_ordinary_and_nothing_staged_is_left() {
    let source = Dir::new();
    source.put("run.sh", b"old");
    source.put("gone/a", b"old");
    fs::set_permissions(source.path().join("run.sh"), Permissions::from_mode(0o750)).unwrap();
    let mount = source.mount("rw");
    mount.write("run.sh", "new");
    mount.write("out/weights", rig::data(1, 20 * MIB));
    symlink("out", mount.join("latest")).unwrap();
    mount.sync().ok();
    fs::rename(mount.join("out/weights"), mount.join("out/final")).unwrap();
    fs::remove_dir_all(mount.join("gone")).unwrap();
    let expected = tree(mount.path());
    mount.unmount();
    assert_eq!(tree(&source.path()), expected);
    assert_eq!(source.path().join("run.sh").metadata().unwrap().permissions().mode() & 0o777, 0o750);
    assert_eq!(rig::files_under(source.path().join(".warmfs/tmp")).len(), 0);
}

#[test]
fn no_write_follows_a_symlink_out_of_the_directory() {
    let source = Dir::new();
    source.put("sub/a", b"inside");
    let outside = source.0.dir("outside");
    fs::write(outside.join("a"), "outside").unwrap();
    let mount = source.mount("rw,metadata_ttl=1h");
    assert_eq!(mount.list("sub"), ["a"]);
    fs::remove_dir_all(source.path().join("sub"))
        .and_then(|()| symlink(&outside, source.path().join("sub")))
        .unwrap();
    mount.write("sub/b", "new");
    fs::remove_file(mount.join("sub/a")).unwrap();
    mount.sync().fails(1, "is no directory");
    assert_files(&rig::files_under(outside), &[("a".into(), b"outside".into())].into());
}

#[test]
fn a_directory_that_is_away_keeps_its_files_in_the_spool() {
    let (source, away) = (Dir::new(), |source: &Dir| source.0.path("away"));
    let mount = source.mount("rw,timeout=1s,metadata_ttl=1h");
    mount.write("a", "first");
    mount.sync().ok();
    let file = File::create(mount.join("b")).unwrap();
    file.write_all_at(b"second", 0).unwrap();
    fs::rename(source.path(), away(&source)).unwrap();
    drop(file);
    mount.sync().fails(1, "b");
    assert!(!source.path().exists());
    fs::rename(away(&source), source.path()).unwrap();
    rig::wait_until("the file is delivered", || source.path().join("b").exists());
    assert_eq!(source.files()["b"], b"second");
}

#[test]
fn a_source_and_its_mount_point_must_be_apart() {
    let source = Dir::new();
    source.put("sub/a", b"bytes");
    for point in [source.path(), source.path().join("sub"), source.0.path("")] {
        let arguments = ["mount", &source.url(), &point.to_string_lossy()].map(str::to_owned);
        let output = source.0.warmfs_with(arguments, "");
        assert!(output.stderr.contains("within each other") && !rig::is_mounted(point), "{output}");
    }
    source.0.refused_mount("file://source", "").fails(2, "three slashes");
    source.0.refused_mount(&source.missing().0, "rw").fails(1, "there is no directory");
    source.0.warmfs_with(["seal", &source.url()], "").fails(1, "only to s3://");
}

#[test]
fn a_slow_directory_is_listed_in_parallel_and_a_second_epoch_never_reaches_it() {
    let (source, files) = (Dir::new(), small_files(1500, |n| format!("class-{}/{n}", n % 50)));
    source.fill(&files);
    let slow = SlowDir::over(&source.path());
    let mount = source.0.mount_at(&source.0.mount_point(), [format!("file://{}", slow.path().display())], "");
    rig::wait_until("all is listed", || mount.status()["mounts"][0]["index"]["complete"] == true);
    assert!(slow.peak_calls() >= 8, "{} calls at once", slow.peak_calls());
    assert_files(&rig::files_under(mount.path()), &files);
    rig::wait_until("no request runs", || mount.figure("store_requests_in_flight") == 0);
    let calls = slow.calls();
    assert_files(&rig::files_under(mount.path()), &files);
    assert_eq!(slow.calls(), calls);
}
