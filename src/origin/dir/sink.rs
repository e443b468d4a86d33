//! The sink for a directory. A file is written and synced under a hidden name, and committed by a rename.
//!
//! Nothing is tried again here: after a failed `fsync` only a new file can be trusted. Nor is anything given up for
//! taking long, since the call would go on and could land after a later one.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use rustix::fs::FileType;

use super::lock::Places;
use super::path::{Facts, kind_of, look_afresh, path_of, unless_absent};
use super::read::Opened;
use super::tree::Tree;
use super::{Directory, Threads, explain};
use crate::config::Options;
use crate::origin::error::UPLOAD_GONE;
use crate::origin::policy::{Kind, Link, Ticket};
use crate::origin::sink::Body;
use crate::origin::{
    Condition, Fence, HIDDEN_DIR, Input, ObjectRef, Priority, Result, Sink, Staged, Staging, StoreError,
    Watch, figures,
};

/// A parallel file system needs several writers to one file to use its servers.
const PARTS_AT_ONCE: usize = 8;
const PART_BYTES: u64 = 8 << 20;
const BUFFER_BYTES: u64 = 1 << 20;
const COPYING_THREADS: usize = 32;
const NAMING_THREADS: usize = 64;

#[derive(Clone)]
pub struct DirSink {
    root: Arc<str>,
    tree: Arc<Tree>,
    file_mode: u32,
    link: Arc<Link>,
    copying: Threads,
    /// Separate threads for changing names, so that a checkpoint's upload never delays the renewal of a lease.
    naming: Threads,
}

/// Why a change was not made.
enum Failure {
    Io(io::Error),
    Other(StoreError),
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::Io(error)
    }
}

type Outcome<T> = std::result::Result<T, Failure>;

/// Counts the change, and names it if it fails.
async fn attempt<T>(kind: Kind, key: &str, change: impl Future<Output = Outcome<T>>) -> Result<T> {
    kind.count();
    change.await.map_err(|failure| match failure {
        Failure::Io(error) => {
            explain(format!("{} file:///{key}", format!("{kind:?}").to_uppercase()), &error)
        }
        Failure::Other(error) => error,
    })
}

fn check(fence: &Fence) -> Outcome<()> {
    (fence.is_open)().then_some(()).ok_or(Failure::Other(StoreError::Cancelled))
}

impl DirSink {
    pub(super) fn new(directory: &Directory, options: &Options) -> Self {
        Self {
            root: directory.root.clone(),
            tree: Arc::new(Tree::new(&directory.root, u32::from(options.dir_mode) | 0o700)),
            file_mode: u32::from(options.file_mode) | 0o600,
            link: directory.contact.link.clone(),
            copying: Threads::new(COPYING_THREADS),
            naming: Threads::new(NAMING_THREADS),
        }
    }

    fn places(&self, key: &str, id: &str) -> Arc<Places> {
        Arc::new(Places::new(&self.tree.scratch(), key.strip_prefix(&*self.root).unwrap_or(key), id))
    }

    /// Leaves `input` under a hidden name, whole and synced.
    async fn send(&self, key: &str, input: &Input, watch: &dyn Watch) -> Result<Arc<Places>> {
        let id = format!("{:032x}", fastrand::u128(..));
        watch.multipart_starting();
        watch.multipart_started(&id);
        let places = self.places(key, &id);
        match attempt(Kind::Put, key, self.write(key, &places, input, watch)).await {
            Ok(()) => Ok(places),
            Err(error) => Err((self.discard(places, watch).await, error).1),
        }
    }

    async fn discard(&self, places: Arc<Places>, watch: &dyn Watch) {
        if self.naming.run(move || places.clear()).await.is_ok() {
            watch.multipart_ended();
        }
    }

    async fn write(&self, key: &str, places: &Arc<Places>, input: &Input, watch: &dyn Watch) -> Outcome<()> {
        let (bytes, size) = match input {
            Input::Bytes(bytes) => (Content::Memory(bytes.clone()), bytes.len() as u64),
            Input::File(file, len) => (Content::Spooled(file.clone()), *len),
            Input::Object(from) => {
                let source = from.clone();
                let opened = self.naming.run(move || Opened::version(&source)).await?;
                let replaced = || Failure::Other(StoreError::Replaced { key: from.key.clone() });
                (Content::Stored(Arc::new(opened.ok_or_else(replaced)?)), from.size)
            }
        };
        let (sink, owned_key, staged, content) =
            (self.clone(), key.to_owned(), places.clone(), bytes.clone());
        let Some(file) = self.naming.run(move || sink.create(&owned_key, &staged, &content, size)).await?
        else {
            return Ok(());
        };
        let is_bookkeeping = key.split('/').any(|name| name == HIDDEN_DIR);
        let threads = if is_bookkeeping { &self.naming } else { &self.copying };
        let pacer = self.link.upload_pacer().filter(|_| !is_bookkeeping);
        let part_bytes = pacer.map_or(PART_BYTES, |pacer| pacer.quantum());
        let (file, bytes) = (&Arc::new(file), &bytes);
        let part = move |start: u64| async move {
            let (file, bytes, len) = (file.clone(), bytes.clone(), part_bytes.min(size - start));
            if let Some(pacer) = pacer {
                pacer.take(len, &Priority::Readahead.into(), Ticket::next()).await;
            }
            if watch.cancelled() {
                return Err(Failure::Other(StoreError::Cancelled));
            }
            threads.run(move || bytes.copy(start..start + len, &file)).await?;
            figures::WRITTEN_BYTES.add(len);
            watch.sent(len);
            Ok(())
        };
        let starts = stream::iter((0..size).step_by(part_bytes as usize));
        starts.map(part).buffer_unordered(PARTS_AT_ONCE).try_collect::<()>().await?;
        let (file, bytes) = (file.clone(), bytes.clone());
        threads.run(move || bytes.ensure_unchanged().and_then(|()| Ok(file.sync_all()?))).await
    }

