//! Layers of settings become options: defaults first, then each stronger layer, then the checks.

use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

use super::host::Host;
use super::table::{self, Unset};
use super::{Access, Amount, ConfigError, Consistency, FastPath, Fsync, Options, Settings, Size};

/// Fewer blocks than this in RAM leave no room for a fetch beside an upload.
const FEWEST_BLOCKS: u64 = 4;

/// Options in the making. The fields beside `options` are those whose defaults depend on others.
pub(super) struct Resolving {
    pub options: Options,
    pub consistency: Option<Consistency>,
    pub cache_low: Option<f64>,
    pub ram_cache: Option<Amount>,
    pub password: Option<String>,
    home: Option<PathBuf>,
    base: Option<PathBuf>,
}

impl Options {
    /// Resolves `given` over the environment and the defaults.
    pub fn resolve(given: &Settings) -> Result<Self, ConfigError> {
        Self::resolve_on(&Host::this(), &[given])
    }

    /// `layers` come strongest first.
    pub(super) fn resolve_on(host: &Host, layers: &[&Settings]) -> Result<Self, ConfigError> {
        let options = Resolving::of(host, layers)?.finish(host)?;
        check_mount(&options)?;
        Ok(options)
    }

    /// For what a daemon's mounts share. Each mount may still settle a contradiction in its own way.
    pub(super) fn resolve_shared(host: &Host, layers: &[&Settings]) -> Result<Self, ConfigError> {
        Resolving::of(host, layers)?.finish(host)
    }

    /// The defaults, with cache and spool under `dir`, whatever the environment holds.
    #[cfg(test)]
    pub fn for_test(dir: impl AsRef<Path>) -> Self {
        let host = Host { variables: Default::default(), memory_bytes: 2560 << 20, ..Host::this() };
        let defaults = Self::resolve_on(&host, &[]).expect("the defaults are valid");
        Self {
            cache_dirs: vec![dir.as_ref().join("cache")],
            spool_dir: dir.as_ref().join("spool"),
            ..defaults
        }
    }
}

impl Settings {
    /// These over the defaults. Fails only if a value is wrong whatever the other options are.
    pub fn alone(&self) -> Result<Options, ConfigError> {
        Resolving::of(&Host { variables: Default::default(), ..Host::this() }, &[self])
            .map(|resolving| resolving.options)
    }
}

impl Resolving {
    fn of(host: &Host, layers: &[&Settings]) -> Result<Self, ConfigError> {
        let options = Options {
            cache_dirs: vec![host.cache_dir()],
            spool_dir: host.spool_dir(),
            uid: host.uid,
            gid: host.gid,
            ..Options::blank()
        };
        let home = host.home();
        let mut resolving = Self {
            options,
            consistency: None,
            cache_low: None,
            ram_cache: None,
            password: None,
            home,
            base: None,
        };
        for opt in table::all() {
            if let Unset::Is(text) = opt.default {
                (opt.set)(&mut resolving, text)
                    .map_err(|reason| ConfigError::Value { name: opt.name, reason })?;
            }
        }
        resolving.apply(&Settings::from_environment(host)?)?;
        layers.iter().rev().try_for_each(|layer| resolving.apply(layer))?;
        Ok(resolving)
    }

    /// `options` with `layer` over them.
    pub fn change(options: &Options, layer: &Settings) -> Result<Options, ConfigError> {
        let mut resolving = Self {
            options: options.clone(),
            consistency: Some(options.consistency),
            cache_low: Some(options.cache_low).filter(|_| !layer.has("cache_high")),
            ram_cache: Some(Amount::Bytes(options.ram_cache)),
            password: None,
            home: None,
            base: None,
        };
        resolving.apply(layer)?;
        resolving.finish(&Host::this())
    }

    fn apply(&mut self, layer: &Settings) -> Result<(), ConfigError> {
        self.base.clone_from(&layer.base);
        // Repeats within a layer add drives; a stronger layer starts the list again.
        if layer.has("cache_dir") {
            self.options.cache_dirs.clear();
        }
        for setting in &layer.entries {
            (setting.opt.set)(self, &setting.text).map_err(|reason| {
                let error = ConfigError::Value { name: setting.opt.name, reason };
                setting.place.iter().fold(error, ConfigError::at)
            })?;
        }
        layer.apply_kernel_flags(&mut self.options.kernel_flags);
        self.options.netdev |= layer.generic.iter().any(|name| name == "_netdev");
        Ok(())
    }

    /// The access mode after turning `mode` on or off.
    pub fn access(&self, mode: Access, on: bool) -> Result<Access, String> {
        match (on, self.options.access) {
            (true, _) => Ok(mode),
            (false, Access::Ro) if mode == Access::Ro => Err("name the mode you want: rw or overlay".into()),
            (false, current) if current == mode => Ok(Access::Ro),
            (false, current) => Ok(current),
        }
    }

