//! Reading the notes of other writers, and revoking those of lost ones.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use bytes::Bytes;
use futures_util::future::try_join_all;
use parking_lot::Mutex;

use super::note::{Note, Revoked, notes_dir};
use super::roster::{Claims, Holder, Roster, SavedRoster, Seen, Wait};
use super::{BEAT, SILENCE};
use crate::config::Location;
use crate::handover::{Handover, Table, Tag};
use crate::origin::{Condition, Fence, Listed, Origin, Sink, StoreError};
use crate::write::core::World;
use crate::write::plan::Gate;
use crate::write::report::LostWriter;
use crate::write::succession::Takeover;

const POLL: Duration = Duration::from_millis(250);
const MOST_NOTE_BYTES: u64 = 16 << 20;
/// After an outage of the store every note looks old. A live writer renews its note within this time.
const SECOND_CHANCE: Duration = Duration::from_secs(4);

/// The roster, the predecessors' keys and the claims.
const PEERS: Table<(), (SavedRoster, Vec<String>, Claims)> = Table::new(Tag::Peers);

type Result<T = ()> = std::result::Result<T, StoreError>;

pub struct Peers {
    store: Arc<dyn Origin>,
    prefix: String,
    /// How the keys of our own notes begin.
    own: Mutex<Option<String>>,
    roster: Mutex<Roster>,
    /// When the last read of the notes began. Callers queue on this lock, and share any read that began after they
    /// arrived.
    reading: tokio::sync::Mutex<Option<Instant>>,
    /// The keys of the notes that this mount found lost.
    predecessors: Mutex<Vec<String>>,
    claims: Mutex<Claims>,
    handover: Handover,
}

/// The note's ETag, and the note unless it was emptied or can't be read.
pub(super) async fn load(store: &dyn Origin, key: &str) -> Result<Option<(String, Option<Note>)>> {
    let Some((body, listed)) = store.read_small(key, MOST_NOTE_BYTES).await? else { return Ok(None) };
    let note = Note::decode(&body);
    if note.is_none() && !body.is_empty() {
        tracing::warn!("{key} is not a writer's note that this warmfs can read; ignoring it");
    }
    Ok(Some((listed.etag, note)))
}

/// Deletes a note, or empties it where the credentials may only put. Returns the ETag of what is left.
pub(super) async fn remove(sink: &dyn Sink, key: &str) -> Result<Option<String>> {
    let fence = Fence::on(Condition::None);
    match sink.delete(key, &fence).await {
        Err(StoreError::Denied { .. } | StoreError::Refused { .. }) => {
            tokio::time::sleep(BEAT).await;
            Ok(Some(sink.put(key, Bytes::new(), &fence).await?.etag.unwrap_or_default()))
        }
        deleted => deleted.map(|()| None),
    }
}

impl Peers {
    pub fn new(store: Arc<dyn Origin>, location: &Location, handover: &Handover) -> Arc<Self> {
        let (own, roster, reading, predecessors, claims) = Default::default();
        let prefix = format!("{}{}", location.prefix, notes_dir());
        Arc::new(Self {
            store,
            prefix,
            own,
            roster,
            reading,
            predecessors,
            claims,
            handover: handover.clone(),
        })
    }

    /// In place of [`Self::take_stock`], for a server that takes over.
    pub fn resume(&self) -> std::io::Result<()> {
        let (roster, predecessors, claims) = self.handover.take_one(PEERS)?.unwrap_or_default();
        *self.roster.lock() = Roster::resume(roster, Instant::now());
        *self.predecessors.lock() = predecessors;
        *self.claims.lock() = claims;
        Ok(())
    }

    fn record(&self) {
        self.handover.record(|batch| {
            let (roster, predecessors) = (self.roster.lock(), self.predecessors.lock().clone());
            batch.put(PEERS, &(), &(roster.saved(&predecessors), predecessors, self.claims.lock().clone()));
        });
    }

    pub(in crate::write) fn set_own_id(&self, id: &str) {
        *self.own.lock() = Some(format!("{}{id}", self.prefix));
    }

    /// Brings what we know of the notes up to date.
    pub async fn read(&self) -> Result {
        let came = Instant::now();
        let mut last = self.reading.lock().await;
        if last.is_some_and(|began| began >= came) {
            return Ok(());
        }
        let began = Instant::now();
        self.take_in(&self.store.list_all(&self.prefix).await?, began).await?;
        *last = Some(began);
        Ok(())
    }

