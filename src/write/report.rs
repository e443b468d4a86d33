//! What the write path tells people: what is owed, what is stuck, and what recovery did.

use std::fmt;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

/// No report names more files than this.
pub(super) const MOST_NAMES: usize = 20;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Owed {
    /// Closed files, and deletes, that are not in the store yet.
    pub files: u64,
    pub bytes: u64,
    /// Of `bytes`, those that running uploads have sent.
    pub sent_bytes: u64,
    pub oldest_seconds: f64,
    /// Files that are still being written.
    pub open_files: u64,
    /// Commit markers and deletes that wait for a failed upload or a lost node.
    pub held_back: u64,
    pub failed_files: u64,
    /// The first few of them.
    pub failures: Vec<Failed>,
    pub spool_dir: Option<PathBuf>,
    pub spool_bytes: u64,
    /// `spool_size`, or less if the drive has less.
    pub spool_capacity_bytes: u64,
    /// What could not be published after a crash, a conflict or a takeover.
    pub set_aside: Vec<SetAside>,
    /// Other writers that stopped while they owed uploads.
    pub lost_writers: Vec<LostWriter>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Failed {
    pub path: String,
    pub cause: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LostWriter {
    pub host: String,
    /// The key of its note. Deleting that object clears it.
    pub note: String,
    /// The directories that it was writing.
    pub dirs: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SetAside {
    pub path: String,
    pub reason: Reason,
    /// Where its bytes are now. Absent for a delete, and where none were left.
    pub kept_at: Option<PathBuf>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reason {
    StillOpen,
    Damaged,
    HeldBack,
    DeleteHeldBack,
    TakenOver,
    Conflict,
}

impl fmt::Display for SetAside {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let why = match self.reason {
            Reason::StillOpen => "was still open",
            Reason::Damaged => "is damaged, or was never synced to disk",
            Reason::HeldBack => {
                "is a commit marker behind a file that was set aside, or part of its checkpoint"
            }
            Reason::DeleteHeldBack => {
                "was not deleted, because a file before it was set aside or another node has taken over"
            }
            Reason::Conflict => "was changed in the store by another writer meanwhile",
            Reason::TakenOver => "belongs to a checkpoint that another node has given up on",
        };
        write!(f, "{} {why}", self.path)?;
        self.kept_at.as_ref().map_or(Ok(()), |place| write!(f, "; kept at {}", place.display()))
    }
}

/// Closed files that are not in the store.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Unsynced {
    /// `s3://bucket/prefix/`.
    pub source: String,
    pub count: u64,
    /// The first few of them.
    pub files: Vec<String>,
    pub cause: Option<String>,
    pub spool_dir: PathBuf,
    /// The first few of the changes that were given up. `count` leaves them out.
    pub set_aside: Vec<SetAside>,
}

impl std::error::Error for Unsynced {}

impl fmt::Display for Unsynced {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if !self.set_aside.is_empty() {
            write!(f, "some changes will not reach {}:", self.source)?;
            self.set_aside.iter().try_for_each(|file| write!(f, "\nset aside: {file}"))?;
            match self.count {
                0 => return Ok(()),
                _ => writeln!(f)?,
            }
        }
        let noun = if self.count == 1 { "change is" } else { "changes are" };
        write!(f, "{} {noun} not in {}: {}", self.count, self.source, self.files.join(", "))?;
        if self.count > self.files.len() as u64 {
            write!(f, ", ...")?;
        }
        if let Some(cause) = &self.cause {
            write!(f, "\ncause: {cause}")?;
        }
        write!(
            f,
            "\nThe data is safe in the spool. While mounted, uploads are retried and `warmfs sync` waits for \
             them; after that, run `warmfs recover -o spool_dir={}`.",
            self.spool_dir.display()
        )
    }
}

/// The outcome of `warmfs recover`.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Recovered {
    /// Spools that dead mounts had left.
    pub spools: u64,
    /// Spools that were left alone because a running daemon has them.
    pub in_use: u64,
    /// Uploads, renames and deletes that were finished.
    pub delivered: u64,
    pub set_aside: Vec<SetAside>,
    /// Files that were set aside before, and are still there.
    pub set_aside_earlier: Vec<PathBuf>,
    /// Why spools could not be finished.
    pub errors: Vec<String>,
}

impl Recovered {
    pub fn is_whole(&self) -> bool {
        self.problems().next().is_none()
    }

    pub fn problems(&self) -> impl Iterator<Item = String> {
        let earlier = self.set_aside_earlier.iter().map(|file| {
            format!("set aside earlier: {}; copy it back if you want it, and delete it", file.display())
        });
        self.set_aside
            .iter()
            .map(|file| format!("set aside: {file}"))
            .chain(earlier)
            .chain(self.errors.iter().cloned())
    }
}

impl fmt::Display for Recovered {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.spools {
            0 => write!(f, "nothing to recover")?,
            spools => write!(f, "abandoned spools: {spools}; changes delivered: {}", self.delivered)?,
        }
        if self.in_use > 0 {
            write!(f, "\nspools of running mounts, left alone: {}", self.in_use)?;
        }
        Ok(())
    }
}
