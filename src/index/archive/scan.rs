//! Finding the members of a tar, by one pass, or of a zip, from its tail. All of it blocks.

use std::cell::Cell;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::time::UNIX_EPOCH;

use bytes::Bytes;
use tar::EntryType;
use zip::CompressionMethod;
use zip::unstable::read::ZipIterable;

use super::table::{MOST_PATH_BYTES, Member, Method, Sort, Writer, Zipped};

pub const MOST_MEMBERS: u64 = 50_000_000;
/// Of long names and pax records, which the tar crate holds in memory.
const MOST_HEADER_BYTES: u64 = 4 << 20;
const COMPRESSIONS: [(&str, &[u8]); 5] = [
    ("gzip", b"\x1f\x8b"),
    ("bzip2", b"BZh"),
    ("xz", b"\xfd7zXZ"),
    ("zstd", b"\x28\xb5\x2f\xfd"),
    ("lz4", b"\x04\x22\x4d\x18"),
];

/// Writes the table of the archive called `name`. `bytes_at` gives at least one byte from an offset before the end.
pub fn scan<W: Write>(
    name: &str,
    size: u64,
    bytes_at: impl FnMut(u64) -> io::Result<Bytes>,
    to: W,
) -> io::Result<W> {
    let allowance = Cell::new(u64::MAX);
    let mut archive =
        Window { bytes_at, size, position: 0, start: 0, bytes: Bytes::new(), allowance: &allowance };
    let (mut table, mut count) = (Writer::new(to, size)?, 0);
    let add = |member: Member| {
        count += 1;
        if count > MOST_MEMBERS {
            return Err(io::Error::other(format!("it has more than {MOST_MEMBERS} members")));
        }
        let is_long = member.path.len().max(member.link.as_ref().map_or(0, String::len)) > MOST_PATH_BYTES;
        table.add(&if is_long { Member { kind: Sort::Other, ..Member::default() } } else { member })
    };
    let mut first = Vec::new();
    if !is_zip(name) {
        (&mut archive).take(512).read_to_end(&mut first)?;
        archive.rewind()?;
    }
    // A tar begins with a name, which may look like anything.
    let is_tar = first.get(257..262) == Some(b"ustar");
    match COMPRESSIONS.iter().find(|(_, magic)| !is_tar && first.starts_with(magic)) {
        Some((how, _)) => Err(io::Error::other(format!(
            "it is compressed with {how}, so no member can be read without all before it; decompress it to a plain \
             .tar, or repack it as a .zip"
        ))),
        None if is_zip(name) || !is_tar && first.starts_with(b"PK") => scan_zip(archive, add),
        None => scan_tar(archive, &allowance, add),
    }?;
    table.finish()
}

pub fn is_zip(name: &str) -> bool {
    name.to_ascii_lowercase().ends_with(".zip")
}

fn scan_tar(
    archive: impl Read + Seek,
    allowance: &Cell<u64>,
    mut add: impl FnMut(Member) -> io::Result<()>,
) -> io::Result<()> {
    allowance.set(MOST_HEADER_BYTES);
    for entry in tar::Archive::new(archive).entries_with_seek()? {
        let mut entry = entry?;
        let kind = match entry.header().entry_type() {
            EntryType::XGlobalHeader => continue,
            _ if is_sparse(&mut entry)? => Sort::Other,
            EntryType::Regular | EntryType::Continuous if entry.path_bytes().ends_with(b"/") => Sort::Dir,
            EntryType::Regular | EntryType::Continuous => Sort::File,
            EntryType::Directory => Sort::Dir,
            EntryType::Symlink => Sort::Symlink,
            EntryType::Link => Sort::HardLink,
            _ => Sort::Other,
        };
        let text = |bytes: std::borrow::Cow<[u8]>| String::from_utf8(bytes.into());
        let is_link = matches!(kind, Sort::Symlink | Sort::HardLink);
        add(
            match (
                text(entry.path_bytes()),
                entry.link_name_bytes().filter(|_| is_link).map(text).transpose(),
            ) {
                (Ok(path), Ok(link)) if kind != Sort::Other => {
                    let (size, mtime, offset) =
                        (entry.size(), entry.header().mtime().unwrap_or(0), entry.raw_file_position());
                    Member { path, kind, size, mtime, offset, link, zipped: None }
                }
                _ => Member { kind: Sort::Other, ..Member::default() },
            },
        )?;
        allowance.set(MOST_HEADER_BYTES);
    }
    Ok(())
}

