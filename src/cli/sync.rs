//! `warmfs sync`.

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use super::Report;
use super::progress::Uploads;
use crate::config::parse_duration;
use crate::control::{Client, ClientError, SyncPaths};

#[derive(clap::Args)]
pub struct Args {
    /// A file or directory in a mount
    path: PathBuf,
    /// Fail after this long, such as 30s; the uploads go on
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    timeout: Option<Duration>,
    #[command(flatten)]
    report: Report,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    args.report
        .outcome("synced", Client::connect(&args.path).and_then(|mut client| wait(&mut client, args.timeout)))
}

pub fn wait(client: &mut Client, timeout: Option<Duration>) -> Result<(), ClientError> {
    let mut uploads = Uploads::default();
    client.expect_progress(timeout.is_some())?;
    client.call(&SyncPaths { places: client.places().to_vec(), timeout }, |backlog| uploads.show(backlog))
}
