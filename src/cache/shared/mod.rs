//! The tier that a fleet shares, between the disk tier and the origin.
//!
//! - It is only an accelerator: no failure of it reaches a caller.
//! - A block's name holds the object version that this node's own index gave, and its value is
//!   checksummed together with that name.
//! - A lease only saves work. Two nodes that both believe they hold one fetch the same bytes.

mod backend;
mod breaker;
mod dir;
mod lease;
mod parcel;
mod s3;
mod valkey;

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use crc_fast::crc64_nvme;
use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::sync::Semaphore;

pub use parcel::{Parcel, ParcelLease};

use super::item::Key;
use super::{Item, SharedStatus, figures};
use crate::buffer::{self, Buffer};
use crate::config::Options;
use backend::Address;
use breaker::{Breaker, Unavailable};
use lease::Turn;

/// How long to wait for a live node's fetch of one block.
const BLOCK_WAIT: Duration = Duration::from_secs(20);
/// Bounds the memory of blocks on their way to the tier.
const PUBLISHERS: u32 = 8;
const CLOSE_PATIENCE: Duration = Duration::from_secs(5);
const TRAILER_BYTES: usize = 8;

pub struct SharedTier {
    breaker: Arc<Breaker>,
    publishers: Arc<Semaphore>,
    block_size: u64,
    shares_uploads: bool,
}

/// The range is part of the name, so nodes with different block sizes only miss each other's blocks.
fn block_name(item: &Item, block: &Range<u64>) -> Key {
    Key::of(&[&item.key.0.to_le_bytes(), &block.start.to_le_bytes(), &block.end.to_le_bytes()])
}

fn trailer(name: Key, bytes: &[u8]) -> [u8; TRAILER_BYTES] {
    (crc64_nvme(bytes) ^ name.short()).to_le_bytes()
}

impl SharedTier {
    /// Connects in the background.
    pub(super) fn open(options: &Options, block_size: u64) -> Result<Option<Arc<Self>>, String> {
        let Some(url) = &options.shared_cache else { return Ok(None) };
        Ok(Some(Arc::new(Self {
            breaker: Breaker::start(Address::parse(url, options)?),
            publishers: Arc::new(Semaphore::new(PUBLISHERS as usize)),
            block_size,
            shares_uploads: options.shared_write,
        })))
    }

    /// False while no lane is in use: fetch as if there were no tier.
    pub fn is_up(&self) -> bool {
        self.breaker.is_up()
    }

    /// One block (`Cache::block_at`): from the tier, or from `origin`, whose bytes are then shared.
    /// While another node fetches the block this waits, so run the calls for many blocks at once.
    /// `origin` is polled only if needed, and only its errors are returned.
    pub async fn through<E>(
        self: &Arc<Self>,
        item: &Item,
        block: Range<u64>,
        origin: impl Future<Output = Result<Bytes, E>>,
    ) -> Result<Bytes, E> {
        let (name, len) = (block_name(item, &block), block.end - block.start);
        let look = || async { Ok(self.get(name, len).await?.filter(|bytes| bytes.len() as u64 == len)) };
        let lease = match self.take_turn(name, BLOCK_WAIT, look).await {
            Turn::Found(bytes) => {
                figures::SHARED_HITS.add(1);
                figures::SHARED_HIT_BYTES.add(len);
                // Only a buffer of ours can be written past the page cache, which a small object never is.
                return Ok(if item.is_small() { bytes } else { buffer::copy(&[bytes]) });
            }
            Turn::Ours(lease) => Some(lease),
            Turn::Alone => None,
        };
        figures::SHARED_MISSES.add(1);
        let bytes = origin.await?;
        if bytes.len() as u64 == len
            && self.is_up()
            && let Ok(place) = self.publishers.clone().acquire_owned().await
        {
            let (tier, bytes) = (self.clone(), bytes.clone());
            tokio::spawn(async move {
                let _ = tier.put(name, &bytes, None).await;
                drop((lease, place));
            });
        }
        Ok(bytes)
    }

    /// Shares a finished upload, if `shared_write` is set. It stops quietly at the first failure.
    pub async fn write_through(self: &Arc<Self>, item: &Item, file: Arc<File>) {
        if self.shares_uploads {
            let blocks =
                item.blocks(0..item.size, self.block_size).map(|block| (block_name(item, &block), block));
            let _ = self.put_pieces(&file, blocks, None).await;
        }
    }

    async fn put_pieces(
        &self,
        file: &Arc<File>,
        pieces: impl Iterator<Item = (Key, Range<u64>)>,
        lifetime: Option<Duration>,
    ) -> Result<(), Unavailable> {
        let put = |(name, range): (Key, Range<u64>)| async move {
            let _place = self.publishers.acquire().await;
            let file = file.clone();
            let read = tokio::task::spawn_blocking(move || {
                let mut buffer = Buffer::aligned((range.end - range.start) as usize);
                file.read_exact_at(buffer.space(), range.start).map(|()| buffer)
            });
            let Ok(Ok(mut buffer)) = read.await else { return Err(Unavailable) };
            self.put(name, buffer.space(), lifetime).await
        };
        stream::iter(pieces).map(Ok).try_for_each_concurrent(PUBLISHERS as usize / 2, put).await
    }

    /// A value that fails its checksum is absent, and so gets overwritten.
    async fn get(&self, name: Key, max_bytes: u64) -> Result<Option<Bytes>, Unavailable> {
        let limit = max_bytes + TRAILER_BYTES as u64;
        let found = self.breaker.call(name, |backend| async move { backend.get(name, limit).await }).await?;
        Ok(found.and_then(|value| {
            let sound = value.split_last_chunk().is_some_and(|(bytes, end)| trailer(name, bytes) == *end);
            figures::SHARED_CORRUPT.add(u64::from(!sound));
            sound.then(|| value.slice(..value.len() - TRAILER_BYTES))
        }))
    }

    async fn put(&self, name: Key, bytes: &[u8], lifetime: Option<Duration>) -> Result<(), Unavailable> {
        let mut value = Buffer::new(bytes.len() + TRAILER_BYTES);
        value.fill(bytes);
        value.fill(&trailer(name, bytes));
        self.breaker
            .call(name, |backend| async move { backend.put(name, value.freeze(), lifetime).await })
            .await?;
        figures::SHARED_WRITTEN_BYTES.add(bytes.len() as u64);
        Ok(())
    }

    pub(super) fn status(&self) -> SharedStatus {
        self.breaker.status()
    }

    /// Lets the last blocks reach the tier.
    pub(super) async fn close(&self) {
        let _ = tokio::time::timeout(CLOSE_PATIENCE, self.publishers.acquire_many(PUBLISHERS)).await;
    }
}

impl Drop for SharedTier {
    fn drop(&mut self) {
        self.breaker.stop();
    }
}
