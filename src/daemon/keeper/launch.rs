//! What a daemon is started with.

use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use anyhow::Context;
use nix::fcntl::OFlag;
use nix::sys::stat::Mode;

use super::Lineage;
use super::spawn::{Process, variables};
use crate::config::MountPlan;
use crate::daemon::descriptor;

pub struct Launch {
    pub(super) plan: MountPlan,
    pub(super) mount_point: PathBuf,
    /// What a mount point of `/dev/fd/N` names.
    pub(super) descriptor: Option<OwnedFd>,
    pub(super) program: OwnedFd,
    pub(super) first_server: std::io::Result<Process>,
    /// For a mount that moves from keeper to keeper.
    pub lineage: Option<Lineage>,
}

impl Launch {
    /// Call it on the keeper's runtime, before this process opens `/dev/fuse`. The first server is spawned before `plan`
    /// is called, since its binary takes longer to load than the keeper takes to set itself up.
    pub fn new(
        mount_point: PathBuf,
        plan: impl FnOnce() -> anyhow::Result<MountPlan>,
    ) -> anyhow::Result<Self> {
        let descriptor = descriptor::take(&mount_point)?;
        let program = nix::fcntl::open("/proc/self/exe", OFlag::O_PATH | OFlag::O_CLOEXEC, Mode::empty())
            .context("cannot find the warmfs binary")?;
        let first_server = Process::spawn(&program, mount_point.as_os_str(), variables());
        let plan = plan()?;
        for spec in &plan.mounts {
            let real = |path: &Path| path.canonicalize().or_else(|_| std::path::absolute(path));
            let Some(source) = spec.source.directory() else { continue };
            let (source, point) = (real(&source)?, real(&mount_point)?);
            // The daemon would wait for its own answers.
            anyhow::ensure!(
                !source.starts_with(&point) && !point.starts_with(&source),
                "{} and the mount point {} must not lie within each other",
                spec.source,
                mount_point.display()
            );
        }
        Ok(Self { plan, mount_point, descriptor, program, first_server, lineage: None })
    }
}
