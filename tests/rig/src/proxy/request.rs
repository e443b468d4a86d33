//! A path-style S3 request, as rules and the log see it.

use std::io::{self, BufRead};
use std::ops::Range;

use percent_encoding::percent_decode_str;

use super::http::{self, Headers};

/// Bodies up to this size are read before the rules run.
const VISIBLE_BODY_BYTES: usize = 64 * 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    /// Of an object.
    Get,
    /// Of an object.
    Head,
    List,
    /// A whole object in one request.
    Put,
    Copy,
    /// One object, or many with an empty `key`.
    Delete,
    CreateUpload,
    UploadPart,
    CopyPart,
    CompleteUpload,
    AbortUpload,
    /// HeadBucket, lists of uploads and parts, and the like.
    Other,
}

#[derive(Clone)]
pub struct Request {
    pub kind: Kind,
    pub method: String,
    /// Path and query, as sent.
    pub target: String,
    pub bucket: String,
    /// Decoded; empty for a request about the bucket.
    pub key: String,
    pub headers: Headers,
    /// `None` for a body above 64 KiB, which is streamed.
    pub body: Option<Vec<u8>>,
    /// How many requests were in flight when this one arrived, itself included.
    pub in_flight: usize,
}

fn decode(text: &str) -> String {
    percent_decode_str(text).decode_utf8_lossy().into_owned()
}

impl Request {
    pub(super) fn read_head(from: &mut impl BufRead) -> io::Result<Self> {
        let line = http::read_line(from)?;
        let [method, target, _version] = line.split(' ').collect::<Vec<_>>()[..] else {
            return Err(io::Error::other("not an HTTP request"));
        };
        let path = target.split('?').next().unwrap_or_default().trim_start_matches('/');
        let (bucket, key) = path.split_once('/').unwrap_or((path, ""));
        let mut request = Self {
            kind: Kind::Other,
            method: method.to_owned(),
            target: target.to_owned(),
            bucket: bucket.to_owned(),
            key: decode(key),
            headers: Headers::read(from)?,
            body: None,
            in_flight: 0,
        };
        request.kind = request.classify();
        Ok(request)
    }

    pub(super) fn read_small_body(&mut self, from: &mut impl BufRead) -> io::Result<()> {
        if self.body_bytes() <= VISIBLE_BODY_BYTES {
            self.body = Some(http::read_body(from, &self.headers)?);
        }
        Ok(())
    }

    fn classify(&self) -> Kind {
        let has = |name| self.query(name).is_some();
        let copies = self.header("x-amz-copy-source").is_some();
        match (self.method.as_str(), !self.key.is_empty(), has("uploadId")) {
            ("GET", false, _) if has("list-type") || has("prefix") && !has("uploads") => Kind::List,
            ("POST", false, _) if has("delete") => Kind::Delete,
            // A mount reads its probe back whenever the connection broke after a refusal, so the number varies.
            ("GET", true, false) if self.key.contains(".warmfs/probe-") => Kind::Other,
            ("GET", true, false) => Kind::Get,
            ("HEAD", true, _) => Kind::Head,
            ("PUT", true, false) if copies => Kind::Copy,
            ("PUT", true, false) => Kind::Put,
            ("PUT", true, true) if copies => Kind::CopyPart,
            ("PUT", true, true) => Kind::UploadPart,
            ("POST", true, false) if has("uploads") => Kind::CreateUpload,
            ("POST", true, true) => Kind::CompleteUpload,
            ("DELETE", true, false) => Kind::Delete,
            ("DELETE", true, true) => Kind::AbortUpload,
            _ => Kind::Other,
        }
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)
    }

    /// A decoded query parameter; empty if it has no value.
    pub fn query(&self, name: &str) -> Option<String> {
        let pairs = self.target.split_once('?')?.1.split('&');
        let mut pairs = pairs.map(|pair| pair.split_once('=').unwrap_or((pair, "")));
        pairs.find(|(own, _)| *own == name).map(|(_, value)| decode(value))
    }

    /// The `Range` header. One with no end runs to `u64::MAX`.
    pub fn range(&self) -> Option<Range<u64>> {
        let (first, last) = self.header("range")?.strip_prefix("bytes=")?.split_once('-')?;
        Some(first.parse().ok()?..last.parse().map_or(u64::MAX, |last: u64| last.saturating_add(1)))
    }

    /// The declared length of the body.
    pub fn body_bytes(&self) -> usize {
        self.headers.content_length().unwrap_or(0)
    }

    /// Whether success makes `key` appear: a PUT, a copy or a completed upload.
    pub fn stores(&self) -> bool {
        matches!(self.kind, Kind::Put | Kind::Copy | Kind::CompleteUpload)
    }

    /// Whether it is anything but a GET or HEAD.
    pub fn writes(&self) -> bool {
        !matches!(self.method.as_str(), "GET" | "HEAD")
    }

    /// Unsigned, and without the header or query parameter `name`.
    pub(super) fn without(&self, name: &str) -> Self {
        let mut request = self.clone();
        request.headers.remove("authorization");
        request.headers.remove(name);
        if let Some((path, query)) = self.target.split_once('?') {
            let kept: Vec<_> = query.split('&').filter(|pair| pair.split('=').next() != Some(name)).collect();
            request.target = format!("{path}?{}", kept.join("&"));
        }
        request
    }

    /// Unsigned, and without the slash that its key ends in.
    pub(super) fn without_slash(&self) -> Self {
        let mut request = self.clone();
        request.headers.remove("authorization");
        let (path, query) = self.target.split_at(self.target.find('?').unwrap_or(self.target.len()));
        request.target = format!("{}{query}", path.trim_end_matches('/'));
        request
    }
}

impl std::fmt::Debug for Request {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "{} {}", self.method, self.target)?;
        self.header("range").map_or(Ok(()), |range| write!(f, " {range}"))
    }
}
