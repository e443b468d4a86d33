//! One server, and the connections to it that are idle.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use http::Uri;
use parking_lot::Mutex;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt};
use tokio::time::Instant;

use super::dial::{Connection, Dialer};
use super::{Failure, Request, Response, root_cause};

/// Shorter than the 20 s after which S3 closes an idle connection, so that a request doesn't race that.
pub const IDLE_TIMEOUT: Duration = Duration::from_secs(15);
/// Uploads come in bursts that nobody waits for, and each of their many connections holds about 40 KiB.
pub const UPLOAD_IDLE_TIMEOUT: Duration = Duration::from_secs(1);

pub struct Host {
    url: Uri,
    name: String,
    dialer: Arc<Dialer>,
    most_idle: usize,
    idle_timeout: Duration,
    idle: Mutex<Idle>,
}

#[derive(Default)]
struct Idle {
    /// With the time when each is to be closed, soonest first.
    connections: VecDeque<(Instant, Box<Connection>)>,
    has_sweeper: bool,
}

impl Host {
    pub(super) fn new(
        url: &Uri,
        dialer: Arc<Dialer>,
        most_idle: usize,
        idle_timeout: Duration,
    ) -> Option<Arc<Self>> {
        let (host, usual_port) = (url.host()?, if url.scheme_str()? == "https" { 443 } else { 80 });
        let name = match url.port_u16().filter(|port| *port != usual_port) {
            Some(port) => format!("{host}:{port}"),
            None => host.to_owned(),
        };
        Some(Arc::new(Self {
            url: url.clone(),
            name,
            dialer,
            most_idle,
            idle_timeout,
            idle: Mutex::default(),
        }))
    }

    /// As its header has it.
    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn is_secure(&self) -> bool {
        self.url.scheme_str() == Some("https")
    }

    /// The response keeps the headers that are `wanted`, which are in lower case.
    pub async fn send(
        self: &Arc<Self>,
        request: &Request<'_>,
        wanted: &[&'static str],
    ) -> Result<Response, Failure> {
        let mut connection = match self.take_idle() {
            Some(connection) => connection,
            None => Box::new(Box::pin(self.dialer.dial(&self.url)).await?),
        };
        let Request { target, headers, body } = request;
        let head =
            [request.method(), " ", target, " HTTP/1.1\r\nhost: ", &self.name, "\r\n", headers, "\r\n"];
        let mut message = head.concat().into_bytes();
        message.extend_from_slice(body.unwrap_or_default());
        let exchange = async {
            let sent = async {
                connection.write_all(&message).await?;
                connection.flush().await
            };
            match sent.await {
                Ok(()) => Response::receive(connection, Some(self.clone()), wanted).await,
                // A server may refuse a request by its head, and hang up on the rest.
                Err(error) => Response::receive(connection, None, wanted)
                    .await
                    .ok()
                    .filter(|it| it.status >= 300)
                    .ok_or(error),
            }
        };
        exchange.await.map_err(|error| Failure::Broken(root_cause(&error)))
    }

    /// The one that was last used. One with anything to read has been closed, or is out of step.
    fn take_idle(&self) -> Option<Box<Connection>> {
        loop {
            let (until, mut connection) = self.idle.lock().connections.pop_back()?;
            if until > Instant::now() && connection.fill_buf().now_or_never().is_none() {
                return Some(connection);
            }
        }
    }

    pub(super) fn give_back(self: &Arc<Self>, connection: Box<Connection>) {
        let mut idle = self.idle.lock();
        if idle.connections.len() < self.most_idle {
            idle.connections.push_back((Instant::now() + self.idle_timeout, connection));
            if !std::mem::replace(&mut idle.has_sweeper, true) {
                tokio::spawn(self.clone().sweep());
            }
        }
    }

    async fn sweep(self: Arc<Self>) {
        while let Some(next) = self.close_expired() {
            tokio::time::sleep_until(next).await;
        }
    }

    /// Returns when the next one expires.
    fn close_expired(&self) -> Option<Instant> {
        let (now, idle) = (Instant::now(), &mut *self.idle.lock());
        idle.connections.retain(|(until, _)| *until > now);
        idle.has_sweeper = !idle.connections.is_empty();
        idle.connections.front().map(|(until, _)| *until)
    }
}
