//! Other writers of the same prefix, as their notes show them.
//!
//! A writer is lost when its note has not changed for [`SILENCE`]. No two nodes' clocks are compared.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use futures_util::future::try_join_all;
use parking_lot::Mutex;

use super::note::{BEAT, FORMAT, Note, OwedFile, notes_dir};
use super::op::Seq;
use super::report::LostWriter;
use crate::config::{Location, host_name};
use crate::path::{is_within, split};
use crate::store::{Listed, PutOptions, Store, StoreError};

const SILENCE: Duration = Duration::from_secs(10);
const POLL: Duration = Duration::from_millis(250);
const MOST_NOTE_BYTES: u64 = 16 << 20;

#[derive(Clone)]
struct Seen {
    note: Arc<Note>,
    etag: String,
    /// When we saw it change, or first saw it.
    changed: Instant,
    is_lost: bool,
    has_beaten: bool,
}

pub struct Peers {
    store: Store,
    prefix: String,
    host: String,
    own_key: Mutex<Option<String>>,
    /// By whole key.
    seen: Mutex<BTreeMap<String, Seen>>,
    /// When the last reading began. Readers queue here, and share a reading that began after they came.
    reading: tokio::sync::Mutex<Option<Instant>>,
}

/// Writes a note, or deletes it if it lists nothing.
pub(super) async fn store_note(store: &Store, key: &str, note: &Note) -> Result<(), StoreError> {
    if note.is_empty() {
        return store.delete(key).await;
    }
    let body = serde_json::to_vec(note).unwrap_or_default();
    store.put(key, body.into(), &PutOptions::default()).await.map(drop)
}

pub(super) async fn load_note(store: &Store, key: &str) -> Result<Option<(Note, Listed)>, StoreError> {
    let Some((body, listed)) = store.get_small(key, MOST_NOTE_BYTES).await? else { return Ok(None) };
    let note = serde_json::from_slice::<Note>(&body).ok().filter(|note| note.format == FORMAT);
    if note.is_none() {
        tracing::warn!("{key} is not a writer's note that this warmfs can read; ignoring it");
    }
    Ok(Some((note.unwrap_or_default(), listed)))
}

impl Peers {
    pub fn new(store: Store, location: &Location) -> Arc<Self> {
        let prefix = format!("{}{}", location.prefix, notes_dir());
        Arc::new(Self {
            store,
            prefix,
            host: host_name(),
            own_key: None.into(),
            seen: Mutex::default(),
            reading: None.into(),
        })
    }

    pub(super) fn own_host(&self) -> &str {
        &self.host
    }

    pub(super) fn set_own_key(&self, key: String) {
        *self.own_key.lock() = Some(key);
    }

    /// Brings what we know of the notes up to date.
    pub async fn read(&self) -> Result<(), StoreError> {
        let came = Instant::now();
        let mut last = self.reading.lock().await;
        if last.is_some_and(|began| began >= came) {
            return Ok(());
        }
        let began = Instant::now();
        self.take_in(self.store.list_all(&self.prefix).await?, began).await?;
        *last = Some(began);
        Ok(())
    }

    async fn take_in(&self, listing: Vec<Listed>, began: Instant) -> Result<(), StoreError> {
        let (known, own_key) = (self.seen.lock().clone(), self.own_key.lock().clone());
        let others = listing
            .into_iter()
            .filter(|it| it.key.starts_with(&self.prefix) && Some(&it.key) != own_key.as_ref());
        let look = |listed: Listed| {
            let known = known.get(&listed.key).cloned();
            async move {
                if let Some(seen) = known.clone().filter(|seen| seen.etag == listed.etag) {
                    let is_lost = seen.is_lost || began.saturating_duration_since(seen.changed) > SILENCE;
                    return Ok(Some((listed.key, Seen { is_lost, ..seen })));
                }
                let Some((note, got)) = load_note(&self.store, &listed.key).await? else { return Ok(None) };
                let (note, etag, changed) = (Arc::new(note), got.etag, Instant::now());
                // Another mount that strikes a directory off a note changes it too, but not its beat.
                let seen = match known {
                    Some(seen) if seen.note.beat == note.beat => Seen { note, etag, ..seen },
                    known => Seen { note, etag, changed, is_lost: false, has_beaten: known.is_some() },
                };
                Ok::<_, StoreError>(Some((listed.key, seen)))
            }
        };
        let seen = try_join_all(others.map(look)).await?;
        *self.seen.lock() = seen.into_iter().flatten().collect();
        Ok(())
    }

