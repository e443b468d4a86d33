//! The [`Core`] behind its lock, and the journal that records its changes. The tasks that do I/O share this.

use std::io;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant, SystemTime};

use parking_lot::Mutex;
use tokio::runtime::{Handle, RuntimeFlavor};
use tokio::sync::futures::Notified;
use tokio::sync::{Notify, Semaphore};
use tokio_util::task::TaskTracker;

use super::blob::Blob;
use super::core::Core;
use super::journal::{Journal, Record, Replayed};
use super::lease::Revoked;
use super::rules::Rules;
use super::spool::{Spool, is_full};
use crate::handover::{Handover, Table, Tag};
use crate::origin::StoreError;

/// The journal space that one change takes until it is stored, with a key of usual length.
const BYTES_A_CHANGE: u64 = 1024;
/// Kept free in the journal besides, for closes and the lease.
const SPARE_BYTES: u64 = 128 << 10;
/// A drive that hangs takes no more threads than this for syncs and copies.
const MOST_JOBS: usize = 64;
/// The two clocks differ by more than this only if the machine was suspended, or its time was set.
const CLOCK_JUMP: Duration = Duration::from_secs(1);

pub const REVOKED: Table<(), Revoked> = Table::new(Tag::Revoked);

/// A failure that stops all changes, such as a lease that can't be written.
#[derive(Clone)]
pub struct Stall {
    pub cause: String,
    pub at: Instant,
}

/// When the lease ends, with one moment read on both the steady and the wall clock. The steady clock stops while the
/// machine is suspended, so comparing them shows a suspension.
#[derive(Clone, Copy)]
struct Validity {
    steady: Instant,
    wall: SystemTime,
    until: Option<Instant>,
}

impl Validity {
    fn has_slept(&self) -> bool {
        self.wall.elapsed().is_ok_and(|wall| wall > self.steady.elapsed() + CLOCK_JUMP)
    }
}

pub struct Books {
    rules: Rules,
    spool: Arc<Spool>,
    journal: Journal,
    core: Mutex<Core>,
    validity: Mutex<Validity>,
    stall: Mutex<Option<Stall>>,
    /// Wakes the task that starts steps.
    work: Notify,
    /// Wakes everyone who waits for uploads, the lease or room.
    progress: Notify,
    tasks: TaskTracker,
    jobs: Arc<Semaphore>,
    handover: OnceLock<Handover>,
}

fn room_for(core: &Core) -> u64 {
    (core.plan().len() + core.drafts().len()) as u64 * BYTES_A_CHANGE
}

impl Books {
    /// Also returns the journal records that making `core` has queued.
    fn new(spool: Arc<Spool>, mut core: Core) -> (Arc<Self>, Vec<Record>) {
        let mut news = Vec::new();
        core.take_records(|records| news = records);
        let validity = Validity { steady: Instant::now(), wall: SystemTime::now(), until: None };
        let books = Self {
            rules: core.rules().clone(),
            journal: Journal::new(spool.dir()),
            spool,
            core: Mutex::new(core),
            validity: Mutex::new(validity),
            stall: Mutex::default(),
            work: Notify::new(),
            progress: Notify::new(),
            tasks: TaskTracker::new(),
            jobs: Arc::new(Semaphore::new(MOST_JOBS)),
            handover: OnceLock::new(),
        };
        (Arc::new(books), news)
    }

    /// Blocking. `core` was restored from `earlier`.
    pub fn open(spool: Arc<Spool>, core: Core, earlier: &Replayed) -> io::Result<Arc<Self>> {
        let (books, news) = Self::new(spool, core);
        match books.rewrite_journal() {
            Err(error) if is_full(&error) && earlier.len > 0 => books.go_on(news, earlier)?,
            rewritten => rewritten?,
        }
        Ok(books)
    }

    /// The same, but it waits for no sync.
    pub fn resume(spool: Arc<Spool>, core: Core, earlier: &Replayed) -> io::Result<Arc<Self>> {
        let (books, news) = Self::new(spool, core);
        books.go_on(news, earlier).map(|()| books)
    }

