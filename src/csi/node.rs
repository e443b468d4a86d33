//! The Node service: which pod has which mount. Every call blocks, and can be repeated.

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::anyhow;
use parking_lot::{Mutex, MutexGuard};
use tonic::Code;

use super::health;
use super::identity::Credentials;
use super::messages::{Publish, VolumeAt, VolumeStats};
use super::mount::{Mount, detach};
use super::records::{Target, Targets, unless_missing};
use super::refusal::Refusal;
use super::volume::{Defaults, Volume};
use super::worker::Task;
use crate::config::Access;
use crate::private_dir::private_dir;

/// How long a call waits for uploads or for another call. kubelet gives it two minutes, and then calls again.
const PATIENCE: Duration = Duration::from_secs(20);

pub struct Node {
    defaults: Defaults,
    mounts: Mutex<BTreeMap<String, Arc<Mount>>>,
    targets: Targets,
    /// The paths that a call is at work on.
    busy: Mutex<HashSet<PathBuf>>,
}

struct Claim<'a>(&'a Node, PathBuf);

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        self.0.busy.lock().remove(&self.1);
    }
}

fn invalid(error: anyhow::Error) -> Refusal {
    Refusal::new(Code::InvalidArgument, format!("{error:#}"))
}

fn checked_path(volume_id: &str, path: &str) -> Result<PathBuf, Refusal> {
    match (volume_id, path) {
        ("", _) => Err(Refusal::new(Code::InvalidArgument, "volume_id is missing")),
        (_, "") => Err(Refusal::new(Code::InvalidArgument, "the volume's path is missing")),
        _ => Ok(Path::new(path).components().collect()),
    }
}

fn turn(mount: &Mount) -> Result<MutexGuard<'_, ()>, Refusal> {
    let busy = || {
        Refusal::new(Code::Aborted, format!("{} is still being mounted or delivered", mount.volume.source))
    };
    mount.turn.try_lock_for(PATIENCE).ok_or_else(busy)
}

impl Node {
    pub fn load(defaults: Defaults) -> anyhow::Result<Self> {
        let mounts = Mount::load_all(&defaults)?.into_iter().map(|mount| (mount.id.clone(), Arc::new(mount)));
        let (mounts, targets) = (Mutex::new(mounts.collect()), Targets::load(&defaults.state_dir)?);
        Ok(Self { defaults, mounts, targets, busy: Mutex::default() })
    }

    pub fn mounts(&self) -> Vec<Arc<Mount>> {
        self.mounts.lock().values().cloned().collect()
    }

    pub fn is_idle(&self) -> bool {
        !self.mounts().iter().any(|mount| mount.has_daemon()) && self.busy.lock().is_empty()
    }

    fn find(&self, path: &Path) -> Option<(Target, Arc<Mount>)> {
        let target = self.targets.at(path)?;
        let mount = self.mounts.lock().get(&target.mount)?.clone();
        Some((target, mount))
    }

