//! What one daemon is to mount: from a source, a TOML file or `--dir` arguments.

use std::path::{Path, PathBuf};

use super::file::ConfigFile;
use super::host::Host;
use super::{Access, ConfigError, Location, Options, Settings};

#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub struct MountPlan {
    /// For what the mounts share: the cache, the log and the metrics endpoint.
    pub daemon: Options,
    /// Either one without a name, or one or more with distinct names.
    pub mounts: Vec<MountSpec>,
}

#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub struct MountSpec {
    /// The directory below the mount point: one safe path component.
    pub name: Option<String>,
    pub source: Location,
    pub options: Options,
    /// Where `rw` came from mount(8): the options to use if the prefix can't be written.
    pub read_only: Option<Options>,
}

impl MountSpec {
    /// Where it is mounted, when the daemon is given `root`.
    pub fn mount_point(&self, root: &Path) -> PathBuf {
        self.name.as_ref().map_or_else(|| root.into(), |name| root.join(name))
    }
}

/// One mount as it was written.
pub(super) struct Dir {
    pub name: Option<String>,
    pub source: Location,
    pub own: Settings,
}

impl MountPlan {
    /// From either `source` (`s3://...` or a TOML file) or `--dir` arguments, and the `-o` options.
    pub fn new(source: Option<&str>, dirs: &[String], given: &Settings) -> Result<Self, ConfigError> {
        Self::on(&Host::this(), source, dirs, given)
    }

    /// For mount(8), which passes `rw` unasked. That `rw` yields to a TOML file, and to options that
    /// need `ro`; otherwise the mount has [`MountSpec::read_only`] to fall back on.
    pub fn for_helper(source: &str, given: &Settings) -> Result<Self, ConfigError> {
        let mut without_rw = given.clone();
        without_rw.entries.retain(|setting| setting.opt.name != "rw");
        let cautious = Self::new(Some(source), &[], &without_rw)?;
        let (false, Ok(mut plan)) = (is_file(source), Self::new(Some(source), &[], given)) else {
            return Ok(cautious);
        };
        for (mount, fallback) in plan.mounts.iter_mut().zip(cautious.mounts) {
            mount.read_only = (mount.options.access == Access::Rw).then_some(fallback.options);
        }
        Ok(plan)
    }

    /// From the text of a TOML file. `path` names it in errors, and relative paths start beside it.
    #[cfg(any(fuzzing, test))]
    pub fn from_toml(text: &str, path: &Path, given: &Settings) -> Result<Self, ConfigError> {
        Self::from_file(&Host::this(), ConfigFile::parse(text, path)?, given)
    }

    pub(super) fn on(
        host: &Host,
        source: Option<&str>,
        dirs: &[String],
        given: &Settings,
    ) -> Result<Self, ConfigError> {
        let dirs = match (source, dirs) {
            (Some(path), []) if is_file(path) => {
                return Self::from_file(host, ConfigFile::read(Path::new(path))?, given);
            }
            (Some(source), []) => vec![Dir { name: None, source: source.parse()?, own: Settings::default() }],
            (None, [_, ..]) => dirs.iter().map(|text| parse_dir(text)).collect::<Result<_, _>>()?,
            _ => return Err(ConfigError::Malformed("give either a source or --dir".into())),
        };
        Self::from_dirs(host, dirs, &Settings::default(), given)
    }

    pub(super) fn from_file(host: &Host, file: ConfigFile, given: &Settings) -> Result<Self, ConfigError> {
        Self::from_dirs(host, file.dirs, given, &file.shared)
    }

    /// Each directory's own settings rank between `over` and `under`.
    fn from_dirs(
        host: &Host,
        dirs: Vec<Dir>,
        over: &Settings,
        under: &Settings,
    ) -> Result<Self, ConfigError> {
        let daemon = Options::resolve_shared(host, &[over, under])?;
        let mut mounts: Vec<MountSpec> = Vec::new();
        for Dir { name, source, own } in dirs {
            let here =
                |error: ConfigError| name.iter().fold(error, |error, name| error.at(format!("dir {name:?}")));
            if let Some(setting) = own.entries.iter().find(|setting| setting.opt.is_daemon_wide()) {
                return Err(here(ConfigError::DaemonWide { name: setting.opt.name }));
            }
            if !name.as_deref().is_none_or(is_component) {
                return Err(here(ConfigError::Malformed("its name must be one plain directory name".into())));
            }
            if mounts.iter().any(|mount| mount.name == name) {
                return Err(here(ConfigError::Malformed("the name is given twice".into())));
            }
            let options = Options::resolve_on(host, &[over, &own, under]).map_err(here)?;
            mounts.push(MountSpec { name, source, options, read_only: None });
        }
        Ok(Self { daemon, mounts })
    }
}

fn is_file(source: &str) -> bool {
    !source.contains("://") && (source.to_ascii_lowercase().ends_with(".toml") || Path::new(source).is_file())
}

fn is_component(name: &str) -> bool {
    !matches!(name, "" | "." | "..")
        && name.len() <= 255
        && !name.contains(|c: char| c == '/' || c.is_control())
}

/// Parses `NAME=s3://bucket/prefix[,OPTS]`. A source that holds a comma goes in double quotes.
fn parse_dir(text: &str) -> Result<Dir, ConfigError> {
    let Some((name, rest)) = text.split_once('=').filter(|(name, _)| !name.contains("://")) else {
        return Err(ConfigError::Malformed("--dir takes NAME=s3://bucket/prefix[,OPTS]".into()));
    };
    let quoted = rest.strip_prefix('"').and_then(|rest| rest.split_once('"'));
    let (source, options) = quoted.or(rest.split_once(',')).unwrap_or((rest, ""));
    let here = |error: ConfigError| error.at(format!("dir {name:?}"));
    Ok(Dir {
        name: Some(name.into()),
        source: source.parse().map_err(here)?,
        own: Settings::parse(options).map_err(here)?,
    })
}
