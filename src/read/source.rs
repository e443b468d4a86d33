//! One range of one object, arriving in order from the origin or through the shared tier.

use std::ops::Range;
use std::sync::Arc;

use bytes::{Buf, Bytes};
use futures_util::StreamExt;
use futures_util::stream::{self, BoxStream};

use super::content::{cut, length};
use crate::cache::{Cache, Item, SharedTier};
use crate::origin::{Body, ObjectRef, Origin, StoreError, Urgency};

/// Blocks of one range that are asked of the shared tier at once.
const SHARED_BLOCKS: usize = 16;

enum Feed {
    Origin(Box<Body>),
    Shared(BoxStream<'static, Result<Bytes, StoreError>>),
}

pub struct Source {
    feed: Feed,
    key: String,
    /// Received and not yet taken, and the offset of its first byte in the object.
    pending: Bytes,
    position: u64,
}

/// What to fetch.
#[derive(Clone)]
pub struct Order {
    pub origin: Arc<dyn Origin>,
    pub object: ObjectRef,
    pub urgency: Urgency,
}

impl Source {
    pub async fn origin(order: &Order, range: Range<u64>) -> Result<Self, StoreError> {
        let body = order.origin.read(&order.object, range.clone(), order.urgency.clone()).await?;
        Ok(Self::new(Feed::Origin(Box::new(body)), order, range.start))
    }

    /// The tier leases single blocks, so each block that it lacks is a request of its own.
    pub fn shared(
        order: &Order,
        range: Range<u64>,
        item: Item,
        cache: &Arc<Cache>,
        tier: Arc<SharedTier>,
    ) -> Self {
        let (first, last) = (cache.block_at(&item, range.start), cache.block_at(&item, range.end - 1));
        let block_bytes = if item.is_small() { item.size() } else { cache.block_size() };
        let shared = Arc::new((order.clone(), cache.clone(), tier));
        let blocks = stream::iter(cut(first.start..last.end, block_bytes)).map(move |block| {
            let shared = shared.clone();
            async move {
                let (order, cache, tier) = &*shared;
                let origin =
                    async { Self::origin(order, block.clone()).await?.take(block.clone(), cache).await };
                tier.through(&item, block.clone(), origin).await
            }
        });
        Self::new(Feed::Shared(blocks.buffered(SHARED_BLOCKS).boxed()), order, first.start)
    }

    fn new(feed: Feed, order: &Order, position: u64) -> Self {
        Self { feed, key: order.object.key.clone(), pending: Bytes::new(), position }
    }

    /// The bytes of `range`, which starts at or after the end of the range taken before.
    pub async fn take(&mut self, range: Range<u64>, cache: &Cache) -> Result<Bytes, StoreError> {
        while self.position + self.pending.len() as u64 <= range.start {
            self.receive().await?;
        }
        self.advance((range.start - self.position) as usize);
        let wanted = length(&range) as usize;
        // The origin's pieces are slices of larger network buffers, which the cache must not keep alive.
        if matches!(self.feed, Feed::Shared(_)) && self.pending.len() == wanted {
            self.position = range.end;
            return Ok(std::mem::take(&mut self.pending));
        }
        let mut buffer = cache.buffer(wanted);
        loop {
            let copied = buffer.fill(&self.pending);
            self.advance(copied);
            if buffer.is_full() {
                return Ok(buffer.freeze());
            }
            self.receive().await?;
        }
    }

    fn advance(&mut self, bytes: usize) {
        self.pending.advance(bytes);
        self.position += bytes as u64;
    }

    /// Replaces what is pending with the next piece.
    async fn receive(&mut self) -> Result<(), StoreError> {
        self.position += std::mem::take(&mut self.pending).len() as u64;
        let next = match &mut self.feed {
            Feed::Origin(body) => body.next().await?,
            Feed::Shared(blocks) => blocks.next().await.transpose()?,
        };
        self.pending = next.ok_or_else(|| StoreError::BadReply {
            action: format!("GET {}", self.key),
            problem: "it ended early".into(),
        })?;
        Ok(())
    }
}
