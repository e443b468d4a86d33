//! The pending manifest as a lease: who may write a revision.
//!
//! - The first to claim a prefix keeps it while it lives, so a loser uploads nothing.
//! - Every write of `_SUCCESS.json` is conditional on the version before, so one run completes it.
//! - A claim is taken over only when its process is known to be gone, or has been silent for its
//!   whole lease. That is timed by watching, so clocks need not agree.

use std::time::{Duration, Instant, SystemTime};

use anyhow::{anyhow, bail};
use bytes::Bytes;
use nix::errno::Errno;
use nix::unistd::Pid;
use tokio_util::sync::CancellationToken;

use super::Progress;
use crate::config::{Location, Options, boot_id, host_name};
use crate::manifest::{self, Digest, Head, Holder, Input, MANIFEST_NAME, MAX_HEAD_BYTES};
use crate::origin::s3::{PutOptions, Store};
use crate::origin::{Condition, StoreError};

const BEAT: Duration = Duration::from_secs(5);
const LEASE: Duration = Duration::from_secs(30);
/// However long a lease someone else wrote.
const LONGEST_WAIT: Duration = Duration::from_secs(300);
const POLL: Duration = Duration::from_millis(500);
/// Without conditional writes: how long a rival's claim gets to land on top of ours.
const SETTLE: Duration = Duration::from_secs(2);

/// A prefix that nobody is writing.
pub struct Vacancy {
    store: Store,
    location: Location,
    /// What an earlier run left, and its ETag.
    left: Option<(Head, String)>,
}

impl Vacancy {
    /// Fails if the revision is complete or its holder is alive.
    pub async fn find(location: &Location, options: &Options, progress: &Progress) -> anyhow::Result<Self> {
        // A client of its own, so that beats don't queue behind the data.
        let store =
            Store::connect(&location.bucket, &Options { upload_limit: None, ..options.clone() }).await?;
        let mut watched: Option<(Holder, Instant)> = None;
        let left = loop {
            let (head, etag) = match manifest::probe(&store, location).await? {
                None => break None,
                Some((None, _)) => {
                    bail!("{location}{MANIFEST_NAME} is not a warmfs manifest, and is left alone")
                }
                Some((Some(head), listed)) => (head, listed.etag),
            };
            if head.is_complete() {
                bail!(
                    "{location} is already a complete revision, and those are write-once; use a new prefix"
                );
            }
            let Some(holder) = head.holder.as_ref().filter(|holder| !is_gone(holder)) else {
                break Some((head, etag));
            };
            let (first, since) = watched.get_or_insert_with(|| (holder.clone(), Instant::now()));
            if since.elapsed() >= Duration::from_secs(holder.lease_seconds).min(LONGEST_WAIT)
                && first == holder
            {
                break Some((head, etag));
            }
            if first != holder {
                let Holder { command, pid, host, .. } = holder;
                bail!("another writer is at work on {location}: warmfs {command}, process {pid} on {host}");
            }
            progress.enter("waiting for the last writer's lease to end");
            tokio::time::sleep(POLL).await;
        };
        Ok(Self { store, location: location.clone(), left })
    }

    /// The command that left the revision pending, if it was one of ours.
    pub fn left_by(&self) -> Option<&str> {
        Some(&self.left.as_ref()?.0.holder.as_ref()?.command)
    }

    /// Writes the pending manifest. Without `inputs` it keeps those that were left.
    pub async fn claim(self, command: &str, inputs: &[Input]) -> anyhow::Result<Claim> {
        let Self { store, location, left } = self;
        let conditional = store.honours_conditions(&location.prefix).await?;
        let (left, etag) = left.unzip();
        let holder = Holder {
            id: format!("{:032x}", fastrand::u128(..)),
            command: command.to_owned(),
            host: host_name(),
            machine: machine().unwrap_or_default(),
            pid: std::process::id(),
            beat: 0,
            lease_seconds: LEASE.as_secs(),
        };
        let mut claim = Claim {
            key: format!("{}{MANIFEST_NAME}", location.prefix),
            store,
            location,
            conditional,
            resumed: left.is_some(),
            versioned: false,
            inputs: left.filter(|_| inputs.is_empty()).map_or_else(|| inputs.to_vec(), |left| left.inputs),
            state: tokio::sync::Mutex::new(State { holder, etag }),
            renewed: parking_lot::Mutex::new(Instant::now()),
        };
        let versioned = claim.write_pending(&mut *claim.state.lock().await).await?;
        claim.versioned = versioned;
        if !conditional {
            tokio::time::sleep(SETTLE).await;
            claim.renew().await?;
        }
        Ok(claim)
    }
}

/// The right to write one revision.
pub struct Claim {
    store: Store,
    key: String,
    pub location: Location,
    /// Whether the store enforces conditions.
    pub conditional: bool,
    /// Whether an earlier run left the revision pending.
    pub resumed: bool,
    /// Whether the bucket gives version ids.
    pub versioned: bool,
    pub inputs: Vec<Input>,
    /// Held across each write of the manifest.
    state: tokio::sync::Mutex<State>,
    /// When the last write that succeeded began.
    renewed: parking_lot::Mutex<Instant>,
}

