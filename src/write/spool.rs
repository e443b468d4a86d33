//! A mount's directory in `spool_dir`.
//!
//! ```text
//! spool_dir/ID/spool.json   the format, and where the data belongs
//! spool_dir/ID/journal      what is owed
//! spool_dir/ID/data/N       file contents
//! spool_dir/set-aside/      what recovery could not publish
//! ```
//!
//! Whoever holds the `flock` on `ID` owns all of it, so two daemons never work on one entry.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::config::{Connection, Location, Scheme, UploadChecksum, Writers, boot_id};

const FORMAT: u64 = 1;
const HEADER: &str = "spool.json";

#[derive(Debug, thiserror::Error)]
pub enum SpoolError {
    #[error("cannot use the spool at {}: {cause}", path.display())]
    Io { path: PathBuf, cause: io::Error },
    #[error("spool_dir {} belongs to another user", .0.display())]
    NotOurs(PathBuf),
    #[error("the spool at {} has format {format}; it needs a newer warmfs and was left untouched", path.display())]
    Newer { path: PathBuf, format: u64 },
}

pub(super) fn at(path: &Path) -> impl Fn(io::Error) -> SpoolError {
    |cause| SpoolError::Io { path: path.to_owned(), cause }
}

/// All that `recover` needs besides credentials.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Header {
    #[serde(default, skip_serializing_if = "Scheme::is_s3")]
    pub scheme: Scheme,
    pub bucket: String,
    pub prefix: String,
    pub store_identity: String,
    pub overlay: bool,
    pub connection: Connection,
    pub storage_class: Option<String>,
    pub sse: Option<String>,
    pub sse_kms_key: Option<String>,
    pub upload_checksum: UploadChecksum,
    pub writers: Writers,
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    format: u64,
    #[serde(flatten)]
    rest: T,
}

impl Header {
    pub fn location(&self) -> Location {
        Location { scheme: self.scheme, bucket: self.bucket.clone(), prefix: self.prefix.clone() }
    }

    pub fn is_same_tree(&self, other: &Self) -> bool {
        (&self.store_identity, &self.prefix, self.overlay)
            == (&other.store_identity, &other.prefix, other.overlay)
    }

    fn read(dir: &Path) -> Result<Self, SpoolError> {
        let path = dir.join(HEADER);
        let text = fs::read(&path).map_err(at(&path))?;
        let bad = |error: serde_json::Error| at(&path)(error.into());
        match serde_json::from_slice::<Versioned<serde::de::IgnoredAny>>(&text).map_err(bad)?.format {
            ..=FORMAT => serde_json::from_slice(&text).map_err(bad),
            format => Err(SpoolError::Newer { path: dir.to_owned(), format }),
        }
    }
}

pub struct Spool {
    dir: PathBuf,
    lock: File,
    next_file: AtomicU64,
    used_bytes: AtomicU64,
    /// Ids and sizes of files that nothing refers to any more.
    garbage: Mutex<Vec<(u64, u64)>>,
}

/// One entry of `spool_dir`.
pub enum Found {
    Abandoned(Arc<Spool>, Box<Header>),
    InUse,
    Unusable(SpoolError),
}

