//! Directory mtimes that follow write order and are never tied, also across remounts.
//!
//! Trainers prune checkpoints by them, and LIST times can't give that: uploads end in any order, and many
//! stores round to seconds. So the newest directories' times are kept in one object, `.warmfs/mtimes.json`.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use super::Namespace;
use crate::fs::mounted::Mounted;
use crate::handover::{Batch, Handover, Table, Tag};
use crate::origin::{HIDDEN_DIR, Listed};
use crate::path::{is_within, rebase};
use crate::read::{Reader, Target};
use crate::write::{Blob, Inherited, Remains, Residence, Writer, nanos, on_drive};

const FORMAT: u64 = 1;
const MOST_DIRS: usize = 1000;
const MOST_BYTES: u64 = 4 << 20;
/// Python keeps times as floats, which can't tell much less apart.
const LEAST_STEP_NS: u64 = 1000;

const TIMES: Table<String, u64> = Table::new(Tag::Times);
const NOTICED: Table<String, u64> = Table::new(Tag::NoticedTimes);
/// Whether they are dirty and foreign, and the saved blob.
const HEAD: Table<(), (bool, bool, Option<u64>)> = Table::new(Tag::TimesHead);

fn file_path() -> String {
    format!("{HIDDEN_DIR}/mtimes.json")
}

#[derive(Serialize, Deserialize)]
struct Stored {
    format: u64,
    /// Nanoseconds since 1970, by path.
    #[serde(default)]
    dirs: BTreeMap<String, u64>,
}

#[derive(Default)]
pub struct Times {
    dirs: BTreeMap<String, u64>,
    /// The times of directories that others have changed since. They are not stored.
    noticed: BTreeMap<String, u64>,
    latest: u64,
    is_dirty: bool,
    /// The stored object is of a newer format, and not ours to replace.
    is_foreign: bool,
    saved: Option<Arc<Blob>>,
    /// The directories whose times are not yet in the handover. "" stands for the other fields.
    unrecorded: Vec<String>,
}

fn time(nanos: u64) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_nanos(nanos)
}

impl Times {
    pub fn record(&mut self, batch: &mut Batch, handover: &Handover) {
        if !self.unrecorded.is_empty() {
            let saved = self.saved.as_ref().map(|blob| blob.keep(handover));
            batch.put(HEAD, &(), &(self.is_dirty, self.is_foreign, saved));
            std::mem::take(&mut self.unrecorded).iter().for_each(|dir| {
                batch.set(TIMES, dir, self.dirs.get(dir));
                batch.set(NOTICED, dir, self.noticed.get(dir));
            });
        }
    }

    pub fn resume(handover: &Handover, remains: &Remains) -> std::io::Result<Self> {
        let (is_dirty, is_foreign, saved) = handover.take_one(HEAD)?.unwrap_or_default();
        let dirs: BTreeMap<_, _> = handover.take(TIMES)?.into_iter().collect();
        let (latest, saved) = (dirs.values().copied().max(), saved.map(|id| remains.blob(id)).transpose()?);
        let noticed = handover.take(NOTICED)?.into_iter().collect();
        Ok(Self {
            dirs,
            noticed,
            latest: latest.unwrap_or(0),
            is_dirty,
            is_foreign,
            saved,
            unrecorded: Vec::new(),
        })
    }

    /// Returns the time that it had.
    fn set(&mut self, dir: &str, nanos: Option<u64>) -> Option<u64> {
        let old = match nanos {
            Some(nanos) => self.dirs.insert(dir.to_owned(), nanos),
            None => self.dirs.remove(dir),
        };
        self.unrecorded.extend(self.noticed.remove(dir).map(|_| dir.to_owned()));
        if old != nanos {
            self.is_dirty = true;
            self.unrecorded.push(dir.to_owned());
        }
        old
    }

    /// The mtime of a listed directory. `listed` is the index's time, and `set` one that a program has set.
    pub fn of(&self, dir: &str, set: Option<SystemTime>, listed: SystemTime) -> SystemTime {
        let [noticed, own] = [&self.noticed, &self.dirs].map(|times| times.get(dir).copied().map(time));
        noticed.or(set).or(own).unwrap_or(listed)
    }

