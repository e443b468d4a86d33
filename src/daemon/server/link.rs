//! The keeper, as a server sees it.

use std::collections::HashMap;
use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use anyhow::{Context, bail};
use parking_lot::Mutex;
use tokio::sync::{mpsc, watch};

use crate::control::History;
use crate::daemon::channel::{self, Receiver};
use crate::daemon::protocol::{Event, Order, Start, Word};
use crate::handover::Holder;

pub struct Link {
    socket: Mutex<UnixStream>,
    inherited: Mutex<HashMap<String, OwnedFd>>,
    pub history: watch::Sender<History>,
}

/// What the user asks for while the server runs.
pub struct Orders(mpsc::UnboundedReceiver<Order>);

impl Link {
    /// Takes the socket from stdin, and reads the first order.
    pub fn attach() -> anyhow::Result<(Arc<Self>, Start, Receiver)> {
        let socket = UnixStream::from(std::io::stdin().as_fd().try_clone_to_owned()?);
        socket.peer_addr().context("this command is internal; use `warmfs mount`")?;
        nix::unistd::dup2_stdin(File::open("/dev/null")?)?;
        let mut receiver = Receiver::new(socket.try_clone()?);
        let Some((Order::Start(start), _)) = receiver.next() else { bail!("cannot understand the keeper") };
        let (inherited, history) = Default::default();
        Ok((Arc::new(Self { socket: socket.into(), inherited, history }), *start, receiver))
    }

    /// Blocking. Returns once the last server has ended, and the keeper has passed on what that left.
    pub fn wait_for_turn(&self, receiver: &mut Receiver) -> anyhow::Result<()> {
        loop {
            match receiver.next().context("the keeper has gone")? {
                (Order::Inherit(name), Some(file)) => drop(self.inherited.lock().insert(name, file)),
                (Order::History(history), _) => drop(self.history.send_replace(history)),
                (Order::Go, _) => return Ok(()),
                _ => {}
            }
        }
    }

    pub fn listen(self: &Arc<Self>, mut receiver: Receiver) -> std::io::Result<Orders> {
        let (link, (sender, orders)) = (self.clone(), mpsc::unbounded_channel());
        std::thread::Builder::new().name("orders".into()).spawn(move || {
            while let Some((order, _)) = receiver.next() {
                match order {
                    Order::History(history) => drop(link.history.send_replace(history)),
                    order => drop(sender.send(order)),
                }
            }
        })?;
        Ok(Orders(orders))
    }

    /// If the keeper has gone, this process is about to be killed.
    pub fn tell(&self, word: &Word, file: Option<BorrowedFd>) {
        _ = channel::send(&self.socket.lock(), word, file);
    }

    pub fn show(&self, event: Event) {
        self.tell(&Word::Event(event), None);
    }

    /// Closes what the last server left and this one has no use for.
    pub fn drop_inherited(&self) {
        self.inherited.lock().clear();
    }
}

impl Holder for Link {
    fn hold(&self, name: &str, file: BorrowedFd) {
        self.tell(&Word::Hold(name.into()), Some(file));
    }

    fn release(&self, prefix: &str) {
        self.tell(&Word::Release(prefix.into()), None);
    }

    fn inherited(&self, name: &str) -> Option<File> {
        self.inherited.lock().remove(name).map(Into::into)
    }

    fn forfeit(&self, cause: String) {
        self.tell(&Word::Forfeit(cause), None);
    }
}

impl Orders {
    pub async fn next(&mut self) -> Order {
        match self.0.recv().await {
            Some(order) => order,
            None => std::future::pending().await,
        }
    }

    /// Waits for Ctrl-C, and discards other orders meanwhile.
    pub async fn interrupted(&mut self) {
        while !matches!(self.next().await, Order::Signal { is_ctrl_c: true }) {}
    }

    /// Waits for the end of a job's command. Returns whether to seal.
    pub async fn finished(&mut self) -> bool {
        loop {
            if let Order::Finish { seal } = self.next().await {
                return seal;
            }
        }
    }
}
