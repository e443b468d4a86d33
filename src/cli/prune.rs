//! `warmfs prune`.

use std::num::NonZeroUsize;
use std::process::ExitCode;

use super::{OptionArgs, Report};
use crate::config::Location;
use crate::daemon::{Ground, logging};
use crate::ops::prune::{Request, prune};

#[derive(clap::Args)]
pub struct Args {
    /// Where the checkpoints are. Their directories match `checkpoint_dirs`
    #[arg(value_name = "SOURCE")]
    source: Location,
    /// How many whole checkpoints of each run stay, by step number
    #[arg(long, value_name = "N")]
    keep: NonZeroUsize,
    /// Move the others here. With -o storage_class= they get that class
    #[arg(long, value_name = "SOURCE")]
    to: Option<Location>,
    /// Show the plan, and change nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    options: OptionArgs,
    #[command(flatten)]
    report: Report,
}

pub fn run(Args { source, keep, to, dry_run, options, report }: Args) -> anyhow::Result<ExitCode> {
    let options = options.resolve()?;
    logging::start(&options, Ground::Foreground)?;
    let pruned = super::block_on(prune(&Request { source, keep: keep.get(), to, dry_run }, &options))??;
    report.print(&pruned)?;
    pruned.errors.iter().for_each(logging::say);
    Ok(if pruned.errors.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
