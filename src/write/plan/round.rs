//! The order within a batch. A *round* is the steps that may run together. Each round is planned from the changes
//! that are left, so a failure or a crash between two rounds needs no special handling.
//!
//! 1. Files that overwrite no checkpoint are put, and the files of swaps are staged.
//! 2. Each commit follows as soon as the files of its checkpoint are stored.
//! 3. Directories are swapped, while another holds a whole checkpoint.
//! 4. Deletes come last: markers, then files, then directories.

use std::collections::{BTreeMap, HashSet};
use std::sync::{Arc, Weak};

use super::batch::Batch;
use super::swap::Swap;
use super::unfinished::Unfinished;
use super::{Gate, Hidden, Others, Task};
use crate::index::Kind;
use crate::path::is_within;
use crate::write::blob::Blob;
use crate::write::op::{Class, Key, Op, Seq, dirs_above, key_of};

/// A batch with more swaps than this does them in about this many groups, not one by one.
const MOST_SWAP_GROUPS: usize = 8;

#[derive(Default)]
pub struct Round {
    pub steps: Vec<(Key, Seq, Task)>,
    /// The lease must list these directories first.
    pub hides: Hidden,
    /// The directories that its pointers lead to.
    pub named: Vec<String>,
    /// The round removes a checkpoint, or moves a pointer off one. It waits until the lease has stopped listing the
    /// new checkpoint, or a lost node would leave none visible.
    pub is_destructive: bool,
    /// What other nodes must have done first.
    pub gate: Option<Gate>,
}

pub struct Planner<'a> {
    pub batch: &'a Batch,
    pub prefix: &'a str,
    /// The changes that can go on, in order, and their swaps that are staged.
    pub ops: Vec<&'a Op>,
    pub swaps: Vec<&'a Swap<'a>>,
    pub unfinished: &'a Unfinished,
    pub others: &'a Others,
    /// The markers of any batch that are going to be withdrawn.
    pub standing: Vec<&'a Op>,
}

impl<'a> Planner<'a> {
    pub fn next(&self) -> Option<Round> {
        self.files().or_else(|| self.commits()).or_else(|| self.swap()).or_else(|| self.deletes())
    }

    fn files(&self) -> Option<Round> {
        let in_swaps = || self.swaps.iter().flat_map(|swap| swap.ops());
        let staged: HashSet<_> = in_swaps().map(|op| op.seq).collect();
        let puts = self.ops.iter().filter(|op| !op.is_barrier() && !staged.contains(&op.seq));
        let stages = in_swaps().filter(|op| op.is_put() && !op.is_staged() && !op.replaces_dir());
        self.round(puts.map(|&op| (op, Task::Put)).chain(stages.map(|op| (op, Task::Stage))))
    }

    /// Commits in unrelated directories go together. Nested markers, and pointers, keep their order.
    fn commits(&self) -> Option<Round> {
        let in_swaps: HashSet<_> = self.swaps.iter().flat_map(|swap| swap.ops()).map(|op| op.seq).collect();
        let files = self.swaps.iter().flat_map(|swap| &swap.files);
        let mut unfinished: HashSet<_> = files.flat_map(|op| dirs_above(&op.key)).collect();
        let (mut ready, mut only_links_before) = (Vec::new(), self.swaps.is_empty());
        // A directory that was removed and made again is put only after its old files are deleted. While its put is
        // owed, new files in it are known to replace a checkpoint.
        let is_being_emptied = |op: &Op| {
            op.class == Class::Directory
                && self.batch.below(op.dir()).any(|op| !op.is_put() && op.class != Class::Directory)
        };
        for &op in self.ops.iter().filter(|op| op.is_put() && op.is_barrier() && !is_being_emptied(op)) {
            let is_ready = match op.class {
                Class::Link => only_links_before,
                Class::Pointer => unfinished.is_empty(),
                _ => !unfinished.contains(op.dir()) && !in_swaps.contains(&op.seq),
            };
            ready.extend(is_ready.then_some((op, Task::Put)));
            unfinished.extend(dirs_above(&op.key));
            only_links_before &= op.class == Class::Link;
        }
        let in_the_way: Vec<_> =
            ready.iter().map(|(op, _)| *op).filter(|op| self.is_in_the_way(op)).collect();
        if let Some(round) = Round::of(in_the_way.iter().map(|&op| (op, Task::Withdraw))) {
            let gate = Some(Gate::Staged(in_the_way.iter().map(|op| op.dir().to_owned()).collect()));
            return Some(Round { gate, is_destructive: true, ..round });
        }
        let vouched =
            |(op, _): &(&Op, _)| if op.class.is_pointer() { String::new() } else { op.dir().into() };
        let is_unrelated = |marker: &&&Op| {
            let is_beside = |dir: &str| !is_within(dir, marker.dir()) && !is_within(marker.dir(), dir);
            self.is_in_the_way(marker)
                && ready.iter().all(|(op, _)| op.class.is_pointer() || is_beside(op.dir()))
        };
        let blocked = self.standing.iter().filter(is_unrelated).map(|marker| marker.dir().to_owned());
        let gate = Some(Gate::Stored(ready.iter().map(vouched).collect(), blocked.collect()));
        let pointers =
            || ready.iter().map(|(op, _)| *op).filter(|op| op.class.is_pointer() && op.checkpoint.is_none());
        let follows = pointers().filter_map(|op| Some((op.dir(), format!("{}/", op.follows.as_ref()?))));
        let elsewhere = |(own, key): (&str, String)| {
            dirs_above(&key).filter(|dir| !is_within(own, dir)).map(str::to_owned).collect::<Vec<_>>()
        };
        let (named, is_destructive) = (follows.flat_map(elsewhere).collect(), pointers().next().is_some());
        Some(Round { gate, named, is_destructive, ..self.round(ready.into_iter())? })
    }

