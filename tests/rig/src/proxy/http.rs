//! As much HTTP/1.1 framing as S3 clients and servers use.

use std::io::{self, BufRead, Read};

/// Header names are kept as sent and matched in any letter case.
#[derive(Clone, Debug, Default)]
pub struct Headers(Vec<(String, String)>);

impl Headers {
    pub fn get(&self, name: &str) -> Option<&str> {
        self.iter().find(|(own, _)| own.eq_ignore_ascii_case(name)).map(|(_, value)| value)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().map(|(name, value)| (name.as_str(), value.as_str()))
    }

    pub fn set(&mut self, name: &str, value: impl ToString) {
        self.remove(name);
        self.0.push((name.to_owned(), value.to_string()));
    }

    pub fn remove(&mut self, name: &str) {
        self.0.retain(|(own, _)| !own.eq_ignore_ascii_case(name));
    }

    pub(super) fn is_chunked(&self) -> bool {
        self.get("transfer-encoding").is_some_and(|coding| coding.contains("chunked"))
    }

    pub(super) fn content_length(&self) -> Option<usize> {
        self.get("content-length")?.parse().ok()
    }

    /// The whole head of a message that starts with `first_line`.
    pub(super) fn head(&self, first_line: &str) -> Vec<u8> {
        let mut head = format!("{first_line}\r\n");
        for (name, value) in self.iter() {
            head.extend([name, ": ", value, "\r\n"]);
        }
        head.push_str("\r\n");
        head.into_bytes()
    }

    /// Reads up to and including the empty line.
    pub(super) fn read(from: &mut impl BufRead) -> io::Result<Self> {
        let mut headers = Vec::new();
        while let Some((name, value)) = read_line(from)?.split_once(':') {
            headers.push((name.to_owned(), value.trim().to_owned()));
        }
        Ok(Self(headers))
    }
}

/// Without its line ending.
pub(super) fn read_line(from: &mut impl BufRead) -> io::Result<String> {
    let mut line = String::new();
    from.read_line(&mut line)?;
    if !line.ends_with('\n') {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    line.truncate(line.trim_end().len());
    Ok(line)
}

/// Reads a whole body, and undoes its chunked framing if it has any.
pub(super) fn read_body(from: &mut impl BufRead, headers: &Headers) -> io::Result<Vec<u8>> {
    let mut body = Vec::new();
    if !headers.is_chunked() {
        append(from, headers.content_length().unwrap_or(0), &mut body)?;
        return Ok(body);
    }
    loop {
        let line = read_line(from)?;
        let digits = line.split(';').next().unwrap_or_default();
        match usize::from_str_radix(digits, 16).map_err(io::Error::other)? {
            0 => return Headers::read(from).map(|_trailers| body),
            size => append(from, size, &mut body)?,
        }
        read_line(from)?;
    }
}

fn append(from: &mut impl Read, count: usize, body: &mut Vec<u8>) -> io::Result<()> {
    body.reserve(count);
    let read = from.take(count as u64).read_to_end(body)?;
    if read < count { Err(io::ErrorKind::UnexpectedEof.into()) } else { Ok(()) }
}

/// `body` in chunked framing.
pub(super) fn chunked(body: &[u8]) -> Vec<u8> {
    if body.is_empty() {
        return b"0\r\n\r\n".to_vec();
    }
    [format!("{:x}\r\n", body.len()).as_bytes(), body, b"\r\n0\r\n\r\n"].concat()
}
