//! Reading the notes of other writers, and revoking those of lost ones.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use bytes::Bytes;
use futures_util::future::try_join_all;
use parking_lot::Mutex;

use super::note::{Note, Revoked, notes_dir};
use super::roster::{Claims, Roster, Seen, Wait};
use super::{BEAT, SILENCE};
use crate::config::Location;
use crate::origin::{Condition, Fence, Listed, Origin, Sink, StoreError};
use crate::write::core::World;
use crate::write::plan::Gate;
use crate::write::report::LostWriter;
use crate::write::succession::Takeover;

const POLL: Duration = Duration::from_millis(250);
const MOST_NOTE_BYTES: u64 = 16 << 20;
/// After an outage every note is old. A writer that is alive renews its own within this.
const SECOND_CHANCE: Duration = Duration::from_secs(4);

type Result<T = ()> = std::result::Result<T, StoreError>;

pub struct Peers {
    store: Arc<dyn Origin>,
    prefix: String,
    /// How the keys of our own notes begin.
    own: Mutex<Option<String>>,
    roster: Mutex<Roster>,
    /// When the last reading began. Readers queue here, and share a reading that began after they came.
    reading: tokio::sync::Mutex<Option<Instant>>,
    /// The keys of the notes that this mount found lost.
    predecessors: Mutex<Vec<String>>,
    claims: Mutex<Claims>,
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
    pub fn new(store: Arc<dyn Origin>, location: &Location) -> Arc<Self> {
        let (own, roster, reading, predecessors, claims) = Default::default();
        let prefix = format!("{}{}", location.prefix, notes_dir());
        Arc::new(Self { store, prefix, own, roster, reading, predecessors, claims })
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
        Ok(())
    }

    fn seen(&self, key: &str) -> Option<Seen> {
        self.roster.lock().get(key).cloned()
    }

    /// For a new mount: finds out which of the writers in `listing` are lost. One that will write passes its
    /// `sink`, and revokes their leases. Returns whether a writer that we waited for is gone or lost now.
    pub async fn take_stock(&self, listing: &[Listed], sink: Option<&dyn Sink>) -> Result<bool> {
        let began = Instant::now();
        self.take_in(listing, began).await?;
        let is_undecided =
            || self.roster.lock().is_undecided(|note| sink.is_some() || !note.checkpoints.is_empty());
        let has_waited = is_undecided();
        let has_stopped = |it: &Listed| {
            it.key.starts_with(&self.prefix) && self.seen(&it.key).is_none_or(|seen| seen.is_lost)
        };
        let stopped = || has_waited && listing.iter().any(has_stopped);
        let skew = if has_waited { self.store.server_info().await? } else { None };
        let skew = skew.and_then(|server| server.clock_skew_seconds);
        let age = |at: SystemTime| Some(at.elapsed().map_or(0, |age| age.as_secs() as i64) - skew?);
        // By the store's own clock, old notes need less watching.
        let old: Vec<_> =
            listing.iter().filter(|it| age(it.modified) > Some(SILENCE.as_secs() as i64 + 2)).collect();
        loop {
            if sink.is_none() || began.elapsed() >= SECOND_CHANCE {
                old.iter().for_each(|listed| self.roster.lock().declare_lost(&listed.key, &listed.etag));
            }
            if !is_undecided() {
                let Some(sink) = sink else { return Ok(stopped()) };
                let lost: Vec<_> =
                    self.roster.lock().lost().map(|(key, seen)| (key.clone(), seen.clone())).collect();
                let revoke = lost.iter().map(|(key, seen)| self.revoke(sink, key, seen, Revoked::Mounted));
                if try_join_all(revoke).await?.into_iter().all(|is_done| is_done) {
                    *self.predecessors.lock() = self.roster.lock().predecessors();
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
        // A delete takes no condition, so the holder is first shut out by a write.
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

    /// Says whether this mount shows a lost writer's directory as incomplete.
    pub fn set_hidden(&self, dir: &str, is_hidden: bool) {
        self.claims.lock().insert(dir.to_owned(), is_hidden);
    }

    /// Shuts out the writers that were lost when we mounted, and strikes off their notes the directories that
    /// we don't hide.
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

    /// The directories that lost writers left half uploaded, unless they hold the marker that comes with each.
    pub fn incomplete_dirs(&self) -> Vec<(String, Option<String>)> {
        self.roster.lock().incomplete()
    }

    /// The directories that any other writer, lost or not, has not finished.
    pub fn unfinished_dirs(&self) -> BTreeSet<String> {
        self.roster.lock().unfinished()
    }

    /// Tells `world` where files of other nodes are missing, if there has been a reading since `readings`.
    pub(in crate::write) fn update(&self, world: &mut World, readings: &mut u64) {
        let roster = &mut *self.roster.lock();
        world.abandoned = roster.take_abandoned();
        if std::mem::replace(readings, roster.readings()) != *readings {
            world.others = roster.others();
        }
    }

    /// Returns once the store has each `wanted` path that another writer had closed by now, unless it will
    /// not come. `wanted` also gets `dir/`, for any file in `dir`.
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
