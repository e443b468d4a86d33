//! Moving a name with all below it: atomic in the mount, and in the store a put for each object and then a delete.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Instant, SystemTime};

use super::attributes::Event;
use super::tree::{Child, Tree};
use super::{Namespace, View};
use crate::fs::Result;
use crate::fs::mounted::Mounted;
use crate::fs::node::{Node, NodeState};
use crate::index::Kind;
use crate::origin::FOLDER_SUFFIX;
use crate::path::{join, rebase, split};
use crate::write::{Blob, Cause, Change, Place, Site, Writer};

/// What the store has in each directory of a subtree.
pub type Views = HashMap<String, View>;

/// Everything at and below one path, each directory before its contents.
pub type Subtree = Vec<(String, Child)>;

pub async fn survey(names: &Namespace, dir: &str, since: Option<Instant>) -> Result<Views> {
    let (mut views, mut level) = (Views::new(), vec![dir.to_owned()]);
    while !level.is_empty() {
        let dirs = level.split_off(level.len().saturating_sub(64));
        let found = futures_util::future::try_join_all(dirs.iter().map(|dir| names.view(dir, since))).await?;
        for (dir, view) in dirs.into_iter().zip(found) {
            let tree = &mut *names.tree.lock();
            names.reconcile_dir(tree, &dir, &view);
            let subdirs = Namespace::names(tree, &dir, &view).filter(|(_, kind)| *kind == Kind::Dir);
            level.extend(subdirs.map(|(name, _)| join(&dir, name)));
            views.insert(dir, view);
        }
    }
    Ok(views)
}

/// `None` if a directory has appeared since the survey.
pub fn collect(tree: &mut Tree, path: &str, top: Child, views: &Views) -> Option<Subtree> {
    let mut subtree = vec![(path.to_owned(), top)];
    for next in 0.. {
        let Some((dir, child)) = subtree.get(next).cloned() else { break };
        if child.kind() == Kind::Dir {
            let view = views.get(&dir)?;
            for name in
                Namespace::names(tree, &dir, view).map(|(name, _)| name.to_owned()).collect::<Vec<_>>()
            {
                let path = join(&dir, &name);
                let child = match tree.slot(&dir, &name).flatten() {
                    Some(child) => child,
                    None => tree.listed(&path, view.value.as_ref()?.find(&name)?),
                };
                subtree.push((path, child));
            }
        }
    }
    Some(subtree)
}

/// Blocking. Fails unless the journal can take the move of a name with all that `views` has below it.
pub fn admit(writer: &Writer, names: &Namespace, views: &Views) -> std::io::Result<()> {
    let count = |(dir, view): (&String, _)| Namespace::names(&names.tree.lock(), dir, view).count();
    writer.admit(2 * (1 + views.iter().map(count).sum::<usize>()) + 1 + views.len(), false)
}

