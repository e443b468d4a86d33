//! Puts the store's replies into the tree.
//!
//! - An entry that hasn't changed keeps its id, and a listing that hasn't changed writes only its stamp.
//! - Under [`Policy::Keep`] a reply never contradicts an answer that was given before it.

use std::cmp::Ordering;
use std::collections::BTreeSet;
use std::sync::atomic::Ordering::Relaxed;

use super::error::Result;
use super::listing::{Listing, Summary, position_of};
use super::record::{Record, nanos};
use super::state::{Answers, State};
use super::tree::{Answer, Stamp, Tree};
use super::{Kind, NodeId};

/// What a reply does to what is known already.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Policy {
    /// It only fills gaps.
    Keep,
    /// It replaces what is older.
    Renew,
}

/// All of one directory's children, as the store gave them.
#[derive(Default)]
pub struct Children {
    /// Each nearly in name order, and overlapping the others little.
    pub runs: Vec<Vec<u32>>,
    pub hidden: u64,
    pub marker_mtime: Option<u64>,
    /// The objects that mark subdirectories in Hadoop's way.
    pub folder_markers: Vec<u32>,
}

/// If several keys map to one name, the greatest by this order is shown: a directory, since hiding it would hide the
/// most, and otherwise the newer of a file and a symlink.
pub fn precedence(record: &Record) -> impl Ord + use<> {
    (record.kind == Kind::Dir, record.file_mtime(), record.kind == Kind::File)
}

/// How a new listing differs from the one before.
#[derive(Default)]
struct Difference {
    added: Vec<u32>,
    removed: Vec<u32>,
}

impl Tree {
    /// Makes `children` the listing of `dir`, unless `policy` prefers the one it has.
    pub fn commit(&self, dir: NodeId, children: Children, stamp: Stamp, policy: Policy) -> Result<()> {
        let mut emptied = self.commit_one(dir, children, stamp, policy)?;
        while let Some(dir) = emptied.pop() {
            emptied.extend(self.commit_one(dir, Children::default(), stamp, policy)?);
        }
        Ok(())
    }

    /// Records what the store said of one name.
    pub fn settle(&self, dir: NodeId, name: &str, mut answer: Answer, policy: Policy) -> Result<()> {
        let _edit = self.edit.lock();
        let last = self.last_answer(dir, name)?;
        if !self.accepts(last.map(|last| last.stamp), answer.stamp, policy) {
            return Ok(());
        }
        let mut state = self.change();
        match (last.and_then(|last| last.node), answer.node) {
            (Some(old), Some(new)) if self.nodes.get(old)?.is_same_version(&self.nodes.get(new)?) => {
                answer.node = Some(old);
            }
            // Remembered, so that the listing which brings this version again finds its id.
            (_, Some(new)) if self.nodes.get(new)?.kind != Kind::Dir => {
                state.loose.insert(&self.nodes.get(new)?)
            }
            _ => {}
        }
        if last.is_some_and(|last| last.node != answer.node) {
            state.note_change(dir, name);
        }
        if last.is_some_and(|last| last.node.is_some() != answer.node.is_some()) {
            self.movements.lock().push((dir, Some(name.to_owned())));
        }
        state.answer(dir, name, answer);
        Ok(())
    }

    fn accepts(&self, known: Option<Stamp>, reply: Stamp, policy: Policy) -> bool {
        reply >= self.state().floor && known.is_none_or(|known| policy == Policy::Renew && reply > known)
    }

