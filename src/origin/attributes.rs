//! What is known of a file beside its bytes.

use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use crate::config::AttributeLevel;

/// Whatever is absent has the mount's default. A manifest's entry has them in this form.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Attributes {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub executable: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mode: Option<u16>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub uid: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gid: Option<u32>,
    /// Since 1970.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mtime_ns: Option<i64>,
}

/// The fields of [`Attributes`], in their order.
pub type Values = [Option<i64>; Attributes::FIELDS];

impl Attributes {
    pub const FIELDS: usize = 5;
    pub const MTIME: usize = 4;

    /// Those of a regular file in a file system.
    pub fn of_file(mode: u32, uid: u32, gid: u32) -> Self {
        let (executable, mode) = ((mode & 0o111 != 0).then_some(true), Some((mode & 0o7777) as u16));
        Self { executable, mode, uid: Some(uid), gid: Some(gid), mtime_ns: None }
    }

    pub fn at_level(self, level: AttributeLevel) -> Self {
        match level {
            AttributeLevel::Full => self,
            AttributeLevel::Basic => Self { mode: None, uid: None, gid: None, ..self },
            AttributeLevel::Off => Self::default(),
        }
    }

    /// With those of `other` where these have none.
    pub fn or(self, other: Self) -> Self {
        let (own, others) = (self.values(), other.values());
        Self::of_values(std::array::from_fn(|field| own[field].or(others[field])))
    }

    pub fn values(self) -> Values {
        let Self { executable, mode, uid, gid, mtime_ns } = self;
        [executable.map(Into::into), mode.map(Into::into), uid.map(Into::into), gid.map(Into::into), mtime_ns]
    }

    pub fn of_values([executable, mode, uid, gid, mtime_ns]: Values) -> Self {
        let id = |value: Option<i64>| u32::try_from(value?).ok();
        let mode = mode.and_then(|mode| mode.try_into().ok());
        Self { executable: executable.map(|value| value != 0), mode, uid: id(uid), gid: id(gid), mtime_ns }
    }

    pub fn mtime(self) -> Option<SystemTime> {
        let (nanos, epoch) = (self.mtime_ns?, SystemTime::UNIX_EPOCH);
        let span = Duration::from_nanos(nanos.unsigned_abs());
        if nanos < 0 { epoch.checked_sub(span) } else { epoch.checked_add(span) }
    }

    /// A time outside the years 1678 to 2261 is left out.
    pub fn with_mtime(self, mtime: Option<SystemTime>) -> Self {
        let nanos = |time: SystemTime| match time.duration_since(SystemTime::UNIX_EPOCH) {
            Ok(after) => i64::try_from(after.as_nanos()).ok(),
            Err(before) => i64::try_from(before.duration().as_nanos()).ok().map(|nanos| -nanos),
        };
        Self { mtime_ns: mtime.and_then(nanos), ..self }
    }
}