    /// Uses the earlier journal's file.
    fn go_on(&self, mut news: Vec<Record>, earlier: &Replayed) -> io::Result<()> {
        let snapshot = self.core.lock().snapshot(earlier.head.next_file);
        news.extend(snapshot.into_iter().filter(|record| !earlier.has(record)));
        self.journal.resume(earlier.len)?;
        self.journal.append(&news);
        self.journal.flush();
        Ok(())
    }

    /// Blocking. From now on, records in the handover what the next server needs.
    pub fn keep(&self, handover: &Handover) -> io::Result<()> {
        self.journal.keep(self.handover.get_or_init(|| handover.clone()))
    }

    pub fn handover(&self) -> Handover {
        self.handover.get().cloned().unwrap_or_default()
    }

    pub fn rules(&self) -> &Rules {
        &self.rules
    }

    pub fn spool(&self) -> &Arc<Spool> {
        &self.spool
    }

    pub fn journal(&self) -> &Journal {
        &self.journal
    }

    pub fn tasks(&self) -> &TaskTracker {
        &self.tasks
    }

    pub fn whole_key(&self, key: &str) -> String {
        format!("{}{key}", self.rules.prefix)
    }

    pub fn read<T>(&self, look: impl FnOnce(&Core) -> T) -> T {
        look(&self.core.lock())
    }

    /// After a crash, all that `change` did has happened or none of it. Returns once its records are in the
    /// journal, so the caller holds no lock.
    pub fn edit<T>(&self, change: impl FnOnce(&mut Core) -> T) -> T {
        let changed = self.edit_quietly(change);
        self.wake();
        changed
    }

    /// The same, but it doesn't wake the dispatcher. For changes that can't let a step start.
    pub fn edit_quietly<T>(&self, change: impl FnOnce(&mut Core) -> T) -> T {
        let (changed, has_records) = self.book(change);
        has_records.then(|| self.flush());
        changed
    }

    /// Returns once all changes so far are in the journal. To be awaited before the store is told of any.
    pub async fn flushed(self: &Arc<Self>) {
        if !self.journal.is_flushed() {
            // This bypasses the limit of `MOST_JOBS`, since long copies and syncs may have taken all of those
            // threads.
            let books = self.clone();
            _ = self.tasks.spawn_blocking(move || books.journal.flush()).await;
        }
    }

    pub fn flush(&self) {
        if !self.journal.is_flushed() {
            on_drive(|| self.journal.flush());
        }
    }

    /// Waits for no drive.
    pub fn edit_in_memory<T>(&self, change: impl FnOnce(&mut Core) -> T) -> T {
        self.book(change).0
    }

    /// Also returns whether the change has queued records.
    fn book<T>(&self, change: impl FnOnce(&mut Core) -> T) -> (T, bool) {
        let core = &mut *self.core.lock();
        let (steady, wall) = (Instant::now(), SystemTime::now());
        if self.validity.lock().has_slept() {
            core.lapse();
        }
        let revoked = core.revoked();
        let (changed, mut has_records) = (change(core), false);
        if let Some(level) = core.revoked().filter(|level| Some(*level) != revoked) {
            self.handover().put(REVOKED, &(), &level);
        }
        core.take_records(|records| {
            self.journal.append(&records);
            has_records = true;
        });
        *self.validity.lock() = Validity { steady, wall, until: core.lease().valid_until() };
        (changed, has_records)
    }

    /// Changes where a blob is, and journals that.
    pub fn update(&self, blob: &Blob, change: impl FnOnce(&Blob)) {
        self.edit_quietly(|core| {
            change(blob);
            core.journal(Record::blob(blob));
        });
    }

    /// Whether the lease still covers a step that has begun.
    pub fn holds_lease(&self) -> bool {
        let validity = *self.validity.lock();
        validity.until > Some(Instant::now()) && !validity.has_slept()
    }

    /// Blocking. Fails unless the journal has room for so many more changes, and then for delivering all that is owed.
    /// A delete may use most of the spare room, since it is how the drive is freed.
    pub fn reserve(&self, changes: usize, is_delete: bool) -> io::Result<()> {
        let spare = if is_delete { SPARE_BYTES / 4 } else { SPARE_BYTES };
        self.journal.reserve(self.read(room_for) + changes as u64 * BYTES_A_CHANGE + spare)
    }

