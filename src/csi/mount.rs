//! One daemon's mount. It serves either one writing pod or any number of reading ones.

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use nix::mount::MsFlags;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use parking_lot::Mutex;
use tonic::Code;

use super::identity::Credentials;
use super::records::{self, entries, unless_missing};
use super::refusal::Refusal;
use super::volume::{Defaults, Volume};
use super::worker::{Task, Worker};
use crate::config::{Access, MountPlan, Settings};
use crate::control::{Client, MountTable, WhenBusy};
use crate::private_dir::private_dir;

const RECORD: &str = "volume.json";
const POLL: Duration = Duration::from_millis(20);

pub struct Mount {
    pub id: String,
    pub volume: Volume,
    pub access: Access,
    plan: MountPlan,
    dir: PathBuf,
    /// Held while its daemon or its targets change.
    pub turn: Mutex<()>,
    /// Held while the daemon's lock is tested, since one test would make another see the lock as taken.
    looking: Mutex<()>,
    /// Why its last delivery failed.
    pub trouble: Mutex<Option<String>>,
}

impl Mount {
    /// Changes nothing yet.
    pub fn new(volume: Volume, defaults: &Defaults) -> anyhow::Result<Self> {
        let (id, given) = (format!("{:016x}", fastrand::u64(..)), Settings::parse_all(&defaults.options)?);
        let spools =
            if given.has("spool_dir") { given.alone()?.spool_dir } else { defaults.state_dir.join("spool") };
        Self::of(Record { volume, spool_dir: spools.join(&id) }, id, defaults)
    }

    fn of(Record { volume, spool_dir }: Record, id: String, defaults: &Defaults) -> anyhow::Result<Self> {
        let (plan, dir) = (volume.plan(defaults, &spool_dir)?, defaults.state_dir.join("mounts").join(&id));
        let (turn, looking, trouble) = Default::default();
        Ok(Self { id, volume, access: plan.mounts[0].options.access, plan, dir, turn, looking, trouble })
    }

    pub fn load_all(defaults: &Defaults) -> anyhow::Result<Vec<Self>> {
        let mut all = Vec::new();
        for dir in entries(&defaults.state_dir.join("mounts"))? {
            if dir.join(RECORD).exists() {
                let id = dir.file_name().unwrap_or_default().to_string_lossy().into_owned();
                all.push(Self::of(records::read(&dir.join(RECORD))?, id, defaults)?);
            } else {
                // A directory without a record was only used for a check, or was being removed.
                _ = remove_files(&dir);
            }
        }
        Ok(all)
    }

    pub fn point(&self) -> PathBuf {
        self.dir.join("mnt")
    }

    fn spool_dir(&self) -> &Path {
        &self.plan.daemon.spool_dir
    }

    pub fn record(&self) -> io::Result<()> {
        private_dir(&self.dir)?;
        records::write(
            &self.dir.join(RECORD),
            &Record { volume: self.volume.clone(), spool_dir: self.spool_dir().into() },
        )
    }

    pub fn give(&self, credentials: &Credentials) -> io::Result<()> {
        private_dir(&self.dir).and_then(|()| credentials.store(&self.dir))
    }

    pub fn run(&self, task: Task) -> Result<(), Refusal> {
        let lock = {
            let _looking = self.looking.lock();
            let lock = self.lock_file()?;
            lock.lock_shared().map(|()| lock)?
        };
        let environment = self.volume.identity.environment(&self.dir);
        let worker = Worker { plan: self.plan.clone(), dir: self.dir.clone(), environment };
        worker.run(task, matches!(task, Task::Mount | Task::TakeOver).then_some(lock))
    }

    fn lock_file(&self) -> io::Result<File> {
        File::options().read(true).append(true).create(true).open(self.dir.join("keeper"))
    }

