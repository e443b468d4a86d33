//! `warmfs status`.

mod activity;
pub mod overview;
mod state;

use std::fmt;
use std::io::{IsTerminal, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use serde::Serialize;

use super::{OptionArgs, Report};
use crate::control::{Client, ClientError, Status};
use activity::{Activity, Verdict};

const PERIOD: Duration = Duration::from_secs(1);
const CLEAR_SCREEN: &str = "\x1b[H\x1b[J";

#[derive(clap::Args)]
pub struct Args {
    /// The mount point, or any path inside it. Without one: your mounts, spools, overlays and set-aside files
    #[arg(conflicts_with = "options")]
    mountpoint: Option<PathBuf>,
    /// Show the last second again and again, until interrupted or unmounted
    #[arg(long, requires = "mountpoint")]
    watch: bool,
    #[command(flatten)]
    options: OptionArgs,
    #[command(flatten)]
    report: Report,
}

#[derive(Serialize)]
struct View<'a> {
    #[serde(flatten)]
    status: &'a Status,
    waiting_on: Verdict,
    #[serde(skip)]
    activity: Activity<'a>,
}

impl<'a> View<'a> {
    fn new(status: &'a Status, earlier: Option<&'a Status>) -> Self {
        let activity = Activity { now: status, earlier };
        Self { status, waiting_on: activity.verdict(), activity }
    }
}

impl fmt::Display for View<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}\n{}\nVerdict: {}", state::State(self.status), self.activity, self.waiting_on)
    }
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let Some(mountpoint) = &args.mountpoint else {
        args.report.print(&overview::Overview::take(&args.options.resolve()?.spool_dir)?)?;
        return Ok(ExitCode::SUCCESS);
    };
    let mut client = Client::connect(mountpoint)?;
    client.expect_progress(true)?;
    let (mut status, mut earlier) = (client.status()?, None);
    if !args.watch {
        args.report.print(&View::new(&status, None))?;
        return Ok(ExitCode::SUCCESS);
    }
    let mut stdout = std::io::stdout();
    loop {
        let view = View::new(&status, earlier.as_ref());
        let frame = match (args.report.json, stdout.is_terminal()) {
            (true, _) => serde_json::to_string(&view)?,
            (false, true) => format!("{CLEAR_SCREEN}{view}"),
            (false, false) => format!("{view}\n"),
        };
        match writeln!(stdout, "{frame}") {
            // As under `| head`.
            Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => return Ok(ExitCode::SUCCESS),
            written => written?,
        }
        std::thread::sleep(PERIOD);
        match client.status() {
            Ok(newer) => earlier = Some(std::mem::replace(&mut status, newer)),
            // A daemon that died leaves its mount behind, and connecting again says so.
            Err(ClientError::Gone(_)) => match Client::connect(mountpoint) {
                Err(ClientError::NotMounted(_)) | Ok(_) => return Ok(ExitCode::SUCCESS),
                Err(error) => return Err(error.into()),
            },
            Err(error) => return Err(error.into()),
        }
    }
}
