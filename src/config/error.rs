//! Why options or a source were refused.

/// Every one of these is a usage error.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ConfigError {
    #[error("unknown option '{name}'{}", hint(*.nearest))]
    Unknown { name: String, nearest: Option<&'static str> },
    /// The text itself is withheld, since it may be the rest of a password.
    #[error(
        "what follows {after} is not an option; put a value that holds a comma in quotes: {after}=\"a,b\""
    )]
    AfterSecret { after: &'static str },
    #[error("option {name}: {reason}")]
    Value { name: &'static str, reason: String },
    #[error("{0}")]
    Contradiction(String),
    #[error("{name} applies to the whole daemon, not to one directory; move it to -o or the top of the file")]
    DaemonWide { name: &'static str },
    /// A source, a size, a duration or a file that isn't well formed.
    #[error("{0}")]
    Malformed(String),
    #[error("{place}: {error}")]
    At { place: String, error: Box<ConfigError> },
}

impl ConfigError {
    /// Says where the mistake is: a line, a variable or a directory.
    pub(super) fn at(self, place: impl Into<String>) -> Self {
        Self::At { place: place.into(), error: Box::new(self) }
    }
}

fn hint(nearest: Option<&str>) -> String {
    nearest.map_or("; 'warmfs mount --help' lists them".into(), |name| format!("; did you mean '{name}'?"))
}
