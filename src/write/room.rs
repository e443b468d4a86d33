//! Back-pressure: writers wait for uploads when the spool is full.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::op::Phase;
use super::{Ledger, figures};

/// Left free on the drive for the journal.
const DRIVE_RESERVE: u64 = 1 << 20;
/// Passthrough writes can't be made to wait, so they are offered only with this much room or more.
const AMPLE: u64 = 1 << 30;
/// The cache gives way in steps of at least this.
const GIVE_WAY: u64 = 64 << 20;

/// Nothing may seem to drain for this long while a release is on its way or a file moves to the cache.
const LULL: Duration = Duration::from_secs(2);

impl Ledger {
    /// The bytes that the spool holds, and how many more fit.
    pub fn spool_fill(&self) -> (u64, u64) {
        let (used, (drive, free)) = (self.spool.used_bytes(), self.spool.drive_bytes());
        let allowed = self.options.spool_size.map_or(u64::MAX, |size| size.of(drive).saturating_sub(used));
        (used, allowed.min(free.saturating_sub(DRIVE_RESERVE)))
    }

    /// How many more bytes fit.
    pub fn room(&self) -> u64 {
        self.spool_fill().1
    }

    pub fn has_ample_room(&self) -> bool {
        let largest = self.state.lock().largest_file;
        self.room() >= AMPLE.max(largest.saturating_mul(4))
    }

    /// Returns when `bytes` more fit. Fails with `ENOSPC` when waiting can't help.
    pub async fn room_for(self: &Arc<Self>, bytes: u64) -> io::Result<()> {
        if self.room() >= bytes {
            return Ok(());
        }
        let began = Instant::now();
        let mut last_hope = began;
        let result = loop {
            let progress = self.progress.notified();
            if self.will_drain() {
                last_hope = Instant::now();
            }
            let is_hopeless = last_hope.elapsed() > LULL;
            if self.blocking(move |ledger| Ok(ledger.make_room(bytes))).await? {
                break Ok(());
            }
            if is_hopeless {
                tracing::error!(
                    "the spool in {} is full, and no upload can empty it",
                    self.spool.root().display()
                );
                break Err(io::Error::from_raw_os_error(libc::ENOSPC));
            }
            let _ = tokio::time::timeout(Duration::from_millis(200), progress).await;
            tokio::time::sleep(Duration::from_millis(10)).await;
        };
        figures::SPOOL_WAIT.record(began.elapsed());
        result
    }

    /// Whether an upload that will free room is under way or can start; if so it starts now.
    fn will_drain(&self) -> bool {
        let state = &mut *self.state.lock();
        let is_healthy =
            self.uploads() && state.stall.is_none() && state.queue.ops().all(|op| op.failure.is_none());
        let is_free_to_go =
            |phase| phase == Phase::Data || state.holds().next().is_none() && !state.queue.is_suspended();
        let will_drain =
            is_healthy && state.queue.ops().any(|op| op.bytes() > 0 && is_free_to_go(op.phase()));
        if will_drain {
            state.queue.hurry(state.last_seq, Instant::now());
            self.work.notify_one();
        }
        will_drain || state.queue.is_advancing()
    }

    /// Blocking. Frees what needs no upload, and says whether `bytes` fit now.
    fn make_room(&self, bytes: u64) -> bool {
        let _ = self.tidy();
        let drive_is_short = || self.spool.drive_bytes().1 < bytes.saturating_add(DRIVE_RESERVE);
        if let Some((cache, _)) = self.cache.as_ref().filter(|_| drive_is_short()) {
            cache.give_way(self.spool.dir(), bytes.max(GIVE_WAY));
            if drive_is_short() {
                self.state.lock().kept = Default::default();
                cache.give_way(self.spool.dir(), bytes.max(GIVE_WAY));
            }
        }
        self.room() >= bytes
    }

    pub(super) fn warn_when_full(&self, was_full: &mut bool) {
        let (used, room) = self.spool_fill();
        let is_full = used > 0 && used / 4 >= room;
        if is_full && !*was_full {
            tracing::warn!(
                "the spool in {} is over 80% full; writers will wait for uploads",
                self.spool.root().display()
            );
        }
        *was_full = is_full;
    }
}
