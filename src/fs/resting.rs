//! Files that this mount wrote, that the store has, and that nobody has open.
//!
//! All that they need is what the store doesn't keep: their id, owner and times. A job writes millions of
//! them, so each takes about 200 bytes here, where a node takes over a thousand.

use std::borrow::Borrow;
use std::cmp::Ordering;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use super::node::{NodeState, Owner};
use crate::index::{Kind, NodeId};
use crate::path::{is_within, join, split};
use crate::store::ObjectRef;
use crate::write::{Blob, nanos};

pub struct Resting {
    pub id: NodeId,
    pub size: u64,
    mtime_ns: u64,
    ctime_ns: u64,
    dir: Arc<String>,
    /// The name, the ETag and the version id, joined by NUL.
    text: Box<str>,
    pub owner: Owner,
    has_stale_pages: bool,
}

fn time(nanos: u64) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_nanos(nanos)
}

impl Resting {
    pub fn name(&self) -> &str {
        self.text.split('\0').next().unwrap_or_default()
    }

    pub fn path(&self) -> String {
        join(&self.dir, self.name())
    }

    pub fn mtime(&self) -> SystemTime {
        time(self.mtime_ns)
    }

    pub fn ctime(&self) -> SystemTime {
        time(self.ctime_ns)
    }

    pub fn object(&self, prefix: &str) -> ObjectRef {
        let field = |at| self.text.split('\0').nth(at).filter(|text| !text.is_empty()).map(str::to_owned);
        let key = format!("{prefix}{}", self.path());
        ObjectRef { key, size: self.size, etag: field(1), version_id: field(2), sha256: None }
    }

    pub fn wake(&self, prefix: &str) -> NodeState {
        let blob = Blob::stored(self.object(prefix), None);
        let state = NodeState::closed(&self.path(), Kind::File, blob, self.mtime(), self.owner);
        NodeState { ctime: self.ctime(), has_stale_pages: self.has_stale_pages, ..state }
    }
}

struct ByName(Arc<Resting>);

impl Borrow<str> for ByName {
    fn borrow(&self) -> &str {
        self.0.name()
    }
}

impl Ord for ByName {
    fn cmp(&self, other: &Self) -> Ordering {
        self.0.name().cmp(other.0.name())
    }
}

impl PartialOrd for ByName {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for ByName {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for ByName {}

#[derive(Default)]
pub struct RestingFiles {
    by_id: HashMap<NodeId, Arc<Resting>>,
    by_dir: BTreeMap<String, BTreeSet<ByName>>,
}

impl RestingFiles {
    pub fn get(&self, id: NodeId) -> Option<&Arc<Resting>> {
        self.by_id.get(&id)
    }

    pub fn at(&self, dir: &str, name: &str) -> Option<&Arc<Resting>> {
        Some(&self.by_dir.get(dir)?.get(name)?.0)
    }

    pub fn in_dir(&self, dir: &str) -> impl Iterator<Item = &Arc<Resting>> {
        self.by_dir.get(dir).into_iter().flatten().map(|file| &file.0)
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
        let file = Resting {
            id,
            size: object.size,
            mtime_ns: nanos(state.mtime),
            ctime_ns: nanos(state.ctime),
            dir: self.in_dir(dir).next().map_or_else(|| Arc::new(dir.to_owned()), |other| other.dir.clone()),
            text: format!("{name}\0{etag}\0{version}").trim_end_matches('\0').into(),
            owner: state.owner,
            has_stale_pages: state.has_stale_pages,
        };
        if file.object(prefix) != object
            || file.mtime() != state.mtime
            || state.atime.is_some_and(|it| it != state.mtime)
        {
            return None;
        }
        let file = Arc::new(file);
        self.by_id.insert(id, file.clone());
        self.by_dir.entry(dir.to_owned()).or_default().insert(ByName(file));
        Some(path.clone())
    }

    pub fn remove(&mut self, dir: &str, name: &str) {
        let Some(files) = self.by_dir.get_mut(dir) else { return };
        files.take(name).map(|file| self.by_id.remove(&file.0.id));
        if files.is_empty() {
            self.by_dir.remove(dir);
        }
    }

    pub fn remove_dir(&mut self, dir: &str) {
        self.by_dir.remove(dir).into_iter().flatten().for_each(|file| drop(self.by_id.remove(&file.0.id)));
    }
}