    /// For a new mount: finds out which of the writers in `listing` that owe a checkpoint are lost.
    pub async fn take_stock(&self, listing: Vec<Listed>) -> Result<(), StoreError> {
        self.take_in(listing.clone(), Instant::now()).await?;
        let is_undecided =
            |seen: &Seen| !seen.note.checkpoints.is_empty() && !seen.is_lost && !seen.has_beaten;
        if self.seen.lock().values().any(is_undecided)
            && let Some(skew) = self.store.server_info().await?.clock_skew_seconds
        {
            // By the store's own clock, old notes need no watching.
            let age = |at: SystemTime| at.elapsed().map_or(0, |age| age.as_secs() as i64) - skew;
            for listed in listing.iter().filter(|listed| age(listed.modified) > SILENCE.as_secs() as i64 + 2)
            {
                self.seen
                    .lock()
                    .entry(listed.key.clone())
                    .and_modify(|seen| seen.is_lost = seen.etag == listed.etag);
            }
        }
        while self.seen.lock().values().any(is_undecided) {
            tokio::time::sleep(BEAT / 2).await;
            self.read().await?;
        }
        Ok(())
    }

    /// As of the last reading.
    pub fn lost(&self) -> Vec<LostWriter> {
        let describe = |(key, seen): (&String, &Seen)| {
            let files = seen.note.files.iter().map(|file| split(&file.path).0);
            let outside = files.filter(|dir| !seen.note.checkpoints.iter().any(|it| is_within(dir, it)));
            let dirs: BTreeSet<_> =
                outside.map(str::to_owned).chain(seen.note.checkpoints.iter().cloned()).collect();
            LostWriter { host: seen.note.host.clone(), note: key.clone(), dirs: dirs.into_iter().collect() }
        };
        self.seen
            .lock()
            .iter()
            .filter(|(_, seen)| seen.is_lost && !seen.note.is_empty())
            .map(describe)
            .collect()
    }

    /// The checkpoint directories that lost writers left half uploaded.
    pub fn incomplete_dirs(&self) -> BTreeSet<String> {
        let seen = self.seen.lock();
        seen.values()
            .filter(|seen| seen.is_lost)
            .flat_map(|seen| seen.note.checkpoints.iter().cloned())
            .collect()
    }

    /// The checkpoint directories that any other writer, lost or not, has not finished.
    pub fn unfinished_dirs(&self) -> BTreeSet<String> {
        self.seen.lock().values().flat_map(|seen| seen.note.checkpoints.iter().cloned()).collect()
    }

    /// Removes `dir` from the notes of lost writers.
    pub(super) async fn strike(&self, dir: &str) -> Result<(), StoreError> {
        self.read().await?;
        let seen = self.seen.lock().clone();
        for (key, seen) in seen.iter().filter(|(_, seen)| seen.is_lost && seen.note.checkpoints.contains(dir))
        {
            let mut note = Note::clone(&seen.note);
            note.checkpoints.remove(dir);
            note.files.retain(|file| !is_within(&file.path, dir));
            store_note(&self.store, key, &note).await?;
        }
        self.read().await
    }

    /// Returns once the store has each `wanted` path that another writer had closed by now, unless that
    /// writer is lost. `wanted` also gets `dir/`, for any file in `dir`.
    pub async fn wait_for(
        &self,
        wanted: impl Fn(&str) -> bool,
        with_markers: bool,
    ) -> Result<(), StoreError> {
        enum Awaited {
            /// A note with this beat was composed after we came; an earlier one may call a closed file open.
            Beat(u64),
            Clock(Seq),
        }
        let matters = |file: &&OwedFile| (with_markers || !file.marker) && wanted(&file.path);
        self.read().await?;
        let first =
            |(key, seen): (&String, &Seen)| (key.clone(), Awaited::Beat(seen.note.beat.saturating_add(2)));
        let mut awaited: BTreeMap<_, _> = self.seen.lock().iter().map(first).collect();
        loop {
            awaited.retain(|key, awaited| {
                let Some(Seen { note, is_lost: false, .. }) = self.seen.lock().get(key).cloned() else {
                    return false;
                };
                if matches!(*awaited, Awaited::Beat(beat) if note.beat >= beat) {
                    *awaited = Awaited::Clock(note.clock);
                }
                note.files.iter().filter(matters).any(|file| match *awaited {
                    Awaited::Beat(_) => true,
                    Awaited::Clock(clock) => file.closed.is_some_and(|closed| closed <= clock),
                })
            });
            if awaited.is_empty() {
                return Ok(());
            }
            tokio::time::sleep(POLL).await;
            self.read().await?;
        }
    }
}