    /// Advances the mtime of `dir` from `before`, after another client changed it. A checkpoint's advances by the
    /// least step: the change may be noticed long after the next checkpoint was saved, and must not make this one
    /// look newer.
    pub fn notice(&mut self, dir: &str, before: SystemTime, is_checkpoint: bool) -> SystemTime {
        let now = if is_checkpoint { 0 } else { nanos(SystemTime::now()) };
        let after = now.max(nanos(before).saturating_add(LEAST_STEP_NS));
        self.noticed.insert(dir.to_owned(), after);
        self.unrecorded.push(dir.to_owned());
        time(after)
    }

    /// Records for `dir` a time later than every other.
    pub fn tick(&mut self, dir: &str) -> SystemTime {
        self.latest = nanos(SystemTime::now()).max(self.latest.saturating_add(LEAST_STEP_NS));
        if !dir.is_empty() {
            self.set(dir, Some(self.latest));
        }
        time(self.latest)
    }

    pub fn remove(&mut self, dir: &str) {
        self.set(dir, None);
    }

    pub fn rename(&mut self, from: &str, to: &str) {
        let near =
            self.dirs.range(from.to_owned()..).map(|(dir, _)| dir).take_while(|dir| dir.starts_with(from));
        for dir in near.filter(|dir| is_within(dir, from)).cloned().collect::<Vec<_>>() {
            let nanos = self.set(&dir, None);
            self.set(&rebase(&dir, from, to), nanos);
        }
    }

    fn take_changes(&mut self, dropped: &mut Vec<String>) -> Option<Stored> {
        if !std::mem::take(&mut self.is_dirty) || self.is_foreign {
            return None;
        }
        let mut times: Vec<_> = self.dirs.values().copied().collect();
        times.sort_unstable();
        let oldest = times.get(times.len().saturating_sub(MOST_DIRS)).copied().unwrap_or(0);
        // The handover is updated only after the writer has the new version, so that a next server would write it
        // again.
        self.dirs.extract_if(.., |_, nanos| *nanos < oldest).for_each(|(dir, _)| dropped.push(dir));
        Some(Stored { format: FORMAT, dirs: self.dirs.clone() })
    }
}

/// Without the object, directories get the times that LIST gives.
pub async fn load(
    mount: &Mounted,
    names: &Namespace,
    reader: &Reader,
    hidden: &[Listed],
    inherited: &[Inherited],
) {
    let (path, key) = (file_path(), format!("{}{}", mount.location.prefix, file_path()));
    let owed = inherited.iter().find(|change| change.path == path).and_then(|change| change.blob.clone());
    let stored = || hidden.iter().find(|listed| listed.key == key).map(|it| Blob::stored(it.object(), None));
    let Some(blob) = owed.or_else(stored).filter(|blob| blob.len() <= MOST_BYTES) else { return };
    let bytes = match blob.residence() {
        Ok(Residence::Stored(object, _)) => {
            reader.read(&Target::Object(object), 0, blob.len() as usize).await.ok()
        }
        _ => blob.local_bytes().ok(),
    };
    let times = &mut names.tree.lock().times;
    match serde_json::from_slice::<Stored>(&bytes.unwrap_or_default()) {
        Ok(Stored { format: FORMAT, dirs }) => {
            (times.latest, times.dirs) = (dirs.values().copied().max().unwrap_or(0), dirs);
            times.saved = Some(blob);
        }
        Ok(Stored { format, .. }) => {
            tracing::warn!("{key} has format {format}, which needs a newer warmfs; leaving it untouched");
            times.is_foreign = true;
        }
        Err(error) => tracing::warn!("cannot read {key}, so directories have the store's times: {error}"),
    }
    times.unrecorded.extend(times.dirs.keys().cloned().chain([String::new()]));
}

pub fn save(names: &Namespace, writer: &Writer) {
    let has_work = names.tree.lock().times.is_dirty || names.saving_times.is_locked();
    if has_work {
        on_drive(|| save_now(names, writer));
    }
}

fn save_now(names: &Namespace, writer: &Writer) {
    let _saving = names.saving_times.lock();
    let mut dropped = vec![String::new()];
    let Some(stored) = names.tree.lock().times.take_changes(&mut dropped) else { return };
    let write = || writer.spool(&serde_json::to_vec(&stored)?);
    let (written, tree) = (write(), &mut *names.tree.lock());
    tree.times.unrecorded.append(&mut dropped);
    let Ok(blob) = written else { return tree.times.is_dirty = true };
    let old = tree.times.saved.replace(blob.clone());
    tree.change(writer, |change| change.put_bookkeeping(&file_path(), &blob, old.as_ref()));
}
