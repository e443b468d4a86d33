//! Makes a loopback S3 server distant, slow or faulty, and records what is asked of it.
//!
//! - A request is counted and logged on arrival. Its status and bytes are recorded before the client can
//!   see them, so a test may assert on them as soon as its own call returns.
//! - Rules run on the connection's thread with no lock held: they may block, or use the bucket.

mod connection;
mod http;
mod link;
mod listing;
mod reply;
mod request;
mod rule;
mod socket;
mod traffic;

use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use parking_lot::{Mutex, RwLock};

pub use http::Headers;
pub use link::Link;
pub use reply::Reply;
pub use request::{Kind, Request};
pub use rule::{Action, Gate, Rule};
pub use traffic::Exchange;

/// An HTTP proxy on a loopback port. It stops on drop.
pub struct Proxy {
    address: SocketAddr,
    shared: Arc<Shared>,
}

struct Shared {
    upstream: SocketAddr,
    link: Mutex<Link>,
    downlink: Mutex<link::Lane>,
    uplink: Mutex<link::Lane>,
    rules: RwLock<Vec<Rule>>,
    traffic: Mutex<traffic::Traffic>,
    down: AtomicBool,
    stopped: AtomicBool,
}

impl Proxy {
    pub fn start(upstream: SocketAddr) -> Self {
        Self::start_on(0, upstream)
    }

    /// On a given port, for a store that comes up after its client.
    pub fn start_on(port: u16, upstream: SocketAddr) -> Self {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port)).expect("a port for the proxy");
        // With the default queue of 128, a burst of connections would wait a second for a repeated SYN.
        // SAFETY: the descriptor is open, and listening again only resizes its queue.
        unsafe { libc::listen(std::os::fd::AsRawFd::as_raw_fd(&listener), libc::SOMAXCONN) };
        let shared = Arc::new(Shared {
            upstream,
            link: Mutex::default(),
            downlink: Mutex::default(),
            uplink: Mutex::default(),
            rules: RwLock::default(),
            traffic: Mutex::default(),
            down: AtomicBool::new(false),
            stopped: AtomicBool::new(false),
        });
        let proxy = Self { address: listener.local_addr().expect("its address"), shared: shared.clone() };
        std::thread::spawn(move || {
            let clients = listener.incoming().take_while(|_| !shared.stopped.load(Ordering::SeqCst));
            for client in clients.flatten() {
                let shared = shared.clone();
                std::thread::spawn(move || connection::serve(&shared, client));
            }
        });
        proxy
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.address)
    }

    /// `proxy.set_link(Link { latency_ms: 20, connection_down: 80_000_000, ..Link::default() })`.
    pub fn set_link(&self, link: Link) {
        *self.shared.link.lock() = link;
    }

    /// While down, every request is logged and reset, and transfers under way are cut.
    pub fn set_down(&self, down: bool) {
        self.shared.down.store(down, Ordering::SeqCst);
    }

    /// Asks `decide` about each request. Of all rules, the oldest that doesn't pass a request decides.
    pub fn rule(&self, decide: impl Fn(&Request) -> Action + Send + Sync + 'static) -> Rule {
        let rule = Rule::new(decide);
        self.shared.rules.write().push(rule.clone());
        rule
    }

    /// Applies `action` to every request that `matches`.
    pub fn on(&self, matches: impl Filter, action: impl Into<Action>) -> Rule {
        self.counted(matches, |_| true, action.into())
    }

    /// Applies `action` to the next `count` requests that match.
    pub fn first(&self, count: usize, matches: impl Filter, action: impl Into<Action>) -> Rule {
        self.counted(matches, move |nth| nth <= count, action.into())
    }

    /// Applies `action` to each `period`th request that matches.
    pub fn every(&self, period: usize, matches: impl Filter, action: impl Into<Action>) -> Rule {
        self.counted(matches, move |nth| nth.is_multiple_of(period), action.into())
    }

    /// Answers 503 to a request that would be more than the `limit`th in flight.
    pub fn throttle_above(&self, limit: usize) -> Rule {
        self.on(move |request| request.in_flight > limit, Reply::slow_down())
    }

    pub fn clear_rules(&self) {
        self.shared.rules.write().clear();
    }

    fn counted(
        &self,
        matches: impl Filter,
        picks: impl Fn(usize) -> bool + Send + Sync + 'static,
        action: Action,
    ) -> Rule {
        let seen = AtomicUsize::new(0);
        self.rule(move |request| {
            let picked = matches(request) && picks(seen.fetch_add(1, Ordering::SeqCst) + 1);
            if picked { action.clone() } else { Action::Pass }
        })
    }
}

/// A closure that picks requests: `|r| r.kind == Kind::Get && r.key == "data/a"`.
pub trait Filter: Fn(&Request) -> bool + Send + Sync + 'static {}

impl<F: Fn(&Request) -> bool + Send + Sync + 'static> Filter for F {}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.shared.stopped.store(true, Ordering::SeqCst);
        self.set_down(true);
        // Wakes the listener, so that it sees the flag.
        let _ = TcpStream::connect(self.address);
    }
}
