//! Taking over a mount from the last server. It sends no request, unless the source is on the Hub.

use std::io;
use std::sync::{Arc, OnceLock};

use serde::{Deserialize, Serialize};

use super::mounted::Mounted;
use super::{Fs, OpenError};
use crate::attributes::Stored;
use crate::cache::Cache;
use crate::config::{Access, Location, Options};
use crate::handover::{Handover, Table, Tag, missing};
use crate::index::{Index, ReadFiles};
use crate::origin::{self, Connected};
use crate::read::Reader;
use crate::write::{self, Peers, Remains, Setting, Siblings};

pub(super) const SOURCE: Table<(), Findings> = Table::new(Tag::Source);

/// What the first server found out about the source.
#[derive(Serialize, Deserialize)]
pub(super) struct Findings {
    /// For an archive, that of its directory.
    pub prefix: String,
    pub commit: Option<String>,
    pub is_index_only: bool,
}

/// A mount whose state has been read, and whose store is still to be reached.
pub struct Resuming {
    source: Findings,
    handover: Handover,
}

impl Resuming {
    pub fn new(handover: &Handover) -> io::Result<Self> {
        let source = handover.take_one(SOURCE)?.ok_or_else(|| missing("source"))?;
        Ok(Self { source, handover: handover.clone() })
    }

    fn reached(&self, location: &Location) -> Location {
        Location { prefix: self.source.prefix.clone(), ..location.clone() }
    }

    /// May be tried again.
    pub async fn connect(&self, location: &Location, options: &Options) -> Result<Connected, OpenError> {
        Ok(origin::connect(&self.reached(location).at_commit(self.source.commit.as_deref()), options).await?)
    }

    /// Starts nothing that changes the store: see [`Fs::start`]. A mount that `is_closed` only answers `status`.
    pub async fn finish(
        self,
        Connected { origin: store, sink, connection }: Connected,
        (location, options): (&Location, &Options),
        cache: Arc<Cache>,
        siblings: &Arc<Siblings>,
        is_closed: bool,
    ) -> Result<Arc<Fs>, OpenError> {
        let handover = &self.handover;
        let index = Index::resume(store.clone(), &self.reached(location), options, cache.shared(), handover)?;
        let peers = Peers::new(store.clone(), location, handover);
        peers.resume()?;
        let reader = Arc::new(Reader::new(index.clone(), store.clone(), cache.clone(), location, options));
        let files: Arc<dyn ReadFiles> = reader.clone();
        index.attach(Arc::downgrade(&files)).await?;
        let (location, options) = (location.clone(), options.clone());
        let (writer, mut remains) = if options.access == Access::Ro || is_closed {
            (None, Remains::of_reader(handover)?)
        } else {
            let setting = Setting {
                store: store.clone(),
                connection: connection.clone(),
                sink: sink.clone(),
                location: location.clone(),
                options: options.clone(),
                cache: Some(cache),
                peers: peers.clone(),
                siblings: siblings.clone(),
            };
            write::resume(setting, handover).map(|(writer, remains)| (Some(writer), remains))?
        };
        let attributes = Stored::new(store.clone(), &location.prefix, handover)?;
        let (handover, kernel, notices) = (handover.clone(), OnceLock::new(), Vec::new());
        let mount = Arc::new(Mounted {
            location,
            options,
            origin: store,
            sink,
            attributes,
            index,
            peers,
            writer,
            kernel,
            handover,
            notices,
        });
        let fs = Arc::new(Fs::new(mount, connection, &self.source, reader));
        if !is_closed {
            fs.fast_paths.resume()?;
            fs.fresh.resume()?;
            fs.dirs.resume()?;
            fs.reads.following.resume()?;
            let drafts = fs.names.tree.lock().resume(&mut remains)?;
            fs.handles.resume()?;
            fs.drafts.resume(drafts, &mut remains)?;
            fs.names.tree.lock().drop_unused();
        }
        Ok(fs)
    }
}
