//! warmfs shows S3-compatible object storage as a POSIX tree.
//!
//! The product is the `warmfs` command; this library exports only its entry point.
//! `docs/architecture.md` describes the modules, each of which uses only those below it.

mod attributes;
mod buffer;
mod cache;
mod cli;
mod config;
mod control;
mod csi;
mod daemon;
mod fs;
mod fuse;
#[cfg(any(fuzzing, test))]
#[doc(hidden)]
pub mod fuzz;
mod handover;
mod index;
mod manifest;
mod metrics;
mod ops;
mod origin;
mod path;
mod private_dir;
mod read;
mod write;

/// Runs the `warmfs` command with this process's arguments.
pub fn main() -> std::process::ExitCode {
    cli::main()
}
