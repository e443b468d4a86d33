//! Finds the changes that a failed change holds back: the commit of its checkpoint, and the deletes of older
//! checkpoints that it was to replace.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use super::swap::Swap;
use crate::path::{is_within, split};
use crate::write::op::{Class, Key, Op, Seq, dirs_above};

/// The directories in which files of other nodes are missing, because those nodes have failed or are lost.
#[derive(Default)]
pub struct Gaps {
    /// Directories that lack a file. A marker in one, or in any directory above, must wait.
    pub files: Vec<String>,
    /// Unfinished checkpoint directories. Mounts hide them, so a marker above them need not wait.
    pub dirs: Vec<String>,
}

impl Gaps {
    pub fn is_empty(&self) -> bool {
        self.files.is_empty() && self.dirs.is_empty()
    }

    fn touch(&self, dir: &str) -> bool {
        let holds = |outer: &str, inner: &str| outer == inner || !outer.is_empty() && is_within(inner, outer);
        self.files.iter().any(|it| holds(dir, it))
            || self.files.iter().chain(&self.dirs).any(|it| holds(it, dir))
    }
}

/// The newest commits and puts that have reached the store. A delete may go on if one of them is newer than every
/// missing file.
#[derive(Default)]
pub struct Delivered {
    commits: Commits,
    /// The puts that were stored while another change was stuck. Their deletes may go on, or the store would only
    /// grow.
    puts: HashMap<Key, Seq>,
}

#[derive(Clone, Copy, Default)]
struct Commits {
    any: Seq,
    /// The newest commit of a checkpoint. An unrelated marker, such as a dataset's, must not allow a checkpoint's
    /// delete.
    of_checkpoint: Seq,
}

impl Commits {
    fn add(&mut self, op: &Op) {
        self.any = self.any.max(op.seq);
        if op.class != Class::Marker || op.checkpoint.is_some() {
            self.of_checkpoint = self.of_checkpoint.max(op.seq);
        }
    }
}

impl Delivered {
    pub fn add(&mut self, op: &Op, is_anything_stuck: bool) {
        if op.is_commit() {
            self.commits.add(op);
        }
        match (is_anything_stuck, op.is_put()) {
            (true, true) => drop(self.puts.insert(op.key.clone(), op.seq)),
            (true, false) => drop(self.puts.remove(&op.key)),
            (false, _) => self.puts = HashMap::new(),
        }
    }
}

/// The puts that are missing from the store.
#[derive(Default)]
struct Missing<'a> {
    /// For each directory, the oldest missing put at any depth below it.
    oldest: HashMap<&'a str, Seq>,
    keys: BTreeMap<Seq, &'a str>,
    blobs: BTreeSet<u64>,
}

impl<'a> Missing<'a> {
    fn add(&mut self, op: &'a Op) {
        self.blobs.extend(op.blob.as_ref().map(|blob| blob.id));
        if op.is_checkpoint_part() {
            self.keys.insert(op.seq, &op.key);
            for dir in dirs_above(&op.key) {
                self.oldest.entry(dir).and_modify(|seq| *seq = op.first.min(*seq)).or_insert(op.first);
            }
        }
    }

    fn has_in(&self, dir: &str, before: Seq) -> bool {
        self.oldest.get(dir).is_some_and(|&oldest| oldest < before)
    }

    fn breaks(&self, commit: &Op) -> bool {
        if !commit.class.is_pointer() {
            return self.has_in(commit.dir(), commit.seq);
        }
        // A table's log names files beside its own directory. A symlink can lead anywhere.
        let reach = if commit.class == Class::Link { "" } else { split(commit.dir()).0 };
        let since_the_last = self.keys.range(Seq(commit.after.0.saturating_add(1))..);
        let follows = commit.follows.as_deref().filter(|dir| !is_within(commit.dir(), dir));
        since_the_last.take_while(|(seq, _)| **seq < commit.seq).any(|(_, key)| is_within(key, reach))
            || follows.is_some_and(|dir| self.has_in(dir, commit.seq))
    }
}