    /// Returns the subdirectories that are now known to hold nothing.
    fn commit_one(
        &self,
        dir: NodeId,
        children: Children,
        mut stamp: Stamp,
        policy: Policy,
    ) -> Result<Vec<NodeId>> {
        let (mut slots, shadowed) = self.one_for_each_name(children.runs)?;
        let _edit = self.edit.lock();
        let old = self.listing(dir)?;
        if !self.accepts(old.as_ref().map(|old| old.1), stamp, policy) {
            return Ok(Vec::new());
        }
        let old = old.map(|old| old.0);
        let mut answers = self.state().answers(dir).cloned().unwrap_or_default();
        let mut overruled = Vec::new();
        for (name, answer) in &answers {
            let prevails = policy == Policy::Keep || answer.stamp > stamp;
            let agrees = self.apply(&mut slots, name, answer.node, prevails)?;
            if policy == Policy::Keep {
                stamp = stamp.min(answer.stamp);
            } else if !agrees && !prevails {
                overruled.push(name.clone());
            }
        }
        let difference = old.as_ref().map(|old| self.carry_ids_over(old, &mut slots)).transpose()?;
        let movements = match &difference {
            Some(difference) => self.movements_in(difference, &answers)?,
            None => Vec::from_iter((policy == Policy::Renew).then_some(None)),
        };
        answers.retain(|_, answer| policy == Policy::Renew && answer.stamp > stamp);
        let (mut summary, newest) = self.summarize(&slots)?;
        summary.hidden = children.hidden + shadowed.len() as u64;
        let first_offset =
            old.is_none().then(|| Listing::write(&self.nodes, &summary, &slots)).transpose()?;

        let cells = self.nodes.dir(dir)?;
        let mut state = self.change();
        overruled.iter().for_each(|name| state.note_change(dir, name));
        if let Some(offset) = first_offset {
            self.show_dirs(&mut state, if summary.dirs == 0 { &[] } else { &slots })?;
            if !state.loose.contains(&self.nodes.get(dir)?) {
                state.unlisted = state.unlisted.saturating_sub(1);
            }
            state.last_listed = Some((dir, offset));
            state.is_unsaved = true;
        }
        if let (Some(old), Some(difference)) = (old, difference) {
            state.totals.subtract(&old.summary);
            if self.publish(&mut state, dir, &difference)? || old.summary != summary {
                state.relist(dir, old.successor(summary, slots), self.nodes.arena.handover());
                state.is_unsaved = true;
            }
        }
        state.totals.add(&summary);
        self.movements.lock().extend(movements.into_iter().map(|name| (dir, name)));
        let unshown = shadowed
            .into_iter()
            .chain(children.folder_markers)
            .chain(answers.values().filter_map(|answer| Some(answer.node?.slot())));
        self.set_loose_files(&mut state, dir, unshown)?;
        state.keep_answers(dir, answers);
        // Record first. The next server maps the same cells, so they must never be newer than the handover.
        state.record();
        first_offset.into_iter().for_each(|offset| cells.listing.store(offset, Relaxed));
        cells.stamp.store(stamp.0, Relaxed);
        _ = cells.mtime.compare_exchange(0, children.marker_mtime.or(newest).unwrap_or(0), Relaxed, Relaxed);
        drop(state);
        if policy == Policy::Renew { self.vanished_dirs(dir) } else { Ok(Vec::new()) }
    }

    /// The names that were added or removed, except those that one of the `answers` has already reported.
    fn movements_in(&self, difference: &Difference, answers: &Answers) -> Result<Vec<Option<String>>> {
        let names =
            |slots: &[u32]| slots.iter().map(|slot| Ok(self.nodes.at(*slot)?.name)).collect::<Result<_>>();
        let (added, removed): (BTreeSet<_>, BTreeSet<_>) =
            (names(&difference.added)?, names(&difference.removed)?);
        let is_news =
            |name: &&&str| answers.get(**name).is_none_or(|it| it.node.is_some() != added.contains(**name));
        Ok(added.symmetric_difference(&removed).filter(is_news).map(|name| Some(name.to_string())).collect())
    }

    /// Sorts by name. Also returns the nodes that lost their name to another.
    fn one_for_each_name(&self, mut runs: Vec<Vec<u32>>) -> Result<(Vec<u32>, Vec<u32>)> {
        // All of these were read or written a moment ago, so none fails to load.
        let name = |slot: &u32| self.nodes.at(*slot).map_or("", |record| record.name);
        runs.sort_by_key(|run| run.first().map(name));
        let mut slots = Vec::with_capacity(runs.iter().map(Vec::len).sum());
        runs.into_iter().for_each(|run| slots.extend(run));
        if slots.is_sorted_by(|a, b| name(a) < name(b)) {
            return Ok((slots, Vec::new()));
        }
        slots.sort_by_key(name);
        let mut shadowed = Vec::new();
        slots.dedup_by(|later, kept| {
            let (Ok(rival), Ok(holder)) = (self.nodes.at(*later), self.nodes.at(*kept)) else { return false };
            if rival.name != holder.name {
                return false;
            }
            if precedence(&rival) > precedence(&holder) {
                std::mem::swap(later, kept);
            }
            // Two entries of the same kind are one key that the store listed twice, and hide nothing.
            shadowed.extend((rival.kind != holder.kind).then_some(*later));
            true
        });
        Ok((slots, shadowed))
    }

