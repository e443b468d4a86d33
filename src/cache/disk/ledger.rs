//! How much all daemons together have allocated in one `cache_dir`, and the lock they take to change it.
//!
//! The files' own sizes are the truth. The ledger is their running sum, which each survey corrects,
//! so a crash or a deletion from outside misleads it only until then.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use bytes::{Buf, BufMut};
use parking_lot::{Mutex, MutexGuard};

use crate::cache::checksum::{seal, unseal};

const RECORD_BYTES: usize = 32;
const LOCK_PATIENCE: Duration = Duration::from_secs(10);

/// Keeps out other threads and other processes. The kernel drops it when its process dies.
pub struct Exclusive<'a> {
    file: &'a File,
    _turn: MutexGuard<'a, ()>,
}

impl<'a> Exclusive<'a> {
    /// `flock` belongs to the open file, so the threads that share one first take `turn`.
    pub fn take(file: &'a File, turn: &'a Mutex<()>) -> io::Result<Self> {
        super::waiting::wait()?;
        let turn = turn.try_lock_for(LOCK_PATIENCE).ok_or(io::ErrorKind::TimedOut)?;
        file.lock()?;
        Ok(Self { file, _turn: turn })
    }
}

impl Drop for Exclusive<'_> {
    fn drop(&mut self) {
        let _ = self.file.unlock();
    }
}

/// `charged` and `freed` only grow, so that a survey can tell what happened while it ran.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Totals {
    pub charged: u64,
    pub freed: u64,
    pub pinned: u64,
}

impl Totals {
    pub fn used(&self) -> u64 {
        self.charged.saturating_sub(self.freed)
    }

    /// Records that some files went from `before` to `after` allocated bytes.
    pub fn resize(&mut self, before: u64, after: u64, pinned: bool) {
        self.charged += after.saturating_sub(before);
        self.freed = (self.freed + before.saturating_sub(after)).min(self.charged);
        if pinned {
            self.pinned = (self.pinned + after).saturating_sub(before);
        }
    }

    /// Takes in a count of the files that began when the totals were `start`.
    pub fn reconcile(&mut self, start: Self, counted: u64, counted_pinned: u64) {
        if *self == start {
            self.pinned = counted_pinned;
        }
        let least = counted.saturating_sub(self.freed.saturating_sub(start.freed));
        let most = counted + self.charged.saturating_sub(start.charged);
        self.resize(self.used(), self.used().clamp(least, most), false);
    }
}

pub struct Ledger {
    pub file: File,
    turn: Mutex<()>,
}

impl Ledger {
    pub fn new(file: File) -> Self {
        Self { file, turn: Mutex::new(()) }
    }

    /// The totals without the lock; `None` if they are damaged or being written.
    pub fn glance(&self) -> Option<Totals> {
        let mut sealed = [0; RECORD_BYTES];
        super::waiting::read_exact(&self.file, &mut sealed, 0).ok()?;
        let mut fields = unseal(&sealed)?;
        Some(Totals { charged: fields.get_u64_le(), freed: fields.get_u64_le(), pinned: fields.get_u64_le() })
    }

    /// Runs `change` under the lock, and saves the totals even if it fails halfway.
    pub fn edit<T, E: From<io::Error>>(
        &self,
        change: impl FnOnce(&mut Totals) -> Result<T, E>,
    ) -> Result<T, E> {
        let _lock = Exclusive::take(&self.file, &self.turn)?;
        let found = self.glance();
        let mut totals = found.unwrap_or(Self::UNKNOWN);
        let outcome = change(&mut totals);
        if found != Some(totals) {
            let mut fields = Vec::new();
            [totals.charged, totals.freed, totals.pinned]
                .into_iter()
                .for_each(|field| fields.put_u64_le(field));
            self.file.write_all_at(&seal(fields, RECORD_BYTES), 0)?;
        }
        outcome
    }

    /// A new or damaged ledger reads as fuller than any drive, so the first write asks for a survey.
    const UNKNOWN: Totals = Totals { charged: 1 << 56, freed: 0, pinned: 0 };

    pub fn is_unknown(totals: &Totals) -> bool {
        totals.used() > Self::UNKNOWN.charged / 2
    }
}