    async fn take_in(&self, listing: &[Listed], began: Instant) -> Result {
        let own = self.own.lock().clone();
        let is_own = |key: &str| own.as_ref().is_some_and(|own| key.starts_with(own));
        let others =
            listing.iter().filter(|it| it.key.starts_with(&self.prefix) && it.size > 0 && !is_own(&it.key));
        let look = |listed: &Listed| {
            let (key, known) =
                (listed.key.clone(), self.seen(&listed.key).filter(|it| it.etag == listed.etag));
            async move {
                let found = match known {
                    Some(seen) => Some((seen.etag, seen.note)),
                    None => {
                        load(&*self.store, &key).await?.and_then(|(etag, note)| Some((etag, Arc::new(note?))))
                    }
                };
                Ok::<_, StoreError>(found.map(|(etag, note)| (key, etag, note)))
            }
        };
        let notes = try_join_all(others.map(look)).await?;
        self.roster.lock().observe(notes.into_iter().flatten().collect(), began, Instant::now());
        self.record();
        Ok(())
    }

    fn seen(&self, key: &str) -> Option<Seen> {
        self.roster.lock().get(key).cloned()
    }

    /// For a new mount: finds out which of the writers in `listing` are lost. A writable mount passes its `sink`, and
    /// revokes their leases. Returns whether a writer that we waited for has ended or is lost now.
    pub async fn take_stock(&self, listing: &[Listed], sink: Option<&dyn Sink>) -> Result<bool> {
        self.watch(listing, sink, sink.is_some()).await
    }

    /// For a command: every writer in `listing`, once it is known to be alive or lost. Changes nothing.
    pub async fn holders(&self, listing: &[Listed]) -> Result<Vec<Holder>> {
        self.watch(listing, None, true).await?;
        Ok(self.roster.lock().holders())
    }

    /// Revokes a lost writer's lease, and leaves on its note only the directories for which `unfinished` is true.
    /// With none left, the note is deleted. Returns false if the writer has come back.
    pub async fn dismiss(
        &self,
        sink: &dyn Sink,
        key: &str,
        unfinished: impl Fn(&str) -> bool,
    ) -> Result<bool> {
        self.read().await?;
        let Some(seen) = self.seen(key).filter(|seen| seen.is_lost) else { return Ok(false) };
        seen.note.checkpoints.iter().for_each(|dir| self.set_hidden(dir, unfinished(dir)));
        self.revoke(sink, key, &seen, Revoked::Writing).await
    }

    /// Waits until writers prove alive or lost. Without `decides_all`, only those with unfinished checkpoints are
    /// waited for.
    async fn watch(&self, listing: &[Listed], sink: Option<&dyn Sink>, decides_all: bool) -> Result<bool> {
        let began = Instant::now();
        self.take_in(listing, began).await?;
        let is_undecided =
            || self.roster.lock().is_undecided(|note| decides_all || !note.checkpoints.is_empty());
        let has_waited = is_undecided();
        let has_stopped = |it: &Listed| {
            it.key.starts_with(&self.prefix) && self.seen(&it.key).is_none_or(|seen| seen.is_lost)
        };
        let stopped = || has_waited && listing.iter().any(has_stopped);
        let skew = if has_waited { self.store.server_info().await? } else { None };
        let skew = skew.and_then(|server| server.clock_skew_seconds);
        let age = |at: SystemTime| Some(at.elapsed().map_or(0, |age| age.as_secs() as i64) - skew?);
        // A note that is already old by the store's own clock need not be watched for the whole of `SILENCE`.
        let old: Vec<_> =
            listing.iter().filter(|it| age(it.modified) > Some(SILENCE.as_secs() as i64 + 2)).collect();
        loop {
            if !decides_all || began.elapsed() >= SECOND_CHANCE {
                old.iter().for_each(|listed| self.roster.lock().declare_lost(&listed.key, &listed.etag));
            }
            if !is_undecided() {
                self.record();
                let Some(sink) = sink else { return Ok(stopped()) };
                let lost: Vec<_> =
                    self.roster.lock().lost().map(|(key, seen)| (key.clone(), seen.clone())).collect();
                let revoke = lost.iter().map(|(key, seen)| self.revoke(sink, key, seen, Revoked::Mounted));
                if try_join_all(revoke).await?.into_iter().all(|is_done| is_done) {
                    let predecessors = self.roster.lock().predecessors();
                    *self.predecessors.lock() = predecessors;
                    self.record();
                    return Ok(stopped());
                }
            }
            tokio::time::sleep(BEAT / 2).await;
            self.read().await?;
        }
    }

