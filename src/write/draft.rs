//! A file's way from open to stored, and the files that are still at its start.
//!
//! ```text
//!   Open <--> Closing --> Queued <--> Sending --> stored
//!     |         ^                     ^     ^
//!     v         |                     v     v
//!   Mapped -----+                 Staged   Failed
//! ```
//!
//! The kernel reports the close of every copy of a descriptor (FLUSH), a forked child's too, and says only a
//! moment later that it was the last (RELEASE). Nothing here looks at the caller to tell the two apart: a
//! file that is not released within [`LONGEST_HOLD`] is still open.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::op::{Class, Seq};
use super::spool_file::Stamp;

/// How long a file that seems closed holds back commits, deletes and `sync`.
pub const LONGEST_HOLD: Duration = Duration::from_millis(1700);
/// Holds are timed in steps of at most this. A daemon that was frozen has not read its releases yet, so the
/// time of the freeze must not count.
pub const HOLD_STEP: Duration = Duration::from_millis(250);

#[derive(Clone, Debug)]
pub enum Progress {
    Open,
    /// A descriptor was closed, and the release may follow. `again` is the newest close since.
    Closing {
        hold: Hold,
        again: Option<Hold>,
    },
    /// Released, but a mapping can still write it, and its end will not be reported.
    Mapped,
    /// Closed, and waiting for its turn. Renames and deletes start here.
    Queued,
    /// A request is under way. It carries the last failure until it ends.
    Sending(Option<Failure>),
    /// Its bytes are in the store, where nobody can see them yet.
    Staged,
    Failed(Failure),
}

#[derive(Clone, Copy, Debug)]
pub struct Hold {
    /// The sequence number that is reserved for the file, in case it proves to be closed.
    place: Seq,
    ends: Duration,
}

#[derive(Clone, Debug)]
pub struct Failure {
    pub cause: String,
    pub at: Instant,
    pub retry_at: Instant,
    /// The store refused the request, and a retry will fail too until something changes.
    pub is_lasting: bool,
}

impl Progress {
    pub fn failure(&self) -> Option<&Failure> {
        match self {
            Self::Failed(failure) | Self::Sending(Some(failure)) => Some(failure),
            _ => None,
        }
    }

    pub fn hold(&self) -> Option<Seq> {
        if let Self::Closing { hold, .. } = self { Some(hold.place) } else { None }
    }
}

/// A spool file that is being written.
#[derive(Clone, Debug)]
pub struct Draft {
    pub path: String,
    pub class: Class,
    pub progress: Progress,
    pub opened: Instant,
    pub flushed: Option<Instant>,
    /// Its name has a closed version.
    pub overwrites: bool,
    /// It adds to a checkpoint directory, which is not whole without it.
    pub fills: bool,
    /// What the file looked like at its last `fsync`.
    pub synced: Option<Stamp>,
}

impl Draft {
    pub fn new(path: &str, class: Class, opened: Instant) -> Self {
        let (path, progress) = (path.to_owned(), Progress::Open);
        Self { path, class, progress, opened, flushed: None, overwrites: false, fills: false, synced: None }
    }
}

/// The drafts, by spool file.
#[derive(Default)]
pub struct Drafts {
    by_file: BTreeMap<u64, Draft>,
    /// The time that has passed while the daemon was running.
    awake: Duration,
    ticked: Option<Instant>,
}

impl Drafts {
    pub fn iter(&self) -> impl Iterator<Item = (u64, &Draft)> {
        self.by_file.iter().map(|(&file, draft)| (file, draft))
    }

    pub fn all(&self) -> impl Iterator<Item = &Draft> {
        self.by_file.values()
    }

    pub fn len(&self) -> usize {
        self.by_file.len()
    }

    pub fn get(&self, file: u64) -> Option<&Draft> {
        self.by_file.get(&file)
    }

    pub fn get_mut(&mut self, file: u64) -> Option<&mut Draft> {
        self.by_file.get_mut(&file)
    }

    pub fn insert(&mut self, file: u64, draft: Draft) {
        self.by_file.insert(file, draft);
    }

    pub fn remove(&mut self, file: u64) -> Option<Draft> {
        self.by_file.remove(&file)
    }

    pub fn oldest_hold(&self) -> Option<Seq> {
        self.all().filter_map(|draft| draft.progress.hold()).min()
    }

    /// Reserves `place` for a file that may have been closed. Returns whether it had no hold before.
    pub fn hold(&mut self, file: u64, place: Seq, length: Duration, now: Instant) -> bool {
        self.tick(now);
        let new = Hold { place, ends: self.awake + length };
        match self.by_file.get_mut(&file).map(|draft| &mut draft.progress) {
            Some(Progress::Closing { again, .. }) => *again = Some(new),
            Some(progress) => {
                *progress = Progress::Closing { hold: new, again: None };
                return true;
            }
            None => {}
        }
        false
    }

    /// Moves a hold to a later place in the order, as when its file is renamed.
    pub fn move_hold(&mut self, file: u64, place: Seq) {
        if let Some(Progress::Closing { hold, again }) = self.get_mut(file).map(|draft| &mut draft.progress) {
            *hold = Hold { place, ..again.take().unwrap_or(*hold) };
        }
    }

    /// Ends the holds that have run out, and returns their files.
    pub fn expire(&mut self, now: Instant) -> Vec<u64> {
        self.tick(now);
        let mut changed = Vec::new();
        for (&file, draft) in &mut self.by_file {
            if let Progress::Closing { hold, again } = draft.progress
                && hold.ends <= self.awake
            {
                let again = again.filter(|again| again.ends > self.awake);
                draft.progress = again.map_or(Progress::Open, |hold| Progress::Closing { hold, again: None });
                changed.push(file);
            }
        }
        changed
    }

    fn tick(&mut self, now: Instant) {
        let passed = self.ticked.map_or(Duration::ZERO, |ticked| now.saturating_duration_since(ticked));
        (self.awake, self.ticked) = (self.awake + passed.min(HOLD_STEP), self.ticked.max(Some(now)));
    }
}
