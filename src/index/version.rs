//! What names one version of an object, and its packed form.
//!
//! The detail of a record is a byte of flags, then the fields that they announce, in the flags' order.

use std::borrow::Cow;

use super::NodeId;
use super::archive::{Method, Zipped};
use super::record::nanos;
use crate::origin::{Attributes, Listed};

/// 16 bytes that stand for 32 hex digits. An `ETAG_TEXT` then holds what follows them, such as `-12`.
const ETAG_HEX: u8 = 1;
const ETAG_TEXT: u8 = 2;
const VERSION_ID: u8 = 4;
const SHA256: u8 = 8;
const PACK: u8 = 16;
const CHUNKS: u8 = 32;
const ZIPPED: u8 = 64;
/// The values that are present, and then a byte with a bit for each field. They come last, and are read from the end.
const ATTRIBUTES: u8 = 128;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Version<'a> {
    pub size: u64,
    pub mtime: u64,
    pub etag: Option<Cow<'a, str>>,
    /// For a symlink in a tar, its target.
    pub version_id: Option<&'a str>,
    pub sha256: Option<[u8; 32]>,
    /// The node of the pack or archive, and the file's offset in it.
    pub pack: Option<(NodeId, u64)>,
    /// The size of a chunk, and where in the arena the hashes are.
    pub chunks: Option<(u64, u64)>,
    pub zipped: Option<Zipped>,
    pub attributes: Attributes,
}

impl<'a> Version<'a> {
    pub fn of(listed: &'a Listed) -> Self {
        let etag = (!listed.etag.is_empty()).then_some(Cow::Borrowed(&*listed.etag));
        Self {
            size: listed.size,
            mtime: nanos(listed.modified),
            etag,
            sha256: listed.sha256,
            attributes: listed.attributes,
            ..Self::default()
        }
    }

    /// Whether it is in an archive. A file in a pack has a hash, and an object of its own.
    pub fn is_member(&self) -> bool {
        self.pack.is_some() && self.sha256.is_none()
    }

    /// A text of 64 KiB or more is cut short, but then the whole detail is too long for a record.
    pub fn encode_detail(&self, out: &mut Vec<u8>) {
        let flags_at = out.len();
        out.push(0);
        let mut put = |flag: u8, parts: &[&[u8]]| {
            out[flags_at] |= flag;
            parts.iter().for_each(|part| out.extend_from_slice(part));
        };
        let mut etag = self.etag.as_deref();
        if let Some((digest, rest)) = etag.and_then(split_hex) {
            put(ETAG_HEX, &[&digest]);
            etag = Some(rest).filter(|rest| !rest.is_empty());
        }
        for (flag, text) in [(ETAG_TEXT, etag), (VERSION_ID, self.version_id)] {
            if let Some(text) = text {
                put(flag, &[&(text.len() as u16).to_le_bytes(), text.as_bytes()]);
            }
        }
        if let Some(sha256) = &self.sha256 {
            put(SHA256, &[sha256]);
        }
        if let Some((pack, offset)) = self.pack {
            put(PACK, &[&pack.slot().to_le_bytes(), &offset.to_le_bytes()]);
        }
        if let Some((chunk_bytes, hashes_offset)) = self.chunks {
            put(CHUNKS, &[&chunk_bytes.to_le_bytes(), &hashes_offset.to_le_bytes()]);
        }
        if let Some(Zipped { method, bytes, crc }) = self.zipped {
            put(ZIPPED, &[&[method as u8], &bytes.to_le_bytes(), &crc.to_le_bytes()]);
        }
        if self.attributes != Attributes::default() {
            let values = self.attributes.values();
            values.iter().flatten().for_each(|value| put(ATTRIBUTES, &[&value.to_le_bytes()]));
            put(
                ATTRIBUTES,
                &[&[values.iter().rev().fold(0, |bits, value| bits << 1 | u8::from(value.is_some()))]],
            );
        }
    }

    /// HOT. Decodes nothing else.
    pub fn attributes_in(detail: &[u8]) -> Option<Attributes> {
        if detail.first()? & ATTRIBUTES == 0 {
            return Some(Attributes::default());
        }
        let (bits, rest) = detail.split_last()?;
        let mut fields = Fields(rest.get(rest.len().checked_sub(8 * bits.count_ones() as usize)?..)?);
        let value = |field| (bits >> field & 1 == 1).then(|| fields.take().map(i64::from_le_bytes))?;
        Some(Attributes::of_values(std::array::from_fn(value)))
    }

    pub fn decode(size: u64, mtime: u64, detail: &'a [u8]) -> Option<Self> {
        let mut fields = Fields(detail);
        let [flags] = fields.take()?;
        let mut version = Self { size, mtime, attributes: Self::attributes_in(detail)?, ..Self::default() };
        if flags & ETAG_HEX != 0 {
            version.etag = Some(hex::encode(fields.take::<16>()?).into());
        }
        if flags & ETAG_TEXT != 0 {
            version.etag = Some(version.etag.unwrap_or_default() + fields.text()?);
        }
        if flags & VERSION_ID != 0 {
            version.version_id = Some(fields.text()?);
        }
        if flags & SHA256 != 0 {
            version.sha256 = Some(fields.take()?);
        }
        if flags & PACK != 0 {
            version.pack = Some((NodeId::of_slot(u32::from_le_bytes(fields.take()?)), fields.number()?));
        }
        if flags & CHUNKS != 0 {
            version.chunks = Some((fields.number()?, fields.number()?));
        }
        if flags & ZIPPED != 0 {
            let method = *Method::ALL.get(usize::from(fields.take::<1>()?[0]))?;
            version.zipped =
                Some(Zipped { method, bytes: fields.number()?, crc: u32::from_le_bytes(fields.take()?) });
        }
        Some(version)
    }
}

/// Upper-case digits stay text: the ETag must go back to the store as it came.
fn split_hex(etag: &str) -> Option<([u8; 16], &str)> {
    let (digits, rest) = etag.split_at_checked(32)?;
    let mut digest = [0; 16];
    hex::decode_to_slice(digits, &mut digest).ok()?;
    (!digits.bytes().any(|digit| digit.is_ascii_uppercase())).then_some((digest, rest))
}

struct Fields<'a>(&'a [u8]);

impl<'a> Fields<'a> {
    fn take<const N: usize>(&mut self) -> Option<[u8; N]> {
        self.0.split_off(..N)?.try_into().ok()
    }

    fn number(&mut self) -> Option<u64> {
        self.take().map(u64::from_le_bytes)
    }

    fn text(&mut self) -> Option<&'a str> {
        let len = usize::from(u16::from_le_bytes(self.take()?));
        str::from_utf8(self.0.split_off(..len)?).ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_kind_of_etag_comes_back_as_it_went_in() {
        let md5 = "0123456789abcdef0123456789abcdef";
        for etag in [md5, &format!("{md5}-10000"), &md5.to_uppercase(), &md5[1..], "CKih16GjycICEAE=", "é"] {
            let version = Version {
                etag: Some(etag.into()),
                version_id: Some("v1"),
                sha256: Some([7; 32]),
                pack: Some((NodeId(9), 512)),
                chunks: Some((1 << 20, 64)),
                ..Version::default()
            };
            let mut detail = Vec::new();
            version.encode_detail(&mut detail);
            assert_eq!(Version::decode(0, 0, &detail), Some(version));
            assert_eq!(Version::decode(0, 0, &detail[..detail.len() - 1]), None);
        }
    }
}
