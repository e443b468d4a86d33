//! What a request must have before it starts: a place in the link's window, and memory for its bytes.
//!
//! They are taken in that order, and before the request's slot at the gate. The fixed order rules out a deadlock.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;

use crate::cache::{Cache, Permit};
use crate::origin::{Place, Urgency, Window};

/// Once the drive has taken this much, requests no longer reserve memory for all of their bytes.
const PROOF_BYTES: u64 = 8 << 20;

pub struct Pass {
    /// Absent for a read that someone waits for, and once the request has ended.
    place: Mutex<Option<Place>>,
    pub permit: Arc<Permit>,
    /// The permit is for one unit at a time, as each goes to the drive when it has arrived.
    pub is_streamed: bool,
}

impl Pass {
    /// The request starts now, and its time is to count for the window.
    pub fn begin(&self) {
        self.place.lock().iter_mut().for_each(Place::begin);
    }

    /// The request has ended, with all of its `bytes` or with a failure.
    pub fn end(&self, bytes: Option<u64>) {
        let place = self.place.lock().take();
        place.zip(bytes).into_iter().for_each(|(place, bytes)| place.end(bytes));
    }
}

pub struct Passes {
    window: Window,
    cache: Arc<Cache>,
    /// The bytes of large files that the drive has taken since it last refused any.
    landed_bytes: AtomicU64,
}

impl Passes {
    pub fn new(window: Window, cache: Arc<Cache>) -> Self {
        Self { window, cache, landed_bytes: AtomicU64::new(0) }
    }

    pub fn width(&self) -> u64 {
        self.window.width() as u64
    }

    pub fn landed_bytes(&self) -> u64 {
        self.landed_bytes.load(Relaxed)
    }

    pub fn note_offer(&self, bytes: u64, has_landed: bool) {
        match has_landed {
            true => _ = self.landed_bytes.fetch_add(bytes, Relaxed),
            false => self.landed_bytes.store(0, Relaxed),
        }
    }

    pub async fn for_demand(&self, bytes: u64) -> Pass {
        Pass { place: None.into(), permit: Arc::new(self.cache.reserve(bytes).await), is_streamed: false }
    }

    /// For a request that nobody waits for, unless `urgency` is raised. Its bytes come in units of `unit_bytes`.
    pub async fn ahead(&self, urgency: &Urgency, bytes: u64, unit_bytes: u64) -> Pass {
        let place = Some(self.window.enter(urgency).await).into();
        // The shared tier is asked for all blocks of a request at once.
        let has_tier = self.cache.shared().is_some_and(|tier| tier.is_up());
        let is_streamed = unit_bytes < bytes && self.landed_bytes() >= PROOF_BYTES && !has_tier;
        let held_bytes = if is_streamed { unit_bytes } else { bytes };
        let permit = tokio::select! {
            biased;
            permit = self.cache.reserve_spare(held_bytes) => permit,
            () = urgency.demanded() => self.cache.reserve(held_bytes).await,
        };
        Pass { place, permit: Arc::new(permit), is_streamed }
    }
}
