//! The prototype's names, and its answers to the kernel.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use fuser::*;

use super::blocks::Blocks;

const FOR_GOOD: Duration = Duration::from_secs(1 << 20);
/// A file's inode is its number plus this. Directories have those below.
const FIRST_FILE: u64 = 1 << 32;

struct Tree {
    children: HashMap<(u64, OsString), u64>,
    blocks: Arc<Blocks>,
    is_writable: bool,
}

pub fn serve<'a>(paths: impl Iterator<Item = &'a str>, blocks: Arc<Blocks>, point: &Path, is_writable: bool) {
    let mut children = HashMap::new();
    for (file, path) in (FIRST_FILE..).zip(paths) {
        let (mut parent, mut names) = (1, path.split('/').peekable());
        while let Some(name) = names.next() {
            let new = if names.peek().is_some() { 2 + children.len() as u64 } else { file };
            parent = *children.entry((parent, name.into())).or_insert(new);
        }
    }
    let mut config = Config::default();
    config.mount_options = vec![if is_writable { MountOption::RW } else { MountOption::RO }];
    (config.n_threads, config.clone_fd) = (std::thread::available_parallelism().map(usize::from).ok(), true);
    let session = Session::new(Tree { children, blocks, is_writable }, point, &config).expect("a mount");
    let point = point.to_owned();
    std::thread::spawn(move || {
        let device = std::fs::metadata(point)?.dev();
        std::fs::write(
            format!("/sys/class/bdi/{}:{}/read_ahead_kb", libc::major(device), libc::minor(device)),
            "256",
        )
    });
    session.run().expect("a session");
}

impl Tree {
    fn attr(&self, ino: u64) -> FileAttr {
        let size = ino.checked_sub(FIRST_FILE).map(|file| self.blocks.size(file as usize) as u64);
        FileAttr {
            ino: INodeNo(ino),
            size: size.unwrap_or(0),
            blocks: 0,
            atime: UNIX_EPOCH,
            mtime: UNIX_EPOCH,
            ctime: UNIX_EPOCH,
            crtime: UNIX_EPOCH,
            kind: if size.is_some() { FileType::RegularFile } else { FileType::Directory },
            perm: 0o755,
            nlink: 1,
            uid: 0,
            gid: 0,
            rdev: 0,
            blksize: 128 << 10,
            flags: 0,
        }
    }
}

impl Filesystem for Tree {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> std::io::Result<()> {
        _ = config.add_capabilities(InitFlags::FUSE_PARALLEL_DIROPS);
        _ = config.set_max_background(4096);
        _ = config.set_congestion_threshold(3072);
        Ok(())
    }

    fn lookup(&self, _: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        match self.children.get(&(parent.0, name.to_owned())) {
            Some(&ino) => reply.entry(&FOR_GOOD, &self.attr(ino), Generation(0)),
            None => reply.error(Errno::ENOENT),
        }
    }

    fn getattr(&self, _: &Request, ino: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        reply.attr(&FOR_GOOD, &self.attr(ino.0));
    }

    fn open(&self, _: &Request, _: INodeNo, _: OpenFlags, _: bool, reply: ReplyOpen) {
        match self.is_writable {
            true => reply.opened(FileHandle(0), FopenFlags::FOPEN_KEEP_CACHE | FopenFlags::FOPEN_NOFLUSH),
            false => reply.error(Errno::ENOSYS),
        }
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
        self.blocks.read(((ino.0 - FIRST_FILE) as usize, offset as usize), size as usize, reply);
    }
}
