//! The calls behind `set` and `upgrade`.

use std::ffi::OsString;
use std::fs::File;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};

use anyhow::{Context, ensure};
use async_trait::async_trait;
use serde::{Deserialize, Serialize};

use super::{Call, Host, Reporter};
use crate::config::Settings;

/// The operations that the `daemon` module implements for these calls.
#[async_trait]
pub trait Steward: Send + Sync {
    fn history(&self) -> History;
    /// The old server never answers. The command asks again with the same number, and the new server reports success.
    async fn upgrade(&self, number: u64, program: File) -> anyhow::Result<()>;
    fn set(&self, host: &Host, settings: &Settings) -> anyhow::Result<()>;
}

/// What has become of a daemon's servers, as its keeper knows it.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct History {
    pub restarts_total: u64,
    pub last_restart_cause: Option<String>,
    /// Why the server can't be replaced, if it can't.
    pub restart_obstacle: Option<String>,
    pub upgrades_total: u64,
    /// The numbers of the upgrade that is under way, and of the last that has ended.
    pub upgrading: Option<u64>,
    pub last_upgrade: Option<u64>,
    pub upgrade_failure: Option<String>,
}

/// Changes options for all of the daemon's mounts.
#[derive(Serialize, Deserialize)]
pub struct Set {
    /// Each as it was given to `-o`.
    pub options: Vec<String>,
}

impl Call for Set {
    const NAME: &str = "set";
    type Progress = ();
    type Reply = ();

    async fn answer(self, host: &Host, _: &Reporter<()>) -> anyhow::Result<()> {
        host.steward.set(host, &Settings::parse_all(&self.options)?)
    }
}

/// Replaces the server with one of another binary.
#[derive(Serialize, Deserialize)]
pub struct Upgrade {
    /// Tells this command from others.
    number: u64,
    program: OsString,
    /// Its device and inode, since the daemon may see other files than the command.
    identity: (u64, u64),
}

impl Upgrade {
    pub fn to_this_binary() -> std::io::Result<Self> {
        let (program, found) = (std::env::current_exe()?.into(), std::fs::metadata("/proc/self/exe")?);
        Ok(Self { number: fastrand::u64(..), program, identity: (found.dev(), found.ino()) })
    }
}

impl Call for Upgrade {
    const NAME: &str = "upgrade";
    type Progress = ();
    /// The version that serves now.
    type Reply = String;

    async fn answer(self, host: &Host, _: &Reporter<()>) -> anyhow::Result<String> {
        let path = self.program.display();
        let program = File::options().read(true).custom_flags(libc::O_PATH).open(&self.program);
        let program = program.with_context(|| format!("the daemon cannot open {path}"))?;
        let found = program.metadata()?;
        ensure!((found.dev(), found.ino()) == self.identity, "the daemon finds another file at {path}");
        let is_served = |device| host.mounts.iter().any(|served| served.device == Some(device));
        let device = super::Device { major: libc::major(found.dev()), minor: libc::minor(found.dev()) };
        ensure!(
            !is_served(device),
            "{path} is in the mount, which can't serve its own server; copy it elsewhere"
        );
        host.steward.upgrade(self.number, program).await?;
        Ok(env!("CARGO_PKG_VERSION").into())
    }
}
