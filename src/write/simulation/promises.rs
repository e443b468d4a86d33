//! The five promises, as checks. They look only at the store and at what programs did.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use super::node::Node;
use super::store::{Store, Tag};
use super::trainer::{LINK, MARKER, POINTER, Pointer, SHARDS, Style};
use crate::index::Kind;
use crate::write::lease::Revoked;
use crate::write::op::key_of;

/// A swap's round trips, with the lease's turns before and after. Uploads take up to several times this.
const LONGEST_GAP: Duration = Duration::from_secs(3);
/// The ranks of a job learn of each other's steps through their notes, a beat or two at a time.
const LONGEST_SHARED_GAP: Duration = Duration::from_secs(8);
const LONGEST_HOLD: Duration = Duration::from_secs(2);

#[derive(Debug)]
pub struct Broken {
    pub promise: u8,
    how: String,
}

impl std::fmt::Display for Broken {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "promise {}: {}", self.promise, self.how)
    }
}

pub type Checked<T = ()> = Result<T, Broken>;

pub fn require(holds: bool, promise: u8, how: impl FnOnce() -> String) -> Checked {
    if holds { Ok(()) } else { Err(Broken { promise, how: how() }) }
}

pub struct Promises {
    style: Style,
    /// Directories that a program itself left half saved, as it would have on any disk, each with that save.
    torn: BTreeMap<String, u32>,
    /// A save was lost or refused, so the store may have just one checkpoint where the mount had two.
    has_lost: bool,
    had_whole: bool,
    /// A fault has struck in this step, or still lasts.
    is_disturbed: bool,
    /// Several ranks began a save before the one before it was stored.
    is_overtaken: bool,
    /// Since when the store has had none, unless a fault has struck meanwhile.
    gap: Option<Option<Instant>>,
}

/// The save that all files of `dir` belong to, if there is one and none is missing.
fn save_in(store: &Store, dir: &str) -> Option<u32> {
    let saves: Option<BTreeSet<_>> =
        SHARDS.iter().map(|it| Some(store.objects.get(&[dir, "/", it].concat())?.tag.save)).collect();
    saves.filter(|saves| saves.len() == 1)?.pop_first()
}

fn marker_of(store: &Store, dir: &str) -> Option<u32> {
    store.objects.get(&[dir, "/", MARKER].concat()).map(|marker| marker.tag.save)
}

impl Promises {
    pub fn new(style: Style) -> Self {
        Self {
            style,
            torn: BTreeMap::new(),
            has_lost: false,
            had_whole: false,
            is_disturbed: false,
            is_overtaken: false,
            gap: None,
        }
    }

    /// A fault has struck, so a gap may last.
    pub fn disturb(&mut self) {
        (self.gap, self.is_disturbed) = (self.gap.map(|_| None), true);
    }

    pub fn begin_step(&mut self, is_disturbed: bool) {
        self.is_disturbed = is_disturbed;
    }

    pub fn overtake(&mut self, is_overtaken: bool) {
        self.is_overtaken = is_overtaken;
        is_overtaken.then(|| self.disturb());
    }

    pub fn lose(&mut self) {
        self.has_lost = true;
    }

    pub fn tear(&mut self, dir: &str, save: u32) {
        self.torn.insert(dir.to_owned(), save);
        self.lose();
    }

    pub fn rename(&mut self, from: &str, to: &str) {
        self.torn.extend(self.torn.get(from).map(|&save| (to.to_owned(), save)));
    }

