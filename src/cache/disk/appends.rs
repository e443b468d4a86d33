//! Small objects that wait to be written to a drive. One thread takes all that have gathered, and writes them
//! together.

use std::time::Duration;

use bytes::Bytes;
use parking_lot::{Condvar, Mutex};
use tokio::sync::oneshot;

use super::volume::Volume;
use crate::cache::Item;
use crate::cache::policy::Claim;

/// How long a write waits for others to join it. No reader waits for these writes, and a long one costs the kernel
/// less for each byte.
const LINGER: Duration = Duration::from_millis(40);
/// With this many bytes gathered, the write starts at once.
const AMPLE_BYTES: usize = 1 << 20;

pub struct Append {
    pub item: Item,
    pub bytes: Bytes,
    pub claim: Claim,
    pub pinned: bool,
}

#[derive(Default)]
pub struct Appends {
    state: Mutex<State>,
    ample: Condvar,
}

#[derive(Default)]
struct State {
    waiting: Vec<(Append, oneshot::Sender<bool>)>,
    /// Of all that were added since the last write began.
    bytes: usize,
    has_writer: bool,
}

impl Appends {
    pub fn is_busy(&self) -> bool {
        self.state.lock().has_writer
    }

    /// Returns a receiver for whether it was stored, and whether the caller must start [`Self::write`].
    pub fn add(&self, append: Append) -> (oneshot::Receiver<bool>, bool) {
        let ((done, outcome), state) = (oneshot::channel(), &mut *self.state.lock());
        state.bytes += append.bytes.len();
        state.waiting.push((append, done));
        if state.bytes >= AMPLE_BYTES {
            self.ample.notify_one();
        }
        (outcome, !std::mem::replace(&mut state.has_writer, true))
    }

    /// Drops the objects whose callers have stopped waiting.
    pub fn drop_abandoned(&self) {
        self.state.lock().waiting.retain(|(_, done)| !done.is_closed());
    }

    /// Blocking. Returns when none are left.
    pub fn write(&self, volume: impl Fn() -> Option<std::sync::Arc<Volume>>) {
        loop {
            let (appends, answers): (Vec<_>, Vec<_>) = {
                let mut state = self.state.lock();
                if state.waiting.is_empty() {
                    return *state = State::default();
                }
                self.ample.wait_while_for(&mut state, |state| state.bytes < AMPLE_BYTES, LINGER);
                state.bytes = 0;
                state.waiting.drain(..).unzip()
            };
            let stored = volume().map(|volume| volume.put_all(&appends)).unwrap_or_default();
            drop(appends);
            answers.into_iter().zip(stored).for_each(|(done, is_stored)| _ = done.send(is_stored));
        }
    }
}
