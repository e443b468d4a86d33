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

#[derive(PartialEq)]
struct Settings {
    endpoint: String,
    max_requests: Option<usize>,
    read_limit: Option<u64>,
    upload_limit: Option<u64>,
}

pub struct Link {
    settings: Settings,
    pub most_requests: usize,
    pub requests: Gate,
    /// Readahead and prefetching.
    pub reads: Window,
    /// The parts of all uploads. Single PUTs don't queue here.
    pub parts: Window,
    pub read_pacer: Option<Pacer>,
    pub upload_pacer: Option<Arc<Pacer>>,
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
        let Options { max_requests, read_limit, upload_limit, .. } = *options;
        let settings = Settings { endpoint: endpoint.to_owned(), max_requests, read_limit, upload_limit };
        let mut links = LINKS.lock();
        links.retain(|link| link.strong_count() > 0);
        let known = links.iter().filter_map(Weak::upgrade).find(|link| link.settings == settings);
        known.unwrap_or_else(|| {
            let link = Arc::new(Self::new(settings, options.ram_cache));
            links.push(Arc::downgrade(&link));
            link
        })
    }

    fn new(settings: Settings, ram_cache: u64) -> Self {
        let descriptors = getrlimit(Resource::RLIMIT_NOFILE).map_or(1024, |(soft, _)| soft);
        let most_requests = settings.max_requests.unwrap_or((descriptors / 4).min(MOST_REQUESTS) as usize);
        let limit = settings.max_requests.map_or_else(|| Limit::adaptive(most_requests), Limit::fixed);
        let upload_bytes = (ram_cache / 8).clamp(1 << 20, 1 << 30);
        let most_parts = most_requests.min((upload_bytes / CHUNKS_HELD / CHUNK_BYTES.start()) as usize);
        let hedges = std::env::var_os("WARMFS_TEST_HEDGE").is_none_or(|value| value != "off");
        Self {
            most_requests,
            requests: Gate::of_requests(limit),
            reads: match settings.max_requests {
                Some(requests) => Window::fixed(requests, &figures::READ_WINDOW),
                None => Window::adaptive(most_requests, &figures::READ_WINDOW),
            },
            parts: Window::adaptive(most_parts, &figures::WRITE_WINDOW),
            read_pacer: settings.read_limit.map(Pacer::new),
            upload_pacer: settings.upload_limit.map(|rate| Arc::new(Pacer::new(rate))),
            stragglers: hedges.then(Stragglers::default),
            upload_bytes,
            buffers: Semaphore::new(upload_bytes as usize),
            hashers: Semaphore::new(std::thread::available_parallelism().map_or(1, usize::from)),
            settings,
        }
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