    pub fn has_daemon(&self) -> bool {
        let _looking = self.looking.lock();
        // Unlock explicitly. Closing would not release the lock while a child that is being spawned has a copy of the
        // descriptor.
        let look = |lock: File| lock.try_lock().map(|()| lock.unlock());
        matches!(self.lock_file().map(look), Ok(Err(TryLockError::WouldBlock)))
    }

    /// Returns whether the daemon has ended within `patience`.
    pub fn wait_for_end(&self, patience: Duration) -> bool {
        let deadline = Instant::now() + patience;
        while self.has_daemon() && Instant::now() < deadline {
            std::thread::sleep(POLL);
        }
        !self.has_daemon()
    }

    pub fn is_served(&self) -> bool {
        self.has_daemon() && MountTable::read().is_ok_and(|table| table.warmfs_at(&self.point()).is_some())
    }

    /// Whether `target` shows the mount that is there now.
    pub fn is_at(&self, target: &Path) -> io::Result<bool> {
        let table = MountTable::read()?;
        let [own, bound] =
            [self.point(), table.resolve(target)?].map(|it| table.warmfs_at(&it).map(|it| it.device));
        Ok(own.is_some() && own == bound)
    }

    pub fn bind(&self, target: &Path) -> Result<(), Refusal> {
        if self.is_at(target)? {
            return Ok(());
        }
        detach(target)?;
        let bind = || {
            fs::create_dir_all(target)?;
            Ok(nix::mount::mount(Some(&self.point()), target, None::<&str>, MsFlags::MS_BIND, None::<&str>)?)
        };
        bind().map_err(|error: io::Error| {
            Refusal::new(Code::Internal, format!("cannot mount on {}: {error}", target.display()))
        })
    }

    /// Has the daemon unmount, upload what it owes, and exit.
    pub fn stop(&self) -> Result<(), Refusal> {
        // Unmounting alone would not end the daemon if another namespace still has a copy of the mount.
        let pid = Client::connect(&self.point()).map(|client| client.pid()).ok().filter(|pid| *pid > 0);
        pid.map(|pid| kill(Pid::from_raw(pid), Signal::SIGTERM));
        detach(&self.point())
    }

    /// Uploads what a daemon that has ended left behind.
    pub fn deliver(&self) -> Result<(), Refusal> {
        let is_owing = self.access == Access::Rw && crate::write::has_spools(self.spool_dir());
        let outcome = if is_owing { self.run(Task::Deliver) } else { Ok(()) };
        *self.trouble.lock() = outcome.as_ref().err().map(|refusal| refusal.message.clone());
        outcome
    }

    /// For one that has no daemon and owes nothing. Files that were set aside stay.
    pub fn remove(&self) -> io::Result<()> {
        match self.access {
            Access::Overlay => unless_missing(fs::remove_dir_all(self.spool_dir()))?,
            _ => _ = fs::remove_dir(self.spool_dir()),
        }
        unless_missing(fs::remove_file(self.dir.join(RECORD)))?;
        unless_missing(remove_files(&self.dir))
    }
}

#[derive(serde::Serialize, serde::Deserialize)]
struct Record {
    #[serde(flatten)]
    volume: Volume,
    /// The next driver may have another `spool_dir`.
    spool_dir: PathBuf,
}

/// Never recursive, since that could delete through a mount.
fn remove_files(dir: &Path) -> io::Result<()> {
    unless_missing(fs::remove_dir(dir.join("mnt")))?;
    fs::read_dir(dir)?.try_for_each(|entry| fs::remove_file(entry?.path()))?;
    fs::remove_dir(dir)
}

/// Takes every warmfs mount off `path`. Those who still use one keep it.
pub fn detach(path: &Path) -> Result<(), Refusal> {
    loop {
        let table = MountTable::read()?;
        let Some(entry) = table.warmfs_at(&table.resolve(path)?) else { return Ok(()) };
        entry.detach(WhenBusy::Lazy).map_err(|error| Refusal::new(Code::Internal, error.to_string()))?;
    }
}
