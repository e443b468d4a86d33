//! S3, and the stores that speak its protocol: the only code that knows aws-sdk-s3.

mod arrival;
mod call;
mod checksum;
mod copy;
mod credentials;
mod fault;
mod get;
mod labels;
mod lean;
mod list;
mod login;
mod multipart;
mod payload;
mod probe;
mod put;
mod region;
mod session;
mod sink;
mod target;

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;

pub use self::multipart::part_size;
pub use self::put::PutOptions;
use self::sink::S3Sink;
use super::policy::{Contact, Link};
use super::{
    Body, Connected, ListPage, ListRequest, Listed, ObjectRef, Origin, Result, ServerInfo, StoreError,
    Urgency, Window,
};
use crate::config::{Connection, Location, Options};

pub(super) async fn connect(location: &Location, options: &Options) -> Result<Connected> {
    let store = Store::connect(&location.bucket, options).await?;
    let sink = Arc::new(S3Sink::new(store.clone(), &location.prefix));
    Ok(Connected { origin: store.origin(), sink, connection: store.connection() })
}

/// One bucket. Retries, timeouts, hedging and limits are all inside.
#[derive(Clone)]
pub struct Store {
    shared: Arc<Shared>,
    contact: Contact,
}

struct Shared {
    identity: String,
    sessions: session::Sessions,
    checksums: checksum::Choice,
    storage: put::Storage,
}

impl Store {
    /// Resolves endpoint, region and credentials. Sends no request: the first call finds a wrong bucket,
    /// key or endpoint, within seconds, since a store that never answered isn't waited for.
    pub async fn connect(bucket: &str, options: &Options) -> Result<Self> {
        let target = target::Target::resolve(&options.connection).await?;
        let link = Link::to(target.endpoint(), options);
        let shared = Shared {
            identity: format!("{}/{bucket}", target.endpoint()),
            checksums: checksum::Choice::new(options.upload_checksum, target.is_aws()),
            storage: put::Storage::new(options),
            sessions: session::Sessions::open(target, bucket, link.most_requests).await?,
        };
        Ok(Self { shared: Arc::new(shared), contact: Contact::new(link, options.timeout) })
    }

    /// For the jobs that need more of a store than a [`Sink`](super::Sink) has.
    pub async fn at(location: &Location, options: &Options) -> Result<Self> {
        if !location.scheme.is_s3() {
            return Err(StoreError::Config(format!(
                "revisions are written only to s3://, not to {location}"
            )));
        }
        Self::connect(&location.bucket, options).await
    }

    pub fn bucket(&self) -> &str {
        self.shared.sessions.bucket()
    }

    /// The same client with a `timeout` no longer than this.
    pub fn impatient(&self, timeout: Duration) -> Self {
        Self { shared: self.shared.clone(), contact: self.contact.impatient(timeout) }
    }

    pub fn origin(&self) -> Arc<dyn Origin> {
        Arc::new(self.clone())
    }

    /// As resolved from options and environment. Holds no secret.
    pub fn connection(&self) -> Connection {
        self.shared.sessions.connection()
    }

    fn link(&self) -> &Link {
        &self.contact.link
    }
}

#[async_trait]
impl Origin for Store {
    /// Endpoint and bucket.
    fn identity(&self) -> &str {
        &self.shared.identity
    }

    async fn list(&self, request: &ListRequest) -> Result<ListPage> {
        self.list_page(request).await
    }

    async fn stat(&self, key: &str) -> Result<Option<Listed>> {
        Ok(self.head(key).await?.map(|(listed, _)| listed))
    }

    async fn read(&self, object: &ObjectRef, range: Range<u64>, urgency: Urgency) -> Result<Body> {
        self.get(object, range, urgency).await
    }

    async fn read_small(&self, key: &str, max_bytes: u64) -> Result<Option<(Bytes, Listed)>> {
        self.get_whole(key, max_bytes).await
    }

    fn set_limits(&self, options: &Options) {
        self.link().set_limits(options);
    }

    fn read_window(&self) -> &Window {
        &self.link().reads
    }

    async fn server_info(&self) -> Result<Option<ServerInfo>> {
        self.head_bucket().await.map(Some)
    }

    fn impatient(&self, timeout: Duration) -> Arc<dyn Origin> {
        Arc::new(Self::impatient(self, timeout))
    }
}
