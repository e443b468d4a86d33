//! One range of one object, arriving in order from the origin or through the shared tier.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::stream::{self, BoxStream};

use super::content::{cut, length};
use crate::buffer::{self, Buffer};
use crate::cache::{Cache, Crcs, Item, Offered, SharedTier};
use crate::origin::{Body, ObjectRef, Origin, StoreError, Urgency};

/// Blocks of one range that are asked of the shared tier at once.
const SHARED_BLOCKS: usize = 16;

enum Feed {
    Origin(Body),
    Shared(Blocks),
}

struct Blocks {
    key: String,
    stream: BoxStream<'static, Result<Bytes, StoreError>>,
    /// Received and not yet taken.
    pending: Bytes,
}

pub struct Inflow {
    feed: Feed,
    /// The offset of the next byte in the object.
    position: u64,
}

/// What to fetch where the shared tier lacks it.
pub struct Order {
    pub origin: Arc<dyn Origin>,
    pub object: ObjectRef,
    pub urgency: Urgency,
}

impl Inflow {
    pub fn origin(position: u64, body: Body) -> Self {
        Self { feed: Feed::Origin(body), position }
    }

    /// The tier leases single blocks, so each block that it lacks is a request of its own.
    pub fn shared(order: Order, range: Range<u64>, item: Item, cache: &Cache, tier: Arc<SharedTier>) -> Self {
        let (first, last) = (cache.block_at(&item, range.start), cache.block_at(&item, range.end - 1));
        let block_bytes = if item.is_small() { item.size() } else { cache.block_size() };
        let (key, shared) = (order.object.key.clone(), Arc::new((order, tier)));
        let blocks = stream::iter(cut(first.start..last.end, block_bytes)).map(move |block| {
            let shared = shared.clone();
            async move {
                let (order, tier) = &*shared;
                let origin = async {
                    let body = order.origin.read(&order.object, block.clone(), order.urgency.clone()).await?;
                    Ok(Self::origin(block.start, body).take(length(&block), false).await?.bytes)
                };
                tier.through(&item, block.clone(), origin).await
            }
        });
        let stream = blocks.buffered(SHARED_BLOCKS).boxed();
        Self { feed: Feed::Shared(Blocks { key, stream, pending: Bytes::new() }), position: first.start }
    }

    /// Drops what lies before `offset`, `step_bytes` at a time.
    pub async fn skip_to(&mut self, offset: u64, step_bytes: u64) -> Result<(), StoreError> {
        for gap in cut(self.position..offset, step_bytes) {
            self.take(length(&gap), false).await?;
        }
        Ok(())
    }

    /// The next `len` bytes. `wants_crcs`: they are blocks of a large file, on their way to a drive.
    pub async fn take(&mut self, len: u64, wants_crcs: bool) -> Result<Offered, StoreError> {
        self.position += len;
        match &mut self.feed {
            Feed::Origin(body) => {
                let (mut buffer, mut crcs) = (Buffer::new(len as usize), Crcs::default());
                let mut note = |arrived: &[u8]| _ = wants_crcs.then(|| crcs.catch_up(arrived));
                body.fill_noting(buffer.space(), &mut note).await?;
                Ok(Offered { bytes: buffer.freeze_whole(), crcs })
            }
            Feed::Shared(blocks) => blocks.next(len as usize).await.map(Offered::from),
        }
    }
}

impl Blocks {
    async fn next(&mut self, mut len: usize) -> Result<Bytes, StoreError> {
        let mut parts = Vec::new();
        while len > 0 {
            if self.pending.is_empty() {
                self.pending = self.stream.next().await.transpose()?.ok_or_else(|| StoreError::BadReply {
                    action: format!("GET {}", self.key),
                    problem: "it ended early".into(),
                })?;
                if parts.is_empty() && self.pending.len() == len {
                    return Ok(std::mem::take(&mut self.pending));
                }
            }
            let count = len.min(self.pending.len());
            parts.push(self.pending.split_to(count));
            len -= count;
        }
        // A slice would keep its whole block alive.
        Ok(buffer::copy(&parts))
    }
}
