//! Reading a member of an archive, from the archive's own bytes. Nothing is cached a second time.
//!
//! A zip's CRC is checked before any byte of a member of up to 1 MiB is served, and for a larger one that is
//! deflated, at its end.

use std::num::NonZeroUsize;
use std::ops::Range;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use lru::LruCache;
use parking_lot::Mutex;

use super::content::length;
use super::inflate::Marks;
use super::tasks::blocking;
use super::{ReadError, Reader, Target};
use crate::buffer;
use crate::cache::SMALL_MAX;
use crate::index::{Extent, Index, IndexError, Method, NodeId, ReadFiles, Zipped};

/// Large members that are being inflated.
const TRACKED_MEMBERS: NonZeroUsize = NonZeroUsize::new(16).unwrap();
const INPUT_BYTES: u64 = 256 << 10;
/// Inflating less than this costs less than a trip to another thread.
const INLINE_BYTES: u64 = 64 << 10;
const ZIP_HEADER_BYTES: usize = 30;

pub struct Members {
    index: Arc<Index>,
    marks: Mutex<LruCache<NodeId, Arc<tokio::sync::Mutex<Marks>>>>,
}

#[async_trait]
impl ReadFiles for Reader {
    async fn read(&self, file: NodeId, offset: u64, len: usize) -> Result<Bytes, IndexError> {
        let parts = self.read_object(&Target::Listed(file), offset, len).await;
        parts.map(buffer::join).map_err(|error| match error {
            ReadError::Replaced { .. } => IndexError::Replaced,
            error => IndexError::Unread(error.to_string()),
        })
    }
}

impl Members {
    pub fn new(index: Arc<Index>) -> Self {
        Self { index, marks: LruCache::new(TRACKED_MEMBERS).into() }
    }

    /// `None` for a file that is an object of its own.
    pub fn find<'a>(&'a self, reader: &'a Reader, target: &Target) -> Option<Member<'a>> {
        let &Target::Listed(id) = target else { return None };
        Some(Member { members: self, reader, id, extent: self.index.extent(id)? })
    }
}

pub struct Member<'a> {
    members: &'a Members,
    reader: &'a Reader,
    id: NodeId,
    extent: Extent,
}

impl Member<'_> {
    /// Clipped at the member's end.
    pub async fn read(&self, offset: u64, len: usize) -> Result<Bytes, ReadError> {
        let Extent { offset: start, size, zipped, ref link, .. } = self.extent;
        let range = offset.min(size)..offset.saturating_add(len as u64).min(size);
        let part = |whole: &Bytes| whole.slice(range.start as usize..range.end as usize);
        match (link, zipped) {
            _ if range.is_empty() => Ok(Bytes::new()),
            (Some(link), _) => Ok(part(link)),
            (None, None) => self.bytes(start + range.start, length(&range)).await,
            (None, Some(zipped)) if size <= SMALL_MAX => {
                self.unzip(zipped, 0..size).await.map(|whole| part(&whole))
            }
            (None, Some(zipped)) => self.unzip(zipped, range).await,
        }
    }

    fn bad(&self, problem: &'static str) -> ReadError {
        ReadError::BadMember { path: self.members.index.path(self.id).unwrap_or_default(), problem }
    }

    /// Of the archive.
    async fn bytes(&self, offset: u64, len: u64) -> Result<Bytes, ReadError> {
        let parts =
            self.reader.read_object(&Target::Listed(self.extent.archive), offset, len as usize).await?;
        let bytes = buffer::join(parts);
        if bytes.len() as u64 == len { Ok(bytes) } else { Err(self.bad("the archive ends within it")) }
    }

    async fn unzip(&self, zipped: Zipped, range: Range<u64>) -> Result<Bytes, ReadError> {
        let header = self.bytes(self.extent.offset, ZIP_HEADER_BYTES as u64).await?;
        if !header.starts_with(b"PK\x03\x04") {
            return Err(self.bad("its header is damaged"));
        }
        // Use the lengths of the name and the extra field from this header. The zip's directory may have different
        // ones.
        let lengths = header[26..].as_chunks().0.iter().map(|length| u64::from(u16::from_le_bytes(*length)));
        let (start, size) =
            (self.extent.offset + ZIP_HEADER_BYTES as u64 + lengths.sum::<u64>(), self.extent.size);
        let (bytes, crc) = match zipped.method {
            Method::Stored => {
                let bytes = self.bytes(start + range.start, length(&range)).await?;
                (bytes.clone(), (range == (0..size)).then(|| crc_fast::crc32_iso_hdlc(&bytes)))
            }
            Method::Deflated => self.inflate(start..start + zipped.bytes, range).await?,
            Method::Other => {
                return Err(self.bad("it is encrypted, or compressed with something other than deflate"));
            }
        };
        if crc.is_none_or(|crc| crc == zipped.crc) {
            Ok(bytes)
        } else {
            Err(self.bad("it does not match its CRC"))
        }
    }

    /// With the CRC of the whole, if `range` reaches the end.
    async fn inflate(
        &self,
        deflated: Range<u64>,
        range: Range<u64>,
    ) -> Result<(Bytes, Option<u32>), ReadError> {
        let size = self.extent.size;
        let new = || Arc::new(Marks::new(size).into());
        let marks = if size <= SMALL_MAX {
            new()
        } else {
            self.members.marks.lock().get_or_insert(self.id, new).clone()
        };
        let mut marks: tokio::sync::OwnedMutexGuard<Marks> = marks.lock_owned().await;
        let (mut inflater, mut output) =
            (marks.before(range.start), Vec::with_capacity(length(&range) as usize));
        while inflater.given < range.end {
            let start = deflated.start + inflater.taken;
            let (input, wanted) =
                (self.bytes(start, INPUT_BYTES.min(deflated.end - start)).await?, range.clone());
            let advance =
                move || (marks.advance(&mut inflater, &input, &wanted, &mut output), marks, inflater, output);
            let outcome;
            (outcome, marks, inflater, output) =
                if size <= INLINE_BYTES { advance() } else { blocking(advance).await? };
            outcome.map_err(|problem| self.bad(problem))?;
        }
        let crc = (range.end == size).then(|| inflater.crc());
        marks.keep(inflater);
        Ok((output.into(), crc))
    }
}
