//! The tier that a fleet shares.

use std::fs::File;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;

use super::Item;

pub struct SharedTier {}

/// The answer to [`SharedTier::blob`].
pub enum Blob {
    /// The file now holds the blob, checked.
    Found,
    /// The caller should build the blob. Other nodes wait for it until the lease is used or dropped.
    Missing(BlobLease),
}

pub struct BlobLease {}

impl BlobLease {
    /// Stores the whole of `file` as the blob, for at most `lifetime`. Failures are only logged.
    pub async fn publish(self, file: Arc<File>, lifetime: Duration) {
        todo!()
    }
}

impl SharedTier {
    /// False while the breaker is open: fetch as if there were no tier.
    pub fn is_up(&self) -> bool {
        todo!()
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
        todo!()
    }

    /// Writes the blob called `name` into the empty file `into`, waiting while another node builds it.
    pub async fn blob(self: &Arc<Self>, name: &str, into: Arc<File>) -> Blob {
        todo!()
    }

    /// Shares a finished upload, if `shared_write` is set. Failures are only logged.
    pub async fn write_through(self: &Arc<Self>, item: &Item, file: Arc<File>) {
        todo!()
    }
}
