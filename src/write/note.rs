//! Our note in the bucket: it tells other mounts what this one owes, and outlives the node.
//!
//! - It exists only while something that it would list is owed, and is rewritten every second then.
//! - Nothing is uploaded into a checkpoint directory until the stored note lists that directory.
//! - What we count on the note to list shrinks before a write, and grows after it.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::op::{Class, Phase, Seq, key_of, path_of};
use super::record::Record;
use super::spool::Spool;
use super::{Ledger, State};
use crate::config::Writers;
use crate::index::Kind;
use crate::path::split;
use crate::store::{HIDDEN_DIR, StoreError};

pub(super) const FORMAT: u64 = 1;
pub(super) const BEAT: Duration = Duration::from_secs(1);
/// A checkpoint directory stays listed this long after its last upload, in case the save is only pausing.
const LINGER: Duration = Duration::from_secs(5);
/// Beyond this many files, the note lists their directories instead.
const MOST_FILES: usize = 256;

pub fn notes_dir() -> String {
    format!("{HIDDEN_DIR}/owed/")
}

pub(super) fn note_path(spool: &Spool) -> String {
    format!("{}{}.json", notes_dir(), spool.id())
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Note {
    pub format: u64,
    pub host: String,
    /// Rises with every write.
    pub beat: u64,
    /// The writer's last change when the note was composed.
    pub clock: Seq,
    /// Directories that match `checkpoint_dirs` and are not whole in the store.
    pub checkpoints: BTreeSet<String>,
    /// Only with `writers=many`.
    pub files: Vec<OwedFile>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct OwedFile {
    /// With a trailing `/`, any file directly in that directory.
    pub path: String,
    /// When it was closed; absent while it is open.
    pub closed: Option<Seq>,
    pub marker: bool,
}

impl Note {
    pub fn is_empty(&self) -> bool {
        self.checkpoints.is_empty() && self.files.is_empty()
    }
}

#[derive(Default)]
pub struct NoteState {
    dirs: BTreeSet<String>,
    paths: HashSet<String>,
    lingering: BTreeMap<String, Instant>,
    may_exist: bool,
    beat: u64,
    /// A note composed after ticket `n` was drawn, with nothing lingering, makes `fresh` at least `n`.
    tickets: u64,
    fresh: u64,
}

impl NoteState {
    /// For a spool whose earlier daemon may have left a note.
    pub fn inherited(beat: u64) -> Self {
        Self { may_exist: true, beat, ..Self::default() }
    }

    pub fn lists(&self, dir: &str) -> bool {
        self.dirs.contains(dir)
    }

    pub fn listed_dirs(&self) -> BTreeSet<String> {
        self.dirs.clone()
    }

    pub fn is_absent(&self) -> bool {
        !self.may_exist
    }

    pub fn is_fresh(&self, ticket: u64) -> bool {
        self.is_absent() || self.fresh >= ticket
    }

    fn lists_file(&self, path: &str) -> bool {
        self.paths.contains(path) || self.paths.contains(&format!("{}/", split(path).0))
    }
}

impl Ledger {
    fn is_shared(&self, path: &str) -> bool {
        self.uploads()
            && self.options.writers == Writers::Many
            && split(path).0 != HIDDEN_DIR
            && !self.is_live(path)
    }

    pub(super) fn want_noted(&self, state: &State, key: &str) {
        let path = path_of(key).0;
        if self.checkpoint_of(key).is_some_and(|dir| !state.note.lists(dir))
            || self.is_shared(path) && !state.note.lists_file(path)
        {
            self.note_work.notify_one();
        }
    }

    pub(super) fn want_fresh_note(&self, state: &mut State) -> u64 {
        state.note.tickets += 1;
        self.note_work.notify_one();
        state.note.tickets
    }

    pub(super) async fn fresh_note(&self) {
        let ticket = self.want_fresh_note(&mut self.state.lock());
        self.until(|state| state.note.is_fresh(ticket)).await;
    }

    /// With `writers=many`, returns once other nodes can tell that we owe `path`, or no longer do.
    pub async fn announce(&self, path: &str) -> Result<(), String> {
        if !self.is_shared(path) {
            return Ok(());
        }
        let is_owed = |state: &State| {
            let is_put = |kind| state.queue.get(&key_of(path, kind)).is_some_and(|op| op.blob.is_some());
            is_put(Kind::File)
                || is_put(Kind::Symlink)
                || state.drafts.values().any(|draft| draft.path == path)
        };
        self.until_noted(|state| state.note.lists_file(path) || !is_owed(state)).await
    }

    /// Makes a lost writer's checkpoint directory ours: our note lists it, and then theirs no longer does.
    pub async fn take_over(&self, dir: &str) -> Result<(), String> {
        self.until_noted(|state| {
            state.note.lingering.insert(dir.to_owned(), Instant::now() + LINGER);
            self.note_work.notify_one();
            state.note.lists(dir)
        })
        .await?;
        self.peers.strike(dir).await.map_err(|error| error.to_string())
    }

    async fn until_noted(&self, mut is_noted: impl FnMut(&mut State) -> bool) -> Result<(), String> {
        let (began, mut failure) = (Instant::now(), None);
        self.until(|state| {
            let is_noted = is_noted(state);
            failure = state.stall.clone().filter(|stall| stall.at >= began && !is_noted);
            is_noted || failure.is_some()
        })
        .await;
        failure.map_or(Ok(()), |failure| Err(failure.cause))
    }

    async fn until(&self, mut is_done: impl FnMut(&mut State) -> bool) {
        loop {
            let progress = self.progress.notified();
            if is_done(&mut self.state.lock()) {
                return;
            }
            progress.await;
        }
    }

    pub(super) async fn keep_note(self: Arc<Self>) {
        loop {
            match self.write_note().await {
                Ok(()) => self.progress.notify_waiters(),
                Err(error) => {
                    self.stall(&error);
                    tokio::time::sleep(BEAT).await;
                }
            }
            self.work.notify_one();
            if self.state.lock().note.is_absent() {
                self.note_work.notified().await;
            } else {
                let _ = tokio::time::timeout(BEAT, self.note_work.notified()).await;
            }
        }
    }

    pub(super) async fn write_note(self: &Arc<Self>) -> Result<(), StoreError> {
        let (note, ticket, shrank) = {
            let state = &mut *self.state.lock();
            let note = self.compose(state);
            let listed = state.note.dirs.len();
            state.note.dirs.retain(|dir| note.checkpoints.contains(dir));
            state.note.paths.retain(|path| note.files.iter().any(|file| file.path == *path));
            let shrank = state.note.dirs.len() < listed;
            self.commit(state, shrank.then(|| Record::Noted(state.note.dirs.clone())).into_iter().collect());
            if note.is_empty() && state.note.is_absent() {
                state.note.fresh = state.note.tickets;
                return Ok(());
            }
            state.note.may_exist = true;
            (note, state.note.tickets, shrank)
        };
        if shrank {
            // Recovery takes a directory that the journal lists and the note doesn't for taken over.
            let _ = self.blocking(|ledger| ledger.journal.sync()).await;
        }
        super::peers::store_note(&self.store, &self.whole_key(&note_path(&self.spool)), &note).await?;
        let state = &mut *self.state.lock();
        let grew = state.note.dirs != note.checkpoints;
        self.commit(state, grew.then(|| Record::Noted(note.checkpoints.clone())).into_iter().collect());
        (state.note.may_exist, state.note.fresh, state.stall) = (!note.is_empty(), ticket, None);
        state.note.paths = note.files.into_iter().map(|file| file.path).collect();
        state.note.dirs = note.checkpoints;
        Ok(())
    }

    fn compose(&self, state: &mut State) -> Note {
        let now = Instant::now();
        let is_part = |path: &&str| !self.is_live(path);
        let open = state.drafts.values().map(|draft| draft.path.as_str()).filter(is_part);
        let closed = state.queue.ops().filter(|op| op.is_checkpoint_part()).map(|op| &*op.key);
        let busy: BTreeSet<_> = open.chain(closed).filter_map(|key| self.checkpoint_of(key)).collect();
        let may_linger = state.note.fresh == state.note.tickets;
        state.note.lingering.retain(|_, until| may_linger && *until > now);
        state.note.lingering.extend(busy.into_iter().map(|dir| (dir.to_owned(), now + LINGER)));
        state.note.beat += 1;
        Note {
            format: FORMAT,
            host: self.peers.own_host().to_owned(),
            beat: state.note.beat,
            clock: state.last_seq,
            checkpoints: state.note.lingering.keys().cloned().collect(),
            files: self.owed_files(state),
        }
    }

    fn owed_files(&self, state: &State) -> Vec<OwedFile> {
        let open = state.drafts.values().map(|draft| (draft.path.as_str(), draft.flushed, false));
        let ops = state
            .queue
            .ops()
            .filter(|op| op.blob.is_some() && !matches!(op.class, Class::Snapshot | Class::Kept));
        let closed = ops.map(|op| (op.path(), Some(op.first), op.phase() == Phase::Markers));
        let files: Vec<_> = match self.options.writers {
            Writers::One => return Vec::new(),
            Writers::Many => open.filter(|(path, ..)| self.is_shared(path)).chain(closed).collect(),
        };
        let mut oldest = BTreeMap::new();
        for &(path, closed, marker) in &files {
            let path = if files.len() > MOST_FILES { format!("{}/", split(path).0) } else { path.to_owned() };
            let seq = oldest.entry((path, closed.is_some(), marker)).or_insert(closed);
            *seq = closed.min(*seq);
        }
        oldest.into_iter().map(|((path, _, marker), closed)| OwedFile { path, closed, marker }).collect()
    }
}