    /// Blocking.
    pub fn rewrite_journal(&self) -> io::Result<()> {
        self.journal.rewrite(|taken| {
            let core = &mut *self.core.lock();
            taken();
            (core.snapshot(self.spool.next_file_id()), room_for(core) + SPARE_BYTES)
        })
    }

    pub fn wake(&self) {
        self.work.notify_one();
    }

    pub fn work(&self) -> Notified<'_> {
        self.work.notified()
    }

    pub fn progressed(&self) {
        self.progress.notify_waiters();
    }

    pub fn progress(&self) -> Notified<'_> {
        self.progress.notified()
    }

    pub async fn until(&self, mut is_done: impl FnMut(&Core) -> bool) {
        loop {
            let progress = self.progress();
            if self.read(&mut is_done) {
                return;
            }
            progress.await;
        }
    }

    /// As [`Self::until`], but fails with the cause of a stall that comes first.
    pub async fn until_stalled(&self, mut is_done: impl FnMut(&Core) -> bool) -> Result<(), String> {
        let (began, mut stall) = (Instant::now(), None);
        self.until(|core| {
            let is_done = is_done(core);
            stall = self.stalled().filter(|stall| stall.at >= began && !is_done);
            is_done || stall.is_some()
        })
        .await;
        stall.map_or(Ok(()), |stall| Err(stall.cause))
    }

    pub fn stalled(&self) -> Option<Stall> {
        self.stall.lock().clone()
    }

    pub fn stall(&self, error: &StoreError) {
        let stall = Stall { cause: error.to_string(), at: Instant::now() };
        if self.stall.lock().replace(stall).is_none() {
            tracing::warn!("uploads are stalled: {error}");
        }
        self.progressed();
    }

    pub fn end_stall(&self) {
        *self.stall.lock() = None;
    }

    /// Runs disk work off the runtime's threads.
    pub async fn blocking<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let (books, turn) = (self.clone(), self.jobs.clone().acquire_owned().await);
        self.tasks.spawn_blocking(move || (vital(|| work(&books)), drop(turn)).0).await?
    }
}

/// Runs brief work on the spool's drive. If this is one of the runtime's threads, another takes its place meanwhile.
pub fn on_drive<T>(work: impl FnOnce() -> T) -> T {
    match Handle::try_current().map(|runtime| runtime.runtime_flavor()) {
        Ok(RuntimeFlavor::MultiThread) => tokio::task::block_in_place(work),
        _ => work(),
    }
}

/// Ends the process if it is dropped by a panic. Otherwise the work that the panicking task held would be owed for
/// ever. The next server, mount or `recover` finishes it from the journal.
struct Vital;

impl Drop for Vital {
    fn drop(&mut self) {
        if std::thread::panicking() {
            tracing::error!(
                "the write side has failed; the next mount or `warmfs recover` delivers what is owed"
            );
            std::process::abort();
        }
    }
}

fn vital<T>(work: impl FnOnce() -> T) -> T {
    let _vital = Vital;
    work()
}

/// A task whose panic ends the process.
pub async fn vital_task<T>(task: impl Future<Output = T>) -> T {
    let mut task = std::pin::pin!(task);
    std::future::poll_fn(|context| vital(|| task.as_mut().poll(context))).await
}

#[cfg(test)]
mod tests {
    use std::os::unix::process::ExitStatusExt;

    #[test]
    #[ignore = "the next test runs it in a process of its own"]
    fn a_task_panics() {
        let runtime = tokio::runtime::Runtime::new().unwrap();
        drop(runtime.block_on(runtime.spawn(super::vital_task(async { panic!("in an upload") }))));
    }

    #[test]
    fn a_panic_in_a_task_ends_the_process() {
        let mut tests = std::process::Command::new(std::env::current_exe().unwrap());
        let output = tests.args(["--ignored", "books::tests::a_task_panics"]).output().unwrap();
        assert_eq!(output.status.signal(), Some(libc::SIGABRT), "{output:?}");
    }
}
