//! The other writers of the same prefix, as their notes show them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Instant;

use super::SILENCE;
use super::note::{Note, OwedFile, Revoked};
use crate::path::{is_within, split};

use crate::write::op::Seq;
use crate::write::plan::{Gaps, Gate, Others};
use crate::write::succession::Takeover;

#[derive(Clone)]
pub struct Seen {
    pub note: Arc<Note>,
    pub etag: String,
    /// When we saw its holder change it, or first saw it.
    pub changed: Instant,
    pub is_lost: bool,
    has_beaten: bool,
}

/// By directory of a lost writer: whether this mount hides it, or has made it its own.
pub type Claims = BTreeMap<String, bool>;

impl Seen {
    /// What a successor leaves of the note. A writer that came back may have begun what we never saw.
    pub fn revoked(&self, level: Revoked, claims: &Claims) -> Option<Note> {
        self.note.revoke(level, |dir| claims.get(dir).copied().unwrap_or(self.has_beaten))
    }
}

/// `ID.N.json` adds to the files of `ID.json` until that lists them itself.
pub fn main_key(key: &str) -> Option<String> {
    let (stem, number) = key.strip_suffix(".json")?.rsplit_once('.')?;
    number.parse::<u32>().ok().map(|_| format!("{stem}.json"))
}

#[derive(Default)]
pub struct Roster {
    /// By key.
    seen: BTreeMap<String, Seen>,
    /// Directories whose missing files will never come.
    abandoned: Vec<String>,
    /// When each writer that was found lost was last seen to come back. This outlives its note.
    beats: BTreeMap<String, Instant>,
    readings: u64,
}

impl Roster {
    pub fn get(&self, key: &str) -> Option<&Seen> {
        self.seen.get(key)
    }

    /// Takes in every note, with its key and ETag, from a reading that `began` then and has ended `now`.
    pub fn observe(&mut self, notes: Vec<(String, String, Arc<Note>)>, began: Instant, now: Instant) {
        self.readings += 1;
        let mut known = std::mem::take(&mut self.seen);
        for (key, etag, note) in notes {
            let mut seen = match known.remove(&key) {
                // A successor changes a note too, but not its beat.
                Some(seen) if seen.note.beat == note.beat => {
                    self.note_loss(&seen, Some(&note));
                    let is_lost = seen.is_lost || began.saturating_duration_since(seen.changed) > SILENCE;
                    Seen { note, etag, is_lost, ..seen }
                }
                known => {
                    self.beats.extend(note.revoked.and(known.as_ref()).map(|_| (key.clone(), now)));
                    Seen { note, etag, changed: now, is_lost: false, has_beaten: known.is_some() }
                }
            };
            seen.is_lost |= seen.note.revoked == Some(Revoked::Writing);
            self.seen.insert(key, seen);
        }
        known.values().for_each(|gone| self.note_loss(gone, None));
    }

    fn note_loss(&mut self, seen: &Seen, now: Option<&Note>) {
        let is_given_up =
            now.map_or(seen.note.revoked.is_some(), |note| note.revoked == Some(Revoked::Writing));
        if seen.is_lost && is_given_up && seen.note.revoked != Some(Revoked::Writing) {
            self.abandoned.extend(seen.note.dirs());
        }
    }

    pub fn readings(&self) -> u64 {
        self.readings
    }

    pub fn take_abandoned(&mut self) -> Vec<String> {
        std::mem::take(&mut self.abandoned)
    }

    /// For a note that is old by the store's own clock.
    pub fn declare_lost(&mut self, key: &str, etag: &str) {
        self.seen.get_mut(key).into_iter().for_each(|seen| seen.is_lost |= seen.etag == etag);
    }

    fn leases(&self) -> impl Iterator<Item = (&String, &Seen)> {
        self.seen.iter().filter(|(key, _)| main_key(key).is_none())
    }

