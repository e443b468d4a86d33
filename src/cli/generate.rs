//! `warmfs generate`, for packagers: the documents that come from the command line and the option table.

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Context;

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    document: Document,
}

#[derive(clap::Subcommand)]
enum Document {
    /// Print docs/options.md
    Options,
    /// Write a man page for each command into a directory
    Man { dir: PathBuf },
    /// Print a shell's completions
    Completions { shell: clap_complete::Shell },
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let mut text = Vec::new();
    match args.document {
        Document::Options => text = crate::config::options_markdown().into_bytes(),
        Document::Completions { shell } => {
            clap_complete::generate(shell, &mut super::command(), "warmfs", &mut text)
        }
        Document::Man { dir } => std::fs::create_dir_all(&dir)
            .and_then(|()| clap_mangen::generate_to(super::command(), &dir))
            .with_context(|| format!("cannot write man pages into {}", dir.display()))?,
    }
    std::io::stdout().write_all(&text).context("cannot write to stdout")?;
    Ok(ExitCode::SUCCESS)
}
