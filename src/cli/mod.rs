//! The command line. One file per command: parse, call, print.
//!
//! Exit codes: 0 done, 1 failed, 2 usage.

mod progress;

use std::fmt::Display;
use std::io::Write;
use std::process::ExitCode;

use anyhow::Context;
use clap::{CommandFactory, Parser};

use crate::config::{Options, Settings};

/// S3-compatible object storage as a POSIX tree, built for ML training.
#[derive(Parser)]
#[command(name = "warmfs", version)]
enum Command {}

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
        Ok(Options::resolve(&[&self.settings()?]).map_err(Usage::of)?)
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
}

pub fn runtime() -> anyhow::Result<tokio::runtime::Runtime> {
    tokio::runtime::Builder::new_multi_thread().enable_all().build().context("cannot start threads")
}

/// The whole command line, for man pages and completions.
pub fn command() -> clap::Command {
    Command::command()
}

pub fn main() -> ExitCode {
    ExitCode::from(2)
}
