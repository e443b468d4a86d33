//! `warmfs refresh`.

use std::path::PathBuf;
use std::process::ExitCode;

use super::Report;
use super::progress::Bar;
use crate::control::{Client, Refresh};

#[derive(clap::Args)]
pub struct Args {
    /// A file or directory in a mount
    path: PathBuf,
    #[command(flatten)]
    report: Report,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let refreshed = Client::connect(&args.path).and_then(|mut client| {
        let _spinner = Bar::spinner("Listing");
        client.call(&Refresh { places: client.places().to_vec() }, |()| {})
    });
    args.report.outcome("refreshed", refreshed)
}
