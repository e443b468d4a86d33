//! The names that this mount has changed, and the nodes that it holds.
//!
//! A slot overrides the index for one name: with a node, or with nothing where the name was removed.
//! Every directory above a slot that has a node has a slot too.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::Arc;
use std::time::SystemTime;

use bytes::Bytes;
use parking_lot::MutexGuard;
use rustc_hash::{FxHashMap, FxHashSet};

use super::attributes::{Event, Fields, Unsaved};
use super::commits::Commits;
use super::incomplete::Alias;
use super::record::{ALIASES, DONE, NODES, READERS, SLOTS, SavedNode, SavedSlot, Unrecorded};
use super::resting::{Resting, RestingFiles};
use super::times::Times;
use crate::fs::mounted::Mounted;
use crate::fs::node::{Node, NodeState, Owner};
use crate::fs::{CallId, FsError, HandleId, Result};
use crate::handover::missing;
use crate::index::{Entry, Index, Kind, NodeId};
use crate::path::{is_within, join, split};
use crate::write::{Blob, Change, Remains, Rules, Site, Writer};

/// The index's ids are all below this.
const FIRST_OWN_ID: u64 = 1 << 62;

/// Nothing where the name was removed. Never [`Child::Listed`].
pub type Slot = Option<Child>;

struct Held {
    node: Arc<Node>,
    users: u32,
    /// It has a slot, or it was unlinked and the kernel has not forgotten it yet.
    is_kept: bool,
}

pub struct Tree {
    index: Arc<Index>,
    mount: Arc<Mounted>,
    nodes: FxHashMap<NodeId, Held>,
    /// How often each listed file is open for reading. A node that is made for it takes these over.
    readers: FxHashMap<NodeId, u32>,
    /// The handles of those opens, also once a node has them.
    reader_handles: FxHashSet<HandleId>,
    /// By the directory's path.
    slots: BTreeMap<String, BTreeMap<String, Option<Arc<Node>>>>,
    /// Each of these counts as a slot.
    resting: RestingFiles,
    commits: Commits,
    prefix: String,
    next_id: u64,
    pub times: Times,
    pub unsaved: Unsaved,
    pub aliases: Vec<Alias>,
    /// The calls that the last server carried out, and may not have answered.
    done: FxHashMap<CallId, NodeId>,
    pub unrecorded: Unrecorded,
    recorded_aliases: Vec<(String, String)>,
}

/// What a name stands for.
#[derive(Clone)]
pub enum Child {
    Node(Arc<Node>),
    Resting(Resting),
    Listed(Entry),
}

impl Child {
    pub fn kind(&self) -> Kind {
        match self {
            Self::Node(node) => node.kind,
            Self::Resting(_) => Kind::File,
            Self::Listed(entry) => entry.kind,
        }
    }

    pub fn id(&self) -> NodeId {
        match self {
            Self::Node(node) => node.id,
            Self::Resting(file) => file.id(),
            Self::Listed(entry) => entry.id,
        }
    }
}

impl Tree {
    pub fn new(mount: &Arc<Mounted>) -> Self {
        let (prefix, options) = (&mount.location.prefix, &mount.options);
        Self {
            index: mount.index.clone(),
            mount: mount.clone(),
            reader_handles: FxHashSet::default(),
            nodes: FxHashMap::default(),
            readers: FxHashMap::default(),
            slots: BTreeMap::new(),
            resting: RestingFiles::default(),
            commits: Commits::new(Rules::new(prefix, options)),
            prefix: prefix.to_owned(),
            // Random, so that an open file is not taken for one of another mount.
            next_id: FIRST_OWN_ID + fastrand::u64(..1 << 60),
            times: Times::default(),
            unsaved: Unsaved::default(),
            aliases: Vec::new(),
            done: FxHashMap::default(),
            unrecorded: Unrecorded::default(),
            recorded_aliases: Vec::new(),
        }
    }

