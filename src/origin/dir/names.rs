//! The names in one directory, as the last parts of their keys and in the order of those.
//!
//! A long list is kept while its pages are being asked for, or each page would read and sort all of it again.

use std::io;
use std::path::Path;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use rustix::fs::FileType;

use super::path::{Facts, path_of, unless_absent};
use super::tree::SCRATCH_DIR;
use crate::origin::SYMLINK_SUFFIX;

const LONG_NAMES: usize = 1000;
const KEPT_FOR: Duration = Duration::from_secs(10);

pub type Sorted = Arc<Vec<Box<str>>>;

#[derive(Default)]
pub struct Names(Mutex<FxHashMap<String, Kept>>);

struct Kept {
    /// The directory's, from before it was read.
    etag: String,
    names: Weak<Vec<Box<str>>>,
}

impl Names {
    /// Blocking, in a tokio context. `None` if there is no such directory.
    pub fn of(&self, dir: &str, root: &str) -> io::Result<Option<Sorted>> {
        let named = |error: io::Error| match error.kind() {
            io::ErrorKind::PermissionDenied => io::Error::new(error.kind(), format!("/{dir}: {error}")),
            _ => error,
        };
        // The closing slash follows a symlink, which only the way to the root may be.
        let path = if root.starts_with(dir) { format!("/{dir}").into() } else { path_of(dir) };
        let facts = unless_absent(Facts::at(&path)).map_err(named)?;
        let Some(facts) = facts.filter(|facts| facts.kind() == FileType::Directory) else { return Ok(None) };
        let (etag, is_settled) = (facts.etag(), facts.unsettled_for().is_zero());
        let kept =
            self.0.lock().get(dir).filter(|kept| kept.etag == etag).and_then(|kept| kept.names.upgrade());
        let names = match kept {
            Some(names) => names,
            None => match unless_absent(read(&path, dir)).map_err(named)? {
                Some(names) => Arc::new(names),
                None => return Ok(None),
            },
        };
        if names.len() > LONG_NAMES && is_settled {
            let mut all = self.0.lock();
            all.retain(|_, kept| kept.names.strong_count() > 0);
            all.insert(dir.into(), Kept { etag, names: Arc::downgrade(&names) });
            let held = names.clone();
            tokio::spawn(async move { (tokio::time::sleep(KEPT_FOR).await, drop(held)) });
        }
        Ok(Some(names))
    }
}

fn read(path: &Path, dir: &str) -> io::Result<Vec<Box<str>>> {
    let mut names = Vec::new();
    for entry in std::fs::read_dir(path)? {
        let entry = entry?;
        let Some(kind) = unless_absent(entry.file_type())? else { continue };
        let name = match entry.file_name().into_string() {
            // Only root may read it, and it is no one's data.
            Ok(name) if name == "lost+found" && kind.is_dir() => continue,
            Ok(name) if kind.is_dir() => name + "/",
            Ok(name) if kind.is_symlink() => name + SYMLINK_SUFFIX,
            Ok(name) if kind.is_file() && !name.ends_with(SYMLINK_SUFFIX) => name,
            _ => {
                note_unfit(&entry.path());
                continue;
            }
        };
        if !kind.is_dir() || ![dir, &name].concat().ends_with(&["/", SCRATCH_DIR].concat()) {
            names.push(name.into_boxed_str());
        }
    }
    names.sort_unstable();
    // A name that is replaced meanwhile can be read twice.
    names.dedup();
    Ok(names)
}

/// Only the first few are logged, or a `ttl` mount would say the same for weeks.
fn note_unfit(path: &Path) {
    use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
    static NOTED: AtomicU64 = AtomicU64::new(0);
    if NOTED.fetch_add(1, Relaxed) < 10 {
        tracing::warn!("{path:?} is not shown: it is a special file, or its name is reserved or not UTF-8");
    }
}
