//! Files that this mount wrote, that the store has, and that nobody has open.
//!
//! All that they need is what the store doesn't keep: their id, owner and times. A job writes millions of
//! them, so each takes about 140 bytes here, where a node takes over a thousand. None has an allocation of its
//! own, which would pin a page of what the uploads have freed.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use hashbrown::HashTable;
use serde::{Deserialize, Serialize};

use crate::fs::node::{NodeState, Owner};
use crate::index::{Kind, NodeId};
use crate::origin::ObjectRef;
use crate::path::{is_within, join, split};
use crate::write::{Blob, nanos};

/// A copy of what is kept of one file.
#[derive(Clone)]
pub struct Resting {
    file: File,
    /// The name, the ETag and the version id, joined by NUL.
    text: Box<str>,
}

#[derive(Clone)]
struct File {
    id: NodeId,
    size: u64,
    mtime_ns: u64,
    ctime_ns: u64,
    dir: Arc<String>,
    /// Where its text is in [`RestingFiles::texts`].
    text_at: usize,
    text_len: u16,
    owner: Owner,
    has_stale_pages: bool,
}

/// Without its directory, which is in its path.
#[derive(Serialize, Deserialize)]
pub struct SavedResting(NodeId, [u64; 3], Owner, bool, Box<str>);

impl File {
    fn text<'a>(&self, texts: &'a str) -> &'a str {
        &texts[self.text_at..][..self.text_len.into()]
    }
}

fn name_in(text: &str) -> &str {
    text.split('\0').next().unwrap_or_default()
}

fn time(nanos: u64) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_nanos(nanos)
}

impl Resting {
    pub fn id(&self) -> NodeId {
        self.file.id
    }

    pub fn path(&self) -> String {
        join(&self.file.dir, name_in(&self.text))
    }

    pub fn size(&self) -> u64 {
        self.file.size
    }

    pub fn owner(&self) -> Owner {
        self.file.owner
    }

    pub fn mtime(&self) -> SystemTime {
        time(self.file.mtime_ns)
    }

    pub fn ctime(&self) -> SystemTime {
        time(self.file.ctime_ns)
    }

    pub fn object(&self, prefix: &str) -> ObjectRef {
        let field = |at| self.text.split('\0').nth(at).filter(|text| !text.is_empty()).map(str::to_owned);
        let key = format!("{prefix}{}", self.path());
        ObjectRef { key, size: self.size(), etag: field(1), version_id: field(2), sha256: None }
    }

    pub fn saved(self) -> SavedResting {
        let File { id, size, mtime_ns, ctime_ns, owner, has_stale_pages, .. } = self.file;
        SavedResting(id, [size, mtime_ns, ctime_ns], owner, has_stale_pages, self.text)
    }

    pub fn wake(&self, prefix: &str) -> NodeState {
        let blob = Blob::stored(self.object(prefix), None);
        let state = NodeState::closed(&self.path(), Kind::File, blob, self.mtime(), self.owner());
        NodeState { ctime: self.ctime(), has_stale_pages: self.file.has_stale_pages, ..state }
    }
}

#[derive(Default)]
pub struct RestingFiles {
    files: Vec<File>,
    /// Positions in `files`, by the hash of the id; and for each directory, by that of the name.
    by_id: HashTable<u32>,
    by_dir: BTreeMap<String, HashTable<u32>>,
    hasher: RandomState,
    texts: String,
    /// How much of `texts` belongs to no file any more.
    dead_bytes: usize,
}

impl RestingFiles {
    pub fn get(&self, id: NodeId) -> Option<Resting> {
        let at = self.by_id.find(self.hasher.hash_one(id), |&at| self.files[at as usize].id == id)?;
        Some(self.copy(*at))
    }

    pub fn at(&self, dir: &str, name: &str) -> Option<Resting> {
        self.position(dir, name).map(|at| self.copy(at))
    }

    /// In no order.
    pub fn in_dir(&self, dir: &str) -> impl Iterator<Item = (&str, Resting)> {
        self.by_dir.get(dir).into_iter().flatten().map(|&at| (self.name(at), self.copy(at)))
    }

    fn copy(&self, at: u32) -> Resting {
        let file = self.files[at as usize].clone();
        Resting { text: file.text(&self.texts).into(), file }
    }

    fn name(&self, at: u32) -> &str {
        name_in(self.files[at as usize].text(&self.texts))
    }

    fn position(&self, dir: &str, name: &str) -> Option<u32> {
        self.by_dir.get(dir)?.find(self.hasher.hash_one(name), |&at| self.name(at) == name).copied()
    }

    /// The directories at or below `dir` that have any.
    pub fn dirs(&self, dir: &str) -> impl Iterator<Item = &String> {
        let from_dir = self.by_dir.range(dir.to_owned()..).map(|(path, _)| path);
        from_dir.take_while(move |path| path.starts_with(dir)).filter(move |path| is_within(path, dir))
    }

