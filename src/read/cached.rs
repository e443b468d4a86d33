//! Questions to the cache. What a stuck drive has counts as missing.

use std::ops::Range;
use std::sync::Arc;

use super::content::length;
use crate::cache::{Cache, Item};

pub async fn missing(cache: &Arc<Cache>, item: Item, range: Range<u64>) -> Vec<Range<u64>> {
    let asked = range.clone();
    cache.ask(item, move |cache| cache.missing(&item, asked.clone())).await.unwrap_or_else(|| vec![range])
}

pub async fn unkept(cache: &Arc<Cache>, item: Item) -> Vec<Range<u64>> {
    let whole = || std::iter::once(0..item.size()).collect();
    cache.ask(item, move |cache| cache.unkept(&item)).await.unwrap_or_else(whole)
}

pub async fn is_pinned(cache: &Arc<Cache>, item: Item) -> bool {
    cache.ask(item, move |cache| cache.is_pinned(&item)).await == Some(true)
}

/// Blocking.
pub fn bytes(cache: &Cache, item: &Item) -> u64 {
    item.size() - cache.missing(item, 0..item.size()).iter().map(length).sum::<u64>()
}
