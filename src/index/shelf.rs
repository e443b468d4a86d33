//! Where saved indexes are kept: one file for each prefix, in `index/` of the first cache directory.
//!
//! A file is replaced by rename and never changed, so mounts that share it need no lock. A saved index
//! only saves time: every failure here is logged, and the index is built again.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use super::arena::MAX_BYTES;
use super::image::{self, Image, ImageError, Subject};
use super::pages::Pages;
use super::tree::Tree;
use crate::handover::Handover;
use crate::manifest::Digest;
use crate::private_dir::private_dir;

const EXTENSION: &str = "index";
/// An image up to this size is checked whole at the mount, where damage costs only a rebuild.
const CHECKED_AT_ONCE_BYTES: u64 = 8 << 20;
const DAY: Duration = Duration::from_secs(24 * 60 * 60);
const MAX_IDLE: Duration = DAY.saturating_mul(30);
const MAX_FILES: usize = 64;
/// Beyond the newest file, which is kept whatever its size.
const MAX_TOTAL_BYTES: u64 = 8 << 30;

/// An index as it was saved.
pub struct Saved {
    pub tree: Tree,
    pub subject: Subject,
    pub manifest_sha256: Option<String>,
}

/// The place of one prefix's saved index.
#[derive(Clone)]
pub struct Shelf {
    /// `None` without a cache directory that can be used.
    dir: Option<PathBuf>,
    source: String,
    /// How large its tree may grow.
    room: u64,
    pub pages: Arc<Pages>,
}

impl Shelf {
    pub fn new(cache_dir: Option<&PathBuf>, source: String, handover: &Handover) -> Self {
        let dir = cache_dir.map(|cache_dir| cache_dir.join("index"));
        let dir = dir.filter(|dir| private_dir(dir).is_ok());
        Self { pages: Pages::new(dir.as_deref(), handover), dir, source, room: MAX_BYTES }
    }

    /// The place of another prefix's, in the same directory.
    pub fn of(&self, source: String) -> Self {
        Self { source, ..self.clone() }
    }

    pub fn with_room(&self, room: u64) -> Self {
        Self { room, ..self.clone() }
    }

    pub fn new_tree(&self, image: Option<Image>) -> super::Result<Tree> {
        Tree::new(&self.pages, image, self.room)
    }

    pub fn dir(&self) -> Option<&Path> {
        self.dir.as_deref()
    }

    pub fn subject(&self, manifest_etag: Option<&str>) -> Subject {
        Subject { source: self.source.clone(), manifest_etag: manifest_etag.map(Into::into) }
    }

    fn path(&self) -> Option<PathBuf> {
        Some(
            self.dir
                .as_ref()?
                .join(format!("{:.32}.{EXTENSION}", Digest::of(self.source.as_bytes()).to_string())),
        )
    }

    /// The saved index, if it `is_wanted`.
    pub fn load(&self, is_wanted: impl Fn(&Subject) -> bool) -> Option<Saved> {
        let path = self.path()?;
        let file = File::open(&path).ok()?;
        let touched = file.try_clone().ok()?;
        let loaded = self
            .read(file, Some(path.clone()), |subject| subject.source == self.source && is_wanted(subject));
        match &loaded {
            Ok(Some(_)) => _ = touched.set_modified(SystemTime::now()),
            Ok(None) => {}
            Err(cause @ ImageError::Newer(_)) => {
                tracing::warn!("leaving the saved index {} alone: {cause}", path.display())
            }
            Err(cause) => tracing::warn!("rebuilding the saved index {}: {cause}", path.display()),
        }
        loaded.ok()?
    }

    /// Opens the image in `file`, if it `is_wanted`.
    pub fn read(
        &self,
        file: File,
        path: Option<PathBuf>,
        is_wanted: impl Fn(&Subject) -> bool,
    ) -> Result<Option<Saved>, ImageError> {
        let image = Image::open(file, path)?;
        let subject = image.header.subject.clone();
        if !is_wanted(&subject) {
            return Ok(None);
        }
        let (manifest_sha256, arena_bytes) = (image.header.manifest_sha256.clone(), image.arena_bytes());
        let tree = self.new_tree(Some(image)).map_err(|_| ImageError::Damaged)?;
        if arena_bytes <= CHECKED_AT_ONCE_BYTES {
            tree.nodes.arena.bytes(0, arena_bytes).map_err(|_| ImageError::Damaged)?;
        }
        Ok(Some(Saved { tree, subject, manifest_sha256 }))
    }

    /// Saves `tree`, and returns its image. Without a place to keep it, the image is a temporary file.
    pub fn save(&self, tree: &Tree, subject: Subject, manifest_sha256: Option<String>) -> Option<File> {
        let saved = self.fill(|file| image::write(tree, subject, manifest_sha256, file));
        saved.inspect_err(|cause| tracing::warn!("cannot save the index of {}: {cause}", self.source)).ok()
    }

    /// Keeps a copy of an image that came from elsewhere.
    pub fn keep(&self, mut image: &File) {
        let copied = self.fill(|mut file| {
            io::Seek::rewind(&mut image).and_then(|()| io::copy(&mut image, &mut file)).map(drop)
        });
        if let Err(cause) = copied {
            tracing::warn!("cannot keep the shared index of {}: {cause}", self.source);
        }
    }

    /// A file without a name, for an image on its way from or to the shared tier.
    pub fn scratch(&self) -> io::Result<File> {
        self.dir().map_or_else(tempfile::tempfile, tempfile::tempfile_in)
    }

    fn fill(&self, write: impl FnOnce(&File) -> io::Result<()>) -> io::Result<File> {
        let Some((dir, path)) = self.dir().zip(self.path()).filter(|(_, path)| !is_newer(path)) else {
            let file = self.scratch()?;
            return write(&file).map(|()| file);
        };
        let temporary = tempfile::NamedTempFile::new_in(dir)?;
        write(temporary.as_file())?;
        // A small image torn by power loss is found out at the mount. A large one would fail reads.
        if temporary.as_file().metadata()?.len() > CHECKED_AT_ONCE_BYTES {
            temporary.as_file().sync_data()?;
        }
        let file = temporary.persist(path)?;
        prune(dir, MAX_FILES);
        Ok(file)
    }

    /// Removes a saved index that no longer shows the prefix as it is.
    pub fn clear(&self) {
        if let Some(path) = self.path().filter(|path| !is_newer(path)) {
            let _ = fs::remove_file(path);
        }
    }
}

fn is_newer(path: &Path) -> bool {
    File::open(path).is_ok_and(|file| Image::is_newer(&file))
}

/// Removes the indexes that were used longest ago, and what a crash left half written.
pub fn prune(dir: &Path, most_files: usize) {
    let describe = |entry: fs::DirEntry| {
        let metadata = entry.metadata().ok().filter(fs::Metadata::is_file)?;
        Some((metadata.modified().ok()?.elapsed().unwrap_or_default(), metadata.len(), entry.path()))
    };
    let mut files: Vec<_> = fs::read_dir(dir).into_iter().flatten().flatten().filter_map(describe).collect();
    files.sort_unstable();
    let mut total_bytes = 0;
    for (rank, (idle, bytes, path)) in files.into_iter().enumerate().skip(1) {
        total_bytes += bytes;
        let is_stale = if path.extension().is_some_and(|extension| extension == EXTENSION) {
            idle > MAX_IDLE || rank >= most_files || total_bytes > MAX_TOTAL_BYTES
        } else {
            idle > DAY
        };
        if is_stale && !is_newer(&path) {
            let _ = fs::remove_file(path);
        }
    }
}
