//! All that is known of the prefix. Sends no request.
//!
//! - A directory has a whole listing or none. Answers about single names are kept beside it only while
//!   they are newer than it.
//! - Every directory but the root is in its parent's listing or in `loose`, so a path has one id.
//! - Lock order: `edit`, `state`, the arena. Readers take only `state`, which is held briefly.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant, SystemTime};

use parking_lot::{Mutex, RwLock, RwLockReadGuard, RwLockWriteGuard};
use serde::{Deserialize, Serialize};

use super::arena::Arena;
use super::error::Result;
use super::image::Image;
use super::listing::{Listing, Summary};
use super::pages::Pages;
use super::record::{Nodes, Record, encode_file, nanos};
use super::state::{Rows, State};
use super::version::Version;
use super::{Entry, Kind, NodeId};
use crate::origin::FOLDER_SUFFIX;

/// A saved listing up to this long is checked at each use, which saves remembering it.
const QUICK_CHECK_ENTRIES: usize = 64;

/// When a request began, in nanoseconds on a clock that goes on from one saved image to the next.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Stamp(pub u64);

impl Stamp {
    /// Older than every answer.
    pub const ANY: Self = Self(0);
}

/// What the store said of one name.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Answer {
    pub node: Option<NodeId>,
    pub stamp: Stamp,
}

pub struct Tree {
    pub nodes: Arc<Nodes>,
    state: RwLock<State>,
    /// Held for the whole of a change to listings or answers.
    pub edit: Mutex<()>,
    /// See [`super::Index::take_movements`].
    pub movements: Mutex<Vec<(NodeId, Option<String>)>>,
    opened: (Instant, Stamp),
}

/// The state, locked for a change, which is recorded when this is dropped.
pub struct Changing<'a> {
    tree: &'a Tree,
    state: RwLockWriteGuard<'a, State>,
}

impl Changing<'_> {
    pub fn record(&mut self) {
        self.state.record(&self.tree.nodes, self.tree.opened);
    }
}

impl Deref for Changing<'_> {
    type Target = State;

    fn deref(&self) -> &State {
        &self.state
    }
}

impl DerefMut for Changing<'_> {
    fn deref_mut(&mut self) -> &mut State {
        &mut self.state
    }
}

impl Drop for Changing<'_> {
    fn drop(&mut self) {
        self.record();
    }
}

impl Tree {
    /// Empty, or as `image` holds it. It can grow to `room` bytes.
    pub fn new(pages: &Arc<Pages>, image: Option<Image>, room: u64) -> Result<Self> {
        let header = image.as_ref().map(|image| image.header.clone());
        let nodes = Arc::new(Nodes::new(Arena::new(pages, image, room)?, nanos(SystemTime::now()))?);
        let mut state = State::new(&nodes);
        let mut clock = 0;
        if let Some(header) = header {
            (state.totals, state.unlisted, clock) = (header.totals, header.unlisted, header.clock);
            for slot in nodes.arena.bytes(header.loose_offset, header.loose_bytes)?.as_chunks().0 {
                state.loose.insert(&nodes.at(u32::from_le_bytes(*slot))?);
            }
        }
        let opened = (Instant::now(), Stamp(clock.saturating_add(1)));
        state.record(&nodes, opened);
        Ok(Self::of(nodes, state, opened))
    }

    pub fn resume(arena: Arena, rows: Rows) -> Result<Self> {
        let nodes = Arc::new(Nodes::new(arena, rows.mounted())?);
        let (state, opened) = State::resume(&nodes, rows)?;
        Ok(Self::of(nodes, state, opened))
    }

    fn of(nodes: Arc<Nodes>, state: State, opened: (Instant, Stamp)) -> Self {
        Self { nodes, state: RwLock::new(state), edit: Mutex::new(()), movements: Mutex::default(), opened }
    }

    pub fn state(&self) -> RwLockReadGuard<'_, State> {
        self.state.read()
    }

    pub fn change(&self) -> Changing<'_> {
        Changing { tree: self, state: self.state.write() }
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
        let listing = match (state.relisted().get(&dir), cells.listing.load(Relaxed)) {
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
        if let Some(answer) = state.answers(dir).and_then(|answers| answers.get(name)) {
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
        let mut state = self.change();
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

    /// The id of a record for the object `leaf`, which marks a directory. The caller makes it loose.
    pub fn folder_marker(&self, parent: NodeId, leaf: &str, version: &Version) -> Result<NodeId> {
        let mut record = Vec::new();
        encode_file(&mut record, parent, Kind::File, leaf, version)?;
        self.file(parent, leaf, &record)
    }

    /// The record that [`Self::folder_marker`] has made for `dir`.
    pub fn marker_of(&self, dir: &Record) -> Option<NodeId> {
        let leaf = format!("{}{FOLDER_SUFFIX}", dir.name);
        let is_it = |record: &Record| record.kind == Kind::File && record.name == leaf && record.size() == 0;
        self.known(&self.state.read(), dir.parent, &leaf, is_it).ok()?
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
