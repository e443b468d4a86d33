//! `warmfs diff`.

use std::process::ExitCode;

use super::{OptionArgs, Report};
use crate::config::Location;
use crate::daemon::{self, Ground};
use crate::ops::revision;

#[derive(clap::Args)]
pub struct Args {
    /// The earlier revision
    #[arg(value_name = "A")]
    from: Location,
    /// The later revision
    #[arg(value_name = "B")]
    to: Location,
    #[command(flatten)]
    options: OptionArgs,
    #[command(flatten)]
    report: Report,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let options = args.options.resolve()?;
    daemon::logging::start(&options, Ground::Foreground)?;
    let found = super::block_on(revision::diff(&args.from, &args.to, &options))??;
    args.report.print(&found)?;
    Ok(if found.same { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
