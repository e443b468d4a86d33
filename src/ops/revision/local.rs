//! A local tree as a revision's entries.

use std::fs::{self, Metadata};
use std::io::{self, Read};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, ensure};
use bytes::Bytes;

use crate::config::AttributeLevel;
use crate::manifest::{MANIFEST_NAME, check_path};
use crate::origin::{Attributes, HIDDEN_DIR, SYMLINK_SUFFIX};

/// What becomes of a symlink.
#[derive(Clone, Copy, PartialEq)]
pub enum Links {
    Keep,
    /// Keeps one that will still lead to the same place in a mount, and follows the others.
    KeepInner,
}

/// Whatever shows that a file has changed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Stamp {
    inode: u64,
    size: u64,
    times: [i64; 4],
    mode: u32,
    owner: (u32, u32),
}

impl Stamp {
    fn of(file: &Metadata) -> Self {
        let times = [file.mtime(), file.mtime_nsec(), file.ctime(), file.ctime_nsec()];
        Self {
            inode: file.ino(),
            size: file.len(),
            times,
            mode: file.mode(),
            owner: (file.uid(), file.gid()),
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Content {
    File(Stamp),
    /// A symlink's target, or a directory marker's nothing.
    Text(String),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Entry {
    /// As in a manifest.
    pub path: String,
    pub content: Content,
}

impl Entry {
    pub fn size(&self) -> u64 {
        match &self.content {
            Content::File(stamp) => stamp.size,
            Content::Text(text) => text.len() as u64,
        }
    }

    /// A set mtime can't be told from the time of a write, so only `attributes=full` keeps mtimes. Otherwise the same
    /// files would give different manifests.
    pub fn attributes(&self, level: AttributeLevel) -> Attributes {
        let Content::File(Stamp { mode, owner: (uid, gid), times: [seconds, nanos, ..], .. }) = self.content
        else {
            return Attributes::default();
        };
        let mtime_ns = seconds.checked_mul(1_000_000_000).and_then(|it| it.checked_add(nanos));
        let mtime_ns = mtime_ns.filter(|_| level == AttributeLevel::Full);
        Attributes { mtime_ns, ..Attributes::of_file(mode, uid, gid) }.at_level(level)
    }

    /// Blocking. All of it, as it was when the tree was scanned.
    pub fn read(&self, root: &Path) -> anyhow::Result<Bytes> {
        if let Content::Text(text) = &self.content {
            return Ok(text.clone().into());
        }
        let file = self.open(root)?;
        let mut bytes = Vec::with_capacity(self.size() as usize);
        (&file).take(self.size()).read_to_end(&mut bytes).with_context(|| self.unreadable())?;
        ensure!(self.is_unchanged(&file) && bytes.len() as u64 == self.size(), changed(&self.path));
        Ok(bytes.into())
    }

    pub fn open(&self, root: &Path) -> anyhow::Result<fs::File> {
        let file = open(&root.join(&self.path)).with_context(|| self.unreadable())?;
        ensure!(self.is_unchanged(&file), changed(&self.path));
        Ok(file)
    }

    pub fn is_unchanged(&self, file: &fs::File) -> bool {
        file.metadata().is_ok_and(|now| self.content == Content::File(Stamp::of(&now)))
    }

    pub fn unreadable(&self) -> String {
        format!("cannot read {}", self.path)
    }
}

pub fn changed(path: &str) -> String {
    format!("{path} changed while it was being published; run the command again once nothing writes there")
}

/// Opens for reading, and does not hang on a FIFO that has taken a file's place.
pub fn open(path: &Path) -> io::Result<fs::File> {
    fs::File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)
}

/// A tree without the `_SUCCESS.json` at its top and without `.warmfs` at any depth.
#[derive(Default)]
pub struct Tree {
    /// Sorted by path.
    pub entries: Vec<Entry>,
    /// What a revision can't hold, and why.
    pub unfit: Vec<(String, &'static str)>,
}

/// Blocking.
pub fn scan(root: &Path, links: Links) -> anyhow::Result<Tree> {
    let top = fs::metadata(root).with_context(|| format!("cannot read {}", root.display()))?;
    ensure!(top.is_dir(), "{} is not a directory", root.display());
    let mut scan = Scan { root, links, above: vec![(top.dev(), top.ino())], tree: Tree::default() };
    scan.directory("")?;
    scan.tree.entries.sort_unstable_by(|a, b| a.path.cmp(&b.path));
    Ok(scan.tree)
}

struct Scan<'a> {
    root: &'a Path,
    links: Links,
    /// Device and inode of the directories that are being walked.
    above: Vec<(u64, u64)>,
    tree: Tree,
}

impl Scan<'_> {
    /// `dir` is empty or ends in `/`. The limit on paths bounds the depth.
    fn directory(&mut self, dir: &str) -> anyhow::Result<()> {
        let place = self.root.join(dir);
        let children = fs::read_dir(&place).and_then(|list| {
            list.map(|child| child.and_then(|c| Ok((c.file_name(), c.metadata()?)))).collect()
        });
        let children: Vec<_> = children.with_context(|| format!("cannot list {}", place.display()))?;
        let found_before = self.tree.entries.len();
        for (name, metadata) in children {
            let path = format!("{dir}{}", name.to_string_lossy());
            if name == HIDDEN_DIR || path == MANIFEST_NAME && !metadata.is_dir() {
                continue;
            }
            match name.to_str().ok_or("has a name that is not UTF-8").and_then(|_| check_path(&path)) {
                Ok(()) => self.child(path, &metadata)?,
                Err(reason) => self.tree.unfit.push((path, reason)),
            }
        }
        if self.tree.entries.len() == found_before && !dir.is_empty() {
            self.add(dir.to_owned(), Content::Text(String::new()));
        }
        Ok(())
    }

    fn child(&mut self, path: String, metadata: &Metadata) -> anyhow::Result<()> {
        let id = (metadata.dev(), metadata.ino());
        if metadata.is_file() {
            self.add(path, Content::File(Stamp::of(metadata)));
        } else if metadata.is_symlink() {
            self.symlink(path)?;
        } else if !metadata.is_dir() {
            self.tree.unfit.push((path, "is a FIFO, a socket or a device"));
        } else if self.above.contains(&id) {
            self.tree.unfit.push((path, "leads back into a directory above it"));
        } else {
            self.above.push(id);
            self.directory(&format!("{path}/"))?;
            self.above.pop();
        }
        Ok(())
    }

    fn symlink(&mut self, path: String) -> anyhow::Result<()> {
        let place = self.root.join(&path);
        let target = fs::read_link(&place).with_context(|| format!("cannot read {}", place.display()))?;
        let is_kept = self.links == Links::Keep || self.is_inner(&path, &target);
        if let Some(target) = target.to_str().filter(|_| is_kept) {
            self.add(path + SYMLINK_SUFFIX, Content::Text(target.to_owned()));
        } else if let Ok(followed) = fs::metadata(&place) {
            self.child(path, &followed)?;
        } else {
            self.tree.unfit.push((path, "is a symlink that leads nowhere"));
        }
        Ok(())
    }

    /// Whether the link, read as mere text, stays in the tree and names what it leads to.
    fn is_inner(&self, link: &str, target: &Path) -> bool {
        let mut named = PathBuf::from(link);
        named.pop();
        for step in target.components() {
            match step {
                Component::Normal(name) if name != HIDDEN_DIR => named.push(name),
                Component::CurDir => {}
                Component::ParentDir if named.pop() => {}
                _ => return false,
            }
        }
        let real = |path: &Path| fs::canonicalize(self.root.join(path)).ok();
        real(&named).is_some_and(|named| Some(named) == real(link.as_ref()))
    }

    fn add(&mut self, path: String, content: Content) {
        match check_path(&path) {
            Ok(()) => self.tree.entries.push(Entry { path, content }),
            Err(reason) => self.tree.unfit.push((path, reason)),
        }
    }
}