    /// Brings an answer about `name` into `slots`, if it `prevails` or agrees. Returns whether it agreed.
    fn apply(
        &self,
        slots: &mut Vec<u32>,
        name: &str,
        answered: Option<NodeId>,
        prevails: bool,
    ) -> Result<bool> {
        let position = position_of(name, slots.len(), |position| self.nodes.at(slots[position]))?;
        let agrees = match (position, answered) {
            (Ok(position), Some(id)) => self.nodes.at(slots[position])?.is_same_version(&self.nodes.get(id)?),
            (position, answered) => position.is_err() && answered.is_none(),
        };
        if agrees || prevails {
            match (position, answered) {
                (Ok(position), Some(id)) => slots[position] = id.slot(),
                (Ok(position), None) => _ = slots.remove(position),
                (Err(position), Some(id)) => slots.insert(position, id.slot()),
                (Err(_), None) => {}
            }
        }
        Ok(agrees)
    }

    /// Two scans at once can give one version two records; the one that was shown first stays.
    fn carry_ids_over(&self, old: &Listing, slots: &mut [u32]) -> Result<Difference> {
        let mut difference = Difference::default();
        let mut position = 0;
        for before in old.records() {
            let before = before?;
            let mut stays = false;
            while let Some(slot) = slots.get_mut(position) {
                let after = self.nodes.at(*slot)?;
                match after.name.cmp(before.name) {
                    Ordering::Greater => break,
                    Ordering::Equal if after.is_same_version(&before) => {
                        (*slot, stays) = (before.id.slot(), true)
                    }
                    _ => difference.added.push(*slot),
                }
                position += 1;
            }
            difference.removed.extend((!stays).then_some(before.id.slot()));
        }
        difference.added.extend(&slots[position..]);
        Ok(difference)
    }

    /// Also returns the newest time known among the entries.
    fn summarize(&self, slots: &[u32]) -> Result<(Summary, Option<u64>)> {
        let (mut summary, mut newest_file, mut newest_dir) = (Summary::default(), 0, 0);
        for slot in slots {
            let record = self.nodes.at(*slot)?;
            summary.count(record.kind, record.size());
            newest_file = newest_file.max(record.file_mtime());
            if record.kind == Kind::Dir && newest_file == 0 {
                newest_dir = newest_dir.max(self.nodes.dir(record.id)?.mtime.load(Relaxed));
            }
        }
        // Files come first: what is known of subdirectories depends on the order of listing.
        Ok((summary, [newest_file, newest_dir].into_iter().find(|mtime| *mtime != 0)))
    }

    fn is_unlisted(&self, dir: NodeId) -> Result<bool> {
        Ok(self.nodes.dir(dir)?.listing.load(Relaxed) == 0)
    }

    fn show_dirs(&self, state: &mut State, slots: &[u32]) -> Result<()> {
        for slot in slots {
            let record = self.nodes.at(*slot)?;
            if record.kind == Kind::Dir && state.loose.remove(&record) && self.is_unlisted(record.id)? {
                state.unlisted += 1;
            }
        }
        Ok(())
    }

    /// Returns whether there was any difference.
    fn publish(&self, state: &mut State, dir: NodeId, difference: &Difference) -> Result<bool> {
        self.show_dirs(state, &difference.added)?;
        let now = nanos(std::time::SystemTime::now());
        for appeared in difference.added.iter().filter_map(|slot| self.nodes.dir(NodeId::of_slot(*slot)).ok())
        {
            _ = appeared.mtime.compare_exchange(0, now, Relaxed, Relaxed);
        }
        for slot in &difference.removed {
            let record = self.nodes.at(*slot)?;
            if record.kind == Kind::Dir {
                state.loose.insert(&record);
                state.unlisted = state.unlisted.saturating_sub(self.is_unlisted(record.id)?.into());
            }
        }
        for slot in difference.added.iter().chain(&difference.removed) {
            state.note_change(dir, self.nodes.at(*slot)?.name);
        }
        Ok(!difference.added.is_empty() || !difference.removed.is_empty())
    }

    fn set_loose_files(
        &self,
        state: &mut State,
        dir: NodeId,
        slots: impl Iterator<Item = u32>,
    ) -> Result<()> {
        for slot in state.loose.children(dir).collect::<Vec<_>>() {
            let record = self.nodes.at(slot)?;
            if record.kind != Kind::Dir {
                state.loose.remove(&record);
            }
        }
        for slot in slots {
            let record = self.nodes.at(slot)?;
            if record.kind != Kind::Dir {
                state.loose.insert(&record);
            }
        }
        Ok(())
    }

    fn vanished_dirs(&self, dir: NodeId) -> Result<Vec<NodeId>> {
        let mut vanished = Vec::new();
        for subdir in self.loose_dirs(dir)? {
            let is_cleared =
                self.listing(subdir)?.is_some_and(|(listing, _)| listing.summary == Summary::default());
            vanished.extend((!is_cleared).then_some(subdir));
        }
        Ok(vanished)
    }
}
