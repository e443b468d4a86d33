//! Turns a file into its [`Content`]: once for a large file, which is read many times.
//!
//! Under the no-open fast path there is no open or release, so the table is bounded and the least recently read file
//! drops out. That costs its streams their width and nothing else.

use std::num::NonZeroUsize;
use std::sync::Arc;

use lru::LruCache;
use parking_lot::Mutex;

use super::content::{Content, Proof};
use super::streams::Followed;
use super::whole::WholeCheck;
use crate::cache::{Cache, Group, Item, SMALL_MAX};
use crate::config::{Location, Options, Verify};
use crate::index::{Index, NodeId};
use crate::origin::{ObjectRef, Origin};

const TRACKED_FILES: NonZeroUsize = NonZeroUsize::new(4096).unwrap();

/// The version of a file to read.
#[derive(Clone, Debug, PartialEq)]
pub enum Target {
    Listed(NodeId),
    /// One that the index has no id for, so it has no pack or chunk hashes and `prefetch=auto` ignores it.
    Object(ObjectRef),
}

pub struct LargeFile {
    pub content: Arc<Content>,
    pub whole_check: WholeCheck,
    pub followed: Followed,
}

pub enum Resolved {
    Small(Arc<Content>),
    Large(Arc<LargeFile>),
}

pub struct Contents {
    index: Arc<Index>,
    /// The origin, in the cache's keys.
    name: String,
    group: Group,
    block_bytes: u64,
    is_checking: bool,
    large: Mutex<LargeFiles>,
}

struct LargeFiles {
    /// By the strict view, because it tells two hashes for one ETag apart.
    by_item: LruCache<Item, Arc<LargeFile>>,
    items: LruCache<NodeId, Item>,
}

impl Contents {
    pub fn new(
        index: Arc<Index>,
        origin: Arc<dyn Origin>,
        cache: &Cache,
        location: &Location,
        options: &Options,
    ) -> Self {
        let name = options.cache_name(origin.identity());
        let large =
            LargeFiles { by_item: LruCache::sparse(TRACKED_FILES), items: LruCache::sparse(TRACKED_FILES) };
        Self {
            group: cache.group(&name, location),
            block_bytes: cache.block_size(),
            is_checking: options.verify != Verify::Off,
            large: Mutex::new(large),
            index,
            name,
        }
    }

    /// `None` for an id that is no file's.
    pub fn resolve(&self, target: &Target) -> Option<Resolved> {
        let content = match target {
            Target::Listed(id) => match self.known(*id) {
                Some(file) => return Some(Resolved::Large(file)),
                None => self.listed(*id)?,
            },
            Target::Object(object) => self.content(object.clone(), None),
        };
        Some(if content.entry.is_small() {
            Resolved::Small(content)
        } else {
            Resolved::Large(self.large(&content))
        })
    }

    fn known(&self, id: NodeId) -> Option<Arc<LargeFile>> {
        self.index.plain_entry(id).filter(|entry| entry.size > SMALL_MAX)?;
        let LargeFiles { by_item, items } = &mut *self.large.lock();
        by_item.get(items.get(&id)?).cloned()
    }

    /// Not remembered, so that prefetching pushes no reader's file out.
    pub fn listed(&self, id: NodeId) -> Option<Arc<Content>> {
        Some(self.content(self.index.object(id)?, Some(id)))
    }

    pub fn large(&self, content: &Arc<Content>) -> Arc<LargeFile> {
        let (LargeFiles { by_item, items }, item) = (&mut *self.large.lock(), content.entry.strict());
        if let Some(id) = content.node {
            items.put(id, item);
        }
        let (whole_check, followed) = Default::default();
        by_item
            .get_or_insert(item, || Arc::new(LargeFile { content: content.clone(), whole_check, followed }))
            .clone()
    }

    pub fn item(&self, object: &ObjectRef) -> Item {
        Item::new(&self.name, object, self.group)
    }

    fn content(&self, object: ObjectRef, node: Option<NodeId>) -> Arc<Content> {
        let proof = object.sha256.filter(|_| self.is_checking).map_or(Proof::None, |sha256| {
            let chunks =
                node.filter(|_| object.size > SMALL_MAX).and_then(|node| self.index.placement(node).chunks);
            Proof::new(object.size, sha256, chunks)
        });
        let entry = match proof {
            Proof::Chunks { .. } => Item::by_hash(&self.name, &object, self.group),
            Proof::None | Proof::Deferred(_) => self.item(&object),
        };
        Arc::new(Content::new(object, node, entry, proof, self.block_bytes))
    }
}
