//! The resolved options of one mount or command. Fields carry the options' names.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use super::Patterns;

/// How to reach a store.
#[derive(Clone, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
#[serde(default)]
pub struct Connection {
    pub endpoint: Option<String>,
    pub region: Option<String>,
    pub profile: Option<String>,
    pub path_style: Option<bool>,
    pub anonymous: bool,
    pub requester_pays: bool,
    pub ca_bundle: Option<PathBuf>,
}

/// A size in bytes, or as a share of something that its user names.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub enum Amount {
    Bytes(u64),
    Fraction(f64),
}

impl Amount {
    pub fn of(self, whole_bytes: u64) -> u64 {
        match self {
            Self::Bytes(bytes) => bytes,
            Self::Fraction(share) => (whole_bytes as f64 * share) as u64,
        }
    }
}

macro_rules! choices {
    ($($name:ident { $($variant:ident),* })*) => {
        $(#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
        #[serde(rename_all = "snake_case")]
        pub enum $name { $($variant),* }

        /// As the option is written.
        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
                serde::Serialize::serialize(self, f)
            }
        })*
    };
}

choices! {
    Access { Ro, Rw, Overlay }
    Consistency { Snapshot, Ttl, Open }
    IndexMode { Fresh, Reuse }
    Prefetch { Auto, Off, All }
    Verify { Auto, Off, Require }
    Fsync { Local, Remote }
    Writers { One, Many }
    UploadChecksum { Auto, Crc32, Md5, Off }
    AttributeLevel { Basic, Full, Off }
    FastPath { Auto, NoOpen, Passthrough, Off }
}

#[derive(Clone, serde::Serialize, serde::Deserialize)]
#[serde(default = "Options::defaults")]
pub struct Options {
    pub access: Access,
    pub connection: Connection,
    /// Empty for `cache_dir=none`.
    #[serde(with = "super::change")]
    pub cache_dirs: Vec<PathBuf>,
    /// Over all drives together; a fraction is of free space plus what the cache holds.
    pub cache_size: Amount,
    /// Keeps this daemon's entries apart from those of other credentials. Only the CSI driver sets it.
    pub cache_scope: Option<String>,
    pub cache_high: f64,
    pub cache_low: f64,
    pub ram_cache: u64,
    pub block_size: u64,
    /// `None` follows the link.
    pub readahead: Option<u64>,
    pub consistency: Consistency,
    pub metadata_ttl: Duration,
    pub index: IndexMode,
    pub allow_pending: bool,
    /// The only manifest hash to mount, in lower-case hex.
    pub revision: Option<String>,
    pub archives: Patterns,
    pub prefetch: Prefetch,
    pub verify: Verify,
    #[serde(with = "super::change")]
    pub spool_dir: PathBuf,
    /// A fraction is of the drive.
    pub spool_size: Option<Amount>,
    pub fsync: Fsync,
    pub commit_markers: Patterns,
    pub commit_pointers: Patterns,
    pub live_files: Patterns,
    /// How often an open or often rewritten live file is uploaded.
    pub live_interval: Duration,
    pub checkpoint_dirs: Patterns,
    pub keep_local: usize,
    /// `None` adapts.
    pub max_requests: Option<usize>,
    /// Bytes a second.
    pub read_limit: Option<u64>,
    pub upload_limit: Option<u64>,
    pub timeout: Duration,
    /// Whether a slow read is sent a second time.
    pub hedge: bool,
    /// The largest object that one request copies.
    pub copy_limit: u64,
    pub attributes: AttributeLevel,
    /// A URL that may hold a password.
    pub shared_cache: Option<String>,
    /// For `shared_cache=s3://`: `shared_endpoint`, `shared_region`, `shared_profile` and so on.
    pub shared_connection: Connection,
    /// Whether finished uploads are also written to the shared tier.
    pub shared_write: bool,
    /// For `shared_cache=file://`.
    pub shared_size: u64,
    pub writers: Writers,
    pub storage_class: Option<String>,
    pub sse: Option<String>,
    pub sse_kms_key: Option<String>,
    pub upload_checksum: UploadChecksum,
    pub uid: u32,
    pub gid: u32,
    pub file_mode: u16,
    pub dir_mode: u16,
    pub allow_other: bool,
    pub fast_path: FastPath,
    /// Whether a dead server is replaced.
    pub restart: bool,
    pub metrics: Option<SocketAddr>,
    #[serde(with = "super::change")]
    pub log_level: tracing::Level,
    #[serde(with = "super::change")]
    pub log_file: Option<PathBuf>,
    /// Generic mount flags that the kernel should see, such as `noexec`.
    pub kernel_flags: Vec<String>,
    /// Whether `_netdev` was given: the network may not be up yet.
    pub netdev: bool,
}

/// Leaves out most fields, and above all `shared_cache` with its password.
impl std::fmt::Debug for Options {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.debug_struct("Options")
            .field("access", &self.access)
            .field("connection", &self.connection)
            .field("cache_dirs", &self.cache_dirs)
            .field("spool_dir", &self.spool_dir)
            .finish_non_exhaustive()
    }
}

impl Options {
    /// What stands for an origin's `identity` in the keys of every cache and saved index.
    pub fn cache_name(&self, identity: &str) -> String {
        self.cache_scope.as_ref().map_or(identity.into(), |scope| format!("{scope} {identity}"))
    }

    /// Placeholders. The defaults are in the table, which is applied over these.
    pub(super) fn blank() -> Self {
        Self {
            access: Access::Ro,
            connection: Connection::default(),
            cache_dirs: Vec::new(),
            cache_size: Amount::Bytes(0),
            cache_scope: None,
            cache_high: 0.0,
            cache_low: 0.0,
            ram_cache: 0,
            block_size: 0,
            readahead: None,
            consistency: Consistency::Snapshot,
            metadata_ttl: Duration::ZERO,
            index: IndexMode::Fresh,
            allow_pending: false,
            revision: None,
            archives: Patterns::default(),
            prefetch: Prefetch::Auto,
            verify: Verify::Auto,
            spool_dir: PathBuf::default(),
            spool_size: None,
            fsync: Fsync::Local,
            commit_markers: Patterns::default(),
            commit_pointers: Patterns::default(),
            live_files: Patterns::default(),
            live_interval: Duration::ZERO,
            checkpoint_dirs: Patterns::default(),
            keep_local: 0,
            max_requests: None,
            read_limit: None,
            upload_limit: None,
            timeout: Duration::ZERO,
            hedge: false,
            copy_limit: 0,
            attributes: AttributeLevel::Off,
            shared_cache: None,
            shared_connection: Connection::default(),
            shared_write: false,
            shared_size: 0,
            writers: Writers::One,
            storage_class: None,
            sse: None,
            sse_kms_key: None,
            upload_checksum: UploadChecksum::Auto,
            uid: 0,
            gid: 0,
            file_mode: 0,
            dir_mode: 0,
            allow_other: false,
            fast_path: FastPath::Auto,
            restart: false,
            metrics: None,
            log_level: tracing::Level::WARN,
            log_file: None,
            kernel_flags: Vec::new(),
            netdev: false,
        }
    }
}
