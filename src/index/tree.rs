//! All that is known of the prefix. Sends no request.
//!
//! - A directory has a whole listing or none. Answers about single names are kept beside it only while
//!   they are newer than it.
//! - Every directory but the root is in its parent's listing or in `loose`, so a path has one id.
//! - Lock order: `edit`, `state`, the arena. Readers take only `state`, which is held briefly.

use std::collections::BTreeSet;
use std::hash::BuildHasher;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use parking_lot::{Mutex, RwLock};
use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};

use super::arena::Arena;
use super::error::Result;
use super::image::Image;
use super::listing::{Listing, Summary};
use super::record::{Nodes, Record};
use super::{Entry, Kind, NodeId};

/// A saved listing up to this long is checked at each use, which saves remembering it.
const QUICK_CHECK_ENTRIES: usize = 64;

/// When a request began, in nanoseconds on a clock that goes on from one saved image to the next.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Stamp(pub u64);

impl Stamp {
    /// Older than every answer.
    pub const ANY: Self = Self(0);
}

/// What the store said of one name.
#[derive(Clone, Copy)]
pub struct Answer {
    pub node: Option<NodeId>,
    pub stamp: Stamp,
}

pub struct Tree {
    pub nodes: Arc<Nodes>,
    pub state: RwLock<State>,
    /// Held for the whole of a change to listings or answers.
    pub edit: Mutex<()>,
    opened: (Instant, Stamp),
}

#[derive(Default)]
pub struct State {
    pub loose: Loose,
    pub relisted: FxHashMap<NodeId, Listing>,
    pub answers: FxHashMap<NodeId, FxHashMap<Box<str>, Answer>>,
    checked: FxHashSet<(u64, u64)>,
    pub totals: Summary,
    /// Directories that are shown but have no listing.
    pub unlisted: u64,
    /// Replies to requests begun before this are dropped.
    pub floor: Stamp,
    /// Collected for `refresh`.
    pub changes: Option<Vec<(NodeId, String)>>,
    /// Whether a listing differs from what was last saved or loaded.
    pub is_unsaved: bool,
}

/// Nodes that are not in their parent's listing, as (parent, hash of the name, id).
#[derive(Default)]
pub struct Loose(BTreeSet<(u32, u32, u32)>);

impl Loose {
    fn hash(name: &str) -> u32 {
        FxBuildHasher.hash_one(name) as u32
    }

    pub fn insert(&mut self, record: &Record) {
        self.0.insert((record.parent.slot(), Self::hash(record.name), record.id.slot()));
    }

    pub fn remove(&mut self, record: &Record) -> bool {
        self.0.remove(&(record.parent.slot(), Self::hash(record.name), record.id.slot()))
    }

    pub fn contains(&self, record: &Record) -> bool {
        self.0.contains(&(record.parent.slot(), Self::hash(record.name), record.id.slot()))
    }

    pub fn slots(&self) -> impl Iterator<Item = u32> {
        self.0.iter().map(|node| node.2)
    }

    pub fn children(&self, dir: NodeId) -> impl Iterator<Item = u32> {
        self.0.range((dir.slot(), 0, 0)..=(dir.slot(), u32::MAX, u32::MAX)).map(|node| node.2)
    }

    fn namesakes(&self, dir: NodeId, name: &str) -> impl Iterator<Item = u32> {
        let hash = Self::hash(name);
        self.0.range((dir.slot(), hash, 0)..=(dir.slot(), hash, u32::MAX)).map(|node| node.2)
    }
}

impl Tree {
    /// Empty, or as `image` holds it. Its memory is backed by a file in `dir`, and can grow to `room` bytes.
    pub fn new(dir: Option<&Path>, image: Option<Image>, room: u64) -> Result<Self> {
        let header = image.as_ref().map(|image| image.header.clone());
        let nodes = Arc::new(Nodes::new(Arena::new(dir, image, room)?)?);
        let mut state = State { unlisted: 1, ..State::default() };
        let mut clock = 0;
        if let Some(header) = header {
            (state.totals, state.unlisted, clock) = (header.totals, header.unlisted, header.clock);
            for slot in nodes.arena.bytes(header.loose_offset, header.loose_bytes)?.as_chunks().0 {
                state.loose.insert(&nodes.at(u32::from_le_bytes(*slot))?);
            }
        }
        let opened = (Instant::now(), Stamp(clock.saturating_add(1)));
        Ok(Self { nodes, state: RwLock::new(state), edit: Mutex::new(()), opened })
    }

    /// A saved listing counts as made at the mount.
    pub fn stamp(&self, at: Instant) -> Stamp {
        let (instant, stamp) = self.opened;
        let passed = at.checked_duration_since(instant);
        passed.map_or(Stamp::ANY, |passed| Stamp(stamp.0.saturating_add(passed.as_nanos() as u64)))
    }

    /// The inverse of [`Self::stamp`].
    pub fn instant(&self, stamp: Stamp) -> Instant {
        self.opened.0 + Duration::from_nanos(stamp.0.saturating_sub(self.opened.1.0))
    }

    pub fn now(&self) -> Stamp {
        self.stamp(Instant::now())
    }

