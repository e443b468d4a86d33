//! Which checkpoints stay. Does no I/O, and where it is in doubt a checkpoint stays.

use std::collections::{BTreeMap, BTreeSet};
use std::time::SystemTime;

use serde::Serialize;

use crate::index::Kind;
use crate::origin::{HIDDEN_DIR, Listed};
use crate::path::{is_within, split};
use crate::write::{Class, Rules, path_of};

/// How a mount renames what a lost node left.
const REMAINS: &str = ".incomplete-";

/// The outermost directory that matches `checkpoint_dirs`, and has a number.
#[derive(Default)]
pub struct Checkpoint {
    /// With paths below the source as keys.
    pub objects: Vec<Listed>,
    has_marker: bool,
}

/// What is known beside the listing. Paths are below the source.
#[derive(Default)]
pub struct Facts {
    /// Directories that live writers are changing.
    pub busy: BTreeSet<String>,
    /// Directories that lost writers did not finish.
    pub abandoned: BTreeSet<String>,
    /// Directories that hold a manifest.
    pub revisions: BTreeSet<String>,
    /// The directory and the text of each pointer and symlink beside a checkpoint.
    pub pointers: Vec<(String, String)>,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Newest,
    Named,
    Busy,
    Revision,
    MayBeUnfinished,
    Old,
    /// It has no marker, and a later one is whole.
    Superseded,
    Abandoned,
}

impl Verdict {
    pub fn stays(self) -> bool {
        !matches!(self, Self::Old | Self::Superseded | Self::Abandoned)
    }

    pub fn reason(self) -> &'static str {
        match self {
            Self::Newest => "among the newest",
            Self::Named => "a pointer or symlink names it",
            Self::Busy => "a mount is writing it",
            Self::Revision => "a revision",
            Self::MayBeUnfinished => "not known to be whole, and may still be written",
            Self::Old => "older",
            Self::Superseded => "unfinished, and a later one is whole",
            Self::Abandoned => "a lost node left it unfinished",
        }
    }
}

pub fn class_of(rules: &Rules, key: &str) -> Class {
    let (path, kind) = path_of(key);
    rules.class_of(path, kind)
}

fn numbers(name: &str) -> Vec<u128> {
    name.split(|it: char| !it.is_ascii_digit()).filter_map(|digits| digits.parse().ok()).collect()
}

/// The name that a checkpoint had before a mount renamed its remains.
fn former_name(name: &str) -> Option<&str> {
    name.strip_prefix(REMAINS).map(|name| name.strip_prefix("0-").unwrap_or(name))
}

/// By directory. `objects` have paths below the source as keys.
pub fn checkpoints(objects: &[Listed], rules: &Rules) -> BTreeMap<String, Checkpoint> {
    let is_checkpoint = |dir: &&str| {
        let (parent, name) = split(dir);
        let key = format!("{}/", crate::path::join(parent, former_name(name).unwrap_or(name)));
        rules.checkpoint_of(&key) == key.strip_suffix('/') && !numbers(name).is_empty()
    };
    let mut found = BTreeMap::<String, Checkpoint>::new();
    for object in objects {
        let above = object.key.match_indices('/').map(|(end, _)| &object.key[..end]);
        if let Some(dir) = above.take_while(|dir| split(dir).1 != HIDDEN_DIR).find(is_checkpoint) {
            let checkpoint = found.entry(dir.into()).or_default();
            checkpoint.has_marker |=
                path_of(&object.key).1 == Kind::File && class_of(rules, &object.key) == Class::Marker;
            checkpoint.objects.push(object.clone());
        }
    }
    // A bare directory is none.
    found.retain(|_, checkpoint| checkpoint.objects.iter().any(|object| !object.key.ends_with('/')));
    found
}

impl Checkpoint {
    fn last_write(&self) -> Option<SystemTime> {
        self.objects.iter().map(|object| object.modified).max()
    }
}

impl Facts {
    fn touch(set: &BTreeSet<String>, dir: &str) -> bool {
        set.iter().any(|other| is_within(other, dir))
    }

    /// Pointers hold a name, a path that ends in one, or a step.
    fn name(&self, dir: &str) -> bool {
        let (parent, name) = split(dir);
        let names_it = |text: &str| {
            let mut words = text.split(|it: char| it.is_whitespace() || "/\"',:".contains(it));
            words.any(|word| word == name) || text.trim().parse().is_ok_and(|step| numbers(name) == [step])
        };
        self.pointers.iter().any(|(place, text)| is_within(parent, place) && names_it(text))
    }
}

/// A run is the checkpoints of one directory whose names differ only in their numbers.
pub fn decide(all: &BTreeMap<String, Checkpoint>, facts: &Facts, keep: usize) -> BTreeMap<String, Verdict> {
    let mut runs = BTreeMap::<_, Vec<_>>::new();
    for (dir, checkpoint) in all {
        let (parent, name) = split(dir);
        runs.entry((parent, name.replace(|it: char| it.is_ascii_digit(), "")))
            .or_default()
            .push((dir, checkpoint));
    }
    let mut verdicts = BTreeMap::new();
    for mut run in runs.into_values() {
        run.sort_by_cached_key(|(dir, _)| std::cmp::Reverse(numbers(split(dir).1)));
        let uses_markers = run.iter().any(|(_, checkpoint)| checkpoint.has_marker);
        let has_pointer = run.iter().any(|(dir, _)| facts.name(dir));
        let (mut whole, mut newest_write, mut is_vouched) = (0, None, false);
        for (dir, checkpoint) in run {
            let is_named = facts.name(dir);
            // Without markers, the checkpoint that a pointer names is whole, and so are all before it. Without a
            // pointer either, each but the newest is.
            let is_whole = if uses_markers { checkpoint.has_marker } else { is_vouched || is_named };
            is_vouched |= is_named || !has_pointer;
            let is_sealed = facts.revisions.iter().any(|it| is_within(it, dir) || is_within(dir, it));
            let is_busy = Facts::touch(&facts.busy, dir);
            let is_abandoned = Facts::touch(&facts.abandoned, dir) || former_name(split(dir).1).is_some();
            let counts = is_whole && !is_busy && !is_abandoned;
            whole += usize::from(counts);
            let verdict = match () {
                () if is_sealed => Verdict::Revision,
                () if is_busy => Verdict::Busy,
                () if counts && whole <= keep => Verdict::Newest,
                () if is_named => Verdict::Named,
                () if is_abandoned => Verdict::Abandoned,
                () if is_whole => Verdict::Old,
                () if checkpoint.last_write() <= newest_write => Verdict::Superseded,
                () => Verdict::MayBeUnfinished,
            };
            newest_write = newest_write.max(checkpoint.last_write().filter(|_| counts));
            verdicts.insert(dir.clone(), verdict);
        }
    }
    verdicts
}
