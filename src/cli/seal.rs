//! `warmfs seal`.

use std::process::ExitCode;

use super::publish::NewRevision;
use crate::ops::revision;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    revision: NewRevision,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    args.revision.make(async |options, request, progress| {
        revision::seal(&args.revision.location, options, &request, None, progress).await
    })
}
