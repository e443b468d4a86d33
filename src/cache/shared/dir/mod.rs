//! A directory that all nodes have, as the shared tier.
//!
//! ```text
//! v1/N/XX/NAME     a value of generation N; XX is the start of its name
//! v1/N/tickets/K   taken by the node that may write that much of the generation
//! v1/N.old/        a generation that is being removed
//! leases/XX/NAME   an empty file, touched while its node lives
//! ```
//!
//! Nothing is synced: a value that was cut short fails its checksum.

mod room;

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use bytes::Bytes;

use self::room::Room;
use super::backend::{Backend, Fault, LEASE_TIME};
use crate::cache::item::Key;
use crate::config::Location;
use crate::origin::Threads;

const SILENCE: Duration = Duration::from_secs(3);
/// Allows for the file server's clock, which stamps the leases, differing from ours.
const CLOCK_SLACK: Duration = Duration::from_secs(3);
const THREADS: usize = 32;

#[derive(Clone)]
pub struct Directory {
    pub location: Location,
    root: PathBuf,
    room: Arc<Room>,
    threads: Threads,
}

impl From<io::Error> for Fault {
    fn from(error: io::Error) -> Self {
        use io::ErrorKind::*;
        match error.kind() {
            // A directory that we can't write still serves what other nodes put there.
            PermissionDenied | ReadOnlyFilesystem | StorageFull | QuotaExceeded => {
                Self::Declined(error.to_string())
            }
            _ => Self::Down(error.to_string()),
        }
    }
}

fn unless_absent<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        // On NFS, a file that another node has removed is stale.
        Err(error)
            if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::StaleNetworkFileHandle) =>
        {
            Ok(None)
        }
        outcome => outcome.map(Some),
    }
}

/// Succeeds also if it is there.
fn make_dir(path: &Path) -> io::Result<()> {
    fs::create_dir(path)
        .or_else(|error| if error.kind() == io::ErrorKind::AlreadyExists { Ok(()) } else { Err(error) })
}

/// Makes its directory if need be, but none above that. `None` if the file is there already.
fn create(path: &Path) -> io::Result<Option<File>> {
    let created = File::create_new(path).or_else(|error| match (error.kind(), path.parent()) {
        (io::ErrorKind::NotFound, Some(dir)) => make_dir(dir).and_then(|()| File::create_new(path)),
        _ => Err(error),
    });
    match created {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(None),
        created => created.map(Some),
    }
}

fn file_of(dir: &Path, name: Key) -> PathBuf {
    let name = name.to_string();
    dir.join(&name[..2]).join(name)
}

impl Directory {
    pub fn parse(url: &str, limit_bytes: u64) -> Result<Self, String> {
        let location = url.parse::<Location>().map_err(|error| error.to_string())?;
        let root = location.directory().unwrap_or_default();
        let room = Arc::new(Room::new(root.join("v1"), limit_bytes));
        Ok(Self { location, root, room, threads: Threads::new(THREADS) })
    }

    fn lease(&self, name: Key) -> PathBuf {
        file_of(&self.root.join("leases"), name)
    }
}

#[async_trait::async_trait]
impl Backend for Directory {
    fn silence(&self) -> Duration {
        SILENCE
    }

    /// The root is never made: where it is missing, the file system is probably not mounted.
    async fn probe(&self, _lane: u32) -> Result<(), Fault> {
        let root = self.root.clone();
        let probe = move || {
            fs::read_dir(&root).map_err(|error| Fault::Down(error.to_string()))?;
            // A node that may only read finds out at its first write.
            ["v1", "leases"].into_iter().for_each(|dir| _ = make_dir(&root.join(dir)));
            Ok(())
        };
        self.threads.run(probe).await
    }

    async fn get(&self, name: Key, max_bytes: u64) -> Result<Option<Bytes>, Fault> {
        let room = self.room.clone();
        let get = move || {
            for (age, generation) in room.generations()?.into_iter().enumerate() {
                let path = file_of(&generation, name);
                if age == 0 {
                    // Opening a directory makes NFS forget which names it has found absent there.
                    _ = path.parent().map(File::open);
                }
                let Some(file) = unless_absent(File::open(path))? else { continue };
                let mut bytes = Vec::with_capacity(max_bytes as usize + 1);
                let len = unless_absent(file.take(max_bytes + 1).read_to_end(&mut bytes))?;
                return Ok(len.filter(|len| *len as u64 <= max_bytes).map(|_| bytes.into()));
            }
            Ok(None)
        };
        self.threads.run(get).await
    }

    async fn put(&self, name: Key, value: Bytes, _lifetime: Option<Duration>) -> Result<(), Fault> {
        let room = self.room.clone();
        let put = move || {
            let path = file_of(&room.take(value.len() as u64)?, name);
            let unfinished = path.with_extension(format!("{:016x}", fastrand::u64(..)));
            let write = || {
                create(&unfinished)?.map_or(Ok(()), |mut file| io::Write::write_all(&mut file, &value))?;
                fs::rename(&unfinished, &path)
            };
            // Its generation may have been retired meanwhile.
            Ok(unless_absent(write()).map(drop).inspect_err(|_| _ = fs::remove_file(&unfinished))?)
        };
        self.threads.run(put).await
    }

    async fn acquire(&self, name: Key) -> Result<bool, Fault> {
        let path = self.lease(name);
        let acquire = move || {
            if create(&path)?.is_some() {
                return Ok(true);
            }
            let touched = unless_absent(File::open(&path).and_then(|lease| lease.metadata()?.modified()))?;
            if touched.is_some_and(|at| at.elapsed().is_ok_and(|age| age > LEASE_TIME + CLOCK_SLACK)) {
                unless_absent(fs::remove_file(&path))?;
            }
            Ok(false)
        };
        self.threads.run(acquire).await
    }

    async fn renew(&self, name: Key) -> Result<(), Fault> {
        let path = self.lease(name);
        let touch = move || File::open(path).and_then(|lease| lease.set_modified(SystemTime::now()));
        self.threads.run(|| Ok(unless_absent(touch()).map(drop)?)).await
    }

    async fn release(&self, name: Key) -> Result<(), Fault> {
        let path = self.lease(name);
        self.threads.run(|| Ok(unless_absent(fs::remove_file(path)).map(drop)?)).await
    }
}
