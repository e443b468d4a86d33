//! `warmfs doctor`.

use std::process::ExitCode;
use std::time::Duration;

use super::progress::Bar;
use super::{OptionArgs, Report, Usage};
use crate::config::{MountPlan, parse_duration};
use crate::ops::doctor::{Workload, diagnose};

#[derive(clap::Args)]
pub struct Args {
    /// s3://bucket/prefix or a .toml file; without it only this machine is checked
    source: Option<String>,
    /// How long one epoch takes when storage keeps up, such as 20m
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, requires = "source")]
    epoch_time: Option<Duration>,
    /// Jobs on this machine that each read the whole source
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..))]
    jobs: u32,
    /// Passes that each job makes [default: many]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..), requires = "source")]
    epochs: Option<u32>,
    #[command(flatten)]
    options: OptionArgs,
    #[command(flatten)]
    report: Report,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    if args.epoch_time == Some(Duration::ZERO) {
        return Err(Usage::of("--epoch-time must be more than zero").into());
    }
    let plan = match &args.source {
        Some(source) => MountPlan::new(Some(source), &[], &args.options.settings()?).map_err(Usage::of)?,
        None => MountPlan { daemon: args.options.resolve()?, mounts: Vec::new() },
    };
    let workload = Workload { epoch_time: args.epoch_time, jobs: args.jobs, epochs: args.epochs };
    let spinner = Bar::spinner("Measuring");
    let diagnosis = diagnose(&plan, &workload, &super::runtime()?);
    drop(spinner);
    args.report.print(&diagnosis)?;
    Ok(if diagnosis.can_mount { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