    /// An absolute path, since the daemon leaves its working directory. No shell expands `a=~/b`.
    pub fn path(&self, text: &str) -> Result<PathBuf, String> {
        let path = match (Path::new(text).strip_prefix("~"), &self.base) {
            (Ok(rest), _) => self.home.as_ref().ok_or("there is no home directory for '~'")?.join(rest),
            (Err(_), Some(base)) => base.join(text),
            (Err(_), None) => text.into(),
        };
        std::path::absolute(path).map_err(|error| format!("'{text}': {error}"))
    }

    /// The cache directories with `text` added.
    pub fn cache_dirs_with(&self, text: &str) -> Result<Vec<PathBuf>, String> {
        if text.eq_ignore_ascii_case("none") {
            return Ok(Vec::new());
        }
        let (mut dirs, dir) = (self.options.cache_dirs.clone(), self.path(text)?);
        if !dirs.contains(&dir) {
            dirs.push(dir);
        }
        Ok(dirs)
    }

    pub fn first_line(&self, file: &str) -> Result<String, String> {
        let (path, mut line) = (self.path(file)?, String::new());
        std::fs::File::open(&path)
            .and_then(|file| BufReader::new(file.take(4096)).read_line(&mut line))
            .map_err(|error| format!("cannot read {}: {error}", path.display()))?;
        match line.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']) {
            "" => Err(format!("the first line of {} is empty", path.display())),
            line => Ok(line.into()),
        }
    }

    fn finish(self, host: &Host) -> Result<Options, ConfigError> {
        let mut options = self.options;
        let usual = if options.access == Access::Rw { Consistency::Ttl } else { Consistency::Snapshot };
        options.consistency = self.consistency.unwrap_or(usual);
        options.cache_low = self.cache_low.unwrap_or((options.cache_high / 0.9 * 0.8).min(0.8));
        let least_ram = FEWEST_BLOCKS * options.block_size;
        options.ram_cache = match self.ram_cache {
            Some(amount) => amount.of(host.memory_bytes),
            None => (host.memory_bytes / 10).clamp(least_ram, 4 << 30),
        };
        if options.sse_kms_key.is_some() {
            options.sse.get_or_insert("aws:kms".into());
        }
        if let (Some(url), Some(password)) = (&mut options.shared_cache, &self.password) {
            *url = with_password(url, password);
        }
        if options.cache_low > options.cache_high {
            let [low, high] =
                [options.cache_low, options.cache_high].map(|share| (share * 1e4).round() / 100.0);
            return Err(ConfigError::Contradiction(format!(
                "cache_low ({low}%) is above cache_high ({high}%)"
            )));
        }
        if options.ram_cache < least_ram {
            return Err(ConfigError::Contradiction(format!(
                "ram_cache ({}) must hold at least {FEWEST_BLOCKS} blocks of block_size ({})",
                Size(options.ram_cache),
                Size(options.block_size)
            )));
        }
        Ok(options)
    }
}

/// Puts `password` into a Valkey URL, keeping its user name.
fn with_password(url: &str, password: &str) -> String {
    let Some((scheme, rest)) = url.split_once("://").filter(|(scheme, _)| !matches!(*scheme, "s3" | "file"))
    else {
        return url.into();
    };
    let (login, address) = rest.rsplit_once('@').unwrap_or(("", rest));
    let user = login.split_once(':').map_or(login, |(user, _)| user);
    format!("{scheme}://{user}:{}@{address}", utf8_percent_encode(password, NON_ALPHANUMERIC))
}

fn check_mount(options: &Options) -> Result<(), ConfigError> {
    let no_open = options.fast_path == FastPath::NoOpen;
    let contradictions = [
        (
            no_open && options.access != Access::Ro,
            "fast_path=no_open needs ro, not rw or overlay: the kernel would never say that a file was closed",
        ),
        (
            no_open && options.consistency != Consistency::Snapshot,
            "fast_path=no_open needs consistency=snapshot: the kernel would never ask for a newer version",
        ),
        (
            options.access == Access::Overlay && options.fsync == Fsync::Remote,
            "fsync=remote contradicts overlay, which uploads nothing",
        ),
        (
            options.sse_kms_key.is_some() && options.sse.as_deref() == Some("AES256"),
            "sse_kms_key needs sse=aws:kms, not sse=AES256",
        ),
        (
            options.connection.anonymous && options.connection.requester_pays,
            "requester_pays contradicts anonymous: there is no account to charge",
        ),
    ];
    match contradictions.into_iter().find(|(holds, _)| *holds) {
        Some((_, message)) => Err(ConfigError::Contradiction(message.into())),
        None => Ok(()),
    }
}