    /// Blocking. Makes a symlink, or an empty file that is returned.
    fn create(&self, key: &str, places: &Places, content: &Content, size: u64) -> Outcome<Option<File>> {
        // Private, since the directory that it is meant for may be.
        self.tree.make(places.staged.parent().unwrap_or(&places.staged), 0o700)?;
        if kind_of(key) == FileType::Symlink {
            let target = content.read(0..size.min(libc::PATH_MAX as u64))?;
            return Ok(std::os::unix::fs::symlink(OsStr::from_bytes(&target), &places.staged).map(|()| None)?);
        }
        let file = File::options().write(true).create_new(true).mode(self.file_mode).open(&places.staged)?;
        let earlier = match content {
            Content::Stored(source) => Some(source.file.metadata()?),
            _ => unless_absent(fs::symlink_metadata(path_of(key)))?.filter(fs::Metadata::is_file),
        };
        if let Some(earlier) = earlier {
            use std::os::unix::fs::PermissionsExt;
            // The owner may be another user, so setuid and setgid are dropped.
            file.set_permissions(fs::Permissions::from_mode(earlier.permissions().mode() & 0o777))?;
        }
        Ok(Some(file))
    }

    async fn place(&self, key: &str, places: Arc<Places>, fence: &Fence) -> Result<ObjectRef> {
        let (tree, owned_key, fence) = (self.tree.clone(), key.to_owned(), fence.clone());
        attempt(Kind::Put, key, self.naming.run(move || place(&tree, &owned_key, &places, &fence))).await
    }

    async fn send_and_place(
        &self,
        key: &str,
        input: &Input,
        fence: &Fence,
        watch: &dyn Watch,
    ) -> Result<ObjectRef> {
        if kind_of(key) == FileType::Directory {
            let (tree, path, fence) = (self.tree.clone(), path_of(key), fence.clone());
            let make = move || check(&fence).and_then(|()| Ok(tree.make(&path, tree.dir_mode())?));
            attempt(Kind::Put, key, self.naming.run(make)).await?;
            return Ok(ObjectRef::written(key, 0, Some(super::path::MARKER_ETAG), None));
        }
        let places = self.send(key, input, watch).await?;
        let placed = match watch.may_commit() {
            true => self.place(key, places.clone(), fence).await,
            false => Err(StoreError::Cancelled),
        };
        match placed {
            Ok(_) => watch.multipart_ended(),
            Err(_) => self.discard(places, watch).await,
        }
        placed.map_err(|error| match error.is_upload_gone() {
            // The next try stages it again, so this is no lasting refusal.
            true => explain(format!("PUT file:///{key}"), &io::ErrorKind::NotConnected.into()),
            false => error,
        })
    }
}

/// Blocking.
fn place(tree: &Tree, key: &str, places: &Places, fence: &Fence) -> Outcome<ObjectRef> {
    let gone = || {
        let (action, cause) = (format!("PUT file:///{key}"), "its staged copy was removed".into());
        Failure::Other(StoreError::Refused { action, status: 0, code: UPLOAD_GONE.into(), cause })
    };
    // The rename changes its ctime, and by then the name may be another writer's again.
    let handle =
        File::options().read(true).custom_flags(libc::O_PATH | libc::O_NOFOLLOW).open(&places.staged);
    let (handle, path) = (unless_absent(handle)?.ok_or_else(gone)?, path_of(key));
    let tries = std::cell::Cell::new(0);
    let rename = |from: &std::path::Path| loop {
        tries.set(tries.get() + 1);
        check(fence)?;
        tree.make_way(&path)?;
        match tree.place(from, &path) {
            // The directory has just gone with its last file.
            Err(error) if error.kind() == io::ErrorKind::NotFound && tries.get() < 100 => {
                unless_absent(fs::symlink_metadata(from))?.ok_or_else(gone)?;
            }
            outcome => return Outcome::Ok(outcome?),
        }
    };
    let rename_if = |etag: Option<&String>| {
        places.lock(tree.dir_mode())?;
        match look_afresh(key)?.as_ref().map(|found| &found.etag) == etag {
            true => rename(&places.locked),
            false => Err(Failure::Other(StoreError::Conflict { key: key.into() })),
        }
    };
    match &fence.condition {
        Condition::None => rename(&places.staged),
        Condition::IfAbsent => (rename_if(None), places.unlock()).0,
        Condition::IfMatch(etag) => (rename_if(Some(etag)), places.unlock()).0,
    }?;
    Ok(Facts::of(handle)?.listed(key).ok_or_else(gone)?.object())
}

