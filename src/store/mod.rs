//! The object store: the only code that knows aws-sdk-s3.
//!
//! - Every request goes through one retry loop (`call`) and one gate for each endpoint (`link`).
//! - A call fails only for a cause that waiting can't cure, or after `timeout` without progress.
//! - No byte is handed out before its reply's status, range, length and ETag are checked.
//! - Reads may be sent twice at once; writes never are.

mod arrival;
mod call;
mod checksum;
mod copy;
mod credentials;
mod error;
mod fault;
pub mod figures;
mod gate;
mod get;
mod limit;
mod link;
mod list;
mod login;
mod multipart;
mod object;
mod pacer;
mod payload;
mod probe;
mod put;
mod region;
mod session;
mod straggler;
mod target;
mod transport;
mod urgency;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use crate::config::{Connection, Options};
pub use error::StoreError;
pub use get::Body;
pub use list::{ListPage, ListRequest};
pub use multipart::{Parts, part_size};
pub use object::*;
pub use put::{Condition, PutOptions, Watch};
pub use urgency::{Priority, Urgency};

/// Keeps sums of deadlines from overflowing.
const LONGEST_TIMEOUT: Duration = Duration::from_secs(365 * 24 * 3600);

/// One bucket. Retries, timeouts, hedging and limits are all inside.
#[derive(Clone)]
pub struct Store {
    shared: Arc<Shared>,
    timeout: Duration,
}

struct Shared {
    bucket: String,
    identity: String,
    sessions: session::Sessions,
    link: Arc<link::Link>,
    checksums: checksum::Choice,
    storage: put::Storage,
    /// Whether the store has ever answered. Until then, silence most likely means a wrong endpoint.
    reached: AtomicBool,
}

impl Store {
    /// Resolves endpoint, region and credentials. Sends no request: the first call finds a wrong bucket,
    /// key or endpoint, within seconds, since a store that never answered isn't waited for.
    pub async fn connect(bucket: &str, options: &Options) -> Result<Self, StoreError> {
        let target = target::Target::resolve(&options.connection).await?;
        let link = link::Link::to(&target, options)?;
        let shared = Shared {
            bucket: bucket.to_owned(),
            identity: format!("{}/{bucket}", target.endpoint()),
            checksums: checksum::Choice::new(options.upload_checksum, target.is_aws()),
            storage: put::Storage::new(options),
            sessions: session::Sessions::open(target, link.transport.clone()).await?,
            link,
            reached: AtomicBool::new(false),
        };
        Ok(Self { shared: Arc::new(shared), timeout: options.timeout.min(LONGEST_TIMEOUT) })
    }

    /// Endpoint and bucket, for cache keys.
    pub fn identity(&self) -> &str {
        &self.shared.identity
    }

    pub fn bucket(&self) -> &str {
        &self.shared.bucket
    }

    /// The same client with a `timeout` no longer than this.
    pub fn impatient(&self, timeout: Duration) -> Self {
        Self { shared: self.shared.clone(), timeout: self.timeout.min(timeout) }
    }

    /// As resolved from options and environment. Holds no secret.
    pub fn connection(&self) -> Connection {
        self.shared.sessions.connection()
    }

    fn link(&self) -> &link::Link {
        &self.shared.link
    }
}
