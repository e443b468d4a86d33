//! Offering whole objects for passthrough, which skips our checksums.
//!
//! A file is offered only under an unbroken seal: since we created it or last checked all of it, in
//! this boot, every change to it was ours. A broken seal starts a check in the background, and until
//! that passes the daemon serves the file itself.

use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;

use super::dir::CacheDir;
use super::layout::Unit;
use super::map::{self, BATCH_GRAINS, State};
use super::object::Objects;
use super::waiting;
use crate::buffer::Buffer;
use crate::cache::Item;
use crate::cache::checksum::{self, GRAIN, Sum};

const CHECK_GRAINS: u64 = 64;
/// Files beyond these are checked when next opened.
const QUEUED_CHECKS_MAX: usize = 4096;

pub struct Seals {
    dir: Arc<CacheDir>,
    objects: Arc<Objects>,
    /// Whole files that wait for their check, the one in progress first.
    checks: Mutex<VecDeque<Item>>,
}

impl Seals {
    pub fn new(dir: Arc<CacheDir>, objects: Arc<Objects>) -> Arc<Self> {
        Arc::new(Self { dir, objects, checks: Mutex::default() })
    }

    pub fn whole_file(self: &Arc<Self>, item: &Item) -> Option<File> {
        let object = self.objects.get(item).ok()??;
        let state = State::read(&object.map);
        // Opened anew: the caller gets no write access, and a readahead state of its own.
        let file = waiting::open(&self.dir.layout.data(item.key), false)
            .ok()
            .filter(|_| !waiting::has_declined())?;
        if state.seal != map::fingerprint(&file.metadata().ok()?) {
            if !object.check_asked.swap(true, Relaxed) {
                self.queue_check(*item);
            }
            return None;
        }
        let grains = item.size.div_ceil(GRAIN);
        let proof = (state.verified_grains == grains).then_some(state.proof);
        (state.present_grains == grains && item.accepts(proof)).then(|| {
            self.dir.usage.touch(Unit::Object(item.key));
            self.dir.note_borrowed(object.group, item);
            file
        })
    }

    /// One thread works through the queue, and ends when it is empty.
    fn queue_check(self: &Arc<Self>, item: Item) {
        let mut queue = self.checks.lock();
        if queue.len() >= QUEUED_CHECKS_MAX {
            return;
        }
        queue.push_back(item);
        if queue.len() > 1 {
            return;
        }
        let seals = self.clone();
        let work = move || {
            let mut next = Some(item);
            while let Some(item) = next {
                seals.dir.attempt(|| seals.check(&item));
                let mut queue = seals.checks.lock();
                queue.pop_front();
                next = queue.front().copied();
            }
        };
        if std::thread::Builder::new().name("cache-check".into()).spawn(work).is_err() {
            queue.clear();
        }
    }

    /// Reads a whole object against its sums, then seals or drops it.
    fn check(&self, item: &Item) -> io::Result<()> {
        let Some(object) = self.objects.get(item)? else { return Ok(()) };
        let grains = 0..item.size.div_ceil(GRAIN);
        let mut counted = State::default();
        let seal = {
            let _lock = object.lock()?;
            let seal = map::fingerprint(&object.data.metadata()?);
            if State::read(&object.map).seal == seal {
                object.check_asked.store(false, Relaxed);
                return Ok(());
            }
            seal
        };
        for batch in map::batches(grains.clone(), BATCH_GRAINS) {
            counted.count(&[], &self.objects.sums(&object, &batch)?);
        }
        if counted.present_grains != grains.end {
            return Ok(());
        }
        let mut buffer = Buffer::aligned((CHECK_GRAINS * GRAIN) as usize);
        for batch in map::batches(grains, CHECK_GRAINS) {
            let span = checksum::span(&batch, item.size);
            let bytes = &mut buffer.space()[..(span.end - span.start) as usize];
            self.dir.health.read(&object.data, bytes, span.start)?;
            if !Sum::all_match(&self.objects.sums(&object, &batch)?, item.key, batch.start, bytes) {
                return self.objects.drop_damaged(&object, item);
            }
        }
        // The seal is the fingerprint from before the check, so a change during it breaks the seal again.
        let _lock = object.lock()?;
        let current = State::read(&object.map);
        let verified_grains = counted.verified_grains.max(current.verified_grains);
        State { seal, proof: current.proof, verified_grains, ..counted }.write(&object.map)?;
        object.check_asked.store(false, Relaxed);
        Ok(())
    }
}
