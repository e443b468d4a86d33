//! Child processes that end with their handle, or with this process.
//!
//! Output goes to files: a pipe would block a talkative child, and stay open in one that daemonises.

use std::fs::{self, File};
use std::io;
use std::net::{Ipv4Addr, TcpListener};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus};
use std::sync::{LazyLock, mpsc};
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use parking_lot::Mutex;

use crate::scratch::unused_path;
use crate::sidecar::in_pid_namespace;
use crate::wait::{PATIENCE, poll};

/// A loopback port that was free a moment ago.
pub fn free_port() -> u16 {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0));
    listener.and_then(|listener| listener.local_addr()).expect("a loopback port").port()
}

/// Runs a command to its end.
#[track_caller]
pub fn run(command: Command) -> Output {
    Process::spawn(command).wait()
}

/// The kernel sends the parent-death signal when the parent *thread* ends, so one thread that never
/// ends starts every child.
fn spawn_tied(mut command: Command, is_isolated: bool) -> io::Result<Child> {
    type Order = (Command, bool, mpsc::Sender<io::Result<Child>>);
    static PARENT: LazyLock<mpsc::Sender<Order>> = LazyLock::new(|| {
        let (sender, orders) = mpsc::channel::<Order>();
        std::thread::spawn(move || {
            for (mut command, is_isolated, answer) in orders {
                let child = if is_isolated { in_pid_namespace(|| command.spawn()) } else { command.spawn() };
                let _ = answer.send(child);
            }
        });
        sender
    });
    let prepare = || {
        // A test run that was started in the background inherits these as ignored.
        for signal in [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT] {
            // SAFETY: no handler is installed.
            unsafe { libc::signal(signal, libc::SIG_DFL) };
        }
        Ok(nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?)
    };
    // SAFETY: both calls are async-signal-safe, and the closure allocates nothing.
    unsafe { command.pre_exec(prepare) };
    let (answer, child) = mpsc::channel();
    PARENT.send((command, is_isolated, answer)).map_err(io::Error::other)?;
    child.recv().map_err(io::Error::other)?
}

/// The fields of `/proc/PID/stat` after the name.
fn stat(pid: u32) -> Option<Vec<String>> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    Some(stat.rsplit_once(')')?.1.split_whitespace().map(Into::into).collect())
}

fn has_ended(pid: u32) -> bool {
    stat(pid).is_none_or(|fields| fields[0] == "Z")
}

/// A figure from `/proc/PID/status`, in bytes.
pub fn memory_of(pid: u32, field: &str) -> u64 {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).expect("a live process");
    let line = status.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'));
    let kib = line.and_then(|line| line.split_whitespace().next()?.parse::<u64>().ok());
    kib.unwrap_or_else(|| panic!("process {pid} has no {field}")) * 1024
}

/// A running command with captured output. Killed on drop.
pub struct Process {
    child: Mutex<Child>,
    line: String,
    stdout: PathBuf,
    stderr: PathBuf,
}

impl Process {
    #[track_caller]
    pub fn spawn(command: Command) -> Self {
        Self::start(command, false)
    }

    /// With `is_isolated`, in a PID namespace of its own.
    #[track_caller]
    pub(crate) fn start(mut command: Command, is_isolated: bool) -> Self {
        let words = std::iter::once(command.get_program()).chain(command.get_args());
        let line = words.map(|word| word.to_string_lossy()).collect::<Vec<_>>().join(" ");
        let (stdout, stderr) = (unused_path(), unused_path());
        command.stdout(File::create(&stdout).expect("a file for stdout"));
        command.stderr(File::create(&stderr).expect("a file for stderr"));
        match spawn_tied(command, is_isolated) {
            Ok(child) => Self { child: Mutex::new(child), line, stdout, stderr },
            Err(error) => panic!("cannot start `{line}`: {error} (scripts/test.sh puts servers on PATH)"),
        }
    }

    pub fn pid(&self) -> u32 {
        self.child.lock().id()
    }

