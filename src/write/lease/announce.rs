//! With `writers=many`, telling other nodes of a file before its `close` returns.
//!
//! The note is written only once a second, which is too long for a `close` to wait. So a file that it does not
//! list yet goes into a supplement: a small note under a key of its own.

use std::collections::{BTreeMap, HashSet};
use std::time::Instant;

use super::BEAT;
use super::note::{FORMAT, Note, OwedFile};
use crate::path::split;

/// Beyond this many, a `close` waits for the note itself.
const MOST_SUPPLEMENTS: u32 = 64;

struct Supplement {
    paths: HashSet<String>,
    /// When its write ended, and whether it succeeded.
    written: Option<(Instant, bool)>,
    /// How many notes were composed and stored after that.
    notes_since: u32,
}

/// Which files other nodes can tell that we owe.
#[derive(Default)]
pub struct Announced {
    in_note: HashSet<String>,
    supplements: BTreeMap<u32, Supplement>,
    /// Numbers that can't be reused yet, because their supplements are being removed or were less than a second ago.
    resting: BTreeMap<u32, Option<Instant>>,
}

impl Announced {
    pub fn has(&self, path: &str) -> bool {
        let mut stored = self.supplements.values().filter(|it| matches!(it.written, Some((_, true))));
        self.in_note.contains(path)
            || self.in_note.contains(&format!("{}/", split(path).0))
            || stored.any(|it| it.paths.contains(path))
    }

    /// Called before a note with these files is written. Files that it omits no longer count as announced.
    pub fn writing(&mut self, files: &[OwedFile]) {
        self.in_note.retain(|path| files.iter().any(|file| file.path == *path));
    }

    /// The note that was composed at `composed` is stored.
    pub fn written(&mut self, files: &[OwedFile], composed: Instant) {
        self.in_note = files.iter().map(|file| file.path.clone()).collect();
        let earlier =
            self.supplements.values_mut().filter(|it| it.written.is_some_and(|(at, _)| at <= composed));
        earlier.for_each(|supplement| supplement.notes_since += 1);
    }

    /// The number and content of a new supplement, unless there are too many.
    pub fn add(&mut self, path: &str, host: &str, now: Instant) -> Option<(u32, Note)> {
        self.resting.retain(|_, removed| removed.is_none_or(|at| now < at + BEAT));
        let is_free =
            |number: &u32| !self.supplements.contains_key(number) && !self.resting.contains_key(number);
        let number = (0..MOST_SUPPLEMENTS).find(is_free)?;
        self.supplements
            .insert(number, Supplement { paths: [path.to_owned()].into(), written: None, notes_since: 0 });
        let files = vec![OwedFile { path: path.to_owned(), ..OwedFile::default() }];
        Some((number, Note { format: FORMAT, host: host.to_owned(), files, ..Note::default() }))
    }

    /// Tracks a supplement that the last server may have stored.
    pub fn inherit(&mut self, number: u32, path: String, now: Instant) {
        let written = Some((now, false));
        self.supplements.insert(number, Supplement { paths: [path].into(), written, notes_since: 0 });
    }

    pub fn added(&mut self, number: u32, is_stored: bool, now: Instant) {
        self.supplements.entry(number).and_modify(|it| it.written = Some((now, is_stored)));
    }

    /// Takes the supplements that can be removed. One stays while its file is closed and owed, because a node of an
    /// older release treats it as a separate writer's note, and its removal as the end of the upload.
    pub fn take_spent(&mut self, all: bool, is_owed: impl Fn(&str) -> bool) -> Vec<u32> {
        let is_spent = |it: &Supplement| it.notes_since >= 2 && !it.paths.iter().any(|path| is_owed(path));
        let spent: Vec<_> =
            self.supplements.extract_if(.., |_, it| all || is_spent(it)).map(|(it, _)| it).collect();
        self.resting.extend(spent.iter().map(|&number| (number, None)));
        spent
    }

    pub fn removed(&mut self, number: u32, now: Instant) {
        self.resting.insert(number, Some(now));
    }
}
