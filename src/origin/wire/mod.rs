//! GETs and small PUTs over HTTP/1.1 connections of our own. The asking task reads a reply straight into its block.
//!
//! A general client spends a task, two channels and several header maps on each request, and copies each byte once
//! more. This one sends no long body and goes through no proxy; every other request is the general client's.

mod dial;
mod host;
mod response;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use http::Uri;
use hyper_util::client::proxy::matcher::Matcher;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use self::dial::Dialer;
pub use self::dial::{Authorities, CONNECT_TIMEOUT, InTurn};
pub use self::host::{Host, IDLE_TIMEOUT, UPLOAD_IDLE_TIMEOUT};
pub use self::response::{Incoming, Response};

pub const MOST_REDIRECTS: usize = 3;
/// A body is sent whole before any reply is read, so the sockets' buffers must hold it even if the server reads none.
pub const MOST_BODY_BYTES: usize = 64 << 10;

/// Why there is no response, in the words of the innermost cause.
#[derive(Debug)]
pub enum Failure {
    Connect(String),
    Untrusted(String),
    Broken(String),
}

/// A GET or a PUT, less its host.
pub struct Request<'a> {
    /// The path and the query, encoded.
    pub target: String,
    /// Whole lines.
    headers: String,
    body: Option<&'a [u8]>,
}

impl<'a> Request<'a> {
    /// With a `body`, it is a PUT.
    pub fn new(target: String, body: Option<&'a [u8]>) -> Self {
        let mut headers = String::with_capacity(512);
        headers.extend(body.map(|body| format!("content-length: {}\r\n", body.len())));
        Self { target, headers, body }
    }

    pub fn method(&self) -> &'static str {
        if self.body.is_some() { "PUT" } else { "GET" }
    }

    /// Fails for a value that would end its line.
    pub fn header(&mut self, name: &str, parts: &[&str]) -> Result<(), String> {
        // With no early exit, this is checked many bytes at a time.
        let is_odd = |found, byte: u8| found | (byte.is_ascii_control() & (byte != b'\t'));
        if parts.iter().any(|part| part.bytes().fold(false, is_odd)) {
            return Err(format!("the header {name} would hold a control character"));
        }
        self.headers.extend([name, ": "].iter().chain(parts).chain(&["\r\n"]).copied());
        Ok(())
    }

    #[cfg(test)]
    pub fn headers(&self) -> impl Iterator<Item = (&str, &str)> {
        self.headers.lines().filter_map(|line| line.split_once(": "))
    }
}

/// One store's connections, by host.
pub struct Wire {
    dialer: Arc<Dialer>,
    /// Absent where no proxy applies to any host.
    proxies: Option<Matcher>,
    most_idle: usize,
    hosts: Mutex<FxHashMap<(String, bool), Arc<Host>>>,
}

impl Wire {
    pub fn new(authorities: Authorities, uses_proxies: bool, most_idle: usize) -> Self {
        let (dialer, proxies) = (Arc::new(Dialer::new(authorities)), uses_proxies.then(Matcher::from_env));
        Self { dialer, proxies, most_idle, hosts: Mutex::default() }
    }

    /// `None` for one that lies beyond a proxy. Uploads have connections of their own.
    pub fn host(&self, url: &Uri, is_upload: bool) -> Option<Arc<Host>> {
        if self.proxies.as_ref().is_some_and(|proxies| proxies.intercept(url).is_some()) {
            return None;
        }
        let (name, mut hosts) =
            ((format!("{}://{}", url.scheme()?, url.authority()?), is_upload), self.hosts.lock());
        if !hosts.contains_key(&name) {
            // One with an idle connection is held by its sweeper.
            hosts.retain(|_, host| Arc::strong_count(host) > 1);
            let idle_timeout = if is_upload { UPLOAD_IDLE_TIMEOUT } else { IDLE_TIMEOUT };
            hosts.insert(name.clone(), Host::new(url, self.dialer.clone(), self.most_idle, idle_timeout)?);
        }
        hosts.get(&name).cloned()
    }
}

/// Where a response sends us, as a gateway such as AIStore's names the node that holds the object.
pub fn redirect(status: u16, location: Option<&str>, is_secure: bool) -> Option<Uri> {
    let location: Uri = location.filter(|_| matches!(status, 301 | 302 | 307 | 308))?.parse().ok()?;
    // The request may carry a session token, which must not leave TLS.
    let is_allowed = match location.scheme_str()? {
        "https" => true,
        "http" => !is_secure,
        _ => false,
    };
    is_allowed.then_some(location)
}

/// The innermost error says what happened; the wrappers around it say only where.
pub fn root_cause(error: &(dyn std::error::Error + 'static)) -> String {
    let innermost = std::iter::successors(Some(error), |&error| error.source()).last();
    printable(&innermost.unwrap_or(error).to_string())
}

/// The store's own words go into logs and onto terminals.
pub fn printable(text: &str) -> String {
    text.chars().take(300).map(|c| if c.is_control() { ' ' } else { c }).collect()
}
