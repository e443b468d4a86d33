//! The levels in a status: each mount, and how full the cache is.

use std::fmt;
use std::time::Duration;

use crate::cache::CacheStatus;
use crate::config::{Access, Size};
use crate::control::{MountReport, Status};
use crate::fs::RecentError;
use crate::write::Owed;

pub struct State<'a>(pub &'a Status);

impl fmt::Display for State<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Status { version, pid, uptime_seconds, mounts, cache, .. } = self.0;
        writeln!(f, "warmfs {version}, pid {pid}, up {}", age(*uptime_seconds as u64))?;
        if let Some(cause) = &self.0.last_restart_cause {
            row(f, "restarts", format!("{}; the last server ended thus: {cause}", self.0.restarts_total))?;
        }
        if let Some(obstacle) = &self.0.restart_obstacle {
            row(f, "no restart", obstacle)?;
        }
        writeln!(f)?;
        mounts.iter().try_for_each(|report| mount(f, report))?;
        tiers(f, cache)
    }
}

fn row(f: &mut fmt::Formatter, label: &str, text: impl fmt::Display) -> fmt::Result {
    writeln!(f, "  {label:14}{text}")
}

fn age(seconds: u64) -> impl fmt::Display {
    humantime::format_duration(Duration::from_secs(seconds))
}

fn fill(bytes: u64, limit_bytes: u64) -> String {
    format!(
        "{} of {} ({:.0}%)",
        Size(bytes),
        Size(limit_bytes),
        100.0 * bytes as f64 / limit_bytes.max(1) as f64
    )
}

fn mount(f: &mut fmt::Formatter, report: &MountReport) -> fmt::Result {
    let MountReport { mount_point, mounted, fs, .. } = report;
    let draining = if *mounted { "" } else { "; unmounted, finishing its uploads" };
    writeln!(f, "{}: {} ({}, {}){draining}", mount_point.display(), fs.source, fs.access, fs.consistency)?;
    row(f, "fast path", format!("{}: {}", fs.fast_path, fs.fast_path_reason))?;
    if let Some(revision) = &fs.revision {
        let pending = if revision.complete { "" } else { " (pending)" };
        let above = revision.above.as_ref().map(|source| format!(", of {source}")).unwrap_or_default();
        row(f, "manifest", format!("{}{pending}{above}", revision.manifest_sha256))?;
    }
    fs.notices.iter().try_for_each(|notice| row(f, "notice", notice))?;
    if let Some(commit) = &fs.commit {
        row(f, "commit", commit)?;
    }
    let so_far = if fs.index.complete { "" } else { " so far" };
    row(f, "files", format!("{} listed{so_far}, {}", fs.index.files, Size(fs.index.bytes)))?;
    if fs.index.hidden_keys > 0 {
        row(f, "hidden keys", format!("{} can't be shown", fs.index.hidden_keys))?;
    }
    if fs.access == Access::Rw {
        uploads(f, &fs.uploads)?;
    }
    if fs.access != Access::Ro {
        row(f, "spool", fill(fs.uploads.spool_bytes, fs.uploads.spool_capacity_bytes))?;
    }
    for RecentError { path, cause, count, time } in &fs.recent_errors {
        row(f, "error", format!("{path}: {cause} ({count}x, last at {time})"))?;
    }
    writeln!(f)
}

fn uploads(f: &mut fmt::Formatter, owed: &Owed) -> fmt::Result {
    let (bytes, sent, oldest) = (Size(owed.bytes), Size(owed.sent_bytes), age(owed.oldest_seconds as u64));
    let pending = match owed.files {
        0 => "none pending".into(),
        files => format!("{files} pending, {bytes} ({sent} sent), oldest {oldest}"),
    };
    row(f, "uploads", format!("{pending}; {} open for writing", owed.open_files))?;
    owed.failures
        .iter()
        .try_for_each(|failed| row(f, "FAILED", format!("{}: {}", failed.path, failed.cause)))?;
    if let unnamed @ 1.. = owed.failed_files.saturating_sub(owed.failures.len() as u64) {
        row(f, "FAILED", format!("{unnamed} more"))?;
    }
    if owed.held_back > 0 {
        row(
            f,
            "held back",
            format!("{} markers and deletes, by a failed upload or a lost node", owed.held_back),
        )?;
    }
    owed.set_aside.iter().try_for_each(|file| row(f, "set aside", file))?;
    owed.lost_writers.iter().try_for_each(|lost| {
        let dirs = lost.dirs.join(", ");
        row(
            f,
            "lost node",
            format!("{} was writing {dirs}; delete the object {} to clear it", lost.host, lost.note),
        )
    })
}

fn tiers(f: &mut fmt::Formatter, cache: &CacheStatus) -> fmt::Result {
    let trouble = |problem: &Option<String>| {
        problem.iter().map(|why| format!("; NOT IN USE: {why}")).collect::<String>()
    };
    writeln!(f, "Cache")?;
    row(f, "RAM", fill(cache.ram_bytes, cache.ram_limit_bytes))?;
    for drive in &cache.drives {
        let (held, pinned) = (fill(drive.bytes, drive.limit_bytes), Size(drive.pinned_bytes));
        row(
            f,
            "disk",
            format!("{held}, {pinned} pinned, in {}{}", drive.path.display(), trouble(&drive.problem)),
        )?;
        drive.notice.iter().try_for_each(|notice| row(f, "notice", notice))?;
    }
    cache
        .shared
        .iter()
        .try_for_each(|shared| row(f, "shared", shared.address.clone() + &trouble(&shared.problem)))
}
