//! A set of changes with at most one for each key, in phases.

use std::collections::BTreeMap;
use std::ops::Bound;

use super::op::{Key, Op, Phase, Seq};

#[derive(Default)]
pub struct Batch {
    by_key: BTreeMap<Key, (Phase, Seq)>,
    phases: [BTreeMap<Seq, Op>; Phase::ALL.len()],
}

impl Batch {
    pub fn is_empty(&self) -> bool {
        self.by_key.is_empty()
    }

    /// The first phase that has work.
    pub fn current_phase(&self) -> Option<Phase> {
        Phase::ALL.into_iter().find(|&phase| self.has(phase))
    }

    pub fn has(&self, phase: Phase) -> bool {
        !self.phases[phase as usize].is_empty()
    }

    /// Whether it holds a marker or a delete.
    pub fn has_barriers(&self) -> bool {
        self.phases[Phase::Data as usize].len() < self.by_key.len()
    }

    /// Oldest first.
    pub fn phase(&self, phase: Phase) -> impl Iterator<Item = &Op> {
        self.phases[phase as usize].values()
    }

    pub fn ops(&self) -> impl Iterator<Item = &Op> {
        self.phases.iter().flat_map(BTreeMap::values)
    }

    pub fn ops_mut(&mut self) -> impl Iterator<Item = &mut Op> {
        self.phases.iter_mut().flat_map(BTreeMap::values_mut)
    }

    pub fn get(&self, key: &str) -> Option<&Op> {
        self.by_key.get(key).and_then(|(phase, seq)| self.phases[*phase as usize].get(seq))
    }

    pub fn get_mut(&mut self, key: &str) -> Option<&mut Op> {
        self.by_key.get(key).and_then(|(phase, seq)| self.phases[*phase as usize].get_mut(seq))
    }

    /// The changes to the directory at `path` and to all in it.
    pub fn below(&self, path: &str) -> impl Iterator<Item = &Op> + use<'_> {
        below(&self.by_key, path).filter_map(|(phase, seq)| self.phases[*phase as usize].get(seq))
    }

    /// The key must be free.
    pub fn insert(&mut self, op: Op) {
        self.by_key.insert(op.key.clone(), (op.phase(), op.seq));
        self.phases[op.phase() as usize].insert(op.seq, op);
    }

    pub fn remove(&mut self, key: &str) -> Option<Op> {
        self.by_key.remove(key).and_then(|(phase, seq)| self.phases[phase as usize].remove(&seq))
    }

    pub fn take_if(&mut self, wanted: impl Fn(&Op) -> bool) -> Vec<Op> {
        let keys: Vec<_> = self.ops().filter(|op| wanted(op)).map(|op| op.key.clone()).collect();
        keys.iter().filter_map(|key| self.remove(key)).collect()
    }
}

pub fn below<'a, T>(map: &'a BTreeMap<Key, T>, path: &str) -> impl Iterator<Item = &'a T> + use<'a, T> {
    // `0` is the character after `/`.
    let (from, to) = (format!("{path}/"), format!("{path}0"));
    map.range::<str, _>((Bound::Included(&*from), Bound::Excluded(&*to))).map(|(_, value)| value)
}