impl Spool {
    /// Every spool under `root`, oldest first. Each is locked only when the iterator reaches it, and only
    /// if its header is `wanted`: a look must not keep another daemon from its spool.
    pub fn find(
        root: &Path,
        wanted: impl Fn(&Header) -> bool,
    ) -> Result<impl Iterator<Item = Found>, SpoolError> {
        let entries = match fs::read_dir(root) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
            entries => entries.and_then(Iterator::collect).map_err(at(root))?,
        };
        let mut dirs: Vec<_> =
            entries.iter().map(fs::DirEntry::path).filter(|d| d.join(HEADER).exists()).collect();
        dirs.sort();
        Ok(dirs.into_iter().filter_map(move |dir| {
            let found = Header::read(&dir).and_then(|header| match wanted(&header) {
                true => {
                    Ok(Some(Self::lock(&dir)?.map_or(Found::InUse, |s| Found::Abandoned(s, header.into()))))
                }
                false => Ok(None),
            });
            // Its owner may have finished and removed it meanwhile.
            found.unwrap_or_else(|error| Some(Found::Unusable(error))).filter(|_| dir.join(HEADER).exists())
        }))
    }

    pub fn create(root: &Path) -> Result<Arc<Self>, SpoolError> {
        private_dir(root).map_err(at(root))?;
        let metadata = fs::metadata(root).map_err(at(root))?;
        let me = nix::unistd::geteuid().as_raw();
        // In another user's directory that user could swap our files, unless it is sticky like /tmp.
        if metadata.uid() != me && metadata.mode() & libc::S_ISVTX == 0 {
            return Err(SpoolError::NotOurs(root.to_owned()));
        }
        // A directory that holds other things is not ours to close; each spool in it is private anyway.
        if metadata.mode() & libc::S_ISVTX == 0 && fs::read_dir(root).map_err(at(root))?.next().is_none() {
            fs::set_permissions(root, fs::Permissions::from_mode(0o700)).map_err(at(root))?;
        }
        let now = std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis();
        let dir = root.join(format!("{now:012x}-{:016x}", fastrand::u64(..)));
        private_dir(&dir.join("data")).map_err(at(&dir))?;
        Self::lock(&dir)?.ok_or_else(|| at(&dir)(io::ErrorKind::WouldBlock.into()))
    }

    fn lock(dir: &Path) -> Result<Option<Arc<Self>>, SpoolError> {
        let lock = File::open(dir).map_err(at(dir))?;
        if lock.metadata().map_err(at(dir))?.uid() != nix::unistd::geteuid().as_raw() {
            return Err(SpoolError::NotOurs(dir.to_owned()));
        }
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => return Ok(None),
            result => result.map_err(|error| at(dir)(error.into()))?,
        }
        let (dir, garbage) = (dir.to_owned(), Mutex::default());
        Ok(Some(Arc::new(Self { dir, lock, next_file: 1.into(), used_bytes: 0.into(), garbage })))
    }

    pub fn write_header(&self, header: &Header) -> Result<(), SpoolError> {
        let write = || -> io::Result<()> {
            let text = serde_json::to_vec_pretty(&Versioned { format: FORMAT, rest: header })?;
            let mut file = tempfile::NamedTempFile::new_in(&self.dir)?;
            file.write_all(&text)?;
            file.as_file().sync_all()?;
            file.persist(self.dir.join(HEADER))?;
            self.lock.sync_all()?;
            File::open(self.root())?.sync_all()
        };
        // On a full drive an earlier header will do: it names the same tree.
        let can_stay = |error: &io::Error| is_full(error) && self.dir.join(HEADER).exists();
        write().or_else(|error| if can_stay(&error) { Ok(()) } else { Err(error) }).map_err(at(&self.dir))
    }

    pub fn dir(&self) -> &Path {
        &self.dir
    }

    pub fn root(&self) -> &Path {
        self.dir.parent().unwrap_or(&self.dir)
    }

    /// Unique among all writers of a prefix.
    pub fn id(&self) -> String {
        self.dir.file_name().unwrap_or_default().to_string_lossy().into_owned()
    }

    pub fn data_dir(&self) -> PathBuf {
        self.dir.join("data")
    }

    pub fn data_path(&self, id: u64) -> PathBuf {
        self.dir.join(format!("data/{id}"))
    }

    /// Blocking. Without this, power loss can leave the journal naming a file that no longer exists.
    pub fn sync_names(&self) -> io::Result<()> {
        File::open(self.data_dir())?.sync_all()
    }

    /// Changes whenever writes that were never synced may have been lost.
    pub fn epoch(&self) -> String {
        let boot = boot_id().unwrap_or_default();
        format!("{}/{}", boot.trim(), self.lock.metadata().map_or(0, |metadata| metadata.dev()))
    }

    pub fn next_file_id(&self) -> u64 {
        self.next_file.fetch_add(1, SeqCst)
    }

    pub fn skip_file_ids(&self, through: u64) {
        self.next_file.fetch_max(through.saturating_add(1), SeqCst);
    }

    pub fn used_bytes(&self) -> u64 {
        self.used_bytes.load(SeqCst)
    }

    pub fn recount(&self, old_bytes: u64, new_bytes: u64) {
        self.used_bytes.fetch_add(new_bytes.wrapping_sub(old_bytes), SeqCst);
    }

    /// The drive's size and what is free of it.
    pub fn drive_bytes(&self) -> (u64, u64) {
        nix::sys::statvfs::fstatvfs(&self.lock).map_or((0, 0), |drive| {
            (drive.blocks() * drive.fragment_size(), drive.blocks_available() * drive.fragment_size())
        })
    }

    pub fn discard(&self, id: u64, bytes: u64) {
        self.garbage.lock().push((id, bytes));
    }

    pub fn has_garbage(&self) -> bool {
        !self.garbage.lock().is_empty()
    }

    /// Blocking. Deletes the discarded files once `sync_journal` has made it safe.
    pub fn collect_garbage(&self, sync_journal: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
        let garbage = self.garbage.lock().clone();
        sync_journal()?;
        for &(id, bytes) in &garbage {
            // It may have moved to the cache.
            let _ = fs::remove_file(self.data_path(id));
            self.recount(bytes, 0);
        }
        self.garbage.lock().drain(..garbage.len());
        Ok(())
    }

    /// Blocking. For a spool that owes nothing.
    pub fn remove(&self) -> io::Result<()> {
        // The header goes first: a crash halfway must not leave what looks like a damaged spool.
        fs::remove_file(self.dir.join(HEADER))?;
        fs::remove_dir_all(&self.dir)
    }

    pub fn unlock(&self) {
        let _ = self.lock.unlock();
    }
}

pub(super) fn is_full(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded)
}

pub(super) fn private_dir(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}
