//! Running one server after another, and holding what each leaves to the next.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, bail, ensure};
use nix::sys::socket::{Backlog, listen};
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::time::{sleep, sleep_until, timeout};

use super::lineage::Lineage;
use super::patience::Patience;
use super::spawn::{Process, Server, variables};
use crate::control::History;
use crate::daemon::Launch;
use crate::daemon::channel::{self, Receiver};
use crate::daemon::protocol::{Event, Ground, HANDED_DESCRIPTOR, Order, Outcome, Start, Word};

/// How long a new program may take to say whether it can take over, and then to do so.
const UPGRADE_PATIENCE: Duration = Duration::from_secs(20);
/// A successor may wait for its store for `timeout`, and gets this much more.
const START_PATIENCE: Duration = Duration::from_secs(60);

pub struct Succession {
    start: Start,
    program: OwnedFd,
    /// Until it is started.
    first_server: Option<std::io::Result<Process>>,
    /// During an upgrade: the program that is known to work.
    fallback: Option<OwnedFd>,
    held: BTreeMap<String, OwnedFd>,
    /// All the orders that the user has given. Each new server gets them again.
    orders: Vec<Order>,
    history: History,
    longest_start: Duration,
    lineage: Option<Lineage>,
    /// The previous keeper. It takes the mount back if this keeper's first server fails to start.
    predecessor: Option<UnixStream>,
}

/// What is known of the server that is running.
#[derive(Default)]
struct Term {
    ready_at: Option<Instant>,
    outcome: Option<Outcome>,
    /// The server that replaces it in an upgrade.
    successor: Option<Server>,
    is_overdue: bool,
}

impl Succession {
    pub fn new(launch: Launch, ground: Ground, is_job: bool) -> anyhow::Result<Self> {
        let Launch { plan, mount_point, descriptor, program, first_server, mut lineage } = launch;
        let timeout = plan.mounts.iter().map(|spec| spec.options.timeout).max().unwrap_or_default();
        let obstacle = (!plan.daemon.restart).then(|| "restart=off".to_owned());
        Ok(Self {
            start: Start {
                plan: serde_json::to_value(&plan).context("cannot pass the options on")?,
                mount_point: mount_point.into(),
                ground,
                is_job,
                keeper_pid: std::process::id(),
                variables: variables(),
                state_version: None,
                has_moved: false,
            },
            program,
            first_server: Some(first_server),
            fallback: None,
            held: descriptor.map(|file| (HANDED_DESCRIPTOR.to_owned(), file)).into_iter().collect(),
            orders: Vec::new(),
            history: History { restart_obstacle: obstacle, ..History::default() },
            longest_start: timeout.saturating_add(START_PATIENCE).min(Duration::from_secs(24 * 3600)),
            predecessor: lineage.as_mut().and_then(|lineage| lineage.predecessor.take()),
            lineage,
        })
    }

    /// Returns when the mounts have ended, one way or another. `hear` gets `Event` and `Stopping`.
    pub async fn run(mut self, mut orders: UnboundedReceiver<Order>, hear: impl Fn(Word)) -> Outcome {
        let outcome = self.serve(&mut orders, &hear).await;
        outcome.unwrap_or_else(|error| Outcome { error: Some(format!("{error:#}")), ..Outcome::default() })
    }

    async fn serve(
        &mut self,
        orders: &mut UnboundedReceiver<Order>,
        hear: &impl Fn(Word),
    ) -> anyhow::Result<Outcome> {
        let (mut patience, mut successor) = (Patience::default(), self.inherit().await?);
        loop {
            let mut term = Term::default();
            let spawned = successor.take().map_or_else(|| self.next_server(), Ok);
            let (how, was_killed) = match spawned {
                Ok(server) => self.attend(server, &mut term, orders, hear).await,
                Err(error) => (format!("it can't be started: {error}"), false),
            };
            let has_mounted = self.start.state_version.is_some();
            let (cause, was_killed) = match term.outcome {
                Some(outcome) if term.ready_at.is_some() || !has_mounted => return Ok(outcome),
                Some(outcome) => {
                    (format!("it could not take over: {}", outcome.error.unwrap_or_default()), false)
                }
                None if term.is_overdue => ("it did not take over in time".into(), false),
                None => (how, was_killed),
            };
            ensure!(self.predecessor.is_none(), "{cause}");
            if !has_mounted {
                self.held.clear();
                _ = crate::daemon::clear_dead(self.start.mount_point.as_ref());
                bail!("the server ended while mounting: {cause}");
            }
            if let Some(obstacle) = &self.history.restart_obstacle {
                bail!("the server ended: {cause}. It can't be replaced ({obstacle}), so the mount is dead");
            }
            successor = term.successor;
            if successor.is_some() {
                continue;
            }
            if let Some(program) = self.fallback.take() {
                self.program = program;
                self.history.upgrade_failure = Some(cause);
                continue;
            }
            let served = term.ready_at.map_or(Duration::ZERO, |at| at.elapsed());
            let pause = patience.died(served, was_killed, Instant::now());
            let pause = pause
                .map_err(|why| anyhow!("{why}, so the mount is dead. The last one ended thus: {cause}"))?;
            tracing::warn!("replacing the server, which ended thus: {cause}");
            self.history.restarts_total += 1;
            self.history.last_restart_cause = Some(cause);
            if !pause.is_zero() {
                sleep(pause).await;
            }
        }
    }

