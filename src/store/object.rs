//! Names for objects and their versions.

/// Names and bookkeeping that warmfs keeps under a prefix. Hidden from the tree at any depth.
pub const HIDDEN_DIR: &str = ".warmfs";

/// A symlink `a` is the object `a` plus this suffix, whose body is the target.
pub const SYMLINK_SUFFIX: &str = ".warmfs-symlink";

/// One version of one object. Every byte read belongs to exactly one of these.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ObjectRef {
    /// The whole key, prefix included.
    pub key: String,
    pub size: u64,
    /// Without quotes. Absent only where a manifest gives none.
    pub etag: Option<String>,
    pub version_id: Option<String>,
    /// From a manifest. Where present it names the version, in place of the ETag.
    pub sha256: Option<[u8; 32]>,
}
