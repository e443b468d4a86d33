//! How a set of files is cut into requests: which come from packs, and which parts are one shard's.

use std::collections::hash_map;
use std::ops::Range;

use rustc_hash::FxHashMap;

use super::Shard;
use super::content::cut;
use super::readahead::MAX_REQUEST_BYTES;
use crate::cache::SMALL_MAX;
use crate::index::{Entry, Index};
use crate::manifest::Digest;
use crate::origin::ObjectRef;

/// Files that start within one such stripe of a pack are fetched together.
const PACK_STRIPE_BYTES: u64 = 4 << 20;

pub enum Step {
    Plain(Entry),
    /// Files of one stripe, with their offsets in the pack.
    Packed(Box<ObjectRef>, Vec<(u64, Entry)>),
}

/// Keeps the order of `files`, except that a packed file moves up to the first one of its stripe.
pub async fn steps(index: &Index, files: Vec<Entry>) -> Vec<Step> {
    let mut steps = Vec::new();
    let mut stripes = FxHashMap::default();
    for file in files {
        tokio::task::consume_budget().await;
        let Some((pack, offset)) = pack_of(index, &file) else {
            steps.push(Step::Plain(file));
            continue;
        };
        match stripes.entry((pack.sha256, offset / PACK_STRIPE_BYTES)) {
            hash_map::Entry::Occupied(step) => {
                if let Some(Step::Packed(_, members)) = steps.get_mut::<usize>(*step.get()) {
                    members.push((offset, file));
                }
            }
            hash_map::Entry::Vacant(step) => {
                step.insert(steps.len());
                steps.push(Step::Packed(Box::new(pack), vec![(offset, file)]));
            }
        }
    }
    steps
}

fn pack_of(index: &Index, file: &Entry) -> Option<(ObjectRef, u64)> {
    (1..=SMALL_MAX).contains(&file.size).then(|| index.placement(file.id).pack)?
}

/// The parts of a file that are `shard`'s, or `None` if it has no share. Nodes agree on this whatever
/// order they name files in. Large files and packs are dealt out in stripes, so that one file of weights
/// is shared work too.
pub fn share(index: &Index, file: &Entry, shard: Option<Shard>) -> Option<Vec<Range<u64>>> {
    let whole = std::iter::once(0..file.size);
    let Some(shard) = shard else { return Some(whole.collect()) };
    let (key, first_stripe) = match pack_of(index, file) {
        Some((pack, offset)) => (pack.key, offset / PACK_STRIPE_BYTES),
        None => (index.object(file.id)?.key, 0),
    };
    let hash = Digest::of(key.as_bytes()).0;
    let first = u64::from(u32::from_le_bytes([hash[0], hash[1], hash[2], hash[3]])) + first_stripe;
    let is_own = |stripe: u64| (first + stripe) % u64::from(shard.count.max(1)) == u64::from(shard.index);
    if file.size <= MAX_REQUEST_BYTES {
        return is_own(0).then(|| whole.collect());
    }
    let stripes = cut(0..file.size, MAX_REQUEST_BYTES);
    Some(stripes.filter(|stripe| is_own(stripe.start / MAX_REQUEST_BYTES)).collect::<Vec<_>>())
        .filter(|parts| !parts.is_empty())
}