struct State {
    holder: Holder,
    /// Of the manifest that the next write replaces.
    etag: Option<String>,
}

impl Claim {
    /// Renews the lease until `over`. A beat under way is finished first: on a store without
    /// conditions it could otherwise land on top of the complete manifest.
    pub async fn keep(&self, over: &CancellationToken) -> anyhow::Result<()> {
        while over.run_until_cancelled(tokio::time::sleep(BEAT)).await.is_some() {
            self.renew().await?;
        }
        Ok(())
    }

    pub async fn renew(&self) -> anyhow::Result<()> {
        self.write_pending(&mut *self.state.lock().await).await.map(drop)
    }

    /// Whether enough of the lease is left that a write begun now lands within it.
    pub fn is_fresh(&self) -> bool {
        self.renewed.lock().elapsed() < LEASE / 2
    }

    /// Comes before each write of data: a process that was frozen may have lost its claim.
    pub async fn ensure_fresh(&self) -> anyhow::Result<()> {
        if !self.is_fresh() {
            let mut state = self.state.lock().await;
            if !self.is_fresh() {
                self.write_pending(&mut state).await?;
            }
        }
        Ok(())
    }

    /// Stores the complete manifest, and returns its hash.
    pub async fn complete(&self, head: &Head, retain_until: Option<SystemTime>) -> anyhow::Result<Digest> {
        let bytes = Bytes::from(head.encode()?);
        if bytes.len() as u64 > MAX_HEAD_BYTES {
            bail!("the revision has too many packs for one manifest; split it");
        }
        self.write(&mut *self.state.lock().await, bytes.clone(), retain_until).await?;
        Ok(Digest::of(&bytes))
    }

    /// Leaves the revision pending, for the next run to take at once.
    pub async fn release(&self) -> anyhow::Result<()> {
        let mut state = self.state.lock().await;
        state.holder.lease_seconds = 0;
        self.write_pending(&mut state).await.map(drop)
    }

    /// Removes the pending manifest, which would keep the prefix from being mounted.
    pub async fn withdraw(&self) -> anyhow::Result<()> {
        self.renew().await?;
        Ok(self.store.delete(&self.key).await?)
    }

    /// Returns whether the store gave a version id.
    async fn write_pending(&self, state: &mut State) -> anyhow::Result<bool> {
        state.holder.beat += 1;
        let mut head = Head::pending(state.holder.clone());
        head.inputs.clone_from(&self.inputs);
        self.write(state, head.encode()?.into(), None).await
    }

    async fn write(
        &self,
        state: &mut State,
        bytes: Bytes,
        until: Option<SystemTime>,
    ) -> anyhow::Result<bool> {
        let began = Instant::now();
        // A write of ours whose answer was lost changes the ETag too.
        for look_first in [!self.conditional, true, true] {
            if look_first {
                let found = manifest::probe(&self.store, &self.location).await?;
                let (head, etag) = found.map(|(head, listed)| (head, listed.etag)).unzip();
                let head = head.flatten();
                if head.as_ref().is_some_and(|head| head.is_complete() && head.sha256 == Digest::of(&bytes)) {
                    return Ok(self.versioned);
                }
                let is_ours = head.and_then(|head| head.holder).is_some_and(|by| by.id == state.holder.id);
                if etag != state.etag && !is_ours {
                    break;
                }
                state.etag = etag;
            }
            let options = PutOptions {
                condition: self.condition(state.etag.clone()),
                retain_until: until,
                ..PutOptions::default()
            };
            match self.store.put(&self.key, bytes.clone(), &options).await {
                Ok(stored) => {
                    state.etag = stored.etag;
                    *self.renewed.lock() = began;
                    return Ok(stored.version_id.is_some());
                }
                Err(StoreError::Conflict { .. }) => {}
                Err(cause) => return Err(cause.into()),
            }
        }
        Err(anyhow!("another writer has claimed {}, so this one stops", self.location))
    }

    /// For a write that replaces the version with this ETag, or nothing.
    pub fn condition(&self, etag: Option<String>) -> Condition {
        match etag {
            _ if !self.conditional => Condition::None,
            Some(etag) => Condition::IfMatch(etag),
            None => Condition::IfAbsent,
        }
    }
}

fn is_gone(holder: &Holder) -> bool {
    let is_here = machine().is_some_and(|machine| machine == holder.machine);
    let pid = i32::try_from(holder.pid).map(Pid::from_raw);
    holder.lease_seconds == 0
        || is_here && pid.is_ok_and(|pid| nix::sys::signal::kill(pid, None) == Err(Errno::ESRCH))
}

fn machine() -> Option<String> {
    let namespace = std::fs::read_link("/proc/self/ns/pid").ok()?;
    Some(format!("{} {}", boot_id()?.trim(), namespace.display()))
}
