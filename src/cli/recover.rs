//! `warmfs recover`.

use std::process::ExitCode;

use super::progress::Bar;
use super::{OptionArgs, Report};
use crate::config::Size;
use crate::control::{PROGRESS_INTERVAL, every};
use crate::daemon::{Ground, logging, process};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    options: OptionArgs,
    #[command(flatten)]
    report: Report,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let options = args.options.resolve()?;
    logging::start(&options, Ground::Foreground)?;
    process::prepare();
    let bar = Bar::spinner("Uploading");
    let tick = move || bar.note(Size(crate::origin::figures::WRITTEN_BYTES.get()).to_string());
    let earlier = crate::write::set_aside_files(&options.spool_dir);
    let mut recovered = super::block_on(every(PROGRESS_INTERVAL, tick, crate::write::recover(&options)))??;
    recovered.set_aside_earlier = earlier;
    args.report.print(&recovered)?;
    recovered.problems().for_each(logging::say);
    Ok(if recovered.is_whole() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
