//! One entry of a manifest.

use serde::{Deserialize, Serialize};

use super::{Digest, Head, MANIFEST_NAME};
use crate::origin::{Attributes, HIDDEN_DIR};

/// S3's limit on a key.
const MAX_PATH_BYTES: usize = 1024;
const MAX_TAG_BYTES: usize = 1024;

/// One object of a revision.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct File {
    /// The key below the prefix. As in a listing, a symlink's ends in
    /// [`SYMLINK_SUFFIX`](crate::origin::SYMLINK_SUFFIX) and a directory marker's in `/`.
    pub path: String,
    pub size: u64,
    pub sha256: Digest,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub etag: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub version_id: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub chunks: Option<Chunks>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pack: Option<Place>,
    /// Boxed, since few have any.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub attributes: Option<Box<Attributes>>,
}

/// One hash for each `size` bytes of a file; the last chunk may be shorter.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Chunks {
    /// A power of two from 1 to 128 MiB.
    pub size: u64,
    pub sha256: Vec<Digest>,
}

/// Where a copy of a file's bytes begins in one of [`Head::packs`].
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Place {
    pub index: u32,
    pub offset: u64,
}

impl Chunks {
    const SIZES: std::ops::RangeInclusive<u64> = 1 << 20..=128 << 20;

    /// The chunk size that warmfs writes for a file, if it writes chunks.
    ///
    /// A checked read fetches whole chunks, so they start at one default block. They grow to 8 MiB
    /// to keep a file to 1,024 hashes, and beyond only to keep its entry within the limit on lines.
    pub(super) fn size_for(file_bytes: u64) -> Option<u64> {
        let size_for_count = |count| file_bytes.div_ceil(count).next_power_of_two();
        let size = size_for_count(1 << 10).clamp(1 << 20, 8 << 20).max(size_for_count(1 << 16));
        (file_bytes > size && Self::SIZES.contains(&size)).then_some(size)
    }
}

impl File {
    pub fn attributes(&self) -> Attributes {
        self.attributes.as_deref().copied().unwrap_or_default()
    }

    pub fn with(self, attributes: Attributes) -> Self {
        let is_worth_keeping = attributes != Attributes::default() && !self.is_directory();
        Self { attributes: is_worth_keeping.then(|| attributes.into()), ..self }
    }

    pub fn is_directory(&self) -> bool {
        self.path.ends_with('/')
    }

    /// Brings an entry as it was written into its one spelling, or says what is wrong with it.
    pub(super) fn settle(&mut self, head: &Head) -> Result<(), String> {
        self.path.drain(..self.path.len() - self.path.trim_start_matches("./").len());
        check_path(&self.path)
            .and_then(|()| settle_version(&mut self.etag, &mut self.version_id, head.is_copy))
            .and_then(|()| self.check_sizes(head))
            .map_err(|reason| format!("{:?} {reason}", self.path))
    }

    fn check_sizes(&self, head: &Head) -> Result<(), &'static str> {
        if i64::try_from(self.size).is_err() {
            return Err("is larger than a file can be");
        }
        if self.is_directory() && self.size != 0 {
            return Err("ends in / but is not empty");
        }
        if let Some(chunks) = &self.chunks {
            if !chunks.size.is_power_of_two() || !Chunks::SIZES.contains(&chunks.size) {
                return Err("has a chunk size that is not a power of two from 1 to 128 MiB");
            }
            if chunks.sha256.len() as u64 != self.size.div_ceil(chunks.size) {
                return Err("has the wrong number of chunk hashes for its size");
            }
        }
        if let Some(place) = self.pack {
            let pack = head.packs.get(place.index as usize).ok_or("names a pack that is not listed")?;
            if place.offset.checked_add(self.size).is_none_or(|end| end > pack.size) {
                return Err("lies outside its pack");
            }
        }
        Ok(())
    }
}

/// Whether a manifest may list `path`. The error reads on from the path.
pub fn check_path(path: &str) -> Result<(), &'static str> {
    if path.len() > MAX_PATH_BYTES {
        return Err("is longer than 1024 bytes");
    }
    if path.starts_with('/') {
        return Err("is an absolute path");
    }
    if path.contains('\0') {
        return Err("contains a NUL byte");
    }
    if path == MANIFEST_NAME {
        return Err("is the manifest itself");
    }
    path.strip_suffix('/').unwrap_or(path).split('/').try_for_each(|name| match name {
        ".." => Err("contains \"..\""),
        "" | "." => Err("contains an empty name or \".\""),
        HIDDEN_DIR => Err("uses the reserved name .warmfs"),
        _ if name.len() > 255 + crate::origin::SYMLINK_SUFFIX.len() => {
            Err("contains a name that is too long")
        }
        _ => Ok(()),
    })
}

/// Unquotes an ETag and drops what names no version. A copy of a revision has versions of its own,
/// so there only the hashes hold.
pub(super) fn settle_version(
    etag: &mut Option<String>,
    version_id: &mut Option<String>,
    is_copy: bool,
) -> Result<(), &'static str> {
    if let Some(quoted) = etag.as_mut().filter(|etag| etag.starts_with('"')) {
        *quoted = quoted.trim_matches('"').to_owned();
    }
    for tag in [etag, version_id] {
        tag.take_if(|tag| is_copy || tag.is_empty() || tag == "null");
        // These go into request headers.
        let sendable = |tag: &String| tag.len() <= MAX_TAG_BYTES && tag.bytes().all(|b| b.is_ascii_graphic());
        if !tag.as_ref().is_none_or(sendable) {
            return Err("has a malformed ETag or version id");
        }
    }
    Ok(())
}

/// Sorts entries by path, and refuses a path that is there twice.
pub(super) fn sort(files: &mut [File]) -> Result<(), String> {
    files.sort_unstable_by(|a, b| a.path.cmp(&b.path));
    match files.windows(2).find(|pair| pair[0].path == pair[1].path) {
        Some(pair) => Err(duplicate(&pair[0].path)),
        None => Ok(()),
    }
}

pub(super) fn duplicate(path: &str) -> String {
    format!("{path:?} is a duplicate: it is listed twice")
}
