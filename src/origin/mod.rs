//! Where objects are kept. The rest of the program reads through an [`Origin`] and writes through a [`Sink`].
//!
//! - Every request goes through one retry loop and the limits of its link, which `policy` has for all origins.
//! - A call fails only for a cause that waiting can't cure, or after `timeout` without progress.
//! - No byte is handed out before its reply's status, range, length and version are checked.
//! - Reads may be sent twice at once; writes never are.

mod attributes;
mod azure;
mod dir;
mod error;
pub mod figures;
mod http;
mod hub;
mod object;
mod policy;
mod ranged;
pub mod s3;
mod sink;
mod transport;
mod wire;

use std::collections::HashSet;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;

pub use self::attributes::Attributes;
pub use self::dir::Threads;
pub use self::error::StoreError;
pub use self::object::*;
pub use self::policy::{Body, Place, Priority, Urgency, Window};
pub use self::sink::{Condition, Fence, Input, Sink, Staged, Staging, Watch};
pub use self::wire::printable;
use crate::config::{Connection, Location, Options, Scheme};

type Result<T> = std::result::Result<T, StoreError>;

/// The ways to one source.
pub struct Connected {
    pub origin: Arc<dyn Origin>,
    pub sink: Arc<dyn Sink>,
    /// As resolved from options and environment. Holds no secret.
    pub connection: Connection,
}

/// A wrong name, key or endpoint fails here or in the first call, within seconds.
pub async fn connect(location: &Location, options: &Options) -> Result<Connected> {
    match location.scheme {
        Scheme::S3 => s3::connect(location, options).await,
        Scheme::File => dir::connect(location, options).await,
        Scheme::Hf => hub::connect(location, options).await,
        Scheme::Az => azure::connect(location, options),
    }
}

/// What one request shows of the server.
#[derive(Clone, Debug)]
pub struct ServerInfo {
    /// The `Server` header.
    pub name: Option<String>,
    pub region: String,
    /// This machine's clock minus the one that stamps the objects.
    pub clock_skew_seconds: Option<i64>,
    pub latency: Duration,
}

/// Keys are whole, prefix included.
#[async_trait]
pub trait Origin: Send + Sync {
    /// Tells it from every other origin, in cache keys.
    fn identity(&self) -> &str;

    /// The commit that it is pinned to, if it is. Such an origin checks or gives a hash for every object.
    fn commit(&self) -> Option<&str> {
        None
    }

    /// Every key and prefix of the page starts with the request's prefix. An origin whose listings can't begin in
    /// the middle refuses `start_after`.
    async fn list(&self, request: &ListRequest) -> Result<ListPage>;

    async fn stat(&self, key: &str) -> Result<Option<Listed>>;

    /// A range of one version, clipped to its size; [`StoreError::Replaced`] if that version is gone.
    ///
    /// The ETag decides, also beside a SHA-256, since nothing here hashes. A caller that checks the bytes
    /// itself may leave the ETag out, and then gets whichever version of that size is current.
    async fn read(&self, object: &ObjectRef, range: Range<u64>, urgency: Urgency) -> Result<Body>;

    /// The current version of `key`, whole; [`StoreError::TooLarge`] past `max_bytes`.
    async fn read_small(&self, key: &str, max_bytes: u64) -> Result<Option<(Bytes, Listed)>>;

    /// Takes new `max_requests`, `read_limit` and `upload_limit`, for all that share its link.
    fn set_limits(&self, options: &Options);

    /// Reads that nobody is waiting for take their turn here first.
    fn read_window(&self) -> &Window;

    /// `None` from an origin that has no way to tell.
    async fn server_info(&self) -> Result<Option<ServerInfo>> {
        Ok(None)
    }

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
