//! The format of a saved index. Opening one reads only its header.
//!
//! ```text
//! "warmfsix", format u32, header length u32, header (JSON), CRC of all that
//! then the arena in blocks of 64 KiB, each followed by its CRC
//! ```
//!
//! Numbers are little-endian and CRCs are CRC-32C. A block's CRC is XORed with the header's and with
//! the block's number, so a block from another place or another image doesn't pass.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::PathBuf;
use std::sync::atomic::Ordering::Relaxed;

use crc_fast::crc32_iscsi;
use serde::{Deserialize, Serialize};

use super::arena::{MAX_BYTES, WORD_BYTES};
use super::listing::Summary;
use super::tree::Tree;

pub const BLOCK_BYTES: u64 = 64 << 10;
const FORMAT: u32 = 1;
const MAGIC: &[u8; 8] = b"warmfsix";
const LEAD_BYTES: usize = 16;
const CRC_BYTES: u64 = 4;
const MAX_HEADER_BYTES: u32 = 64 << 10;

#[derive(Debug, thiserror::Error)]
pub enum ImageError {
    #[error("it has format {0}, and this warmfs reads format {FORMAT}")]
    Newer(u32),
    #[error("it is damaged")]
    Damaged,
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// What an image is an index of.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Subject {
    /// The endpoint, bucket and prefix.
    pub source: String,
    /// Absent for a listing.
    pub manifest_etag: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Header {
    pub subject: Subject,
    pub manifest_sha256: Option<String>,
    arena_bytes: u64,
    /// Later than every stamp in the arena.
    pub clock: u64,
    pub totals: Summary,
    pub unlisted: u64,
    /// Where the ids of nodes that are in no listing lie.
    pub loose_offset: u64,
    pub loose_bytes: u64,
}

pub struct Image {
    pub file: File,
    /// Where to remove it from if it proves damaged.
    pub path: Option<PathBuf>,
    pub header: Header,
    header_crc: u32,
    first_block: u64,
}

/// The length of the header of the image in `file`.
fn read_lead(file: &File) -> Result<u32, ImageError> {
    let mut lead = [[0; 4]; LEAD_BYTES / 4];
    file.read_exact_at(lead.as_flattened_mut(), 0)?;
    let (format, header_bytes) = (u32::from_le_bytes(lead[2]), u32::from_le_bytes(lead[3]));
    match format {
        _ if lead[..2].as_flattened() != MAGIC => Err(ImageError::Damaged),
        FORMAT if header_bytes <= MAX_HEADER_BYTES => Ok(header_bytes),
        0 | FORMAT => Err(ImageError::Damaged),
        newer => Err(ImageError::Newer(newer)),
    }
}

impl Image {
    pub fn open(file: File, path: Option<PathBuf>) -> Result<Self, ImageError> {
        let mut start = vec![0; LEAD_BYTES + read_lead(&file)? as usize + CRC_BYTES as usize];
        file.read_exact_at(&mut start, 0)?;
        let (checked, stored) = start.split_last_chunk().ok_or(ImageError::Damaged)?;
        let header_crc = crc32_iscsi(checked);
        let header: Header =
            serde_json::from_slice(&checked[LEAD_BYTES..]).map_err(|_| ImageError::Damaged)?;
        let (first_block, arena_bytes) = (start.len() as u64, header.arena_bytes);
        if header_crc != u32::from_le_bytes(*stored)
            || !(1..=MAX_BYTES).contains(&arena_bytes)
            || !arena_bytes.is_multiple_of(WORD_BYTES)
            || file.metadata()?.len()
                != first_block + arena_bytes + arena_bytes.div_ceil(BLOCK_BYTES) * CRC_BYTES
        {
            return Err(ImageError::Damaged);
        }
        Ok(Self { file, path, header, header_crc, first_block })
    }

    /// Whether `file` is an image of a later format, which must be left alone.
    pub fn is_newer(file: &File) -> bool {
        matches!(read_lead(file), Err(ImageError::Newer(_)))
    }

    pub fn arena_bytes(&self) -> u64 {
        self.header.arena_bytes
    }

    pub fn block(&self, number: u64) -> Result<Vec<u8>, ImageError> {
        let len = self.arena_bytes().saturating_sub(number * BLOCK_BYTES).min(BLOCK_BYTES) as usize;
        let mut bytes = vec![0; len + CRC_BYTES as usize];
        self.file.read_exact_at(&mut bytes, self.first_block + number * (BLOCK_BYTES + CRC_BYTES))?;
        let stored = bytes.split_off(len);
        let is_intact = stored == block_crc(&bytes, number, self.header_crc);
        is_intact.then_some(bytes).ok_or(ImageError::Damaged)
    }