    pub fn supplements<'a>(&'a self, main: &'a str) -> impl Iterator<Item = (&'a String, &'a Seen)> {
        let stem = main.strip_suffix("json").unwrap_or(main);
        let near = self.seen.range(stem.to_owned()..).take_while(move |(key, _)| key.starts_with(stem));
        near.filter(move |(key, _)| *key != main)
    }

    fn files<'a>(&'a self, main: &'a str) -> impl Iterator<Item = &'a OwedFile> {
        let notes = self.seen.get(main).into_iter().chain(self.supplements(main).map(|(_, seen)| seen));
        notes.flat_map(|seen| &seen.note.files)
    }

    /// Whether a writer that `matters` may still prove to be either alive or lost.
    pub fn is_undecided(&self, matters: impl Fn(&Note) -> bool) -> bool {
        self.leases().any(|(_, seen)| matters(&seen.note) && !seen.is_lost && !seen.has_beaten)
    }

    pub fn lost(&self) -> impl Iterator<Item = (&String, &Seen)> {
        self.leases().filter(|(_, seen)| seen.is_lost)
    }

    /// The writers that a new mount succeeds: those that are lost, or that another has found lost.
    pub fn predecessors(&self) -> Vec<String> {
        let is_gone = |seen: &Seen| seen.is_lost || seen.note.revoked.is_some();
        self.leases().filter(|(_, seen)| is_gone(seen)).map(|(key, _)| key.clone()).collect()
    }

    /// For a reading that began after these writers' leases were revoked.
    pub fn takeover(&self, writers: &[String], claims: &Claims) -> Takeover {
        let notes = || writers.iter().filter_map(|key| self.get(key));
        let listed = notes().flat_map(|seen| &seen.note.checkpoints);
        let remains = listed.filter(|dir| !claims.contains_key(*dir)).cloned().collect();
        Takeover {
            remains,
            quiet_at: writers.iter().filter_map(|key| self.beats.get(key)).max().map(|&at| at + SILENCE),
        }
    }

    /// The directories that lost writers may have left half uploaded, each as often as it is listed.
    pub fn incomplete(&self) -> Vec<(String, Option<String>)> {
        let mut dirs: Vec<_> = self.lost().flat_map(|(_, seen)| seen.note.hidden()).collect();
        dirs.sort();
        dirs
    }

    /// The directories that any other writer, lost or not, has not finished.
    pub fn unfinished(&self) -> BTreeSet<String> {
        self.leases().flat_map(|(_, seen)| seen.note.checkpoints.iter().cloned()).collect()
    }

    pub fn others(&self) -> Others {
        let notes = || self.leases().filter(|(_, seen)| !seen.is_lost).map(|(_, seen)| &seen.note);
        let staged = notes().flat_map(|note| &note.files).filter(|file| file.staged && !file.marker);
        Others {
            broken: self.broken(),
            staged: staged.map(|file| split(&file.path).0.to_owned()).collect(),
            marked: notes().flat_map(|note| &note.replacing).cloned().collect(),
            are_committing: notes()
                .flat_map(|note| &note.files)
                .any(|file| file.marker && file.closed.is_some()),
        }
    }

    fn broken(&self) -> Gaps {
        let mut files = BTreeSet::new();
        for (key, seen) in self.leases() {
            let missing = self.files(key).filter(|file| seen.is_lost || file.stuck);
            files.extend(missing.map(|file| split(&file.path).0.to_owned()));
        }
        Gaps {
            files: files.into_iter().collect(),
            dirs: self.incomplete().into_iter().map(|(dir, _)| dir).collect(),
        }
    }
}

/// Waiting for the files that other writers have closed by now.
pub struct Wait(BTreeMap<String, Awaited>);

enum Awaited {
    /// A note with this beat was composed after we came; an earlier one may call a closed file open.
    Beat(u64),
    Clock(Seq),
}

impl Wait {
    /// `roster` must be from a reading that began after we came.
    pub fn new(roster: &Roster) -> Self {
        let beat =
            |(key, seen): (&String, &Seen)| (key.clone(), Awaited::Beat(seen.note.beat.saturating_add(2)));
        Self(roster.leases().map(beat).collect())
    }

    /// Whether the store has each such file that `matters`, but for those that will not come.
    pub fn is_over(&mut self, roster: &Roster, matters: impl Fn(&OwedFile) -> bool) -> bool {
        self.catch_up(roster);
        self.0.retain(|key, awaited| {
            roster.files(key).filter(|file| !file.stuck && matters(file)).any(|file| match *awaited {
                Awaited::Beat(_) => true,
                Awaited::Clock(clock) => file.closed.is_some_and(|closed| closed <= clock),
            })
        });
        self.0.is_empty()
    }

    /// Returns whether each writer has composed a note since we came.
    fn catch_up(&mut self, roster: &Roster) -> bool {
        self.0.retain(|key, awaited| {
            let Some(Seen { note, is_lost: false, .. }) = roster.get(key) else { return false };
            if matches!(*awaited, Awaited::Beat(beat) if note.beat >= beat) {
                *awaited = Awaited::Clock(note.clock);
            }
            true
        });
        self.0.values().all(|awaited| matches!(awaited, Awaited::Clock(_)))
    }

    pub fn has_passed(&mut self, roster: &Roster, gate: &Gate) -> bool {
        let is_in = |path: &str, dirs: &[String]| dirs.iter().any(|dir| is_within(path, dir));
        // What a failure of ours held back goes on once that is over, and its note may not say so yet.
        let is_coming = |file: &OwedFile, dirs: &[String]| {
            !file.marker
                && (!file.held || dirs.iter().any(|dir| !dir.is_empty() && is_within(&file.path, dir)))
        };
        match gate {
            Gate::Staged(dirs) => self.is_over(roster, |file| is_coming(file, dirs) && !file.staged),
            Gate::Stored(dirs, blocked) => self.is_over(roster, |file| {
                is_coming(file, dirs)
                    && (!file.staged || is_in(&file.path, dirs) && !is_in(&file.path, blocked))
            }),
            Gate::Committed(dirs) => self.is_over(roster, |file| !file.held && !is_in(&file.path, dirs)),
            Gate::Withdrawn(dirs) => {
                let notes = || roster.leases().filter(|(_, it)| !it.is_lost).map(|(_, it)| &it.note);
                // The marker is written last, so until somebody owes one, the save is still going on somewhere.
                let markers = || {
                    notes().flat_map(|note| &note.files).filter(|file| file.marker && file.closed.is_some())
                };
                let is_saving = |dir: &str| {
                    let mut saving = notes().flat_map(|note| &note.saving);
                    saving.any(|it| is_within(dir, it) || is_within(it, dir))
                        && !markers().any(|it| is_within(dir, split(&it.path).0))
                };
                let is_marked =
                    |dir: &str| notes().flat_map(|note| &note.replacing).any(|it| is_within(dir, it));
                let is_fresh = self.catch_up(roster);
                !dirs
                    .iter()
                    .any(|(dir, is_closed)| is_marked(dir) || !is_closed && (!is_fresh || is_saving(dir)))
            }
        }
    }
}
