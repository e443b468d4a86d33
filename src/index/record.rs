//! Nodes as they lie in the arena. A node's id is its offset in words; numbers are little-endian.
//!
//! ```text
//! every node   parent u32, kind u8, name length u8, detail length u16
//! file, link   size u64, mtime u64, name, detail (see `version`)
//! directory    three cells: listing offset, mtime, stamp; name
//! ```
//!
//! A parent's id is below its children's, so no damaged image can hold a cycle.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use super::arena::{Arena, WORD_BYTES};
use super::error::{IndexError, Result};
use super::part::Seat;
use super::version::Version;
use super::{Entry, Kind, NodeId, Placement};
use crate::config::Patterns;
use crate::origin::{Attributes, ObjectRef, SYMLINK_SUFFIX};

const FILE_HEAD_BYTES: u64 = 24;
const DIR_HEAD_BYTES: u64 = 32;
/// In the order of their stored numbers.
const KINDS: [Kind; 3] = [Kind::File, Kind::Dir, Kind::Symlink];

/// Nanoseconds since 1970, and never 0: in a directory's cell that means "not known yet".
pub fn nanos(time: SystemTime) -> u64 {
    let since = time.duration_since(UNIX_EPOCH).unwrap_or_default();
    u64::try_from(since.as_nanos()).unwrap_or(u64::MAX).max(1)
}

pub struct Nodes {
    pub arena: Arena,
    /// The time of a directory that is shown before it has been listed.
    pub mounted: u64,
    pub archives: OnceLock<Shown>,
}

/// The files that show as directories, by their paths in the mount.
pub struct Shown {
    pub patterns: Patterns,
    pub seat: Seat,
}

#[derive(Clone, Copy)]
pub struct Record<'a> {
    pub id: NodeId,
    pub parent: NodeId,
    pub kind: Kind,
    pub name: &'a str,
    /// All of a file's bytes, so equal for the same version of the same key. Empty for a directory.
    pub encoded: &'a [u8],
}

/// The parts of a directory that change.
pub struct DirCells<'a> {
    /// The offset of its first listing; 0 until there is one.
    pub listing: &'a AtomicU64,
    pub mtime: &'a AtomicU64,
    /// When the requests behind its listing began.
    pub stamp: &'a AtomicU64,
}

impl<'a> Record<'a> {
    fn number(&self, offset: usize) -> u64 {
        let bytes = self.encoded.get(offset..).and_then(<[u8]>::first_chunk);
        bytes.map_or(0, |bytes| u64::from_le_bytes(*bytes))
    }

    pub fn size(&self) -> u64 {
        self.number(8)
    }

    pub fn file_mtime(&self) -> u64 {
        self.number(16)
    }

    fn detail(&self) -> Option<&'a [u8]> {
        self.encoded.get(FILE_HEAD_BYTES as usize + self.name.len()..)
    }

    pub fn attributes(&self) -> Attributes {
        self.detail().and_then(Version::attributes_in).unwrap_or_default()
    }

    pub fn is_same_version(&self, other: &Record) -> bool {
        self.id == other.id || self.kind != Kind::Dir && self.encoded == other.encoded
    }
}

fn encode_head(out: &mut Vec<u8>, parent: NodeId, kind: Kind, name: &str) {
    out.clear();
    out.extend_from_slice(&parent.slot().to_le_bytes());
    out.extend_from_slice(&[kind as u8, name.len() as u8, 0, 0]);
}

/// Leaves in `out` the record of a file or symlink.
pub fn encode_file(
    out: &mut Vec<u8>,
    parent: NodeId,
    kind: Kind,
    name: &str,
    version: &Version,
) -> Result<()> {
    encode_head(out, parent, kind, name);
    out.extend_from_slice(&version.size.to_le_bytes());
    out.extend_from_slice(&version.mtime.to_le_bytes());
    out.extend_from_slice(name.as_bytes());
    let detail_start = out.len();
    version.encode_detail(out);
    let detail_len = u16::try_from(out.len() - detail_start)
        .map_err(|_| IndexError::BadListing { prefix: name.into(), problem: "an ETag is too long" })?;
    out[6..8].copy_from_slice(&detail_len.to_le_bytes());
    Ok(())
}

impl Nodes {
    pub fn new(arena: Arena, mounted: u64) -> Result<Self> {
        let nodes = Self { arena, mounted, archives: OnceLock::new() };
        if nodes.arena.len() == 0 {
            nodes.arena.append(&[0; WORD_BYTES as usize])?;
            nodes.add_dir(NodeId(0), "")?;
        }
        nodes.dir(NodeId::ROOT)?;
        Ok(nodes)
    }

    pub fn add(&self, encoded: &[u8]) -> Result<NodeId> {
        Ok(NodeId(self.arena.append(encoded)? / WORD_BYTES))
    }

    pub fn add_dir(&self, parent: NodeId, name: &str) -> Result<NodeId> {
        let mut record = Vec::with_capacity(DIR_HEAD_BYTES as usize + name.len());
        encode_head(&mut record, parent, Kind::Dir, name);
        record.resize(DIR_HEAD_BYTES as usize, 0);
        record.extend_from_slice(name.as_bytes());
        self.add(&record)
    }

    /// Whether `id` may be passed to [`Nodes::get`] without being taken for damage.
    pub fn contains(&self, id: NodeId) -> bool {
        (1..self.arena.len() / WORD_BYTES).contains(&id.0)
    }

