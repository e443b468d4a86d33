//! The last failures of calls, for `status`: in a container the log may go nowhere.

use std::collections::VecDeque;
use std::time::SystemTime;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

const MOST_ERRORS: usize = 20;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RecentError {
    /// In the mount.
    pub path: String,
    pub cause: String,
    pub count: u64,
    /// Of the last time, in RFC 3339.
    pub time: String,
}

#[derive(Default)]
pub struct RecentErrors(Mutex<VecDeque<RecentError>>);

impl RecentErrors {
    pub fn add(&self, path: String, cause: String) {
        tracing::error!("/{path}: {cause}");
        let (errors, time) = (&mut *self.0.lock(), humantime::format_rfc3339_seconds(SystemTime::now()));
        let same = errors.iter().position(|it| it.path == path && it.cause == cause);
        let count = same.and_then(|at| errors.remove(at)).map_or(0, |earlier| earlier.count) + 1;
        errors.push_back(RecentError { path, cause, count, time: time.to_string() });
        errors.drain(..errors.len().saturating_sub(MOST_ERRORS));
    }

    pub fn all(&self) -> Vec<RecentError> {
        self.0.lock().iter().cloned().collect()
    }
}