    fn swap(&self) -> Option<Round> {
        let has_begun = |swap: &Swap| swap.has_begun(self.unfinished);
        let needed_by_others = |swap: &Swap<'a>| {
            let changed = swap.ops().chain(swap.outer_markers.iter().copied());
            changed
                .filter_map(|op| Some((op, Task::Fetch(self.needed(op, &Task::Withdraw)?))))
                .collect::<Vec<_>>()
        };
        let mut swaps = self.swaps.clone();
        // Where another node has the marker, that node decides when the swap happens. Do our other swaps first.
        let is_free = |swap: &&Swap| !self.others.marked.iter().any(|dir| is_within(swap.dir, dir));
        if swaps.iter().any(is_free) {
            swaps.retain(is_free);
        }
        // Swaps that have begun come first, then those that overwrite no whole checkpoint.
        swaps.sort_by_cached_key(|swap| {
            (!has_begun(swap), swap.destroys(), swap.files.last().map(|op| op.seq))
        });
        let group = swaps.iter().filter(|swap| has_begun(swap)).count();
        let group = if group > 0 { group } else { swaps.len().div_ceil(MOST_SWAP_GROUPS) };
        let free: Vec<_> =
            swaps.iter().filter(|swap| needed_by_others(swap).is_empty()).take(group).collect();
        if free.is_empty() {
            return Round::of(needed_by_others(swaps.first()?));
        }

