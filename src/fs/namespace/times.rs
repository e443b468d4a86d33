//! Directory mtimes that follow write order and are never tied, also across remounts.
//!
//! Trainers prune checkpoints by them, and LIST times can't give that: uploads end in any order, and many
//! stores round to seconds. So the newest directories' times are kept in one object, `.warmfs/mtimes.json`.

use std::collections::BTreeMap;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use super::Namespace;
use crate::fs::mounted::Mounted;
use crate::index::Kind;
use crate::origin::{HIDDEN_DIR, Listed};
use crate::path::{is_within, rebase};
use crate::read::{Reader, Target};
use crate::write::{Blob, Cause, Inherited, Place, Publication, Site, Source, Writer, nanos, on_drive};

const FORMAT: u64 = 1;
const MOST_DIRS: usize = 1000;
const MOST_BYTES: u64 = 4 << 20;
/// Python keeps times as floats, which can't tell much less apart.
const LEAST_STEP_NS: u64 = 1000;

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
    latest: u64,
    is_dirty: bool,
    /// The stored object is of a newer format, and not ours to replace.
    is_foreign: bool,
    saved: Option<Arc<Blob>>,
}

fn time(nanos: u64) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_nanos(nanos)
}

impl Times {
    pub fn of(&self, dir: &str) -> Option<SystemTime> {
        self.dirs.get(dir).copied().map(time)
    }

    /// Records for `dir` a time later than every other.
    pub fn tick(&mut self, dir: &str) -> SystemTime {
        self.latest = nanos(SystemTime::now()).max(self.latest.saturating_add(LEAST_STEP_NS));
        if !dir.is_empty() {
            self.dirs.insert(dir.to_owned(), self.latest);
            self.is_dirty = true;
        }
        time(self.latest)
    }

    pub fn remove(&mut self, dir: &str) {
        self.is_dirty |= self.dirs.remove(dir).is_some();
    }

    pub fn rename(&mut self, from: &str, to: &str) {
        let near =
            self.dirs.range(from.to_owned()..).map(|(dir, _)| dir).take_while(|dir| dir.starts_with(from));
        for dir in near.filter(|dir| is_within(dir, from)).cloned().collect::<Vec<_>>() {
            self.dirs.remove(&dir).map(|nanos| self.dirs.insert(rebase(&dir, from, to), nanos));
            self.is_dirty = true;
        }
    }

    fn take_changes(&mut self) -> Option<Stored> {
        if !std::mem::take(&mut self.is_dirty) || self.is_foreign {
            return None;
        }
        let mut times: Vec<_> = self.dirs.values().copied().collect();
        times.sort_unstable();
        let oldest = times.get(times.len().saturating_sub(MOST_DIRS)).copied().unwrap_or(0);
        self.dirs.retain(|_, nanos| *nanos >= oldest);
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
    let mut bytes = vec![0; blob.len() as usize];
    match blob.source() {
        Ok(Source::Local(file, _)) => drop(file.read_exact_at(&mut bytes, 0)),
        Ok(Source::Stored(object, _)) => {
            bytes = reader.read(&Target::Object(object), 0, bytes.len()).await.unwrap_or_default().into();
        }
        _ => {}
    }
    let times = &mut names.tree.lock().times;
    match serde_json::from_slice::<Stored>(&bytes) {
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
}

pub fn save(names: &Namespace, writer: &Writer) {
    let has_work = names.tree.lock().times.is_dirty || names.saving_times.is_locked();
    if has_work {
        on_drive(|| save_now(names, writer));
    }
}

fn save_now(names: &Namespace, writer: &Writer) {
    let _saving = names.saving_times.lock();
    let Some(stored) = names.tree.lock().times.take_changes() else { return };
    let write = || -> std::io::Result<_> {
        writer.admit(1, false)?;
        let file = writer.create_file()?;
        file.open_to_write()?.write_all_at(&serde_json::to_vec(&stored)?, 0)?;
        file.look().map(|(stamp, mtime)| (Blob::spooled(file.clone(), stamp), mtime))
    };
    let (written, times) = (write(), &mut names.tree.lock().times);
    let Ok((blob, mtime)) = written else { return times.is_dirty = true };
    let old = times.saved.replace(blob.clone());
    writer.change(|change| {
        let (path, replaces) = (&file_path(), old.as_ref());
        change.put(Publication {
            path,
            kind: Kind::File,
            blob: &blob,
            mtime,
            replaces,
            site: Site::default(),
            cause: Cause::Snapshot { is_edit: false },
            place: Place::Now,
        });
        old.iter().for_each(|old| change.forget(old));
    });
}
