//! One page of keys, in order, from a walk that begins after any key.
//!
//! Each call to the server takes a round trip, so directories are read ahead and files are looked at side by side.

use std::collections::VecDeque;
use std::io;

use futures_util::future::try_join_all;

use super::names::Sorted;
use super::{Directory, path};
use crate::origin::policy::Progress;
use crate::origin::{HIDDEN_DIR, ListPage, ListRequest};

/// For one page.
const MOST_THREADS: usize = 32;
const LEAST_LOOKS_FOR_A_THREAD: usize = 4;

/// A directory that the walk is in.
struct Level {
    dir: String,
    names: Sorted,
    next: usize,
    end: usize,
    /// The names in its next subdirectories.
    ahead: VecDeque<Option<Sorted>>,
    /// How many of those to read next time. It grows as they are used.
    reach: usize,
}

impl Level {
    /// Leaves out the names that lack `stem`, and those with no key beyond `after`.
    fn new(dir: String, names: Sorted, stem: &str, after: &str, is_deep: bool) -> Self {
        let passed = match after.strip_prefix(&dir) {
            Some(rest) => {
                let is_within = |name: &str| is_deep && name.ends_with('/') && rest.starts_with(name);
                names.partition_point(|name| **name <= *rest && !is_within(name))
            }
            None if *after < *dir => 0,
            None => names.len(),
        };
        let first = names.partition_point(|name| **name < *stem);
        let end = first + names[first..].partition_point(|name| name.starts_with(stem));
        Self { dir, names, next: passed.max(first), end, ahead: VecDeque::new(), reach: 2 }
    }

    /// The names in the subdirectory that is next.
    async fn descend(&mut self, directory: &Directory) -> io::Result<Option<Sorted>> {
        if self.ahead.is_empty() {
            let near = self.names[self.next..self.end].iter().take(MOST_THREADS * MOST_THREADS);
            let mut reads = Vec::new();
            for name in near.filter(|name| name.ends_with('/')).take(self.reach) {
                reads.push(names(directory, [&self.dir, &**name].concat()));
            }
            self.ahead = try_join_all(reads).await?.into();
            self.reach = (2 * self.reach).min(MOST_THREADS);
        }
        Ok(self.ahead.pop_front().flatten())
    }
}

async fn names(directory: &Directory, dir: String) -> io::Result<Option<Sorted>> {
    let (names, root) = (directory.names.clone(), directory.root.clone());
    directory.threads.run(move || names.of(&dir, &root)).await
}

pub async fn page(directory: &Directory, request: &ListRequest, progress: &Progress) -> io::Result<ListPage> {
    let mut keys = walk(directory, request, progress).await?;
    let mut page = ListPage::default();
    if keys.len() > request.most_keys() {
        keys.pop();
        page.next = keys.last().cloned();
    }
    let is_folded = |key: &mut String| request.delimiter && key.ends_with('/') && *key != request.prefix;
    page.prefixes = keys.extract_if(.., is_folded).collect();
    let mut looks = Vec::new();
    for keys in keys.chunks(keys.len().div_ceil(MOST_THREADS).max(LEAST_LOOKS_FOR_A_THREAD)) {
        let (keys, progress) = (keys.to_vec(), progress.clone());
        looks.push(directory.threads.run(move || {
            keys.iter()
                .map(|key| path::look(key).inspect(|_| progress.touch()))
                .collect::<io::Result<Vec<_>>>()
        }));
    }
    page.objects = try_join_all(looks).await?.into_iter().flatten().flatten().collect();
    Ok(page)
}

/// The keys of the page, and one more if there is one.
async fn walk(directory: &Directory, request: &ListRequest, progress: &Progress) -> io::Result<Vec<String>> {
    let (after, is_deep) = (request.after(), !request.delimiter);
    let (top, stem) = request.prefix.split_at(request.prefix.rfind('/').map_or(0, |slash| slash + 1));
    let Some(found) = names(directory, top.into()).await? else {
        // A file system that has been unmounted must not look like one whose files were all removed.
        let (root, unmounted) = (format!("/{}", directory.root), io::ErrorKind::NotConnected);
        let look = move || {
            std::fs::metadata(&root).map_err(|error| io::Error::new(unmounted, format!("{root}: {error}")))
        };
        return directory.threads.run(look).await.map(|_| Vec::new());
    };
    let has_marker = |dir: &str| {
        *dir > *after && *dir != *directory.root && !dir.split('/').any(|name| name == HIDDEN_DIR)
    };
    let mut keys = Vec::from_iter((stem.is_empty() && has_marker(top)).then(|| top.to_owned()));
    let mut levels = vec![Level::new(top.into(), found, stem, after, is_deep)];
    while keys.len() <= request.most_keys()
        && let Some(level) = levels.last_mut()
    {
        if level.next >= level.end {
            levels.pop();
            continue;
        }
        let key = [&level.dir, &*level.names[level.next]].concat();
        let is_entered = is_deep && key.ends_with('/');
        let below = if is_entered { level.descend(directory).await? } else { None };
        level.next += 1;
        if let Some(below) = below {
            progress.touch();
            keys.extend(has_marker(&key).then(|| key.clone()));
            levels.push(Level::new(key, below, "", after, is_deep));
        } else if !is_entered {
            keys.push(key);
        }
    }
    Ok(keys)
}