        let markers = free.iter().flat_map(|swap| swap.markers()).filter(|op| op.is_standing());
        let markers: BTreeMap<_, _> = markers.map(|op| (op.seq, op)).collect();
        let withdraw = |op: &'a Op| (op, if op.is_put() { Task::Withdraw } else { Task::Delete });
        let (round, gate) = match Round::of(markers.into_values().map(withdraw)) {
            Some(round) => (round, Gate::Staged(free.iter().map(|swap| swap.dir.to_owned()).collect())),
            None => {
                let puts = free.iter().flat_map(|swap| &swap.files).map(|&op| (op, Task::Put));
                let deletes = free.iter().flat_map(|swap| &swap.deletes).map(|&op| (op, Task::Delete));
                let dirs = free.iter().map(|swap| (swap.dir.to_owned(), swap.is_closed)).collect();
                (self.round(puts.chain(deletes))?, Gate::Withdrawn(dirs))
            }
        };
        let must_hide =
            |swap: &Swap| swap.must_hide || swap.markers().any(|op| op.stays) && !swap.dir.is_empty();
        let hides =
            free.iter().filter(|swap| must_hide(swap)).map(|swap| (swap.dir.to_owned(), only_marker(swap)));
        Some(Round { hides: hides.collect(), is_destructive: true, gate: Some(gate), ..round })
    }

    fn deletes(&self) -> Option<Round> {
        let deletes = || self.ops.iter().copied().filter(|op| !op.is_put());
        let rank = |op: &Op| (!op.class.is_commit(), op.class == Class::Directory);
        let first = deletes().map(rank).min()?;
        let round = self.round(deletes().filter(|op| rank(op) == first).map(|op| (op, Task::Delete)))?;
        // A directory without a marker would look whole while it is half deleted, so the lease lists it meanwhile.
        let removed: HashSet<_> = deletes().filter(|op| op.class == Class::Directory).map(Op::dir).collect();
        let top = |op: &'a Op| dirs_above(&op.key).find(|dir| removed.contains(dir));
        let mut files: BTreeMap<&str, usize> = BTreeMap::new();
        for dir in deletes().filter(|op| op.class != Class::Directory).filter_map(top) {
            *files.entry(dir).or_default() += 1;
        }
        let marked: HashSet<_> = deletes().filter(|op| op.class == Class::Marker).map(Op::dir).collect();
        let hides = files.into_iter().filter(|(dir, files)| *files > 1 && !marked.contains(dir));
        let is_destructive = deletes().any(|op| op.was_removed || op.is_vouched);
        let hides = hides.map(|(dir, _)| (dir.to_owned(), None)).collect();
        let freed = deletes().filter(|op| self.is_in_the_way(op)).map(|op| op.dir().to_owned()).collect();
        Some(Round { hides, is_destructive, gate: Some(Gate::Committed(freed)), ..round })
    }

    /// Whether it is a marker whose withdrawal another node is waiting for.
    fn is_in_the_way(&self, op: &Op) -> bool {
        op.is_standing() && self.others.staged.iter().any(|dir| is_within(dir, op.dir()))
    }

    /// A round of these steps. Where a step needs a delete or a download first, the round has that instead.
    fn round(&self, steps: impl Iterator<Item = (&'a Op, Task)>) -> Option<Round> {
        let mut ready = BTreeMap::new();
        let mut fetches = Vec::new();
        for (op, task) in steps {
            let in_the_way = clashes(op, self.batch).filter(|old| !old.is_put() && matches!(task, Task::Put));
            let in_the_way =
                in_the_way.min_by_key(|old| (!old.class.is_commit(), std::cmp::Reverse(old.key.len())));
            // If the old name could not be deleted, try the put anyway. Most stores accept both `a` and `a/b`.
            let (op, task) = in_the_way
                .filter(|old| old.failure().is_none())
                .map_or((op, task), |old| (old, Task::Delete));
            match self.needed(op, &task) {
                Some(blob) => fetches.push((op, Task::Fetch(blob))),
                None => drop(ready.insert(op.seq, (op, task))),
            }
        }
        // Download last, since one of the other steps may copy the bytes within the store. Only an unlinked open file
        // or a cycle of renames still needs it then.
        Round::of(ready.into_values()).or_else(|| Round::of(fetches))
    }

    fn needed(&self, op: &Op, task: &Task) -> Option<Arc<Blob>> {
        needed(op, task, self.prefix)
    }
}

impl Round {
    fn of<'a>(steps: impl IntoIterator<Item = (&'a Op, Task)>) -> Option<Self> {
        let steps: Vec<_> = steps.into_iter().map(|(op, task)| (op.key.clone(), op.seq, task)).collect();
        (!steps.is_empty()).then(|| Self { steps, ..Self::default() })
    }
}

/// The swap's marker, if it has just one and that exists exactly when the directory is whole.
fn only_marker(swap: &Swap) -> Option<String> {
    let mut markers = swap.markers();
    let marker = markers.next().filter(|op| op.dir() == swap.dir && op.is_put() && !op.stays)?;
    markers.next().is_none().then(|| marker.key.to_string())
}

/// The blob that is stored under the op's key, if this step would destroy it while a renamed or open file reads it
/// there.
pub fn needed(op: &Op, task: &Task, prefix: &str) -> Option<Arc<Blob>> {
    let is_key = |whole: &str| whole.strip_prefix(prefix) == Some(&op.key);
    let is_kept = |old: &Arc<Blob>| match task {
        Task::Put => op.blob.as_deref().is_some_and(|new| Arc::ptr_eq(new, old)),
        Task::Stage | Task::Fetch(_) => true,
        Task::Delete | Task::Withdraw => false,
    };
    op.displaced.iter().filter_map(Weak::upgrade).find(|old| !is_kept(old) && old.depends_on(is_key))
}

/// The changes that conflict with a put because they use its name, or a name above it, for another kind of file. Some
/// stores hide, refuse or misplace one of `a` and `a/b` while they have the other.
pub fn clashes<'a>(op: &Op, batch: &'a Batch) -> impl Iterator<Item = &'a Op> {
    let names = dirs_above(&op.key).skip(1).chain([op.path()]);
    let others = names.flat_map(|name| [batch.get(name), batch.get(&key_of(name, Kind::Symlink))]).flatten();
    let inside = batch.below(op.path()).take_while(|_| !op.key.ends_with('/'));
    others.filter(|other| other.key != op.key).chain(inside).take_while(|_| op.is_put())
}
