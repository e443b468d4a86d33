//! Lists what is in a `spool_dir`, without locking any spool.

use std::fs;
use std::path::{Path, PathBuf};

use serde::Serialize;

use super::aside::ASIDE_DIR;
use super::recover::owed_names;
use super::spool::{Header, Spool, SpoolError, dirs_in, has_keeper};

#[derive(Serialize)]
pub struct SpoolEntry {
    pub path: PathBuf,
    /// Empty if the spool can't be read.
    pub source: String,
    #[serde(skip)]
    pub is_overlay: bool,
    pub mounted: bool,
    /// The names that it has changes for.
    pub files: Vec<String>,
    pub bytes: u64,
    pub problem: Option<String>,
}

/// Blocking. Oldest first.
pub fn spools(root: &Path) -> Result<Vec<SpoolEntry>, SpoolError> {
    let describe = |path: PathBuf| {
        let (header, names) = (Header::read(&path), owed_names(&path));
        let data = files_below(&path.join("data"));
        SpoolEntry {
            source: header.as_ref().map(|header| header.location().to_string()).unwrap_or_default(),
            is_overlay: header.as_ref().is_ok_and(|header| header.overlay),
            mounted: has_keeper(&path),
            problem: header.err().map(|it| it.to_string()).or(names.as_ref().err().map(|it| it.to_string())),
            files: names.unwrap_or_default(),
            bytes: data.iter().filter_map(|file| file.metadata().ok()).map(|file| file.len()).sum(),
            path,
        }
    };
    Ok(dirs_in(root)?.into_iter().map(describe).collect())
}

/// Blocking. The files that were ever set aside in `root`, and are still there.
pub fn set_aside_files(root: &Path) -> Vec<PathBuf> {
    files_below(&root.join(ASIDE_DIR))
}

fn files_below(top: &Path) -> Vec<PathBuf> {
    let (mut files, mut dirs) = (Vec::new(), vec![top.to_owned()]);
    while let Some(dir) = dirs.pop() {
        for entry in fs::read_dir(dir).into_iter().flatten().flatten() {
            if entry.file_type().is_ok_and(|kind| kind.is_dir()) { &mut dirs } else { &mut files }
                .push(entry.path());
        }
    }
    files.sort();
    files
}

/// Blocking. A notice if the prefix of the overlay `own` has other overlays, whose changes this one doesn't show.
pub(super) fn other_overlays(own: &Spool) -> Option<String> {
    let header = Header::read(own.dir()).ok()?;
    let is_twin =
        |dir: &PathBuf| dir != own.dir() && Header::read(dir).is_ok_and(|it| it.is_same_tree(&header));
    let name =
        |dir: PathBuf| format!("{}{}", dir.display(), if has_keeper(&dir) { " (mounted)" } else { "" });
    let others: Vec<_> = dirs_in(own.root()).ok()?.into_iter().filter(is_twin).map(name).collect();
    (!others.is_empty()).then(|| {
        format!(
            "{} has several overlays: this mount shows {}, and not {}; `warmfs status` lists them",
            header.location(),
            own.dir().display(),
            others.join(", ")
        )
    })
}
