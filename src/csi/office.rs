//! The lock on a state directory, which one driver holds at a time. A newer driver asks for it, and the older takes
//! it back if the newer one fails.
//!
//! Two `flock`s do this, since the drivers are in different containers and either may be killed. `lock` is held by
//! the driver in charge. `wanted` is held by one that has not yet taken over all mounts.

use std::fs::{File, TryLockError};
use std::io;
use std::path::Path;

pub struct Office {
    lock: File,
    wanted: File,
}

impl Office {
    pub fn of(state_dir: &Path) -> io::Result<Self> {
        crate::private_dir::private_dir(state_dir)?;
        let open = |name| File::options().append(true).create(true).open(state_dir.join(name));
        Ok(Self { lock: open("lock")?, wanted: open("wanted")? })
    }

    /// Blocking. Returns whether another driver had to leave.
    pub fn enter(&self) -> io::Result<bool> {
        self.wanted.lock()?;
        let was_taken = !is_had(self.lock.try_lock())?;
        self.lock.lock().map(|()| was_taken)
    }

    /// Blocking, for a driver that has left. Returns whether the newer one failed, and this one is in charge again.
    pub fn enter_again(&self) -> io::Result<bool> {
        self.wanted.lock()?;
        is_had(self.lock.try_lock())
    }

    /// Called once all mounts are taken over. The old driver then no longer returns, and a newer one may ask for the
    /// lock.
    pub fn settle(&self) -> io::Result<()> {
        self.wanted.unlock()
    }

    pub fn is_wanted(&self) -> io::Result<bool> {
        let is_free = is_had(self.wanted.try_lock())?;
        self.wanted.unlock().map(|()| !is_free)
    }
}

fn is_had(attempt: Result<(), TryLockError>) -> io::Result<bool> {
    match attempt {
        Err(TryLockError::WouldBlock) => Ok(false),
        attempt => Ok(attempt.map(|()| true)?),
    }
}
