//! What all origins at one endpoint share: limits, windows and upload buffers.
//!
//! The mounts of one daemon use one network link and one table of descriptors, so their limits are joint.

use std::sync::{Arc, Weak};

use nix::sys::resource::{Resource, getrlimit};
use parking_lot::Mutex;
use tokio::sync::{Semaphore, SemaphorePermit};

use super::gate::{Gate, Slot};
use super::limit::Limit;
use super::pacer::Pacer;
use super::straggler::Stragglers;
use super::window::Window;
use crate::config::Options;
use crate::origin::figures;

/// As many as `max_requests` allows.
const MOST_REQUESTS: u64 = 4096;
/// A part that is being sent holds the chunk being read, and two in the HTTP client.
const CHUNKS_HELD: u64 = 3;
const CHUNK_BYTES: std::ops::RangeInclusive<u64> = 16 << 10..=256 << 10;

#[derive(Clone, Copy, PartialEq)]
struct Limits {
    max_requests: Option<usize>,
    read_limit: Option<u64>,
    upload_limit: Option<u64>,
}

impl Limits {
    fn of(&Options { max_requests, read_limit, upload_limit, .. }: &Options) -> Self {
        Self { max_requests, read_limit, upload_limit }
    }

    fn most_requests(self) -> usize {
        let descriptors = getrlimit(Resource::RLIMIT_NOFILE).map_or(1024, |(soft, _)| soft);
        self.max_requests.unwrap_or((descriptors / 4).min(MOST_REQUESTS) as usize)
    }
}

pub struct Link {
    endpoint: String,
    limits: Mutex<Option<Limits>>,
    /// As it was at first. So many idle connections are kept.
    pub most_requests: usize,
    pub requests: Gate,
    /// Readahead and prefetching.
    pub reads: Window,
    /// The parts of all uploads. Single PUTs don't queue here.
    pub parts: Window,
    read_pacer: Pacer,
    upload_pacer: Arc<Pacer>,
    /// Absent when a test has switched hedging off.
    pub(super) stragglers: Option<Stragglers>,
    /// Uploads get a quarter of `ram_cache`: this much for parts, and as much for the bodies of single PUTs.
    upload_bytes: u64,
    buffers: Semaphore,
    /// Checksums that are worked out at once.
    pub hashers: Semaphore,
}

impl Link {
    pub fn to(endpoint: &str, options: &Options) -> Arc<Self> {
        static LINKS: Mutex<Vec<Weak<Link>>> = Mutex::new(Vec::new());
        let mut links = LINKS.lock();
        links.retain(|link| link.strong_count() > 0);
        let is_it =
            |link: &Arc<Self>| link.endpoint == endpoint && *link.limits.lock() == Some(Limits::of(options));
        let known = links.iter().filter_map(Weak::upgrade).find(is_it);
        known.unwrap_or_else(|| {
            let link = Arc::new(Self::new(endpoint, options));
            link.set_limits(options);
            links.push(Arc::downgrade(&link));
            link
        })
    }

    fn new(endpoint: &str, options: &Options) -> Self {
        let upload_bytes = (options.ram_cache / 8).clamp(1 << 20, 1 << 30);
        Self {
            endpoint: endpoint.to_owned(),
            limits: Mutex::default(),
            most_requests: Limits::of(options).most_requests(),
            requests: Gate::of_requests(Limit::fixed(1)),
            reads: Window::new(&figures::READ_WINDOW),
            parts: Window::new(&figures::WRITE_WINDOW),
            read_pacer: Pacer::new(),
            upload_pacer: Arc::new(Pacer::new()),
            stragglers: options.hedge.then(Stragglers::default),
            upload_bytes,
            buffers: Semaphore::new(upload_bytes as usize),
            hashers: Semaphore::new(crate::config::cores()),
        }
    }

    /// Requests that are under way go on.
    pub fn set_limits(&self, options: &Options) {
        let (new, limits) = (Limits::of(options), &mut *self.limits.lock());
        self.read_pacer.set(new.read_limit);
        self.upload_pacer.set(new.upload_limit);
        if limits.replace(new).is_none_or(|old| old.max_requests != new.max_requests) {
            let (most, is_fixed) = (new.most_requests(), new.max_requests.is_some());
            self.requests.set_limit(if is_fixed { Limit::fixed(most) } else { Limit::adaptive(most) });
            self.reads.set(most, is_fixed);
            self.parts.set(most.min((self.upload_bytes / CHUNKS_HELD / CHUNK_BYTES.start()) as usize), false);
        }
    }

    /// `None` while there is no limit.
    pub fn read_pacer(&self) -> Option<&Pacer> {
        Some(&self.read_pacer).filter(|pacer| pacer.is_limited())
    }

    pub fn upload_pacer(&self) -> Option<&Arc<Pacer>> {
        Some(&self.upload_pacer).filter(|pacer| pacer.is_limited())
    }

    /// The size of the chunks in which a part is sent. With a wide window they shrink to fit the memory.
    pub fn chunk_bytes(&self) -> u64 {
        let share = self.upload_bytes / CHUNKS_HELD / self.parts.width() as u64;
        1 << share.clamp(*CHUNK_BYTES.start(), *CHUNK_BYTES.end()).ilog2()
    }

    /// Waits for room to hold `bytes` in memory. What exceeds all the room waits until it is alone.
    pub async fn reserve(&self, bytes: u64) -> Option<SemaphorePermit<'_>> {
        self.buffers.acquire_many(bytes.min(self.upload_bytes) as u32).await.ok()
    }

    /// The store has asked the request in `slot` to slow down.
    pub(super) fn throttled(&self, mut slot: Slot) {
        figures::THROTTLES.add(1);
        slot.throttled();
        drop(slot);
        [&self.reads, &self.parts].into_iter().for_each(|window| window.cap(self.requests.slots()));
    }

    /// Returns once a silent read deserves a second request.
    pub(super) async fn stuck(&self, has_answered: bool) {
        match &self.stragglers {
            Some(stragglers) => stragglers.stuck(has_answered).await,
            None => std::future::pending().await,
        }
    }
}
