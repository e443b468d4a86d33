//! CRC-32C over grains of an object, and over small records.

use std::ops::Range;

use bytes::Bytes;
use crc_fast::crc32_iscsi;

use super::item::Key;

/// The unit of checksums and of presence on disk. A 4 KiB read checks one; sums cost 256 KiB a GiB.
pub const GRAIN: u64 = 16 << 10;
pub const SUM_BYTES: u64 = 4;

/// The grains that overlap a range of bytes.
pub fn grains(bytes: &Range<u64>) -> Range<u64> {
    bytes.start / GRAIN..bytes.end.div_ceil(GRAIN)
}

/// The bytes of some grains of an object of `size` bytes.
pub fn span(grains: &Range<u64>, size: u64) -> Range<u64> {
    (grains.start * GRAIN).min(size)..(grains.end * GRAIN).min(size)
}

/// Thirty bits of checksum and two flags. Zero, which is what a hole reads as, means absent.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Sum(u32);

impl Sum {
    const PRESENT: u32 = 1;
    const VERIFIED: u32 = 2;

    /// The sum is salted with the key and the grain's number, so that intact bytes from another object or offset
    /// fail.
    fn of(key: Key, grain: u64, crc: u32) -> Self {
        let salt = (key.short() ^ grain).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32;
        Self((crc ^ salt as u32) << 2 | Self::PRESENT)
    }

    /// The sums of `bytes`, which start at grain `first`.
    pub fn over(key: Key, first: u64, bytes: &[u8]) -> impl Iterator<Item = Self> {
        bytes
            .chunks(GRAIN as usize)
            .zip(first..)
            .map(move |(bytes, grain)| Self::of(key, grain, crc32_iscsi(bytes)))
    }

    /// Whether `bytes`, which start at grain `first`, are exactly what `sums` describe.
    pub fn all_match(sums: &[Self], key: Key, first: u64, bytes: &[u8]) -> bool {
        Self::over(key, first, bytes).eq(sums.iter().map(|sum| sum.with_verified(false)))
    }

    pub fn decode(bytes: &[u8]) -> Vec<Self> {
        bytes.as_chunks().0.iter().map(|sum| Self(u32::from_le_bytes(*sum))).collect()
    }

    pub fn encode(sums: impl IntoIterator<Item = Self>) -> Vec<u8> {
        sums.into_iter().flat_map(|sum| sum.0.to_le_bytes()).collect()
    }

    pub fn is_present(self) -> bool {
        self.0 & Self::PRESENT != 0
    }

    /// Whether the grain was also checked against a SHA-256.
    pub fn is_verified(self) -> bool {
        self.is_present() && self.0 & Self::VERIFIED != 0
    }

    pub fn with_verified(self, verified: bool) -> Self {
        Self(self.0 & !Self::VERIFIED | if verified && self.is_present() { Self::VERIFIED } else { 0 })
    }
}

/// The CRCs of a unit's first grains. Taken as the bytes arrive, they cost far less than once those have left the
/// CPU's cache.
#[derive(Clone, Default)]
pub struct Crcs(Vec<u32>);

impl Crcs {
    /// `arrived` is all of the unit so far.
    pub fn catch_up(&mut self, arrived: &[u8]) {
        self.0.extend(arrived.chunks_exact(GRAIN as usize).skip(self.0.len()).map(crc32_iscsi));
    }
}

/// Bytes that are offered to the cache.
#[derive(Clone)]
pub struct Offered {
    pub bytes: Bytes,
    pub crcs: Crcs,
}

impl From<Bytes> for Offered {
    fn from(bytes: Bytes) -> Self {
        Self { bytes, crcs: Crcs::default() }
    }
}

impl Offered {
    /// `range` starts at a grain.
    pub(super) fn slice(&self, range: Range<usize>) -> Self {
        let crcs = self.crcs.0.iter().take(range.end / GRAIN as usize).skip(range.start / GRAIN as usize);
        Self { crcs: Crcs(crcs.copied().collect()), bytes: self.bytes.slice(range) }
    }

    /// As [`Sum::over`].
    pub(super) fn sums(&self, key: Key, first: u64) -> impl Iterator<Item = Sum> {
        let known = self.crcs.0.iter().zip(first..).map(move |(crc, grain)| Sum::of(key, grain, *crc));
        let count = self.crcs.0.len();
        known.chain(Sum::over(key, first + count as u64, &self.bytes[count * GRAIN as usize..]))
    }
}

/// Pads a record to at least `len` bytes, the last four being its checksum.
pub fn seal(mut record: Vec<u8>, len: usize) -> Vec<u8> {
    record.resize(record.len().max(len.saturating_sub(4)), 0);
    record.extend(crc32_iscsi(&record).to_le_bytes());
    record
}

/// The record without its checksum, if that matches.
pub fn unseal(sealed: &[u8]) -> Option<&[u8]> {
    let (record, crc) = sealed.split_last_chunk()?;
    (crc32_iscsi(record) == u32::from_le_bytes(*crc)).then_some(record)
}
