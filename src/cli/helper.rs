//! The binary as the helper of mount(8) and umount(8), and as the program that `mount.fuse3` runs.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Context;
use clap::Parser;
use nix::sched::{CloneFlags, setns};

use super::mount::Order;
use super::{OptionArgs, Report};
use crate::control::{MountTable, WhenBusy};

/// Mounts as mount(8) asks. See warmfs-mount(1).
#[derive(Parser)]
struct Mount {
    source: String,
    mount_point: PathBuf,
    #[command(flatten)]
    options: OptionArgs,
    /// Check the options and mount nothing
    #[arg(short)]
    fake: bool,
    #[command(flatten)]
    namespace: Namespace,
    #[arg(short = 's', short_aliases = ['n', 'v'], action = clap::ArgAction::Count, hide = true)]
    _passed_over: u8,
    #[arg(short = 't', hide = true)]
    _kind: Option<String>,
}

/// Waits for uploads, then unmounts. See warmfs-unmount(1).
#[derive(Parser)]
struct Umount {
    mount_point: PathBuf,
    /// Unmount at once; the daemon finishes its uploads afterwards
    #[arg(short, short_alias = 'f', action = clap::ArgAction::Count)]
    lazy: u8,
    #[command(flatten)]
    namespace: Namespace,
    #[arg(short = 'n', short_aliases = ['r', 'v'], action = clap::ArgAction::Count, hide = true)]
    _passed_over: u8,
    #[arg(short = 't', hide = true)]
    _kind: Option<String>,
}

#[derive(clap::Args)]
struct Namespace {
    /// Work in the mount namespace that this file stands for, such as /proc/PID/ns/mnt
    #[arg(short = 'N', value_name = "NAMESPACE")]
    file: Option<PathBuf>,
}

impl Namespace {
    /// mount(8) leaves this to its helper. The kernel allows it only while the process has one thread.
    fn enter(&self) -> anyhow::Result<()> {
        let Some(file) = &self.file else { return Ok(()) };
        std::fs::File::open(file)
            .and_then(|namespace| Ok(setns(namespace, CloneFlags::CLONE_NEWNS)?))
            .with_context(|| format!("cannot enter the mount namespace {}", file.display()))
    }
}

/// `None` unless `args` is such a call.
pub fn run(args: &[OsString]) -> Option<anyhow::Result<ExitCode>> {
    let called = Path::new(args.first()?).file_name()?.to_string_lossy();
    // mount.fuse3 runs `warmfs SOURCE DIR -o OPTS`.
    let is_source = |word: &str| word.contains("://") || word.to_ascii_lowercase().ends_with(".toml");
    if called.starts_with("umount.") {
        Some(umount(Umount::parse_from(args)))
    } else if called.starts_with("mount.") || is_source(&args.get(1)?.to_string_lossy()) {
        Some(mount(Mount::parse_from(args)))
    } else {
        None
    }
}

fn mount(Mount { source, mount_point, options, fake, namespace, .. }: Mount) -> anyhow::Result<ExitCode> {
    namespace.enter()?;
    let order = Order { source: Some(source), dirs: Vec::new(), mount_point, options, from_helper: true };
    if fake | is_in_place(&order)? { Ok(ExitCode::SUCCESS) } else { order.in_background(Report::default()) }
}

/// `mount -a` skips what is mounted, but can't tell that for a TOML file or a source spelled another way.
fn is_in_place(order: &Order) -> anyhow::Result<bool> {
    let table = MountTable::read()?;
    let root = table.resolve(&order.mount_point)?;
    let all_there = order.plan()?.mounts.iter().all(|spec| {
        table.warmfs_at(&spec.mount_point(&root)).is_some_and(|entry| entry.source == spec.source.to_string())
    });
    Ok(all_there && crate::control::Client::connect(&root).is_ok())
}

fn umount(args: Umount) -> anyhow::Result<ExitCode> {
    args.namespace.enter()?;
    let table = MountTable::read()?;
    match table.warmfs_at(&table.resolve(&args.mount_point)?) {
        Some(entry) if args.lazy > 0 => entry.detach(WhenBusy::Lazy)?,
        _ => super::unmount::unmount(&args.mount_point, None)?,
    }
    Ok(ExitCode::SUCCESS)
}
