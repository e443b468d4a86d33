//! `warmfs evict`.

use std::fmt;
use std::path::PathBuf;
use std::process::ExitCode;

use super::Report;
use super::progress::Bar;
use super::selection::{Errand, Errands};
use crate::config::Size;
use crate::control::Evict;
use crate::read::Evicted;

#[derive(clap::Args)]
pub struct Args {
    /// Files or directories in a mount
    #[arg(required = true, value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// Drop pinned files too
    #[arg(long)]
    unpin: bool,
    #[command(flatten)]
    report: Report,
}

impl fmt::Display for Evicted {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "Evicted {} files ({})", self.files, Size(self.bytes))?;
        match self.files_kept {
            0 => Ok(()),
            kept => write!(f, "; kept {kept} that are pinned (see --unpin) or held by keep_local"),
        }
    }
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let mut evicted = Evicted::default();
    for Errand { mut client, selections } in Errands::for_paths(&args.paths)?.0 {
        let _spinner = Bar::spinner("Evicting");
        evicted += client.call(&Evict { selections, unpin: args.unpin }, |()| {})?;
    }
    args.report.print(&evicted)?;
    Ok(ExitCode::SUCCESS)
}
