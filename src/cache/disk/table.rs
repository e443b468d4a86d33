//! Where each small object is: a hash table in a file, read with `pread`.
//!
//! The table is only a hint. A record names its own key, so a stale or damaged slot is a miss.
//! Evicting a segment leaves its slots behind; a bucket is swept when it fills up.

use std::fs::{self, File};
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::os::unix::fs::FileExt;

use bytes::{Buf, BufMut};

use super::layout::{self, Layout, PAGE, allocated};
use super::ledger::Totals;
use super::waiting::{self, Descriptor};
use crate::cache::item::Key;

const SLOT_BYTES: usize = 16;
const BUCKET_BYTES: u64 = 1024;
/// Just after doubling, about a quarter of the slots are in use.
pub const BYTES_PER_OBJECT: u64 = 4 * SLOT_BYTES as u64;
/// Records start at multiples of this, which also keeps copies out of them fast.
pub const ALIGN: u64 = 64;

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Place {
    /// Never zero, which marks a free slot.
    pub segment: u32,
    pub offset: u64,
}

fn decode(mut slot: &[u8]) -> Option<(u64, Place)> {
    let hash = slot.get_u64_le();
    let place = Place { segment: slot.get_u32_le(), offset: u64::from(slot.get_u32_le()) * ALIGN };
    (place.segment != 0).then_some((hash, place))
}

pub struct Bucket {
    pub bytes: [u8; BUCKET_BYTES as usize],
    pub offset: u64,
    hash: u64,
}

impl Bucket {
    fn slots(&self) -> impl Iterator<Item = Option<(u64, Place)>> {
        self.bytes.chunks_exact(SLOT_BYTES).map(decode)
    }

    pub fn place(&self) -> Option<Place> {
        let (slots, hash) = (self.bytes.as_chunks::<SLOT_BYTES>().0, self.hash.to_le_bytes());
        slots
            .iter()
            .find(|slot| slot.starts_with(&hash))
            .and_then(|slot| decode(slot))
            .map(|(_, place)| place)
    }

    /// The slot that has the key, or else a free one.
    pub fn slot(&self) -> Option<usize> {
        let own = self.slots().position(|slot| slot.is_some_and(|(hash, _)| hash == self.hash));
        own.or_else(|| self.slots().position(|slot| slot.is_none()))
    }

    pub fn sweep(&mut self, exists: impl Fn(u32) -> bool) {
        for slot in self.bytes.chunks_exact_mut(SLOT_BYTES) {
            if decode(slot).is_some_and(|(_, place)| !exists(place.segment)) {
                slot.fill(0);
            }
        }
    }

    pub fn set(&mut self, slot: usize, place: Option<Place>) {
        let mut fields = &mut self.bytes[slot * SLOT_BYTES..][..SLOT_BYTES];
        let Some(place) = place else { return fields.fill(0) };
        fields.put_u64_le(self.hash);
        fields.put_u32_le(place.segment);
        fields.put_u32_le((place.offset / ALIGN) as u32);
    }
}

pub struct Table {
    pub file: Descriptor,
    pub bytes: u64,
}

impl Table {
    /// `None` if there is none, or its length shows that it was cut.
    pub fn open(layout: &Layout) -> io::Result<Option<Self>> {
        let Some(file) = layout::if_present(waiting::open(&layout.file("table"), true))? else {
            return Ok(None);
        };
        let bytes = file.metadata()?.len();
        Ok((bytes >= PAGE && bytes.is_power_of_two()).then_some(Self { file: file.into(), bytes }))
    }

    /// The key's bucket, still to be read.
    pub fn bucket(&self, key: Key) -> Bucket {
        let hash = key.short();
        Bucket { bytes: [0; _], offset: self.offset_of(hash), hash }
    }

    /// By the hash's top bits, so that doubling splits each bucket into two neighbours.
    fn offset_of(&self, hash: u64) -> u64 {
        (hash >> (64 - (self.bytes / BUCKET_BYTES).ilog2())) * BUCKET_BYTES
    }

    pub fn write(&self, bucket: &Bucket) -> io::Result<()> {
        self.file.write_all_at(&bucket.bytes, bucket.offset)
    }

    /// Replaces the table by one of twice the size, or by an empty one. Readers keep the old file until
    /// they miss in it.
    pub fn replace(layout: &Layout, old: Option<&Self>, totals: &mut Totals) -> io::Result<()> {
        let (path, temporary) = (layout.file("table"), layout.file("table.new"));
        let before = fs::metadata(&path).map_or(0, |found| allocated(&found));
        let file = layout::private().create(true).truncate(true).open(&temporary)?;
        let new = Self { file: file.into(), bytes: old.map_or(PAGE, |old| 2 * old.bytes) };
        let filled = match old {
            Some(old) => File::open(&path).and_then(|source| new.split_from(source, old.bytes)),
            None => new.file.write_all_at(&[0; PAGE as usize], 0),
        };
        filled
            .and_then(|()| fs::rename(&temporary, &path))
            .inspect_err(|_| drop(fs::remove_file(&temporary)))?;
        totals.resize(before, allocated(&new.file.metadata()?), false);
        Ok(())
    }

    fn split_from(&self, old: File, old_bytes: u64) -> io::Result<()> {
        let mut source = BufReader::with_capacity(64 << 10, old);
        let mut sink = BufWriter::with_capacity(64 << 10, &*self.file);
        let mut bucket = [0; BUCKET_BYTES as usize];
        for offset in (0..old_bytes).step_by(BUCKET_BYTES as usize) {
            source.read_exact(&mut bucket)?;
            for half in [2 * offset, 2 * offset + BUCKET_BYTES] {
                let mut split = bucket;
                for slot in split.chunks_exact_mut(SLOT_BYTES) {
                    if decode(slot).is_some_and(|(hash, _)| self.offset_of(hash) != half) {
                        slot.fill(0);
                    }
                }
                sink.write_all(&split)?;
            }
        }
        sink.flush()
    }
}
