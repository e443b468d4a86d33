//! One `cache_dir` for the daemon's whole life: opened again whenever it fails or is cleared.
//!
//! Each drive has its own upkeep thread and queues, so one that hangs holds up no other.

use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use nix::sys::resource::{Resource, getrlimit};
use parking_lot::{Mutex, RwLock};
use rustc_hash::FxHashMap;

use super::appends::{Append, Appends};
use super::dir::{Limits, Space};
use super::health::{HUNG, Health};
use super::layout::Layout;
use super::queue::Queue;
use super::volume::Volume;
use crate::cache::item::Key;
use crate::cache::{CacheError, DriveStatus, Group, Item, figures};
use crate::config::{Amount, Options};

const TICK: Duration = Duration::from_millis(500);
const TICKS_PER_SAVE: u64 = 20;

/// How long a write may wait before the drive counts as slow.
#[derive(Clone, Copy, PartialEq)]
pub enum Patience {
    OfReader,
    OfPrefetch,
}

/// The groups and holds to register again when the volume is reopened.
#[derive(Default)]
struct Claims {
    /// Each with its source.
    groups: FxHashMap<Group, String>,
    holds: FxHashMap<Key, (Item, usize)>,
}

pub struct Drive {
    layout: Layout,
    limits: Mutex<Limits>,
    /// Gives the drive its place in each object's order of preference.
    pub seed: u64,
    pub health: Arc<Health>,
    volume: RwLock<Option<Arc<Volume>>>,
    claims: Mutex<Claims>,
    reads: Queue,
    writes: Queue,
    appends: Appends,
}

impl Drive {
    pub fn open_all(options: &Options) -> Result<Vec<Arc<Self>>, CacheError> {
        let layouts: Vec<_> = distinct_dirs(options).iter().map(|dir| Layout::new(dir)).collect();
        for layout in &layouts {
            layout.prepare().or_else(|error| if is_passing(&error) { Ok(()) } else { Err(error) })?;
        }
        let open = |layout: &Layout| {
            let queue = |name| {
                Queue::new(name).map_err(|cause| CacheError::Unusable { dir: layout.dir.clone(), cause })
            };
            let drive = Self {
                layout: layout.clone(),
                limits: Mutex::new(share_of(options, layout)),
                seed: Key::of(&[layout.dir.as_os_str().as_encoded_bytes()]).short(),
                health: Arc::new(Health::new(layout.dir.clone())),
                volume: RwLock::default(),
                claims: Mutex::default(),
                reads: queue("cache-read")?,
                writes: queue("cache-write")?,
                appends: Appends::default(),
            };
            drive.reopen();
            Ok(Arc::new(drive))
        };
        layouts.iter().map(open).collect()
    }

    fn reopen(&self) {
        let limits = *self.limits.lock();
        let opened = Volume::open(&self.layout, limits, self.health.clone());
        let volume = opened.inspect_err(|error| self.health.failed(error)).ok();
        let claims = self.claims.lock();
        if let Some(volume) = &volume {
            claims.groups.iter().for_each(|(group, source)| volume.attach(*group, source));
            volume.compare_limits();
            claims.holds.values().for_each(|(item, _)| volume.hold(item));
        }
        let _closed_outside_the_lock = std::mem::replace(&mut *self.volume.write(), volume.map(Arc::new));
    }

    /// Upkeep evicts what no longer fits.
    pub fn set_limits(&self, options: &Options) {
        let limits = share_of(options, &self.layout);
        *self.limits.lock() = limits;
        self.opened().inspect(|volume| *volume.dir.limits.lock() = limits);
    }

    fn opened(&self) -> Option<Arc<Volume>> {
        self.volume.read().clone()
    }

    /// `None` while the drive is passed over.
    pub fn volume(&self) -> Option<Arc<Volume>> {
        self.opened().filter(|_| !self.health.is_resting())
    }

    pub fn attach(&self, group: Group, source: &str) {
        self.claims.lock().groups.insert(group, source.into());
        self.opened().inspect(|volume| volume.attach(group, source));
    }

    pub fn hold(&self, item: &Item) {
        let mut claims = self.claims.lock();
        claims.holds.entry(item.key).or_insert((*item, 0)).1 += 1;
        self.opened().inspect(|volume| volume.hold(item));
    }

    pub fn release(&self, item: &Item) {
        let mut claims = self.claims.lock();
        let Some((_, count)) = claims.holds.get_mut(&item.key) else { return };
        *count -= 1;
        if *count == 0 {
            claims.holds.remove(&item.key);
            self.opened().inspect(|volume| volume.dir.marks.release(item.key));
        }
    }

