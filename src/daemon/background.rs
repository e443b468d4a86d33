//! Starting a daemon that outlives the command.
//!
//! The binary is run again, in a session of its own, with a socket as its stdin. The options go down that
//! socket, which keeps passwords off the daemon's command line, and events come back until it is ready.

use std::io::{BufRead, BufReader, Write};
use std::os::fd::{AsFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, bail};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Event;
use crate::control::{descriptor_named, encode};

/// Runs `warmfs daemon MOUNTPOINT`, hands it `order`, and returns when it is ready or has exited.
pub fn spawn(mount_point: &Path, order: &impl Serialize, on_event: impl Fn(Event)) -> anyhow::Result<()> {
    let (mut channel, theirs) = UnixStream::pair()?;
    let mut command = Command::new(std::env::current_exe().context("cannot find the warmfs binary")?);
    command.arg0("warmfs").args(["daemon", "--"]).arg(mount_point);
    command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).stderr(Stdio::null());
    // The caller's unit, if any, is not the daemon's to report on.
    command.env_remove("NOTIFY_SOCKET");
    withhold_descriptors(descriptor_named(mount_point));
    // SAFETY: setsid is safe between fork and exec.
    unsafe { command.pre_exec(|| Ok(nix::unistd::setsid().map(drop)?)) };
    let mut daemon = command.spawn().context("cannot start the daemon")?;
    drop(command);

    channel.write_all(&encode(order)?)?;
    for line in BufReader::new(&channel).lines().map_while(Result::ok) {
        match serde_json::from_str::<Result<Event, String>>(&line)? {
            Ok(ready @ Event::Ready { .. }) => {
                on_event(ready);
                return Ok(());
            }
            Ok(event) => on_event(event),
            Err(cause) => {
                daemon.wait()?;
                bail!(cause);
            }
        }
    }
    let status = daemon.wait()?;
    _ = super::clear_dead(mount_point);
    bail!("the daemon ended while mounting ({status}); --foreground shows its log")
}

/// A pipe or a lock that the caller left open would stay open for as long as the daemon lives.
fn withhold_descriptors(except: Option<RawFd>) {
    let open = std::fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    for fd in open.filter_map(|entry| entry.file_name().to_str()?.parse::<RawFd>().ok()) {
        if fd > 2 && Some(fd) != except {
            // SAFETY: this changes only what a child inherits.
            unsafe { libc::fcntl(fd, libc::F_SETFD, libc::FD_CLOEXEC) };
        }
    }
}

/// The daemon's end of the socket.
pub struct Parent(UnixStream);

impl Parent {
    /// Takes the socket from stdin and reads the order.
    pub fn attach<O: DeserializeOwned>() -> anyhow::Result<(Self, O)> {
        let channel = UnixStream::from(std::io::stdin().as_fd().try_clone_to_owned()?);
        channel.peer_addr().context("this command is internal; use `warmfs mount`")?;
        nix::unistd::dup2_stdin(std::fs::File::open("/dev/null")?)?;
        let mut line = String::new();
        BufReader::new(&channel).read_line(&mut line)?;
        Ok((Self(channel), serde_json::from_str(&line)?))
    }

    /// Nobody listens once the mount is ready.
    pub fn tell(&self, message: &impl Serialize) {
        if let Ok(line) = encode(message) {
            _ = (&self.0).write_all(&line);
        }
    }

    /// Completes when the command has exited, as on Ctrl-C.
    pub async fn gone(&self) {
        let Ok(channel) = self.0.try_clone() else { return std::future::pending().await };
        _ = tokio::task::spawn_blocking(move || std::io::copy(&mut &channel, &mut std::io::sink())).await;
    }
}
