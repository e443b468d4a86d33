//! A nearby S3 store as the shared tier. A lease is a small object made with a conditional write.

use std::time::Duration;

use bytes::Bytes;

use super::backend::{Backend, Fault, LEASE_TIME};
use super::breaker::REQUEST_PATIENCE;
use crate::cache::item::Key;
use crate::config::{Location, Options};
use crate::origin::s3::{PutOptions, Store};
use crate::origin::{Condition, Origin, StoreError};

const SILENCE: Duration = Duration::from_secs(3);
/// Objects' times are in whole seconds, and the store's clock is not ours.
const CLOCK_SLACK: Duration = Duration::from_secs(3);

pub struct Address {
    pub location: Location,
    options: Options,
}

impl Address {
    pub fn parse(url: &str, options: &Options) -> Result<Self, String> {
        // The origin's limits, storage class and encryption say nothing about this store.
        let options = Options {
            connection: options.shared_connection.clone(),
            timeout: REQUEST_PATIENCE,
            max_requests: None,
            read_limit: None,
            upload_limit: None,
            storage_class: None,
            sse: None,
            sse_kms_key: None,
            ..options.clone()
        };
        Ok(Self { location: url.parse::<Location>().map_err(|error| error.to_string())?, options })
    }

    pub async fn connect(&self) -> Result<Bucket, Fault> {
        let store = Store::connect(&self.location.bucket, &self.options).await?;
        Ok(Bucket { store, prefix: format!("{}v1/", self.location.prefix) })
    }
}

impl From<StoreError> for Fault {
    fn from(error: StoreError) -> Self {
        Self::Down(error.to_string())
    }
}

/// A store that we may only read, or that is full, still serves what others put there.
fn write_fault(error: StoreError) -> Fault {
    match error {
        StoreError::Denied { .. } | StoreError::Refused { .. } => Fault::Declined(error.to_string()),
        _ => error.into(),
    }
}

pub struct Bucket {
    store: Store,
    prefix: String,
}

impl Bucket {
    fn value_key(&self, name: Key) -> String {
        format!("{}{name}", self.prefix)
    }

    fn lease_key(&self, name: Key) -> String {
        format!("{}{name}.lease", self.prefix)
    }

    async fn write_lease(&self, name: Key, condition: Condition) -> Result<bool, Fault> {
        // A body of its own lets the store client tell its retried write from another node's.
        let body = Bytes::copy_from_slice(&fastrand::u64(..).to_le_bytes());
        match self
            .store
            .put(&self.lease_key(name), body, &PutOptions { condition, ..PutOptions::default() })
            .await
        {
            Ok(_) => Ok(true),
            Err(StoreError::Conflict { .. } | StoreError::Replaced { .. }) => Ok(false),
            Err(error) => Err(write_fault(error)),
        }
    }
}

#[async_trait::async_trait]
impl Backend for Bucket {
    fn silence(&self) -> Duration {
        SILENCE
    }

    async fn probe(&self, _lane: u32) -> Result<(), Fault> {
        self.get(Key::default(), 0).await.map(drop)
    }

    async fn get(&self, name: Key, max_bytes: u64) -> Result<Option<Bytes>, Fault> {
        match self.store.read_small(&self.value_key(name), max_bytes).await {
            Err(StoreError::TooLarge { .. } | StoreError::Replaced { .. }) => Ok(None),
            found => Ok(found?.map(|(bytes, _)| bytes)),
        }
    }

    async fn put(&self, name: Key, value: Bytes, _lifetime: Option<Duration>) -> Result<(), Fault> {
        self.store
            .put(&self.value_key(name), value, &PutOptions::default())
            .await
            .map(drop)
            .map_err(write_fault)
    }

    async fn acquire(&self, name: Key) -> Result<bool, Fault> {
        match self.store.stat(&self.lease_key(name)).await? {
            None => self.write_lease(name, Condition::IfAbsent).await,
            Some(lease) if lease.modified.elapsed().is_ok_and(|age| age > LEASE_TIME + CLOCK_SLACK) => {
                self.write_lease(name, lease.object().etag.map_or(Condition::None, Condition::IfMatch)).await
            }
            Some(_) => Ok(false),
        }
    }

    async fn renew(&self, name: Key) -> Result<(), Fault> {
        self.write_lease(name, Condition::None).await.map(drop)
    }

    async fn release(&self, name: Key) -> Result<(), Fault> {
        self.store.delete(&self.lease_key(name)).await.map_err(write_fault)
    }
}
