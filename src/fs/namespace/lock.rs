//! The tree's lock, and holding a node in the tree.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};

use super::tree::Tree;
use crate::fs::node::Node;
use crate::fs::{HandleId, Result};
use crate::index::NodeId;

pub struct TreeLock(Mutex<Tree>);

/// Records what was changed when it is dropped. No node's state may be locked then.
pub struct Locked<'a>(MutexGuard<'a, Tree>);

impl TreeLock {
    pub fn new(tree: Tree) -> Arc<Self> {
        Arc::new(Self(Mutex::new(tree)))
    }

    pub fn lock(&self) -> Locked<'_> {
        Locked(self.0.lock())
    }
}

impl Deref for Locked<'_> {
    type Target = Tree;

    fn deref(&self) -> &Tree {
        &self.0
    }
}

impl DerefMut for Locked<'_> {
    fn deref_mut(&mut self) -> &mut Tree {
        &mut self.0
    }
}

impl Drop for Locked<'_> {
    fn drop(&mut self) {
        self.0.record();
    }
}

/// Keeps a node in the tree, so that one id never has two. Dropping it takes the tree's lock.
pub struct Use {
    tree: Arc<TreeLock>,
    node: Arc<Node>,
}

impl Use {
    pub fn of(tree: &Arc<TreeLock>, id: NodeId) -> Result<Self> {
        Ok(Self { tree: tree.clone(), node: tree.lock().begin_use(id)? })
    }

    /// See [`Tree::end_reader`].
    pub fn of_reader(tree: &Arc<TreeLock>, id: NodeId, handle: HandleId) -> Option<Self> {
        let node = tree.lock().end_reader(id, handle)?;
        Some(Self { tree: tree.clone(), node })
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
        self.tree.lock().end_use(self.node.id);
    }
}
