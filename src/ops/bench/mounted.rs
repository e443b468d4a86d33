//! A mount made the way a user makes one: by running `warmfs mount`.

use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use anyhow::{Context, ensure};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tokio::io::{AsyncBufReadExt, BufReader};

/// Unmounted on drop, and when this process dies.
pub struct Mounted {
    daemon: Child,
    pub path: PathBuf,
}

impl Mounted {
    /// Makes the directory `path` and mounts on it. `describe` adds the source and the options.
    ///
    /// Call it on the main thread: the daemon is stopped when the thread that started it ends.
    pub async fn start(path: &Path, describe: impl FnOnce(&mut Command)) -> anyhow::Result<Self> {
        std::fs::create_dir(path).with_context(|| format!("cannot make {}", path.display()))?;
        let mut command = Command::new(std::env::current_exe().context("cannot find this program")?);
        command.args(["mount", "--foreground", "--json"]);
        describe(&mut command);
        command.arg(path).env_remove("NOTIFY_SOCKET").stdin(Stdio::null()).stdout(Stdio::piped());
        // SAFETY: prctl is async-signal-safe, and the closure touches no memory.
        unsafe { command.pre_exec(|| Ok(nix::sys::prctl::set_pdeathsig(Signal::SIGTERM)?)) };
        let mut mounted =
            Self { daemon: command.spawn().context("cannot start the mount")?, path: path.into() };

        let stdout = mounted.daemon.stdout.take().context("the mount has no output")?;
        let ready =
            BufReader::new(tokio::process::ChildStdout::from_std(stdout)?).lines().next_line().await?;
        ensure!(ready.is_some(), "the mount failed, for the reason above");
        Ok(mounted)
    }

    /// Returns once the uploads are finished and the daemon has gone.
    pub fn unmount(mut self) -> anyhow::Result<()> {
        let status = self.stop().context("cannot stop the mount")?;
        ensure!(status.success(), "the mount ended with {status}");
        Ok(())
    }

    fn stop(&mut self) -> std::io::Result<std::process::ExitStatus> {
        // Once it has been waited for, its id may be another's.
        if self.daemon.try_wait()?.is_none() {
            kill(Pid::from_raw(self.daemon.id() as i32), Signal::SIGTERM)?;
        }
        self.daemon.wait()
    }
}

impl Drop for Mounted {
    fn drop(&mut self) {
        if !self.stop().is_ok_and(|status| status.success()) {
            // A daemon that crashed has left its mounts, which would keep the directory from being removed.
            let below =
                std::fs::read_dir(&self.path).into_iter().flatten().flatten().map(|entry| entry.path());
            for dead in below.chain([self.path.clone()]) {
                let _ = Command::new("fusermount3").arg("-uqz").arg(dead).stderr(Stdio::null()).status();
            }
        }
    }
}
