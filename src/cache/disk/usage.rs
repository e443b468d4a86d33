//! What reads say about units: when each was last used, and which files to read ahead.
//!
//! Last use is kept as the mtime of a unit's head file, so that it is shared and outlives the mount.
//! Readers only note it here; the drive's upkeep writes it.

use std::fs::File;
use std::path::PathBuf;
use std::time::{Duration, UNIX_EPOCH};

use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::layout::{Layout, Unit};
use crate::cache::policy::{Stamp, Turn};

/// How many reads of one file must reach the drive before the rest of it is worth loading.
const COLD_READS: u64 = 8;

/// A run of reads of one file that missed the page cache.
struct ColdRun {
    reads: u64,
    /// The volume's count of such reads when the run began.
    began_at: u64,
    /// Whether it has grown since the last upkeep.
    alive: bool,
}

#[derive(Default)]
struct State {
    touched: FxHashMap<Unit, Stamp>,
    turns: FxHashMap<u32, Turn>,
    /// By segment; `None` is the table.
    cold_runs: FxHashMap<Option<u32>, ColdRun>,
    cold_reads: u64,
}

pub struct Usage {
    state: Mutex<State>,
    /// How much of the page cache a working set may be assumed to get.
    page_cache_bytes: u64,
}

impl Usage {
    pub fn new(page_cache_bytes: u64) -> Self {
        Self { state: Mutex::default(), page_cache_bytes }
    }

    pub fn touch(&self, unit: Unit) {
        self.state.lock().touched.insert(unit, Stamp::now());
    }

    pub fn segment_read(&self, id: u32, read_bytes: u64, segment_bytes: u64) {
        let complete = self.state.lock().turns.entry(id).or_default().completes(read_bytes, segment_bytes);
        if complete {
            self.touch(Unit::Segment(id));
        }
    }

    /// Counts a read that went to the drive. If such reads keep coming, the whole file is loaded into the page cache,
    /// so that a few large reads replace one for each small object. The file's share of all cold reads gives the size
    /// of the working set. If that exceeds the page cache, nothing is loaded, since it would be read many times over.
    pub fn cold_read(&self, segment: Option<u32>, file_bytes: u64, path: impl FnOnce() -> PathBuf) {
        let mut state = self.state.lock();
        state.cold_reads += 1;
        let now = state.cold_reads;
        let run = state.cold_runs.entry(segment).or_insert(ColdRun { reads: 0, began_at: now, alive: true });
        (run.reads, run.alive) = (run.reads + 1, true);
        if run.reads != COLD_READS {
            return;
        }
        if file_bytes.saturating_mul(now + 1 - run.began_at) / COLD_READS > self.page_cache_bytes {
            state.cold_runs.remove(&segment);
            return;
        }
        drop(state);
        let path = path();
        // Copying to /dev/null is sendfile: full readahead in large folios, and no copy at all.
        let load = move || {
            std::io::copy(&mut File::open(path)?, &mut File::options().write(true).open("/dev/null")?)
        };
        let _ = std::thread::Builder::new().name("cache-load".into()).spawn(load);
    }

    /// A file whose cold reads have stopped may be loaded again later. One whose reads go on after
    /// loading doesn't stay in the page cache, and is not loaded again.
    pub fn end_quiet_runs(&self) {
        self.state.lock().cold_runs.retain(|_, run| std::mem::take(&mut run.alive) || run.reads < COLD_READS);
    }

    pub fn forget_segment(&self, id: u32) {
        let mut state = self.state.lock();
        state.turns.remove(&id);
        state.cold_runs.remove(&Some(id));
    }

    pub fn is_touched(&self, unit: Unit) -> bool {
        self.state.lock().touched.contains_key(&unit)
    }

    pub fn flush(&self, layout: &Layout) {
        let touched: Vec<_> = self.state.lock().touched.iter().map(|(unit, at)| (*unit, *at)).collect();
        for (unit, at) in touched {
            let when = UNIX_EPOCH + Duration::from_nanos(at.0);
            let _ = File::open(layout.head(unit)).and_then(|head| head.set_modified(when));
            // Removed only now, so that the evictor sees the use either here or in the file.
            let mut state = self.state.lock();
            if state.touched.get(&unit) == Some(&at) {
                state.touched.remove(&unit);
            }
        }
    }
}