/// The move has been [admitted](admit). `commits`: a program did this, so a directory counts as renamed into place.
pub fn move_to(
    mount: &Mounted,
    names: &Namespace,
    tree: &mut Tree,
    subtree: Subtree,
    to: &str,
    replaced: Option<Child>,
    commits: bool,
) -> Result<()> {
    let Some((from, kind)) = subtree.first().map(|(path, child)| (path.clone(), child.kind())) else {
        return Ok(());
    };
    let writer = mount.writer()?;
    let old_sites: Vec<_> = subtree.iter().map(|(path, _)| tree.site(path, false)).collect();
    let replaced = replaced.map(|child| tree.node(to, child));
    replaced.iter().for_each(|node| tree.keep(node.id));
    let (old_dir, new_dir) = (tree.touch(split(&from).0), tree.touch(split(to).0));
    tree.times.rename(&from, to);
    let folders = subtree.iter().filter(|(_, child)| child.kind() == Kind::Dir).map(|(path, _)| &**path);
    let folder_markers: Vec<_> = folders.filter_map(|path| folder_marker(mount, path)).collect();
    let moves = reslot(tree, subtree, to);
    let mut mtimes = Vec::new();
    for (node, _) in &moves {
        let state = node.state();
        mtimes.push(tree.set_mtime(&state));
        state.path.iter().for_each(|path| tree.note(path, Event::Removed));
    }
    for ((node, path), mtime) in moves.iter().zip(mtimes) {
        let owner = node.state().owner;
        tree.note(path, Event::New(node.kind, owner, mtime));
    }
    let is_placed = commits && kind == Kind::Dir;
    let new_sites: Vec<_> = moves.iter().map(|(_, path)| tree.site(path, false)).collect();
    if is_placed {
        tree.mark_placed(to);
    }

    let mut old_dir = (old_dir.id != new_dir.id).then(|| tree.edit(&old_dir));
    let mut replaced = replaced.as_ref().map(|node| tree.edit(node));
    let mut states = Vec::new();
    for (((node, new_path), old_site), new_site) in moves.iter().zip(old_sites).zip(new_sites) {
        let mut state = tree.edit(node);
        state.site = new_site;
        states.push((node.kind, new_path, old_site, state));
    }
    // Nested markers must be stored in the order in which they were written, and the directory that commits them all
    // comes last.
    states.sort_by_key(|(_, new_path, _, state)| (*new_path == to, state.mtime));
    tree.change(writer, |change| {
        let mut inherited = replaced.as_mut().and_then(|state| state.orphan(change));
        if is_placed {
            change.begin_placing(to);
        }
        let mut deletes = Vec::new();
        for (kind, new_path, old_site, state) in &mut states {
            let Some(old_path) = state.path.replace(new_path.to_string()) else { continue };
            let place = change.owed_since(&old_path, *kind).map_or(Place::Now, Place::Renamed);
            let old = std::mem::replace(&mut state.published, inherited.take_if(|_| *new_path == to));
            let (site, overwrites) = (state.site, state.published.is_some());
            let cause = match () {
                () if is_placed && *new_path == to => Cause::Placed,
                // Of a live file that is still open there may only be a snapshot; it stays one.
                () if state.draft.is_some() && writer.rules().is_live(new_path) => {
                    Cause::Snapshot { is_edit: false }
                }
                () => Cause::Written,
            };
            state.publish(change, *kind, place, cause);
            // Rename the draft after publishing the closed version, so that it replaces that version if it proves to
            // be closed.
            if let Some(draft) = &mut state.draft {
                draft.is_edit = false;
                change.draft(draft.file.id, new_path, site, overwrites);
            }
            (state.has_marker, state.ctime) = (true, SystemTime::now());
            deletes.extend(old.map(|old| (old_path, old, *old_site)));
        }
        old_dir.iter_mut().filter(|_| !deletes.is_empty()).for_each(|dir| keep_dir(change, dir));
        deletes.iter().for_each(|(path, (kind, blob), site)| change.delete(path, *kind, blob, *site));
        folder_markers.iter().for_each(|(path, blob)| change.delete(path, Kind::File, blob, Site::default()));
    });
    names.vacate(tree, &from, kind);
    Ok(())
}

/// Moves the slots, and returns each node with its new path. The nodes' own paths are the caller's to set.
pub fn reslot(tree: &mut Tree, subtree: Subtree, to: &str) -> Vec<(Arc<Node>, String)> {
    let from = subtree.first().map(|(path, _)| path.clone()).unwrap_or_default();
    let now = Instant::now();
    let one = |(path, child): (String, Child)| {
        let (node, new_path) = (tree.node(&path, child), rebase(&path, &from, to));
        // All that is in it has a slot now.
        tree.edit(&node).made_at = (node.kind == Kind::Dir).then_some(now);
        tree.hide(&path);
        tree.place(&new_path, node.clone());
        (node, new_path)
    };
    subtree.into_iter().map(one).collect()
}

/// The object that marks a directory in Hadoop's way, and must go with it.
pub fn folder_marker(mount: &Mounted, dir: &str) -> Option<(String, Arc<Blob>)> {
    mount.index.folder_marker(dir).map(|object| (format!("{dir}{FOLDER_SUFFIX}"), Blob::stored(object, None)))
}

/// Without a marker a directory would vanish from the store with its last file.
pub fn keep_dir(change: &mut Change, dir: &mut NodeState) {
    if let (Some(path), Some(marker), false) = (&dir.path, &dir.blob, dir.has_marker)
        && !path.is_empty()
    {
        change.keep_dir(path, marker);
        dir.has_marker = true;
    }
}
