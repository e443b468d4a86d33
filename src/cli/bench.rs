//! `warmfs bench`.

use std::process::ExitCode;

use super::interrupt::unless_stopped;
use super::progress::Bar;
use super::{OptionArgs, Report, Usage};
use crate::config::{Location, parse_size};
use crate::ops::bench::{self, Plan};

#[derive(clap::Args)]
pub struct Args {
    /// s3://BUCKET/PREFIX
    source: String,
    /// The most to read in one pass
    #[arg(long, value_name = "SIZE", default_value = "1G", value_parser = parse_size)]
    max_bytes: u64,
    /// The most files to read in one pass
    #[arg(long, value_name = "N", default_value_t = 10_000, value_parser = clap::value_parser!(u32).range(1..))]
    max_files: u32,
    /// Files read at once, as by a data loader's workers
    #[arg(long, value_name = "N", default_value_t = 8, value_parser = clap::value_parser!(u16).range(1..=256))]
    readers: u16,
    #[command(flatten)]
    options: OptionArgs,
    #[command(flatten)]
    report: Report,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    if args.max_bytes == 0 {
        return Err(Usage::of("--max-bytes must be more than zero").into());
    }
    let plan = Plan {
        source: args.source.parse::<Location>().map_err(Usage::of)?,
        options: args.options.resolve()?,
        written_options: args.options.options,
        max_bytes: args.max_bytes,
        max_files: args.max_files as usize,
        readers: args.readers.into(),
    };
    let spinner = Bar::spinner("Measuring");
    let outcome = super::block_on(unless_stopped(bench::run(plan, move |step| spinner.note(step))))??;
    args.report.print(&outcome)?;
    Ok(ExitCode::SUCCESS)
}
