//! Units that were read ahead and that the disk didn't take, kept until their reader arrives.
//!
//! The RAM tier has them too, but there a fast stream would push out a slow stream's window. Each keeps its
//! request's share of the RAM budget, so readahead as a whole slows down when they pile up.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;

use super::content::Content;
use super::tasks::Tasks;
use crate::cache::Permit;

/// A file that goes unread for this long, or at most twice this, loses its units.
const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Parked(Mutex<State>);

#[derive(Default)]
struct State {
    units: BTreeMap<u64, (Bytes, Arc<Permit>)>,
    is_watched: bool,
    was_read: bool,
}

impl Parked {
    pub fn get(&self, offset: u64) -> Option<Bytes> {
        self.0.lock().units.get(&offset).map(|(bytes, _)| bytes.clone())
    }

    /// Notes a read, and lets go of the units that are no longer wanted.
    pub fn retain(&self, is_wanted: impl Fn(Range<u64>) -> bool) {
        let mut state = self.0.lock();
        state.was_read = true;
        state.units.retain(|start, (bytes, _)| is_wanted(*start..start + bytes.len() as u64));
    }

    /// Drops everything if there was no read since the last call. Returns whether anything is left.
    fn expire(&self) -> bool {
        let mut state = self.0.lock();
        if !std::mem::take(&mut state.was_read) {
            state.units.clear();
        }
        state.is_watched = !state.units.is_empty();
        state.is_watched
    }
}

pub fn park(tasks: &Tasks, content: &Arc<Content>, offset: u64, bytes: Bytes, permit: Arc<Permit>) {
    let mut state = content.parked.0.lock();
    state.units.insert(offset, (bytes, permit));
    if !std::mem::replace(&mut state.is_watched, true) {
        let content = content.clone();
        tasks.spawn(async move {
            tokio::time::sleep(PATIENCE).await;
            while content.parked.expire() {
                tokio::time::sleep(PATIENCE).await;
            }
        });
    }
}
