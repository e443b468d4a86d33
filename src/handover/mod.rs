//! What a server leaves for the one that replaces it: records in a log, and open files. The keeper holds both.
//!
//! - A server can die between any two instructions. A [`Batch`] is in the log whole or not at all.
//! - Whatever the kernel has been told is in the log before it is told.
//! - The log is in memory, and ends with the keeper. What must outlive the keeper is in the spool's journal.

mod log;
mod moment;
mod table;

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use nix::sys::memfd::{MFdFlags, memfd_create};
use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;

use self::log::Log;
pub use self::moment::{Moment, Time};
pub use self::table::{Batch, Table, Tag};

/// Covers every table's types, the index's memory, the keeper's messages and what INIT asks of the kernel. Raise it
/// with any change to those: the records don't describe themselves.
pub const VERSION: u32 = 2;
/// The versions that a server takes over. Version 1 lacks some tables, and its index lacks attributes.
pub const READABLE: std::ops::RangeInclusive<u32> = 1..=VERSION;

/// The keeper, as a server sees it.
pub trait Holder: Send + Sync {
    /// Replaces what it holds under that name.
    fn hold(&self, name: &str, file: BorrowedFd);
    /// Closes all that it holds under names that begin so.
    fn release(&self, prefix: &str);
    /// What it held under that name when this server started. Each can be taken once.
    fn inherited(&self, name: &str) -> Option<File>;
    /// Tells the keeper that the state is incomplete, so that no other server takes over.
    fn forfeit(&self, cause: String);
}

/// The state of one mount, or of the daemon. The default keeps nothing.
#[derive(Clone, Default)]
pub struct Handover(Option<Arc<Shared>>);

type Rows = Vec<(Vec<u8>, Vec<u8>)>;

struct Shared {
    holder: Arc<dyn Holder>,
    /// How the names of its files begin.
    scope: String,
    is_resumed: bool,
    is_on: AtomicBool,
    log: Mutex<Option<Log>>,
    inherited: Mutex<HashMap<u8, Rows>>,
    /// See [`Handover::remove_later`].
    later: Mutex<Batch>,
}

/// A file in memory, with no name.
pub fn memory_file(name: &str) -> io::Result<File> {
    Ok(memfd_create(format!("warmfs-{name}").as_str(), MFdFlags::MFD_CLOEXEC)?.into())
}

impl Handover {
    /// Drops what was kept under `scope`. Unless it `is_on`, it holds files but keeps no records.
    pub fn begin(holder: &Arc<dyn Holder>, scope: &str, is_on: bool) -> Self {
        let handover = Self::of(holder, scope, false, HashMap::new());
        handover.release("");
        let create = || {
            let files = [memory_file("log")?, memory_file("log")?];
            files.iter().enumerate().for_each(|(at, file)| handover.hold(&format!("log-{at}"), file));
            Log::create(files)
        };
        match is_on.then(create) {
            Some(Ok(log)) => handover.switch(Some(log)),
            Some(Err(error)) => holder.forfeit(format!("its state can't be kept: {error}")),
            None => {}
        }
        handover
    }

    /// Goes on with what the last server kept under `scope`.
    pub fn resume(holder: &Arc<dyn Holder>, scope: &str) -> io::Result<Self> {
        let file = |at| holder.inherited(&format!("{scope}/log-{at}")).ok_or_else(|| missing("log"));
        let mut inherited: HashMap<u8, Rows> = HashMap::new();
        let log = Log::open([file(0)?, file(1)?], |key, value| {
            if let [tag, key @ ..] = key {
                inherited.entry(*tag).or_default().push((key.to_vec(), value.to_vec()));
            }
        })?;
        let handover = Self::of(holder, scope, true, inherited);
        handover.switch(Some(log));
        Ok(handover)
    }

    fn of(holder: &Arc<dyn Holder>, scope: &str, is_resumed: bool, inherited: HashMap<u8, Rows>) -> Self {
        let (is_on, log, later) = Default::default();
        let (holder, scope, inherited) = (holder.clone(), format!("{scope}/"), inherited.into());
        Self(Some(Arc::new(Shared { holder, scope, is_resumed, is_on, log, inherited, later })))
    }