    /// `None` if the drive doesn't answer.
    pub async fn read<T: Send + 'static>(&self, read: impl FnOnce() -> T + Send + 'static) -> Option<T> {
        let queued = tokio::time::timeout(HUNG, self.reads.run(read));
        queued.await.inspect_err(|_| self.health.reads_are_stuck()).ok()?
    }

    /// `None` if the drive has too many writes queued. A write that takes longer than its patience continues
    /// unawaited.
    pub async fn write<T: Send + 'static>(
        &self,
        patience: Patience,
        write: impl FnOnce() -> T + Send + 'static,
    ) -> Option<T> {
        match self.sheds(patience) {
            true => self.within(patience, self.writes.run_alone(write)).await,
            false => self.within(patience, self.writes.run(write)).await,
        }
    }

    /// Returns whether the small object was stored.
    pub async fn append(self: &Arc<Self>, patience: Patience, append: Append) -> bool {
        if self.sheds(patience) && self.appends.is_busy() {
            return false;
        }
        let (stored, is_first) = self.appends.add(append);
        if is_first {
            let drive = self.clone();
            self.writes.detach(move || drive.appends.write(|| drive.volume()));
        }
        let stored = self.within(patience, async { Some(stored.await.unwrap_or(false)) }).await;
        stored.is_none().then(|| self.appends.drop_abandoned());
        stored.unwrap_or(false)
    }

    fn sheds(&self, patience: Patience) -> bool {
        patience == Patience::OfReader && self.health.sheds_writes()
    }

    async fn within<T>(&self, patience: Patience, write: impl Future<Output = Option<T>>) -> Option<T> {
        let limit = Duration::from_secs(if patience == Patience::OfReader { 3 } else { 60 });
        tokio::time::timeout(limit, write).await.inspect_err(|_| self.health.writes_are_slow()).ok()?
    }

    fn upkeep(&self, tick: u64) {
        let Some(volume) = self.opened().filter(|volume| volume.dir.is_in_place()) else {
            return self.reopen();
        };
        volume.upkeep();
        if tick.is_multiple_of(TICKS_PER_SAVE) {
            volume.save();
        }
    }

    pub async fn close(&self) {
        let Some(volume) = self.opened() else { return };
        self.writes.run_last(move || volume.save()).await;
    }

    pub fn status(&self) -> DriveStatus {
        let space = self.opened().map(|volume| volume.dir.known_space());
        let crowded = space.is_some_and(|space| space.high < space.segment_bytes());
        let Space { used, pinned, limit, .. } = space.unwrap_or_default();
        let rival = self.opened().and_then(|volume| *volume.rival.lock());
        let (recent, usual) = self.health.latency();
        DriveStatus {
            path: self.layout.dir.clone(),
            bytes: used,
            limit_bytes: rival.map_or(limit, |rival| rival.theirs.min(limit)),
            notice: rival.map(|rival| rival.notice(&self.layout.dir)),
            pinned_bytes: pinned,
            problem: self.health.problem().or_else(|| crowded.then(|| "no room below cache_high".to_owned())),
            recent_latency_micros: recent.as_micros() as u64,
            usual_latency_micros: usual.as_micros() as u64,
        }
    }
}

pub fn distinct_dirs(options: &Options) -> BTreeSet<&PathBuf> {
    options.cache_dirs.iter().collect()
}

pub fn share_of(options: &Options, layout: &Layout) -> Limits {
    let (dirs, open_files) =
        (distinct_dirs(options), getrlimit(Resource::RLIMIT_NOFILE).map_or(1024, |(soft, _)| soft));
    let neighbours = dirs.iter().filter(|dir| layout.shares_file_system_with(dir)).count().max(1);
    Limits {
        size: match options.cache_size {
            Amount::Bytes(bytes) => Amount::Bytes(bytes / dirs.len() as u64),
            Amount::Fraction(share) => Amount::Fraction(share / neighbours as f64),
        },
        high: options.cache_high,
        low: options.cache_low,
        descriptors: (open_files / 4).min(4096) as usize / dirs.len(),
        page_cache_bytes: options.ram_cache.saturating_mul(2).max(512 << 20),
    }
}

/// Whether the error may go away, as on a full or failing drive. Such an error doesn't stop a mount; a wrong path
/// does.
fn is_passing(error: &CacheError) -> bool {
    let CacheError::Unusable { cause, .. } = error else { return false };
    matches!(cause.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded)
        || cause.raw_os_error() == Some(libc::EIO)
}

/// The thread ends once the drives are dropped.
pub fn start_upkeep(drives: &Arc<[Arc<Drive>]>, index: usize) {
    let drives = Arc::downgrade(drives);
    let work = move || {
        for tick in 1.. {
            std::thread::sleep(TICK);
            let Some(drives) = drives.upgrade() else { return };
            drives[index].upkeep(tick);
            publish_figures(&drives);
        }
    };
    if let Err(error) = std::thread::Builder::new().name("cache-upkeep".into()).spawn(work) {
        tracing::warn!("cannot start the cache's upkeep thread: {error}");
    }
}

pub fn publish_figures(drives: &[Arc<Drive>]) {
    let all: Vec<_> = drives.iter().map(|drive| drive.status()).collect();
    figures::DISK_BYTES.set(all.iter().map(|drive| drive.bytes).sum());
    figures::DISK_LIMIT_BYTES.set(all.iter().map(|drive| drive.limit_bytes).sum());
    figures::DRIVES_DEGRADED.set(all.iter().filter(|drive| drive.problem.is_some()).count() as u64);
}