    /// The directory's listing, however old. A saved one has not been checked.
    pub fn listing(&self, dir: NodeId) -> Result<Option<(Listing, Stamp)>> {
        self.listing_in(&self.state.read(), dir)
    }

    fn listing_in(&self, state: &State, dir: NodeId) -> Result<Option<(Listing, Stamp)>> {
        let cells = self.nodes.dir(dir)?;
        let listing = match (state.relisted.get(&dir), cells.listing.load(Relaxed)) {
            (Some(listing), _) => listing.clone(),
            (None, 0) => return Ok(None),
            (None, offset) => Listing::read(&self.nodes, dir, offset)?,
        };
        Ok(Some((listing, Stamp(cells.stamp.load(Relaxed)))))
    }

    pub fn fresh_listing(&self, dir: NodeId, need: Stamp) -> Result<Option<Listing>> {
        Ok(self.listing(dir)?.filter(|(_, stamp)| *stamp >= need).map(|(listing, _)| listing))
    }

    /// Whether `listing` may be handed out without a slow [`Tree::check`] first.
    pub fn is_sound(&self, listing: &Listing) -> bool {
        !listing.is_saved()
            || self.state.read().checked.contains(&listing.id())
            || listing.len() <= QUICK_CHECK_ENTRIES && listing.check().is_ok()
    }

    pub fn check(&self, listing: &Listing) -> Result<()> {
        listing.check()?;
        self.state.write().checked.insert(listing.id());
        Ok(())
    }

    /// `None` if nothing as new as `need` is known of the name.
    pub fn answer(&self, dir: NodeId, name: &str, need: Stamp) -> Result<Option<Option<Entry>>> {
        let Some(answer) = self.last_answer(dir, name)?.filter(|answer| answer.stamp >= need) else {
            return Ok(None);
        };
        answer.node.map(|id| self.nodes.entry(&self.nodes.get(id)?)).transpose().map(Some)
    }

    pub fn last_answer(&self, dir: NodeId, name: &str) -> Result<Option<Answer>> {
        let state = self.state.read();
        if let Some(answer) = state.answers.get(&dir).and_then(|answers| answers.get(name)) {
            return Ok(Some(*answer));
        }
        let Some((listing, stamp)) = self.listing_in(&state, dir)? else { return Ok(None) };
        drop(state);
        Ok(Some(Answer { node: listing.search(name)?.map(|record| record.id), stamp }))
    }

    /// The id of the directory `name` in `parent`, made if need be. That doesn't make it visible.
    pub fn dir(&self, parent: NodeId, name: &str) -> Result<NodeId> {
        let is_it = |record: &Record| record.kind == Kind::Dir && record.name == name;
        if let Some(id) = self.known(&self.state.read(), parent, name, is_it)? {
            return Ok(id);
        }
        let mut state = self.state.write();
        if let Some(id) = self.known(&state, parent, name, is_it)? {
            return Ok(id);
        }
        let id = self.nodes.add_dir(parent, name)?;
        state.loose.insert(&self.nodes.get(id)?);
        Ok(id)
    }

    /// The id of a file's record: the one it already has, if this version is known.
    pub fn file(&self, parent: NodeId, name: &str, encoded: &[u8]) -> Result<NodeId> {
        let known = self.known(&self.state.read(), parent, name, |record| record.encoded == encoded)?;
        known.map_or_else(|| self.nodes.add(encoded), Ok)
    }

    fn known(
        &self,
        state: &State,
        parent: NodeId,
        name: &str,
        is_it: impl Fn(&Record) -> bool,
    ) -> Result<Option<NodeId>> {
        if let Some((listing, _)) = self.listing_in(state, parent)?
            && let Some(record) = listing.search(name)?.filter(&is_it)
        {
            return Ok(Some(record.id));
        }
        for slot in state.loose.namesakes(parent, name) {
            if is_it(&self.nodes.at(slot)?) {
                return Ok(Some(NodeId::of_slot(slot)));
            }
        }
        Ok(None)
    }

    /// Directories that have an id in `dir` without being in its listing.
    pub fn loose_dirs(&self, dir: NodeId) -> Result<Vec<NodeId>> {
        let mut dirs = Vec::new();
        for slot in self.state.read().loose.children(dir) {
            let record = self.nodes.at(slot)?;
            dirs.extend((record.kind == Kind::Dir).then_some(record.id));
        }
        Ok(dirs)
    }

    /// The sum of the listings at and below `dir`, and whether none is missing.
    pub fn totals_under(&self, dir: NodeId) -> Result<(Summary, bool)> {
        if dir == NodeId::ROOT {
            let state = self.state.read();
            return Ok((state.totals, state.unlisted == 0));
        }
        let (mut totals, mut complete, mut dirs) = (Summary::default(), true, vec![dir]);
        while let Some(dir) = dirs.pop() {
            let Some((listing, _)) = self.listing(dir)? else {
                complete = false;
                dirs.extend(self.loose_dirs(dir)?);
                continue;
            };
            totals.add(&listing.summary);
            for subdir in listing.subdirs() {
                dirs.push(subdir?);
            }
        }
        Ok((totals, complete))
    }
}
