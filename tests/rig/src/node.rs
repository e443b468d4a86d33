//! One machine of a test: its directories, its link to the store, and the `warmfs` commands run on it.

use std::ffi::{OsStr, OsString};
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use parking_lot::Mutex;

use crate::bucket::Bucket;
use crate::mount::Mount;
use crate::process::{Output, Process, run};
use crate::proxy::Proxy;
use crate::scratch::{TempDir, mounts_under};
use crate::sidecar::{Overlay, Setting};

const HEDGE_OPTION: &str = "WARMFS_HEDGE";

/// A bucket, a proxy before it, and a home for `warmfs`. Made by [`new!`](crate::new); clones share all.
#[derive(Clone)]
pub struct Rig(Arc<Node>);

/// What the clones of a [`Rig`] share.
pub struct Node {
    pub bucket: Bucket,
    pub proxy: Proxy,
    binary: PathBuf,
    root: TempDir,
    overrides: Mutex<Vec<(String, Option<OsString>)>>,
    mount_points: AtomicUsize,
    pid_namespace: AtomicBool,
    overlay: OnceLock<Overlay>,
}

impl Deref for Rig {
    type Target = Node;

    fn deref(&self) -> &Node {
        &self.0
    }
}

impl Rig {
    pub fn new(binary: impl Into<PathBuf>, bucket: Bucket) -> Self {
        let setting = Setting::from_env();
        Self(Arc::new(Node {
            proxy: Proxy::start(bucket.endpoint.address),
            bucket,
            binary: binary.into(),
            root: TempDir::new(),
            overrides: Mutex::new(vec![(HEDGE_OPTION.to_owned(), Some("off".into()))]),
            mount_points: AtomicUsize::new(0),
            pid_namespace: AtomicBool::new(setting.pid_namespace),
            overlay: if setting.overlayfs { Overlay::mount().into() } else { OnceLock::new() },
        }))
    }

    /// Another machine on the same bucket, with its own proxy, cache and spool. Cache keys hold the
    /// endpoint: to share a cache or a tier, give both machines one `endpoint=`.
    pub fn node(&self) -> Self {
        Self::new(&self.binary, self.bucket.clone())
    }

    /// Mounts a prefix of the bucket at a new mount point. `options` go through [`Node::options`].
    #[track_caller]
    pub fn mount(&self, prefix: &str, options: &str) -> Mount {
        self.mount_at(&self.mount_point(), [self.url(prefix)], options)
    }

    /// Mounts any `source`: a URL, a TOML file, or `["--dir", "a=s3://..", "--dir", ..]`.
    #[track_caller]
    pub fn mount_at(
        &self,
        point: &Path,
        source: impl IntoIterator<Item: AsRef<OsStr>>,
        options: &str,
    ) -> Mount {
        let source = source.into_iter().map(|word| word.as_ref().to_owned()).collect();
        match Mount::start(self.clone(), point.to_owned(), source, options.to_owned()) {
            Ok(mount) => mount,
            Err(output) => panic!("the mount failed: {output}"),
        }
    }

    /// The output of a mount that must fail and leave nothing mounted.
    #[track_caller]
    pub fn refused_mount(&self, url: &str, options: &str) -> Output {
        let point = self.mount_point();
        let Err(output) = Mount::start(self.clone(), point.clone(), vec![url.into()], options.into()) else {
            panic!("{url} was mounted with {options:?}");
        };
        assert!(!crate::is_mounted(point), "a failed mount stayed mounted: {output}");
        output
    }
}

impl Node {
    pub fn binary(&self) -> &Path {
        &self.binary
    }

    /// `s3://bucket/prefix`.
    pub fn url(&self, prefix: &str) -> String {
        self.bucket.url(prefix)
    }

    /// A path in this machine's private directory.
    pub fn path(&self, name: &str) -> PathBuf {
        self.root.join(name)
    }

    /// The same, made as a directory.
    pub fn dir(&self, name: &str) -> PathBuf {
        std::fs::create_dir_all(self.path(name)).expect("a directory");
        self.path(name)
    }

    /// A new, empty directory.
    pub fn mount_point(&self) -> PathBuf {
        self.dir(&format!("mnt{}", self.mount_points.fetch_add(1, Ordering::Relaxed)))
    }

    pub fn cache_dir(&self) -> PathBuf {
        self.path("cache")
    }

    pub fn spool_dir(&self) -> PathBuf {
        self.overlay.get().map_or_else(|| self.path("spool"), |overlay| overlay.join("spool"))
    }

    /// Puts [`spool_dir`](Self::spool_dir) on overlayfs from now on.
    pub fn use_overlayfs(&self) {
        self.overlay.get_or_init(Overlay::mount);
    }

