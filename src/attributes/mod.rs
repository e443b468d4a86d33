//! The attributes that are stored for a prefix: modes, owners and set mtimes. `docs/formats.md` has the format.
//!
//! - They are rows in *segments*, `.warmfs/attributes-ID`. A mount reads them all, so a `stat` needs no request.
//! - A segment never changes, and a writer only adds its own. So no writer can erase another's rows.
//! - Merging writes the new segment before it deletes the old ones. If two nodes merge at once, rows are duplicated,
//!   and none is lost.

mod table;

use std::collections::{BTreeMap, HashSet};
use std::io::{self, Read};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, SystemTime};

use futures_util::{StreamExt, TryStreamExt, stream};
use parking_lot::{Mutex, RwLock, RwLockReadGuard};
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

use self::table::Table;
pub use self::table::{Binding, Name, Row, State};
use crate::handover::{self, Batch, Handover, Tag};
use crate::origin::{Condition, Fence, HIDDEN_DIR, Listed, Origin, Sink, StoreError};

const FORMAT: u64 = 1;
pub const MOST_SEGMENT_ROWS: usize = 1 << 16;
/// The limit applies both before and after decompression.
const MOST_SEGMENT_BYTES: u64 = 16 << 20;
/// With more small segments than this, they are merged.
const MANY_SEGMENTS: usize = 32;
const SEGMENTS_AT_ONCE: usize = 16;
/// How long a row that records a removal is kept. It must outlast every copy of the old row, including one that
/// another node is merging.
const REMOVAL_LIFETIME: Duration = Duration::from_secs(24 * 3600);

const ROWS: handover::Table<u64, State> = handover::Table::new(Tag::Attributes);

#[derive(Serialize, Deserialize)]
struct Segment<R> {
    format: u64,
    rows: R,
}

/// How the paths of segments begin.
pub fn segment_stem() -> String {
    format!("{HIDDEN_DIR}/attributes-")
}

/// A new path, and the bytes for it.
pub fn encode(rows: &[Row]) -> io::Result<(String, Vec<u8>)> {
    let rows: Vec<_> =
        rows.iter().map(|(key, State { at, version, value })| (key, at, version, value)).collect();
    let bytes = zstd::bulk::compress(&serde_json::to_vec(&Segment { format: FORMAT, rows })?, 1)?;
    Ok((format!("{}{:032x}", segment_stem(), fastrand::u128(..)), bytes))
}

pub fn decode(bytes: &[u8]) -> io::Result<Vec<Row>> {
    let mut text = Vec::new();
    zstd::Decoder::new(bytes)?.take(MOST_SEGMENT_BYTES).read_to_end(&mut text)?;
    let format = serde_json::from_slice::<Segment<Option<IgnoredAny>>>(&text)?.format;
    if format != FORMAT {
        return Err(io::Error::other(format!("it has format {format}, which needs a newer warmfs")));
    }
    let rows = serde_json::from_slice::<Segment<Vec<_>>>(&text)?.rows.into_iter();
    Ok(rows.map(|(key, at, version, value)| (key, State { at, version, value })).collect())
}

pub struct Stored {
    origin: Arc<dyn Origin>,
    prefix: String,
    table: RwLock<Table>,
    /// Whether the table has any row. Readers of a mount without attributes then share no lock.
    is_used: AtomicBool,
    /// The segments that are in the table, by key, each with its number of rows. `None` for one that can't be read.
    segments: Mutex<BTreeMap<String, Option<usize>>>,
    handover: Handover,
}

impl Stored {
    /// With the rows that the last server had. Sends no request.
    pub fn new(origin: Arc<dyn Origin>, prefix: &str, handover: &Handover) -> io::Result<Self> {
        let mut table = Table::default();
        handover.take(ROWS)?.into_iter().for_each(|row| _ = table.merge(row));
        let (prefix, handover) = (prefix.into(), handover.clone());
        Ok(Self {
            origin,
            prefix,
            is_used: (!table.is_empty()).into(),
            table: table.into(),
            segments: Mutex::default(),
            handover,
        })
    }

    pub fn is_used(&self) -> bool {
        self.is_used.load(Relaxed)
    }

