//! The command line. One file per command: parse, call, print.
//!
//! Exit codes: 0 done, 1 failed, 2 usage.

mod batch;
mod bench;
mod cache;
mod csi;
mod demo;
mod diff;
mod doctor;
mod evict;
mod generate;
mod helper;
mod interrupt;
mod mount;
mod prefetch;
mod progress;
mod prune;
mod publish;
mod recover;
mod refresh;
mod run;
mod seal;
mod selection;
mod set;
mod status;
mod sync;
mod unmount;
mod upgrade;
mod verify;

use std::fmt::Display;
use std::io::Write;
use std::process::ExitCode;

use anyhow::Context;
use clap::error::{ContextKind, ContextValue, ErrorKind};
use clap::{CommandFactory, Parser};

use crate::config::{ConfigError, Options, Settings};

/// S3-compatible object storage as a POSIX tree, built for ML training.
#[derive(Parser)]
// A mount starts the binary up to three times, so only the chosen command's arguments are built.
#[command(name = "warmfs", version, defer = true)]
enum Command {
    /// Mount a prefix, or several under one directory
    Mount(mount::Args),
    /// Finish the uploads, then unmount
    Unmount(unmount::Args),
    /// Mount, run a command without the store's credentials, finish the uploads and unmount
    Run(run::Args),
    /// Show what a mount is doing, and whether readers wait for storage
    Status(status::Args),
    /// Wait until all that was closed under a path is in the store
    Sync(sync::Args),
    /// Bring files into the cache
    Prefetch(prefetch::Args),
    /// Drop files from the cache
    Evict(evict::Args),
    /// Write many files to standard output as one tar stream, in order
    Batch(batch::Args),
    /// Show what the store holds now under a path
    Refresh(refresh::Args),
    /// Change limits, the cache's size or the log level of a running mount
    Set(set::Args),
    /// Hand a mount over to this binary, while programs go on using it
    Upgrade(upgrade::Args),
    /// Upload a directory or a source as a write-once revision, with the SHA-256 of every file
    Publish(publish::Args),
    /// Make the objects under a prefix a write-once revision
    Seal(seal::Args),
    /// Read a whole revision, and list the files that are missing, changed or extra
    Verify(verify::Args),
    /// List the files that differ between two revisions
    Diff(diff::Args),
    /// Upload what a dead mount left in its spool
    Recover(recover::Args),
    /// List or clear the disk cache, with or without a mount
    #[command(subcommand)]
    Cache(cache::Command),
    /// Keep the newest whole checkpoints, and delete or move the rest
    Prune(prune::Args),
    /// Serve volumes to Kubernetes pods, as a CSI node driver
    Csi(csi::Args),
    /// Check the kernel, drives, credentials and store, and size the cache
    ///
    /// Exits 1 only for what would stop a mount. It reads up to 256 MiB of the source, and writes a small
    /// object there only with -o rw.
    Doctor(doctor::Args),
    /// Time reads of your own data: straight from the store, then through a cold and a warm mount
    ///
    /// It writes nothing to the store. It downloads the files twice, the second time into a scratch cache
    /// that it removes afterwards.
    Bench(bench::Args),
    /// Run a whole job against an embedded S3 store
    ///
    /// It makes a small dataset, mounts it, reads it cold and warm, saves a checkpoint, unmounts and checks
    /// the stored bytes. It needs no network and no credentials, and leaves nothing behind.
    Demo(demo::Args),
    /// Write docs/options.md, man pages or shell completions
    #[command(hide = true)]
    Generate(generate::Args),
    /// What `mount` leaves running. Its argument only labels it in `ps`.
    #[command(hide = true)]
    Daemon { mount_point: std::path::PathBuf },
    /// What `csi` runs for a volume, labelled with its directory.
    #[command(hide = true)]
    CsiWorker { dir: std::path::PathBuf },
}

impl Command {
    fn run(self) -> anyhow::Result<ExitCode> {
        match self {
            Self::Mount(args) => mount::run(args),
            Self::Unmount(args) => unmount::run(args),
            Self::Run(args) => run::run(args),
            Self::Status(args) => status::run(args),
            Self::Sync(args) => sync::run(args),
            Self::Prefetch(args) => prefetch::run(args),
            Self::Evict(args) => evict::run(args),
            Self::Batch(args) => batch::run(args),
            Self::Refresh(args) => refresh::run(args),
            Self::Set(args) => set::run(args),
            Self::Upgrade(args) => upgrade::run(args),
            Self::Publish(args) => publish::run(args),
            Self::Seal(args) => seal::run(args),
            Self::Verify(args) => verify::run(args),
            Self::Diff(args) => diff::run(args),
            Self::Recover(args) => recover::run(args),
            Self::Cache(command) => cache::run(command),
            Self::Prune(args) => prune::run(args),
            Self::Csi(args) => csi::run(args),
            Self::CsiWorker { .. } => block_on_this_thread(crate::csi::work())?.map(|()| ExitCode::SUCCESS),
            Self::Doctor(args) => doctor::run(args),
            Self::Bench(args) => bench::run(args),
            Self::Demo(args) => demo::run(args),
            Self::Generate(args) => generate::run(args),
            Self::Daemon { .. } => mount::run_daemon(),
        }
    }
}

