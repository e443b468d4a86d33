//! The levels in a status: each mount, and how full the cache is.

use std::fmt;
use std::time::Duration;

use crate::cache::CacheStatus;
use crate::config::Size;
use crate::control::{MountReport, Status};

pub struct State<'a>(pub &'a Status);

impl fmt::Display for State<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Status { version, pid, uptime_seconds, mounts, cache, .. } = self.0;
        writeln!(f, "warmfs {version}, pid {pid}, up {}\n", age(*uptime_seconds as u64))?;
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
    writeln!(f, "{}\n", report.mount_point.display())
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
    }
    cache
        .shared
        .iter()
        .try_for_each(|shared| row(f, "shared", shared.address.clone() + &trouble(&shared.problem)))
}
