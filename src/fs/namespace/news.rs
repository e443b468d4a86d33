//! Showing others' changes that bring no new version of a file: to attributes, and to the names in a directory.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::tree::{Child, Tree};
use super::{Knowledge, Namespace, entries, made_at};
use crate::attributes::{Binding, Name};
use crate::config::AttributeLevel;
use crate::fs::Result;
use crate::fs::node::Owner;
use crate::index::{Kind, NodeId, PAGE_KEYS};
use crate::path::{is_within, join};

/// How often a mount that is in use looks for the first attributes of its prefix.
const FIRST_LOOK: Duration = Duration::from_secs(60);
const LEAST_PAUSE: Duration = Duration::from_secs(1);

/// Advances the mtime of each directory in which another client has added or removed a name. Call it before slots are
/// dropped, since they tell which names this mount changed.
pub fn notice_movements(names: &Namespace, tree: &mut Tree) {
    let (index, mut moved) = (&names.mount.index, BTreeSet::new());
    for (id, name) in index.take_movements() {
        let Some(dir) = index.path(id) else { continue };
        let is_foreign = |name: &str| tree.slot(&dir, name).is_none();
        let has_foreign =
            || index.try_list(id, None).iter().flat_map(entries).any(|(name, _)| is_foreign(name));
        if name.map_or_else(|| made_at(tree, &dir).is_some() && has_foreign(), |name| is_foreign(&name)) {
            moved.insert(dir);
        }
    }
    moved.iter().for_each(|dir| tree.notice(dir));
}

/// If the directory's listing is too old for its mtime to be current: its path, and how new a listing it needs. One
/// that was never listed needs none. A large one may be one lifetime old for each of its pages.
pub fn listing_due(names: &Namespace, id: NodeId) -> Option<(String, Instant)> {
    let index = names.mount.may_change().then_some(&names.mount.index)?;
    let Knowledge { dir, listed, names: count, at } = names.knowledge(id)?;
    let pages = count.div_ceil(PAGE_KEYS).max(1);
    let since = Instant::now().checked_sub(names.fresh.lifetime().checked_mul(pages.try_into().ok()?)?)?;
    let is_aliased = || names.tree.lock().aliases.iter().any(|it| is_within(&dir, &it.shown));
    (at < since && index.try_list(listed, Some(since)).is_none() && !is_aliased()).then_some((dir, since))
}

pub async fn relist(names: &Namespace, id: NodeId) -> Result<()> {
    let Some((dir, since)) = listing_due(names, id) else { return Ok(()) };
    let index = &names.mount.index;
    let view = super::Answer {
        value: Some(index.list(index.dir_at(&dir)?, Some(since)).await?),
        since: Some(since),
    };
    names.reconcile_dir(&mut names.tree.lock(), &dir, &view);
    Ok(())
}

/// Reads the attributes that other nodes have stored, and shows them.
pub async fn read_attributes(names: &Arc<Namespace>) -> Result<()> {
    if !names.mount.stores_attributes() {
        return Ok(());
    }
    let mut changed = HashSet::new();
    let read = names.mount.attributes.read(None, |name| _ = changed.insert(name)).await;
    if !changed.is_empty() {
        let walker = names.clone();
        let stale = tokio::task::spawn_blocking(move || apply(&walker, &changed)).await.unwrap_or_default();
        if let Some(kernel) = names.mount.kernel.get() {
            _ = kernel.restat(stale).await;
        }
    }
    Ok(read?)
}

/// Blocking. Rows hold hashes and not paths, so this walks every known name. Returns the inodes that have changed.
fn apply(names: &Namespace, changed: &HashSet<Name>) -> Vec<NodeId> {
    let (index, is_changed) = (&names.mount.index, |path: &str| changed.contains(&Name::of(path)));
    let (mut stale, mut dirs) = (Vec::new(), vec![(String::new(), NodeId::ROOT)]);
    while let Some((dir, id)) = dirs.pop() {
        for (name, entry) in index.try_list(id, None).iter().flat_map(entries) {
            let path = join(&dir, name);
            stale.extend(is_changed(&path).then_some(entry.id));
            dirs.extend((entry.kind == Kind::Dir).then_some((path, entry.id)));
        }
    }
    stale.extend(is_changed("").then_some(NodeId::ROOT));
    let with_slots = names.tree.lock().dirs_with_slots("");
    for dir in with_slots {
        let tree = names.tree.lock();
        let slots = tree.slots_in(&dir).filter(|(name, _)| is_changed(&join(&dir, name)));
        stale.extend(slots.filter_map(|(_, slot)| Some(slot?.id())));
    }
    stale.iter().for_each(|id| _ = update_node(names, *id));
    stale
}

/// Updates a node's own copy of its attributes from the stored rows.
fn update_node(names: &Namespace, id: NodeId) -> Option<()> {
    let (mount, tree) = (&names.mount, &mut *names.tree.lock());
    let path = tree.path_of(id).ok().filter(|path| !tree.unsaved.has(path))?;
    let child = tree.get(id).ok().filter(|child| !matches!(child, Child::Listed(_)))?;
    let node = tree.node(&path, child);
    let state = &mut *tree.edit(&node);
    let version =
        || state.blob.as_ref().and_then(|blob| blob.object()).map_or(Binding::ANY, |it| Binding::to(&it));
    let stored = mount.stored_attributes(|| Some(path), version).or(mount.own_attributes(id));
    let default = Owner::by_default(&mount.options, node.kind);
    // What this level doesn't store lasts until the unmount.
    let base = match mount.options.attributes {
        AttributeLevel::Full => default,
        _ if node.kind == Kind::File => {
            Owner { mode: state.owner.mode & !0o111 | default.mode & 0o111, ..state.owner }
        }
        _ => state.owner,
    };
    (state.owner, state.mtime) = (base.with(stored, node.kind), stored.mtime().unwrap_or(state.mtime));
    Some(())
}

/// Keeps a mount that is in use up to date, until the mount is gone.
pub async fn watch_attributes(names: std::sync::Weak<Namespace>) {
    let (mut last, mut took) = (Instant::now(), Duration::ZERO);
    loop {
        tokio::time::sleep(LEAST_PAUSE).await;
        let Some(names) = names.upgrade() else { return };
        let mount = &names.mount;
        let is_expected = mount.attributes.is_used()
            || mount.options.attributes == AttributeLevel::Full
            || mount.has_peers();
        let pause = names.fresh.lifetime().max(if is_expected { 10 * took } else { FIRST_LOOK });
        if last.elapsed() >= pause && names.is_in_use.swap(false, Relaxed) {
            last = Instant::now();
            _ = read_attributes(&names)
                .await
                .inspect_err(|error| tracing::info!("cannot read attributes: {error}"));
            took = last.elapsed().min(FIRST_LOOK / 10);
        }
    }
}

/// Merges the segments whenever there are many. Stops if the store refuses, since each failed try could leave a copy.
pub async fn merge_attributes(names: Arc<Namespace>) {
    loop {
        tokio::time::sleep(LEAST_PAUSE).await;
        if names.mount.attributes.is_scattered()
            && let Err(error) = names.mount.attributes.merge(&*names.mount.sink).await
        {
            tracing::warn!("cannot merge the stored attributes: {error}");
            if !error.is_unreachable() {
                return;
            }
        }
    }
}
