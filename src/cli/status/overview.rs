//! `warmfs status` with no path: all that this user has on the machine, each with its next step.

use std::fmt;
use std::path::{Path, PathBuf};

use serde::Serialize;

use crate::config::{Access, Size};
use crate::control::{Client, ClientError, MountEntry, MountReport, MountTable};
use crate::write::{SpoolEntry, set_aside_files, spools};

#[derive(Serialize)]
pub struct Overview {
    mounts: Vec<Step<Mount>>,
    /// Those that no daemon has, and that still owe files.
    spools: Vec<Step<SpoolEntry>>,
    overlays: Vec<Step<SpoolEntry>>,
    set_aside: Vec<Step<Kept>>,
}

#[derive(Serialize)]
struct Step<T> {
    #[serde(flatten)]
    about: T,
    next_step: String,
}

#[derive(Serialize)]
struct Mount {
    mount_point: PathBuf,
    source: String,
    /// Absent if its daemon doesn't answer.
    access: Option<Access>,
    owed_files: u64,
    problem: Option<String>,
}

#[derive(Serialize)]
struct Kept {
    path: PathBuf,
}

/// What a daemon says of one of its mounts, with the daemon's pid and cache directories.
pub struct Answer {
    pub report: MountReport,
    pub pid: u32,
    pub cache_dirs: Vec<PathBuf>,
    spool_dirs: Vec<PathBuf>,
}

/// Asks the daemon of each mount that this user has made, or may ask about.
pub fn ask_all() -> std::io::Result<Vec<(MountEntry, Result<Answer, ClientError>)>> {
    let ask = |entry: &MountEntry| {
        let mut client = Client::connect(&entry.mount_point)?;
        client.expect_progress(true)?;
        let (status, place) = (client.status()?, client.places().first().map_or(0, |place| place.mount));
        let cache_dirs = status.cache.drives.into_iter().map(|drive| drive.path).collect();
        let spool_dirs = status.mounts.iter().filter_map(|it| it.fs.uploads.spool_dir.clone()).collect();
        let report = status.mounts.into_iter().nth(place).unwrap_or_default();
        Ok(Answer { report, pid: status.pid, cache_dirs, spool_dirs })
    };
    let (table, me) = (MountTable::read()?, nix::unistd::geteuid().as_raw());
    let entries: Vec<_> = table.all_warmfs().collect();
    // Together, since a daemon that is stuck takes seconds to be given up on.
    let answers = entries.chunks(64).flat_map(|entries| {
        std::thread::scope(|scope| {
            let asking: Vec<_> =
                entries.iter().map(|&entry| scope.spawn(|| (entry.clone(), ask(entry)))).collect();
            asking.into_iter().filter_map(|thread| thread.join().ok()).collect::<Vec<_>>()
        })
    });
    Ok(answers.filter(|(entry, answer)| answer.is_ok() || entry.owner == Some(me)).collect())
}

impl Overview {
    /// Looks in `spool_dir`, and in those of the running daemons.
    pub fn take(spool_dir: &Path) -> anyhow::Result<Self> {
        let answers = ask_all()?;
        let mut all = spools(spool_dir)?;
        let mut roots: Vec<_> = answers.iter().flat_map(|(_, it)| it).flat_map(|it| &it.spool_dirs).collect();
        roots.retain(|root| *root != spool_dir);
        roots.sort();
        roots.dedup();
        all.extend(roots.iter().flat_map(|root| spools(root)).flatten());
        let kept = roots.iter().map(|root| root.as_path()).chain([spool_dir]).flat_map(set_aside_files);
        let next_step = "copy it back if you want it, and delete it";
        let set_aside = kept.map(|path| Step { about: Kept { path }, next_step: next_step.into() }).collect();
        let (overlays, mut owing): (Vec<_>, Vec<_>) = all.into_iter().partition(|spool| spool.is_overlay);
        owing.retain(|spool| !spool.mounted && (!spool.files.is_empty() || spool.problem.is_some()));
        Ok(Self {
            mounts: answers.into_iter().map(mount).collect(),
            spools: owing.into_iter().map(spool).collect(),
            overlays: overlays.into_iter().map(overlay).collect(),
            set_aside,
        })
    }
}

fn mount((entry, answer): (MountEntry, Result<Answer, ClientError>)) -> Step<Mount> {
    let (mount_point, point) = (entry.mount_point.clone(), entry.mount_point.display());
    let fs = match answer {
        Ok(answer) => answer.report.fs,
        Err(error) => {
            let (source, problem) = (entry.source.clone(), Some(error.to_string()));
            let about = Mount { mount_point, source, access: None, owed_files: 0, problem };
            return Step { about, next_step: format!("warmfs unmount {point}") };
        }
    };
    let problem = fs.uploads.failures.first().map(|failed| format!("{}: {}", failed.path, failed.cause));
    let command = match (&problem, fs.uploads.files) {
        (Some(_), _) => "status",
        (None, 1..) => "sync",
        (None, 0) => "unmount",
    };
    let about = Mount {
        mount_point,
        source: fs.source,
        access: Some(fs.access),
        owed_files: fs.uploads.files,
        problem,
    };
    Step { about, next_step: format!("warmfs {command} {point}") }
}

fn spool(about: SpoolEntry) -> Step<SpoolEntry> {
    let root = about.path.parent().unwrap_or(&about.path).display();
    Step { next_step: format!("warmfs recover -o spool_dir={root}"), about }
}

fn overlay(about: SpoolEntry) -> Step<SpoolEntry> {
    let next_step = match about.mounted {
        true => "it is mounted, and stays after the unmount".into(),
        false => {
            format!("mount it -o overlay, which shows the newest, or drop it: rm -r {}", about.path.display())
        }
    };
    Step { about, next_step }
}

impl fmt::Display for Mount {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}: {}", self.mount_point.display(), self.source)?;
        self.access
            .iter()
            .try_for_each(|access| write!(f, " ({access}), {} files to upload", self.owed_files))?;
        self.problem.iter().try_for_each(|problem| write!(f, "; {problem}"))
    }
}

impl fmt::Display for SpoolEntry {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { path, source, files, bytes, problem, .. } = self;
        let (first, more) =
            (files[..files.len().min(3)].join(", "), if files.len() > 3 { ", ..." } else { "" });
        write!(
            f,
            "{}: {} changes to {source}, {} ({first}{more})",
            path.display(),
            files.len(),
            Size(*bytes)
        )?;
        problem.iter().try_for_each(|problem| write!(f, "; {problem}"))
    }
}

impl fmt::Display for Kept {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.path.display().fmt(f)
    }
}

fn section(f: &mut fmt::Formatter, title: &str, steps: &[Step<impl fmt::Display>]) -> fmt::Result {
    writeln!(f, "{title}{}", if steps.is_empty() { ": none" } else { "" })?;
    steps.iter().try_for_each(|Step { about, next_step }| writeln!(f, "  {about}\n    next: {next_step}"))
}

impl fmt::Display for Overview {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        section(f, "Mounts", &self.mounts)?;
        section(f, "Spools that still owe files", &self.spools)?;
        section(f, "Overlays", &self.overlays)?;
        section(f, "Files set aside", &self.set_aside)
    }
}