    /// Removes its file, unless another mount has put a new one there.
    pub fn discard(&self) {
        let (Some(path), Ok(ours)) = (&self.path, self.file.metadata()) else { return };
        if path.metadata().is_ok_and(|there| there.ino() == ours.ino()) {
            tracing::warn!("the saved index {} is damaged, and is being removed", path.display());
            let _ = std::fs::remove_file(path);
        }
    }
}

fn block_crc(bytes: &[u8], number: u64, header_crc: u32) -> [u8; 4] {
    (crc32_iscsi(bytes) ^ header_crc ^ number as u32).to_le_bytes()
}

/// Writes the tree's listings as an image. No listing changes meanwhile.
pub fn write(
    tree: &Tree,
    subject: Subject,
    manifest_sha256: Option<String>,
    out: impl Write,
) -> io::Result<()> {
    let _edit = tree.edit.lock();
    let header = prepare(tree, subject, manifest_sha256).map_err(io::Error::other)?;
    write_blocks(&header, out, |offset, len| {
        // Read as words, since a directory's time can be set at any moment.
        let words = tree.nodes.arena.cells(offset, len / WORD_BYTES).map_err(io::Error::other)?;
        Ok(words.iter().map(|word| word.load(Relaxed).to_ne_bytes()).collect::<Vec<_>>().into_flattened())
    })
}

/// Moves into the arena what an image needs from the heap.
fn prepare(tree: &Tree, subject: Subject, manifest_sha256: Option<String>) -> super::Result<Header> {
    let mut state = tree.change();
    for (dir, listing) in state.relisted() {
        tree.nodes.dir(*dir)?.listing.store(listing.persist()?, Relaxed);
    }
    let loose: Vec<u8> = state.loose.slots().flat_map(u32::to_le_bytes).collect();
    let (loose_offset, loose_bytes) = (tree.nodes.arena.append(&loose)?, loose.len() as u64);
    state.is_unsaved = false;
    let (arena_bytes, clock, totals, unlisted) =
        (tree.nodes.arena.len(), tree.now().0, state.totals, state.unlisted);
    Ok(Header { subject, manifest_sha256, arena_bytes, clock, totals, unlisted, loose_offset, loose_bytes })
}

fn write_blocks(
    header: &Header,
    mut out: impl Write,
    read: impl Fn(u64, u64) -> io::Result<Vec<u8>>,
) -> io::Result<()> {
    let json = serde_json::to_vec(header)?;
    let start = [MAGIC, &FORMAT.to_le_bytes()[..], &(json.len() as u32).to_le_bytes(), &json].concat();
    let header_crc = crc32_iscsi(&start);
    out.write_all(&[&start, &header_crc.to_le_bytes()[..]].concat())?;
    for number in 0..header.arena_bytes.div_ceil(BLOCK_BYTES) {
        let offset = number * BLOCK_BYTES;
        let mut block = read(offset, BLOCK_BYTES.min(header.arena_bytes - offset))?;
        block.extend(block_crc(&block, number, header_crc));
        out.write_all(&block)?;
    }
    Ok(())
}

/// Reads all that `bytes` hold: as an image, and as the arena of an image whose checksums are right.
#[cfg(any(test, fuzzing))]
pub fn fuzz(bytes: &[u8]) {
    let header = Header {
        subject: Subject::default(),
        manifest_sha256: None,
        arena_bytes: bytes.len() as u64 / WORD_BYTES * WORD_BYTES,
        clock: 0,
        totals: Summary::default(),
        unlisted: 0,
        loose_offset: 0,
        loose_bytes: 0,
    };
    let mut wrapped = Vec::new();
    let _ = write_blocks(&header, &mut wrapped, |offset, len| {
        Ok(bytes[offset as usize..][..len as usize].to_vec())
    });
    for image in [bytes, &wrapped] {
        let _ = read_everything(image);
    }
}

/// The keys of the files in an image.
#[cfg(any(test, fuzzing))]
pub fn read_everything(image: &[u8]) -> anyhow::Result<Vec<String>> {
    let mut file = tempfile::tempfile()?;
    file.write_all(image)?;
    let tree = Tree::new(
        &super::pages::Pages::new(None, &Default::default()),
        Some(Image::open(file, None)?),
        MAX_BYTES,
    )?;
    let (mut keys, mut dirs) = (Vec::new(), vec![super::NodeId::ROOT]);
    while let Some(dir) = dirs.pop() {
        let Some((listing, _)) = tree.listing(dir)? else { continue };
        tree.check(&listing)?;
        for record in listing.records() {
            let record = record?;
            assert!(listing.find(record.name).is_some_and(|entry| entry.id == record.id));
            if record.kind == super::Kind::Dir {
                dirs.push(record.id);
            } else {
                tree.nodes.placement(&record, "")?;
                keys.push(tree.nodes.object(&record, "")?.key);
            }
        }
    }
    Ok(keys)
}
