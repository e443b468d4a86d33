//! The daemon's side of the socket.

use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::mpsc;

use super::address::Address;
use super::wire::{self, Line, Request};
use super::{Device, Evict, GetStatus, Host, Prefetch, Refresh, Set, SyncPaths, Unmount, Upgrade};
use crate::handover::Handover;

pub const PROGRESS_INTERVAL: Duration = Duration::from_millis(200);
/// Room for `--from-list` with tens of millions of names.
const MAX_REQUEST_BYTES: u64 = 4 << 30;

/// A request, with the code that answers it in the daemon. That future is dropped if the command hangs up.
pub trait Call: Serialize + DeserializeOwned {
    const NAME: &str;
    type Progress: Serialize + DeserializeOwned;
    type Reply: Serialize + DeserializeOwned;

    /// The mounts whose files a caller must own, if that is enough. Otherwise only the daemon's user and root may ask.
    fn concerns(&self) -> Option<Vec<usize>> {
        None
    }

    async fn answer(self, host: &Host, progress: &Reporter<Self::Progress>) -> anyhow::Result<Self::Reply>;
}

/// Sends progress to whoever waits, and drops it while they are behind.
pub struct Reporter<P>(mpsc::Sender<P>);

impl<P> Reporter<P> {
    /// Runs `work`, and reports `sample()` several times a second meanwhile.
    pub async fn during<T>(&self, work: impl Future<Output = T>, sample: impl Fn() -> P) -> T {
        every(PROGRESS_INTERVAL, || _ = self.0.try_send(sample()), work).await
    }
}

/// Calls `tick` after each `interval` for as long as `work` runs.
pub async fn every<T>(interval: Duration, mut tick: impl FnMut(), work: impl Future<Output = T>) -> T {
    let mut work = std::pin::pin!(work);
    loop {
        match tokio::time::timeout(interval, &mut work).await {
            Ok(outcome) => return outcome,
            Err(_) => tick(),
        }
    }
}

/// The keeper's name for a socket.
const SOCKET: &str = "commands";

/// A bound socket, which the keeper holds too. Commands that connect before [`Listener::serve`] wait for it.
pub struct Listener(UnixListener);

impl Listener {
    pub fn for_mount_point(path: &Path, handover: &Handover) -> io::Result<Self> {
        Self::bind(&Address::of_mount_point(path), handover)
    }

    pub fn for_device(device: Device, handover: &Handover) -> io::Result<Self> {
        Self::bind(&Address::of_device(device), handover)
    }

    fn bind(address: &Address, handover: &Handover) -> io::Result<Self> {
        let listener = address.bind()?;
        listener.set_nonblocking(true)?;
        handover.hold(SOCKET, &listener);
        UnixListener::from_std(listener).map(Self)
    }

    pub fn inherited(handover: &Handover) -> io::Result<Self> {
        UnixListener::from_std(OwnedFd::from(handover.file(SOCKET)?).into()).map(Self)
    }

    /// Has the keeper close its copy.
    pub fn release(handover: &Handover) {
        handover.release(SOCKET);
    }

    pub async fn serve(self, host: Arc<Host>) {
        loop {
            match self.0.accept().await {
                Ok((stream, _)) => _ = tokio::spawn(converse(stream, host.clone())),
                Err(error) => {
                    tracing::warn!("cannot accept a command: {error}");
                    tokio::time::sleep(Duration::from_secs(1)).await;
                }
            }
        }
    }
}

async fn converse(stream: UnixStream, host: Arc<Host>) -> io::Result<()> {
    let caller = stream.peer_cred()?.uid();
    let mut stream = BufReader::new(stream);
    if !is_master(caller) && !host.mounts.iter().any(|served| served.fs.belongs_to(caller)) {
        return refuse(&mut stream, denial()).await;
    }
    send(&mut stream, &Line::<(), _>::Done(host.greeting())).await?;
    loop {
        let mut line = Vec::new();
        (&mut stream).take(MAX_REQUEST_BYTES).read_until(b'\n', &mut line).await?;
        let Request::<Value> { call, args } = match serde_json::from_slice(&line) {
            Ok(request) => request,
            Err(error) => return refuse(&mut stream, format!("the request is malformed: {error}")).await,
        };
        drop(line);
        let _answering = host.answering.token();
        match call.as_str() {
            GetStatus::NAME => answer::<GetStatus>(args, caller, &host, &mut stream).await?,
            SyncPaths::NAME => answer::<SyncPaths>(args, caller, &host, &mut stream).await?,
            Refresh::NAME => answer::<Refresh>(args, caller, &host, &mut stream).await?,
            Prefetch::NAME => answer::<Prefetch>(args, caller, &host, &mut stream).await?,
            Evict::NAME => answer::<Evict>(args, caller, &host, &mut stream).await?,
            Unmount::NAME => answer::<Unmount>(args, caller, &host, &mut stream).await?,
            Set::NAME => answer::<Set>(args, caller, &host, &mut stream).await?,
            Upgrade::NAME => answer::<Upgrade>(args, caller, &host, &mut stream).await?,
            _ => {
                let version = env!("CARGO_PKG_VERSION");
                refuse(&mut stream, format!("the running daemon ({version}) has no `{call}`; mount again"))
                    .await?;
            }
        }
    }
}

fn is_master(caller: u32) -> bool {
    caller == 0 || caller == nix::unistd::geteuid().as_raw()
}

fn denial() -> String {
    format!("permission denied: this mount obeys only uid {} and root", nix::unistd::geteuid())
}

async fn answer<C: Call>(
    args: Value,
    caller: u32,
    host: &Host,
    stream: &mut BufReader<UnixStream>,
) -> io::Result<()> {
    let call: C = match serde_json::from_value(args) {
        Ok(call) => call,
        Err(error) => {
            return refuse(stream, format!("the `{}` request is malformed: {error}", C::NAME)).await;
        }
    };
    let is_callers = |mount: &usize| host.fs(*mount).is_ok_and(|fs| fs.belongs_to(caller));
    if !is_master(caller) && !call.concerns().is_some_and(|mounts| mounts.iter().all(is_callers)) {
        return refuse(stream, denial()).await;
    }
    let (sender, mut reports) = mpsc::channel(1);
    let reporter = Reporter(sender);
    let mut work = std::pin::pin!(call.answer(host, &reporter));
    let outcome = loop {
        tokio::select! {
            outcome = &mut work => break outcome,
            Some(progress) = reports.recv() => send(stream, &Line::<_, ()>::Progress(progress)).await?,
            // A command says nothing while it waits, so this is a hang-up.
            _ = stream.read_u8() => return Err(io::ErrorKind::ConnectionAborted.into()),
        }
    };
    match outcome {
        Ok(reply) => send(stream, &Line::<(), _>::Done(reply)).await,
        Err(error) => refuse(stream, format!("{error:#}")).await,
    }
}

async fn refuse(stream: &mut BufReader<UnixStream>, message: String) -> io::Result<()> {
    send(stream, &Line::<(), ()>::Error(message)).await
}

async fn send(stream: &mut BufReader<UnixStream>, line: &impl Serialize) -> io::Result<()> {
    stream.write_all(&wire::encode(line)?).await
}
