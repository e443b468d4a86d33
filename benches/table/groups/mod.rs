//! The rows of the table, and the code that measures them.

mod accelerator;
mod archives;
mod cold;
mod eviction;
mod fleet;
mod formats;
mod index;
mod large;
mod link;
mod scale;
mod small;
mod stragglers;
mod writes;

use crate::bench::Bench;
use crate::row::Row;

/// Rows that share their set-up. `run` measures one round of those that are wanted.
pub struct Group {
    pub rows: &'static [Row],
    pub run: fn(&Bench),
}

/// The first rows of groups that take long and have absolute targets, or that it can't run, and so leave the baseline out.
pub const WITHOUT_BASELINE: [&str; 7] =
    ["takeover", "rw-warm", "slow-directory", "zip-cold", "tar-index", "accelerator", "link-read"];

/// The same for groups whose samples take a few seconds at most.
pub const SHORT: [&str; 9] = [
    "small-find",
    "large-warm",
    "tls-cpu",
    "write-small",
    "index-remount",
    "fleet-tier-down",
    "safetensors",
    "parquet",
    "webdataset",
];

pub const WITHOUT_RESTART_OFF: [&str; 1] = ["takeover"];

pub const ALL: &[Group] = &[
    small::FIND,
    small::EPOCHS,
    large::READS,
    large::SECURE,
    writes::CLOSE,
    index::LISTED,
    writes::STALL,
    writes::LARGE_UPLOAD,
    writes::SMALL_UPLOADS,
    index::REVISION,
    index::TAKEOVER,
    fleet::SHARING,
    fleet::TIER_DOWN,
    fleet::THROTTLED,
    small::WRITABLE,
    small::MIXED,
    small::SLOW_DIRECTORY,
    archives::MEMBERS,
    archives::INDEX,
    eviction::EPOCHS,
    formats::SAFETENSORS,
    formats::PARQUET,
    formats::WEBDATASET,
    accelerator::RETINANET,
    stragglers::HEDGING,
    scale::FILES,
    scale::BYTES,
    link::SLOW_MOTION,
];
