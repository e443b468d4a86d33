//! Getting a writer: on a new spool, or on one that a dead mount left.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Instant, SystemTime};

use super::blob::Blob;
use super::books::Books;
use super::core::Core;
use super::janitor::Shelf;
use super::journal::salvage::{Salvage, salvage};
use super::journal::{self, Head};
use super::op::{Op, path_of};
use super::recover::{deliver, drain};
use super::report::Recovered;
use super::spool::{Found, Header, Spool, SpoolError, at};
use super::{Peers, Rules, Siblings, Writer};
use crate::cache::Cache;
use crate::config::{Access, Connection, Location, Options, host_name};
use crate::index::Kind;
use crate::origin::{Origin, Sink, StoreError};

#[derive(Debug, thiserror::Error)]
pub enum WriterError {
    #[error(transparent)]
    Spool(#[from] SpoolError),
    #[error(transparent)]
    Store(#[from] StoreError),
}

/// A change that an earlier mount left, which the tree must show.
pub struct Inherited {
    pub path: String,
    pub kind: Kind,
    /// Absent for a delete.
    pub blob: Option<Arc<Blob>>,
    pub mtime: SystemTime,
}

/// What a writer works with.
#[derive(Clone)]
pub struct Setting {
    pub store: Arc<dyn Origin>,
    /// What `recover` needs to find it again.
    pub connection: Connection,
    pub sink: Arc<dyn Sink>,
    pub location: Location,
    pub options: Options,
    /// Absent in `recover`.
    pub cache: Option<Arc<Cache>>,
    pub peers: Arc<Peers>,
    pub siblings: Arc<Siblings>,
}

impl Setting {
    pub(super) fn shelf(&self) -> Option<Shelf> {
        let (cache, identity) = (self.cache.clone()?, self.options.cache_name(self.store.identity()));
        Some(Shelf { group: cache.group(&identity, &self.location), cache, store_identity: identity.into() })
    }

    fn header(&self) -> Header {
        let Self { store, location, options, .. } = self;
        Header {
            scheme: location.scheme,
            bucket: location.bucket.clone(),
            prefix: location.prefix.clone(),
            store_identity: store.identity().to_owned(),
            overlay: options.access == Access::Overlay,
            connection: self.connection.clone(),
            storage_class: options.storage_class.clone(),
            sse: options.sse.clone(),
            sse_kms_key: options.sse_kms_key.clone(),
            upload_checksum: options.upload_checksum,
            writers: options.writers,
        }
    }
}

/// Takes over the spool that a dead mount of the same tree left, or makes one. The last value says whether
/// anything was delivered meanwhile.
pub async fn open(setting: Setting) -> Result<(Arc<Writer>, Vec<Inherited>, bool), WriterError> {
    let (header, options) = (setting.header(), &setting.options);
    let mut abandoned = Vec::new();
    for found in Spool::find(&options.spool_dir, |found| found.is_same_tree(&header))? {
        match found {
            Found::Abandoned(spool, header) => abandoned.push((spool, header)),
            Found::Unusable(error) => tracing::warn!("{error}"),
            Found::InUse => {}
        }
    }
    let newest = abandoned.pop().map(|(spool, _)| spool);
    // Deliver these now. A later `recover` of them could overwrite what this mount writes.
    let mut earlier = Recovered::default();
    for (spool, header) in abandoned.into_iter().filter(|_| !header.overlay) {
        deliver(spool, &header, options, &mut earlier).await?;
    }
    let mut inherited = None;
    if let Some(spool) = newest {
        spool.write_header(&header)?;
        inherited = Some(load(spool, setting.clone(), false).await?);
    }
    // That spool's writer was replaced by another node, so it may only finish what is safe. This mount gets a new
    // spool.
    if let Some(replaced) = inherited.take_if(|writer| writer.books.read(Core::is_revoked)) {
        drain(&replaced, &mut earlier).await;
    }
    earlier.errors.iter().for_each(|error| tracing::warn!("{error}"));
    let writer = match inherited {
        Some(writer) => writer,
        None => {
            let spool = Spool::create(&options.spool_dir)?;
            spool.write_header(&header)?;
            load(spool, setting.clone(), true).await?
        }
    };
    writer.debts.aside.inherit(earlier.set_aside);
    let inherit = |op: &Op| {
        let (path, kind) = path_of(&op.key);
        (
            op.seq,
            Inherited { path: path.to_owned(), kind, blob: op.blob.as_deref().cloned(), mtime: op.mtime },
        )
    };
    let changes: BTreeMap<_, _> = writer.books.read(|core| core.plan().ops().map(inherit).collect());
    Ok((Arc::new(writer), changes.into_values().collect(), earlier.delivered > 0))
}

/// Reads the spool, and finds out whether its writer has been replaced.
pub(super) async fn load(spool: Arc<Spool>, setting: Setting, is_new: bool) -> Result<Writer, WriterError> {
    let dir = spool.dir().to_owned();
    setting.peers.set_own_id(&spool.id());
    let build = move || {
        let (rules, now) = (Rules::new(&setting.location.prefix, &setting.options), setting.siblings.started);
        let replayed = journal::read(spool.dir())?;
        let Salvage { ops, lost, aside, files } =
            salvage(&spool, &replayed, &rules, setting.cache.is_none(), now)?;
        let mut core = Core::new(rules, host_name(), Head { epoch: spool.epoch(), ..Head::default() });
        if !is_new {
            core.restore(&replayed, ops, &lost, now);
        }
        let books = Books::open(spool, core, &replayed)?;
        drop(files);
        Ok(Writer::new(books, aside, setting))
    };
    let built = tokio::task::spawn_blocking(build).await.map_err(std::io::Error::from).flatten();
    let writer = built.map_err(at(&dir))?;
    let next =
        |core: &mut Core| core.is_unsure(Instant::now()).then(|| core.errand(Instant::now())).flatten();
    while let Some(errand) = writer.books.edit_quietly(next) {
        writer.renewer.run(errand).await?;
    }
    if !is_new && writer.rules().has_peers {
        writer.renewer.clear_supplements().await?;
    }
    writer.debts.aside.collect(&writer.books).await.map_err(at(&dir))?;
    Ok(writer)
}
