//! `doctor`: whether a mount would work here, how fast, and with which options.
//!
//! - A check fails only for what would stop a mount. All else is at most a warning.
//! - Nothing is left behind, and the store is written to only when the options say `rw`.

mod advice;
mod drive;
mod kernel;
mod source;

use std::fmt;

use serde::Serialize;

use crate::config::{Access, MountPlan};
use advice::Advice;
pub use advice::Workload;

#[derive(Serialize)]
pub struct Diagnosis {
    pub can_mount: bool,
    checks: Vec<Check>,
    /// One for each source that is only read.
    advice: Vec<Advice>,
}

#[derive(Serialize)]
struct Check {
    name: &'static str,
    level: Level,
    finding: String,
    fix: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
enum Level {
    Ok,
    Warn,
    Fail,
}

impl Check {
    fn ok(name: &'static str, finding: impl ToString) -> Self {
        Self { name, level: Level::Ok, finding: finding.to_string(), fix: None }
    }

    fn warn(name: &'static str, finding: impl ToString, fix: impl Into<String>) -> Self {
        Self { level: Level::Warn, fix: Some(fix.into()), ..Self::ok(name, finding) }
    }

    fn fail(name: &'static str, finding: impl ToString, fix: impl Into<String>) -> Self {
        Self { level: Level::Fail, ..Self::warn(name, finding, fix) }
    }
}

/// Checks this machine and each of the plan's sources, of which there may be none.
pub fn diagnose(plan: &MountPlan, workload: &Workload, runtime: &tokio::runtime::Runtime) -> Diagnosis {
    let mut options: Vec<_> = plan.mounts.iter().map(|mount| &mount.options).collect();
    if options.is_empty() {
        options.push(&plan.daemon);
    }
    let mut checks = vec![
        kernel::fuse(options.iter().any(|mount| mount.allow_other)),
        kernel::passthrough(),
        kernel::restart(plan.daemon.restart),
    ];
    let drives: Vec<_> =
        plan.daemon.cache_dirs.iter().filter_map(|dir| drive::cache(dir, &mut checks)).collect();
    let mut spools: Vec<_> =
        options.iter().map(|mount| (&mount.spool_dir, mount.access != Access::Ro)).collect();
    spools.sort_by_key(|(dir, needed)| (*dir, !needed));
    spools.dedup_by_key(|(dir, _)| *dir);
    checks.extend(spools.into_iter().map(|(dir, needed)| drive::spool(dir, needed)));

    if plan.mounts.is_empty() {
        checks.push(runtime.block_on(source::credentials(&plan.daemon)));
    }
    let mut advice = Vec::new();
    for mount in &plan.mounts {
        let dataset = runtime.block_on(source::examine(mount, &mut checks));
        advice.extend(dataset.map(|dataset| Advice::new(dataset, &drives, workload, &mount.options)));
    }
    Diagnosis { can_mount: checks.iter().all(|check| check.level != Level::Fail), checks, advice }
}

impl fmt::Display for Diagnosis {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        for check in &self.checks {
            let level = match check.level {
                Level::Ok => "ok",
                Level::Warn => "warn",
                Level::Fail => "FAIL",
            };
            writeln!(f, "{level:5} {:12} {}", check.name, check.finding)?;
            check.fix.iter().try_for_each(|fix| writeln!(f, "{:18} Fix: {fix}", ""))?;
        }
        self.advice.iter().try_for_each(|advice| write!(f, "\n{advice}"))?;
        write!(
            f,
            "\n{}",
            if self.can_mount { "Nothing here would stop a mount." } else { "A mount would fail." }
        )
    }
}