    fn switch(&self, log: Option<Log>) {
        if let Some(shared) = &self.0 {
            shared.is_on.store(log.is_some(), Relaxed);
            *shared.log.lock() = log;
        }
    }

    /// Whether records are kept.
    pub fn is_on(&self) -> bool {
        self.on().is_some()
    }

    fn on(&self) -> Option<&Shared> {
        self.0.as_deref().filter(|shared| shared.is_on.load(Relaxed))
    }

    /// Whether this server has taken over from another.
    pub fn is_resumed(&self) -> bool {
        self.0.as_ref().is_some_and(|shared| shared.is_resumed)
    }

    /// Gives up on takeover. The mount goes on, but will end with this server.
    pub fn forfeit(&self, cause: impl std::fmt::Display) {
        if let Some(shared) = self.on() {
            shared.holder.forfeit(cause.to_string());
            self.switch(None);
        }
    }

    pub fn hold(&self, name: &str, file: impl AsFd) {
        self.0.iter().for_each(|shared| shared.holder.hold(&[&shared.scope, name].concat(), file.as_fd()));
    }

    pub fn release(&self, prefix: &str) {
        self.0.iter().for_each(|shared| shared.holder.release(&[&shared.scope, prefix].concat()));
    }

    /// A file that the last server had the keeper hold.
    pub fn file(&self, name: &str) -> io::Result<File> {
        let inherited = |shared: &Arc<Shared>| shared.holder.inherited(&[&shared.scope, name].concat());
        self.0.as_ref().and_then(inherited).ok_or_else(|| missing(name))
    }

    /// HOT. Empties `batch` into the log.
    pub fn commit(&self, batch: &mut Batch) {
        if let Some(shared) = self.on().filter(|_| !batch.is_empty()) {
            let mut log = shared.log.lock();
            if let Some(Err(error)) = log.as_mut().map(|log| log.append(batch.bytes()?)) {
                // Under the lock, so that no thread answers the kernel before the keeper has been told.
                shared.holder.forfeit(format!("its state can't be kept: {error}"));
                shared.is_on.store(false, Relaxed);
                *log = None;
            }
        }
        batch.clear();
    }

    /// Commits what `fill` adds, which is called only if records are kept.
    pub fn record(&self, fill: impl FnOnce(&mut Batch)) {
        if self.is_on() {
            let mut batch = Batch::default();
            fill(&mut batch);
            self.commit(&mut batch);
        }
    }

    pub fn put<K: Serialize, V: Serialize>(&self, table: Table<K, V>, key: &K, value: &V) {
        self.record(|batch| batch.put(table, key, value));
    }

    pub fn remove<K: Serialize, V>(&self, table: Table<K, V>, key: &K) {
        self.record(|batch| batch.remove(table, key));
    }

    /// Removes a record with the next batch that is passed to [`Self::add_removals`]. For records that others may
    /// refer to until the current change is committed.
    pub fn remove_later<K: Serialize, V>(&self, table: Table<K, V>, key: &K) {
        self.on().iter().for_each(|shared| shared.later.lock().remove(table, key));
    }

    pub fn add_removals(&self, batch: &mut Batch) {
        self.on().iter().for_each(|shared| batch.take_from(&mut shared.later.lock()));
    }

    /// The last server's rows, in no order. Each table can be taken once.
    pub fn take<K: DeserializeOwned, V: DeserializeOwned>(
        &self,
        table: Table<K, V>,
    ) -> io::Result<Vec<(K, V)>> {
        let rows = self.0.as_ref().and_then(|shared| shared.inherited.lock().remove(&table.tag()));
        rows.into_iter().flatten().map(|(key, value)| table.decode(&key, &value)).collect()
    }

    pub fn take_one<V: DeserializeOwned>(&self, table: Table<(), V>) -> io::Result<Option<V>> {
        Ok(self.take(table)?.pop().map(|((), value)| value))
    }
}

/// The error for something that the state should have.
pub fn missing(what: &str) -> io::Error {
    io::Error::other(format!("the state of the last server lacks its {what}"))
}

#[cfg(test)]
mod tests;
