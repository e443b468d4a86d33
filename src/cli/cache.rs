//! `warmfs cache list` and `warmfs cache clear`.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, SystemTime};

use anyhow::Context;
use serde::Serialize;

use super::status::overview::ask_all;
use super::{OptionArgs, Report};
use crate::cache::{self, Cleared, Group};
use crate::config::{Location, Options, Size, parse_duration};

#[derive(clap::Subcommand)]
pub enum Command {
    /// For each source: what is cached and pinned, its last use, and who has it mounted
    List {
        #[command(flatten)]
        options: OptionArgs,
        #[command(flatten)]
        report: Report,
    },
    /// Drop cached files. Running mounts fetch them again
    Clear(Clear),
}

#[derive(clap::Args)]
pub struct Clear {
    /// Only what was cached by mounts of this source, or of one below it
    #[arg(value_name = "SOURCE")]
    source: Option<Location>,
    /// Only what has not been used for this long, such as 7d
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    older_than: Option<Duration>,
    /// Pinned files too
    #[arg(long)]
    unpin: bool,
    #[command(flatten)]
    options: OptionArgs,
    #[command(flatten)]
    report: Report,
}

#[derive(Serialize)]
struct Listing {
    sources: Vec<Cached>,
}

#[derive(Serialize)]
struct Cached {
    /// Absent for what an older release cached, until that is mounted again.
    source: Option<String>,
    bytes: u64,
    pinned_bytes: u64,
    #[serde(serialize_with = "rfc_3339")]
    last_use: SystemTime,
    mounted: bool,
    /// The mounts that can be seen from here.
    mounted_at: Vec<Mount>,
}

#[derive(PartialEq, Serialize)]
struct Mount {
    mount_point: PathBuf,
    pid: u32,
}

fn rfc_3339<S: serde::Serializer>(time: &SystemTime, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&humantime::format_rfc3339_seconds(SystemTime::now().min(*time)))
}

pub fn run(command: Command) -> anyhow::Result<ExitCode> {
    match command {
        Command::List { options, report } => report.print(&list(&options.resolve()?)?)?,
        Command::Clear(args) => args.report.print(&clear(&args, &args.options.resolve()?)?)?,
    }
    Ok(ExitCode::SUCCESS)
}

fn list(options: &Options) -> anyhow::Result<Listing> {
    let (mut sources, answers) = (BTreeMap::<Group, Cached>::new(), ask_all()?);
    for drive in cache::visit(options)? {
        for (group, held) in
            drive.holdings().with_context(|| format!("cannot read {}", drive.dir().display()))?
        {
            let sum = sources.entry(group).or_insert(Cached {
                source: None,
                bytes: 0,
                pinned_bytes: 0,
                last_use: held.last_use,
                mounted: false,
                mounted_at: Vec::new(),
            });
            sum.source = sum.source.take().or(held.source);
            (sum.bytes, sum.pinned_bytes) = (sum.bytes + held.bytes, sum.pinned_bytes + held.pinned_bytes);
            (sum.last_use, sum.mounted) = (sum.last_use.max(held.last_use), sum.mounted || held.is_mounted);
            for (entry, answer) in answers.iter().filter(|_| held.is_mounted) {
                let Ok(answer) = answer else { continue };
                let mount = Mount { mount_point: entry.mount_point.clone(), pid: answer.pid };
                let is_its = sum.source.as_ref() == Some(&answer.report.fs.source);
                if is_its
                    && answer.cache_dirs.iter().any(|dir| dir == drive.dir())
                    && !sum.mounted_at.contains(&mount)
                {
                    sum.mounted_at.push(mount);
                }
            }
        }
    }
    let mut sources: Vec<_> = sources.into_values().collect();
    sources.sort_by_key(|source| std::cmp::Reverse(source.bytes));
    Ok(Listing { sources })
}

fn clear(args: &Clear, options: &Options) -> anyhow::Result<Cleared> {
    let mut cleared = Cleared::default();
    for drive in cache::visit(options)? {
        let failed = || format!("cannot clear {}", drive.dir().display());
        let holdings = drive.holdings().with_context(failed)?;
        let mut groups: BTreeSet<_> = holdings.keys().copied().collect();
        if let Some(location) = &args.source {
            // Only the store can tell which of the unnamed groups is this source's.
            let identify = async {
                let origin = crate::origin::connect(location, options).await.ok()?.origin;
                Some(Group::of(origin.identity(), &location.prefix))
            };
            let has_unnamed = holdings.values().any(|held| held.source.is_none());
            let own = if has_unnamed { super::block_on(identify)? } else { None };
            let is_below = |source: &String| source.starts_with(&location.to_string());
            groups
                .retain(|group| holdings[group].source.as_ref().is_some_and(is_below) || Some(*group) == own);
        }
        let is_old =
            |used: SystemTime| args.older_than.is_none_or(|age| used.elapsed().is_ok_and(|it| it >= age));
        drive
            .clear(|group, used| groups.contains(&group) && is_old(used), args.unpin, &mut cleared)
            .with_context(failed)?;
    }
    Ok(cleared)
}

impl fmt::Display for Listing {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if self.sources.is_empty() {
            return f.write_str("the cache is empty");
        }
        writeln!(f, "{:>10}  {:>10}  {:20}  SOURCE", "CACHED", "PINNED", "LAST USE")?;
        for Cached { source, bytes, pinned_bytes, last_use, mounted, mounted_at } in &self.sources {
            let [bytes, pinned] = [bytes, pinned_bytes].map(|bytes| Size(*bytes).to_string());
            let used = humantime::format_rfc3339_seconds(SystemTime::now().min(*last_use));
            write!(f, "{bytes:>10}  {pinned:>10}  {used}  {}", source.as_deref().unwrap_or("(unnamed)"))?;
            mounted_at
                .iter()
                .try_for_each(|it| write!(f, ", mounted at {} (pid {})", it.mount_point.display(), it.pid))?;
            writeln!(f, "{}", if *mounted && mounted_at.is_empty() { ", in use" } else { "" })?;
        }
        Ok(())
    }
}

impl fmt::Display for Cleared {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "freed {}", Size(self.freed_bytes))?;
        if self.pinned_bytes > 0 {
            write!(f, "; {} is pinned, which --unpin frees", Size(self.pinned_bytes))?;
        }
        if self.held_bytes > 0 {
            write!(f, "; running mounts keep {} of their newest checkpoints", Size(self.held_bytes))?;
        }
        Ok(())
    }
}
