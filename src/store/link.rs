//! What all stores at one endpoint share: connections, limits and upload buffers.
//!
//! The mounts of one daemon use one network link and one table of descriptors, so their limits are joint.

use std::path::PathBuf;
use std::sync::{Arc, Weak};

use aws_sdk_s3::config::SharedHttpClient;
use nix::sys::resource::{Resource, getrlimit};
use parking_lot::Mutex;
use tokio::sync::{Semaphore, SemaphorePermit};

use super::gate::Gate;
use super::limit::Limit;
use super::pacer::Pacer;
use super::payload::STREAM_BYTES;
use super::straggler::Stragglers;
use super::target::Target;
use super::{StoreError, transport};
use crate::config::Options;

/// Each connection keeps a read buffer, so more would cost more memory than they gain.
const MOST_REQUESTS: u64 = 512;

#[derive(PartialEq)]
struct Settings {
    endpoint: String,
    ca_bundle: Option<PathBuf>,
    max_requests: Option<usize>,
    read_limit: Option<u64>,
    upload_limit: Option<u64>,
}

pub struct Link {
    settings: Settings,
    pub transport: SharedHttpClient,
    pub requests: Gate,
    /// Parts of all multipart uploads; the oldest upload's go first. Single PUTs don't queue here.
    pub parts: Gate,
    pub part_slots: usize,
    pub read_pacer: Option<Pacer>,
    pub upload_pacer: Option<Arc<Pacer>>,
    /// Absent when a test has switched hedging off.
    pub stragglers: Option<Stragglers>,
    /// Room for the bodies of single PUTs.
    buffers: Semaphore,
    buffer_bytes: u32,
}

impl Link {
    pub fn to(target: &Target, options: &Options) -> Result<Arc<Self>, StoreError> {
        static LINKS: Mutex<Vec<Weak<Link>>> = Mutex::new(Vec::new());
        let settings = Settings {
            endpoint: target.endpoint().to_owned(),
            ca_bundle: target.connection.ca_bundle.clone(),
            max_requests: options.max_requests,
            read_limit: options.read_limit,
            upload_limit: options.upload_limit,
        };
        let mut links = LINKS.lock();
        links.retain(|link| link.strong_count() > 0);
        if let Some(link) = links.iter().filter_map(Weak::upgrade).find(|link| link.settings == settings) {
            return Ok(link);
        }
        let link = Arc::new(Self::new(settings, target, options.ram_cache)?);
        links.push(Arc::downgrade(&link));
        Ok(link)
    }

    fn new(settings: Settings, target: &Target, ram_cache: u64) -> Result<Self, StoreError> {
        let descriptors = getrlimit(Resource::RLIMIT_NOFILE).map_or(1024, |(soft, _)| soft);
        let most_requests = settings.max_requests.unwrap_or((descriptors / 4).min(MOST_REQUESTS) as usize);
        let limit = settings.max_requests.map_or_else(|| Limit::adaptive(most_requests), Limit::fixed);
        // Uploads get a quarter of `ram_cache`: half for parts, half for single PUTs.
        let share = ram_cache / 8;
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let part_slots = (cores * 4).clamp(16, 64).min((share / STREAM_BYTES) as usize).max(2);
        let buffer_bytes = share.clamp(1 << 20, 1 << 28) as u32;
        let hedges = std::env::var_os("WARMFS_TEST_HEDGE").is_none_or(|value| value != "off");
        Ok(Self {
            transport: transport::for_store(target, most_requests)?,
            requests: Gate::of_requests(limit),
            parts: Gate::fixed(part_slots),
            part_slots,
            read_pacer: settings.read_limit.map(Pacer::new),
            upload_pacer: settings.upload_limit.map(|rate| Arc::new(Pacer::new(rate))),
            stragglers: hedges.then(Stragglers::default),
            buffers: Semaphore::new(buffer_bytes as usize),
            buffer_bytes,
            settings,
        })
    }

    /// Waits for room to hold `bytes` in memory. What exceeds all the room waits until it is alone.
    pub async fn reserve(&self, bytes: u64) -> Option<SemaphorePermit<'_>> {
        self.buffers.acquire_many(bytes.min(self.buffer_bytes.into()) as u32).await.ok()
    }

    /// Returns once a silent GET deserves a second request.
    pub async fn stuck(&self, has_answered: bool) {
        match &self.stragglers {
            Some(stragglers) => stragglers.stuck(has_answered).await,
            None => std::future::pending().await,
        }
    }
}
