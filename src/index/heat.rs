//! Readahead for the tree: decides from the directories that had to be listed one by one which subtree
//! is worth listing whole, and how far. Does no I/O.
//!
//! Listing ahead grows with the misses and stops with them, so an unused part of a bucket stays unlisted.

use rustc_hash::FxHashMap;

use super::plan::Want;

/// Misses under so many of a directory's children mean that all of it is in use.
const WIDE_CHILDREN: usize = 8;
/// So do this many under few children, as in a binary tree.
const DEEP_MISSES: u64 = 32;
const MAX_PAGES_FOR_A_MISS: u64 = 256;
const MAX_TRACKED_DIRS: usize = 4096;

#[derive(Default)]
pub struct Heat(FxHashMap<String, Misses>);

#[derive(Default)]
struct Misses {
    count: u64,
    /// The first few children under which they fell.
    children: Vec<String>,
}

impl Heat {
    /// Counts a miss in the directory at `path`, which ends in `/`.
    pub fn on_miss(&mut self, path: &str) -> Option<Want> {
        if self.0.len() > MAX_TRACKED_DIRS {
            self.0.retain(|_, misses| misses.count > MAX_PAGES_FOR_A_MISS);
        }
        let (mut widest, mut deepest) = (None, None);
        let mut end = 0;
        for child in path.split_inclusive('/') {
            let ancestor = &path[..end];
            end += child.len();
            let misses = self.0.entry(ancestor.into()).or_default();
            misses.count += 1;
            if misses.children.len() < WIDE_CHILDREN && !misses.children.iter().any(|known| known == child) {
                misses.children.push(child.into());
            }
            if misses.children.len() == WIDE_CHILDREN {
                widest = widest.or(Some((ancestor, misses.count)));
            } else if misses.children.len() > 1 && misses.count >= DEEP_MISSES {
                deepest = Some((ancestor, misses.count));
            }
        }
        let (scope, misses) = widest.or(deepest)?;
        Some(Want { from: path.into(), ..Want::under(scope, misses.min(MAX_PAGES_FOR_A_MISS)) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_walk_widens_to_the_subtree_that_it_covers_and_no_further() {
        let mut heat = Heat::default();
        for path in ["", "sets/", "sets/cats/", "models/", "models/bert/"] {
            assert!(heat.on_miss(path).is_none(), "{path}");
        }
        let wants: Vec<_> =
            (0..100).filter_map(|class| heat.on_miss(&format!("sets/cats/{class}/"))).collect();
        assert_eq!(wants.len(), 101 - WIDE_CHILDREN);
        assert!(wants.iter().all(|want| want.path == "sets/cats/"));
        assert!(wants.is_sorted_by_key(|want| want.pages));
    }
}