    fn next_server(&mut self) -> std::io::Result<Server> {
        match self.first_server.take() {
            Some(process) => process?.start(&self.start),
            None => Server::spawn(&self.program, &self.start),
        }
    }

    /// Receives all the descriptors that the previous keeper holds. Returns the server that will use them.
    async fn inherit(&mut self) -> anyhow::Result<Option<Server>> {
        let Some(socket) = &self.predecessor else { return Ok(None) };
        let socket = socket.try_clone()?;
        socket.set_read_timeout(Some(UPGRADE_PATIENCE))?;
        let mut orders = Receiver::new(socket.try_clone()?);
        let Some((Order::Start(start), _)) = orders.next() else { bail!("its keeper can't hand it over") };
        (self.start.state_version, self.start.has_moved) = (start.state_version, true);
        let server = self.next_server();
        let server = self.try_out(|| server).await?;
        channel::send(&socket, &Word::Fit(crate::handover::VERSION), None)?;
        loop {
            match orders.next().context("its keeper has gone")? {
                (Order::Inherit(name), Some(file)) => self.hold(name, file),
                (Order::History(history), _) => self.history = history,
                (Order::Go, _) => return Ok(Some(server)),
                _ => {}
            }
        }
    }

    fn hold(&mut self, name: String, file: OwnedFd) {
        // Commands take whoever listened last for the daemon, and wait for that process to end.
        _ = listen(&file, Backlog::MAXALLOWABLE);
        self.held.insert(name, file);
    }

    /// Handles one server's messages until it ends. Returns the result of [`Server::end`].
    async fn attend(
        &mut self,
        mut server: Server,
        term: &mut Term,
        orders: &mut UnboundedReceiver<Order>,
        hear: &impl Fn(Word),
    ) -> (String, bool) {
        self.held
            .iter()
            .for_each(|(name, file)| server.tell(&Order::Inherit(name.clone()), Some(file.as_fd())));
        let opening = [Order::History(self.history.clone()), Order::Go];
        opening.iter().chain(&self.orders).for_each(|order| server.tell(order, None));
        let is_successor = self.start.state_version.is_some();
        let has_way_back = self.fallback.is_some() || self.predecessor.is_some();
        let deadline = Instant::now() + if has_way_back { UPGRADE_PATIENCE } else { self.longest_start };
        loop {
            let is_starting = is_successor && term.ready_at.is_none() && !term.is_overdue;
            tokio::select! {
                word = server.next() => match word {
                    Some((Word::Event(Event::Ready { .. }), _)) if server.is_heir() => {
                        (term.ready_at, term.outcome) = (Some(Instant::now()), Some(Outcome::default()));
                        return ("another keeper has taken over".into(), false);
                    }
                    Some(word) => self.take(word, &mut server, term, hear).await,
                    None => return server.end().await,
                },
                Some(order) = orders.recv() => {
                    server.tell(&order, None);
                    self.orders.push(order);
                }
                Ok(heir) = Lineage::heir(self.lineage.as_ref()), if term.ready_at.is_some() && term.successor.is_none() => {
                    match self.give_way_to(heir).await {
                        Ok(heir) => (term.successor, ()) = (Some(heir), server.kill()),
                        Err(error) => tracing::warn!("keeping the mount: {error:#}"),
                    }
                }
                () = sleep_until(deadline.into()), if is_starting => {
                    term.is_overdue = true;
                    server.kill();
                }
            }
        }
    }

