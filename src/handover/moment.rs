//! Times in a form that another process can read.

use std::sync::LazyLock;
use std::time::{Duration, Instant, SystemTime};

use nix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

/// An [`Instant`], as the reading of the machine's steady clock.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Moment(Duration);

/// One point in time, in both forms.
static ANCHOR: LazyLock<(Instant, Duration)> = LazyLock::new(|| {
    (Instant::now(), clock_gettime(ClockId::CLOCK_MONOTONIC).map(Duration::from).unwrap_or_default())
});

impl From<Instant> for Moment {
    fn from(at: Instant) -> Self {
        let (instant, reading) = *ANCHOR;
        Self((reading + at.duration_since(instant)).saturating_sub(instant.duration_since(at)))
    }
}

impl From<Moment> for Instant {
    fn from(Moment(at): Moment) -> Self {
        let (instant, reading) = *ANCHOR;
        instant + at.saturating_sub(reading) - reading.saturating_sub(at)
    }
}

/// A [`SystemTime`], which serde refuses if it is before 1970.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Time {
    After(Duration),
    Before(Duration),
}

impl From<SystemTime> for Time {
    fn from(time: SystemTime) -> Self {
        time.duration_since(SystemTime::UNIX_EPOCH).map_or_else(|it| Self::Before(it.duration()), Self::After)
    }
}

impl From<Time> for SystemTime {
    fn from(time: Time) -> Self {
        match time {
            Time::After(span) => Self::UNIX_EPOCH + span,
            Time::Before(span) => Self::UNIX_EPOCH - span,
        }
    }
}