/// A mistake in the command line, which ends in exit code 2.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Usage(pub String);

impl Usage {
    /// For `.map_err(Usage::of)`.
    pub fn of(mistake: impl Display) -> Self {
        Self(format!("{mistake:#}"))
    }
}

#[derive(clap::Args, Clone, Default, serde::Serialize, serde::Deserialize)]
pub struct OptionArgs {
    /// Options, as name=value joined by commas
    #[arg(short = 'o', long = "options", value_name = "OPTS")]
    pub options: Vec<String>,
}

impl OptionArgs {
    pub fn settings(&self) -> Result<Settings, Usage> {
        Settings::parse_all(&self.options).map_err(Usage::of)
    }

    pub fn resolve(&self) -> anyhow::Result<Options> {
        Ok(Options::resolve(&self.settings()?).map_err(Usage::of)?)
    }
}

#[derive(clap::Args, Clone, Copy, Default)]
pub struct Report {
    /// Print the result as JSON
    #[arg(long)]
    pub json: bool,
}

impl Report {
    /// Prints `result` on stdout, as one line of JSON or as text.
    pub fn print(self, result: &(impl serde::Serialize + Display)) -> anyhow::Result<()> {
        let text = if self.json { serde_json::to_string(result)? } else { result.to_string() };
        if !text.is_empty() {
            writeln!(std::io::stdout(), "{}", text.trim_end()).context("cannot write to stdout")?;
        }
        Ok(())
    }

    /// For commands that say nothing when they succeed, unless asked for JSON.
    fn done(self, result: serde_json::Value) -> anyhow::Result<()> {
        if self.json { self.print(&result) } else { Ok(()) }
    }

    /// The same for a result that is only `{"<name>": true}`, or `false` with an `error`.
    fn outcome(self, name: &str, outcome: Result<(), impl Into<anyhow::Error>>) -> anyhow::Result<ExitCode> {
        let outcome = outcome.map_err(Into::into);
        let error = outcome.as_ref().err().map(|error| format!("{error:#}"));
        let printed = self.done(serde_json::json!({ name: outcome.is_ok(), "error": error }));
        outcome.and(printed).map(|()| ExitCode::SUCCESS)
    }
}

pub fn runtime() -> anyhow::Result<tokio::runtime::Runtime> {
    tokio::runtime::Builder::new_multi_thread()
        .enable_all()
        // An idle thread holds its stack, and pins pages of the heap.
        .thread_keep_alive(std::time::Duration::from_secs(1))
        .build()
        .context("cannot start threads")
}

/// Runs `work` on a new runtime, and doesn't wait for the blocking tasks that it leaves behind.
fn block_on<T>(work: impl Future<Output = T>) -> anyhow::Result<T> {
    Ok(finish_on(runtime()?, work))
}

/// The same on this thread alone, for a keeper.
fn block_on_this_thread<T>(work: impl Future<Output = T>) -> anyhow::Result<T> {
    Ok(finish_on(tokio::runtime::Builder::new_current_thread().enable_all().build()?, work))
}

fn finish_on<T>(runtime: tokio::runtime::Runtime, work: impl Future<Output = T>) -> T {
    let outcome = runtime.block_on(work);
    runtime.shutdown_background();
    outcome
}

/// The whole command line, for help, man pages and completions.
pub fn command() -> clap::Command {
    Command::command().mut_subcommand("mount", |mount| mount.after_long_help(crate::config::options_help()))
}

/// Exits on a mistake.
fn parse(args: &[std::ffi::OsString]) -> Command {
    Command::try_parse_from(args).unwrap_or_else(|error| {
        // Only now is the help on options written, so that no mount waits for it.
        let mut error = command().try_get_matches_from(args).err().unwrap_or(error);
        if let (ErrorKind::UnknownArgument, Some(flag)) = (error.kind(), error.get(ContextKind::InvalidArg))
            && let Some(option) = crate::config::option_for_flag(&flag.to_string())
        {
            let hint = format!("that is an option, not a flag: use -o {option}");
            error.insert(ContextKind::Suggested, ContextValue::StyledStrs(vec![hint.into()]));
        }
        error.exit()
    })
}

pub fn main() -> ExitCode {
    // SAFETY: no thread has been started yet.
    unsafe { crate::config::supply_home() };
    let args: Vec<_> = std::env::args_os().collect();
    let outcome = match &args[..] {
        // What a daemon runs as its child, with a label for `ps`. Every mount waits for it, and it needs no parser.
        [_, command, dashes, _] if command == "server" && dashes == "--" => {
            crate::daemon::server::run(runtime).map(|()| ExitCode::SUCCESS)
        }
        _ => helper::run(&args).unwrap_or_else(|| parse(&args).run()),
    };
    outcome.unwrap_or_else(|error| {
        crate::daemon::say(format_args!("{error:#}"));
        ExitCode::from(if error.is::<Usage>() || error.is::<ConfigError>() { 2 } else { 1 })
    })
}
