//! A mount's directory in `spool_dir`.
//!
//! ```text
//! spool_dir/ID/spool.json   the format, and where the data belongs
//! spool_dir/ID/journal      what is owed
//! spool_dir/ID/keeper       locked while the owner's keeper lives
//! spool_dir/ID/data/N       file contents
//! spool_dir/set-aside/      what recovery could not publish
//! ```
//!
//! Whoever holds the `flock` on `ID` owns all of it, so two daemons never work on one entry.

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::{Duration, Instant};

use nix::sys::statfs::{EXT4_SUPER_MAGIC, fstatfs};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::config::{Connection, Location, Scheme, UploadChecksum, Writers, boot_id};
use crate::handover::Handover;
use crate::private_dir::private_dir;

const FORMAT: u64 = 1;
const HEADER: &str = "spool.json";
const KEEPER_LOCK: &str = "keeper";
/// A server ends within this of its keeper.
const SERVER_LAG: Duration = Duration::from_secs(10);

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

    pub(super) fn read(dir: &Path) -> Result<Self, SpoolError> {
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
    is_on_ext4: bool,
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
    /// Every spool under `root`, oldest first. Each is locked only when the iterator reaches it, and only if its
    /// header is `wanted`, so that a search doesn't lock another daemon out of its spool.
    pub fn find(
        root: &Path,
        wanted: impl Fn(&Header) -> bool,
    ) -> Result<impl Iterator<Item = Found>, SpoolError> {
        Ok(dirs_in(root)?.into_iter().filter_map(move |dir| {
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
        check_spool_dir(root)?;
        let metadata = fs::metadata(root).map_err(at(root))?;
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
        let is_orphaned =
            || File::open(dir.join(KEEPER_LOCK)).is_ok_and(|file| file.try_lock_shared().is_ok());
        let began = Instant::now();
        loop {
            match lock.try_lock() {
                Err(TryLockError::WouldBlock) if is_orphaned() && began.elapsed() < SERVER_LAG => {
                    std::thread::sleep(SERVER_LAG / 1000)
                }
                Err(TryLockError::WouldBlock) => return Ok(None),
                Err(error) => return Err(at(dir)(error.into())),
                Ok(()) => return Ok(Some(Self::of(dir.to_owned(), lock))),
            }
        }
    }

    fn of(dir: PathBuf, lock: File) -> Arc<Self> {
        let is_on_ext4 = fstatfs(&lock).is_ok_and(|drive| drive.filesystem_type() == EXT4_SUPER_MAGIC);
        Arc::new(Self {
            dir,
            lock,
            is_on_ext4,
            next_file: 1.into(),
            used_bytes: 0.into(),
            garbage: Mutex::default(),
        })
    }

    pub fn is_on_ext4(&self) -> bool {
        self.is_on_ext4
    }

    pub fn resume(dir: PathBuf, handover: &Handover) -> io::Result<Arc<Self>> {
        Ok(Self::of(dir, handover.file("spool-lock")?))
    }

    /// Has the keeper hold the lock, so that it lasts from one server to the next.
    pub fn keep(&self, handover: &Handover) {
        handover.hold("spool-lock", &self.lock);
        // The keeper locks this file. A process that finds it unlocked knows that the daemon is ending, and waits for
        // the server to release the spool.
        let marker = File::create(self.dir.join(KEEPER_LOCK)).and_then(|file| file.lock().map(|()| file));
        marker.iter().for_each(|file| handover.hold("spool-keeper", file));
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
        // If the drive is full, keep the old header, which names the same tree.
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

    /// A value that changes whenever unsynced writes may have been lost, as at a reboot.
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

/// The spools in `root`, oldest first.
pub(super) fn dirs_in(root: &Path) -> Result<Vec<PathBuf>, SpoolError> {
    let entries = match fs::read_dir(root) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
        entries => entries.and_then(Iterator::collect).map_err(at(root))?,
    };
    let mut dirs: Vec<_> =
        entries.iter().map(fs::DirEntry::path).filter(|it| it.join(HEADER).exists()).collect();
    dirs.sort();
    Ok(dirs)
}

/// Whether a daemon has the spool. This doesn't try the spool's own lock, so it keeps no daemon from taking that.
pub(super) fn has_keeper(dir: &Path) -> bool {
    File::open(dir.join(KEEPER_LOCK)).is_ok_and(|file| file.try_lock_shared().is_err())
}

/// In another user's directory that user could swap our files, unless it is sticky like /tmp.
pub fn check_spool_dir(root: &Path) -> Result<(), SpoolError> {
    let is_others =
        |it: fs::Metadata| it.uid() != nix::unistd::geteuid().as_raw() && it.mode() & libc::S_ISVTX == 0;
    if fs::metadata(root).is_ok_and(is_others) { Err(SpoolError::NotOurs(root.to_owned())) } else { Ok(()) }
}

/// Whether any spool is in `root`, in use or not.
pub fn has_spools(root: &Path) -> bool {
    let has_header =
        |entry: io::Result<fs::DirEntry>| entry.map_or(true, |it| it.path().join(HEADER).exists());
    fs::read_dir(root)
        .map_or_else(|error| error.kind() != io::ErrorKind::NotFound, |mut it| it.any(has_header))
}

pub(super) fn is_full(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded)
}
