//! `warmfs upgrade`.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, ensure};

use super::Report;
use crate::control::{Client, Upgrade};

#[derive(clap::Args)]
pub struct Args {
    /// A mount point, or the parent of --dir mounts
    #[arg(value_name = "MOUNTPOINT")]
    mount_point: PathBuf,
    #[command(flatten)]
    report: Report,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let upgraded = upgrade(&args.mount_point);
    args.report.outcome(
        "upgraded",
        upgraded.with_context(|| format!("cannot upgrade {}", args.mount_point.display())),
    )
}

fn upgrade(mount_point: &Path) -> anyhow::Result<()> {
    let mut client = Client::connect(mount_point)?;
    let status = client.status()?;
    ensure!(
        status.server_pid != 0,
        "its daemon (warmfs {}) is of a release that can't hand a mount over; unmount it, and mount it again",
        status.version
    );
    Ok(client.call(&Upgrade::to_this_binary()?, drop).map(drop)?)
}
