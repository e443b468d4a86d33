//! The directories that are not whole in the store. The lease lists them, so that they are hidden if this
//! node is lost.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::Hidden;
use crate::write::op::{Class, Op, dirs_above};

/// A directory stays listed this long after its last upload, in case the save is only pausing.
const LINGER: Duration = Duration::from_secs(5);
/// Some saves go on after a first marker. A file that comes later than this is added to a whole checkpoint.
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

struct Save {
    active: Instant,
    is_listed: bool,
    has_commit: bool,
    /// Nothing has come since that commit.
    ends_in_commit: bool,
    /// It holds a lost node's remains, so every change to it counts.
    is_taken_over: bool,
}

/// What is still to come in a directory.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Pending {
    Nothing,
    /// Only what replaces its content, which is staged.
    Replacement,
    /// Files that are open, or in a later batch.
    Later,
    Now,
}

#[derive(Default)]
pub struct Unfinished {
    /// New directories that are being filled.
    saves: BTreeMap<String, Save>,
    /// Directories that the current batch has begun to swap or to remove.
    torn: Hidden,
}

impl Unfinished {
    pub fn listed(&self) -> Hidden {
        let saves = self.saves.iter().filter(|(_, save)| save.is_listed).map(|(dir, _)| (dir.clone(), None));
        self.torn.clone().into_iter().chain(saves).collect()
    }

    pub fn is_empty(&self) -> bool {
        self.torn.is_empty() && self.saves.values().all(|save| !save.is_listed)
    }

    pub fn torn(&self) -> &Hidden {
        &self.torn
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
        let save = Save { active: now, is_listed: true, has_commit, ends_in_commit: false, is_taken_over };
        self.saves.insert(dir.to_owned(), save);
    }

    pub fn take_over(&mut self, dir: &str, now: Instant) {
        self.fill(dir, now);
        self.saves.entry(dir.to_owned()).and_modify(|save| save.is_taken_over = true);
    }

    pub fn tear(&mut self, dirs: &Hidden) {
        for (dir, unless) in dirs {
            // Once it is withdrawn, the same marker is still the one that tells.
            let known = self.torn.entry(dir.clone()).or_insert(unless.clone());
            *known = known.take().filter(|_| unless.is_some());
        }
    }

    pub fn stored(&mut self, op: &Op) {
        if op.class == Class::Placed {
            self.saves.remove(op.dir());
        } else if let Some(save) = self.saves.get_mut(op.dir()).filter(|_| op.is_commit()) {
            (save.has_commit, save.ends_in_commit, save.is_taken_over) = (true, true, false);
        }
    }

    /// Forgets the torn directories that the current batch is done with.
    pub fn mend(&mut self, is_done: impl Fn(&str) -> bool) {
        self.torn.retain(|dir, _| !is_done(dir));
    }

    /// `is_final`: something is about to rely on the saves that look complete.
    pub fn review(&mut self, now: Instant, is_final: bool, pending: impl Fn(&str) -> Pending) {
        self.saves.retain(|dir, save| {
            let pending = if save.is_listed { pending(dir) } else { Pending::Nothing };
            let is_busy = pending > if save.is_taken_over { Pending::Nothing } else { Pending::Replacement };
            if is_busy {
                save.active = now;
            }
            save.is_listed &= is_busy || !save.ends_in_commit && now < save.active + LINGER;
            match is_final {
                true => is_busy && (!save.has_commit || pending == Pending::Now),
                false => now < save.active + LONGEST_PAUSE,
            }
        });
    }
}
