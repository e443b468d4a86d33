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
    pub fn phase(&self, phase: Phase) -> impl DoubleEndedIterator<Item = &Op> {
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

    pub fn has_prefix(&self, prefix: &str) -> bool {
        with_prefix(&self.by_key, prefix).next().is_some()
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

pub fn with_prefix<'a, T>(map: &'a BTreeMap<Key, T>, prefix: &'a str) -> impl Iterator<Item = &'a T> {
    let from = map.range::<str, _>((Bound::Included(prefix), Bound::Unbounded));
    from.take_while(move |(key, _)| key.starts_with(prefix)).map(|(_, value)| value)
}
