//! Takes an archive's table from the cheapest place that has it: this machine, the revision, the shared tier, a scan.

use std::fs::File;
use std::io::{self, Seek, Write};
use std::path::PathBuf;
use std::sync::{Arc, Once};
use std::time::Duration;

use tokio::sync::OnceCell;

use super::{Bytes, ReadFiles, graft, scan, table};
use crate::cache::{Parcel, SharedTier};
use crate::config::{Location, Options};
use crate::index::error::{IndexError, Result, blocking};
use crate::index::{NodeId, shelf};
use crate::manifest::{self, ArchiveTable, Digest};
use crate::origin::{ObjectRef, Origin};

const READ_BYTES: usize = 256 << 10;
const MOST_KEPT: usize = 100_000;
const SHARED_LIFETIME: Duration = Duration::from_secs(7 * 24 * 60 * 60);

pub struct Tables {
    origin: Arc<dyn Origin>,
    /// The origin, in the names of tables.
    cache_name: String,
    shared: Option<Arc<SharedTier>>,
    /// Absent without a cache directory.
    dir: Option<PathBuf>,
    pruning: Once,
    /// The revision that is mounted, and its manifest's hash.
    revision: Option<(Location, String)>,
    stored: OnceCell<Vec<ArchiveTable>>,
}

/// Blocking. Rewinds the file too.
fn check(mut file: &File, size: u64) -> io::Result<()> {
    file.rewind()?;
    graft::check(table::read(file, size)?, size)?;
    file.rewind()
}

/// The reader's error if it had one. Otherwise the archive itself is damaged.
pub fn blame(key: &str, error: io::Error) -> IndexError {
    let cause = crate::origin::printable(&error.to_string());
    error.downcast().unwrap_or_else(|_| IndexError::BadArchive { key: key.into(), cause })
}

impl Tables {
    pub fn new(
        origin: Arc<dyn Origin>,
        options: &Options,
        shared: Option<Arc<SharedTier>>,
        dir: Option<PathBuf>,
        revision: Option<(Location, String)>,
    ) -> Self {
        let cache_name = options.cache_name(origin.identity());
        Self { origin, cache_name, shared, dir, pruning: Once::new(), revision, stored: OnceCell::new() }
    }

    /// The table is checked, and open at its start.
    pub async fn get(
        self: &Arc<Self>,
        id: NodeId,
        object: &ObjectRef,
        files: Arc<dyn ReadFiles>,
    ) -> Result<File> {
        let ObjectRef { key, size, etag, sha256, .. } = object.clone();
        let version = format!("{} {key} {size} {:?} {:?}", self.cache_name, etag, sha256.map(hex::encode));
        let name = format!("{:.32}.index", Digest::of(version.as_bytes()).to_string());
        let (tables, own_name) = (self.clone(), name.clone());
        if let Some(kept) = blocking(move || Ok(tables.load(&own_name, size))).await? {
            return Ok(kept);
        }
        let dir = self.dir.as_ref().and_then(|dir| dir.parent());
        let no_room = |error: io::Error| IndexError::Full(error.to_string());
        let file = Arc::new(dir.map_or_else(tempfile::tempfile, tempfile::tempfile_in).map_err(no_room)?);
        let (stored, mut lease) = (self.stored(object).await, None);
        if let (None, Some(tier)) = (&stored, self.shared.as_ref().filter(|tier| tier.is_up()))
            && let Parcel::Missing(granted) = tier.parcel(&format!("archive-1 {version}"), file.clone()).await
        {
            lease = Some(granted);
        }
        let (tables, runtime, filled) = (self.clone(), tokio::runtime::Handle::current(), file.clone());
        let fill = move || {
            let mut file = &*filled;
            file.write_all(&stored.unwrap_or_default()).map_err(no_room)?;
            if check(file, size).is_err() {
                // The zip crate reports a failed read as a damaged archive.
                let mut failure = None;
                let bytes_at = |offset| {
                    let read = runtime.block_on(files.read(id, offset, READ_BYTES));
                    read.map_err(|error| io::Error::other(failure.insert(error).clone()))
                };
                file.set_len(0).and_then(|()| file.rewind()).map_err(no_room)?;
                let scanned = scan::scan(&key, size, bytes_at, Scratch(file)).and_then(|_| check(file, size));
                scanned.map_err(|error| failure.unwrap_or_else(|| blame(&key, error)))?;
            }
            if let Err(cause) = tables.keep(&name, file) {
                tracing::warn!("cannot keep the index of {key}: {cause}");
            }
            file.rewind().and_then(|()| file.try_clone()).map_err(no_room)
        };
        let table = blocking(fill).await?;
        if let Some(lease) = lease {
            lease.publish(file, SHARED_LIFETIME).await;
        }
        Ok(table)
    }

    /// Blocking.
    fn load(&self, name: &str, size: u64) -> Option<File> {
        let file = File::open(self.dir.as_ref()?.join(name)).ok()?;
        _ = file.set_modified(std::time::SystemTime::now());
        check(&file, size).ok().map(|()| file)
    }

    /// Blocking. Nothing is synced, since a table is checked whole before each use.
    fn keep(&self, name: &str, mut table: &File) -> io::Result<()> {
        let Some(dir) = &self.dir else { return Ok(()) };
        std::fs::create_dir_all(dir)?;
        self.pruning.call_once(|| shelf::prune(dir, MOST_KEPT));
        let mut copy = tempfile::NamedTempFile::new_in(dir)?;
        io::copy(&mut table, &mut copy)?;
        Ok(copy.persist(dir.join(name)).map(drop)?)
    }

    /// The table that the manifest names. One that can't be had only costs a scan.
    async fn stored(&self, object: &ObjectRef) -> Option<Bytes> {
        let (location, manifest_sha256) = self.revision.as_ref().filter(|_| !scan::is_zip(&object.key))?;
        let list = async || {
            let head = manifest::probe(&*self.origin, location).await?.and_then(|(head, _)| head);
            let mut tables =
                head.filter(|head| head.sha256.to_string() == *manifest_sha256).unwrap_or_default().archives;
            tables.sort_unstable_by_key(|table| table.archive.0);
            Ok::<_, IndexError>(tables)
        };
        let tables = self.stored.get_or_try_init(list).await.ok()?;
        let table = &tables[tables.binary_search_by_key(&object.sha256?, |table| table.archive.0).ok()?];
        let key = format!("{}{}", location.prefix, table.path());
        let bytes =
            self.origin.read_small(&key, table.size.min(ArchiveTable::MOST_BYTES)).await.ok().flatten();
        let bytes = bytes.map(|(bytes, _)| bytes).filter(|bytes| Digest::of(bytes) == table.sha256);
        if bytes.is_none() {
            tracing::warn!("{key} is missing or damaged, so {} is scanned", object.key);
        }
        bytes
    }
}

/// Tells a full drive from a damaged archive.
struct Scratch<'a>(&'a File);

impl Write for Scratch<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes).map_err(|error| io::Error::other(IndexError::Full(error.to_string())))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
