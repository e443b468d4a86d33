//! A set of changes with at most one for each key: the difference between two states of the mount.

use std::collections::{BTreeMap, HashMap};
use std::ops::Bound;
use std::time::Instant;

use crate::write::op::{Key, Op, Seq};

#[derive(Default)]
pub struct Batch {
    by_key: BTreeMap<Key, Seq>,
    by_seq: BTreeMap<Seq, Op>,
    /// By directory: how many changes removed it, or a marker in it.
    removals: HashMap<String, u32>,
    pointers: usize,
    /// Where it ends. The open batch has no end yet.
    pub cut: Option<Cut>,
}

#[derive(Clone, Copy)]
pub struct Cut {
    pub through: Seq,
    /// When the oldest cut that was merged into it was made.
    pub first_made: Instant,
    pub ready_at: Instant,
}

impl Batch {
    pub fn is_empty(&self) -> bool {
        self.by_seq.is_empty()
    }

    pub fn len(&self) -> usize {
        self.by_seq.len()
    }

    pub fn ends_before(&self, seq: Seq) -> bool {
        self.cut.is_some_and(|cut| cut.through < seq)
    }

    /// Oldest first.
    pub fn ops(&self) -> impl Iterator<Item = &Op> {
        self.by_seq.values()
    }

    /// The caller must not change an op's key, class or `was_removed`, since the batch indexes them.
    pub fn ops_mut(&mut self) -> impl Iterator<Item = &mut Op> {
        self.by_seq.values_mut()
    }

    pub fn ops_after_mut(&mut self, seq: Seq) -> impl Iterator<Item = &mut Op> {
        self.by_seq.range_mut(seq..).map(|(_, op)| op)
    }

    pub fn get(&self, key: &str) -> Option<&Op> {
        self.by_seq.get(self.by_key.get(key)?)
    }

    pub fn get_mut(&mut self, key: &str) -> Option<&mut Op> {
        self.by_seq.get_mut(self.by_key.get(key)?)
    }

    /// The changes to the directory at `path`, which is not the root, and to all in it.
    pub fn below(&self, path: &str) -> impl Iterator<Item = &Op> + use<'_> {
        let keys = (!self.is_empty()).then(|| {
            // `0` is the character after `/`.
            let [from, to] = ["/", "0"].map(|end| [path, end].concat());
            self.by_key.range::<str, _>((Bound::Included(&*from), Bound::Excluded(&*to)))
        });
        keys.into_iter().flatten().filter_map(|(_, seq)| self.by_seq.get(seq))
    }

    pub fn has_removal_in(&self, dir: &str) -> bool {
        self.removals.contains_key(dir)
    }

    pub fn has_pointers(&self) -> bool {
        self.pointers > 0
    }

    /// The batch must have no change to this key.
    pub fn insert(&mut self, op: Op) {
        if op.was_removed {
            *self.removals.entry(op.dir().to_owned()).or_default() += 1;
        }
        self.pointers += usize::from(op.is_put() && op.class.is_pointer());
        self.by_key.insert(op.key.clone(), op.seq);
        self.by_seq.insert(op.seq, op);
    }

    pub fn remove(&mut self, key: &str) -> Option<Op> {
        let op = self.by_seq.remove(&self.by_key.remove(key)?)?;
        if let Some(count) = self.removals.get_mut(op.dir()).filter(|_| op.was_removed) {
            *count -= 1;
            if *count == 0 {
                self.removals.remove(op.dir());
            }
        }
        self.pointers -= usize::from(op.is_put() && op.class.is_pointer());
        Some(op)
    }

    pub fn into_ops(self) -> impl Iterator<Item = Op> {
        self.by_seq.into_values()
    }
}
