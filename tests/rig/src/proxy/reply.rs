//! Replies that a rule makes up, or takes from the store and edits.

use super::http::Headers;
use super::request::Request;

/// `Content-Length` is that of `body` unless a header gives it.
#[derive(Clone, Debug)]
pub struct Reply {
    pub status: u16,
    pub headers: Headers,
    pub body: Vec<u8>,
}

impl Reply {
    pub fn new(status: u16, body: impl Into<Vec<u8>>) -> Self {
        Self { status, headers: Headers::default(), body: body.into() }
    }

    /// An S3 error, such as `(403, "AccessDenied")` or `(400, "ExpiredToken")`.
    pub fn error(status: u16, code: &str) -> Self {
        Self::new(status, format!("<Error><Code>{code}</Code><Message>{code} (injected)</Message></Error>"))
    }

    pub fn slow_down() -> Self {
        Self::error(503, "SlowDown")
    }

    /// What a store that holds `bytes` answers to a GET or HEAD, ranged or not. Its ETag is the one
    /// that [`listing`](Self::listing) shows.
    pub fn object(request: &Request, bytes: &[u8]) -> Self {
        let size = bytes.len() as u64;
        let reply = match request.range().map(|range| (range.start, range.end.min(size))) {
            None => Self::new(200, bytes),
            Some((start, end)) if start >= end => return Self::error(416, "InvalidRange"),
            Some((start, end)) => Self::new(206, &bytes[start as usize..end as usize])
                .header("content-range", format!("bytes {start}-{}/{size}", end - 1)),
        };
        reply
            .header("etag", super::listing::etag(&request.key, size))
            .header("last-modified", "Thu, 01 Jan 2026 00:00:00 GMT")
    }

    pub fn header(mut self, name: &str, value: impl ToString) -> Self {
        self.headers.set(name, value);
        self
    }

    /// Replaces text in the body.
    pub fn replace(&mut self, from: &str, to: &str) {
        self.body = String::from_utf8_lossy(&self.body).replace(from, to).into_bytes();
    }

    pub(super) fn head(&self) -> Vec<u8> {
        self.headers.head(&format!("HTTP/1.1 {} Proxied", self.status))
    }
}