/// What a staged file is filled from. Its methods block.
#[derive(Clone)]
enum Content {
    Memory(Bytes),
    Spooled(Arc<File>),
    Stored(Arc<Opened>),
}

impl Content {
    fn read(&self, range: Range<u64>) -> Outcome<Bytes> {
        match self {
            Self::Memory(bytes) => Ok(bytes.slice(range.start as usize..range.end as usize)),
            Self::Spooled(file) => {
                let mut bytes = vec![0; (range.end - range.start) as usize];
                file.read_exact_at(&mut bytes, range.start)?;
                Ok(bytes.into())
            }
            Self::Stored(source) => source.read(range)?.ok_or_else(|| replaced(source)),
        }
    }

    fn copy(&self, mut range: Range<u64>, to: &File) -> Outcome<()> {
        // Where it can, the server copies by itself or shares the blocks. Whatever it leaves is done by hand.
        while let (Self::Stored(source), len @ 1..) = (self, range.end - range.start) {
            let mut at = range.start;
            let copied = rustix::fs::copy_file_range(
                &source.file,
                Some(&mut range.start),
                to,
                Some(&mut at),
                len as usize,
            );
            if !copied.is_ok_and(|count| count > 0) {
                break;
            }
        }
        for start in range.clone().step_by(BUFFER_BYTES as usize) {
            to.write_all_at(&self.read(start..range.end.min(start + BUFFER_BYTES))?, start)?;
        }
        Ok(())
    }

    fn ensure_unchanged(&self) -> Outcome<()> {
        match self {
            Self::Stored(source) if !source.is_unchanged()? => Err(replaced(source)),
            _ => Ok(()),
        }
    }
}

fn replaced(source: &Opened) -> Failure {
    Failure::Other(StoreError::Replaced { key: source.listed.key.clone() })
}

#[async_trait]
impl Sink for DirSink {
    async fn probe(&self) -> Result<bool> {
        let key = format!("{}{HIDDEN_DIR}/probe", self.root);
        self.discard(self.send(&key, &Input::Bytes(Bytes::new()), &()).await?, &()).await;
        Ok(true)
    }

    async fn stage(&self, key: &str, input: Input, staging: Staging, watch: &dyn Watch) -> Result<Staged> {
        let is_due = |len: u64| len > if staging == Staging::Always { 0 } else { PART_BYTES };
        let body = match &input {
            Input::File(_, len) | Input::Object(ObjectRef { size: len, .. }) if is_due(*len) => {
                Body::Sent(Box::new(self.send(key, &input, watch).await?))
            }
            _ => Body::Unsent(input),
        };
        Ok(Staged { key: key.into(), body })
    }

    async fn commit(&self, staged: &Staged, fence: &Fence, watch: &dyn Watch) -> Result<ObjectRef> {
        match &staged.body {
            Body::Unsent(input) => self.send_and_place(&staged.key, input, fence, watch).await,
            Body::Sent(_) => {
                let placed = self.place(&staged.key, Arc::clone(staged.sent()?), fence).await;
                placed.inspect(|_| watch.multipart_ended())
            }
        }
    }

    async fn copy(&self, from: &ObjectRef, key: &str, fence: &Fence, watch: &dyn Watch) -> Result<ObjectRef> {
        self.send_and_place(key, &Input::Object(from.clone()), fence, watch).await
    }

    async fn delete(&self, key: &str, fence: &Fence) -> Result<()> {
        let (tree, owned_key, fence) = (self.tree.clone(), key.to_owned(), fence.clone());
        let remove = move || check(&fence).and_then(|()| Ok(tree.remove(&owned_key)?));
        attempt(Kind::Delete, key, self.naming.run(remove)).await
    }

    async fn abort(
        &self,
        key: &str,
        id: Option<&str>,
        _: &(dyn for<'a> Fn(&'a str) -> bool + Sync),
    ) -> Result<()> {
        // Nothing is made before its id is known.
        let Some(id) = id.filter(|id| id.bytes().all(|digit| digit.is_ascii_hexdigit())) else {
            return Ok(());
        };
        let places = self.places(key, id);
        attempt(Kind::Delete, key, self.naming.run(move || Ok(places.clear()?))).await
    }

    fn impatient(&self, _: Duration) -> Arc<dyn Sink> {
        Arc::new(self.clone())
    }
}
