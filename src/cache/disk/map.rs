//! The file beside a large object's data: a unit header, the object's state, and a sum for each grain.

use std::fs::{File, Metadata};
use std::io;
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::LazyLock;

use bytes::{Buf, BufMut};

use super::layout::Header;
use crate::cache::checksum::{GRAIN, SUM_BYTES, Sum, seal, unseal};
use crate::cache::item::Key;
use crate::config::boot_id;

const STATE_BYTES: usize = 64;
const SUMS_AT: u64 = Header::BYTES + STATE_BYTES as u64;
/// How many sums a pass over a whole map takes at a time.
pub const BATCH_GRAINS: u64 = 16 << 10;

/// Without a boot id every daemon counts as a new boot, which costs only a second check.
static BOOT: LazyLock<Vec<u8>> =
    LazyLock::new(|| boot_id().map_or_else(|| fastrand::u128(..).to_le_bytes().into(), String::into_bytes));

pub fn file_bytes(size: u64) -> u64 {
    sums_range(&(0..size.div_ceil(GRAIN))).end
}

pub fn sums_range(grains: &Range<u64>) -> Range<u64> {
    SUMS_AT + grains.start * SUM_BYTES..SUMS_AT + grains.end * SUM_BYTES
}

pub fn batches(grains: Range<u64>, batch: u64) -> impl Iterator<Item = Range<u64>> {
    grains.clone().step_by(batch as usize).map(move |start| start..(start + batch).min(grains.end))
}

pub fn write_sums(map: &File, first: u64, sums: impl IntoIterator<Item = Sum>) -> io::Result<()> {
    map.write_all_at(&Sum::encode(sums), sums_range(&(first..first)).start)
}

/// Changes when anything touches the data file, and at each boot: after a power loss the map may
/// describe bytes that never reached the drive.
pub fn fingerprint(data: &Metadata) -> Key {
    let fields = [data.ino(), data.len(), data.ctime() as u64, data.ctime_nsec() as u64];
    Key::of(&[fields.map(u64::to_le_bytes).as_flattened(), &BOOT])
}

/// Written under the object's lock, after the sums that it counts.
#[derive(Clone, Copy, Default)]
pub struct State {
    pub present_grains: u64,
    pub verified_grains: u64,
    /// The hash that the verified grains were checked against.
    pub proof: Key,
    /// The data file's fingerprint when it was last known to hold only what we wrote or checked.
    pub seal: Key,
}

impl State {
    /// A damaged state reads as an empty one with a broken seal.
    pub fn read(map: &File) -> Self {
        let mut sealed = [0; STATE_BYTES];
        let read = super::waiting::read_exact(map, &mut sealed, Header::BYTES);
        let Some(mut fields) = read.ok().and_then(|()| unseal(&sealed)) else { return Self::default() };
        Self {
            present_grains: fields.get_u64_le(),
            verified_grains: fields.get_u64_le(),
            proof: Key(fields.get_u128_le()),
            seal: Key(fields.get_u128_le()),
        }
    }

    pub fn write(&self, map: &File) -> io::Result<()> {
        let mut fields = Vec::with_capacity(STATE_BYTES);
        fields.put_u64_le(self.present_grains);
        fields.put_u64_le(self.verified_grains);
        fields.put_u128_le(self.proof.0);
        fields.put_u128_le(self.seal.0);
        map.write_all_at(&seal(fields, STATE_BYTES), Header::BYTES)
    }

    /// Counts the change from the sums `old` to the sums `new`.
    pub fn count(&mut self, old: &[Sum], new: &[Sum]) {
        let gain = |has: fn(Sum) -> bool| {
            let count = |sums: &[Sum]| sums.iter().filter(|sum| has(**sum)).count() as i64;
            count(new) - count(old)
        };
        self.present_grains = self.present_grains.saturating_add_signed(gain(Sum::is_present));
        self.verified_grains = self.verified_grains.saturating_add_signed(gain(Sum::is_verified));
    }

    /// Returns whether the verified grains are checked against `proof`. Sets it if none has been verified yet.
    pub fn adopts(&mut self, proof: Key) -> bool {
        if self.proof == Key::default() {
            self.proof = proof;
        }
        self.proof == proof
    }
}
