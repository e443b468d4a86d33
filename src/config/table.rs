//! The table of options. Parsing, defaults, `--help`, the docs and the nearest-name hint read it.

use super::Access;
use super::resolve::Resolving;
use super::values::{self, choice, patterns, switch, unless};

pub(super) struct Opt {
    pub name: &'static str,
    /// What the value looks like. Empty for a switch, which may be given bare.
    pub value: &'static str,
    pub default: Unset,
    pub help: &'static str,
    pub set: fn(&mut Resolving, &str) -> Result<(), String>,
}

/// What holds when an option isn't given.
pub(super) enum Unset {
    /// This text, read like any other value.
    Is(&'static str),
    /// Something that depends on the machine or on other options, in words.
    Means(&'static str),
}
use Unset::{Is, Means};

pub(super) struct Section {
    pub title: &'static str,
    /// Whether these are shared by all of a daemon's mounts.
    pub daemon_wide: bool,
    pub options: &'static [Opt],
}

/// Options whose value may hold a password.
const SECRETS: [&str; 2] = ["shared_cache", "shared_password"];

impl Opt {
    pub fn is_secret(&self) -> bool {
        SECRETS.contains(&self.name)
    }

    pub fn is_daemon_wide(&self) -> bool {
        let holds_this = |section: &Section| section.options.iter().any(|opt| opt.name == self.name);
        SECTIONS.iter().any(|section| section.daemon_wide && holds_this(section))
    }
}

pub(super) fn all() -> impl Iterator<Item = &'static Opt> {
    SECTIONS.iter().flat_map(|section| section.options)
}

pub(super) fn variable(name: &str) -> String {
    format!("WARMFS_{}", name.to_ascii_uppercase())
}

/// The `WARMFS_*` environment variables that may hold a password.
pub fn secret_variables() -> impl Iterator<Item = String> {
    SECRETS.into_iter().map(variable)
}

/// A row: name, value, default, the field that it sets with how the text is read, and help.
macro_rules! opt {
    ($name:literal, $value:literal, $default:expr, $($field:ident).+ = |$resolving:pat_param, $text:ident| $parse:expr,
     $help:literal) => {
        Opt {
            name: $name,
            value: $value,
            default: $default,
            help: $help,
            set: |resolving, $text| {
                let $resolving = &*resolving;
                let parsed: Result<_, String> = $parse;
                resolving.$($field).+ = parsed?;
                Ok(())
            },
        }
    };
}

pub(super) static SECTIONS: &[Section] = &[
    Section { title: "Access", daemon_wide: false, options: ACCESS },
    Section { title: "Store", daemon_wide: false, options: STORE },
    Section { title: "Reading", daemon_wide: false, options: READING },
    Section { title: "Writing", daemon_wide: false, options: WRITING },
    Section { title: "Cache", daemon_wide: true, options: CACHE },
    Section { title: "Shared cache", daemon_wide: true, options: SHARED },
    Section { title: "Daemon", daemon_wide: true, options: DAEMON },
    Section { title: "Monitoring", daemon_wide: true, options: MONITORING },
];

const ACCESS: &[Opt] = &[
    opt! { "ro", "", Is("on"), options.access = |resolving, text| resolving.access(Access::Ro, switch(text)?),
    "Mount read-only." },
    opt! { "rw", "", Is("off"), options.access = |resolving, text| resolving.access(Access::Rw, switch(text)?),
    "Take writes and upload them." },
    opt! { "overlay", "", Is("off"), options.access = |resolving, text| resolving.access(Access::Overlay, switch(text)?),
    "Take writes but keep them on this node, for loaders that put caches beside the data." },
    opt! { "uid", "USER", Means("the caller"), options.uid = |_, text| values::user(text),
    "The owner of every file, by number or name." },
    opt! { "gid", "GROUP", Means("the caller's"), options.gid = |_, text| values::group(text),
    "The group of every file, by number or name." },
    opt! { "file_mode", "MODE", Is("0644"), options.file_mode = |_, text| values::mode(text),
    "Permissions of files, in octal." },
    opt! { "dir_mode", "MODE", Is("0755"), options.dir_mode = |_, text| values::mode(text),
    "Permissions of directories, in octal." },
    opt! { "attributes", "basic|full|off", Is("basic"), options.attributes = |_, text| choice(text),
    "What is stored and shown beside the bytes. `basic`: the execute bit, and mtimes that a program has set. \
    `full`: modes and owners too." },
    opt! { "allow_other", "", Is("off"), options.allow_other = |_, text| switch(text),
    "Let other users in. The kernel checks their permissions." },
    opt! { "fast_path", "auto|no_open|passthrough|off", Is("auto"), options.fast_path = |_, text| choice(text),
    "How the kernel avoids asking the daemon. `no_open` suits small files and needs a read-only snapshot; \
    `passthrough` suits large files and writes, and needs root." },
];

const STORE: &[Opt] = &[
    opt! { "endpoint", "URL", Means("AWS chain"),
    options.connection.endpoint = |_, text| values::endpoint(text).map(Some),
    "The address of a store other than AWS." },
    opt! { "region", "NAME", Means("AWS chain"), options.connection.region = |_, text| values::token(text).map(Some),
    "The bucket's region." },
    opt! { "profile", "NAME", Means("AWS chain"), options.connection.profile = |_, text| Ok(Some(text.into())),
    "A profile in the AWS configuration files." },
    opt! { "path_style", "", Means("on with an endpoint"),
    options.connection.path_style = |_, text| switch(text).map(Some),
    "Put the bucket in the URL's path rather than in its host name." },
    opt! { "anonymous", "", Is("off"), options.connection.anonymous = |_, text| switch(text),
    "Send no credentials, for public buckets." },
    opt! { "requester_pays", "", Is("off"), options.connection.requester_pays = |_, text| switch(text),
    "Accept the charges of a Requester Pays bucket." },
    opt! { "ca_bundle", "FILE", Means("AWS chain"),
    options.connection.ca_bundle = |resolving, text| resolving.path(text).map(Some),
    "PEM certificates to trust." },
    opt! { "max_requests", "N", Is("adaptive"),
    options.max_requests = |_, text| unless("adaptive", text, |text| values::count(text, 1..=4096)),
    "Requests in flight. `adaptive` follows the link and throttling." },
    opt! { "read_limit", "RATE", Is("none"), options.read_limit = |_, text| unless("none", text, values::rate),
    "Bytes a second read from the store." },
    opt! { "upload_limit", "RATE", Is("none"), options.upload_limit = |_, text| unless("none", text, values::rate),
    "Bytes a second sent to the store." },
    opt! { "timeout", "DURATION", Is("2m"), options.timeout = |_, text| values::interval(text),
    "How long a request is retried before a read fails with `EIO`." },
    opt! { "hedge", "on|off", Is("on"), options.hedge = |_, text| switch(text),
    "Send a read again when it is much slower than others. `off` saves those requests." },
    opt! { "copy_limit", "SIZE", Is("5000000000"), options.copy_limit = |_, text| values::size(text),
    "The largest object that the store copies in one request. Larger ones are copied in parts." },
];

const READING: &[Opt] = &[
    opt! { "consistency", "snapshot|ttl|open", Means("ttl for rw, else snapshot"),
    consistency = |_, text| choice(text).map(Some),
    "How long an answer about names and sizes holds: until `refresh`, for `metadata_ttl`, or until the \
    next open." },
    opt! { "metadata_ttl", "DURATION", Is("5s"), options.metadata_ttl = |_, text| values::duration(text),
    "How long `consistency=ttl` trusts a listing." },
    opt! { "index", "fresh|reuse", Is("fresh"), options.index = |_, text| choice(text),
    "`reuse` trusts the last listing of a prefix that has no manifest." },
    opt! { "allow_pending", "", Is("off"), options.allow_pending = |_, text| switch(text),
    "Mount a revision whose manifest isn't complete." },
    opt! { "revision", "SHA256", Means("any"), options.revision = |_, text| values::sha256(text).map(Some),
    "Mount only the complete revision whose manifest has this hash." },
    opt! { "archives", "PATTERNS", Means("none"), options.archives = |_, text| patterns(text),
    "Tar and zip files that show as directories, such as `*.tar:*.zip`. Only on `ro` mounts." },
    opt! { "verify", "auto|off|require", Is("auto"), options.verify = |_, text| choice(text),
    "Check SHA-256 against the manifest, when there is one. `require` serves no unchecked byte." },
    opt! { "prefetch", "auto|off|all", Is("auto"), options.prefetch = |_, text| choice(text),
    "`auto` warms a directory that a loader is walking, if it fits the cache. With `all`, `mount` returns \
    when everything is resident." },
    opt! { "readahead", "SIZE", Is("auto"), options.readahead = |_, text| unless("auto", text, values::size),
    "The furthest that one file is read ahead. `auto` is as far as it takes to fill the link." },
];

const WRITING: &[Opt] = &[
    opt! { "spool_dir", "DIR", Means("~/.local/state/warmfs/spool"), options.spool_dir = |resolving, text| resolving.path(text),
    "Where written files wait for upload. It holds their only copy: don't put it where caches get cleared." },
    opt! { "spool_size", "SIZE", Means("the drive"), options.spool_size = |_, text| values::amount(text).map(Some),
    "When the spool holds this much, writers wait for uploads. A percentage is of the drive." },
    opt! { "fsync", "local|remote", Is("local"), options.fsync = |_, text| choice(text),
    "Whether `fsync` returns when the spool has the file, or the store." },
    opt! { "commit_markers", "PATTERNS",
    Is("*.metadata:_SUCCESS*:latest:latest_checkpointed_iteration.txt:commit_success.txt:\
        trainer_state.json:state.json:dataset_info.json:*.index.json:checkpoint:*.index:latest_train_state.pt:\
        metadata.json:meta.pt:checkpoint_manager_snapshot.json:_delta_log/*.json:_delta_log/*.parquet:\
        _last_checkpoint:*.metadata.json:version-hint.text:_versions/*.manifest"),
    options.commit_markers = |_, text| patterns(text),
    "Files that reach the store only after the files closed before them. Symlinks always wait." },
    opt! { "commit_pointers", "PATTERNS",
    Is("latest*:checkpoint:checkpoint_manager_snapshot.json:_delta_log/*:*.metadata.json:version-hint.text:\
        _versions/*"),
    options.commit_pointers = |_, text| patterns(text),
    "Those of `commit_markers` that name a checkpoint elsewhere. They stay while files beside them are replaced." },
    opt! { "live_files", "PATTERNS", Is("*.log:*.out:*.err:*.csv:*.jsonl:*tfevents*"),
    options.live_files = |_, text| patterns(text),
    "Names that are also uploaded while they are open." },
    opt! { "live_interval", "DURATION", Is("30s"), options.live_interval = |_, text| values::interval(text),
    "How often a live file is uploaded." },
    opt! { "checkpoint_dirs", "PATTERNS", Is("checkpoint-*:global_step*:iter_*:step[-_]*:checkpoint_[0-9]*"),
    options.checkpoint_dirs = |_, text| patterns(text),
    "Directories that show as `.incomplete-NAME` when a lost node left them half uploaded." },
    opt! { "keep_local", "N", Is("2"), options.keep_local = |_, text| values::count(text, 0..=10_000),
    "How many of the newest checkpoints stay in the cache." },
    opt! { "writers", "one|many", Is("one"), options.writers = |_, text| choice(text),
    "`many`: several nodes write one checkpoint, and markers wait for all of them." },
    opt! { "storage_class", "CLASS", Means("the bucket's"),
    options.storage_class = |_, text| values::token(&text.to_ascii_uppercase()).map(Some),
    "The storage class of uploads." },
    opt! { "sse", "AES256|aws:kms|aws:kms:dsse", Means("the bucket's"),
    options.sse = |_, text| values::encryption(text).map(Some),
    "Server-side encryption of uploads." },
    opt! { "sse_kms_key", "KEY", Means("the bucket's"), options.sse_kms_key = |_, text| values::token(text).map(Some),
    "The KMS key's id or ARN. Implies `sse=aws:kms`." },
    opt! { "upload_checksum", "auto|crc32|md5|off", Is("auto"), options.upload_checksum = |_, text| choice(text),
    "How the store checks an upload. `auto` is CRC on AWS and for large files on MinIO, and otherwise Content-MD5." },
];

const CACHE: &[Opt] = &[
    opt! { "cache_dir", "DIR", Means("~/.cache/warmfs"), options.cache_dirs = |resolving, text| resolving.cache_dirs_with(text),
    "The disk cache. Repeat it to spread over several drives; `none` caches in RAM only." },
    opt! { "cache_size", "SIZE", Is("50%"), options.cache_size = |_, text| values::amount(text),
    "The limit over all drives. A percentage is of their free space plus what the cache holds." },
    opt! { "cache_high", "PERCENT", Is("90%"), options.cache_high = |_, text| values::share(text),
    "Eviction starts when the cache, or its drive, is this full." },
    opt! { "cache_low", "PERCENT", Means("80%, less under a lower cache_high"),
    cache_low = |_, text| values::share(text).map(Some),
    "Eviction stops here." },
    opt! { "ram_cache", "SIZE", Means("10% of memory, up to 4G"), ram_cache = |_, text| values::amount(text).map(Some),
    "Bounds all data buffers, readahead and uploads included. A percentage is of RAM or the cgroup's limit." },
    opt! { "block_size", "SIZE", Is("1M"), options.block_size = |_, text| values::block_size(text),
    "The unit of fetching and caching: a power of two from 64K to 64M." },
];

const SHARED: &[Opt] = &[
    opt! { "shared_cache", "URL", Is("none"), options.shared_cache = |_, text| unless("none", text, values::shared_cache),
    "A cache for the whole fleet: `valkey://host:port`, `valkeys://` for TLS, `s3://bucket/prefix`, \
    or `file:///path` on a file system that all nodes have. \
    Several Valkey nodes are joined by commas, with the URL in quotes." },
    opt! { "shared_size", "SIZE", Is("100G"), options.shared_size = |_, text| values::shared_size(text),
    "The most that a `file://` shared cache holds. Give every node the same." },
    opt! { "shared_password", "TEXT", Means("none"), password = |_, text| Ok(Some(text.into())),
    "Valkey's password. Give it as `WARMFS_SHARED_PASSWORD` or in a file: anyone can read a command line." },
    opt! { "shared_password_file", "FILE", Means("none"), password = |resolving, text| resolving.first_line(text).map(Some),
    "A file whose first line is Valkey's password." },
    opt! { "shared_write", "", Is("off"), options.shared_write = |_, text| switch(text),
    "Also put finished uploads into the shared cache, for a restart on other nodes." },
    opt! { "shared_endpoint", "URL", Means("AWS chain"),
    options.shared_connection.endpoint = |_, text| values::endpoint(text).map(Some),
    "`endpoint` for an `s3://` shared cache." },
    opt! { "shared_region", "NAME", Means("AWS chain"),
    options.shared_connection.region = |_, text| values::token(text).map(Some),
    "`region` for an `s3://` shared cache." },
    opt! { "shared_profile", "NAME", Means("AWS chain"), options.shared_connection.profile = |_, text| Ok(Some(text.into())),
    "`profile` for an `s3://` shared cache, which gives it its own credentials." },
    opt! { "shared_path_style", "", Means("on with an endpoint"),
    options.shared_connection.path_style = |_, text| switch(text).map(Some),
    "`path_style` for an `s3://` shared cache." },
    opt! { "shared_ca_bundle", "FILE", Means("the system's"),
    options.shared_connection.ca_bundle = |resolving, text| resolving.path(text).map(Some),
    "PEM certificates to trust for the shared cache." },
];

const DAEMON: &[Opt] = &[opt! { "restart", "on|off", Is("on"), options.restart = |_, text| switch(text),
"Whether a server that dies is replaced, so that programs see only a pause. `upgrade` needs it." }];

const MONITORING: &[Opt] = &[
    opt! { "metrics", "ADDRESS", Is("off"), options.metrics = |_, text| unless("off", text, values::address),
    "Serve Prometheus text at `/metrics` on this address, such as `127.0.0.1:9400`." },
    opt! { "log_level", "error|warn|info|debug|trace", Is("warn"), options.log_level = |_, text| values::log_level(text),
    "The least severe messages to log." },
    opt! { "log_file", "FILE", Means("syslog"), options.log_file = |resolving, text| resolving.path(text).map(Some),
    "Append the log to this file." },
];
