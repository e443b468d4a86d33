//! The other writers of the same prefix, as their notes show them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Instant;

use serde::{Deserialize, Serialize};

use super::SILENCE;
use super::note::{Note, OwedFile, Revoked};
use crate::handover::Moment;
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

/// For each directory of a lost writer: true if this mount hides it, false if it has taken it over.
pub type Claims = BTreeMap<String, bool>;

impl Seen {
    /// The note as it should be after revoking. If the writer has renewed since we first saw it, directories that we
    /// have no claim on stay listed: it may have begun them meanwhile.
    pub fn revoked(&self, level: Revoked, claims: &Claims) -> Option<Note> {
        self.note.revoke(level, |dir| claims.get(dir).copied().unwrap_or(self.has_beaten))
    }
}

/// A writer that has a lease.
pub struct Holder {
    pub key: String,
    pub is_lost: bool,
    pub is_shut_out: bool,
    /// The directories that it is changing, below the prefix that it mounted.
    pub dirs: BTreeSet<String>,
    /// Those of them that are not whole, each with a marker that proves it whole if it exists. A marker path that
    /// ends in `/` stands for any marker there.
    pub unfinished: BTreeMap<String, Option<String>>,
}

/// For the key of a supplement, `ID.N.json`, the key of its note, `ID.json`.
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
    /// When each lost writer was last seen to renew after all. An entry stays after its note is gone.
    beats: BTreeMap<String, Instant>,
    readings: u64,
}

/// What the next server can't learn again by reading the notes: which writers were found lost.
#[derive(Default, Serialize, Deserialize)]
pub struct SavedRoster {
    /// The key, ETag and note of each, and its `is_lost` and `has_beaten`.
    seen: Vec<(String, String, Vec<u8>, bool, bool)>,
    beats: Vec<(String, Moment)>,
}

impl Roster {
    /// Saves only the lost writers and the `predecessors`.
    pub fn saved(&self, predecessors: &[String]) -> SavedRoster {
        let gone = self.seen.iter().filter(|(key, seen)| seen.is_lost || predecessors.contains(key));
        let row = |(key, seen): (&String, &Seen)| {
            (key.clone(), seen.etag.clone(), seen.note.encode().into(), seen.is_lost, seen.has_beaten)
        };
        let beats = self.beats.iter().map(|(key, at)| (key.clone(), (*at).into()));
        SavedRoster { seen: gone.map(row).collect(), beats: beats.collect() }
    }

    pub fn resume(saved: SavedRoster, changed: Instant) -> Self {
        let seen = saved.seen.into_iter().filter_map(|(key, etag, note, is_lost, has_beaten)| {
            Some((key, Seen { note: Arc::new(Note::decode(&note)?), etag, changed, is_lost, has_beaten }))
        });
        let beats = saved.beats.into_iter().map(|(key, at)| (key, at.into())).collect();
        Self { seen: seen.collect(), beats, readings: 1, ..Self::default() }
    }

    pub fn get(&self, key: &str) -> Option<&Seen> {
        self.seen.get(key)
    }

    /// Takes in every note, with its key and ETag, from a reading that `began` then and has ended `now`.
    pub fn observe(&mut self, notes: Vec<(String, String, Arc<Note>)>, began: Instant, now: Instant) {
        self.readings += 1;
        let mut known = std::mem::take(&mut self.seen);
        for (key, etag, note) in notes {
            let mut seen = match known.remove(&key) {
                // Only the holder raises the beat. A change with the same beat is a successor's, and no sign of life.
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

    /// Marks a writer as lost if its note still has this ETag. For notes that are old by the store's own clock.
    pub fn declare_lost(&mut self, key: &str, etag: &str) {
        self.seen.get_mut(key).into_iter().for_each(|seen| seen.is_lost |= seen.etag == etag);
    }

    fn leases(&self) -> impl Iterator<Item = (&String, &Seen)> {
        self.seen.iter().filter(|(key, _)| main_key(key).is_none())
    }

    pub fn holders(&self) -> Vec<Holder> {
        let holder = |(key, seen): (&String, &Seen)| {
            let mut dirs = seen.note.dirs();
            dirs.extend(self.supplements(key).flat_map(|(_, more)| more.note.dirs()));
            dirs.extend(seen.note.replacing.iter().chain(&seen.note.saving).cloned());
            let is_shut_out = seen.note.revoked == Some(Revoked::Writing);
            Holder {
                key: key.clone(),
                is_lost: seen.is_lost,
                is_shut_out,
                dirs,
                unfinished: seen.note.hidden(),
            }
        };
        self.leases().map(holder).collect()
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

    /// Whether any writer that `matters` is not yet known to be alive or lost.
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

    /// The notes must have been read after these writers' leases were revoked.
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
    /// Waiting for a note with this beat, which was composed after the wait began. An earlier note may still show a
    /// closed file as open.
    Beat(u64),
    Clock(Seq),
}

impl Wait {
    /// `roster` must come from a read that began after the wait did.
    pub fn new(roster: &Roster) -> Self {
        let beat =
            |(key, seen): (&String, &Seen)| (key.clone(), Awaited::Beat(seen.note.beat.saturating_add(2)));
        Self(roster.leases().map(beat).collect())
    }

    /// Whether the store has each awaited file that `matters`, except those whose upload has failed.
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

    /// Returns whether each writer has composed a note since the wait began.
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
        // A file in `dirs` that is marked as held is still awaited. Our own failure may have held it back, and its
        // note may not show yet that this is over.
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
                // The marker is written last. Until some node has closed one, the save is still going on.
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
