//! Progress for long work: on standard error when that is a terminal, and otherwise silent.

use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};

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
