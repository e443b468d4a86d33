//! `warmfs publish`, and what `seal` and `verify` share with it.

use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::bail;

use super::interrupt::stop_signal;
use super::progress::Bar;
use super::{OptionArgs, Report};
use crate::config::{Location, Options, parse_duration};
use crate::control::{PROGRESS_INTERVAL, every};
use crate::daemon::{self, Ground};
use crate::ops::revision::{self, Outcome, Progress, Request};

#[derive(clap::Args)]
pub struct Args {
    /// The directory to upload, or any source such as hf://ORG/NAME
    #[arg(value_name = "DIR|SOURCE")]
    directory: PathBuf,
    #[command(flatten)]
    revision: NewRevision,
    /// Copy what has not changed from this revision, which is in the same bucket
    #[arg(long, value_name = "s3://BUCKET/PREFIX")]
    base: Option<Location>,
    /// Keep every object from deletion for this long (Object Lock)
    #[arg(long, value_name = "DURATION", value_parser = lock_time)]
    lock: Option<Duration>,
}

#[derive(clap::Args)]
pub struct NewRevision {
    /// The revision's prefix
    #[arg(value_name = "s3://BUCKET/PREFIX")]
    pub location: Location,
    /// Also store small files in tar packs, for a fast first epoch
    #[arg(long)]
    pack: bool,
    /// Record a revision that this one was made from; may be repeated
    #[arg(long = "input", value_name = "s3://BUCKET/PREFIX")]
    inputs: Vec<Location>,
    #[command(flatten)]
    options: OptionArgs,
    #[command(flatten)]
    report: Report,
}

fn lock_time(text: &str) -> Result<Duration, String> {
    const LONGEST: Duration = Duration::from_secs(100 * 366 * 24 * 3600);
    let time = parse_duration(text).map_err(|mistake| mistake.to_string())?;
    (Duration::from_secs(1)..=LONGEST)
        .contains(&time)
        .then_some(time)
        .ok_or("must be from 1s to 100 years".into())
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let url = args.directory.to_str().filter(|text| text.contains("://") && !args.directory.exists());
    let source = url.map(str::parse::<Location>).transpose()?;
    let directory = source.as_ref().map_or(Some(args.directory.clone()), Location::directory);
    args.revision.make(async |options, request, progress| {
        let (request, location) =
            (Request { lock: args.lock, base: args.base, ..request }, &args.revision.location);
        match (directory, source) {
            (None, Some(source)) => {
                revision::publish_source(&source, location, options, &request, progress).await
            }
            (directory, _) => {
                revision::publish(&directory.unwrap_or_default(), location, options, &request, progress).await
            }
        }
    })
}

impl NewRevision {
    /// Runs `job` and prints its outcome. A first signal stops it in good order, a second at once.
    pub fn make(
        &self,
        job: impl AsyncFnOnce(&Options, Request, &Arc<Progress>) -> anyhow::Result<Outcome>,
    ) -> anyhow::Result<ExitCode> {
        let options = self.options.resolve()?;
        let outcome = with_progress(&options, async |progress| {
            let inputs = revision::resolve_inputs(&self.inputs, &options).await?;
            let first = stop_signal()?;
            let second = async {
                first.await;
                progress.stop.cancel();
                stop_signal()?.await;
                bail!("interrupted")
            };
            tokio::select! {
                outcome = job(&options, Request { pack: self.pack, inputs, ..Request::default() }, progress) => outcome,
                error = second => error,
            }
        })?;
        if let Some(warning) = outcome.warning() {
            daemon::say(warning);
        }
        self.report.print(&outcome)?;
        Ok(ExitCode::SUCCESS)
    }
}

/// Runs `job` under a progress bar.
pub fn with_progress<T>(
    options: &Options,
    job: impl AsyncFnOnce(&Arc<Progress>) -> anyhow::Result<T>,
) -> anyhow::Result<T> {
    daemon::logging::start(options, Ground::Foreground)?;
    let (progress, bar) = (Arc::new(Progress::default()), Bar::bytes(""));
    let show = || {
        bar.set(progress.done_bytes.get(), progress.total_bytes.get());
        bar.note(*progress.phase.lock());
    };
    super::block_on(every(PROGRESS_INTERVAL, show, job(&progress)))?
}
