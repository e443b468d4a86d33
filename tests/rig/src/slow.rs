//! A read-only view of a directory that is as slow as a distant file server, and counts its calls.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::unix::fs::{DirEntryExt, FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, UNIX_EPOCH};

use fuser::*;
use parking_lot::Mutex;

use crate::scratch::TempDir;

const DELAY: Duration = Duration::from_millis(2);
const THREADS: usize = 64;
/// How long the kernel trusts names and attributes: NFS's least, by default.
const TRUSTED: Duration = Duration::from_secs(3);

/// Each call takes 2 ms more. Unmounted on drop.
pub struct SlowDir {
    point: TempDir,
    calls: Arc<Calls>,
}

#[derive(Default)]
struct Calls {
    total: AtomicUsize,
    running: AtomicUsize,
    peak: AtomicUsize,
}

struct Server {
    paths: Mutex<HashMap<u64, PathBuf>>,
    calls: Arc<Calls>,
}

impl SlowDir {
    /// `dir` holds only files and directories.
    pub fn over(dir: &Path) -> Self {
        let (point, calls) = (TempDir::new(), Arc::<Calls>::default());
        let server = Server { paths: Mutex::new([(1, dir.to_owned())].into()), calls: calls.clone() };
        let mut config = Config::default();
        (config.mount_options, config.n_threads) = (vec![MountOption::RO], Some(THREADS));
        let session = Session::new(server, &*point, &config).expect("mounting the slow directory");
        std::thread::spawn(move || session.run());
        Self { point, calls }
    }

    pub fn path(&self) -> &Path {
        &self.point
    }

    pub fn calls(&self) -> usize {
        self.calls.total.load(SeqCst)
    }

    /// The most calls that were under way at once.
    pub fn peak_calls(&self) -> usize {
        self.calls.peak.load(SeqCst)
    }
}

impl Server {
    /// Counts a call, and returns its inode's path after the delay.
    fn serve(&self, ino: INodeNo) -> PathBuf {
        self.calls.total.fetch_add(1, SeqCst);
        self.calls.peak.fetch_max(self.calls.running.fetch_add(1, SeqCst) + 1, SeqCst);
        std::thread::sleep(DELAY);
        self.calls.running.fetch_sub(1, SeqCst);
        self.paths.lock()[&ino.0].clone()
    }
}

fn kind(is_dir: bool) -> FileType {
    if is_dir { FileType::Directory } else { FileType::RegularFile }
}

fn attr(ino: u64, found: &fs::Metadata) -> FileAttr {
    let ctime = UNIX_EPOCH + Duration::new(found.ctime() as u64, found.ctime_nsec() as u32);
    FileAttr {
        ino: INodeNo(ino),
        size: found.len(),
        blocks: found.blocks(),
        atime: UNIX_EPOCH,
        mtime: found.modified().expect("an mtime"),
        ctime,
        crtime: UNIX_EPOCH,
        kind: kind(found.is_dir()),
        perm: 0o755,
        nlink: 1,
        uid: 0,
        gid: 0,
        rdev: 0,
        blksize: 4096,
        flags: 0,
    }
}

impl Filesystem for Server {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> std::io::Result<()> {
        _ = config.add_capabilities(InitFlags::FUSE_PARALLEL_DIROPS);
        _ = config.set_max_background(THREADS as u16);
        Ok(())
    }

    fn lookup(&self, _: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let path = self.serve(parent).join(name);
        let Ok(found) = path.metadata() else { return reply.error(Errno::ENOENT) };
        self.paths.lock().insert(found.ino(), path);
        reply.entry(&TRUSTED, &attr(found.ino(), &found), Generation(0));
    }

    fn getattr(&self, _: &Request, ino: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        match self.serve(ino).metadata() {
            Ok(found) => reply.attr(&TRUSTED, &attr(ino.0, &found)),
            Err(_) => reply.error(Errno::ESTALE),
        }
    }

    /// As on NFS, an open asks the server, and pages that were read before are kept.
    fn open(&self, _: &Request, ino: INodeNo, _: OpenFlags, _: bool, reply: ReplyOpen) {
        self.serve(ino);
        reply.opened(FileHandle(0), FopenFlags::FOPEN_KEEP_CACHE | FopenFlags::FOPEN_NOFLUSH);
    }

    fn read(
        &self,
        _: &Request,
        ino: INodeNo,
        _: FileHandle,
        offset: u64,
        size: u32,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        let mut bytes = vec![0; size as usize];
        match File::open(self.serve(ino)).and_then(|file| file.read_at(&mut bytes, offset)) {
            Ok(len) => reply.data(&bytes[..len]),
            Err(_) => reply.error(Errno::EIO),
        }
    }

    fn readdir(&self, _: &Request, ino: INodeNo, _: FileHandle, offset: u64, mut reply: ReplyDirectory) {
        let Ok(entries) = fs::read_dir(self.serve(ino)) else { return reply.error(Errno::ESTALE) };
        for (next, entry) in (1..).zip(entries.flatten()).skip(offset as usize) {
            let is_dir = entry.file_type().is_ok_and(|kind| kind.is_dir());
            if reply.add(INodeNo(entry.ino()), next, kind(is_dir), entry.file_name()) {
                break;
            }
        }
        reply.ok();
    }
}
