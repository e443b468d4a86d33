//! The files of one `cache_dir`, and the header that each evictable unit starts with.

use std::fs::{self, File, Metadata, OpenOptions, Permissions};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use bytes::{Buf, BufMut};

use crate::cache::checksum::{seal, unseal};
use crate::cache::item::Key;
use crate::cache::{CacheError, Group};
use crate::private_dir::private_dir;

pub const FORMAT: u64 = 1;
const FORMAT_LABEL: &str = "warmfs cache format ";
pub const PAGE: u64 = 4096;
const OURS: [&str; 2] = ["blocks", "index"];

/// What is evicted as a whole.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Unit {
    Segment(u32),
    Object(Key),
}

#[derive(Clone)]
pub struct Layout {
    pub dir: PathBuf,
    blocks: PathBuf,
}

impl Layout {
    pub fn new(dir: &Path) -> Self {
        Self { dir: dir.to_owned(), blocks: dir.join("blocks") }
    }

    /// Makes what is missing, unless [`Self::check`] fails.
    pub fn prepare(&self) -> Result<(), CacheError> {
        self.create(self.check()?).map_err(|cause| CacheError::Unusable { dir: self.dir.clone(), cause })
    }

    /// Fails for another user's directory or a newer format. Returns whether it holds a cache.
    pub fn check(&self) -> Result<bool, CacheError> {
        let me = nix::unistd::geteuid().as_raw();
        for dir in [&self.dir, &self.blocks] {
            if fs::metadata(dir).is_ok_and(|found| found.uid() != me) {
                return Err(CacheError::NotOurs(dir.clone()));
            }
        }
        let label = fs::read_to_string(self.file("format")).unwrap_or_default();
        let format = label.trim_end().strip_prefix(FORMAT_LABEL).and_then(|number| number.parse().ok());
        if let Some(format) = format.filter(|format| *format > FORMAT) {
            return Err(CacheError::NewerFormat { dir: self.dir.clone(), format });
        }
        Ok(format == Some(FORMAT))
    }

    fn create(&self, labelled: bool) -> io::Result<()> {
        for dir in [self.segments(), self.objects()] {
            private_dir(&dir)?;
        }
        // A directory that also serves others, such as /tmp, keeps its mode.
        let only_ours = fs::read_dir(&self.dir)?
            .flatten()
            .all(|entry| OURS.iter().any(|name| entry.file_name() == *name));
        for dir in [&self.blocks].into_iter().chain(only_ours.then_some(&self.dir)) {
            if fs::metadata(dir)?.mode() & 0o077 != 0 {
                fs::set_permissions(dir, Permissions::from_mode(0o700))?;
            }
        }
        if !labelled {
            overwrite(&self.file("format"), format!("{FORMAT_LABEL}{FORMAT}\n").as_bytes())?;
        }
        Ok(())
    }

    pub fn file(&self, name: &str) -> PathBuf {
        self.blocks.join(name)
    }

    pub fn segments(&self) -> PathBuf {
        self.file("segments")
    }

    pub fn objects(&self) -> PathBuf {
        self.file("objects")
    }

    /// The file that starts with the unit's header, and whose mtime is its last use.
    pub fn head(&self, unit: Unit) -> PathBuf {
        match unit {
            Unit::Segment(id) => self.file(&format!("segments/{id:08x}")),
            Unit::Object(key) => self.file(&format!("objects/{key}.map")),
        }
    }

    pub fn data(&self, key: Key) -> PathBuf {
        self.file(&format!("objects/{key}"))
    }

    pub fn files(&self, unit: Unit) -> Vec<PathBuf> {
        match unit {
            Unit::Segment(_) => vec![self.head(unit)],
            Unit::Object(key) => vec![self.head(unit), self.data(key)],
        }
    }

    pub fn shares_file_system_with(&self, path: &Path) -> bool {
        let device = |path: &Path| fs::metadata(path).ok().map(|found| found.dev());
        device(path).is_some() && device(path) == device(&self.dir)
    }
}

/// Read and write, private, and never through a symlink.
pub fn private() -> OpenOptions {
    let mut options = OpenOptions::new();
    options.read(true).write(true).mode(0o600).custom_flags(libc::O_NOFOLLOW);
    options
}

pub fn overwrite(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let file = private().create(true).open(path)?;
    file.write_all_at(bytes, 0)?;
    file.set_len(bytes.len() as u64)
}

/// Turns "no such file" into `None`.
pub fn if_present<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

pub fn allocated(file: &Metadata) -> u64 {
    file.blocks() * 512
}

pub fn is_unlinked(file: &File) -> bool {
    file.metadata().map_or(true, |found| found.nlink() == 0)
}

/// The start of a segment or a map. Written only under the ledger's lock.
#[derive(Clone, Copy)]
pub struct Header {
    pub group: Group,
    pub pinned: bool,
    /// Of a segment: the records that the table no longer names.
    pub dead_bytes: u64,
}

impl Header {
    pub const BYTES: u64 = 64;
    const MAGIC: &[u8] = b"warmfs\0\x01";

    pub fn read(file: &File) -> Option<Self> {
        let mut sealed = [0; Self::BYTES as usize];
        super::waiting::read_exact(file, &mut sealed, 0).ok()?;
        let mut fields = unseal(&sealed)?.strip_prefix(Self::MAGIC)?;
        Some(Self {
            group: Group(fields.get_u64_le()),
            dead_bytes: fields.get_u64_le(),
            pinned: fields.get_u8() != 0,
        })
    }

    pub fn write(&self, file: &File) -> io::Result<()> {
        let mut fields = Self::MAGIC.to_vec();
        fields.put_u64_le(self.group.0);
        fields.put_u64_le(self.dead_bytes);
        fields.put_u8(self.pinned.into());
        file.write_all_at(&seal(fields, Self::BYTES as usize), 0)
    }
}