    /// Takes in the last server's records. Returns the nodes that have a draft.
    pub fn resume(&mut self, remains: &mut Remains) -> io::Result<Vec<Arc<Node>>> {
        let handover = self.mount.handover.clone();
        for (id, saved) in handover.take(NODES)? {
            let (kind, is_kept) = (saved.kind, saved.is_kept);
            self.nodes
                .insert(id, Held { node: Node::new(id, kind, saved.resume(remains)?), users: 0, is_kept });
        }
        for (path, saved) in handover.take(SLOTS)? {
            match saved {
                SavedSlot::Hidden => self.set(&path, None),
                SavedSlot::Node { id, is_placed } => {
                    self.set(&path, Some(self.nodes.get(&id).ok_or_else(|| missing("node"))?.node.clone()));
                    is_placed.then(|| self.commits.place(&path));
                }
                SavedSlot::Resting(file) => {
                    self.resting.resume(split(&path).0, file);
                    self.commits.set(&path, Some(Kind::File));
                }
            }
        }
        self.unrecorded.paths = Vec::new();
        for (handle, id) in handover.take(READERS)? {
            self.reader_handles.insert(handle);
            match self.nodes.get_mut(&id) {
                Some(held) => {
                    held.users += 1;
                    held.node.edit(&self.unrecorded).plain_handles += 1;
                }
                None => *self.readers.entry(id).or_default() += 1,
            }
        }
        self.times = Times::resume(&handover, remains)?;
        self.unsaved = Unsaved::resume(&handover)?;
        self.aliases = handover.take_one(ALIASES)?.into_iter().flatten().map(Alias::new).collect();
        self.done = handover.take(DONE)?.into_iter().collect();
        let nodes = self.nodes.values().map(|held| &held.node);
        Ok(nodes.filter(|node| node.state().draft.is_some()).cloned().collect())
    }

    /// Drops the nodes that only the last server's calls were using.
    pub fn drop_unused(&mut self) {
        self.nodes.keys().copied().collect::<Vec<_>>().into_iter().for_each(|id| self.update(id, |_| {}));
    }

    /// HOT. Leaves the next server all that has changed, as one batch.
    pub(super) fn record(&mut self) {
        let (mount, unrecorded) = (&*self.mount, &mut self.unrecorded);
        let (handover, batch) = (&mount.handover, &mut unrecorded.batch);
        let (mut ids, paths) = (unrecorded.nodes.take(), std::mem::take(&mut unrecorded.paths));
        ids.sort_unstable();
        ids.dedup();
        for id in ids.iter().filter(|_| handover.is_on()) {
            let saved =
                |held: &Held| SavedNode::of(held.node.kind, held.is_kept, &held.node.state(), handover);
            batch.set(NODES, id, self.nodes.get(id).map(saved).as_ref());
        }
        for path in paths.iter().filter(|_| handover.is_on()) {
            let (dir, name) = split(path);
            let saved = match self.slots.get(dir).and_then(|slots| slots.get(name)) {
                Some(Some(node)) => {
                    Some(SavedSlot::Node { id: node.id, is_placed: self.commits.is_placed(path) })
                }
                Some(None) => Some(SavedSlot::Hidden),
                None => self.resting.at(dir, name).map(|file| SavedSlot::Resting(file.saved())),
            };
            batch.set(SLOTS, path, saved.as_ref());
        }
        self.times.record(batch, handover);
        let aliases = self.aliases.iter().map(|alias| (&alias.real, &alias.shown));
        if !aliases.clone().eq(self.recorded_aliases.iter().map(|(real, shown)| (real, shown))) {
            self.recorded_aliases = aliases.map(|(real, shown)| (real.clone(), shown.clone())).collect();
            batch.put(ALIASES, &(), &self.recorded_aliases);
        }
        if !batch.is_empty() {
            handover.add_removals(batch);
        }
        mount.writer.iter().filter(|_| unrecorded.has_told_writer.take()).for_each(|it| it.commit(batch));
        handover.commit(batch);
        for backing in unrecorded.spent_backings.drain(..) {
            mount.kernel.get().into_iter().for_each(|kernel| kernel.close_backing(backing));
        }
    }

