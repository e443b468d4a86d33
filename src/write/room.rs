//! Back-pressure: writers wait for uploads when the spool is full.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::books::Books;
use super::figures;
use super::janitor::Janitor;
use crate::config::{Amount, Options};

/// Left free on the drive for the journal.
const DRIVE_RESERVE: u64 = 1 << 20;
/// Passthrough writes can't be made to wait, so they are offered only with this much room or more.
const AMPLE: u64 = 1 << 30;
/// The cache gives way in steps of at least this.
const GIVE_WAY: u64 = 64 << 20;

/// How long a writer waits while no upload is freeing room: a release may be on its way, or a file moving to the
/// cache.
const LULL: Duration = Duration::from_secs(2);

pub struct Room {
    books: Arc<Books>,
    janitor: Arc<Janitor>,
    limit: Mutex<Option<Amount>>,
    largest_file: AtomicU64,
    was_full: AtomicBool,
}

impl Room {
    pub(super) fn new(books: Arc<Books>, janitor: Arc<Janitor>, options: &Options) -> Arc<Self> {
        Arc::new(Self {
            books,
            janitor,
            limit: Mutex::new(options.spool_size),
            largest_file: 0.into(),
            was_full: false.into(),
        })
    }

    /// `spool_size`.
    fn limit(&self) -> Option<Amount> {
        *self.limit.lock()
    }

    pub fn set_limit(&self, limit: Option<Amount>) {
        *self.limit.lock() = limit;
    }

    /// The bytes that the spool holds, and how many more fit.
    pub fn fill(&self) -> (u64, u64) {
        let spool = self.books.spool();
        let (used, (drive, free)) = (spool.used_bytes(), spool.drive_bytes());
        let allowed = self.limit().map_or(u64::MAX, |size| size.of(drive).saturating_sub(used));
        (used, allowed.min(free.saturating_sub(DRIVE_RESERVE)))
    }

    /// How many more bytes fit.
    pub fn left(&self) -> u64 {
        self.fill().1
    }

    /// A file of this size was closed.
    pub fn saw(&self, bytes: u64) {
        self.largest_file.fetch_max(bytes, Relaxed);
    }

    pub fn is_ample(&self) -> bool {
        self.left() >= AMPLE.max(self.largest_file.load(Relaxed).saturating_mul(4))
    }

    /// Returns when `bytes` more fit. Fails with `ENOSPC` when waiting can't help.
    pub async fn wait_for(self: &Arc<Self>, bytes: u64) -> io::Result<()> {
        if self.left() >= bytes {
            return Ok(());
        }
        let began = Instant::now();
        let mut last_hope = began;
        let result = loop {
            let progress = self.books.progress();
            if self.will_drain() {
                last_hope = Instant::now();
            }
            let (is_hopeless, room) = (last_hope.elapsed() > LULL, self.clone());
            if self.books.blocking(move |_| Ok(room.make(bytes))).await? {
                break Ok(());
            }
            if is_hopeless {
                let root = self.books.spool().root().display();
                tracing::error!("the spool in {root} is full, and no upload can empty it");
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
        let can_upload = self.books.rules().uploads && self.books.stalled().is_none();
        can_upload && self.books.edit(|core| core.drain(Instant::now()))
    }

    /// Blocking. Frees what needs no upload, and says whether `bytes` fit now.
    fn make(&self, bytes: u64) -> bool {
        let _ = self.janitor.tidy();
        let drive_is_short = || self.books.spool().drive_bytes().1 < bytes.saturating_add(DRIVE_RESERVE);
        self.janitor.take_from_cache(bytes.max(GIVE_WAY), drive_is_short);
        self.left() >= bytes
    }

    pub(super) fn warn_when_full(&self) {
        let (used, room) = self.fill();
        let is_full = used > 0 && used / 4 >= room;
        if !self.was_full.swap(is_full, Relaxed) && is_full {
            let root = self.books.spool().root().display();
            tracing::warn!("the spool in {root} is over 80% full; writers will wait for uploads");
        }
    }
}
