//! Showing what the store holds now.

use std::sync::Arc;
use std::time::Instant;

use super::incomplete::Incomplete;
use super::{Answer, Namespace, news};
use crate::fs::Result;
use crate::fs::mounted::Mounted;
use crate::index::Kind;
use crate::path::{join, split};

/// Lists all that is known at or below `path` again. For a file, that is its directory.
pub async fn refresh(
    mount: &Mounted,
    names: &Arc<Namespace>,
    incomplete: &Incomplete,
    path: &str,
) -> Result<()> {
    let began = Some(Instant::now());
    incomplete.recheck(true).await;
    let mut dir = path;
    // A directory that has come or gone is a change in its parent.
    while !dir.is_empty() {
        let is_dir = |entry: Option<crate::index::Entry>| entry.is_some_and(|entry| entry.kind == Kind::Dir);
        if is_dir(mount.index.resolve(dir, None).await?) && is_dir(mount.index.resolve(dir, began).await?) {
            break;
        }
        dir = split(dir).0;
    }
    let listed = mount.index.refresh(mount.index.dir_at(dir)?).await?;
    news::notice_movements(names, &mut names.tree.lock());
    let mut changed: Vec<_> =
        listed.iter().filter_map(|(id, name)| Some((mount.index.path(*id)?, name.clone()))).collect();
    let with_slots = names.tree.lock().dirs_with_slots(dir);
    for dir in with_slots {
        let view =
            Answer { value: Some(mount.index.list(mount.index.dir_at(&dir)?, began).await?), since: began };
        let tree = &mut *names.tree.lock();
        changed.extend(names.reconcile_dir(tree, &dir, &view).into_iter().map(|name| (dir.clone(), name)));
        for (name, _) in tree.slots_in(&dir) {
            tree.node_at(&join(&dir, name)).map(|node| tree.edit(node).made_at.take());
        }
    }
    let changed = {
        let tree = names.tree.lock();
        changed.into_iter().filter_map(|(dir, name)| Some((tree.dir_id(&dir)?, name))).collect()
    };
    if let Some(kernel) = mount.kernel.get() {
        let _ = kernel.invalidate(changed).await;
    }
    mount.index.forget_changes(listed);
    news::read_attributes(names).await
}
