//! Between keys and what the file system has. All of it blocks.

use std::io;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use rustix::fs::{AtFlags, CWD, FileType, Statx, StatxFlags, StatxTimestamp, statx};
use sha2::{Digest, Sha256};

use crate::origin::{Attributes, Listed, SYMLINK_SUFFIX};

/// A marker has no versions: its directory changes with each file in it.
pub const MARKER_ETAG: &str = "directory";

pub fn kind_of(key: &str) -> FileType {
    match key {
        _ if key.ends_with('/') => FileType::Directory,
        _ if key.ends_with(SYMLINK_SUFFIX) => FileType::Symlink,
        _ => FileType::RegularFile,
    }
}

pub fn path_of(key: &str) -> PathBuf {
    format!("/{}", key.strip_suffix('/').or(key.strip_suffix(SYMLINK_SUFFIX)).unwrap_or(key)).into()
}

pub fn is_absent(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ENOTDIR | libc::ENAMETOOLONG | libc::ELOOP))
}

pub fn unless_absent<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(error) if is_absent(&error) => Ok(None),
        outcome => outcome.map(Some),
    }
}

pub struct Facts(Statx);

impl Facts {
    /// As far as this machine knows, which on NFS may be a minute behind.
    fn known(path: &Path) -> io::Result<Self> {
        Ok(Self(statx(CWD, path, AtFlags::SYMLINK_NOFOLLOW, StatxFlags::BASIC_STATS)?))
    }

    /// From the server.
    pub fn at(path: &Path) -> io::Result<Self> {
        Ok(Self(statx(
            CWD,
            path,
            AtFlags::SYMLINK_NOFOLLOW | AtFlags::STATX_FORCE_SYNC,
            StatxFlags::BASIC_STATS,
        )?))
    }

    /// From the server.
    pub fn of(file: impl AsFd) -> io::Result<Self> {
        Ok(Self(statx(file, "", AtFlags::EMPTY_PATH | AtFlags::STATX_FORCE_SYNC, StatxFlags::BASIC_STATS)?))
    }

    pub fn kind(&self) -> FileType {
        FileType::from_raw_mode(self.0.stx_mode.into())
    }

    /// The ctime is there for programs that rewrite a file in place and then set its mtime back.
    pub fn etag(&self) -> String {
        let Statx { stx_ino, stx_size, stx_mtime: mtime, stx_ctime: ctime, .. } = self.0;
        let times = [mtime.tv_sec as u64, mtime.tv_nsec.into(), ctime.tv_sec as u64, ctime.tv_nsec.into()];
        let fields: Vec<u8> =
            [stx_ino, stx_size].into_iter().chain(times).flat_map(u64::to_le_bytes).collect();
        hex::encode(&Sha256::digest(fields)[..16])
    }

    /// For how much longer a change could leave the ETag as it is, since file times advance in ticks.
    pub fn unsettled_for(&self) -> Duration {
        let tick = Duration::from_millis(if self.0.stx_ctime.tv_nsec == 0 { 2000 } else { 20 });
        time(self.0.stx_ctime).elapsed().map_or(Duration::ZERO, |age| tick.saturating_sub(age))
    }

    /// `None` if it is not the kind of thing that `key` names.
    pub fn listed(&self, key: &str) -> Option<Listed> {
        let (size, etag) = match self.kind() {
            kind if kind != kind_of(key) => return None,
            FileType::Directory => (0, MARKER_ETAG.into()),
            _ => (self.0.stx_size, self.etag()),
        };
        let Statx { stx_mode, stx_uid, stx_gid, stx_mtime, .. } = self.0;
        let own = (self.kind() == FileType::RegularFile)
            .then(|| Attributes::of_file(stx_mode.into(), stx_uid, stx_gid));
        let attributes = own.unwrap_or_default();
        Some(Listed { key: key.into(), size, etag, modified: time(stx_mtime), sha256: None, attributes })
    }
}

fn time(stamp: StatxTimestamp) -> SystemTime {
    let since = u64::try_from(stamp.tv_sec).map(|seconds| Duration::new(seconds, stamp.tv_nsec));
    since.ok().and_then(|since| UNIX_EPOCH.checked_add(since)).unwrap_or(UNIX_EPOCH)
}

/// For a name whose directory has just been read.
pub fn look(key: &str) -> io::Result<Option<Listed>> {
    Ok(unless_absent(Facts::known(&path_of(key)))?.and_then(|facts| facts.listed(key)))
}

/// NFS remembers what a name led to, or that it was absent, until it learns that the directory has changed.
pub fn refresh_parent(path: &Path) {
    _ = path.parent().map(Facts::at);
}

pub fn look_afresh(key: &str) -> io::Result<Option<Listed>> {
    let path = path_of(key);
    refresh_parent(&path);
    Ok(unless_absent(Facts::at(&path))?.and_then(|facts| facts.listed(key)))
}
