//! Power loss: the spool is on a real ext4 image, and recovery gets only what had reached that image.

use std::fs::{self, File};
use std::io::Write;
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::process::Command;

use rig::{MIB, Mount, Reply, Rig, data};

use crate::{PATHS, uploads};

struct Drive {
    image: PathBuf,
    dir: PathBuf,
}

fn run(program: &str, args: &[&std::ffi::OsStr]) {
    let mut command = Command::new(program);
    command.args(args);
    rig::run(command).ok();
}

impl Drive {
    fn new(rig: &Rig) -> Self {
        let image = rig.path("image");
        File::create(&image).unwrap().set_len(2 << 30).unwrap();
        run("mkfs.ext4", &["-q".as_ref(), "-Jsize=4".as_ref(), "-N512".as_ref(), image.as_ref()]);
        Self::mount(image, rig.dir("drive"))
    }

    fn mount(image: PathBuf, dir: PathBuf) -> Self {
        run("mount", &["-oloop,noinit_itable".as_ref(), image.as_ref(), dir.as_ref()]);
        Self { image, dir }
    }

    fn option(&self) -> String {
        format!("spool_dir={}/spool", self.dir.display())
    }

    /// Stops the file system without writing anything back, and returns the drive as a reboot finds it.
    fn lose_power(&self, rig: &Rig, mount: &Mount) -> Self {
        const SHUTDOWN: libc::c_ulong = 0x8004_587d;
        const WITHOUT_FLUSH: u32 = 2;
        let root = File::open(&self.dir).unwrap();
        mount.daemon.signal(rig::Signal::SIGSTOP);
        // SAFETY: the ioctl reads one u32.
        assert_eq!(unsafe { libc::ioctl(root.as_raw_fd(), SHUTDOWN, &WITHOUT_FLUSH) }, 0);
        mount.kill();
        let copy = rig.path("image-after");
        run("cp", &["--sparse=always".as_ref(), self.image.as_ref(), copy.as_ref()]);
        Self::mount(copy, rig.dir("drive-after"))
    }
}

impl Drop for Drive {
    fn drop(&mut self) {
        let _ = nix::mount::umount2(&self.dir, nix::mount::MntFlags::MNT_DETACH);
    }
}

fn mount_without_store(rig: &Rig, options: &str) -> Mount {
    let mount = rig.mount("out", options);
    rig.proxy.on(|r| r.writes(), Reply::error(403, "AccessDenied"));
    mount
}

#[test]
fn what_was_fsynced_is_delivered_and_what_was_lost_is_never_uploaded() {
    for options in PATHS {
        let rig = rig::new!();
        rig.bucket.put("out/old", "old");
        let drive = Drive::new(&rig);
        let mount = mount_without_store(&rig, &format!("{options},{}", drive.option()));
        let (synced, unsynced) = (data(1, 3 * MIB), data(2, 3 * MIB));
        let mut file = File::create(mount.join("synced")).unwrap();
        file.write_all(&synced).and_then(|()| file.sync_all()).unwrap();
        drop(file);
        rig::wait_until("the release arrives", || uploads(&mount)["open_files"] == 0);
        File::open(mount.path()).unwrap().sync_all().unwrap();

        // Sized first, as safetensors does, so that its length survives without its bytes.
        let mut file = File::create(mount.join("unsynced")).unwrap();
        file.set_len(unsynced.len() as u64).and_then(|()| file.write_all(&unsynced)).unwrap();
        drop(file);
        mount.write("_SUCCESS", "");
        fs::remove_file(mount.join("old")).unwrap();
        File::open(mount.join("synced")).unwrap().sync_all().unwrap();
        let drive = drive.lose_power(&rig, &mount);

        rig.proxy.clear_rules();
        let report = rig.warmfs_with(["recover"], &drive.option());
        let bucket = rig.bucket.files("out");
        assert!(bucket["synced"] == synced);
        match bucket.get("unsynced") {
            // This test was so slow that the daemon had synced the file itself.
            Some(bytes) => assert!(*bytes == unsynced),
            None => {
                report.fails(1, "unsynced");
                assert_eq!(bucket.keys().collect::<Vec<_>>(), ["old", "synced"]);
            }
        }
    }
}

/// Waits until the daemon has synced a closed file, which it follows with a checksum in the journal.
fn wait_for_checksum(spool: &std::path::Path) {
    let has_checksum =
        |journal: &[u8]| journal.windows(7).any(|it| it.starts_with(b"\"crc\":") && it[6] != b'n');
    let journal = || fs::read(fs::read_dir(spool).ok()?.next()?.ok()?.path().join("journal")).ok();
    rig::wait_until("the daemon syncs the file", || journal().is_some_and(|journal| has_checksum(&journal)));
}

#[test]
fn the_daemon_syncs_closed_files_by_itself() {
    let rig = rig::new!();
    let drive = Drive::new(&rig);
    let mount = mount_without_store(&rig, &format!("rw,{}", drive.option()));
    mount.write("weights", data(3, 3 * MIB));
    wait_for_checksum(&drive.dir.join("spool"));
    let drive = drive.lose_power(&rig, &mount);
    rig.proxy.clear_rules();
    rig.warmfs_with(["recover"], &drive.option()).ok();
    rig::assert_same(&rig.bucket.get("out/weights"), &data(3, 3 * MIB));
}

#[test]
fn a_spool_file_that_rots_is_never_uploaded() {
    let (rig, weights) = (rig::new!(), data(4, MIB));
    let mount = mount_without_store(&rig, "rw");
    mount.write("weights", &weights);
    wait_for_checksum(&rig.spool_dir());
    mount.write("_SUCCESS", "");
    mount.sync().fails(1, "weights");
    mount.kill();
    let (name, _) =
        rig::files_under(rig.spool_dir()).into_iter().find(|(_, bytes)| *bytes == weights).unwrap();
    let mut file = File::options().write(true).open(rig.spool_dir().join(name)).unwrap();
    let mtime = file.metadata().unwrap().modified().unwrap();
    file.write_all(b"rot").and_then(|()| file.set_modified(mtime)).unwrap();

    rig.proxy.clear_rules();
    let mount = mount.remount();
    mount.sync().fails(1, "damaged");
    mount.kill();
    rig.warmfs_with(["recover"], "").fails(1, "weights is damaged");
    assert_eq!(rig.bucket.files("out").len(), 0);
}
