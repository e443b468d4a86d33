//! The names that this mount has changed, and the nodes that it holds.
//!
//! A slot overrides the index for one name: with a node, or with nothing where the name was removed.
//! Every directory above a slot that has a node has a slot too.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Deref;
use std::sync::Arc;
use std::time::SystemTime;

use bytes::Bytes;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::commits::Commits;
use super::incomplete::Alias;
use super::resting::{Resting, RestingFiles};
use super::times::Times;
use crate::config::Options;
use crate::fs::node::{Node, NodeState, Owner};
use crate::fs::{FsError, Result};
use crate::index::{Entry, Index, Kind, NodeId};
use crate::path::{is_within, join, split};
use crate::write::{Blob, Rules, Site};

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
    options: Options,
    nodes: FxHashMap<NodeId, Held>,
    /// How often each listed file is open for reading. A node that is made for it takes these over.
    readers: FxHashMap<NodeId, u32>,
    /// By the directory's path.
    slots: BTreeMap<String, BTreeMap<String, Option<Arc<Node>>>>,
    /// Each of these counts as a slot.
    resting: RestingFiles,
    commits: Commits,
    prefix: String,
    next_id: u64,
    pub times: Times,
    pub aliases: Vec<Alias>,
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

/// Keeps a node in the tree, so that one id never has two.
pub struct Use {
    tree: Arc<Mutex<Tree>>,
    node: Arc<Node>,
}

impl Use {
    pub fn of(tree: &Arc<Mutex<Tree>>, id: NodeId) -> Result<Self> {
        let locked = &mut *tree.lock();
        let node = match locked.get(id)? {
            Child::Node(node) => node,
            Child::Resting(file) => locked.wake(&file),
            Child::Listed(entry) => locked.load(&locked.index.path(id).ok_or(FsError::Stale)?, entry, id),
        };
        locked.nodes.entry(id).and_modify(|held| held.users += 1);
        Ok(Self { tree: tree.clone(), node })
    }

    /// Ends what [`Tree::add_reader`] began. Returns the node that has taken the reader over, if one has.
    pub fn of_reader(tree: &Arc<Mutex<Tree>>, id: NodeId) -> Option<Self> {
        let locked = &mut *tree.lock();
        let Some(count) = locked.readers.remove(&id) else {
            return Some(Self { tree: tree.clone(), node: locked.nodes.get(&id)?.node.clone() });
        };
        locked.readers.extend((count > 1).then_some((id, count - 1)));
        None
    }
}

impl Deref for Use {
    type Target = Arc<Node>;

    fn deref(&self) -> &Arc<Node> {
        &self.node
    }
}

impl Drop for Use {
    fn drop(&mut self) {
        self.tree.lock().update(self.node.id, |held| held.users -= 1);
    }
}

impl Tree {
    pub fn new(index: Arc<Index>, prefix: &str, options: &Options) -> Self {
        Self {
            index,
            options: options.clone(),
            nodes: FxHashMap::default(),
            readers: FxHashMap::default(),
            slots: BTreeMap::new(),
            resting: RestingFiles::default(),
            commits: Commits::new(Rules::new(prefix, options)),
            prefix: prefix.to_owned(),
            // Random, so that an open file is not taken for one of another mount.
            next_id: FIRST_OWN_ID + fastrand::u64(..1 << 60),
            times: Times::default(),
            aliases: Vec::new(),
        }
    }

    pub fn default_owner(&self, kind: Kind) -> Owner {
        Owner::by_default(&self.options, kind)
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
    pub fn add_reader(&mut self, id: NodeId, most_bytes: u64) -> Result<bool> {
        let needs_no_node = matches!(self.get(id)?, Child::Listed(entry) if entry.size <= most_bytes);
        if needs_no_node {
            *self.readers.entry(id).or_default() += 1;
        }
        Ok(needs_no_node)
    }

    pub fn path_of(&self, id: NodeId) -> Result<String> {
        match self.get(id)? {
            Child::Node(node) => node.state.lock().path.clone().ok_or(FsError::NotFound),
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

    /// What is around a name that is about to change. `is_new`: it holds nothing that could be lost.
    pub fn site(&mut self, path: &str, is_new: bool) -> Site {
        let is_ours = |dir: &str, name: &str| {
            self.slots.get(dir).is_some_and(|slots| slots.contains_key(name))
                || self.resting.at(dir, name).is_some()
        };
        self.commits.site(path, is_new, &self.index, is_ours)
    }

    pub fn mark_placed(&mut self, dir: &str) {
        self.commits.place(dir);
    }

    /// Lets the files that are stored and idle rest. Returns whether there were any.
    pub fn rest(&mut self) -> bool {
        let awake = self.nodes.len();
        // An alias gives its nodes their old paths back.
        let is_idle =
            |held: &Held| held.users == 0 && Arc::strong_count(&held.node) == 2 && self.aliases.is_empty();
        let idle = self.nodes.values().filter(|held| held.node.kind == Kind::File && is_idle(held));
        for node in idle.map(|held| held.node.clone()).collect::<Vec<_>>() {
            let Some(path) = self.resting.add(node.id, &node.state.lock(), &self.prefix) else { continue };
            self.nodes.remove(&node.id);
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
            Some(Child::Node(node)) if node.state.lock().path.as_deref() == Some(path) => Child::Node(node),
            // Its id has moved on with a rename, and someone has since put the same thing there again.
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
        let mtime = self.times.of(path).filter(|_| entry.kind == Kind::Dir).unwrap_or(entry.mtime);
        self.insert(
            id,
            entry.kind,
            NodeState::closed(path, entry.kind, blob, mtime, self.default_owner(entry.kind)),
        )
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
        let ((turn, draft_ended), users) = (Default::default(), self.readers.remove(&id).unwrap_or(0));
        state.plain_handles = users;
        let node = Arc::new(Node { id, kind, turn, state: Mutex::new(state), draft_ended });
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
        let Some(path) = node.state.lock().path.clone() else { return Ok(()) };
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
        let mut state = node.state.lock();
        (state.mtime, state.ctime) = (now, now);
        drop(state);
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
        self.commits.set(path, slot.as_ref().map(|node| node.kind));
        match self.slots.get_mut(dir) {
            Some(slots) => drop(slots.insert(name.to_owned(), slot)),
            None => drop(self.slots.insert(dir.to_owned(), [(name.to_owned(), slot)].into())),
        }
    }

    /// Lets the index speak for `path`, and all below it, again.
    pub fn clear(&mut self, path: &str) {
        let (dir, name) = split(path);
        let mut nodes: Vec<_> = self.take_slot(path).into_iter().collect();
        self.resting.remove(dir, name);
        self.commits.set(path, None);
        for below in self.dirs_with_slots(path) {
            let names: Vec<_> = self.slots_in(&below).map(|(name, _)| join(&below, name)).collect();
            names.iter().for_each(|path| self.commits.set(path, None));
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
        self.update(id, |held| held.is_kept &= held.node.state.lock().path.is_some());
    }

    fn update(&mut self, id: NodeId, change: impl FnOnce(&mut Held)) {
        let Some(held) = self.nodes.get_mut(&id) else { return };
        change(held);
        if held.users == 0 && !held.is_kept {
            self.nodes.remove(&id);
        }
    }
}