    /// The only way to change a node's state.
    pub fn edit<'a>(&self, node: &'a Node) -> MutexGuard<'a, NodeState> {
        node.edit(&self.unrecorded)
    }

    /// The only way to tell the writer of a change.
    pub fn change<T>(&self, writer: &Writer, make: impl FnOnce(&mut Change) -> T) -> T {
        self.unrecorded.has_told_writer.set(true);
        writer.change(make)
    }

    /// Notes that `call` takes effect with this hold of the lock, so that the next server doesn't repeat it.
    pub fn do_once(&mut self, call: CallId, node: NodeId) {
        self.unrecorded.batch.put(DONE, &call, &node);
    }

    /// The node of a call that the last server has carried out.
    pub fn done_before(&self, call: CallId) -> Option<NodeId> {
        self.done.get(&call).copied()
    }

    pub(super) fn begin_use(&mut self, id: NodeId) -> Result<Arc<Node>> {
        let node = match self.get(id)? {
            Child::Node(node) => node,
            Child::Resting(file) => self.wake(&file),
            Child::Listed(entry) => self.load(&self.index.path(id).ok_or(FsError::Stale)?, entry, id),
        };
        self.nodes.entry(id).and_modify(|held| held.users += 1);
        Ok(node)
    }

    pub(super) fn end_use(&mut self, id: NodeId) {
        self.update(id, |held| held.users -= 1);
    }

    pub fn default_owner(&self, kind: Kind) -> Owner {
        Owner::by_default(&self.mount.options, kind)
    }

    fn own(&self, id: NodeId) -> Option<Child> {
        let node = self.nodes.get(&id).map(|held| Child::Node(held.node.clone()));
        node.or_else(|| self.resting.get(id).map(Child::Resting))
    }

    pub fn get(&self, id: NodeId) -> Result<Child> {
        match self.own(id) {
            Some(child) => Ok(child),
            None if id.0 >= FIRST_OWN_ID => Err(FsError::Stale),
            None => self.index.entry(id).map(Child::Listed).ok_or(FsError::Stale),
        }
    }

    /// Counts an open for reading, if the file has no node and no more than `most_bytes`. It then needs none.
    pub fn add_reader(&mut self, id: NodeId, handle: HandleId, most_bytes: u64) -> Result<bool> {
        if self.reader_handles.contains(&handle) {
            return Ok(true);
        }
        let needs_no_node = matches!(self.get(id)?, Child::Listed(entry) if entry.size <= most_bytes);
        if needs_no_node {
            *self.readers.entry(id).or_default() += 1;
            self.reader_handles.insert(handle);
            self.unrecorded.batch.put(READERS, &handle, &id);
        }
        Ok(needs_no_node)
    }

    /// Ends an open that [`Self::add_reader`] counted. If the file has got a node since, returns it with that open's
    /// use, and the caller must remove the open from the handover.
    pub(super) fn end_reader(&mut self, id: NodeId, handle: HandleId) -> Option<Arc<Node>> {
        self.reader_handles.remove(&handle).then_some(())?;
        let Some(count) = self.readers.remove(&id) else { return Some(self.nodes.get(&id)?.node.clone()) };
        self.readers.extend((count > 1).then_some((id, count - 1)));
        self.unrecorded.batch.remove(READERS, &handle);
        None
    }

    pub fn path_of(&self, id: NodeId) -> Result<String> {
        match self.get(id)? {
            Child::Node(node) => node.state().path.clone().ok_or(FsError::NotFound),
            Child::Resting(file) => Ok(file.path()),
            Child::Listed(_) => self.index.path(id).ok_or(FsError::Stale),
        }
    }

    /// The id by which the kernel knows a directory.
    pub fn dir_id(&self, path: &str) -> Option<NodeId> {
        self.node_at(path).map(|node| node.id).or_else(|| self.index.dir_at(path).ok())
    }

    pub fn slot(&self, dir: &str, name: &str) -> Option<Slot> {
        let slot =
            self.slots.get(dir).and_then(|slots| slots.get(name)).map(|slot| slot.clone().map(Child::Node));
        slot.or_else(|| self.resting.at(dir, name).map(|file| Some(Child::Resting(file))))
    }

    pub fn slots_in(&self, dir: &str) -> impl Iterator<Item = (&str, Slot)> {
        let slots = self.slots.get(dir).into_iter().flatten();
        let resting = self.resting.in_dir(dir).map(|(name, file)| (name, Some(Child::Resting(file))));
        slots.map(|(name, slot)| (name.as_str(), slot.clone().map(Child::Node))).chain(resting)
    }

    /// The directories at or below `dir` that have slots.
    pub fn dirs_with_slots(&self, dir: &str) -> Vec<String> {
        let from_dir = self.slots.range(dir.to_owned()..).map(|(path, _)| path);
        let near = from_dir.take_while(|path| path.starts_with(dir)).filter(|path| is_within(path, dir));
        near.chain(self.resting.dirs(dir)).cloned().collect::<BTreeSet<_>>().into_iter().collect()
    }

    /// Finds directories, symlinks, and the files that are not resting.
    pub fn node_at(&self, path: &str) -> Option<&Arc<Node>> {
        let (dir, name) = split(path);
        self.slots.get(dir)?.get(name)?.as_ref()
    }

    /// What is known of the directories above a name that is about to change. `is_new`: the name holds nothing yet.
    pub fn site(&mut self, path: &str, is_new: bool) -> Site {
        let is_ours = |dir: &str, name: &str| {
            self.slots.get(dir).is_some_and(|slots| slots.contains_key(name))
                || self.resting.at(dir, name).is_some()
        };
        self.commits.site(path, is_new, &self.index, is_ours)
    }

    pub fn mark_placed(&mut self, dir: &str) {
        self.commits.place(dir);
        self.unrecorded.paths.push(dir.to_owned());
    }

    /// Lets the files that are stored and idle rest. Returns whether there were any.
    pub fn rest(&mut self) -> bool {
        let awake = self.nodes.len();
        // No file rests while there is an alias, since removing the alias must change the paths of its nodes.
        let is_idle =
            |held: &Held| held.users == 0 && Arc::strong_count(&held.node) == 2 && self.aliases.is_empty();
        let idle = self.nodes.values().filter(|held| held.node.kind == Kind::File && is_idle(held));
        for node in idle.map(|held| held.node.clone()).collect::<Vec<_>>() {
            let Some(path) = self.resting.add(node.id, &node.state(), &self.prefix) else { continue };
            self.nodes.remove(&node.id);
            self.unrecorded.nodes.get_mut().push(node.id);
            self.take_slot(&path);
        }
        self.nodes.shrink_to(4 * self.nodes.len());
        self.nodes.len() < awake
    }

    fn wake(&mut self, file: &Resting) -> Arc<Node> {
        if let Some(held) = self.nodes.get(&file.id()) {
            return held.node.clone();
        }
        let node = self.insert(file.id(), Kind::File, file.wake(&self.prefix));
        self.place(&file.path(), node.clone());
        node
    }

    fn take_slot(&mut self, path: &str) -> Option<Arc<Node>> {
        let (dir, name) = split(path);
        self.unrecorded.paths.push(path.to_owned());
        let slot = self.slots.get_mut(dir)?.remove(name);
        if self.slots.get(dir).is_some_and(BTreeMap::is_empty) {
            self.slots.remove(dir);
        }
        slot.flatten()
    }

    /// What the index's `entry` stands for at `path`, where there is no slot.
    pub fn listed(&mut self, path: &str, entry: Entry) -> Child {
        match self.own(entry.id) {
            None => Child::Listed(entry),
            Some(Child::Node(node)) if node.state().path.as_deref() == Some(path) => Child::Node(node),
            // The node with this id was renamed, and the same object has since been put here again. It needs a new
            // id.
            Some(_) => {
                let id = self.new_id();
                let node = self.load(path, entry, id);
                self.dir_node(split(path).0);
                self.place(path, node.clone());
                Child::Node(node)
            }
        }
    }

    /// The caller gives the node a slot, or keeps it by [`Self::keep`].
    pub fn node(&mut self, path: &str, child: Child) -> Arc<Node> {
        match child {
            Child::Node(node) => node,
            Child::Resting(file) => self.wake(&file),
            Child::Listed(entry) => self.load(path, entry, entry.id),
        }
    }

    fn load(&mut self, path: &str, entry: Entry, id: NodeId) -> Arc<Node> {
        let blob = match self.index.object(entry.id) {
            Some(object) if entry.kind != Kind::Dir => Blob::stored(object, Some(entry.id)),
            _ => Blob::inline(Bytes::new()),
        };
        let (owner, mtime) = self.shown(path, &entry);
        let ctime = if entry.kind == Kind::Dir { mtime } else { entry.mtime };
        self.insert(
            id,
            entry.kind,
            NodeState { ctime, ..NodeState::closed(path, entry.kind, blob, mtime, owner) },
        )
    }

    /// The owner and mtime of something listed.
    pub fn shown(&self, path: &str, entry: &Entry) -> (Owner, SystemTime) {
        let (owner, set) = self.mount.listed_attributes(entry);
        (
            owner,
            if entry.kind == Kind::Dir {
                self.times.of(path, set, entry.mtime)
            } else {
                set.unwrap_or(entry.mtime)
            },
        )
    }

    /// Has the path's attributes saved, if there is anything to save.
    pub fn note(&mut self, path: &str, event: Event) {
        self.unsaved.note(&self.mount, path, event, &mut self.unrecorded.batch);
    }

    /// The same for a node that gets new content. `mtime` is given if it was set.
    pub fn note_version(&mut self, kind: Kind, state: &NodeState, mtime: Option<SystemTime>) {
        state.path.iter().for_each(|path| self.note(path, Event::New(kind, state.owner, mtime)));
    }

    /// The node's mtime, if a program has set it.
    pub fn set_mtime(&self, state: &NodeState) -> Option<SystemTime> {
        let mtime =
            state.draft.as_ref().and_then(|draft| draft.file.look().ok()).map_or(state.mtime, |it| it.1);
        self.unsaved.if_set(&self.mount, state.path.as_ref()?, mtime)
    }

    /// Someone else has added or removed a name in `dir`.
    pub fn notice(&mut self, dir: &str) {
        let is_checkpoint = self.mount.options.checkpoint_dirs.matches(dir);
        match self.dir_id(dir).and_then(|id| self.get(id).ok()) {
            Some(Child::Node(node)) => {
                let state = &mut *self.edit(&node);
                state.mtime = self.times.notice(dir, state.mtime, is_checkpoint);
            }
            Some(Child::Listed(entry)) => {
                _ = self.times.notice(dir, self.shown(dir, &entry).1, is_checkpoint)
            }
            _ => {}
        }
    }

    /// The caller gives the node a slot.
    pub fn add(&mut self, kind: Kind, state: NodeState) -> Arc<Node> {
        let id = self.new_id();
        self.insert(id, kind, state)
    }

    fn new_id(&mut self) -> NodeId {
        self.next_id += 1;
        NodeId(self.next_id)
    }

    fn insert(&mut self, id: NodeId, kind: Kind, mut state: NodeState) -> Arc<Node> {
        let users = self.readers.remove(&id).unwrap_or(0);
        state.plain_handles = users;
        let node = Node::new(id, kind, state);
        self.unrecorded.nodes.get_mut().push(id);
        self.nodes.insert(id, Held { node: node.clone(), users, is_kept: false });
        node
    }

    /// The node of a directory that exists. It and all above it get slots.
    pub fn dir_node(&mut self, path: &str) -> Arc<Node> {
        if let Some(node) = self.node_at(path).filter(|node| node.kind == Kind::Dir) {
            return node.clone();
        }
        let listed = self.index.dir_at(path).ok().and_then(|id| self.index.entry(id));
        let node = match listed.map(|entry| self.listed(path, entry)) {
            Some(child) => self.node(path, child),
            None => {
                let (marker, owner) = (Blob::inline(Bytes::new()), self.default_owner(Kind::Dir));
                self.add(Kind::Dir, NodeState::closed(path, Kind::Dir, marker, SystemTime::now(), owner))
            }
        };
        if path.is_empty() {
            self.keep(node.id);
        } else {
            self.dir_node(split(path).0);
            self.place(path, node.clone());
        }
        node
    }

    /// Gives a slot to a node that is about to change, if it has none.
    pub fn enlist(&mut self, node: &Arc<Node>) -> Result<()> {
        let Some(path) = node.state().path.clone() else { return Ok(()) };
        let (dir, name) = split(&path);
        match self.slot(dir, name) {
            Some(Some(present)) if present.id() == node.id => {}
            Some(_) => return Err(FsError::Stale),
            None if path.is_empty() => self.keep(node.id),
            None => {
                self.dir_node(dir);
                self.place(&path, node.clone());
            }
        }
        Ok(())
    }

    /// Notes that a name in `dir` was added or removed.
    pub fn touch(&mut self, dir: &str) -> Arc<Node> {
        let (node, now) = (self.dir_node(dir), self.times.tick(dir));
        let mut state = self.edit(&node);
        (state.mtime, state.ctime) = (now, now);
        drop(state);
        self.note(dir, Event::Set(Fields::MTIME, None));
        node
    }

    pub fn place(&mut self, path: &str, node: Arc<Node>) {
        self.keep(node.id);
        self.set(path, Some(node));
    }

    pub fn hide(&mut self, path: &str) {
        self.set(path, None);
    }

    fn set(&mut self, path: &str, slot: Option<Arc<Node>>) {
        let (dir, name) = split(path);
        self.resting.remove(dir, name);
        self.unrecorded.paths.push(path.to_owned());
        self.commits.set(path, slot.as_ref().map(|node| node.kind));
        match self.slots.get_mut(dir) {
            Some(slots) => drop(slots.insert(name.to_owned(), slot)),
            None => drop(self.slots.insert(dir.to_owned(), [(name.to_owned(), slot)].into())),
        }
    }

    /// Drops the slots at and below `path`, so that the index answers for them again.
    pub fn clear(&mut self, path: &str) {
        let (dir, name) = split(path);
        let mut nodes: Vec<_> = self.take_slot(path).into_iter().collect();
        self.resting.remove(dir, name);
        self.commits.set(path, None);
        for below in self.dirs_with_slots(path) {
            let names: Vec<_> = self.slots_in(&below).map(|(name, _)| join(&below, name)).collect();
            names.iter().for_each(|path| self.commits.set(path, None));
            self.unrecorded.paths.extend(names);
            nodes.extend(self.slots.remove(&below).into_iter().flat_map(BTreeMap::into_values).flatten());
            self.resting.remove_dir(&below);
        }
        nodes.into_iter().for_each(|node| self.update(node.id, |held| held.is_kept = false));
    }

    pub fn keep(&mut self, id: NodeId) {
        self.update(id, |held| held.is_kept = true);
    }

    /// The kernel has dropped its inode.
    pub fn forget(&mut self, id: NodeId) {
        self.update(id, |held| held.is_kept &= held.node.state().path.is_some());
    }

    fn update(&mut self, id: NodeId, change: impl FnOnce(&mut Held)) {
        let Some(held) = self.nodes.get_mut(&id) else { return };
        let was_kept = held.is_kept;
        change(held);
        let is_unused = held.users == 0 && !held.is_kept;
        self.unrecorded.nodes.get_mut().extend((is_unused || held.is_kept != was_kept).then_some(id));
        if is_unused {
            self.nodes.remove(&id);
        }
    }
}
