//! Which directories hold a commit. The write side must know before it overwrites or deletes a file there.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

use crate::index::{Index, Kind};
use crate::path::{join, split};
use crate::write::{Class, Rules, Site};

/// Beyond this many entries a directory is no checkpoint, and isn't searched for markers.
pub const MOST_ENTRIES: usize = 10_000;
const MEMORY: Duration = Duration::from_secs(2);

type Names = HashMap<String, Class>;

pub struct Commits {
    rules: Rules,
    /// Those that this mount has made, by directory.
    own: HashMap<String, Names>,
    /// Those that the index had a moment ago.
    listed: HashMap<String, Names>,
    listed_at: Instant,
    /// The directories that were renamed into place.
    placed: HashSet<String>,
}

impl Commits {
    pub fn new(rules: Rules) -> Self {
        let (own, listed, placed) = Default::default();
        Self { rules, own, listed, listed_at: Instant::now(), placed }
    }

    /// The name now stands for something of this kind, or for nothing of ours.
    pub fn set(&mut self, path: &str, kind: Option<Kind>) {
        let (dir, name) = split(path);
        if kind.is_none() {
            self.placed.remove(path);
        }
        match kind.map(|kind| self.rules.class_of(path, kind)).filter(|class| class.is_commit()) {
            Some(class) => drop(self.own.entry(dir.to_owned()).or_default().insert(name.to_owned(), class)),
            None => {
                if self.own.get_mut(dir).is_some_and(|names| names.remove(name).is_some() && names.is_empty())
                {
                    self.own.remove(dir);
                }
            }
        }
    }

    pub fn place(&mut self, dir: &str) {
        self.placed.insert(dir.to_owned());
    }

    pub fn is_placed(&self, dir: &str) -> bool {
        self.placed.contains(dir)
    }

    /// Sends no request. `is_ours` says whether this mount has changed a name in a directory.
    pub fn site(
        &mut self,
        path: &str,
        is_new: bool,
        index: &Index,
        is_ours: impl Fn(&str, &str) -> bool,
    ) -> Site {
        if self.listed_at.elapsed() > MEMORY {
            (self.listed, self.listed_at) = (HashMap::new(), Instant::now());
        }
        let Self { rules, own, listed, placed, .. } = self;
        let mut has = |dir: &str, wanted: fn(Class) -> bool| {
            let listed = listed.entry(dir.to_owned()).or_insert_with(|| search(rules, index, dir));
            placed.contains(dir)
                || own.get(dir).is_some_and(|names| names.values().any(|&class| wanted(class)))
                || listed.iter().any(|(name, &class)| wanted(class) && !is_ours(dir, name))
        };
        let mut above = std::iter::once("").chain(path.match_indices('/').map(|(end, _)| &path[..end]));
        Site {
            is_vouched: !is_new && above.any(|dir| has(dir, |_| true)),
            is_committed: rules
                .checkpoint_of(path)
                .is_some_and(|dir| has(dir, |class| class == Class::Marker)),
        }
    }
}

fn search(rules: &Rules, index: &Index, dir: &str) -> Names {
    let listing = index.dir_at(dir).ok().and_then(|id| index.try_list(id, None));
    let Some(listing) = listing.filter(|listing| listing.len() <= MOST_ENTRIES) else { return Names::new() };
    let entries = (0..).map_while(|position| listing.get(position));
    let classes = entries.map(|(name, entry)| (name, rules.class_of(&join(dir, name), entry.kind)));
    classes.filter(|(_, class)| class.is_commit()).map(|(name, class)| (name.to_owned(), class)).collect()
}
