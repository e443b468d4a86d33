//! Small objects that wait to be written to a drive. One thread takes all that have gathered, and writes them
//! together.

use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::volume::Volume;
use crate::cache::Item;
use crate::cache::policy::Claim;

/// How long a write waits for others to join it. No reader waits for these writes.
const LINGER: Duration = Duration::from_millis(10);
/// With this many bytes gathered, the write starts at once.
const AMPLE_BYTES: usize = 1 << 20;

pub struct Append {
    pub item: Item,
    pub bytes: Bytes,
    pub claim: Claim,
    pub pinned: bool,
}

#[derive(Default)]
pub struct Appends(Mutex<State>);

#[derive(Default)]
struct State {
    waiting: Vec<(Append, oneshot::Sender<bool>)>,
    has_writer: bool,
}

impl Appends {
    pub fn is_busy(&self) -> bool {
        self.0.lock().has_writer
    }

    /// Returns a receiver for whether it was stored, and whether the caller must start [`Self::write`].
    pub fn add(&self, append: Append) -> (oneshot::Receiver<bool>, bool) {
        let ((done, outcome), state) = (oneshot::channel(), &mut *self.0.lock());
        state.waiting.push((append, done));
        (outcome, !std::mem::replace(&mut state.has_writer, true))
    }

    /// Drops the objects whose callers have stopped waiting.
    pub fn drop_abandoned(&self) {
        self.0.lock().waiting.retain(|(_, done)| !done.is_closed());
    }

    /// Blocking. Returns when none are left.
    pub fn write(&self, volume: impl Fn() -> Option<std::sync::Arc<Volume>>) {
        loop {
            let bytes = self.0.lock().waiting.iter().map(|(append, _)| append.bytes.len()).sum::<usize>();
            if bytes < AMPLE_BYTES {
                std::thread::sleep(LINGER);
            }
            let (appends, answers): (Vec<_>, Vec<_>) = {
                let state = &mut *self.0.lock();
                state.has_writer = !state.waiting.is_empty();
                std::mem::take(&mut state.waiting).into_iter().unzip()
            };
            if appends.is_empty() {
                return;
            }
            let stored = volume().map(|volume| volume.put_all(&appends)).unwrap_or_default();
            drop(appends);
            answers.into_iter().zip(stored).for_each(|(done, is_stored)| _ = done.send(is_stored));
        }
    }
}
