//! Where objects are kept. The rest of the program reads through an [`Origin`] and writes through a [`Sink`].
//!
//! - Every request goes through one retry loop and the limits of its link, which `policy` has for all origins.
//! - A call fails only for a cause that waiting can't cure, or after `timeout` without progress.
//! - No byte is handed out before its reply's status, range, length and version are checked.
//! - Reads may be sent twice at once; writes never are.

mod error;
pub mod figures;
mod object;
mod policy;
pub mod s3;
mod sink;
mod wire;

use std::collections::HashSet;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;

pub use self::error::StoreError;
pub use self::object::*;
pub use self::policy::{Body, Place, Priority, Urgency, Window};
pub use self::sink::{Condition, Fence, Input, Sink, Staged, Staging, Watch};

type Result<T> = std::result::Result<T, StoreError>;

/// Keys are whole, prefix included.
#[async_trait]
pub trait Origin: Send + Sync {
    /// Tells it from every other origin, in cache keys.
    fn identity(&self) -> &str;

    /// Every key and prefix of the page starts with the request's prefix.
    async fn list(&self, request: &ListRequest) -> Result<ListPage>;

    async fn stat(&self, key: &str) -> Result<Option<Listed>>;

    /// A range of one version, clipped to its size; [`StoreError::Replaced`] if that version is gone.
    ///
    /// The ETag decides, also beside a SHA-256, since nothing here hashes. A caller that checks the bytes
    /// itself may leave the ETag out, and then gets whichever version of that size is current.
    async fn read(&self, object: &ObjectRef, range: Range<u64>, urgency: Urgency) -> Result<Body>;

    /// The current version of `key`, whole; [`StoreError::TooLarge`] past `max_bytes`.
    async fn read_small(&self, key: &str, max_bytes: u64) -> Result<Option<(Bytes, Listed)>>;

    /// Reads that nobody is waiting for take their turn here first.
    fn read_window(&self) -> &Window;

    /// This machine's clock minus the one that stamps the objects, in seconds, if that can be told.
    async fn clock_skew(&self) -> Result<Option<i64>>;

    /// The same origin, but it gives up after this long at the latest.
    fn impatient(&self, timeout: Duration) -> Arc<dyn Origin>;

    /// Every object under `prefix`, sorted by key.
    async fn list_all(&self, prefix: &str) -> Result<Vec<Listed>> {
        let mut request = ListRequest { prefix: prefix.to_owned(), ..ListRequest::default() };
        let (mut objects, mut tokens) = (Vec::new(), HashSet::new());
        loop {
            let page = self.list(&request).await?;
            objects.extend(page.objects);
            let Some(token) = page.next else { break };
            if !tokens.insert(token.clone()) {
                return Err(StoreError::endless_listing(self.identity(), prefix));
            }
            request.token = Some(token);
        }
        objects.sort_by(|a, b| a.key.cmp(&b.key));
        objects.dedup_by(|a, b| a.key == b.key);
        Ok(objects)
    }
}
