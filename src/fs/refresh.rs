//! Showing what the store holds now.

use std::time::Instant;

use super::lookup::Answer;
use super::{Fs, Result};
use crate::index::{Kind, NodeId};
use crate::path::{join, split};

impl Fs {
    /// Lists all that is known at or below `path` again. For a file, that is its directory.
    pub async fn refresh(&self, path: &str) -> Result<()> {
        let began = Some(Instant::now());
        self.recheck_incomplete(true).await;
        let mut dir = path;
        // A directory that has come or gone is a change in its parent.
        while !dir.is_empty() {
            let is_dir =
                |entry: Option<crate::index::Entry>| entry.is_some_and(|entry| entry.kind == Kind::Dir);
            if is_dir(self.index.resolve(dir, None).await?) && is_dir(self.index.resolve(dir, began).await?) {
                break;
            }
            dir = split(dir).0;
        }
        let changed = self.index.refresh(self.index.dir_at(dir)?).await?;
        let mut changed: Vec<_> =
            changed.into_iter().filter_map(|(id, name)| Some((self.index.path(id)?, name))).collect();
        let with_slots = self.tree.lock().dirs_with_slots(dir);
        for dir in with_slots {
            let view =
                Answer { value: Some(self.index.list(self.index.dir_at(&dir)?, began).await?), since: began };
            let tree = &mut *self.tree.lock();
            changed.extend(self.reconcile_dir(tree, &dir, &view).into_iter().map(|name| (dir.clone(), name)));
            for (name, _) in tree.slots_in(&dir) {
                tree.node_at(&join(&dir, name)).map(|node| node.state.lock().made_at.take());
            }
        }
        let names = {
            let tree = self.tree.lock();
            changed.into_iter().filter_map(|(dir, name)| Some((tree.dir_id(&dir)?, name))).collect()
        };
        if let Some(kernel) = self.kernel.get() {
            let _ = kernel.invalidate(names).await;
        }
        Ok(())
    }

    /// Makes the kernel look `path` up again, soon.
    pub(super) fn invalidate(&self, path: &str) {
        let (dir, name) = split(path);
        let dir: Option<NodeId> = self.tree.lock().dir_id(dir);
        if let (Some(kernel), Some(dir)) = (self.kernel.get(), dir) {
            drop(kernel.invalidate(vec![(dir, name.to_owned())]));
        }
    }
}
