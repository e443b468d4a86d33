//! Everything that must hold before a mount is usable.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;

use super::node::NodeState;
use super::tree::Tree;
use super::{Fs, OpenError};
use crate::cache::Cache;
use crate::config::{Access, Location, Options, Verify};
use crate::index::{Index, Kind};
use crate::path::split;
use crate::read::Reader;
use crate::store::{HIDDEN_DIR, PutOptions, Store, StoreError};
use crate::write::{Inherited, Ledger, Peers};

/// A store that fails for this long at mount time is reported, not waited for.
const PATIENCE: Duration = Duration::from_secs(15);

impl Fs {
    /// Connects, starts the index, checks that an `rw` mount may write, and resumes a dead mount's uploads.
    pub async fn open(
        location: &Location,
        options: &Options,
        cache: Arc<Cache>,
    ) -> Result<Arc<Self>, OpenError> {
        let store = Store::connect(&location.bucket, options).await?;
        let index = Index::open(store.clone(), location, options, cache.shared()).await?;
        let opened = Self::over(index.clone(), store, location, options, cache).await;
        if opened.is_err() {
            index.close().await;
        }
        opened
    }

    async fn over(
        index: Arc<Index>,
        store: Store,
        location: &Location,
        options: &Options,
        cache: Arc<Cache>,
    ) -> Result<Arc<Self>, OpenError> {
        let is_sealed = index.revision().is_some_and(|revision| revision.complete);
        let quick = store.impatient(PATIENCE);
        match options.access {
            Access::Rw if is_sealed => return Err(OpenError::Sealed(location.clone())),
            Access::Rw => check_writable(&quick, location).await?,
            _ if index.is_empty_prefix() => return Err(OpenError::Empty(location.clone())),
            _ => {}
        }
        if options.verify == Verify::Require && !is_sealed {
            return Err(OpenError::Unverifiable(location.clone()));
        }
        let hidden = match is_sealed {
            true => Vec::new(),
            false => quick.list_all(&format!("{}{HIDDEN_DIR}/", location.prefix)).await?,
        };
        let peers = Peers::new(store.clone(), location);
        let (ledger, inherited) = match options.access {
            Access::Ro => (None, Vec::new()),
            _ => Ledger::open(&store, location, options, &cache, &peers)
                .await
                .map(|(it, left)| (Some(it), left))?,
        };
        peers.take_stock(hidden.clone()).await?;
        let fs = Arc::new(Self {
            location: location.clone(),
            options: options.clone(),
            connection: store.connection(),
            reader: Reader::new(index.clone(), store, cache, location, options),
            is_index_only: ledger.is_none() && peers.incomplete_dirs().is_empty(),
            tree: Arc::new(Mutex::new(Tree::new(index.clone(), options))),
            index,
            peers,
            ledger,
            handles: Mutex::default(),
            dir_handles: Mutex::default(),
            next_handle: 1.into(),
            drafts: Mutex::default(),
            kernel: Default::default(),
            fast_path: Default::default(),
            outage_until: Mutex::default(),
        });
        fs.load_times(&hidden, &inherited).await;
        inherited.into_iter().for_each(|change| fs.show(change));
        fs.hide_incomplete().await?;
        if let Some(ledger) = &fs.ledger {
            ledger.start();
            ledger.spawn(fs.clone().tend_drafts());
            ledger.spawn(fs.clone().save_times_often());
        }
        Ok(fs)
    }

    /// Puts a change that an earlier mount still owed into the tree.
    fn show(&self, Inherited { path, kind, blob, mtime }: Inherited) {
        if split(&path).0 == HIDDEN_DIR {
            return;
        }
        let tree = &mut *self.tree.lock();
        let present = tree.node_at(&path).map(|node| node.kind);
        match blob {
            // A name that changed its kind has a delete beside its put.
            None if present.is_some_and(|present| present != kind) => {}
            None => tree.hide(&path),
            Some(_) if kind == Kind::Dir => drop(tree.dir_node(&path)),
            Some(blob) => {
                let state = NodeState::closed(&path, kind, blob, mtime, tree.default_owner(kind));
                let node = tree.add(kind, state);
                tree.dir_node(split(&path).0);
                tree.place(&path, node);
            }
        }
    }
}

/// `close` can't report a refused upload, so the mount must.
async fn check_writable(store: &Store, location: &Location) -> Result<(), OpenError> {
    let key = format!("{}{HIDDEN_DIR}/probe-{:016x}", location.prefix, fastrand::u64(..));
    match store.put(&key, Bytes::new(), &PutOptions::default()).await {
        Err(error @ StoreError::Denied { .. }) => return Err(OpenError::Unwritable(location.clone(), error)),
        result => result?,
    };
    if let Err(error) = store.delete(&key).await {
        tracing::warn!("renames and deletes in {location} will not reach the store: {error}");
    }
    Ok(())
}
