//! Options that change while a daemon runs, and options as one server leaves them to the next.

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::LazyLock;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::host::Host;
use super::resolve::Resolving;
use super::{ConfigError, MountPlan, Options, Settings};

pub const CHANGEABLE: [&str; 8] = [
    "max_requests",
    "read_limit",
    "upload_limit",
    "spool_size",
    "cache_size",
    "cache_high",
    "cache_low",
    "log_level",
];

impl Settings {
    /// Fails unless a running daemon can take them all.
    pub fn check_changeable(&self) -> Result<(), ConfigError> {
        let generic = self.generic.iter().map(String::as_str).filter(|name| !name.is_empty());
        let names = self.names().chain(generic);
        let fixed: Vec<_> = names.filter(|name| !CHANGEABLE.contains(name)).collect();
        let refuse =
            |why: &str| Err(ConfigError::Malformed(format!("{why}; these can: {}", CHANGEABLE.join(", "))));
        match &fixed[..] {
            [] if self.entries.is_empty() => refuse("name the options to change"),
            [] => Ok(()),
            fixed => refuse(&format!("{} can't change while mounted", fixed.join(", "))),
        }
    }
}

impl MountPlan {
    /// The same plan with `settings` over every mount's options.
    pub fn changed(&self, settings: &Settings) -> Result<Self, ConfigError> {
        settings.check_changeable()?;
        let mut plan = self.clone();
        for options in plan.mounts.iter_mut().map(|spec| &mut spec.options).chain([&mut plan.daemon]) {
            *options = Resolving::change(options, settings)?;
        }
        Ok(plan)
    }
}

impl Options {
    /// The defaults, which fill in the options that an earlier release's server didn't have. Every release has
    /// those that depend on the host, so a mount doesn't wait to look at it again.
    pub(super) fn defaults() -> Self {
        static DEFAULTS: LazyLock<Options> = LazyLock::new(|| {
            let host = Host::any();
            Options::resolve_on(&host, &[]).unwrap_or(Options::blank())
        });
        DEFAULTS.clone()
    }
}

/// A field that is stored in another form, `S`, which serde can always write.
pub trait Stored<S>: Sized {
    fn store(&self) -> S;
    fn load(stored: S) -> Option<Self>;
}

impl Stored<OsString> for PathBuf {
    fn store(&self) -> OsString {
        self.into()
    }

    fn load(stored: OsString) -> Option<Self> {
        Some(stored.into())
    }
}

impl Stored<Vec<OsString>> for Vec<PathBuf> {
    fn store(&self) -> Vec<OsString> {
        self.iter().map(Into::into).collect()
    }

    fn load(stored: Vec<OsString>) -> Option<Self> {
        Some(stored.into_iter().map(Into::into).collect())
    }
}

impl Stored<Option<OsString>> for Option<PathBuf> {
    fn store(&self) -> Option<OsString> {
        self.as_ref().map(Into::into)
    }

    fn load(stored: Option<OsString>) -> Option<Self> {
        Some(stored.map(Into::into))
    }
}

impl Stored<String> for tracing::Level {
    fn store(&self) -> String {
        self.to_string()
    }

    fn load(stored: String) -> Option<Self> {
        stored.parse().ok()
    }
}

pub fn serialize<S: Serialize, W: Serializer>(field: &impl Stored<S>, writer: W) -> Result<W::Ok, W::Error> {
    field.store().serialize(writer)
}

pub fn deserialize<'a, S: Deserialize<'a>, T: Stored<S>, R: Deserializer<'a>>(
    reader: R,
) -> Result<T, R::Error> {
    T::load(S::deserialize(reader)?).ok_or_else(|| serde::de::Error::custom("an unknown value"))
}
