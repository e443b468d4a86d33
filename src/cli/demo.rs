//! `warmfs demo`.

use std::collections::BTreeMap;
use std::fmt;
use std::process::ExitCode;
use std::time::Duration;

use super::Report;
use super::interrupt::{stop_signal, unless_stopped};
use super::progress::Bar;
use crate::ops::demo::{self, Server};

#[derive(clap::Args)]
pub struct Args {
    /// Only run the store, in memory, until stopped; print the shell commands that point clients at it.
    /// Every bucket name works
    #[arg(long)]
    serve: bool,
    #[command(flatten)]
    report: Report,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    if args.serve {
        super::block_on(serve(args.report))??;
    } else {
        let spinner = Bar::spinner("Demo");
        let outcome = super::block_on(unless_stopped(demo::run(move |step| spinner.note(step))))??;
        args.report.print(&outcome)?;
    }
    Ok(ExitCode::SUCCESS)
}

async fn serve(report: Report) -> anyhow::Result<()> {
    let stopped = stop_signal()?;
    let server = Server::start(Duration::ZERO).await?;
    report
        .print(&Environment { unset: server.rival_variables(), export: server.variables.clone().into() })?;
    stopped.await;
    Ok(())
}

#[derive(serde::Serialize)]
struct Environment {
    unset: Vec<String>,
    export: BTreeMap<&'static str, String>,
}

impl fmt::Display for Environment {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.unset.iter().try_for_each(|name| writeln!(f, "unset {name}"))?;
        self.export.iter().try_for_each(|(name, value)| writeln!(f, "export {name}={value}"))
    }
}