    fn claim(&self, path: &Path) -> Result<Claim<'_>, Refusal> {
        if !path.is_absolute() {
            return Err(Refusal::new(Code::InvalidArgument, "target_path must be absolute"));
        }
        let is_free = self.busy.lock().insert(path.into());
        let taken = || Refusal::new(Code::Aborted, format!("another call is at work on {}", path.display()));
        is_free.then(|| Claim(self, path.into())).ok_or_else(taken)
    }

    pub fn publish(&self, request: &Publish) -> Result<(), Refusal> {
        let path = checked_path(&request.volume_id, &request.target_path)?;
        if request.capability.as_ref().is_some_and(|capability| capability.block.is_some()) {
            return Err(Refusal::new(
                Code::FailedPrecondition,
                "a warmfs volume is a file system, not a block device",
            ));
        }
        let (volume, credentials) = Volume::of(request).map_err(invalid)?;
        let fresh = Arc::new(Mount::new(volume, &self.defaults).map_err(invalid)?);
        let _claim = self.claim(&path)?;
        let target = |mount: &Mount| Target {
            path: path.clone(),
            volume_id: request.volume_id.clone(),
            mount: mount.id.clone(),
            credentials: credentials.digest.clone(),
            is_unpublished: false,
        };
        if let Some((known, mount)) = self.find(&path) {
            if known.is_unpublished {
                return Err(Refusal::new(
                    Code::Aborted,
                    format!("{} is still being unpublished", path.display()),
                ));
            }
            if known.volume_id != request.volume_id || mount.volume.digest() != fresh.volume.digest() {
                return Err(Refusal::new(
                    Code::AlreadyExists,
                    format!("{} has another volume or options", path.display()),
                ));
            }
            let _turn = turn(&mount)?;
            return self.attach(&mount, target(&mount), &credentials);
        }
        let mut passed = HashSet::new();
        // Lock the new mount before it is added, so that other calls which want to share it wait until it is ready.
        let own_turn = fresh.turn.lock();
        while let Some(shared) = self.share_or_add(&fresh, &mut passed) {
            let _turn = turn(&shared)?;
            let readers = self.targets.of(&shared.id);
            let is_alike =
                |reader: &Target| !reader.is_unpublished && reader.credentials == credentials.digest;
            if !readers.is_empty() && readers.iter().all(is_alike) && may_join(&fresh, &credentials)? {
                return self.attach(&shared, target(&shared), &credentials);
            }
        }
        let outcome = self.attach(&fresh, target(&fresh), &credentials);
        if outcome.is_err() {
            self.targets.remove(&path)?;
            self.finish(&fresh, &own_turn, PATIENCE)?;
        }
        outcome
    }

    /// The next mount that a reader might share. If there is none, `fresh` is added.
    fn share_or_add(&self, fresh: &Arc<Mount>, passed: &mut HashSet<String>) -> Option<Arc<Mount>> {
        let mounts = &mut *self.mounts.lock();
        let is_same = |mount: &&Arc<Mount>| {
            (mount.access, fresh.access, &mount.volume.scope) == (Access::Ro, Access::Ro, &fresh.volume.scope)
                && mount.volume.digest() == fresh.volume.digest()
        };
        let found = mounts.values().filter(is_same).find(|mount| passed.insert(mount.id.clone())).cloned();
        if found.is_none() {
            mounts.insert(fresh.id.clone(), fresh.clone());
        }
        found
    }

    /// Does whatever is still missing for `target` to show `mount`.
    fn attach(&self, mount: &Mount, target: Target, credentials: &Credentials) -> Result<(), Refusal> {
        mount.record()?;
        self.targets.put(target.clone())?;
        // Switch to new keys only once every pod of the mount has presented them. Otherwise a pod could read with
        // keys that it doesn't have.
        if self.targets.of(&mount.id).iter().all(|other| other.credentials == credentials.digest) {
            mount.give(credentials)?;
        }
        if !mount.is_served() {
            if !mount.wait_for_end(PATIENCE) {
                return Err(Refusal::new(
                    Code::Aborted,
                    format!("the last daemon of {} is still ending", mount.volume.source),
                ));
            }
            detach(&mount.point())?;
            private_dir(&mount.point())?;
            if let Err(mut failure) = mount.run(Task::Mount) {
                // A failed mount gives only text. The check finds the gRPC code for it.
                _ = mount.run(Task::Check).map_err(|refusal| failure.code = refusal.code);
                return Err(failure);
            }
        }
        mount.bind(&target.path)
    }

    pub fn unpublish(&self, request: &VolumeAt) -> Result<(), Refusal> {
        let path = checked_path(&request.volume_id, &request.path)?;
        let _claim = self.claim(&path)?;
        let found = self.find(&path);
        if found.as_ref().is_some_and(|(target, _)| target.volume_id != request.volume_id) {
            return Err(Refusal::new(Code::NotFound, format!("{} has another volume", path.display())));
        }
        let Some((target, mount)) = found else { return vacate(&path) };
        let began = Instant::now();
        let turn = turn(&mount).map_err(|_| undelivered(&mount))?;
        self.release(target)?;
        match self.is_wanted(&mount) {
            true => Ok(self.targets.remove(&path)?),
            false => self.finish(&mount, &turn, PATIENCE.saturating_sub(began.elapsed())),
        }
    }

    fn release(&self, target: Target) -> Result<(), Refusal> {
        self.targets.put(Target { is_unpublished: true, ..target.clone() })?;
        vacate(&target.path)
    }

    fn is_wanted(&self, mount: &Mount) -> bool {
        self.targets.of(&mount.id).iter().any(|target| !target.is_unpublished)
    }

    /// Ends a mount that no pod has. It is forgotten only when the store has all of its files.
    fn finish(&self, mount: &Mount, _turn: &MutexGuard<()>, patience: Duration) -> Result<(), Refusal> {
        mount.stop()?;
        if !mount.wait_for_end(patience) {
            return Err(undelivered(mount));
        }
        mount.deliver()?;
        mount.remove()?;
        self.targets.of(&mount.id).iter().try_for_each(|target| self.targets.remove(&target.path))?;
        self.mounts.lock().remove(&mount.id);
        Ok(())
    }

    pub fn stats(&self, request: &VolumeAt) -> Result<VolumeStats, Refusal> {
        let path = checked_path(&request.volume_id, &request.path)?;
        let found =
            self.find(&path).filter(|(it, _)| it.volume_id == request.volume_id && !it.is_unpublished);
        let missing =
            || Refusal::new(Code::NotFound, format!("that volume is not published at {}", path.display()));
        Ok(health::stats(&found.ok_or_else(missing)?.1, &path))
    }

    /// Brings a mount under a daemon of this driver's binary, in this driver's namespaces.
    pub fn take_over(&self, mount: &Mount) -> anyhow::Result<()> {
        let outcome = if mount.has_daemon() { mount.run(Task::TakeOver) } else { Ok(()) };
        // Failure doesn't count if the daemon ends by itself: one that was still mounting exits with its driver, and
        // one that was draining may have finished.
        match outcome {
            Err(refusal) if !mount.wait_for_end(Duration::from_secs(3)) && self.is_wanted(mount) => {
                Err(anyhow!("cannot take over the mount of {}: {}", mount.volume.source, refusal.message))
            }
            _ => Ok(()),
        }
    }

    /// The upkeep that kubelet sends no call for: after a pod was deleted by force, a daemon was killed, or the node
    /// restarted.
    pub fn tend(&self, mount: &Mount) -> Result<(), Refusal> {
        let Some(turn) = mount.turn.try_lock().filter(|_| self.mounts.lock().contains_key(&mount.id)) else {
            return Ok(());
        };
        let is_gone = |target: &Target| !target.path.parent().is_some_and(Path::exists);
        self.targets.of(&mount.id).into_iter().filter(is_gone).try_for_each(|target| self.release(target))?;
        if !self.is_wanted(mount) {
            self.finish(mount, &turn, Duration::ZERO)
        } else if !mount.has_daemon() {
            mount.deliver()
        } else {
            Ok(())
        }
    }
}

/// Checks the credentials again before a pod joins a running mount, since they may have been revoked meanwhile.
fn may_join(unused: &Mount, credentials: &Credentials) -> Result<bool, Refusal> {
    unused.give(credentials)?;
    let checked = unused.run(Task::Check);
    unused.remove()?;
    Ok(checked.is_ok())
}

fn vacate(path: &Path) -> Result<(), Refusal> {
    detach(path)?;
    let removed = unless_missing(std::fs::remove_dir(path));
    removed
        .map_err(|error| Refusal::new(Code::Internal, format!("cannot remove {}: {error}", path.display())))
}

fn undelivered(mount: &Mount) -> Refusal {
    Refusal::new(
        Code::Unavailable,
        format!("not all files are in {} yet: {}", mount.volume.source, health::backlog(mount)),
    )
}
