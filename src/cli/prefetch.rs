//! `warmfs prefetch`.

use std::fmt;
use std::path::PathBuf;
use std::process::ExitCode;

use super::progress::Bar;
use super::selection::{Errand, Errands};
use super::{Report, Usage};
use crate::config::Size;
use crate::control::Prefetch;
use crate::read::{PrefetchProgress, Shard};

#[derive(clap::Args)]
pub struct Args {
    /// Files or directories in a mount
    #[arg(required = true, value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// Keep the files cached until `evict --unpin`
    #[arg(long)]
    pin: bool,
    /// Fetch only these names below PATH, one a line, in their order; - is standard input
    #[arg(long, value_name = "FILE")]
    from_list: Option<PathBuf>,
    /// Return once the work has started
    #[arg(long)]
    background: bool,
    /// Fetch only part I of N, counted from 0, so that N nodes fill a shared cache together
    #[arg(long, value_name = "I/N")]
    shard: Option<Shard>,
    #[command(flatten)]
    report: Report,
}

#[derive(serde::Serialize)]
struct Summary {
    #[serde(flatten)]
    progress: PrefetchProgress,
    background: bool,
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let PrefetchProgress { files, bytes, bytes_fetched, .. } = self.progress;
        match self.background {
            true => write!(f, "Fetching {files} files ({}) in the background", Size(bytes)),
            false => write!(f, "{files} files ({}) are cached; fetched {}", Size(bytes), Size(bytes_fetched)),
        }
    }
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let errands = match (&args.from_list, &args.paths[..]) {
        (None, paths) => Errands::for_paths(paths)?,
        (Some(list), [base]) => Errands::for_list(list, base)?,
        (Some(_), _) => {
            return Err(
                Usage::of("--from-list takes one PATH, the directory that its names are below").into()
            );
        }
    };
    let Args { pin, shard, background, .. } = args;
    let mut progress = PrefetchProgress::default();
    for Errand { mut client, selections } in errands.0 {
        let bar = Bar::bytes("Prefetching");
        progress += client.call(&Prefetch { selections, pin, shard, background }, |now| {
            bar.set(now.bytes_done, now.bytes);
            bar.note(format!("{}/{} files", now.files_done, now.files));
        })?;
    }
    args.report.print(&Summary { progress, background })?;
    Ok(ExitCode::SUCCESS)
}