    pub fn get(&self, id: NodeId) -> Result<Record<'_>> {
        let offset = id.0.saturating_mul(WORD_BYTES);
        let &[p0, p1, p2, p3, kind, name_len, d0, d1] = self.arena.bytes(offset, WORD_BYTES)? else {
            return Err(self.arena.damaged());
        };
        let parent = NodeId::of_slot(u32::from_le_bytes([p0, p1, p2, p3]));
        let kind =
            KINDS.get(usize::from(kind)).filter(|_| parent < id).ok_or_else(|| self.arena.damaged())?;
        let (encoded, name) = if *kind == Kind::Dir {
            (&[][..], self.arena.bytes(offset + DIR_HEAD_BYTES, name_len.into())?)
        } else {
            let name_end = FILE_HEAD_BYTES + u64::from(name_len);
            let encoded = self.arena.bytes(offset, name_end + u64::from(u16::from_le_bytes([d0, d1])))?;
            (encoded, &encoded[FILE_HEAD_BYTES as usize..name_end as usize])
        };
        let name = str::from_utf8(name).map_err(|_| self.arena.damaged())?;
        Ok(Record { id, parent, kind: *kind, name, encoded })
    }

    pub fn at(&self, slot: u32) -> Result<Record<'_>> {
        self.get(NodeId::of_slot(slot))
    }

    pub fn dir(&self, id: NodeId) -> Result<DirCells<'_>> {
        if !self.contains(id) || self.get(id)?.kind != Kind::Dir {
            return Err(IndexError::NotADirectory);
        }
        match self.arena.cells((id.0 + 1) * WORD_BYTES, 3)? {
            [listing, mtime, stamp] => Ok(DirCells { listing, mtime, stamp }),
            _ => Err(self.arena.damaged()),
        }
    }

    /// A member of another archive is none.
    pub fn is_archive(&self, record: &Record) -> bool {
        let Some(Shown { patterns, seat }) = self.archives.get().filter(|_| record.kind == Kind::File) else {
            return false;
        };
        patterns.may_match(record.name)
            && self.version(record).is_ok_and(|version| !version.is_member())
            && self
                .key(record.id)
                .ok()
                .and_then(|key| seat.shown(key))
                .is_some_and(|path| patterns.matches(&path))
    }

    /// As the mount shows it.
    pub fn entry(&self, record: &Record) -> Result<Entry> {
        let entry = self.plain_entry(record)?;
        Ok(if self.is_archive(record) { Entry { kind: Kind::Dir, size: 0, ..entry } } else { entry })
    }

    /// Treats an archive as a file. Showing a directory fixes its mtime, since `tar` and `rsync` take a later change
    /// for a concurrent writer.
    pub fn plain_entry(&self, record: &Record) -> Result<Entry> {
        let mtime = if record.kind == Kind::Dir {
            let cell = self.arena.cell((record.id.0 + 2) * WORD_BYTES)?;
            if cell.load(Ordering::Relaxed) == 0 {
                let _ = cell.compare_exchange(0, self.mounted, Ordering::Relaxed, Ordering::Relaxed);
            }
            cell.load(Ordering::Relaxed)
        } else {
            record.file_mtime()
        };
        let mtime = UNIX_EPOCH + Duration::from_nanos(mtime);
        Ok(Entry { id: record.id, kind: record.kind, size: record.size(), mtime })
    }

    /// The path below the prefix, with a `/` after each directory's name.
    pub fn key(&self, id: NodeId) -> Result<String> {
        self.key_between("", id, "")
    }

    fn key_between(&self, prefix: &str, id: NodeId, suffix: &str) -> Result<String> {
        let (mut parts, mut next) = (Vec::with_capacity(16), id);
        parts.push(suffix);
        while next != NodeId::ROOT {
            let record = self.get(next)?;
            parts.extend([if record.kind == Kind::Dir { "/" } else { "" }, record.name]);
            next = record.parent;
        }
        parts.push(prefix);
        parts.reverse();
        Ok(parts.concat())
    }

    pub fn version<'a>(&self, record: &Record<'a>) -> Result<Version<'a>> {
        record
            .detail()
            .and_then(|detail| Version::decode(record.size(), record.file_mtime(), detail))
            .ok_or_else(|| self.arena.damaged())
    }

    /// `record` is not a directory.
    pub fn object(&self, record: &Record, prefix: &str) -> Result<ObjectRef> {
        let version = self.version(record)?;
        let suffix = if record.kind == Kind::Symlink { SYMLINK_SUFFIX } else { "" };
        Ok(ObjectRef {
            key: self.key_between(prefix, record.id, suffix)?,
            size: version.size,
            etag: version.etag.map(Into::into),
            version_id: version.version_id.map(Into::into),
            sha256: version.sha256,
        })
    }

    /// `record` is not a directory.
    pub fn placement(&self, record: &Record, prefix: &str) -> Result<Placement> {
        let version = self.version(record)?;
        let mut placement = Placement::default();
        if let Some((pack, offset)) = version.pack {
            placement.pack = Some((self.object(&self.get(pack)?, prefix)?, offset));
        }
        if let Some((chunk_bytes, hashes_offset)) = version.chunks {
            let len = version.size.div_ceil(chunk_bytes.max(1)).saturating_mul(32);
            placement.chunks =
                Some((chunk_bytes, self.arena.bytes(hashes_offset, len)?.as_chunks().0.to_vec()));
        }
        Ok(placement)
    }
}
