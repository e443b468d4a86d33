//! One layer of options as it was written: on the command line, in a file or in the environment.

use std::path::PathBuf;

use super::ConfigError;
use super::host::Host;
use super::table::{self, Opt};

/// Generic mount flags that the kernel should see, each with the flag that cancels it.
const KERNEL_FLAGS: [(&str, &str); 4] =
    [("noexec", "exec"), ("noatime", "atime"), ("sync", "async"), ("dirsync", "async")];

/// Generic mount options that are for mount(8), or that ask for what warmfs does or refuses anyway.
const PASSED_OVER: &str = "defaults auto noauto nofail user users nouser owner group comment exec atime async \
    dev nodev suid nosuid diratime nodiratime relatime norelatime strictatime nostrictatime lazytime \
    nolazytime iversion noiversion mand nomand silent loud default_permissions nonempty";

/// Options with known names and unread values. A later one outranks an earlier one.
#[derive(Clone, Default)]
pub struct Settings {
    pub(super) entries: Vec<Setting>,
    pub(super) generic: Vec<String>,
    /// What relative paths start from, if not the working directory.
    pub(super) base: Option<PathBuf>,
}

#[derive(Clone)]
pub(super) struct Setting {
    pub opt: &'static Opt,
    pub text: String,
    /// The line or variable, where that isn't the command line.
    pub place: Option<String>,
}

impl std::fmt::Debug for Settings {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.debug_list().entries(self.entries.iter().map(|setting| setting.opt.name)).finish()
    }
}

impl Settings {
    /// Parses `a=b,c`. A value that holds commas goes in quotes: `a="b,c"`.
    pub fn parse(text: &str) -> Result<Self, ConfigError> {
        Self::parse_all([text])
    }

    /// Parses each `-o` of one command line into one layer.
    pub fn parse_all(texts: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Self, ConfigError> {
        let mut settings = Self::default();
        for text in texts {
            let mut rest = text.as_ref();
            while !rest.is_empty() {
                let tail = rest;
                let pushed = next_item(&mut rest).and_then(|(name, value)| settings.push(name, value, None));
                pushed.map_err(|error| settings.without_password(error, tail))?;
            }
        }
        Ok(settings)
    }

    /// Whether the option of this name was given here.
    pub fn has(&self, name: &str) -> bool {
        self.entries.iter().any(|setting| setting.opt.name == name)
    }

    /// Those of warmfs's own options.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.entries.iter().map(|setting| setting.opt.name)
    }

    /// The AWS chain is weaker still. The store reads it, for whatever the options leave unset.
    pub(super) fn from_environment(host: &Host) -> Result<Self, ConfigError> {
        let mut settings = Self::default();
        for name in table::all().map(|opt| opt.name) {
            let variable = table::variable(name);
            let Some(value) = host.variables.get(&variable) else { continue };
            let values = if name == "cache_dir" { value.split(':').collect() } else { vec![value.as_str()] };
            for value in values {
                settings.push(name, Some(value), Some(&variable)).map_err(|error| error.at(&variable))?;
            }
        }
        Ok(settings)
    }

    pub(super) fn push(
        &mut self,
        written: &str,
        value: Option<&str>,
        place: Option<&str>,
    ) -> Result<(), ConfigError> {
        let name = canonical(written);
        let Some(opt) = table::all().find(|opt| opt.name == name) else {
            if (name.is_empty() && value.is_none()) || is_generic(&name) {
                self.generic.push(name);
                return Ok(());
            }
            return Err(ConfigError::Unknown { name: shown(written), nearest: nearest(&name) });
        };
        let text = match value {
            None if opt.value.is_empty() => "on",
            // An empty list of patterns matches nothing.
            Some(text) if !text.is_empty() || opt.value == "PATTERNS" => text,
            _ => {
                let shape = if opt.value.is_empty() { "true|false" } else { opt.value };
                let reason = format!("it needs a value: {name}={shape}");
                return Err(ConfigError::Value { name: opt.name, reason });
            }
        };
        // `overlay` is a kind of `rw`; letting `rw` win would upload what was meant to stay here.
        if !(opt.name == "rw" && value.is_none() && self.has("overlay")) {
            self.entries.push(Setting { opt, text: text.into(), place: place.map(String::from) });
        }
        Ok(())
    }

    pub(super) fn apply_kernel_flags(&self, flags: &mut Vec<String>) {
        for name in &self.generic {
            for (flag, opposite) in KERNEL_FLAGS {
                if name == flag || name == opposite {
                    flags.retain(|held| held != flag);
                }
                if name == flag {
                    flags.push(flag.into());
                }
            }
        }
    }

    /// An unquoted comma in a password makes the rest of it, in `tail`, look like an option.
    fn without_password(&self, error: ConfigError, tail: &str) -> ConfigError {
        let Some(after) = self.entries.last().map(|last| last.opt).filter(|opt| opt.is_secret()) else {
            return error;
        };
        let url_goes_on =
            tail.contains('@') || tail.split(['=', ',']).next().is_some_and(|name| name.contains(':'));
        if after.value != "URL" || url_goes_on {
            ConfigError::AfterSecret { after: after.name }
        } else {
            error
        }
    }
}

/// The start of an unknown name. What follows a `:` may be a URL with its password.
fn shown(name: &str) -> String {
    name.chars().take_while(|c| *c != ':').take(64).collect()
}

pub(super) fn canonical(name: &str) -> String {
    name.trim().to_ascii_lowercase().replace('-', "_")
}

fn is_generic(name: &str) -> bool {
    name == "_netdev"
        || name.starts_with("x_")
        || KERNEL_FLAGS.iter().any(|(flag, _)| *flag == name)
        || PASSED_OVER.split_whitespace().any(|known| known == name)
}

/// The option that a flag such as `--cache-dir` was meant to be.
pub fn option_for_flag(flag: &str) -> Option<String> {
    let name = flag.trim_start_matches('-').replace('-', "_");
    let opt = table::all().find(|opt| opt.name == name)?;
    Some(if opt.value.is_empty() { name } else { format!("{name}={}", opt.value) })
}

fn nearest(name: &str) -> Option<&'static str> {
    if name.len() > 64 {
        return None;
    }
    let likeness = |known: &str| strsim::jaro_winkler(name, known) + strsim::sorensen_dice(name, known);
    let scored = table::all().map(|opt| (likeness(opt.name), opt.name));
    scored.filter(|(score, _)| *score >= 1.1).max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, name)| name)
}

/// Takes `name` or `name=value`, and the comma after it, off the front of `rest`.
fn next_item<'a>(rest: &mut &'a str) -> Result<(&'a str, Option<&'a str>), ConfigError> {
    let up_to_comma = |text: &'a str| text.split_once(',').unwrap_or((text, ""));
    let (name, after) = rest.split_at(rest.find([',', '=']).unwrap_or(rest.len()));
    let name = name.trim();
    let Some(value) = after.strip_prefix('=').map(str::trim_start) else {
        *rest = up_to_comma(after).1;
        return Ok((name, None));
    };
    let Some(quote) = value.chars().next().filter(|first| matches!(first, '"' | '\'')) else {
        let (value, after) = up_to_comma(value);
        *rest = after;
        return Ok((name, Some(value.trim_end())));
    };
    let closed = value[1..].split_once(quote).map(|(value, after)| (value, up_to_comma(after)));
    match closed {
        Some((value, (stray, after))) if stray.trim().is_empty() => {
            *rest = after;
            Ok((name, Some(value)))
        }
        _ => Err(ConfigError::Malformed(format!("the quotes must enclose the whole value of {name}"))),
    }
}
