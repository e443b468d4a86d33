//! Finding the directories whose checkpoint a batch replaces.
//!
//! Such a directory is *swapped*. First its new files are staged. Then its markers are withdrawn, the staged uploads
//! are completed, and the markers are put back. Only during this second part is it not a whole checkpoint. A marker
//! is staged too, but only to check that the store accepts it: withdrawing it cancels that upload.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::unfinished::Unfinished;
use crate::path::is_within;
use crate::write::op::{Class, Op, Seq, dirs_above};

#[derive(Clone)]
pub struct Swap<'a> {
    pub dir: &'a str,
    /// The files that replace what is there.
    pub files: Vec<&'a Op>,
    /// The deletes of what the program removed there before it saved.
    pub deletes: Vec<&'a Op>,
    /// The markers within it, and the directories that took another's place.
    pub commits: Vec<&'a Op>,
    /// The markers of the directories above.
    pub outer_markers: Vec<&'a Op>,
    /// A commit follows its last file, so its save is over.
    pub is_closed: bool,
    /// Programs treat the directory as whole because it exists, so the lease must list it during the swap.
    pub must_hide: bool,
    /// Whether the files are staged and completed together. If not, they are independent, and each is simply put.
    pub is_staged: bool,
}

impl<'a> Swap<'a> {
    pub fn ops(&self) -> impl Iterator<Item = &'a Op> {
        self.files.iter().chain(&self.deletes).chain(&self.commits).copied()
    }

    /// Whether the old checkpoint is already broken in the store.
    pub fn has_begun(&self, unfinished: &Unfinished) -> bool {
        unfinished.is_listed(self.dir) || self.markers().any(|op| op.was_removed && !op.may_be_stored())
    }

    /// Two answers: whether the swap may overwrite a whole checkpoint, and whether it certainly does.
    pub fn destroys(&self) -> (bool, bool) {
        let overwrites = self.files.iter().any(|op| op.overwrites());
        let is_committed = |test| overwrites && (self.markers().next().is_none() || self.markers().any(test));
        (is_committed(Op::may_be_stored as fn(&Op) -> bool), is_committed(Op::overwrites))
    }

    /// The markers that must be gone before a file changes.
    pub fn markers(&self) -> impl Iterator<Item = &'a Op> {
        let all = self.commits.iter().chain(&self.deletes).chain(&self.outer_markers);
        all.copied().filter(|op| op.class == Class::Marker)
    }
}

/// `has_peers`: the marker that closes a save may be another node's.
pub fn find<'a>(ops: &[&'a Op], has_peers: bool) -> Vec<Swap<'a>> {
    let is_candidate = |op: &Op| op.is_put() && op.class == Class::Data && (op.is_guarded || op.overwrites());
    if !ops.iter().any(|op| is_candidate(op)) {
        return Vec::new();
    }
    let replaced: HashSet<_> = ops.iter().filter(|op| op.replaces_dir()).map(|op| op.dir()).collect();
    let mut markers: HashMap<&str, Vec<&Op>> = HashMap::new();
    for &op in ops.iter().filter(|op| op.class == Class::Marker) {
        markers.entry(op.dir()).or_default().push(op);
    }
    let puts_in = |dir: &str| markers.get(dir).into_iter().flatten().filter(|op| op.is_put());

    // With a pointer and no marker, the checkpoint is guessed: for each directory beside the pointer, the deepest one
    // that holds all of its changed files.
    let pointer = ops.iter().filter(|op| op.is_put() && op.class.is_pointer()).max_by_key(|op| op.seq);
    let sibling = |op: &'a Op| {
        let beside = pointer.map(|pointer| pointer.dir()).filter(|dir| is_within(op.dir(), dir))?;
        dirs_above(&op.key).find(|dir| dir.len() > beside.len())
    };
    let mut pointed: HashMap<&str, &str> = HashMap::new();
    for (op, sibling) in ops.iter().filter(|op| is_candidate(op)).filter_map(|&op| Some((op, sibling(op)?))) {
        let least = pointed.entry(sibling).or_insert(op.dir());
        *least = dirs_above(&op.key).rev().find(|dir| is_within(least, dir)).unwrap_or(sibling);
    }

    let mut swaps: BTreeMap<&str, Swap> = BTreeMap::new();
    for &op in ops.iter().filter(|op| is_candidate(op)) {
        let whole_dir = dirs_above(&op.key).find(|dir| replaced.contains(dir)).or(op.checkpoint_dir());
        let marked = dirs_above(&op.key).rev().find(|dir| puts_in(dir).next().is_some());
        let is_saved_anew = || marked.is_some_and(|dir| puts_in(dir).any(|marker| marker.was_removed));
        let belongs = match op.overwrites() {
            true => op.is_guarded || marked.is_some() || whole_dir.is_some(),
            false => whole_dir.is_some() || is_saved_anew(),
        };
        if belongs {
            let dir = whole_dir.or(marked).or_else(|| pointed.get(sibling(op)?).copied()).unwrap_or(op.dir());
            let (files, deletes, commits, outer_markers) = Default::default();
            let (is_closed, must_hide, is_staged) = Default::default();
            let new = Swap { dir, files, deletes, commits, outer_markers, is_closed, must_hide, is_staged };
            let swap = swaps.entry(dir).or_insert(new);
            swap.must_hide |= whole_dir.is_some();
            swap.files.push(op);
        }
    }

    for &op in ops.iter().filter(|op| op.is_barrier() && !op.class.is_pointer()) {
        let Some(dir) = dirs_above(&op.key).rev().find(|dir| swaps.contains_key(dir)) else { continue };
        let puts_marker = puts_in(dir).next().is_some();
        let was_emptied = replaced.contains(dir) || puts_in(dir).any(|marker| marker.was_removed);
        // If a new marker is put here, the delete of another marker is a prune. Prunes come last, outside the swap.
        let was_withdrawn = op.class == Class::Marker && op.dir() == dir && !puts_marker;
        let Some(swap) = swaps.get_mut(dir) else { continue };
        match op.is_put() {
            true if op.dir() == dir || swap.must_hide => swap.commits.push(op),
            false if (was_emptied && (swap.must_hide || op.dir() == dir)) && op.class != Class::Directory => {
                swap.deletes.push(op)
            }
            false if was_withdrawn => swap.deletes.push(op),
            _ => {}
        }
    }

    for swap in swaps.values_mut() {
        let above = dirs_above(swap.dir).filter(|dir| *dir != swap.dir);
        swap.outer_markers = above.flat_map(|dir| markers.get(dir)).flatten().copied().collect();
        let last = swap.files.iter().map(|op| op.seq).max().unwrap_or(Seq(0));
        let has_marker = swap.commits.iter().chain(&swap.outer_markers).any(|op| op.is_commit());
        let is_marked =
            swap.commits.iter().chain(&swap.outer_markers).any(|op| op.is_commit() && op.seq > last);
        let pointer = pointer.filter(|pointer| pointer.seq > last);
        swap.is_closed = is_marked || pointer.is_some();
        swap.must_hide |= !has_marker && pointer.is_some_and(|pointer| !is_within(pointer.dir(), swap.dir));
        let is_several = swap.ops().count() + swap.outer_markers.len() > 1;
        swap.is_staged =
            has_peers || is_several && (swap.is_closed || swap.must_hide || swap.markers().next().is_some());
    }
    swaps.into_values().collect()
}