    pub fn table(&self) -> RwLockReadGuard<'_, Table> {
        self.table.read()
    }

    /// Merges the rows of the segment at `path`, and records the new ones in `batch`. Returns the names that have
    /// changed.
    pub fn add(&self, path: &str, rows: &[Row], batch: &mut Batch) -> Vec<Name> {
        self.segments.lock().insert(format!("{}{path}", self.prefix), Some(rows.len()));
        self.is_used.fetch_or(!rows.is_empty(), Relaxed);
        let (table, is_kept) = (&mut *self.table.write(), self.handover.is_on());
        let merge =
            |row: &Row| table.merge(*row).inspect(|_| _ = is_kept.then(|| batch.put(ROWS, &row.0, &row.1)));
        rows.iter().filter_map(merge).collect()
    }

    /// `None` if the segment is gone, and an inner error if it is damaged.
    async fn fetch(&self, key: &str) -> Result<Option<io::Result<Vec<Row>>>, StoreError> {
        match self.origin.read_small(key, MOST_SEGMENT_BYTES).await {
            Err(error @ StoreError::TooLarge { .. }) => Ok(Some(Err(io::Error::other(error)))),
            found => Ok(found?.map(|(bytes, _)| decode(&bytes))),
        }
    }

    async fn list(&self) -> Result<Vec<Listed>, StoreError> {
        self.origin.list_all(&format!("{}{HIDDEN_DIR}/", self.prefix)).await
    }

    /// Reads the new segments among those `listed`, or else in the store. Adds the names that change to `changed`.
    pub async fn read(
        &self,
        mut listed: Option<Vec<Listed>>,
        mut changed: impl FnMut(Name),
    ) -> Result<(), StoreError> {
        let (stem, mut gone) = (format!("{}{}", self.prefix, segment_stem()), HashSet::new());
        loop {
            let listing = match listed.take() {
                Some(listing) => listing,
                None => self.list().await?,
            };
            let is_new = |key: &String| key.starts_with(&stem) && !self.segments.lock().contains_key(key);
            let keys: Vec<_> =
                listing.into_iter().map(|it| it.key).filter(is_new).filter(|it| !gone.contains(it)).collect();
            let fetch = async |key: String| self.fetch(&key).await.map(|found| (key, found));
            let (mut fetches, gone_before) =
                (stream::iter(keys).map(fetch).buffer_unordered(SEGMENTS_AT_ONCE), gone.len());
            while let Some((key, found)) = fetches.try_next().await? {
                match found {
                    Some(Ok(rows)) => {
                        let mut batch = Batch::default();
                        self.add(&key[self.prefix.len()..], &rows, &mut batch)
                            .into_iter()
                            .for_each(&mut changed);
                        self.handover.commit(&mut batch);
                    }
                    Some(Err(error)) => {
                        tracing::warn!("cannot read {key}, so some files lack their attributes: {error}");
                        self.segments.lock().insert(key, None);
                    }
                    None => _ = gone.insert(key),
                }
            }
            // A segment that has gone was merged into a new one, which the listing may have missed. So list again.
            if gone.len() == gone_before {
                return Ok(());
            }
        }
    }

    pub fn notices(&self) -> Vec<String> {
        let segments = self.segments.lock();
        let unread = segments.iter().filter(|(_, rows)| rows.is_none()).take(3);
        unread.map(|(key, _)| format!("{key} can't be read, so some files lack their attributes")).collect()
    }

    pub fn is_scattered(&self) -> bool {
        self.segments.lock().values().flatten().filter(|rows| is_small(**rows)).count() > MANY_SEGMENTS
    }

    /// Joins the small segments in the store, or all of them once most of their rows are outdated.
    pub async fn merge(&self, sink: &dyn Sink) -> Result<(), StoreError> {
        let listing = self.list().await?;
        let stored: HashSet<_> = listing.iter().map(|listed| listed.key.clone()).collect();
        self.segments.lock().retain(|key, _| stored.contains(key));
        let known = self.segments.lock().clone();
        let horizon = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().saturating_sub(REMOVAL_LIFETIME);
        let matters = |(_, state): &Row| state.value.is_some() || u128::from(state.at) > horizon.as_nanos();
        let is_outdated =
            known.values().flatten().sum::<usize>() > 2 * self.table().rows().filter(matters).count();
        let is_input = |(key, rows): (String, Option<usize>)| (is_outdated || is_small(rows?)).then_some(key);
        let inputs: Vec<_> =
            known.into_iter().filter(|(_, rows)| rows.is_some()).filter_map(is_input).collect();
        if inputs.len() < 2 {
            return Ok(());
        }

        let (mut merged, fence) = (Table::default(), Fence::on(Condition::None));
        let fetch = async |key: String| self.fetch(&key).await;
        let mut fetches = stream::iter(inputs.clone()).map(fetch).buffer_unordered(SEGMENTS_AT_ONCE);
        while let Some(found) = fetches.try_next().await? {
            // Another node is merging.
            let Some(Ok(rows)) = found else { return Ok(()) };
            rows.into_iter().for_each(|row| _ = merged.merge(row));
        }
        let stem = format!("{}{}", self.prefix, segment_stem());
        let has_all = stored.iter().filter(|key| key.starts_with(&stem)).count() == inputs.len();
        let rows: Vec<_> = merged.rows().filter(|row| !has_all || matters(row)).collect();
        for rows in rows.chunks(MOST_SEGMENT_ROWS) {
            let local = |error: io::Error| StoreError::Local { key: stem.clone(), cause: error.to_string() };
            let (key, bytes) =
                encode(rows).map(|(path, bytes)| (format!("{}{path}", self.prefix), bytes)).map_err(local)?;
            sink.put(&key, bytes.into(), &fence).await?;
            self.segments.lock().insert(key, Some(rows.len()));
        }
        let delete = async |key: String| {
            sink.delete(&key, &fence).await.map(|()| _ = self.segments.lock().remove(&key))
        };
        stream::iter(inputs).map(delete).buffer_unordered(SEGMENTS_AT_ONCE).try_collect().await
    }
}

fn is_small(rows: usize) -> bool {
    rows < MOST_SEGMENT_ROWS / 4
}
