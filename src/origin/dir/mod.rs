//! A directory, most often on a file system that the cluster shares.
//!
//! - A key is an absolute path without its first `/`. Each directory has a marker, and a symlink is a symlink.
//! - A file's ETag stands for its inode, size, mtime and ctime, and is looked at again after each read.
//! - Each call to the file system runs on a thread that may hang with it, and there are only so many of those.

mod list;
mod lock;
mod names;
mod path;
mod read;
mod sink;
mod tree;

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use tokio::sync::Semaphore;
use tokio::time::Instant;

use self::names::Names;
use self::path::path_of;
use super::policy::{self, Call, Contact, Cure, Kind, Link, Service};
use super::{
    Body, Connected, ListPage, ListRequest, Listed, ObjectRef, Origin, Result, StoreError, Urgency, Window,
};
use crate::config::{Access, Connection, Location, Options};

type Fault = policy::Fault<io::Error>;

const IDENTITY: &str = "file://";
const READING_THREADS: usize = 128;

#[derive(Clone)]
pub struct Directory {
    /// The key of the directory that is mounted.
    root: Arc<str>,
    threads: Threads,
    names: Arc<Names>,
    contact: Contact,
}

pub async fn connect(location: &Location, options: &Options) -> Result<Connected> {
    let directory = Directory {
        root: location.prefix.as_str().into(),
        threads: Threads::new(READING_THREADS),
        names: Arc::default(),
        contact: Contact::new(Link::to(IDENTITY, options), options.timeout),
    };
    let (root, may_make) = (path_of(&location.prefix), options.access == Access::Rw);
    let find = move || {
        // Only the last name is made. If more is missing, the file system is probably not mounted.
        let found = std::fs::read_dir(&root).map(drop).or_else(|error| match error.kind() {
            io::ErrorKind::NotFound if may_make => tree::make_dir(&root, 0o777),
            _ => Err(error),
        });
        found.map_err(|error| match path::is_absent(&error) {
            true => Fault::Fatal(StoreError::NoSource(format!(
                "there is no directory {}: {error}",
                root.display()
            ))),
            false => error.into(),
        })
    };
    directory.ask(Kind::Head, &location.prefix, find).await?;
    let sink = Arc::new(sink::DirSink::new(&directory, options));
    Ok(Connected { origin: Arc::new(directory), sink, connection: Connection::default() })
}

/// Bounds the threads that a file system which hangs can keep.
#[derive(Clone)]
pub struct Threads(Arc<Semaphore>);

impl Threads {
    pub fn new(count: usize) -> Self {
        Self(Arc::new(Semaphore::new(count)))
    }

    pub async fn run<T: Send + 'static, E: From<io::Error> + Send + 'static>(
        &self,
        work: impl FnOnce() -> std::result::Result<T, E> + Send + 'static,
    ) -> std::result::Result<T, E> {
        let permit = self.0.clone().acquire_owned().await;
        tokio::task::spawn_blocking(move || (work(), permit).0).await.map_err(io::Error::from)?
    }
}

impl Directory {
    /// Tries `work`, which changes nothing, until it succeeds.
    async fn ask<T: Send + 'static>(
        &self,
        kind: Kind,
        key: &str,
        work: impl FnOnce() -> std::result::Result<T, Fault> + Clone + Send + 'static,
    ) -> Result<T> {
        Ok(Call::new(self, kind, key).hold(&(), move |_| self.threads.run(work.clone())).await?.0)
    }
}

#[async_trait]
impl Origin for Directory {
    fn identity(&self) -> &str {
        IDENTITY
    }

    async fn list(&self, request: &ListRequest) -> Result<ListPage> {
        let mut call = Call::new(self, Kind::List, &request.prefix);
        let progress = &call.progress.clone();
        let page = |_| async { Ok(list::page(self, request, progress).await?) };
        Ok(call.hold(&(), page).await?.0)
    }

    async fn stat(&self, key: &str) -> Result<Option<Listed>> {
        let owned = key.to_owned();
        self.ask(Kind::Head, key, move || Ok(path::look_afresh(&owned)?)).await
    }

    async fn read(&self, object: &ObjectRef, range: Range<u64>, urgency: Urgency) -> Result<Body> {
        let call = Call::with_urgency(self, Kind::Get, &object.key, urgency);
        Body::open(read::Version(object.clone()), call, range.start..range.end.min(object.size)).await
    }

    async fn read_small(&self, key: &str, max_bytes: u64) -> Result<Option<(Bytes, Listed)>> {
        let owned = key.to_owned();
        self.ask(Kind::Get, key, move || read::whole(&owned, max_bytes)).await
    }

    fn set_limits(&self, options: &Options) {
        self.contact.link.set_limits(options);
    }

    fn read_window(&self) -> &Window {
        &self.contact.link.reads
    }

    fn impatient(&self, timeout: Duration) -> Arc<dyn Origin> {
        Arc::new(Self { contact: self.contact.impatient(timeout), ..self.clone() })
    }
}

impl From<io::Error> for Fault {
    fn from(error: io::Error) -> Self {
        Self::Answer(error)
    }
}

impl policy::Answer for io::Error {
    fn cure(&self) -> Cure {
        use libc::*;
        match self.raw_os_error() {
            Some(EMFILE | ENFILE | ENOMEM | EAGAIN) => Cure::FewerRequests,
            Some(EIO | ESTALE | EINTR | ETIMEDOUT | ENOTCONN | ESHUTDOWN | EHOSTDOWN | EHOSTUNREACH) => {
                Cure::Time
            }
            _ if self.kind() == io::ErrorKind::NotConnected => Cure::Time,
            _ => Cure::Nothing,
        }
    }
}

fn explain(action: String, error: &io::Error) -> StoreError {
    let cause = error.to_string();
    match error.kind() {
        _ if policy::Answer::cure(error) != Cure::Nothing => {
            StoreError::Unreachable { action, endpoint: "its file system".into(), cause }
        }
        io::ErrorKind::PermissionDenied | io::ErrorKind::ReadOnlyFilesystem => StoreError::Denied {
            action,
            cause,
            advice: "check the directory's permissions, and how it is mounted",
        },
        kind => StoreError::Refused { action, status: 0, code: format!("{kind:?}"), cause },
    }
}

impl Service for Directory {
    type Session = ();
    type Answer = io::Error;

    fn contact(&self) -> &Contact {
        &self.contact
    }

    fn endpoint(&self) -> &str {
        "its file system"
    }

    fn url(&self, key: &str) -> String {
        format!("file:///{key}")
    }

    async fn session(&self) -> Arc<()> {
        Arc::default()
    }

    async fn renew(&self, _: Kind, _: &io::Error, (): &(), _: Instant) -> bool {
        false
    }

    fn explain(&self, action: String, error: io::Error) -> StoreError {
        explain(action, &error)
    }
}
