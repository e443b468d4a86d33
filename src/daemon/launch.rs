//! What a daemon is started with.

use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use super::descriptor;
use super::keeper::Lineage;
use crate::config::MountPlan;

pub struct Launch {
    pub plan: MountPlan,
    pub mount_point: PathBuf,
    /// What a mount point of `/dev/fd/N` names.
    pub descriptor: Option<OwnedFd>,
    /// For a mount that moves from keeper to keeper.
    pub lineage: Option<Lineage>,
}

impl Launch {
    /// Must be called before this process opens any descriptor that it keeps.
    pub fn new(plan: MountPlan, mount_point: PathBuf) -> anyhow::Result<Self> {
        let descriptor = descriptor::take(&mount_point)?;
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
        Ok(Self { plan, mount_point, descriptor, lineage: None })
    }
}
