//! Whether a drive is worth using at the moment. Every verdict expires, so a drive comes back by itself.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::waiting;
use crate::cache::figures;

/// Reads that take this long on average are no better than the store.
const SLOW: Duration = Duration::from_millis(250);
/// A slower read counts as this slow, so that it takes three bad reads in a row to take a drive out of use.
const WORST_SAMPLE: Duration = Duration::from_secs(1);
pub const HUNG: Duration = Duration::from_secs(2);
const REST: Duration = Duration::from_secs(3);

#[derive(Default)]
struct State {
    recent: Duration,
    usual: Duration,
    samples: u32,
    reading: usize,
    last_progress: Option<Instant>,
    reads_resume: Option<Instant>,
    problem: Option<(String, Instant)>,
    shed_until: Option<Instant>,
}

impl State {
    fn sample(&mut self, took: Duration, now: Instant) -> bool {
        let took = took.min(WORST_SAMPLE);
        self.samples = (self.samples + 1).min(4096);
        self.usual = (self.usual * (self.samples - 1) + took) / self.samples;
        self.recent = (self.recent * 7 + took) / 8;
        let rests = self.recent > SLOW && took > SLOW;
        if rests {
            self.reads_resume = Some(now + REST);
        }
        rests
    }

    fn is_hung(&self, now: Instant) -> bool {
        self.reading > 0 && self.last_progress.is_some_and(|then| now > then + HUNG)
    }

    fn is_resting(&self, now: Instant) -> bool {
        self.is_hung(now) || self.reads_resume.is_some_and(|then| now < then)
    }
}

pub struct Health {
    dir: PathBuf,
    state: Mutex<State>,
    /// Spares the hot path the lock and the clock while all is well.
    suspect: AtomicBool,
    #[cfg(test)]
    pub before_write: std::sync::OnceLock<Box<dyn Fn() + Send + Sync>>,
}

impl Health {
    pub fn new(dir: PathBuf) -> Self {
        Self {
            dir,
            state: Mutex::default(),
            suspect: AtomicBool::new(false),
            #[cfg(test)]
            before_write: Default::default(),
        }
    }

    pub fn is_resting(&self) -> bool {
        if !self.suspect.load(Relaxed) {
            return false;
        }
        let (state, now) = (self.state.lock(), Instant::now());
        self.suspect.store(state.reading > 0 || state.is_resting(now), Relaxed);
        state.is_resting(now)
    }

    /// Fills `buffer`, with zeros beyond the file's end, and says whether the drive had to be asked.
    /// Only those reads are timed: the page cache's would hide the drive's latency.
    pub fn read(&self, file: &File, buffer: &mut [u8], offset: u64) -> io::Result<bool> {
        let cached = waiting::read_cached(file, buffer, offset);
        let cannot_tell = cached.as_ref().is_err_and(|error| error.kind() != io::ErrorKind::WouldBlock);
        let mut done = cached.unwrap_or(0);
        if done == buffer.len() {
            return Ok(false);
        }
        waiting::wait()?;
        self.timed(|| {
            while done < buffer.len() {
                match file.read_at(&mut buffer[done..], offset + done as u64)? {
                    0 => break,
                    count => done += count,
                }
            }
            buffer[done..].fill(0);
            Ok(!cannot_tell)
        })
    }

    fn timed<T>(&self, read: impl FnOnce() -> T) -> T {
        let start = Instant::now();
        {
            let mut state = self.state.lock();
            if state.reading == 0 {
                state.last_progress = Some(start);
            }
            state.reading += 1;
            self.suspect.store(true, Relaxed);
        }
        let outcome = read();
        let (mut state, now) = (self.state.lock(), Instant::now());
        state.reading -= 1;
        state.last_progress = Some(now);
        if state.sample(now - start, now) {
            self.complain(&mut state, "reads are slow".to_owned(), REST);
        }
        outcome
    }

    /// Notes a failed read, which then counts as a miss.
    pub fn read_outcome<T>(&self, outcome: io::Result<T>) -> Option<T> {
        if waiting::has_declined() {
            return None;
        }
        outcome
            .inspect_err(|error| {
                self.failed(error);
                let mut state = self.state.lock();
                state.sample(WORST_SAMPLE, Instant::now());
                self.suspect.store(true, Relaxed);
            })
            .ok()
    }

    pub fn failed(&self, error: &dyn std::fmt::Display) {
        figures::DRIVE_ERRORS.add(1);
        self.complain(&mut self.state.lock(), error.to_string(), REST);
    }

    /// A read in the queue has not come back.
    pub fn reads_are_stuck(&self) {
        let mut state = self.state.lock();
        state.reads_resume = Some(Instant::now() + REST);
        self.suspect.store(true, Relaxed);
        self.complain(&mut state, "reads do not return".to_owned(), REST);
    }

    /// For a while, readers' blocks won't queue for the drive.
    pub fn writes_are_slow(&self) {
        let mut state = self.state.lock();
        state.shed_until = Some(Instant::now() + 3 * REST);
        self.complain(&mut state, "writes are slow".to_owned(), 3 * REST);
    }

    pub fn sheds_writes(&self) -> bool {
        self.state.lock().shed_until.is_some_and(|then| Instant::now() < then)
    }

    fn complain(&self, state: &mut State, problem: String, lasts: Duration) {
        let now = Instant::now();
        if state.problem.as_ref().is_none_or(|(_, until)| now > *until + Duration::from_secs(60)) {
            tracing::warn!("cache_dir {}: {problem}; using the store meanwhile", self.dir.display());
        }
        state.problem = Some((problem, now + lasts));
    }

    pub fn problem(&self) -> Option<String> {
        let (state, now) = (self.state.lock(), Instant::now());
        let current = state.problem.clone().filter(|(_, until)| now < *until).map(|(problem, _)| problem);
        current.or_else(|| state.is_hung(now).then(|| "reads do not return".to_owned()))
    }

    /// The recent latency, and the usual one.
    pub fn latency(&self) -> (Duration, Duration) {
        let state = self.state.lock();
        (state.recent, state.usual)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slow_drive_rests_and_comes_back() {
        let (mut state, now) = (State::default(), Instant::now());
        assert!(!state.sample(Duration::from_secs(30), now), "one straggler is no verdict");
        assert!(!state.sample(WORST_SAMPLE, now) && state.sample(WORST_SAMPLE, now));
        assert!(state.is_resting(now) && !state.is_resting(now + REST));
        assert!(!state.sample(Duration::from_millis(1), now + REST));
        assert!(!state.is_resting(now + REST));
    }

    #[test]
    fn a_read_that_hangs_rests_the_drive_until_it_returns() {
        let now = Instant::now();
        let mut state = State { reading: 1, last_progress: Some(now), ..State::default() };
        assert!(!state.is_resting(now) && state.is_resting(now + 2 * HUNG));
        state.reading = 0;
        assert!(!state.is_resting(now + 2 * HUNG));
    }
}
