//! The commands' side of the socket. Every call blocks.

use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use serde::de::DeserializeOwned;

use super::address::{Address, Sockets, connect_again};
use super::wire::{self, Greeting, Line, PROTOCOL, Place, Request};
use super::{Call, GetStatus, MountEntry, MountTable, Status};

const SILENCE_LIMIT: Duration = Duration::from_secs(10);

#[derive(Debug, thiserror::Error)]
pub enum ClientError {
    #[error("{} is not in a warmfs mount", .0.display())]
    NotMounted(PathBuf),
    #[error(
        "no daemon answers for the warmfs mount at {path}: it has died, or runs in another network namespace; \
         `warmfs unmount {path}` clears a dead mount",
        path = .0.display()
    )]
    NoDaemon(PathBuf),
    #[error("the daemon (pid {0}) does not answer")]
    Silent(i32),
    #[error("the daemon (pid {0}) exited before it answered; see its log")]
    Gone(i32),
    #[error("the daemon speaks protocol {0}, which is newer than this warmfs; use the binary that mounted")]
    Newer(u32),
    /// The daemon's own words.
    #[error("{0}")]
    Failed(String),
    #[error("cannot understand the daemon: {0}")]
    Garbled(#[from] serde_json::Error),
    #[error("cannot reach the daemon: {0}")]
    Io(#[from] io::Error),
}

/// A connection to the daemon that serves a path.
pub struct Client {
    stream: BufReader<UnixStream>,
    /// 0 when the daemon is in a PID namespace that this process can't see.
    pid: i32,
    uid: u32,
    expects_progress: bool,
    greeting: Greeting,
    path: PathBuf,
    places: Vec<Place>,
    views: Vec<MountEntry>,
}

impl Client {
    /// `path` is anything inside a mount or the parent of `--dir` mounts. It goes on leading to a daemon
    /// that drains after `umount`. Symlinks inside the mount aren't followed.
    pub fn connect(path: &Path) -> Result<Self, ClientError> {
        let table = MountTable::read()?;
        let path = table.resolve(path)?;
        let inside = table.holding(&path).filter(|entry| entry.may_be_warmfs());
        let views = inside.map_or_else(|| table.warmfs_below(&path), |entry| vec![entry]);

        let by_device = views.iter().map(|view| (Address::of_device(view.device), None));
        let by_path = path.ancestors().map(|dir| (Address::of_mount_point(dir), Some(dir)));
        let (mut first_error, sockets) = (None, Sockets::default());
        for (address, dir) in by_device.chain(by_path) {
            for stream in address.connections(&sockets) {
                let peer = getsockopt(&stream, PeerCredentials).map_err(io::Error::from)?;
                let owns_mount = views.iter().any(|view| view.owner == Some(peer.uid()));
                let owns_dir = || {
                    let unmounted = dir.filter(|_| inside.is_none());
                    unmounted.and_then(|dir| dir.metadata().ok()).is_some_and(|dir| dir.uid() == peer.uid())
                };
                if ![0, nix::unistd::geteuid().as_raw()].contains(&peer.uid()) && !owns_mount && !owns_dir() {
                    continue;
                }
                match Self::greeted(stream, peer.pid(), peer.uid()) {
                    Ok(mut client) => {
                        client.locate(&path, inside, &views);
                        if !client.places.is_empty() {
                            return Ok(client);
                        }
                    }
                    // It was exiting as we connected.
                    Err(ClientError::Gone(_)) => {}
                    Err(error @ ClientError::Silent(_)) => return Err(error),
                    Err(error) => _ = first_error.get_or_insert(error),
                }
            }
        }
        let is_unserved =
            |view: &&MountEntry| Address::of_device(view.device).connections(&sockets).next().is_none();
        Err(first_error.unwrap_or_else(|| match inside {
            Some(entry) if entry.is_warmfs() => ClientError::NoDaemon(entry.mount_point.clone()),
            None if views.iter().any(is_unserved) => ClientError::NoDaemon(path),
            _ => ClientError::NotMounted(path),
        }))
    }

    fn greeted(stream: UnixStream, pid: i32, uid: u32) -> Result<Self, ClientError> {
        let (greeting, path, places, views) = Default::default();
        let stream = BufReader::new(stream);
        let mut client = Self { stream, pid, uid, expects_progress: false, greeting, path, places, views };
        client.greeting = loop {
            client.set_patience(true)?;
            match client.receive(|()| {}) {
                Err(ClientError::Gone(_)) if client.reconnect() => {}
                greeting => break greeting?,
            }
        };
        client.set_patience(false)?;
        match client.greeting.protocol {
            newer if newer > PROTOCOL => Err(ClientError::Newer(newer)),
            _ => Ok(client),
        }
    }

    /// Returns whether the same keeper still holds a socket, on which its next server will answer.
    fn reconnect(&mut self) -> bool {
        let is_same = |stream: &UnixStream| {
            getsockopt(stream, PeerCredentials)
                .is_ok_and(|peer| (peer.pid(), peer.uid()) == (self.pid, self.uid))
        };
        // The socket of a device ends with the unmount.
        let of_mount_point = Address::of_mount_point(&self.greeting.mount_point);
        let stream = connect_again(self.stream.get_ref())
            .into_iter()
            .chain(of_mount_point.connections(&Sockets::default()))
            .find(is_same);
        stream.map(|stream| self.stream = BufReader::new(stream)).is_some()
    }

    /// Finds `path` among the daemon's mounts.
    fn locate(&mut self, path: &Path, inside: Option<&MountEntry>, views: &[&MountEntry]) {
        self.path = path.into();
        for (mount, offered) in self.greeting.mounts.iter().enumerate() {
            let view = views.iter().find(|view| offered.mounted && offered.device == Some(view.device));
            let within = match (inside, view) {
                (Some(entry), Some(_)) => {
                    path.strip_prefix(&entry.mount_point).ok().map(|p| entry.root.join(p))
                }
                (Some(entry), None) if entry.is_warmfs() => None,
                (None, Some(_)) if offered.is_dir => Some(PathBuf::new()),
                _ if path == self.greeting.mount_point => Some(PathBuf::new()),
                _ => path.strip_prefix(&offered.mount_point).ok().map(PathBuf::from),
            };
            if let Some(within) = within {
                self.places.push(Place { mount, path: within.to_string_lossy().trim_matches('/').into() });
                self.views.extend(view.copied().cloned());
            }
        }
    }

    /// What the path stands for: one place, or the root of each mount for the parent of `--dir` mounts.
    pub fn places(&self) -> &[Place] {
        &self.places
    }

    pub fn pid(&self) -> i32 {
        self.pid
    }

    /// The mounts through which the path is seen: none once the daemon only drains.
    pub fn views(&self) -> &[MountEntry] {
        &self.views
    }

    /// Whether the path is, or was, a mount point or the parent of `--dir` mounts.
    pub fn is_at_mount_point(&self) -> bool {
        self.places.iter().all(|place| place.path.is_empty())
            || self.views.iter().any(|view| view.mount_point == self.path)
    }

    /// The mounts at the path that the daemon didn't make: bind mounts, copies in another namespace, and
    /// those whose descriptor it was handed.
    pub fn foreign_views(&self) -> Vec<MountEntry> {
        let is_own = |view: &MountEntry| self.greeting.mounts.iter().any(|own| own.mount_id == Some(view.id));
        self.views.iter().filter(|view| !is_own(view)).cloned().collect()
    }

    /// For calls that report progress: if `strictly`, a daemon that falls silent is an error.
    pub fn expect_progress(&mut self, strictly: bool) -> io::Result<()> {
        self.expects_progress = strictly;
        self.set_patience(strictly)
    }

    fn set_patience(&self, is_limited: bool) -> io::Result<()> {
        self.stream.get_ref().set_read_timeout(is_limited.then_some(SILENCE_LIMIT))
    }

    pub fn call<C: Call>(
        &mut self,
        args: &C,
        mut on_progress: impl FnMut(C::Progress),
    ) -> Result<C::Reply, ClientError> {
        let request = wire::encode(&Request { call: C::NAME.into(), args })?;
        let mut greeted = Ok(());
        loop {
            let sent = greeted
                .and_then(|()| self.stream.get_mut().write_all(&request).map_err(|it| self.explain(it)));
            match sent.and_then(|()| self.receive(&mut on_progress)) {
                Err(ClientError::Gone(_)) if self.reconnect() => self.set_patience(self.expects_progress)?,
                outcome => return outcome,
            }
            greeted = self.receive(|()| {}).map(|_: Greeting| ());
        }
    }

    pub fn status(&mut self) -> Result<Status, ClientError> {
        self.call(&GetStatus {}, |()| {})
    }

    fn receive<P: DeserializeOwned, R: DeserializeOwned>(
        &mut self,
        mut on_progress: impl FnMut(P),
    ) -> Result<R, ClientError> {
        loop {
            let mut line = Vec::new();
            self.stream.read_until(b'\n', &mut line).map_err(|error| self.explain(error))?;
            if !line.ends_with(b"\n") {
                return Err(ClientError::Gone(self.pid));
            }
            match serde_json::from_slice(&line)? {
                Line::Progress(progress) => on_progress(progress),
                Line::Done(reply) => return Ok(reply),
                Line::Error(message) => return Err(ClientError::Failed(message)),
            }
        }
    }

    fn explain(&self, error: io::Error) -> ClientError {
        match error.kind() {
            io::ErrorKind::WouldBlock => ClientError::Silent(self.pid),
            io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset => ClientError::Gone(self.pid),
            _ => error.into(),
        }
    }

    /// Returns when the daemon, which has said that it is exiting, has done so.
    pub fn wait_for_exit(mut self) {
        let process = Pid::from_raw(self.pid).and_then(|pid| pidfd_open(pid, PidfdFlags::empty()).ok());
        // The socket closes just before the process ends, and is all there is to go by without a pidfd.
        _ = io::copy(&mut self.stream, &mut io::sink());
        if let Some(process) = process {
            _ = poll(&mut [PollFd::new(&process, PollFlags::IN)], SILENCE_LIMIT.try_into().ok().as_ref());
        }
    }
}
