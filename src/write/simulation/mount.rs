//! What a mount shows, and what it tells the write side of each call, as `fs` does.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::SystemTime;

use super::store::{Store, Tag};
use crate::index::Kind;
use crate::path::{is_within, rebase, split};
use crate::write::blob::{Blob, Places};
use crate::write::change::{Cause, Change, Place, Publication, Site};
use crate::write::core::Core;
use crate::write::op::{Class, dirs_above, path_of};
use crate::write::rules::Rules;

pub const LARGE: u64 = 1 << 30;

#[derive(Clone)]
pub struct Entry {
    pub kind: Kind,
    /// The last closed version.
    pub closed: Option<(Tag, Arc<Blob>)>,
    /// What the store has, or is owed, under this name.
    published: Option<Arc<Blob>>,
    /// The spool file that is being written, its content and size.
    pub draft: Option<(u64, Tag, u64)>,
    is_placed: bool,
}

impl Entry {
    fn closed(kind: Kind, tag: Tag, blob: Arc<Blob>) -> Self {
        Self { kind, closed: Some((tag, blob.clone())), published: Some(blob), draft: None, is_placed: false }
    }
}

#[derive(Default)]
pub struct Mount {
    pub entries: BTreeMap<String, Entry>,
    files: u64,
}

fn blob(tag: &Tag, size: u64) -> Arc<Blob> {
    Blob::new(size, Places { inline: Some(tag.encode()), ..Places::default() })
}

impl Mount {
    /// Shows what the store has now, for every name to which nothing is owed.
    pub fn refresh(&mut self, store: &Store, core: &Core, now: std::time::Instant) {
        let is_settled = |path: &str| core.was_settled(path, now + std::time::Duration::from_nanos(1));
        let old = std::mem::take(&mut self.entries);
        for (key, object) in &store.objects {
            let (path, kind) = path_of(key);
            let dirs = dirs_above(key)
                .skip(1)
                .map(|dir| (dir, Entry::closed(Kind::Dir, Tag::default(), blob(&Tag::default(), 0))));
            let file = Entry::closed(kind, object.tag.clone(), Blob::stored(object.reference(key), None));
            for (path, entry) in dirs.chain((kind != Kind::Dir).then_some((path, file))) {
                let is_removed = || core.plan().get(&format!("{path}/")).is_some_and(|op| !op.is_put());
                if is_settled(path) || entry.kind == Kind::Dir && !is_removed() {
                    self.entries.entry(path.to_owned()).or_insert(entry);
                }
            }
        }
        for (path, entry) in old {
            let object = |entry: &Entry| entry.published.as_ref().and_then(|blob| blob.object());
            let is_same = |new: &Entry| new.kind == Kind::Dir || object(new) == object(&entry);
            if !is_settled(&path) || self.entries.get(&path).is_some_and(is_same) {
                self.entries.insert(path, entry);
            }
        }
    }

    /// A new mount, with the changes that it has inherited. `tag` reads a blob.
    pub fn open(
        store: &Store,
        core: &Core,
        now: std::time::Instant,
        tag: impl Fn(&Blob) -> Option<Tag>,
    ) -> Self {
        let mut mount = Self::default();
        for op in core.plan().ops() {
            let (path, kind) = path_of(&op.key);
            _ = match op.blob.as_deref() {
                Some(blob) => mount
                    .entries
                    .insert(path.into(), Entry::closed(kind, tag(blob).unwrap_or_default(), blob.clone())),
                None => mount.entries.remove(path),
            };
        }
        mount.refresh(store, core, now);
        mount
    }

    fn site(&self, rules: &Rules, path: &str) -> Site {
        let has = |dir: &str, wanted: fn(Class) -> bool| {
            let mut inside = self.entries.iter().filter(|(other, _)| split(other).0 == dir);
            self.entries.get(dir).is_some_and(|entry| entry.is_placed)
                || inside.any(|(path, entry)| {
                    Some(rules.class_of(path, entry.kind)).is_some_and(|it| it.is_commit() && wanted(it))
                })
        };
        Site {
            is_vouched: dirs_above(path).any(|dir| has(dir, |_| true)),
            is_committed: rules
                .checkpoint_of(path)
                .is_some_and(|dir| has(dir, |class| class == Class::Marker)),
        }
    }

