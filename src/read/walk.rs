//! The `prefetch=auto` policy: tells a loader walking a directory from a job that reads a few files.
//! It does no I/O.

use std::hash::Hash;
use std::num::NonZeroUsize;

use lru::LruCache;

/// Cold files read in or below a directory before it counts as walked.
const WALKED_FILES: usize = 16;
/// Subdirectories that those must come from before all of them do. `train` and `val` are too few.
const WALKED_SUBDIRS: usize = 4;
const TRACKED_DIRS: NonZeroUsize = NonZeroUsize::new(4096).unwrap();

/// The files to warm.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Scope<Id> {
    /// Those directly in a directory.
    Dir(Id),
    /// Those at any depth below it.
    Tree(Id),
}

/// Distinct ids, counted up to `N`.
#[derive(Debug)]
struct Tally<Id, const N: usize>(Vec<Id>);

impl<Id: PartialEq, const N: usize> Tally<Id, N> {
    fn add(&mut self, id: Id) {
        if !self.is_full() && !self.0.contains(&id) {
            self.0.push(id);
        }
    }

    fn is_full(&self) -> bool {
        self.0.len() >= N
    }
}

#[derive(Debug)]
struct Seen<Id> {
    own_files: Tally<Id, WALKED_FILES>,
    deeper_files: Tally<Id, WALKED_FILES>,
    subdirs: Tally<Id, WALKED_SUBDIRS>,
}

pub struct Walks<Id> {
    dirs: LruCache<Id, Seen<Id>>,
}

impl<Id: Copy + Eq + Hash> Walks<Id> {
    pub fn new() -> Self {
        Self { dirs: LruCache::sparse(TRACKED_DIRS) }
    }

    /// Notes a cold file that was read, with its directories from the nearest up. Returns the walked
    /// scopes that it lies in, narrowest first.
    pub fn on_cold_file(&mut self, file: Id, ancestors: impl Iterator<Item = Id>) -> Vec<Scope<Id>> {
        let mut walked = Vec::new();
        let mut child = None;
        for dir in ancestors {
            let seen = self.dirs.get_or_insert_mut(dir, || Seen {
                own_files: Tally(Vec::new()),
                deeper_files: Tally(Vec::new()),
                subdirs: Tally(Vec::new()),
            });
            match child.replace(dir) {
                None => {
                    seen.own_files.add(file);
                    walked.extend(seen.own_files.is_full().then_some(Scope::Dir(dir)));
                }
                Some(subdir) => {
                    seen.deeper_files.add(file);
                    seen.subdirs.add(subdir);
                    let is_walked = seen.deeper_files.is_full() && seen.subdirs.is_full();
                    walked.extend(is_walked.then_some(Scope::Tree(dir)));
                }
            }
        }
        walked
    }

    /// From now on it takes a fresh walk for `scope` to count as walked.
    pub fn forget(&mut self, scope: Scope<Id>) {
        let (Scope::Dir(dir) | Scope::Tree(dir)) = scope;
        match (self.dirs.peek_mut(&dir), scope) {
            (Some(seen), Scope::Dir(_)) => seen.own_files.0.clear(),
            (Some(seen), Scope::Tree(_)) => seen.deeper_files.0.clear(),
            (None, _) => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ROOT: u32 = 1;
    const TRAIN: u32 = 2;

    fn read(walks: &mut Walks<u32>, class: u32, file: u32) -> Vec<Scope<u32>> {
        walks.on_cold_file(1000 * class + file, [class, TRAIN, ROOT].into_iter())
    }

    #[test]
    fn ten_files_are_no_walk_however_often_they_are_read() {
        let mut walks = Walks::new();
        assert!((0..1000).all(|step| read(&mut walks, 10 + step % 5, step % 10).is_empty()));
    }

    #[test]
    fn a_walk_of_one_directory_leaves_its_siblings_alone() {
        let mut walks = Walks::new();
        assert!((0..15).all(|file| read(&mut walks, 10, file).is_empty()));
        assert!((15..100).all(|file| read(&mut walks, 10, file) == [Scope::Dir(10)]));
    }

    #[test]
    fn a_shuffled_walk_of_classes_takes_their_parent_but_not_the_root() {
        let mut walks = Walks::new();
        assert!((0..15).all(|class| read(&mut walks, 10 + class, 0).is_empty()));
        assert_eq!(read(&mut walks, 99, 0), [Scope::Tree(TRAIN)]);
    }
}