/// In pax, such a member looks like a file, and holds a map beside its bytes.
fn is_sparse(entry: &mut tar::Entry<impl Read>) -> io::Result<bool> {
    if entry.header().entry_type() != EntryType::Regular {
        return Ok(false);
    }
    Ok(entry
        .pax_extensions()?
        .into_iter()
        .flatten()
        .flatten()
        .any(|record| record.key_bytes().starts_with(b"GNU.sparse.")))
}

fn scan_zip(archive: impl Read + Seek, mut add: impl FnMut(Member) -> io::Result<()>) -> io::Result<()> {
    let mut zip = ZipIterable::try_new(archive, zip::read::Config::default())?;
    if zip.len() as u64 > MOST_MEMBERS {
        return Err(io::Error::other(format!("it has more than {MOST_MEMBERS} members")));
    }
    for entry in zip.files()? {
        let entry = entry?;
        let method = match entry.compression() {
            _ if entry.encrypted() => Method::Other,
            CompressionMethod::STORE => Method::Stored,
            CompressionMethod::DEFLATE => Method::Deflated,
            _ => Method::Other,
        };
        // Many programs write UTF-8 without saying so.
        let path = str::from_utf8(entry.name_raw()).map(Into::into).or_else(|_| entry.name());
        add(Member {
            kind: match () {
                () if path.is_err() => Sort::Other,
                () if entry.is_dir() => Sort::Dir,
                () if entry.is_symlink() => Sort::Symlink,
                () => Sort::File,
            },
            path: path.unwrap_or_default().into(),
            size: entry.size(),
            mtime: entry.last_modified().and_then(seconds).unwrap_or(0),
            offset: entry.header_start(),
            link: None,
            zipped: Some(Zipped { method, bytes: entry.compressed_size(), crc: entry.crc32() }),
        })?;
    }
    Ok(())
}

/// A zip has no time zone, and every node must show the same time.
fn seconds(at: zip::DateTime) -> Option<u64> {
    let text = format!(
        "{:04}-{:02}-{:02} {:02}:{:02}:{:02}",
        at.year(),
        at.month(),
        at.day(),
        at.hour(),
        at.minute(),
        at.second()
    );
    Some(humantime::parse_rfc3339_weak(&text).ok()?.duration_since(UNIX_EPOCH).ok()?.as_secs())
}

/// The archive as a file, of which the last piece that was asked for is held.
struct Window<'a, F> {
    bytes_at: F,
    size: u64,
    position: u64,
    start: u64,
    bytes: Bytes,
    /// How much more may be read.
    allowance: &'a Cell<u64>,
}

impl<F: FnMut(u64) -> io::Result<Bytes>> Read for Window<'_, F> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        if self.position >= self.size {
            return Ok(0);
        }
        if !(self.start..self.start + self.bytes.len() as u64).contains(&self.position) {
            (self.bytes, self.start) = ((self.bytes_at)(self.position)?, self.position);
        }
        let count = (&self.bytes[(self.position - self.start) as usize..]).read(into)?;
        let left = self.allowance.get().checked_sub(count as u64);
        self.allowance.set(left.ok_or_else(|| io::Error::other("a member's header is longer than 4 MiB"))?);
        self.position += count as u64;
        Ok(count)
    }
}

impl<F> Seek for Window<'_, F> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let position = match to {
            SeekFrom::Start(offset) => Some(offset),
            SeekFrom::End(step) => self.size.checked_add_signed(step),
            SeekFrom::Current(step) => self.position.checked_add_signed(step),
        };
        self.position = position.ok_or_else(|| io::Error::other("it points outside itself"))?;
        Ok(self.position)
    }
}
