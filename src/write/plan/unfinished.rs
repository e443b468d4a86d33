//! The directories that are not whole in the store. The lease lists them, so that they are hidden if this
//! node is lost.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use super::Hidden;
use super::batch::Batch;
use crate::write::op::{Class, Op, dirs_above};

/// A directory stays listed this long after its last upload, in case the save is only pausing.
const LINGER: Duration = Duration::from_secs(5);
/// Some saves go on after a first marker. A file that comes later than this is added to a whole checkpoint.
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

struct Save {
    active: Instant,
    is_listed: bool,
    has_commit: bool,
    /// No file has been added since that commit.
    ends_in_commit: bool,
    /// The directory holds what a lost node left, so it stays listed while any change to it is owed.
    is_taken_over: bool,
    /// One of its files was removed before it was stored. The directory stays listed while it is being deleted.
    is_cut_short: bool,
}

/// What is still to come in a directory.
#[derive(Clone, Copy, PartialEq)]
pub enum Pending {
    Nothing,
    /// Only staged files that will replace its content.
    Replacement,
    /// The removal of it, or of a directory in it.
    Removal,
    /// Files that are open, or in a later batch.
    Later,
    Now,
}

#[derive(Default)]
pub struct Unfinished {
    /// New directories that are being filled.
    saves: BTreeMap<String, Save>,
    /// The *torn* directories: those that the current batch has begun to swap or to remove.
    torn: Hidden,
    /// Directories that a replaced writer has had to leave as they were.
    left: Hidden,
    /// The torn directories that have received a new file. Their remaining deletes are prunes, and don't keep them
    /// listed.
    swapped: BTreeSet<String>,
}

impl Unfinished {
    /// `is_for_others`: another node will commit the directory.
    pub fn listed(&self, is_for_others: impl Fn(&str) -> bool) -> Hidden {
        let unless = |dir: &str, save: &Save| {
            (!save.has_commit && !save.is_taken_over && is_for_others(dir)).then(|| format!("{dir}/"))
        };
        let saves = self
            .saves
            .iter()
            .filter(|(_, save)| save.is_listed)
            .map(|(dir, save)| (dir.clone(), unless(dir, save)));
        saves.chain(self.torn.clone()).chain(self.left.clone()).collect()
    }

    pub fn is_empty(&self) -> bool {
        self.torn.is_empty() && self.left.is_empty() && self.saves.values().all(|save| !save.is_listed)
    }

    pub fn left(&self) -> &Hidden {
        &self.left
    }

    pub fn leave(&mut self, key: &str) {
        let listed: Vec<_> = dirs_above(key).filter(|dir| self.is_listed(dir)).collect();
        self.left
            .extend(listed.into_iter().map(|dir| (dir.to_owned(), self.torn.get(dir).cloned().flatten())));
    }

    pub fn torn(&self) -> &Hidden {
        &self.torn
    }

    pub fn has_commit(&self, dir: &str) -> bool {
        self.saves.get(dir).is_some_and(|save| save.has_commit)
    }

    /// The new directories that are listed.
    pub fn filling(&self) -> impl Iterator<Item = &str> {
        self.saves.iter().filter(|(_, save)| save.is_listed).map(|(dir, _)| dir.as_str())
    }

    pub fn is_listed(&self, dir: &str) -> bool {
        self.torn.contains_key(dir) || self.saves.get(dir).is_some_and(|save| save.is_listed)
    }

    pub fn is_known(&self, dir: &str) -> bool {
        self.saves.contains_key(dir)
    }

    /// The directories that must be listed before `key` may appear.
    pub fn above<'a>(&'a self, key: &'a str) -> impl Iterator<Item = &'a str> {
        dirs_above(key).filter(|dir| self.saves.get(*dir).is_some_and(|save| save.is_listed))
    }

    /// Something is being added to `dir`.
    pub fn fill(&mut self, dir: &str, now: Instant) {
        let (has_commit, is_taken_over) =
            self.saves.get(dir).map_or((false, false), |save| (save.has_commit, save.is_taken_over));
        let save = Save {
            active: now,
            is_listed: true,
            has_commit,
            ends_in_commit: false,
            is_taken_over,
            is_cut_short: false,
        };
        self.saves.insert(dir.to_owned(), save);
    }

    pub fn take_over(&mut self, dir: &str, now: Instant) {
        self.fill(dir, now);
        self.saves.entry(dir.to_owned()).and_modify(|save| save.is_taken_over = true);
    }

    pub fn tear(&mut self, dirs: &Hidden) {
        for (dir, unless) in dirs {
            // The marker that was recorded first stays. It is dropped only if this round says that no marker can
            // tell.
            let known = self.torn.entry(dir.clone()).or_insert(unless.clone());
            *known = known.take().filter(|_| unless.is_some());
        }
    }

    pub fn stored(&mut self, op: &Op) {
        let torn = dirs_above(&op.key).filter(|dir| {
            self.torn.contains_key(*dir) && op.is_checkpoint_part() && op.class != Class::Directory
        });
        self.swapped.extend(torn.map(str::to_owned));
        if op.class == Class::Placed {
            self.saves.remove(op.dir());
        } else if op.is_commit() && !op.class.is_pointer() {
            self.commit(op.dir());
        }
    }

    pub fn commit(&mut self, dir: &str) {
        if let Some(save) = self.saves.get_mut(dir) {
            (save.has_commit, save.ends_in_commit) = (true, true);
            (save.is_taken_over, save.is_cut_short) = (false, false);
        }
    }

    /// Restarts each save's idle time after a freeze, during which the program could not write.
    pub fn thaw(&mut self, now: Instant) {
        self.saves.values_mut().for_each(|save| save.active = now);
    }

    pub fn cancel(&mut self, key: &str) {
        for dir in dirs_above(key) {
            self.saves.get_mut(dir).into_iter().for_each(|save| save.is_cut_short |= !save.ends_in_commit);
        }
    }

    /// Forgets the torn directories in which `batch` has nothing left to do.
    pub fn mend(&mut self, batch: &Batch) {
        self.torn.retain(|dir, _| {
            batch.below(dir).any(|op| {
                if op.is_put() { !op.class.is_log() } else { !self.swapped.contains(dir) || op.was_removed }
            })
        });
        self.swapped.retain(|dir| self.torn.contains_key(dir));
    }

    /// Stops listing the directories whose saves are over. `pending` has an entry for each of [`Self::filling`].
    /// `is_final`: don't wait to see if an idle save goes on, because a `sync` or a destructive round is about to
    /// rely on it.
    pub fn review(&mut self, now: Instant, is_final: bool, pending: Vec<Pending>) {
        let mut pending = pending.into_iter();
        self.saves.retain(|_, save| {
            let pending = save.is_listed.then(|| pending.next()).flatten().unwrap_or(Pending::Nothing);
            let is_busy = match pending {
                Pending::Nothing => false,
                Pending::Replacement => save.is_taken_over,
                Pending::Removal => save.is_taken_over || save.is_cut_short,
                Pending::Later | Pending::Now => true,
            };
            if is_busy {
                save.active = now;
            }
            let is_over = save.ends_in_commit || save.has_commit && pending == Pending::Replacement;
            save.is_listed &= is_busy || !is_over && now < save.active + LINGER;
            match is_final {
                true => is_busy && (!save.has_commit || pending == Pending::Now),
                false => now < save.active + LONGEST_PAUSE,
            }
        });
    }
}
