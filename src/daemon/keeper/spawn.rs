//! A server, as its keeper sees it.

use std::ffi::{OsStr, OsString};
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::time::Duration;

use nix::sys::signal::Signal;
use tokio::process::{Child, Command};
use tokio::sync::mpsc;

use super::child::{FORWARDED, without_credentials};
use crate::daemon::channel::{self, Receiver};
use crate::daemon::process;
use crate::daemon::protocol::{Order, Start, Word};

impl Drop for Server {
    /// Shuts the socket down, since the thread that reads the server's messages has a copy of it.
    fn drop(&mut self) {
        _ = self.socket.shutdown(std::net::Shutdown::Both);
    }
}

/// A server reads its orders at once, unless it has been stopped.
const SEND_PATIENCE: Duration = Duration::from_secs(10);
/// How long to wait for a server to exit after it has closed its socket. It takes longer only if one of its threads
/// is blocked in the kernel until the next server answers.
const EXIT_PATIENCE: Duration = Duration::from_secs(1);

/// The SDK reads these files long after the daemon has left the caller's directory.
const PATH_VARIABLES: [&str; 7] = [
    "AWS_LOGIN_CACHE_DIRECTORY",
    "AWS_CONFIG_FILE",
    "AWS_SHARED_CREDENTIALS_FILE",
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE",
    "AWS_CA_BUNDLE",
    "SSL_CERT_FILE",
];

/// The environment for servers.
pub fn variables() -> Vec<(OsString, OsString)> {
    let settled = |(name, value): (OsString, OsString)| {
        let is_path =
            PATH_VARIABLES.iter().any(|it| name == *it) && !value.as_encoded_bytes().starts_with(b"~");
        (name, is_path.then(|| std::path::absolute(&value).ok()).flatten().map_or(value, Into::into))
    };
    std::env::vars_os().filter(|(name, _)| name != "NOTIFY_SOCKET").map(settled).collect()
}

/// Killed when dropped, and when the keeper ends.
pub struct Server {
    /// Absent if the server is another keeper's child.
    child: Option<Child>,
    socket: UnixStream,
    words: mpsc::UnboundedReceiver<(Word, Option<OwnedFd>)>,
    /// The version of its handover state, once it has reported that.
    pub state_version: Option<u32>,
}

/// A server's process, which has been told nothing yet. Killed when dropped, and when the keeper ends.
pub struct Process {
    child: Child,
    socket: UnixStream,
}

impl Process {
    /// Call it on the main thread. `program` is an open file, so it stays what it is when a package is upgraded.
    pub fn spawn(program: &OwnedFd, label: &OsStr, variables: Vec<(OsString, OsString)>) -> io::Result<Self> {
        let (socket, theirs) = UnixStream::pair()?;
        let mut command = Command::new(format!("/proc/self/fd/{}", program.as_raw_fd()));
        command.arg0("warmfs").args(["server", "--"]).arg(label).kill_on_drop(true);
        command.env_clear().envs(without_credentials(variables)).stdin(OwnedFd::from(theirs));
        let prepare = || {
            // Terminals and schedulers signal every process of a job. What that means is the keeper's to decide.
            FORWARDED.into_iter().for_each(process::ignore);
            Ok(nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?)
        };
        // SAFETY: the closure makes only system calls, and allocates nothing.
        Ok(Self { child: unsafe { command.pre_exec(prepare) }.spawn()?, socket })
    }

    pub fn start(self, start: &Start) -> io::Result<Server> {
        Server::on(self.socket, Some(self.child), start)
    }
}

impl Server {
    pub fn spawn(program: &OwnedFd, start: &Start) -> io::Result<Self> {
        Process::spawn(program, &start.mount_point, start.variables.clone())?.start(start)
    }

    pub fn on(socket: UnixStream, child: Option<Child>, start: &Start) -> io::Result<Self> {
        socket.set_write_timeout(Some(SEND_PATIENCE))?;
        let (mut receiver, (sender, words)) = (Receiver::new(socket.try_clone()?), mpsc::unbounded_channel());
        let listen =
            move || std::iter::from_fn(|| receiver.next()).try_for_each(|word| sender.send(word).ok());
        std::thread::Builder::new().name("words".into()).spawn(listen)?;
        let server = Self { child, socket, words, state_version: None };
        server.tell(&Order::Start(start.clone().into()), None);
        Ok(server)
    }

    /// If it has died, [`Self::next`] says so.
    pub fn tell(&self, order: &Order, file: Option<BorrowedFd>) {
        _ = channel::send(&self.socket, order, file);
    }

    /// `None` once it has ended, and can change nothing more. Cancel-safe.
    pub async fn next(&mut self) -> Option<(Word, Option<OwnedFd>)> {
        self.words.recv().await
    }

    pub fn is_heir(&self) -> bool {
        self.child.is_none()
    }

    /// Does nothing to another keeper's server.
    pub fn kill(&mut self) {
        _ = self.child.as_mut().map(Child::start_kill);
    }

    /// How it ended, and whether it was killed.
    pub async fn end(&mut self) -> (String, bool) {
        let Some(child) = &mut self.child else {
            // Its server is killed as it ends.
            tokio::time::sleep(EXIT_PATIENCE).await;
            return ("the new keeper ended".into(), false);
        };
        let status = tokio::time::timeout(EXIT_PATIENCE, child.wait()).await.ok().and_then(Result::ok);
        match status.map(|status| (status.code(), status.signal().map(Signal::try_from))) {
            Some((Some(code), _)) => (format!("it exited with code {code}"), false),
            Some((_, Some(Ok(Signal::SIGKILL)))) => {
                ("it got SIGKILL, which may mean that memory ran out".into(), true)
            }
            Some((_, Some(Ok(signal)))) => (format!("it got {signal}"), false),
            _ => ("it was ended by a signal".into(), true),
        }
    }
}
