//! Reading one response: its head, and then its body by whichever framing the head names.
//!
//! A connection is used again only after a body that was read to the end that its framing gave.

use std::io;
use std::mem::MaybeUninit;
use std::sync::Arc;
use std::time::Duration;

use httparse::Status;
use tokio::io::{AsyncBufReadExt, AsyncReadExt};

use super::Host;
use super::dial::Connection;

const MOST_HEADERS: usize = 200;
/// For a head, and for the text between two chunks.
const MOST_TEXT_BYTES: usize = 64 << 10;
/// How long the end of a body that nobody reads is awaited, for the sake of its connection.
const DRAIN_PATIENCE: Duration = Duration::from_secs(1);
const MOST_DRAINED_BYTES: usize = 4096;

pub struct Response {
    pub status: u16,
    headers: Vec<(&'static str, String)>,
    /// Absent where the head doesn't give it.
    pub length: Option<u64>,
    pub body: Incoming,
}

#[derive(Clone, Copy, PartialEq)]
enum Framing {
    Length(u64),
    /// Within a chunk, of which so much is left.
    Chunk(u64),
    /// Before a chunk's size, and before the line break that ends the chunk before it, if there was one.
    BetweenChunks,
    UntilClose,
}

pub struct Incoming {
    /// Absent once the body has ended.
    connection: Option<Box<Connection>>,
    /// Absent where the connection is not to be used again.
    host: Option<Arc<Host>>,
    framing: Framing,
    /// The start of a head, or of the text between chunks, that came in several pieces.
    text: Vec<u8>,
}

struct Head {
    status: u16,
    headers: Vec<(&'static str, String)>,
    framing: Framing,
    stays_open: bool,
}

type Parsed<T> = io::Result<Option<(usize, T)>>;

fn invalid(problem: impl ToString) -> io::Error {
    io::Error::other(format!("it isn't HTTP: {}", problem.to_string()))
}

fn parse_head(text: &[u8], wanted: &[&'static str]) -> Parsed<Head> {
    let (mut space, mut head) = ([MaybeUninit::uninit(); MOST_HEADERS], httparse::Response::new(&mut []));
    let parsed =
        httparse::ParserConfig::default().parse_response_with_uninit_headers(&mut head, text, &mut space);
    let Status::Complete(len) = parsed.map_err(invalid)? else { return Ok(None) };
    let (mut headers, mut length, mut is_chunked, mut stays_open) =
        (Vec::new(), None, false, head.version == Some(1));
    for header in head.headers {
        let (is, value) =
            (|name: &str| header.name.eq_ignore_ascii_case(name), || String::from_utf8_lossy(header.value));
        if is("content-length") {
            let stated: u64 = value().parse().map_err(|_| invalid("a length that is no number"))?;
            if length.replace(stated).is_some_and(|first| first != stated) {
                return Err(invalid("two lengths"));
            }
        } else if is("transfer-encoding") {
            is_chunked = value().eq_ignore_ascii_case("chunked");
            if !is_chunked && !value().eq_ignore_ascii_case("identity") {
                return Err(invalid("a transfer coding that was not asked for"));
            }
        } else if is("connection") {
            stays_open &= !value().split(',').any(|word| word.trim().eq_ignore_ascii_case("close"));
        } else if let Some(name) = wanted.iter().find(|name| is(name)) {
            headers.push((*name, value().into_owned()));
        }
    }
    let status = head.code.unwrap_or_default();
    let framing = match length {
        _ if matches!(status, 100..200 | 204 | 304) => Framing::Length(0),
        _ if is_chunked => Framing::BetweenChunks,
        Some(length) => Framing::Length(length),
        None => Framing::UntilClose,
    };
    Ok(Some((
        len,
        Head { status, headers, framing, stays_open: stays_open && framing != Framing::UntilClose },
    )))
}

/// The next chunk's size. After the last, whose size is 0, this also takes the trailer.
fn parse_chunk_size(text: &[u8]) -> Parsed<u64> {
    let Some(line) = text.strip_prefix(b"\r\n") else {
        return if b"\r\n".starts_with(text) {
            Ok(None)
        } else {
            Err(invalid("a chunk longer than its size"))
        };
    };
    let Status::Complete((len, size)) = httparse::parse_chunk_size(line).map_err(invalid)? else {
        return Ok(None);
    };
    if size > 0 {
        return Ok(Some((2 + len, size)));
    }
    Ok(
        match httparse::parse_headers(&line[len..], &mut [httparse::EMPTY_HEADER; MOST_HEADERS])
            .map_err(invalid)?
        {
            Status::Complete((trailer_len, _)) => Some((2 + len + trailer_len, 0)),
            Status::Partial => None,
        },
    )
}

/// Takes from the connection exactly the text that `parse` accepts, after `begun`. Cancel-safe.
async fn take<T>(
    connection: &mut Connection,
    begun: &mut Vec<u8>,
    parse: impl Fn(&[u8]) -> Parsed<T>,
) -> io::Result<T> {
    while begun.len() < MOST_TEXT_BYTES {
        let (known, arrived) = (begun.len(), connection.fill_buf().await?);
        if arrived.is_empty() {
            return Err(io::Error::other("connection closed before message completed"));
        }
        let text = match known {
            0 => arrived,
            _ => {
                begun.extend_from_slice(arrived);
                &begun[..]
            }
        };
        if let Some((len, value)) = parse(text)? {
            connection.consume(len.saturating_sub(known));
            begun.clear();
            return Ok(value);
        }
        let len = arrived.len();
        if known == 0 {
            begun.extend_from_slice(arrived);
        }
        connection.consume(len);
    }
    Err(invalid("a head without end"))
}

impl Response {
    /// The connection goes back to `host` afterwards, if there is one.
    pub(super) async fn receive(
        mut connection: Box<Connection>,
        host: Option<Arc<Host>>,
        wanted: &[&'static str],
    ) -> io::Result<Self> {
        let mut text = Vec::new();
        let Head { status, headers, framing, stays_open } = loop {
            let head = take(&mut connection, &mut text, |text| parse_head(text, wanted)).await?;
            if !matches!(head.status, 100 | 102..200) {
                break head;
            }
        };
        if framing == Framing::BetweenChunks {
            text.extend_from_slice(b"\r\n");
        }
        let mut body =
            Incoming { connection: Some(connection), host: host.filter(|_| stays_open), framing, text };
        body.advance(framing);
        let length = if let Framing::Length(length) = framing { Some(length) } else { None };
        Ok(Self { status, headers, length, body })
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.iter().find(|(it, _)| *it == name).map(|(_, value)| value.as_str())
    }

    pub fn take_header(&mut self, name: &str) -> Option<String> {
        let at = self.headers.iter().position(|(it, _)| *it == name)?;
        Some(self.headers.remove(at).1)
    }
}

impl Incoming {
    /// Returns 0 at the body's end. `into` is not empty. Cancel-safe.
    pub async fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        while let Some(connection) = &mut self.connection {
            let most = match self.framing {
                Framing::Length(left) | Framing::Chunk(left) => left.min(into.len() as u64) as usize,
                Framing::UntilClose => into.len(),
                Framing::BetweenChunks => {
                    let size = take(connection, &mut self.text, parse_chunk_size).await?;
                    self.advance(if size == 0 { Framing::Length(0) } else { Framing::Chunk(size) });
                    continue;
                }
            };
            let count = connection.read(&mut into[..most]).await?;
            self.advance(match self.framing {
                Framing::UntilClose | Framing::BetweenChunks => self.framing,
                _ if count == 0 => return Err(io::Error::other("the body ended early")),
                Framing::Length(left) => Framing::Length(left - count as u64),
                Framing::Chunk(left) if left == count as u64 => Framing::BetweenChunks,
                Framing::Chunk(left) => Framing::Chunk(left - count as u64),
            });
            return Ok(count);
        }
        Ok(0)
    }

    /// Whether the server has announced, or sent, more than was read.
    pub fn has_more(&self) -> bool {
        self.connection.as_ref().is_some_and(|connection| match self.framing {
            Framing::Length(_) | Framing::Chunk(_) => true,
            Framing::BetweenChunks => matches!(parse_chunk_size(connection.buffer()), Ok(Some((_, 1..)))),
            Framing::UntilClose => !connection.buffer().is_empty(),
        })
    }

    /// For a body that is not wanted and has little left: keeps its connection, if the end comes soon.
    pub fn discard(mut self) {
        if self.connection.is_some() && self.host.is_some() {
            tokio::spawn(tokio::time::timeout(DRAIN_PATIENCE, async move {
                let (mut rest, mut filled) = (vec![0; MOST_DRAINED_BYTES], 0);
                while filled < rest.len()
                    && let Ok(count @ 1..) = self.read(&mut rest[filled..]).await
                {
                    filled += count;
                }
            }));
        }
    }

    fn advance(&mut self, framing: Framing) {
        self.framing = framing;
        if framing == Framing::Length(0)
            && let (Some(connection), Some(host)) = (self.connection.take(), self.host.take())
        {
            host.give_back(connection);
        }
    }
}