    /// Returns false if the note has changed since it was `seen`.
    async fn revoke(&self, sink: &dyn Sink, key: &str, seen: &Seen, level: Revoked) -> Result<bool> {
        let left = seen.revoked(level, &self.claims.lock());
        // A delete can't be conditional, so the lease is first revoked by a conditional write.
        let revoked =
            left.clone().unwrap_or_else(|| Note { revoked: Some(level), ..Note::clone(&seen.note) });
        if revoked != *seen.note {
            match sink.put(key, revoked.encode(), &Fence::on(Condition::IfMatch(seen.etag.clone()))).await {
                Err(StoreError::Conflict { .. }) => return Ok(false),
                stored => stored?,
            };
        }
        if level == Revoked::Writing {
            let supplements: Vec<_> =
                self.roster.lock().supplements(key).map(|(key, _)| key.clone()).collect();
            let spent = supplements.iter().map(String::as_str).chain(left.is_none().then_some(key));
            try_join_all(spent.map(|key| remove(sink, key))).await?;
        }
        Ok(true)
    }

    pub(in crate::write) fn has_predecessors(&self) -> bool {
        !self.predecessors.lock().is_empty()
    }

    /// Records whether this mount hides a lost writer's directory as incomplete.
    pub fn set_hidden(&self, dir: &str, is_hidden: bool) {
        self.claims.lock().insert(dir.to_owned(), is_hidden);
        self.record();
    }

    /// Revokes the leases of the writers that were lost when we mounted. The directories that we don't hide are
    /// removed from their notes.
    pub(in crate::write) async fn succeed(&self, sink: &dyn Sink) -> Result<Takeover> {
        let predecessors = self.predecessors.lock().clone();
        for key in &predecessors {
            loop {
                self.read().await?;
                let Some(seen) = self.seen(key) else { break };

                if self.revoke(sink, key, &seen, Revoked::Writing).await? {
                    break;
                }
            }
        }
        self.read().await?;
        Ok(self.roster.lock().takeover(&predecessors, &self.claims.lock()))
    }

    /// As of the last reading.
    pub fn lost(&self) -> Vec<LostWriter> {
        let describe = |(key, seen): (&String, &Seen)| LostWriter {
            host: seen.note.host.clone(),
            note: key.clone(),
            dirs: seen.note.dirs().into_iter().collect(),
        };
        self.roster.lock().lost().filter(|(_, seen)| !seen.note.is_empty()).map(describe).collect()
    }

    /// The directories that lost writers left half uploaded, each with a marker that proves it whole if it exists.
    pub fn incomplete_dirs(&self) -> Vec<(String, Option<String>)> {
        self.roster.lock().incomplete()
    }

    /// The directories that any other writer, lost or not, has not finished.
    pub fn unfinished_dirs(&self) -> BTreeSet<String> {
        self.roster.lock().unfinished()
    }

    /// Updates `world` from the other nodes' notes, if they have been read again since `readings`.
    pub(in crate::write) fn update(&self, world: &mut World, readings: &mut u64) {
        let roster = &mut *self.roster.lock();
        world.abandoned = roster.take_abandoned();
        if std::mem::replace(readings, roster.readings()) != *readings {
            world.others = roster.others();
        }
    }

    /// Waits until the store has each `wanted` path that another writer has closed by now, except those that will
    /// never arrive. `wanted` is also asked about `dir/`, which stands for any file in `dir`.
    pub async fn wait_for(&self, wanted: impl Fn(&str) -> bool) -> Result {
        self.wait(|wait, roster| wait.is_over(roster, |file| !file.held && wanted(&file.path))).await
    }

    pub(in crate::write) async fn pass(&self, gate: &Gate) -> Result {
        self.wait(|wait, roster| wait.has_passed(roster, gate)).await
    }

    async fn wait(&self, is_over: impl Fn(&mut Wait, &Roster) -> bool) -> Result {
        self.read().await?;
        let mut wait = Wait::new(&self.roster.lock());
        while !is_over(&mut wait, &self.roster.lock()) {
            tokio::time::sleep(POLL).await;
            self.read().await?;
        }
        Ok(())
    }
}