    /// Takes in a file if nothing about it would be lost, and returns its path.
    pub fn add(&mut self, id: NodeId, state: &NodeState, prefix: &str) -> Option<String> {
        let (path, blob, (_, published)) =
            (state.path.as_ref()?, state.blob.as_ref()?, state.published.as_ref()?);
        let is_idle = state.draft.is_none() && Arc::ptr_eq(blob, published) && Arc::strong_count(blob) == 2;
        let object = blob.only_object().filter(|it| is_idle && it.key.strip_prefix(prefix) == Some(path))?;
        let (dir, name) = split(path);
        let [etag, version] =
            [&object.etag, &object.version_id].map(|text| text.as_deref().unwrap_or_default());
        let text: Box<str> = format!("{name}\0{etag}\0{version}").trim_end_matches('\0').into();
        let file = File {
            id,
            size: object.size,
            mtime_ns: nanos(state.mtime),
            ctime_ns: nanos(state.ctime),
            dir: self.shared(dir),
            text_at: self.texts.len(),
            text_len: text.len().try_into().ok()?,
            owner: state.owner,
            has_stale_pages: state.has_stale_pages,
        };
        let resting = Resting { file, text };
        if resting.object(prefix) != object
            || resting.mtime() != state.mtime
            || state.atime.is_some_and(|it| it != state.mtime)
            || self.get(id).is_some()
            || self.position(dir, name).is_some()
        {
            return None;
        }
        self.push(resting).map(|()| path.clone())
    }

    pub fn resume(&mut self, dir: &str, saved: SavedResting) {
        let SavedResting(id, [size, mtime_ns, ctime_ns], owner, has_stale_pages, text) = saved;
        let (dir, text_at, text_len) = (self.shared(dir), self.texts.len(), text.len() as u16);
        let file = File { id, size, mtime_ns, ctime_ns, dir, text_at, text_len, owner, has_stale_pages };
        self.push(Resting { file, text });
    }

    /// The one copy of a directory's path.
    fn shared(&self, dir: &str) -> Arc<String> {
        self.in_dir(dir).next().map_or_else(|| Arc::new(dir.to_owned()), |(_, other)| other.file.dir)
    }

    fn push(&mut self, resting: Resting) -> Option<()> {
        let at = u32::try_from(self.files.len()).ok()?;
        self.texts.push_str(&resting.text);
        self.files.push(resting.file);
        self.link(at);
        Some(())
    }

    fn link(&mut self, at: u32) {
        let Self { files, by_id, by_dir, hasher, texts, .. } = self;
        let of_id = |&at: &u32| hasher.hash_one(files[at as usize].id);
        let of_name = |&at: &u32| hasher.hash_one(name_in(files[at as usize].text(texts)));
        by_id.insert_unique(of_id(&at), at, of_id);
        by_dir.entry(files[at as usize].dir.to_string()).or_default().insert_unique(
            of_name(&at),
            at,
            of_name,
        );
    }

    fn unlink(&mut self, at: u32) {
        let (file, name) = (&self.files[at as usize], self.hasher.hash_one(self.name(at)));
        let take_out = |table: &mut HashTable<u32>, hash| {
            _ = table.find_entry(hash, |&other| other == at).map(|entry| entry.remove());
            table.is_empty()
        };
        take_out(&mut self.by_id, self.hasher.hash_one(file.id));
        if self.by_dir.get_mut(&**file.dir).is_some_and(|table| take_out(table, name)) {
            self.by_dir.remove(&**file.dir);
        }
    }

    pub fn remove(&mut self, dir: &str, name: &str) {
        let Some(at) = self.position(dir, name) else { return };
        // The last file moves into its place.
        let last = self.files.len() as u32 - 1;
        self.unlink(at);
        self.unlink(last);
        self.dead_bytes += usize::from(self.files.swap_remove(at as usize).text_len);
        if at < last {
            self.link(at);
        }
        if self.dead_bytes > self.texts.len() / 2 {
            self.compact();
        }
    }

    pub fn remove_dir(&mut self, dir: &str) {
        let names: Vec<_> = self.in_dir(dir).map(|(name, _)| name.to_owned()).collect();
        names.iter().for_each(|name| self.remove(dir, name));
    }

    fn compact(&mut self) {
        let mut texts = String::with_capacity(self.texts.len() - self.dead_bytes);
        for file in &mut self.files {
            let at = texts.len();
            texts.push_str(file.text(&self.texts));
            file.text_at = at;
        }
        (self.texts, self.dead_bytes) = (texts, 0);
        self.files.shrink_to_fit();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn state(path: &str) -> NodeState {
        let etag = Some(format!("of {path}"));
        let blob =
            Blob::stored(ObjectRef { key: path.into(), size: 1, etag, version_id: None, sha256: None }, None);
        NodeState::closed(path, Kind::File, blob, time(1), Owner { uid: 0, gid: 0, mode: 0o644 })
    }

    #[test]
    fn files_are_found_by_id_and_name_as_others_come_and_go() {
        let (mut rng, mut files) = (fastrand::Rng::with_seed(1), RestingFiles::default());
        let mut model = BTreeMap::new();
        for id in (0..3000).map(NodeId) {
            let (dir, name) = (format!("d{}", rng.u8(..4)), rng.u8(..20).to_string());
            let path = join(&dir, &name);
            if rng.u8(..50) == 0 {
                files.remove_dir(&dir);
                model.retain(|path: &String, _| split(path).0 != dir);
            } else if let Some(gone) = model.remove(&path) {
                files.remove(&dir, &name);
                assert!(files.get(gone).is_none());
            } else {
                model.insert(files.add(id, &state(&path), "").unwrap(), id);
            }
            let listed = files.dirs("").flat_map(|dir| files.in_dir(dir));
            assert_eq!(listed.map(|(_, file)| (file.path(), file.id())).collect::<BTreeMap<_, _>>(), model);
            for (path, &id) in &model {
                assert_eq!(files.at(split(path).0, split(path).1).unwrap().id(), id);
                assert_eq!(files.get(id).unwrap().object("").etag, Some(format!("of {path}")));
            }
        }
    }
}