    fn pointer<'a>(&self, store: &'a Store) -> Option<&'a Tag> {
        let key =
            if self.style.pointer == Pointer::File { POINTER.into() } else { key_of(LINK, Kind::Symlink) };
        store.objects.get(&*key).map(|pointer| &pointer.tag)
    }

    /// The checkpoints that a new mount would offer, with their saves.
    pub fn whole(&self, store: &Store) -> BTreeMap<String, u32> {
        let is_committed = |dir: &str, save| match self.style.has_marker {
            true => marker_of(store, dir) == Some(save),
            false => self.style.is_renamed() || self.pointer(store).is_some_and(|it| it.target == dir),
        };
        let dirs = dirs(store).filter(|dir| !dir.starts_with("tmp-") && !store.hides(dir));
        dirs.filter_map(|dir| {
            save_in(store, dir).filter(|&save| is_committed(dir, save)).map(|save| (dir.into(), save))
        })
        .collect()
    }

    /// Promises 1 and 2, after each change of the store.
    pub fn after_change(&mut self, store: &Store, now: Instant) -> Checked {
        self.torn.retain(|dir, torn| {
            save_in(store, dir).is_none_or(|save| save <= *torn)
                || marker_of(store, dir).is_some_and(|it| it <= *torn)
        });
        for dir in dirs(store).filter(|dir| !self.torn.contains_key(*dir)) {
            let (marker, save) = (marker_of(store, dir), save_in(store, dir));
            require(marker.is_none() || marker == save, 1, || {
                format!("the marker of {dir} is over other files")
            })?;
            let is_offered = self.style.is_renamed() && !dir.starts_with("tmp-") && !store.hides(dir);
            let has_files =
                || SHARDS.iter().any(|shard| store.objects.contains_key(&format!("{dir}/{shard}")));
            let is_being_pruned = self.style.has_marker && marker.is_none();
            require(!is_offered || save.is_some() || is_being_pruned || !has_files(), 1, || {
                format!("{dir} shows, but is not whole")
            })?;
        }
        if let Some(Tag { save, target }) =
            self.pointer(store).filter(|it| !self.torn.contains_key(&it.target))
        {
            let is_withdrawn =
                store.hides(target) || self.style.has_marker && marker_of(store, target).is_none();
            let is_right = save_in(store, target).is_some_and(|found| found == *save || self.has_lost);
            require(is_right || self.has_lost && is_withdrawn, 1, || {
                format!("the pointer names {target}, which lacks save {save}")
            })?;
        }

        // Where a save was lost, one that is whole with its marker counts under its temporary name too.
        let is_marked =
            |dir: &str| save_in(store, dir).is_some_and(|save| marker_of(store, dir) == Some(save));
        let stands_in = || {
            self.had_whole
                && self.has_lost
                && dirs(store).any(|dir| dir.starts_with("tmp-") && is_marked(dir))
        };
        let has_whole = !self.whole(store).is_empty() || stands_in();
        self.had_whole = has_whole || self.had_whole && self.torn.is_empty();
        if has_whole || !self.had_whole {
            self.check_gap(now)?;
            self.gap = None;
        } else if self.gap.is_none() {
            require(!self.style.always_has_one() || self.has_lost, 2, || {
                "the store has no whole checkpoint".into()
            })?;
            self.gap = Some(Some(now).filter(|_| !self.is_overtaken && !self.is_disturbed));
        }
        Ok(())
    }

    fn check_gap(&self, now: Instant) -> Checked {
        let gap =
            self.gap.flatten().filter(|_| self.torn.is_empty()).map_or(Duration::ZERO, |since| now - since);
        let limit = if self.style.ranks > 1 { LONGEST_SHARED_GAP } else { LONGEST_GAP };
        require(gap <= limit, 2, || format!("the store had no whole checkpoint for {gap:?}"))
    }

    /// Promise 3, before `node` changes a key.
    pub fn before_change(&self, node: &Node, key: &str, destroys: bool) -> Checked {
        let in_checkpoint = key.ends_with(MARKER) || key.starts_with("checkpoint-") || !key.contains('/');
        let is_allowed = match node.declared {
            None => true,
            Some(Revoked::Mounted) => !destroys,
            Some(Revoked::Writing) => !destroys && !in_checkpoint,
        };
        require(is_allowed, 3, || format!("{} was declared lost, and changes {key}", node.id))
    }

    /// Promise 4: only another writer can take a rename's source away.
    pub fn source_is_gone(&self, nodes: &[Node], key: &str) -> Checked {
        require(nodes.len() > 1, 4, || format!("the bytes of {key} are lost"))
    }

    /// Promise 4: the store has all that the node's programs closed, and nothing that they removed.
    pub fn is_delivered(&self, node: &Node, store: &Store, is_alone: bool) -> Checked {
        for (path, entry) in node.mount.entries.iter().filter(|(_, entry)| entry.kind != Kind::Dir) {
            let stored = store.objects.get(&*key_of(path, entry.kind)).map(|object| &object.tag);
            let is_stored = entry.closed.as_ref().is_none_or(|(tag, _)| Some(tag) == stored);
            require(is_stored, 4, || format!("{path} was not delivered"))?;
        }
        let is_known = |key: &str| node.mount.entries.contains_key(crate::write::op::path_of(key).0);
        let stray = store.objects.keys().find(|key| is_alone && !is_known(key));
        require(stray.is_none(), 4, || format!("{stray:?} was not deleted"))
    }

    /// Promise 5, for open files.
    pub fn holds_are_bounded(&self, held_for: Duration) -> Checked {
        require(held_for <= LONGEST_HOLD, 5, || {
            format!("an open file has held commits back for {held_for:?}")
        })
    }
}

fn dirs(store: &Store) -> impl Iterator<Item = &str> {
    store.objects.keys().filter_map(|key| Some(key.split_once('/')?.0)).collect::<BTreeSet<_>>().into_iter()
}
