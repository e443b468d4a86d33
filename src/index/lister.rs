//! Listing the prefix, and the small requests that ask about one name.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use super::commit::{Policy, precedence};
use super::error::{Result, blocking};
use super::node::{is_showable, shown_as};
use super::record::encode_file;
use super::tree::{Answer, Stamp, Tree};
use super::version::Version;
use super::{Kind, NodeId, figures};
use crate::origin::{ListPage, ListRequest, Listed, Origin, SYMLINK_SUFFIX, StoreError};

const POINT_KEYS: u32 = 16;
/// A store lists this many keys in about the time that it takes for one.
const RUN_KEYS: u32 = 100;

/// By name: whether it is a directory, and objects among which are its file and its symlink, if any.
type Claims = BTreeMap<String, (bool, Vec<Listed>)>;

/// What is known of the way the store lists.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    Unknown,
    /// Sorted, and `start-after` has been seen to work.
    Sorted,
    /// Only whole chains of tokens can be trusted. Final.
    Plain,
}

pub struct Lister {
    pub store: Arc<dyn Origin>,
    pub prefix: String,
    pub tree: Arc<Tree>,
    order: Mutex<Order>,
    /// Signalled after every reply.
    pub progress: Notify,
    pub stop: CancellationToken,
}

impl Lister {
    pub fn new(store: Arc<dyn Origin>, prefix: String, tree: Arc<Tree>) -> Self {
        let (order, progress, stop) = (Mutex::new(Order::Unknown), Notify::new(), CancellationToken::new());
        Self { store, prefix, tree, order, progress, stop }
    }

    pub fn order(&self) -> Order {
        *self.order.lock()
    }

    pub fn learn(&self, found: Order) {
        let mut order = self.order.lock();
        if *order != Order::Plain {
            if found == Order::Plain {
                tracing::info!(
                    "the store lists out of order or lacks start-after; listing one page at a time"
                );
            }
            *order = found;
        }
    }

    /// Asks about one name and records the answer. False if only a whole listing can tell.
    pub async fn ask(&self, dir: NodeId, name: &str, policy: Policy) -> Result<bool> {
        figures::POINT_LOOKUPS.add(1);
        let stamp = self.tree.now();
        let dir_key = format!("{}{}", self.prefix, self.tree.nodes.key(dir)?);
        let (is_dir, objects) = match self.claims(&format!("{dir_key}{name}")).await {
            Ok(Some(claims)) => claims,
            // Directory buckets take only prefixes that end in `/`.
            Ok(None) | Err(StoreError::Refused { .. }) => return Ok(false),
            Err(cause) => return Err(cause.into()),
        };
        self.settle(dir, dir_key, [(name.to_owned(), (is_dir, objects))].into(), stamp, policy).await?;
        Ok(true)
    }

    /// Asks about the names that follow `after`, which programs that work through a directory will want next.
    /// Returns whether `name` was among them.
    pub async fn ask_run(&self, dir: NodeId, after: &str, name: &str, policy: Policy) -> Result<bool> {
        figures::POINT_LOOKUPS.add(1);
        let stamp = self.tree.now();
        let dir_key = format!("{}{}", self.prefix, self.tree.nodes.key(dir)?);
        let request = ListRequest {
            prefix: dir_key.clone(),
            delimiter: true,
            start_after: Some(format!("{dir_key}{after}")),
            max_keys: Some(RUN_KEYS),
            token: None,
        };
        let ListPage { objects, prefixes, next } = self.store.list(&request).await?;
        let last =
            objects.iter().map(|object| &object.key).chain(&prefixes).max().cloned().unwrap_or_default();
        let mut names = Claims::from([(name.to_owned(), Default::default())]);
        for folded in &prefixes {
            let name = folded.strip_prefix(&dir_key).and_then(|name| name.strip_suffix('/'));
            name.into_iter().for_each(|name| names.entry(name.to_owned()).or_default().0 = true);
        }
        for object in objects {
            if let Some((name, _)) =
                object.key.strip_prefix(&dir_key).and_then(|it| shown_as(it, object.size))
            {
                names.entry(name.to_owned()).or_default().1.push(object);
            }
        }
        // Of the keys that can stand for a name, its directory's sorts last.
        let is_covered = |name: &str| name > after && (next.is_none() || format!("{dir_key}{name}/") <= last);
        names.retain(|name, _| is_showable(name) && is_covered(name));
        let is_answered = names.contains_key(name);
        self.settle(dir, dir_key, names, stamp, policy).await?;
        Ok(is_answered)
    }

    async fn settle(
        &self,
        dir: NodeId,
        dir_key: String,
        names: Claims,
        stamp: Stamp,
        policy: Policy,
    ) -> Result<()> {
        let tree = self.tree.clone();
        let settle = move |(name, (is_dir, objects)): (String, (bool, Vec<Listed>))| {
            let mut nodes = Vec::from_iter(is_dir.then(|| tree.dir(dir, &name)).transpose()?);
            for object in &objects {
                let (leaf, version) =
                    (object.key.strip_prefix(&dir_key).unwrap_or_default(), Version::of(object));
                match shown_as(leaf, object.size).filter(|shown| shown.0 == name) {
                    Some((_, Kind::Dir)) => {
                        let marker = tree.nodes.get(tree.folder_marker(dir, leaf, &version)?)?;
                        tree.change().loose.insert(&marker);
                        nodes.push(tree.dir(dir, &name)?);
                    }
                    Some((_, kind)) if !is_dir => {
                        let mut record = Vec::new();
                        encode_file(&mut record, dir, kind, &name, &version)?;
                        nodes.push(tree.file(dir, &name, &record)?);
                    }
                    _ => {}
                }
            }
            let node = nodes.into_iter().max_by_key(|id| tree.nodes.get(*id).ok().as_ref().map(precedence));
            tree.settle(dir, &name, Answer { node, stamp }, policy)
        };
        blocking(move || names.into_iter().try_for_each(settle)).await?;
        self.progress.notify_waiters();
        Ok(())
    }

    /// Whether `key` is a directory, and a list of objects that includes its file and its symlink if they exist.
    async fn claims(&self, key: &str) -> std::result::Result<Option<(bool, Vec<Listed>)>, StoreError> {
        let (as_dir, as_link) = (format!("{key}/"), format!("{key}{SYMLINK_SUFFIX}"));
        let ListPage { mut objects, prefixes, next } = self.first_keys(key).await?;
        if prefixes.contains(&as_dir) || next.is_none() {
            return Ok(Some((prefixes.contains(&as_dir), objects)));
        }
        // Many keys begin with this one. In a sorted listing it comes first, and the other two follow.
        let Some(last) = objects.iter().map(|object| &object.key).chain(&prefixes).max() else {
            return Ok(None);
        };
        if self.order() != Order::Sorted {
            return Ok(None);
        }
        if *last > as_dir {
            return Ok(Some((false, objects)));
        }
        let (below, links) = tokio::try_join!(self.first_keys(&as_dir), self.first_keys(&as_link))?;
        let is_blank = |page: &ListPage| page.objects.is_empty() && page.prefixes.is_empty();
        if [&below, &links].iter().any(|page| is_blank(page) && page.next.is_some()) {
            return Ok(None);
        }
        objects.extend(links.objects);
        Ok(Some((!is_blank(&below), objects)))
    }

    async fn first_keys(&self, prefix: &str) -> std::result::Result<ListPage, StoreError> {
        let (prefix, max_keys) = (prefix.to_owned(), Some(POINT_KEYS));
        self.store.list(&ListRequest { prefix, delimiter: true, max_keys, ..ListRequest::default() }).await
    }
}
