//! Moving a mount to another keeper, which may be in another container.
//!
//! The new keeper connects to the old one's socket and acts as its next server: it relays the old keeper's orders to
//! a server of its own, and that server's replies back. The old keeper thus sees an upgrade. It carries on if that
//! fails, and exits once the new server is ready.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::path::Path;

use anyhow::Context;
use tokio::net::UnixListener;

const SOCKET: &str = "keeper.sock";

pub struct Lineage {
    /// Only root may enter it.
    dir: File,
    pub(super) predecessor: Option<UnixStream>,
    listener: Option<UnixListener>,
}

impl Lineage {
    pub fn at(dir: &Path, takes_over: bool) -> anyhow::Result<Self> {
        let mut lineage = Self { dir: File::open(dir)?, predecessor: None, listener: None };
        let connected = takes_over.then(|| UnixStream::connect(lineage.path(SOCKET))).transpose();
        lineage.predecessor = connected.context("its keeper does not answer")?;
        Ok(lineage)
    }

    /// Short enough for a socket, however long the directory's own is.
    fn path(&self, name: &str) -> String {
        format!("/proc/self/fd/{}/{name}", self.dir.as_raw_fd())
    }

    /// Binds the socket, so that the next keeper connects to this one.
    pub(super) fn listen(&mut self) -> io::Result<()> {
        if self.listener.is_none() {
            _ = std::fs::remove_file(self.path(SOCKET));
            self.listener = Some(UnixListener::bind(self.path(SOCKET))?);
        }
        Ok(())
    }

    /// Cancel-safe.
    pub(super) async fn heir(lineage: Option<&Self>) -> io::Result<UnixStream> {
        let Some(listener) = lineage.and_then(|it| it.listener.as_ref()) else {
            return std::future::pending().await;
        };
        let stream = listener.accept().await?.0.into_std()?;
        stream.set_nonblocking(false).map(|()| stream)
    }
}
