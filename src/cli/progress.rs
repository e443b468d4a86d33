//! Progress for long work: on standard error when that is a terminal, and otherwise silent.

use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};

use crate::control::Backlog;

/// One line of progress. Clones share it, and it is wiped when the last one is dropped.
#[derive(Clone)]
pub struct Bar(ProgressBar);

impl Bar {
    /// A bar that counts bytes.
    pub fn bytes(label: &str) -> Self {
        Self::new(label, "{prefix} [{bar:24}] {bytes}/{total_bytes} {bytes_per_sec}, {eta} left {wide_msg}")
    }

    /// For work of unknown length.
    pub fn spinner(label: &str) -> Self {
        Self::new(label, "{spinner} {prefix} {wide_msg}")
    }

    fn new(label: &str, template: &str) -> Self {
        let style = ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar());
        let bar = ProgressBar::new(0).with_style(style.progress_chars("=> ")).with_prefix(label.to_owned());
        if !bar.is_hidden() {
            bar.enable_steady_tick(Duration::from_millis(200));
        }
        Self(bar)
    }

    /// The total may grow as more work is found.
    pub fn set(&self, done: u64, total: u64) {
        self.0.set_length(total);
        self.0.set_position(done);
    }

    /// Shows `text` at the end of the line.
    pub fn note(&self, text: impl Into<String>) {
        self.0.set_message(text.into());
    }
}

/// A bar for a shrinking backlog. It appears only if there is something to wait for.
#[derive(Default)]
pub struct Uploads {
    bar: Option<Bar>,
    most_bytes: u64,
}

impl Uploads {
    pub fn show(&mut self, backlog: Backlog) {
        if backlog.files == 0 && self.bar.is_none() {
            return;
        }
        self.most_bytes = self.most_bytes.max(backlog.bytes);
        let bar = self.bar.get_or_insert_with(|| Bar::bytes("Uploading"));
        bar.set(self.most_bytes - backlog.bytes, self.most_bytes);
        bar.note(format!("(files: {})", backlog.files));
    }
}
