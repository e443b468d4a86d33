//! `warmfs verify`.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use super::publish::with_progress;
use super::{OptionArgs, Report, Usage};
use crate::config::{Connection, Location};
use crate::control::{Client, ClientError};
use crate::ops::revision;

#[derive(clap::Args)]
pub struct Args {
    /// A revision in the store, a mount of one, or a local copy
    #[arg(value_name = "PATH|s3://BUCKET/PREFIX")]
    what: PathBuf,
    /// Compare PATH with this revision's manifest, in place of its own
    #[arg(long, value_name = "s3://BUCKET/PREFIX")]
    against: Option<Location>,
    #[command(flatten)]
    options: OptionArgs,
    #[command(flatten)]
    report: Report,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let mut options = args.options.resolve()?;
    let found = if let Some(url) = args.what.to_str().filter(|what| what.contains("://")) {
        if args.against.is_some() {
            return Err(Usage::of("--against needs a PATH to compare, not a prefix").into());
        }
        let location = url.parse().map_err(Usage::of)?;
        with_progress(&options, async |progress| revision::verify_store(&location, &options, progress).await)?
    } else {
        let mut against = args.against;
        // A mount hides the manifest's parts, so they come from its store.
        if against.is_none()
            && let Some((location, connection)) = mounted_at(&args.what)?
        {
            (against, options.connection) = (Some(location), connection);
        }
        with_progress(&options, async |progress| {
            revision::verify_directory(&args.what, against.as_ref(), &options, progress).await
        })?
    };
    args.report.print(&found)?;
    Ok(if found.ok { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// The prefix that `path` shows, if it is in a mount.
fn mounted_at(path: &Path) -> anyhow::Result<Option<(Location, Connection)>> {
    let mut client = match Client::connect(path) {
        Err(ClientError::NotMounted(_)) => return Ok(None),
        client => client?,
    };
    let status = client.status()?;
    let [place] = client.places() else {
        return Err(Usage::of(format!("{} holds several mounts; name one", path.display())).into());
    };
    let Some(mount) = status.mounts.get(place.mount).filter(|mount| mount.mounted) else { return Ok(None) };
    let location = format!("{}{}", mount.fs.source, place.path).parse()?;
    Ok(Some((location, mount.fs.connection.clone())))
}
