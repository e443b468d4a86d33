//! An archive's members as they are stored: zstd-compressed JSON lines, a [`Head`] and then each [`Member`] in the
//! archive's order. Nothing is filtered out, so the rules for what is shown can change without a new scan.

use std::io::{self, BufRead, BufReader, Read, Write};

use serde::{Deserialize, Serialize};

const FORMAT: u64 = 1;
/// Far more than a path and a link need, even with every character escaped.
const MOST_LINE_BYTES: u64 = 64 << 10;
pub const MOST_PATH_BYTES: usize = 4095;

#[derive(Serialize, Deserialize)]
struct Head {
    format: u64,
    /// The archive's.
    size: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Sort {
    #[default]
    File,
    Dir,
    Symlink,
    HardLink,
    /// A device, a sparse file, or a name that is too long or not UTF-8.
    Other,
}

#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Member {
    pub path: String,
    pub kind: Sort,
    pub size: u64,
    /// In seconds.
    pub mtime: u64,
    /// Of its bytes in a tar, and of its own header in a zip.
    pub offset: u64,
    /// The target of a link in a tar.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub link: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub zipped: Option<Zipped>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Zipped {
    pub method: Method,
    /// In the archive.
    pub bytes: u64,
    pub crc: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Method {
    Stored,
    Deflated,
    /// Encrypted, or compressed in another way.
    Other,
}

impl Method {
    /// In the order of their numbers in the index.
    pub const ALL: [Self; 3] = [Self::Stored, Self::Deflated, Self::Other];
}

pub struct Writer<W: Write>(io::BufWriter<zstd::Encoder<'static, W>>);

impl<W: Write> Writer<W> {
    pub fn new(to: W, size: u64) -> io::Result<Self> {
        let mut encoder = zstd::Encoder::new(to, 3)?;
        encoder.include_checksum(true)?;
        let mut writer = Self(io::BufWriter::new(encoder));
        writer.add(&Head { format: FORMAT, size }).map(|()| writer)
    }

    pub fn add(&mut self, line: &impl Serialize) -> io::Result<()> {
        serde_json::to_writer(&mut self.0, line)?;
        self.0.write_all(b"\n")
    }

    pub fn finish(self) -> io::Result<W> {
        self.0.into_inner().map_err(io::IntoInnerError::into_error)?.finish()
    }
}

/// Fails if the table is damaged, or is not of an archive of this size.
pub fn read(from: impl Read, size: u64) -> io::Result<impl Iterator<Item = io::Result<Member>>> {
    let (mut text, mut line) = (BufReader::new(zstd::Decoder::new(from)?), Vec::new());
    (&mut text).take(MOST_LINE_BYTES).read_until(b'\n', &mut line)?;
    let head: Head = serde_json::from_slice(&line)?;
    if (head.format, head.size) != (FORMAT, size) {
        return Err(io::Error::other("its table is of another format or archive"));
    }
    Ok(std::iter::from_fn(move || {
        line.clear();
        match (&mut text).take(MOST_LINE_BYTES).read_until(b'\n', &mut line) {
            Ok(0) => None,
            read => Some(read.and_then(|_| Ok(serde_json::from_slice(&line)?))),
        }
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn format_1_is_read_and_a_table_that_is_cut_short_is_not() {
        let stored =
            zstd::encode_all(&include_bytes!("../../../tests/fixtures/archive-1.jsonl")[..], 3).unwrap();
        let members: Vec<_> = read(&stored[..], 10240).unwrap().map(Result::unwrap).collect();
        let kinds = [Sort::Dir, Sort::File, Sort::Symlink, Sort::HardLink, Sort::Other, Sort::File];
        assert_eq!(Vec::from_iter(members.iter().map(|member| member.kind)), kinds);
        assert_eq!((members[1].offset, members[2].link.as_deref()), (1024, Some("a.txt")));
        assert_eq!(members[5].zipped, Some(Zipped { method: Method::Deflated, bytes: 7, crc: 907060870 }));
        assert!(read(&stored[..], 1).is_err());
        let cut = read(&stored[..stored.len() - 1], 10240);
        assert!(cut.and_then(|members| members.collect::<io::Result<Vec<_>>>()).is_err());
    }
}
