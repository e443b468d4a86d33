//! `warmfs unmount`.

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{anyhow, bail, ensure};

use super::progress::Uploads;
use super::{Report, sync};
use crate::config::parse_duration;
use crate::control::{Client, ClientError, Unmount, WhenBusy};
use crate::daemon;

#[derive(clap::Args)]
pub struct Args {
    /// A mount point, or the parent of --dir mounts
    #[arg(value_name = "MOUNTPOINT")]
    mount_point: PathBuf,
    /// Stop uploading after this long, such as 10m, and leave the rest for `warmfs recover`
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    timeout: Option<Duration>,
    #[command(flatten)]
    report: Report,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    args.report.outcome("unmounted", unmount(&args.mount_point, args.timeout))
}

pub fn unmount(mount_point: &Path, timeout: Option<Duration>) -> anyhow::Result<()> {
    let mut client = match Client::connect(mount_point) {
        Ok(client) => client,
        Err(ClientError::NoDaemon(_) | ClientError::NotMounted(_)) if daemon::clear_dead(mount_point)? => {
            return Ok(());
        }
        Err(ClientError::NoDaemon(path)) => bail!(
            "no daemon answers for {}, but the mount may be alive: run this as its owner and in its daemon's \
             network namespace, or detach it with `umount -l`",
            path.display()
        ),
        Err(error) => return Err(error.into()),
    };
    ensure!(client.is_at_mount_point(), "{} is inside a mount, not a mount point", mount_point.display());
    // Before the drain, which may be long, and so that `--dir` mounts go together or not at all.
    client.views().iter().try_for_each(|view| view.check_idle())?;

    let foreign = client.foreign_views();
    if !foreign.is_empty() {
        // The daemon lives on, and so do its uploads, for as long as any view of the mount is left.
        sync::wait(&mut client, timeout)?;
        return Ok(foreign.iter().try_for_each(|view| view.detach(WhenBusy::Fail))?);
    }

    let mut uploads = Uploads::default();
    client.expect_progress(timeout.is_some())?;
    let call = Unmount { places: client.places().to_vec(), timeout };
    let unmounted = client.call(&call, |backlog| uploads.show(backlog))?;
    if unmounted.exiting {
        client.wait_for_exit();
    }
    match unmounted.unsynced {
        Some(unsynced) => Err(anyhow!("unmounted {}, but {unsynced}", mount_point.display())),
        None => Ok(()),
    }
}
