//! What the driver knows, in its state directory. A driver may be killed between any two steps.
//!
//! ```text
//! STATE/mounts/ID/volume.json   what is mounted
//! STATE/mounts/ID/mnt           the mount, of which each target is a bind mount
//! STATE/mounts/ID/credentials   and `token`: the volume's own, if it has any
//! STATE/mounts/ID/keeper        locked while a daemon lives; `keeper.sock` is where it is taken over
//! STATE/targets/HASH.json       a path at which a pod has a mount
//! ```

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use parking_lot::Mutex;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};

use crate::manifest::Digest;
use crate::private_dir::private_dir;

const FORMAT: u32 = 1;

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Target {
    pub path: PathBuf,
    pub volume_id: String,
    /// The ID of its mount.
    pub mount: String,
    /// The digest of the credentials that its pod showed last.
    pub credentials: String,
    /// Its pod has gone, and it only waits for its mount to end.
    pub is_unpublished: bool,
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    format: u32,
    #[serde(flatten)]
    record: T,
}

pub struct Targets {
    dir: PathBuf,
    all: Mutex<BTreeMap<PathBuf, Target>>,
}

impl Targets {
    pub fn load(state_dir: &Path) -> anyhow::Result<Self> {
        let (dir, mut all) = (state_dir.join("targets"), BTreeMap::new());
        for file in entries(&dir)?.iter().filter(|file| file.extension().is_some_and(|it| it == "json")) {
            let target: Target = read(file)?;
            all.insert(target.path.clone(), target);
        }
        Ok(Self { dir, all: all.into() })
    }

    pub fn at(&self, path: &Path) -> Option<Target> {
        self.all.lock().get(path).cloned()
    }

    pub fn of(&self, mount: &str) -> Vec<Target> {
        self.all.lock().values().filter(|target| target.mount == mount).cloned().collect()
    }

    pub fn put(&self, target: Target) -> io::Result<()> {
        write(&self.file(&target.path), &target)?;
        self.all.lock().insert(target.path.clone(), target);
        Ok(())
    }

    pub fn remove(&self, path: &Path) -> io::Result<()> {
        unless_missing(fs::remove_file(self.file(path)))?;
        self.all.lock().remove(path);
        Ok(())
    }

    fn file(&self, path: &Path) -> PathBuf {
        self.dir.join(format!("{}.json", digest(&path.as_os_str())))
    }
}

pub fn digest(value: &impl Serialize) -> String {
    Digest::of(&serde_json::to_vec(value).unwrap_or_default()).to_string()
}

/// Makes `dir` if it is missing.
pub fn entries(dir: &Path) -> anyhow::Result<Vec<PathBuf>> {
    let list = || private_dir(dir).and_then(|()| fs::read_dir(dir)?.map(|entry| Ok(entry?.path())).collect());
    list().with_context(|| format!("cannot use {}", dir.display()))
}

pub fn read<T: DeserializeOwned>(file: &Path) -> anyhow::Result<T> {
    let parse = || {
        let bytes = fs::read(file)?;
        let format = serde_json::from_slice::<Versioned<IgnoredAny>>(&bytes)?.format;
        ensure!(format <= FORMAT, "it has format {format}, and needs a newer warmfs");
        Ok(serde_json::from_slice::<Versioned<T>>(&bytes)?.record)
    };
    parse().with_context(|| format!("cannot read {}", file.display()))
}

pub fn write(file: &Path, record: &impl Serialize) -> io::Result<()> {
    write_private(file, &serde_json::to_vec_pretty(&Versioned { format: FORMAT, record })?)
}

/// Whole or not at all. kubelet repeats its calls, so a file that has these bytes is left alone.
pub fn write_private(file: &Path, bytes: &[u8]) -> io::Result<()> {
    if fs::read(file).is_ok_and(|found| found == bytes) {
        return Ok(());
    }
    let dir = file.parent().unwrap_or(file);
    let mut new = tempfile::NamedTempFile::new_in(dir)?;
    new.write_all(bytes)?;
    new.as_file().sync_all()?;
    new.persist(file)?;
    dir.ancestors().take(2).try_for_each(|dir| File::open(dir)?.sync_all())
}

pub fn unless_missing(removal: io::Result<()>) -> io::Result<()> {
    removal.or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
}