    /// Of a daemon: its server, as this PID namespace numbers it.
    pub fn server_pid(&self) -> Option<u32> {
        let parent = self.pid().to_string();
        let is_server = |pid: &u32| {
            stat(*pid).is_some_and(|fields| fields[1] == parent)
                && fs::read(format!("/proc/{pid}/cmdline"))
                    .is_ok_and(|it| it.starts_with(b"warmfs\0server\0"))
        };
        let entries = fs::read_dir("/proc").expect("/proc").flatten();
        entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).find(is_server)
    }

    /// With its server, if it has one.
    fn pids(&self) -> impl Iterator<Item = u32> {
        std::iter::once(self.pid()).chain(self.server_pid())
    }

    /// Sends a signal to a daemon's server alone, and returns when that has ended. Waits for there to be one.
    #[track_caller]
    pub fn end_server(&self, signal: Signal) {
        let Some(pid) = poll(PATIENCE, || self.server_pid()) else { panic!("no server\n{}", self.log()) };
        let _ = kill(Pid::from_raw(pid.cast_signed()), signal);
        poll(PATIENCE, || has_ended(pid).then_some(()));
    }

    pub fn is_running(&self) -> bool {
        self.status().is_none()
    }

    /// Does nothing once the process has ended, since its id may then be another's. A daemon is stopped and continued
    /// together with its server, as when its node freezes.
    pub fn signal(&self, signal: Signal) {
        let server = matches!(signal, Signal::SIGSTOP | Signal::SIGCONT).then(|| self.server_pid()).flatten();
        let mut child = self.child.lock();
        if matches!(child.try_wait(), Ok(None)) {
            for pid in server.into_iter().chain([child.id()]) {
                let _ = kill(Pid::from_raw(pid.cast_signed()), signal);
            }
        }
    }

    /// `kill -9`; returns when the process is gone.
    pub fn kill(&self) {
        self.signal(Signal::SIGKILL);
        poll(Duration::from_secs(10), || self.status());
    }

    /// Its standard error so far.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.stderr).unwrap_or_default()).into_owned()
    }

    /// A figure from `/proc/PID/status`, such as `VmHWM` or `RssAnon`, in bytes. For a daemon, of both its processes.
    pub fn memory(&self, field: &str) -> u64 {
        self.pids().map(|pid| memory_of(pid, field)).sum()
    }

    /// User and system time so far. For a daemon, of both its processes.
    pub fn cpu_seconds(&self) -> f64 {
        const TICKS_PER_SECOND: f64 = 100.0;
        let times =
            self.pids().flat_map(|pid| stat(pid).expect("a live process").into_iter().skip(11).take(2));
        times.map(|ticks| ticks.parse::<f64>().expect("a time")).sum::<f64>() / TICKS_PER_SECOND
    }

    /// Waits for the end. Panics after [`PATIENCE`].
    #[track_caller]
    pub fn wait(&self) -> Output {
        self.wait_within(PATIENCE)
    }

    #[track_caller]
    pub fn wait_within(&self, limit: Duration) -> Output {
        let Some(output) = self.try_wait_within(limit) else {
            panic!("`{}` still runs after {limit:?}\n{}", self.line, self.log());
        };
        output
    }

    pub(crate) fn try_wait_within(&self, limit: Duration) -> Option<Output> {
        let code = poll(limit, || self.status())?.code();
        let stdout_bytes = fs::read(&self.stdout).unwrap_or_default();
        let stdout = String::from_utf8_lossy(&stdout_bytes).into_owned();
        Some(Output { line: self.line.clone(), code, stdout, stdout_bytes, stderr: self.log() })
    }

    fn status(&self) -> Option<ExitStatus> {
        self.child.lock().try_wait().expect("the state of our own child")
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
        let _ = fs::remove_file(&self.stdout);
        let _ = fs::remove_file(&self.stderr);
    }
}

/// What a finished command left.
pub struct Output {
    line: String,
    /// `None` if a signal ended it.
    pub code: Option<i32>,
    pub stdout: String,
    pub stdout_bytes: Vec<u8>,
    pub stderr: String,
}

impl Output {
    /// Asserts exit code 0.
    #[track_caller]
    pub fn ok(self) -> Self {
        assert!(self.code == Some(0), "expected success: {self}");
        self
    }

    /// Asserts the exit code, and that standard error holds `cause` in any letter case.
    #[track_caller]
    pub fn fails(self, code: i32, cause: &str) -> Self {
        let named = self.stderr.to_lowercase().contains(&cause.to_lowercase());
        assert!(self.code == Some(code) && named, "expected exit code {code} and {cause:?}: {self}");
        self
    }

    #[track_caller]
    pub fn json(&self) -> serde_json::Value {
        let Ok(value) = serde_json::from_str(&self.stdout) else { panic!("expected JSON: {self}") };
        value
    }
}

impl std::fmt::Display for Output {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let Self { line, code, stdout, stderr, .. } = self;
        write!(f, "`{line}` ended with {code:?}\n--- stdout\n{stdout:.4000}\n--- stderr\n{stderr}")
    }
}
