//! A kernel mount, served by `warmfs mount --foreground` as a child process.

use std::ffi::OsString;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::path::{Path, PathBuf};
use std::process::Command;

use nix::sys::signal::Signal;

use crate::node::Rig;
use crate::process::{Output, Process};
use crate::scratch::detach_under;
use crate::wait::{PATIENCE, poll};

/// On drop the daemon is killed and the mount detached; a failing test also prints the daemon's log.
pub struct Mount {
    pub daemon: Process,
    rig: Rig,
    point: PathBuf,
    source: Vec<OsString>,
    options: String,
}

impl Mount {
    #[track_caller]
    pub(crate) fn start(
        rig: Rig,
        point: PathBuf,
        source: Vec<OsString>,
        options: String,
    ) -> Result<Self, Output> {
        let mut command = rig.command_with(["mount", "--foreground"], &options);
        let readiness = Readiness::listen(command.args(&source).arg(&point));
        let daemon = Process::start(command, rig.has_pid_namespace());
        match poll(
            PATIENCE,
            || if daemon.is_running() { readiness.came().then_some(true) } else { Some(false) },
        ) {
            Some(true) => Ok(Self { daemon, rig, point, source, options }),
            Some(false) => Err(daemon.wait()),
            None => panic!("{} never became usable\n{}", point.display(), daemon.log()),
        }
    }

    pub fn path(&self) -> &Path {
        &self.point
    }

    pub fn join(&self, name: impl AsRef<Path>) -> PathBuf {
        self.point.join(name)
    }

    /// A path in the mount as a command's argument; `""` gives the mount point.
    pub fn arg(&self, name: &str) -> String {
        self.join(name).to_string_lossy().trim_end_matches('/').to_owned()
    }

    #[track_caller]
    pub fn read(&self, name: &str) -> Vec<u8> {
        match std::fs::read(self.join(name)) {
            Ok(bytes) => bytes,
            Err(error) => panic!("cannot read {name}: {error}"),
        }
    }

    /// Writes and closes a file, making its parents first.
    #[track_caller]
    pub fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        crate::write_file(self.join(name), bytes);
    }

    /// The sorted names in a directory.
    #[track_caller]
    pub fn list(&self, dir: &str) -> Vec<String> {
        let name = |entry: std::fs::DirEntry| entry.file_name().to_string_lossy().into_owned();
        let names =
            std::fs::read_dir(self.join(dir)).and_then(|dir| dir.map(|entry| entry.map(name)).collect());
        let mut names: Vec<String> = match names {
            Ok(names) => names,
            Err(error) => panic!("cannot list {dir:?}: {error}"),
        };
        names.sort();
        names
    }

    /// `warmfs status --json`.
    #[track_caller]
    pub fn status(&self) -> serde_json::Value {
        self.rig.warmfs(["status", &self.arg(""), "--json"]).json()
    }

    /// One of the daemon's counters or gauges.
    pub fn figure(&self, name: &str) -> u64 {
        self.status()["figures"][name].as_u64().unwrap_or_else(|| panic!("status has no {name}"))
    }

    /// `warmfs sync` of the whole mount.
    #[track_caller]
    pub fn sync(&self) -> Output {
        self.rig.warmfs(["sync", &self.arg("")])
    }

    /// `warmfs unmount`, which must succeed; returns when the daemon has exited with 0.
    #[track_caller]
    pub fn unmount(&self) {
        self.rig.warmfs(["unmount", &self.arg("")]).ok();
        self.daemon.wait().ok();
    }

    /// `kill -9`. The dead mount stays, as it does for a user.
    pub fn kill(&self) {
        self.daemon.kill();
    }

    /// `kill -9` of the server alone, which the keeper replaces.
    #[track_caller]
    pub fn kill_server(&self) {
        self.daemon.end_server(Signal::SIGKILL);
    }

    /// Sends SIGTERM and waits for the daemon's exit.
    #[track_caller]
    pub fn terminate(&self) -> Output {
        self.daemon.signal(Signal::SIGTERM);
        self.daemon.wait()
    }

    /// The same mount again, after [`unmount`](Self::unmount) if the daemon still runs. A dead mount is
    /// left for the new daemon to clear.
    #[track_caller]
    pub fn remount(self) -> Self {
        let options = self.options.clone();
        self.remount_with(&options)
    }

    #[track_caller]
    pub fn remount_with(mut self, options: &str) -> Self {
        if self.daemon.is_running() {
            self.unmount();
        }
        let point = std::mem::take(&mut self.point);
        self.rig.mount_at(&point, &self.source, options)
    }
}

impl Drop for Mount {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("--- log of the daemon for {:?}\n{}", self.source, self.daemon.log());
        }
        // After an exit, the mount point may be a later daemon's. The rig clears what is left.
        if self.daemon.is_running() {
            self.daemon.signal(Signal::SIGKILL);
            detach_under(&self.point);
        }
    }
}

/// Hears the daemon say that it is ready, as systemd would.
struct Readiness(UnixDatagram);

impl Readiness {
    fn listen(daemon: &mut Command) -> Self {
        let name = format!("warmfs-rig/{:016x}", fastrand::u64(..));
        let socket = SocketAddr::from_abstract_name(&name).and_then(|name| UnixDatagram::bind_addr(&name));
        let socket = socket.expect("a notification socket");
        socket.set_nonblocking(true).expect("a socket that doesn't block");
        daemon.env("NOTIFY_SOCKET", format!("@{name}"));
        Self(socket)
    }

    fn came(&self) -> bool {
        let mut notice = [0; 256];
        self.0.recv(&mut notice).is_ok_and(|len| notice[..len].starts_with(b"READY=1"))
    }
}
