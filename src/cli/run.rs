//! `warmfs run`.

use std::ffi::OsString;
use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Context;

use super::mount::{Screen, Tree};
use super::{Report, Usage};
use crate::config::Access;
use crate::control::MountTable;
use crate::daemon::keeper::{Account, Child, Job};
use crate::daemon::{self, Launch};

#[derive(clap::Args)]
#[command(
    override_usage = "warmfs run (SOURCE | --dir NAME=s3://BUCKET/PREFIX[,OPTS]...) MOUNTPOINT [OPTIONS] -- COMMAND..."
)]
pub struct Args {
    #[command(flatten)]
    tree: Tree,
    /// Write times, requests, bytes and the inputs' manifest hashes to this file, as JSON
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
    /// If the command succeeds, seal each rw prefix, with the others as its inputs
    #[arg(long)]
    seal: bool,
    /// Run the command as this user, who then owns the mounted files; needs root
    #[arg(long, value_name = "USER[:GROUP]")]
    user: Option<String>,
    /// The program to run, and its arguments
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let order = args.tree.order()?;
    let mut plan = order.plan()?;
    if args.seal && plan.mounts.iter().all(|spec| spec.options.access != Access::Rw) {
        return Err(Usage::of("--seal needs a prefix that is mounted rw").into());
    }
    if args.seal
        && plan.mounts.iter().any(|spec| spec.options.access == Access::Rw && !spec.source.scheme.is_s3())
    {
        return Err(Usage::of("--seal writes revisions only to s3://").into());
    }
    let account = args.user.as_deref().map(Account::find).transpose().map_err(Usage::of)?;
    if let Some(account) = &account {
        for spec in &mut plan.mounts {
            (spec.options.uid, spec.options.gid) = (account.uid.as_raw(), account.gid.as_raw());
            spec.options.allow_other = true;
        }
    }
    let mut words = args.command.into_iter();
    let child = Child { program: words.next().unwrap_or_default(), args: words.collect(), account };

    let screen = Screen::new(&order.mount_point, Report::default());
    let (report, report_file) = super::block_on_this_thread(async {
        let launch = Launch::new(order.mount_point.clone(), || Ok(plan))?;
        let report_file = args.report.map(|path| create_report(&path, &order.mount_point)).transpose()?;
        let job = Job { launch, child, seal: args.seal };
        anyhow::Ok((job.run(move |event| screen.show(event)).await, report_file))
    })??;
    report.error.iter().for_each(daemon::say);
    if let Some(mut file) = report_file {
        writeln!(file, "{}", serde_json::to_string_pretty(&report)?).context("cannot write the report")?;
    }
    Ok(report.exit_code.into())
}

/// Before the job, so that a bad path doesn't cost a whole run.
fn create_report(path: &Path, mount_point: &Path) -> anyhow::Result<File> {
    let table = MountTable::read()?;
    if table.resolve(path)?.starts_with(table.resolve(mount_point)?) {
        return Err(
            Usage::of("the report is written after unmounting, so it can't be inside the mount").into()
        );
    }
    File::create(path).with_context(|| format!("cannot write the report to {}", path.display()))
}
