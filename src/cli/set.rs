//! `warmfs set`.

use std::path::PathBuf;
use std::process::ExitCode;

use super::{OptionArgs, Report, Usage};
use crate::config::CHANGEABLE;
use crate::control::{Client, Set};

#[derive(clap::Args)]
#[command(after_help = format!("These can change: {}.", CHANGEABLE.join(", ")))]
pub struct Args {
    /// A mount point, or the parent of --dir mounts. The change is for all of the daemon's mounts
    #[arg(value_name = "MOUNTPOINT")]
    mount_point: PathBuf,
    #[command(flatten)]
    options: OptionArgs,
    #[command(flatten)]
    report: Report,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    args.options.settings()?.check_changeable().map_err(Usage::of)?;
    // A value that is wrong by itself is a mistake in the command line.
    args.options.settings()?.alone().map_err(Usage::of)?;
    let call = Set { options: args.options.options };
    args.report
        .outcome("set", Client::connect(&args.mount_point).and_then(|mut client| client.call(&call, drop)))
}
