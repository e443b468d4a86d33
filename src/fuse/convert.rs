//! Between fuser's types and ours.

use std::ffi::OsStr;
use std::time::SystemTime;

use fuser::{Errno, FileAttr, FileType, FopenFlags, INodeNo, TimeOrNow};

use super::figures;
use crate::fs::{Attr, Fs, FsError, Io, OpenMode, Opened};
use crate::index::{IndexError, Kind, NodeId};
use crate::read::ReadError;

/// What a call is about: a node, or a name in it.
pub struct Subject(pub INodeNo, pub Option<String>);

impl From<INodeNo> for Subject {
    fn from(ino: INodeNo) -> Self {
        Self(ino, None)
    }
}

impl From<(INodeNo, &Result<String, FsError>)> for Subject {
    fn from((dir, name): (INodeNo, &Result<String, FsError>)) -> Self {
        Self(dir, name.as_ref().ok().cloned())
    }
}

/// Also notes the cause of an error whose number doesn't tell it.
pub fn errno(fs: &Fs, Subject(ino, name): Subject, error: &FsError) -> Errno {
    let errno = match error {
        FsError::NotFound => return Errno::ENOENT,
        FsError::Exists => return Errno::EEXIST,
        FsError::NotADirectory => return Errno::ENOTDIR,
        FsError::IsADirectory => return Errno::EISDIR,
        FsError::NotEmpty => return Errno::ENOTEMPTY,
        FsError::NameTooLong => return Errno::ENAMETOOLONG,
        FsError::NotUtf8 => return Errno::EILSEQ,
        FsError::Reserved => return Errno::EINVAL,
        FsError::TooLarge => return Errno::EFBIG,
        FsError::ReadOnly | FsError::WriteOnce => return Errno::EROFS,
        FsError::Running => return Errno::ETXTBSY,
        FsError::BadHandle => return Errno::EBADF,
        FsError::Stale | FsError::Index(IndexError::Replaced) => return Errno::ESTALE,
        FsError::NoOpen => return Errno::ENOSYS,
        FsError::Read(ReadError::Replaced { .. }) => Errno::ESTALE,
        FsError::Spool(cause) if cause.kind() == std::io::ErrorKind::ReadOnlyFilesystem => Errno::EROFS,
        FsError::Spool(cause) => match cause.raw_os_error() {
            Some(code @ (libc::ENOSPC | libc::EDQUOT | libc::EFBIG | libc::EOPNOTSUPP)) => {
                Errno::from_i32(code)
            }
            _ => Errno::EIO,
        },
        FsError::Fleet(_)
        | FsError::Unsynced(_)
        | FsError::Index(_)
        | FsError::Read(_)
        | FsError::Store(_) => Errno::EIO,
    };
    figures::ERRORS.add(1);
    fs.note_error(NodeId(ino.0), name.as_deref(), error);
    errno
}

/// Keys are UTF-8, so no other name can be made.
pub fn name(name: &OsStr) -> Result<String, FsError> {
    match name.to_str() {
        _ if name.len() > 255 => Err(FsError::NameTooLong),
        name => name.map(str::to_owned).ok_or(FsError::NotUtf8),
    }
}

pub fn file_type(kind: Kind) -> FileType {
    match kind {
        Kind::File => FileType::RegularFile,
        Kind::Dir => FileType::Directory,
        Kind::Symlink => FileType::Symlink,
    }
}

pub fn file_attr(attr: &Attr) -> FileAttr {
    FileAttr {
        ino: INodeNo(attr.id.0),
        size: attr.size,
        blocks: attr.size.div_ceil(512),
        atime: attr.atime,
        mtime: attr.mtime,
        ctime: attr.ctime,
        kind: file_type(attr.kind),
        perm: attr.owner.mode,
        // For a directory, 1 tells `find` that the number of subdirectories is unknown.
        nlink: u32::from(attr.is_linked),
        uid: attr.owner.uid,
        gid: attr.owner.gid,
        ..ABSENT
    }
}

/// Only a reply with node id 0 makes the kernel cache a name's absence.
pub const ABSENT: FileAttr = FileAttr {
    ino: INodeNo(0),
    size: 0,
    blocks: 0,
    atime: SystemTime::UNIX_EPOCH,
    mtime: SystemTime::UNIX_EPOCH,
    ctime: SystemTime::UNIX_EPOCH,
    crtime: SystemTime::UNIX_EPOCH,
    kind: FileType::RegularFile,
    perm: 0,
    nlink: 0,
    uid: 0,
    gid: 0,
    rdev: 0,
    // Programs size their buffers by it.
    blksize: 32 << 10,
    flags: 0,
};

pub fn time(time: TimeOrNow) -> SystemTime {
    match time {
        TimeOrNow::SpecificTime(time) => time,
        TimeOrNow::Now => SystemTime::now(),
    }
}

pub fn open_mode(flags: i32) -> OpenMode {
    /// The kernel's own flag, on the file that `execve` opens.
    const EXEC: i32 = 0x20;
    let has = |flag| flags & flag != 0;
    OpenMode {
        read: flags & libc::O_ACCMODE != libc::O_WRONLY && !has(EXEC),
        write: flags & libc::O_ACCMODE != libc::O_RDONLY,
        append: has(libc::O_APPEND),
        truncate: has(libc::O_TRUNC),
        exclusive: has(libc::O_EXCL),
        sync: has(libc::O_DSYNC),
        direct: has(libc::O_DIRECT),
    }
}

pub fn open_flags(opened: &Opened) -> FopenFlags {
    let flush = if opened.wants_flush { FopenFlags::empty() } else { FopenFlags::FOPEN_NOFLUSH };
    match opened.io {
        Io::Cached { keep_pages: true } => flush | FopenFlags::FOPEN_KEEP_CACHE,
        Io::Direct => flush | FopenFlags::FOPEN_DIRECT_IO,
        Io::Passthrough(_) if opened.is_direct => flush | FopenFlags::FOPEN_DIRECT_IO,
        Io::Cached { keep_pages: false } | Io::Passthrough(_) => flush,
    }
}
