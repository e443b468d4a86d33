//! Where log lines go: `log_file` if there is one, else stderr in the foreground, else syslog.
//!
//! Only warmfs's own events are logged. Its libraries trace requests with their headers, which hold secrets.

use std::ffi::CString;
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::sync::OnceLock;

use anyhow::Context;
use tracing::{Level, Metadata};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::MakeWriter;
use tracing_subscriber::prelude::*;
use tracing_subscriber::reload;

use super::Ground;
use crate::config::Options;

/// Set with the first [`start`].
static SET_LEVEL: OnceLock<Box<dyn Fn(Level) + Send + Sync>> = OnceLock::new();

pub fn set_level(level: Level) {
    SET_LEVEL.get().inspect(|set| set(level));
}

pub fn start(options: &Options, ground: Ground) -> anyhow::Result<()> {
    let lines = tracing_subscriber::fmt::layer().with_target(false).log_internal_errors(false);
    let lines = match (&options.log_file, ground) {
        (Some(path), _) => {
            let file = File::options().create(true).append(true).mode(0o600).open(path);
            lines
                .with_writer(file.with_context(|| format!("cannot open log_file {}", path.display()))?)
                .boxed()
        }
        (None, Ground::Foreground) => lines.with_writer(io::stderr).boxed(),
        (None, Ground::Background) => {
            lines.without_time().with_level(false).with_writer(Syslog::open()).boxed()
        }
    };
    let own = |level| Targets::new().with_target("warmfs", level);
    let (own_events, filter) = reload::Layer::new(own(options.log_level));
    _ = SET_LEVEL.set(Box::new(move |level| _ = filter.reload(own(level))));
    _ = tracing_subscriber::registry().with(lines).with(own_events).try_init();
    if ground == Ground::Background {
        std::panic::set_hook(Box::new(|panic| tracing::error!("{panic}")));
    }
    Ok(())
}

/// Tells the user on stderr. Unlike `eprintln!`, it survives a closed pipe.
pub fn say(message: impl std::fmt::Display) {
    _ = writeln!(io::stderr(), "warmfs: {message}");
}

#[derive(Clone, Copy)]
struct Syslog {
    priority: libc::c_int,
}

impl Syslog {
    fn open() -> Self {
        // SAFETY: the name is static.
        unsafe { libc::openlog(c"warmfs".as_ptr(), libc::LOG_PID, libc::LOG_DAEMON) };
        Self { priority: libc::LOG_INFO }
    }
}

impl MakeWriter<'_> for Syslog {
    type Writer = Self;

    fn make_writer(&self) -> Self {
        *self
    }

    fn make_writer_for(&self, event: &Metadata) -> Self {
        let priority = match *event.level() {
            Level::ERROR => libc::LOG_ERR,
            Level::WARN => libc::LOG_WARNING,
            Level::INFO => libc::LOG_INFO,
            _ => libc::LOG_DEBUG,
        };
        Self { priority }
    }
}

impl Write for Syslog {
    /// Each event arrives in one piece.
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let text = CString::new(String::from_utf8_lossy(line).trim_end().replace('\0', "\\0"))?;
        // SAFETY: the format takes the one string that is passed.
        unsafe { libc::syslog(self.priority, c"%s".as_ptr(), text.as_ptr()) };
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