    /// Starts the daemon of each later [`Mount`] in a PID namespace of its own.
    pub fn use_pid_namespace(&self) {
        self.pid_namespace.store(true, Ordering::Relaxed);
    }

    pub(crate) fn has_pid_namespace(&self) -> bool {
        self.pid_namespace.load(Ordering::Relaxed)
    }

    /// `options`, after the proxy's `endpoint`, `cache_dir` and `spool_dir` unless it names its own.
    pub fn options(&self, options: &str) -> String {
        let defaults = [
            ("endpoint=", self.proxy.url()),
            ("cache_dir=", self.cache_dir().display().to_string()),
            ("spool_dir=", self.spool_dir().display().to_string()),
        ];
        let given = || options.split(',').filter(|option| !option.is_empty());
        let missing = defaults.iter().filter(|(name, _)| !given().any(|option| option.starts_with(name)));
        let missing = missing.map(|(name, value)| format!("{name}{value}"));
        missing.chain(given().map(str::to_owned)).collect::<Vec<_>>().join(",")
    }

    /// Sets a variable for every later command and mount.
    pub fn set_env(&self, name: &str, value: impl AsRef<OsStr>) {
        self.overrides.lock().push((name.to_owned(), Some(value.as_ref().to_owned())));
    }

    pub fn unset_env(&self, name: &str) {
        self.overrides.lock().push((name.to_owned(), None));
    }

    /// Hedged GETs are off until this is called: on a loaded machine they would spoil request counts.
    pub fn allow_hedging(&self) {
        self.unset_env(HEDGE_OPTION);
    }

    /// Any program, in an environment that holds only `PATH`, private directories, the server's
    /// credentials and the proxy's address.
    pub fn program(&self, program: impl AsRef<OsStr>) -> Command {
        let (mut command, store) = (Command::new(program), &self.bucket.endpoint);
        command.env_clear().stdin(Stdio::null()).current_dir(&*self.root);
        command.env("PATH", std::env::var_os("PATH").unwrap_or_default()).env("HOME", self.dir("home"));
        command.env("XDG_CACHE_HOME", self.path("home/.cache")).env("TMPDIR", self.dir("tmp"));
        command.env("XDG_STATE_HOME", self.path("home/.local/state")).env("XDG_RUNTIME_DIR", self.dir("run"));
        command.env("AWS_ACCESS_KEY_ID", &store.access_key).env("AWS_SECRET_ACCESS_KEY", &store.secret_key);
        command.env("AWS_REGION", &store.region).env("AWS_ENDPOINT_URL", self.proxy.url());
        for (name, value) in self.overrides.lock().iter() {
            match value {
                Some(value) => command.env(name, value),
                None => command.env_remove(name),
            };
        }
        command.env("AWS_EC2_METADATA_DISABLED", "true");
        command
    }

    /// `warmfs ARGS`, to adjust and give to [`run`] or [`Process::spawn`].
    pub fn command(&self, args: impl IntoIterator<Item: AsRef<OsStr>>) -> Command {
        let mut command = self.program(&self.binary);
        command.args(args);
        command
    }

    /// The same with `-o` and [`options`](Self::options) after the subcommand.
    pub fn command_with(&self, args: impl IntoIterator<Item: AsRef<OsStr>>, options: &str) -> Command {
        let mut args = args.into_iter();
        let mut command = self.command(args.next());
        command.args(["-o", &self.options(options)]).args(args);
        command
    }

    /// Runs a subcommand that takes no `-o`, such as `sync` or `prefetch`.
    #[track_caller]
    pub fn warmfs(&self, args: impl IntoIterator<Item: AsRef<OsStr>>) -> Output {
        run(self.command(args))
    }

    /// Runs a subcommand that takes `-o`, such as `publish`, `recover` or a background `mount`.
    #[track_caller]
    pub fn warmfs_with(&self, args: impl IntoIterator<Item: AsRef<OsStr>>, options: &str) -> Output {
        run(self.command_with(args, options))
    }

    /// `status --json`, if a daemon answers for `point` within `limit`.
    fn try_status(&self, point: &Path, limit: Duration) -> Option<serde_json::Value> {
        let status = Process::spawn(self.command(["status".as_ref(), point.as_os_str(), "--json".as_ref()]));
        serde_json::from_str(&status.try_wait_within(limit)?.stdout).ok()
    }
}

impl Drop for Node {
    /// Ends the daemons of background mounts, which are not our children.
    fn drop(&mut self) {
        for point in mounts_under(&self.root) {
            let status = self.try_status(&point, Duration::from_secs(5));
            if let Some(pid @ 2..) = status.and_then(|status| i32::try_from(status["pid"].as_i64()?).ok()) {
                let _ = kill(Pid::from_raw(pid), Signal::SIGKILL);
            }
        }
    }
}