    async fn take(
        &mut self,
        word: (Word, Option<OwnedFd>),
        server: &mut Server,
        term: &mut Term,
        hear: &impl Fn(Word),
    ) {
        if let (Word::Event(Event::Ready { .. }), Some(lineage)) = (&word.0, &mut self.lineage) {
            _ = lineage
                .listen()
                .inspect_err(|error| tracing::warn!("no other keeper can take over: {error}"));
        }
        if let Some(socket) = &self.predecessor {
            _ = channel::send(socket, &word.0, word.1.as_ref().map(AsFd::as_fd));
        }
        match word {
            (Word::Fit(version), _) => server.state_version = Some(version),
            (Word::Hold(name), Some(file)) => self.hold(name, file),
            (Word::Hold(name), None) => {
                self.forfeit(format!("the keeper has no descriptor left for {name}"), server)
            }
            (Word::Release(prefix), _) => self.held.retain(|name, _| !name.starts_with(&prefix)),
            (Word::Forfeit(cause), _) => self.forfeit(cause, server),
            (Word::Event(Event::Ready { pid }), _) => {
                term.ready_at = Some(Instant::now());
                self.held.remove(HANDED_DESCRIPTOR);
                self.history.upgrades_total += u64::from(self.fallback.take().is_some());
                self.history.last_upgrade = self.history.upgrading.take().or(self.history.last_upgrade);
                server.tell(&Order::History(self.history.clone()), None);
                let last_version = self.start.state_version;
                (self.start.state_version, self.start.has_moved) =
                    (server.state_version.or(last_version), false);
                if last_version.is_none() || self.predecessor.take().is_some() {
                    hear(Word::Event(Event::Ready { pid }));
                }
            }
            (word @ (Word::Event(_) | Word::Stopping), _) => hear(word),
            (Word::Upgrade(number), program) => self.upgrade(number, program, server, term).await,
            (Word::Done(outcome), _) => term.outcome = Some(outcome),
        }
    }

    fn forfeit(&mut self, cause: String, server: &Server) {
        tracing::info!("the mount will end with its server: {cause}");
        self.history.restart_obstacle.get_or_insert(cause);
        server.tell(&Order::History(self.history.clone()), None);
    }

    async fn upgrade(&mut self, number: u64, program: Option<OwnedFd>, server: &mut Server, term: &mut Term) {
        // The command repeats its request to each new server, so one upgrade can be asked for several times.
        if self.history.upgrading.is_some() || self.history.last_upgrade == Some(number) {
            return;
        }
        let tried = async {
            let program = program.context("the keeper has no descriptor left")?;
            anyhow::Ok((self.try_out(|| Server::spawn(&program, &self.start)).await?, program))
        };
        match tried.await {
            Ok((successor, program)) => {
                (self.history.upgrading, self.history.upgrade_failure) = (Some(number), None);
                self.fallback = Some(std::mem::replace(&mut self.program, program));
                term.successor = Some(successor);
                server.kill();
            }
            Err(error) => {
                (self.history.last_upgrade, self.history.upgrade_failure) =
                    (Some(number), Some(format!("{error:#}")));
                server.tell(&Order::History(self.history.clone()), None);
            }
        }
    }

    async fn give_way_to(&mut self, heir: UnixStream) -> anyhow::Result<Server> {
        let heir = self.try_out(|| Server::on(heir, None, &self.start)).await?;
        (self.fallback, self.start.has_moved) = (Some(self.program.try_clone()?), true);
        Ok(heir)
    }

    /// Starts a server, and lets it run its checks. It changes nothing until it gets `Go`.
    async fn try_out(&self, start: impl FnOnce() -> std::io::Result<Server>) -> anyhow::Result<Server> {
        if let Some(obstacle) = &self.history.restart_obstacle {
            bail!("its server can't be replaced ({obstacle})");
        }
        ensure!(self.start.state_version.is_some(), "it is still mounting");
        let mut server = start().context("the new binary can't be started")?;
        match timeout(UPGRADE_PATIENCE, server.next()).await.context("the new binary does not answer")? {
            Some((Word::Fit(version), _)) => {
                server.state_version = Some(version);
                Ok(server)
            }
            Some((Word::Done(Outcome { error: Some(error), .. }), _)) => bail!(error),
            _ => bail!("the new binary does not work: {}", server.end().await.0),
        }
    }
}
