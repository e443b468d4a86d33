//! The writable mounts of one daemon. A move from one to another is a put there and a delete here, so each
//! one's deletes wait for the others' puts.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Weak};
use std::time::Instant;

use parking_lot::Mutex;

use super::books::Books;
use super::plan::Elsewhere;

pub struct Siblings {
    /// What a mount inherits counts as made at this time, since the order across journals is not kept.
    pub(super) started: Instant,
    is_complete: AtomicBool,
    members: Mutex<Vec<Weak<Books>>>,
}

impl Siblings {
    /// No delete is delivered until [`Self::complete`].
    pub fn new() -> Arc<Self> {
        Arc::new(Self { started: Instant::now(), is_complete: false.into(), members: Mutex::default() })
    }

    pub(super) fn none() -> Arc<Self> {
        let none = Self::new();
        none.complete();
        none
    }

    /// All mounts have been opened.
    pub fn complete(&self) {
        self.is_complete.store(true, SeqCst);
    }

    pub(super) fn join(&self, books: &Arc<Books>) {
        self.members.lock().push(Arc::downgrade(books));
    }

    pub(super) fn owed_beside(&self, own: &Arc<Books>) -> Elsewhere {
        if !self.is_complete.load(SeqCst) {
            return Elsewhere { stored_before: Some(self.started), stuck: Vec::new() };
        }
        let members: Vec<_> = self.members.lock().iter().filter_map(Weak::upgrade).collect();
        let mut elsewhere = Elsewhere::default();
        for books in members.iter().filter(|books| !Arc::ptr_eq(books, own) && books.rules().uploads) {
            let is_stopped = books.stalled().is_some() || books.tasks().is_closed();
            books.read(|core| {
                let closing = core.drafts().all().filter(|draft| draft.progress.hold().is_some());
                let mut oldest = closing.filter_map(|draft| draft.flushed).min().unwrap_or_else(Instant::now);
                for op in core.plan().ops().filter(|op| op.is_put() && !op.is_bookkeeping()) {
                    match is_stopped || op.failure().is_some() || core.plan().is_held(op) {
                        true => elsewhere.stuck.push(op.since),
                        false if op.needs_lease() || !op.overwrites() => oldest = oldest.min(op.since),
                        false => {}
                    }
                }
                elsewhere.stored_before = elsewhere.stored_before.into_iter().chain([oldest]).min();
            });
        }
        elsewhere.stuck.sort();
        elsewhere
    }
}
