//! `warmfs mount`, and the hidden `warmfs daemon` that it leaves running.

use std::cell::RefCell;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use serde::{Deserialize, Serialize};

use super::progress::{Bar, Uploads};
use super::{OptionArgs, Report, Usage};
use crate::config::MountPlan;
use crate::daemon::background::{self, Parent};
use crate::daemon::{self, Event, Ground, Launch};

#[derive(clap::Args)]
#[command(override_usage = "warmfs mount SOURCE MOUNTPOINT [-o OPTS] [--foreground]\n       \
                      warmfs mount --dir NAME=s3://BUCKET/PREFIX[,OPTS]... MOUNTPOINT")]
pub struct Args {
    #[command(flatten)]
    tree: Tree,
    /// Stay attached, and log to stderr
    #[arg(short, long)]
    foreground: bool,
    #[command(flatten)]
    report: Report,
}

// What to mount where. A doc comment would replace the command's own help.
#[derive(clap::Args)]
pub struct Tree {
    /// s3://BUCKET/PREFIX, file:///PATH, hf://ORG/NAME, az://CONTAINER/PREFIX or a .toml file (left out with
    /// --dir), then the directory to mount on
    #[arg(required = true, value_names = ["SOURCE", "MOUNTPOINT"], num_args = 1..=2)]
    paths: Vec<String>,
    /// Mount a prefix at MOUNTPOINT/NAME; repeat it for more
    #[arg(long = "dir", value_name = "NAME=s3://BUCKET/PREFIX[,OPTS]")]
    dirs: Vec<String>,
    #[command(flatten)]
    options: OptionArgs,
}

impl Tree {
    pub fn order(self) -> Result<Order, Usage> {
        let (source, mount_point) = match (&self.paths[..], self.dirs.is_empty()) {
            ([source, mount_point], true) => (Some(source.clone()), mount_point),
            ([mount_point], false) => (None, mount_point),
            (_, true) => return Err(Usage::of("expected SOURCE and MOUNTPOINT")),
            (_, false) => return Err(Usage::of("with --dir, give only MOUNTPOINT")),
        };
        let mount_point = mount_point.into();
        Ok(Order { source, dirs: self.dirs, mount_point, options: self.options, from_helper: false })
    }
}

/// A mount as the user wrote it.
#[derive(Serialize, Deserialize)]
pub struct Order {
    pub source: Option<String>,
    pub dirs: Vec<String>,
    pub mount_point: PathBuf,
    pub options: OptionArgs,
    /// mount(8) passes `rw` unasked.
    pub from_helper: bool,
}

impl Order {
    pub fn plan(&self) -> Result<MountPlan, Usage> {
        let given = self.options.settings()?;
        match self.source.as_deref() {
            Some(source) if self.from_helper => MountPlan::for_helper(source, &given),
            source => MountPlan::new(source, &self.dirs, &given),
        }
        .map_err(Usage::of)
    }

    fn serve(&self, ground: Ground, on_event: impl Fn(Event), cancelled: impl Future) -> anyhow::Result<()> {
        super::block_on_this_thread(async {
            let launch = Launch::new(self.mount_point.clone(), || Ok(self.plan()?))?;
            daemon::keeper::keep(launch, ground, on_event, cancelled).await
        })?
    }

    pub fn in_background(&self, report: Report) -> anyhow::Result<ExitCode> {
        // Mistakes are found here, where they can end in exit code 2.
        self.plan()?;
        let screen = Screen::new(&self.mount_point, report);
        background::spawn(&self.mount_point, self, |event| screen.show(event))?;
        Ok(ExitCode::SUCCESS)
    }
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let order = args.tree.order()?;
    if !args.foreground {
        return order.in_background(args.report);
    }
    let screen = Screen::new(&order.mount_point, args.report);
    order.serve(Ground::Foreground, |event| screen.show(event), std::future::pending::<()>())?;
    Ok(ExitCode::SUCCESS)
}

pub fn run_daemon() -> anyhow::Result<ExitCode> {
    let (parent, order) = Parent::attach::<Order>()?;
    // An error is the last word.
    let tell = |message: Result<Event, String>| parent.tell(&message);
    let served = order.serve(Ground::Background, |event| tell(Ok(event)), parent.gone());
    served.inspect_err(|error| {
        tracing::error!("{error:#}");
        tell(Err(format!("{error:#}")));
    })?;
    Ok(ExitCode::SUCCESS)
}

/// Shows a daemon's events to the user.
pub struct Screen {
    mount_point: PathBuf,
    report: Report,
    prefetch: RefCell<Option<Bar>>,
    uploads: RefCell<Uploads>,
}

impl Screen {
    pub fn new(mount_point: &Path, report: Report) -> Self {
        let mount_point = std::path::absolute(mount_point).unwrap_or(mount_point.into());
        Self { mount_point, report, prefetch: RefCell::default(), uploads: RefCell::default() }
    }

    pub fn show(&self, event: Event) {
        match event {
            Event::Notice(text) => daemon::say(text),
            Event::Prefetching(progress) => {
                let mut bar = self.prefetch.borrow_mut();
                bar.get_or_insert_with(|| Bar::bytes("Prefetching")).set(progress.bytes_done, progress.bytes);
            }
            Event::Ready { pid } => {
                self.prefetch.take();
                // The mount is up whether or not anyone reads this.
                _ = self.report.done(
                    serde_json::json!({ "mount_point": self.mount_point.to_string_lossy(), "pid": pid }),
                );
            }
            Event::Draining(backlog) => self.uploads.borrow_mut().show(backlog),
        }
    }
}
