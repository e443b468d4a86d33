//! Temporary directories that may hold mounts.
//!
//! - Mounts are detached before anything is removed: removal never reaches into one, or hangs on one.
//! - All lie under one directory, which a janitor process clears however this process ends.

use std::fs;
use std::ops::Deref;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use nix::mount::{MntFlags, MsFlags};

/// `read` returns when this process is gone; the pause lets its children die too.
const JANITOR: &str = r#"
read -r _
sleep 1
cut -d ' ' -f 5 /proc/self/mountinfo | grep -F "$1/" | sort -r | while read -r point; do
    point=$(printf %b "$point")
    umount -icl "$point" || fusermount3 -uz "$point"
done
rm -rf --one-file-system "$1"
"#;

static ROOT: LazyLock<(PathBuf, Child)> = LazyLock::new(|| {
    let root = tempfile::Builder::new().prefix("warmfs-rig-").tempdir().expect("a temporary directory");
    let root = root.keep().canonicalize().expect("its real path");
    // Some tests act as another user.
    fs::set_permissions(&root, fs::Permissions::from_mode(0o755)).expect("its mode");
    let mut janitor = Command::new("sh");
    janitor.args(["-c", JANITOR, "janitor"]).arg(&root).process_group(0);
    janitor.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
    (root, janitor.spawn().expect("sh starts"))
});

/// A path that nothing has used, removed when the process ends.
pub(crate) fn unused_path() -> PathBuf {
    static NEXT: AtomicUsize = AtomicUsize::new(0);
    ROOT.0.join(NEXT.fetch_add(1, Ordering::Relaxed).to_string())
}

/// The mount points at or below `dir`, innermost first. Touches none of them.
pub(crate) fn mounts_under(dir: &Path) -> Vec<PathBuf> {
    let table = fs::read("/proc/self/mountinfo").expect("the mount table");
    let table = String::from_utf8_lossy(&table);
    let points = table.lines().rev().filter_map(|line| line.split(' ').nth(4));
    let points = points.map(|point| PathBuf::from(point.replace("\\040", " ")));
    points.filter(|point| point.starts_with(dir)).collect()
}

/// Whether anything is mounted at or below `dir`, dead mounts included.
pub fn is_mounted(dir: impl AsRef<Path>) -> bool {
    !mounts_under(dir.as_ref()).is_empty()
}

/// Detaches whatever is mounted at or below `dir`, and fails the calls that wait on it.
pub(crate) fn detach_under(dir: &Path) {
    for point in mounts_under(dir) {
        if nix::mount::umount2(&point, MntFlags::MNT_FORCE | MntFlags::MNT_DETACH).is_err() {
            let _ = Command::new("fusermount3").arg("-uzq").arg(&point).status();
        }
    }
}

/// An empty directory, removed on drop.
pub struct TempDir(PathBuf);

impl Default for TempDir {
    fn default() -> Self {
        Self::new()
    }
}

impl TempDir {
    pub fn new() -> Self {
        let path = unused_path();
        fs::create_dir(&path).expect("a temporary directory");
        Self(path)
    }
}

impl Deref for TempDir {
    type Target = Path;

    fn deref(&self) -> &Path {
        &self.0
    }
}

impl Drop for TempDir {
    fn drop(&mut self) {
        detach_under(&self.0);
        if !is_mounted(&self.0) {
            let _ = fs::remove_dir_all(&self.0);
        }
    }
}

/// An ext4 image that can be frozen, so that every write to it hangs. Needs root.
///
/// Nothing can end a program that waits for it, so it must be dropped or thawed first.
pub struct Freezer {
    drive: TempDir,
    _image: TempDir,
}

impl Default for Freezer {
    fn default() -> Self {
        Self::new()
    }
}

impl Freezer {
    fn run(program: &str, flag: &str, paths: &[&Path]) -> crate::Output {
        let mut command = std::process::Command::new(program);
        command.arg(flag).args(paths);
        crate::run(command)
    }

    pub fn new() -> Self {
        let (drive, dir) = (TempDir::new(), TempDir::new());
        let image = dir.join("image");
        fs::File::create(&image).and_then(|file| file.set_len(4 << 30)).expect("an image");
        Self::run("mkfs.ext4", "-q", &[&image]).ok();
        Self::run("mount", "-oloop,noinit_itable", &[&image, &drive]).ok();
        Self { drive, _image: dir }
    }

    pub fn path(&self) -> &Path {
        &self.drive
    }

    pub fn freeze(&self) {
        Self::run("fsfreeze", "-f", &[&self.drive]).ok();
    }

    pub fn thaw(&self) {
        Self::run("fsfreeze", "-u", &[&self.drive]);
    }
}

impl Drop for Freezer {
    fn drop(&mut self) {
        self.thaw();
    }
}

/// A tmpfs of a fixed size, for full-disk tests. Needs root.
pub struct SmallDisk(TempDir);

impl SmallDisk {
    pub fn new(bytes: usize) -> Self {
        let disk = Self(TempDir::new());
        disk.mount(MsFlags::empty(), bytes);
        disk
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    /// Grows the disk, or shrinks it to no less than it holds.
    pub fn resize(&self, bytes: usize) {
        self.mount(MsFlags::MS_REMOUNT, bytes);
    }

    /// Takes all free space, as another program would.
    pub fn fill(&self) {
        let mut filler = fs::File::options().create(true).append(true).open(self.filler()).expect("a file");
        let error = std::io::copy(&mut std::io::repeat(0), &mut filler).expect_err("the disk has an end");
        assert_eq!(error.kind(), std::io::ErrorKind::StorageFull);
    }

    /// Gives back what [`fill`](Self::fill) took.
    pub fn free(&self) {
        fs::remove_file(self.filler()).expect("the disk was filled");
    }

    fn filler(&self) -> PathBuf {
        self.0.join("filler")
    }

    fn mount(&self, flags: MsFlags, bytes: usize) {
        let options = format!("size={bytes}");
        nix::mount::mount(Some("tmpfs"), self.path(), Some("tmpfs"), flags, Some(options.as_str()))
            .expect("mounting a tmpfs, which needs root");
    }
}