    fn publish(&mut self, change: &mut Change, path: &str, place: Place, cause: Cause) {
        let site = self.site(change.rules, path);
        let Some(Entry { kind, closed: Some((_, blob)), published, .. }) = self.entries.get_mut(path) else {
            return;
        };
        let (old, mtime) = (published.replace(blob.clone()), SystemTime::UNIX_EPOCH);
        change.put(Publication {
            path,
            kind: *kind,
            blob,
            mtime,
            replaces: old.as_ref(),
            site,
            cause,
            place,
        });
    }

    pub fn make(&mut self, change: &mut Change, path: &str, kind: Kind, tag: Tag) {
        if !self.entries.contains_key(path) {
            let blob = blob(&tag, u64::from(kind != Kind::Dir));
            self.entries.insert(path.into(), Entry { published: None, ..Entry::closed(kind, tag, blob) });
            self.publish(change, path, Place::Now, Cause::Written);
        }
    }

    pub fn open_file(&mut self, change: &mut Change, path: &str, tag: Tag, size: u64) -> u64 {
        self.files += 1;
        let new = Entry { kind: Kind::File, closed: None, published: None, draft: None, is_placed: false };
        let entry = self.entries.entry(path.into()).or_insert(new);
        entry.draft = Some((self.files, tag, size));
        let overwrites = entry.published.is_some();
        change.draft(self.files, path, self.site(change.rules, path), overwrites);
        self.files
    }

    pub fn release(&mut self, change: &mut Change, file: u64) {
        let is_it = |entry: &Entry| entry.draft.as_ref().is_some_and(|(id, ..)| *id == file);
        let Some((path, entry)) = self.entries.iter_mut().find(|(_, entry)| is_it(entry)) else { return };
        entry.closed = entry.draft.take().map(|(_, tag, size)| (tag.clone(), blob(&tag, size)));
        let (path, place) = (path.clone(), change.end_draft(file));
        self.publish(change, &path, place, Cause::Written);
    }

    /// In the order of a prune: markers first, and each directory after its files.
    pub fn below(&self, rules: &Rules, top: &str) -> Vec<String> {
        let mut paths: Vec<_> =
            self.entries.keys().rev().filter(|path| is_within(path, top)).cloned().collect();
        paths.sort_by_key(|path| rules.class_of(path, self.entries[path].kind) != Class::Marker);
        paths
    }

    pub fn remove(&mut self, change: &mut Change, path: &str) {
        let site = self.site(change.rules, path);
        let Some(entry) = self.entries.remove(path) else { return };
        entry.draft.into_iter().for_each(|(file, ..)| change.drop_draft(file));
        entry.published.iter().for_each(|blob| change.delete(path, entry.kind, blob, site));
    }

    pub fn rename(&mut self, change: &mut Change, from: &str, to: &str) {
        let Some(is_dir) = self.entries.get(from).map(|entry| entry.kind == Kind::Dir) else { return };
        let mut paths = self.below(change.rules, from);
        // Markers were written last.
        paths.sort_by_key(|path| {
            (path == from, change.rules.class_of(path, self.entries[path].kind) == Class::Marker)
        });
        let sites: Vec<_> = paths.iter().map(|path| self.site(change.rules, path)).collect();
        let replaced = self.entries.remove(to);
        replaced.iter().flat_map(|it| &it.draft).for_each(|(file, ..)| change.drop_draft(*file));
        let (mut inherited, mut deletes) = (replaced.and_then(|entry| entry.published), Vec::new());
        for (path, site) in paths.iter().zip(sites) {
            let mut entry = self.entries.remove(path).unwrap();
            let old = std::mem::replace(&mut entry.published, inherited.take_if(|_| path == from));
            deletes.extend(old.map(|old| (path, entry.kind, old, site)));
            self.entries.insert(rebase(path, from, to), entry);
        }
        if is_dir {
            change.begin_placing(to);
        }
        for path in &paths {
            let new = rebase(path, from, to);
            let entry = self.entries[&new].clone();
            let place = change.owed_since(path, entry.kind).map_or(Place::Now, Place::Renamed);
            self.publish(
                change,
                &new,
                place,
                if is_dir && path == from { Cause::Placed } else { Cause::Written },
            );
            if let Some((file, ..)) = entry.draft {
                change.draft(file, &new, self.site(change.rules, &new), entry.published.is_some());
            }
        }
        self.entries.get_mut(to).unwrap().is_placed = is_dir;
        deletes.iter().for_each(|(path, kind, blob, site)| change.delete(path, *kind, blob, *site));
    }
}