/// The directory of the save before `op`: the outermost one that holds the last closed file and not `beside`.
fn save_before<'a>(op: &'a Op, beside: &str) -> Option<&'a str> {
    let last = op.follows.as_deref()?;
    dirs_above(last).find(|dir| !is_within(beside, dir)).or(Some(last))
}

/// The `stuck` changes, and those of `ops` that they hold back. `ops` is in order.
pub fn find(ops: &[&Op], swaps: &[Swap], stuck: &[&Op], broken: &Gaps, done: &Delivered) -> HashSet<Seq> {
    let mut held: HashSet<_> = stuck.iter().map(|op| op.seq).collect();
    if stuck.is_empty() && broken.is_empty() {
        return held;
    }
    let is_broken = |dir: &str| broken.touch(dir);
    let follows_broken = |op: &Op| save_before(op, op.dir()).is_some_and(is_broken);
    let mut missing = Missing::default();
    stuck.iter().for_each(|op| missing.add(op));

    // A swap is all or nothing, so that the old checkpoint stays whole.
    for swap in swaps.iter().filter(|swap| swap.is_staged) {
        let lacks_a_file = !swap.dir.is_empty() && missing.oldest.contains_key(swap.dir);
        let is_stuck = swap.files.iter().copied().chain(swap.markers()).any(|op| held.contains(&op.seq));
        if is_stuck || is_broken(swap.dir) || lacks_a_file && !swap.commits.is_empty() {
            held.extend(swap.ops().map(|op| op.seq));
            swap.ops().for_each(|op| missing.add(op));
        }
    }

    let mut commits = done.commits;
    for &op in ops.iter().filter(|op| op.is_put() && op.is_barrier()) {
        let counts_on_broken = op.class.is_pointer() && follows_broken(op);
        if held.contains(&op.seq) || missing.breaks(op) || is_broken(op.dir()) || counts_on_broken {
            held.insert(op.seq);
            missing.add(op);
        } else if op.is_commit() {
            commits.add(op);
        }
    }

    let deletes = || ops.iter().copied().filter(|op| !op.is_put());
    let newest_missing = missing.keys.keys().next_back().copied();
    let newest_missing = newest_missing.max(deletes().filter(|op| follows_broken(op)).map(|op| op.seq).max());
    let is_source = |op: &Op| {
        op.displaced.iter().filter_map(std::sync::Weak::upgrade).any(|blob| missing.blobs.contains(&blob.id))
    };
    // While a new pointer is held back, the stored one may name a checkpoint that the program has pruned. That stays.
    let pointers: Vec<_> = ops
        .iter()
        .filter(|op| op.is_commit() && op.class.is_pointer() && op.overwrites() && held.contains(&op.seq))
        .collect();
    let is_named = |op: &Op| {
        pointers.iter().any(|it| {
            it.first < op.seq && (op.seq < it.seq || save_before(op, it.dir()) == save_before(it, it.dir()))
        })
    };
    for op in deletes() {
        let commit = if op.checkpoint.is_some() { commits.of_checkpoint } else { commits.any };
        let replaced_by = commit.max(done.puts.get(&op.key).copied().unwrap_or_default());
        if newest_missing >= Some(replaced_by) || is_source(op) || is_named(op) {
            held.insert(op.seq);
        }
    }

    // If a marker's delete is held back, so are those of its files. If a file's is, so are those of its directories.
    let marked: HashSet<_> =
        deletes().filter(|op| op.class == Class::Marker && held.contains(&op.seq)).map(Op::dir).collect();
    held.extend(deletes().filter(|op| dirs_above(&op.key).any(|dir| marked.contains(dir))).map(|op| op.seq));
    let kept: HashSet<_> =
        deletes().filter(|op| held.contains(&op.seq)).flat_map(|op| dirs_above(&op.key)).collect();
    let is_removed = |op: &&&Op| op.class == Class::Directory && op.was_removed;
    held.extend(ops.iter().filter(is_removed).filter(|op| kept.contains(op.dir())).map(|op| op.seq));
    held
}
