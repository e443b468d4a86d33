//! `warmfs csi`.

use std::path::PathBuf;
use std::process::ExitCode;

use super::{OptionArgs, Usage};
use crate::csi::{Defaults, Driver};
use crate::daemon::{Ground, logging};

#[derive(clap::Args)]
pub struct Args {
    /// The socket that kubelet calls
    #[arg(long, value_name = "unix://PATH", value_parser = socket)]
    endpoint: PathBuf,
    /// The node's name in the cluster
    #[arg(long, value_name = "NAME", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    node_id: String,
    /// A directory on the node, for the mounts, and by default the cache and the spools
    #[arg(long, value_name = "DIR")]
    state_dir: PathBuf,
    /// kubelet's plugins_registry, where the driver announces itself
    #[arg(long, value_name = "DIR")]
    registration_dir: Option<PathBuf>,
    /// A file that exists while this driver answers, for a readiness probe
    #[arg(long, value_name = "FILE")]
    ready_file: Option<PathBuf>,
    #[command(flatten)]
    options: OptionArgs,
}

fn socket(text: &str) -> Result<PathBuf, String> {
    let path =
        text.strip_prefix("unix://").or(text.strip_prefix("unix:")).ok_or("it must begin with unix://")?;
    std::path::absolute(path).map_err(|error| error.to_string())
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let Args { endpoint, node_id, state_dir, registration_dir, ready_file, options } = args;
    let resolved = options.resolve()?;
    if resolved.metrics.is_some() || !resolved.restart {
        Err(Usage::of(
            "the driver runs a daemon for each mount, and moves them: it can't have metrics or restart=off",
        ))?;
    }
    anyhow::ensure!(nix::unistd::geteuid().is_root(), "the driver needs root");
    logging::start(&resolved, Ground::Foreground)?;
    let defaults = Defaults { options: options.options, state_dir };
    Driver { endpoint, registration_dir, ready_file, node_id, defaults }.run().map(|()| ExitCode::SUCCESS)
}
