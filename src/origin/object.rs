//! Names for objects and their versions.

use std::time::SystemTime;

use super::Attributes;

/// Names and bookkeeping that warmfs keeps under a prefix. Hidden from the tree at any depth.
pub const HIDDEN_DIR: &str = ".warmfs";

/// A symlink `a` is the object `a` plus this suffix, whose body is the target.
pub const SYMLINK_SUFFIX: &str = ".warmfs-symlink";

/// Hadoop marks a directory `a` with the empty object `a` plus this suffix.
pub const FOLDER_SUFFIX: &str = "_$folder$";

/// The type that a file gets from its name.
pub(super) fn content_type(key: &str) -> Option<String> {
    mime_guess::from_path(key).first_raw().filter(|_| !key.ends_with('/')).map(str::to_owned)
}

/// One version of one object. Every byte read belongs to exactly one of these.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct ObjectRef {
    /// The whole key, prefix included.
    pub key: String,
    pub size: u64,
    /// Without quotes. Absent only where a manifest gives none.
    pub etag: Option<String>,
    pub version_id: Option<String>,
    /// From a manifest or the origin. Where present it names the version, in place of the ETag.
    pub sha256: Option<[u8; 32]>,
}

impl ObjectRef {
    /// The version that a write's reply names.
    pub(super) fn written(key: &str, size: u64, etag: Option<&str>, version_id: Option<&str>) -> Self {
        Self {
            key: key.to_owned(),
            size,
            etag: etag.map(bare_etag).filter(|etag| !etag.is_empty()).map(str::to_owned),
            // "null" names whichever version was last written with versioning suspended.
            version_id: version_id.filter(|id| !matches!(*id, "" | "null")).map(str::to_owned),
            sha256: None,
        }
    }
}

/// One object as LIST or HEAD shows it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Listed {
    /// The whole key, decoded.
    pub key: String,
    pub size: u64,
    /// Without quotes. Empty where the store gives none.
    pub etag: String,
    pub modified: SystemTime,
    /// These two where the origin knows them.
    pub sha256: Option<[u8; 32]>,
    pub attributes: Attributes,
}

impl Listed {
    pub(super) fn new(
        key: String,
        size: u64,
        etag: Option<&str>,
        modified: Option<&aws_smithy_types::DateTime>,
    ) -> Self {
        let modified = modified.and_then(|time| SystemTime::try_from(*time).ok());
        Self {
            key,
            size,
            etag: bare_etag(etag.unwrap_or_default()).to_owned(),
            modified: modified.unwrap_or(SystemTime::UNIX_EPOCH),
            sha256: None,
            attributes: Attributes::default(),
        }
    }

    /// The version that was seen.
    pub fn object(&self) -> ObjectRef {
        ObjectRef { sha256: self.sha256, ..ObjectRef::written(&self.key, self.size, Some(&self.etag), None) }
    }
}

pub(super) fn bare_etag(etag: &str) -> &str {
    etag.trim_start_matches("W/").trim_matches('"')
}

pub(super) fn quoted_etag(etag: &str) -> String {
    ["\"", bare_etag(etag), "\""].concat()
}

#[derive(Clone, Debug, Default)]
pub struct ListRequest {
    pub prefix: String,
    /// Whether to fold keys at `/` into `prefixes`.
    pub delimiter: bool,
    pub start_after: Option<String>,
    /// The `next` of the page before. Keep the other fields as they were.
    pub token: Option<String>,
    /// `None` leaves it to the store, which mostly means 1,000.
    pub max_keys: Option<u32>,
}

impl ListRequest {
    /// For an origin that makes its own pages, and whose token is the last key of the page before.
    pub(super) fn after(&self) -> &str {
        self.token.as_ref().or(self.start_after.as_ref()).map_or("", |key| key)
    }

    pub(super) fn most_keys(&self) -> usize {
        self.max_keys.unwrap_or(1000).clamp(1, 1000) as usize
    }
}

/// In the store's order. A page may be short or empty: only `next == None` ends a listing.
#[derive(Clone, Debug, Default)]
pub struct ListPage {
    pub objects: Vec<Listed>,
    /// Whole prefixes, each ending in `/`.
    pub prefixes: Vec<String>,
    pub next: Option<String>,
}
