//! What the tier needs of an engine.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;

use super::{dir, s3, valkey};
use crate::cache::item::Key;
use crate::config::Options;

/// A lease that isn't renewed ends after this.
pub const LEASE_TIME: Duration = Duration::from_secs(5);

pub enum Fault {
    /// The engine works but won't do this, as when it is full or we may only read.
    Declined(String),
    Down(String),
}

/// One connection to an engine. Names fall into at most 64 lanes, which can fail separately.
#[async_trait::async_trait]
pub trait Backend: Send + Sync {
    fn lanes(&self) -> u32 {
        1
    }

    fn lane_of(&self, _name: Key) -> u32 {
        0
    }

    /// How long the engine may answer nothing at all before it counts as down.
    fn silence(&self) -> Duration;

    async fn probe(&self, lane: u32) -> Result<(), Fault>;

    async fn get(&self, name: Key, max_bytes: u64) -> Result<Option<Bytes>, Fault>;

    /// `lifetime` only lets the engine free the value; a reader that cares checks its age.
    async fn put(&self, name: Key, value: Bytes, lifetime: Option<Duration>) -> Result<(), Fault>;

    /// False if another node has the lease.
    async fn acquire(&self, name: Key) -> Result<bool, Fault>;

    async fn renew(&self, name: Key) -> Result<(), Fault>;

    async fn release(&self, name: Key) -> Result<(), Fault>;
}

pub enum Address {
    Valkey(valkey::Address),
    S3(Box<s3::Address>),
    Dir(dir::Directory),
}

impl Address {
    /// The error never repeats `url`, which may hold a password.
    pub fn parse(url: &str, options: &Options) -> Result<Self, String> {
        if url.starts_with("s3://") {
            return s3::Address::parse(url, options).map(|address| Self::S3(address.into()));
        }
        if url.starts_with("file://") {
            return dir::Directory::parse(url, options.shared_size).map(Self::Dir);
        }
        valkey::Address::parse(url, options.shared_connection.ca_bundle.as_deref()).map(Self::Valkey)
    }

    pub async fn connect(&self) -> Result<Arc<dyn Backend>, Fault> {
        match self {
            Self::Valkey(address) => Ok(Arc::new(address.connect().await?)),
            Self::Dir(directory) => Ok(Arc::new(directory.clone())),
            Self::S3(address) => Ok(Arc::new(address.connect().await?)),
        }
    }

    /// Without user or password.
    pub fn public(&self) -> String {
        match self {
            Self::Valkey(address) => address.public.clone(),
            Self::Dir(directory) => directory.location.to_string(),
            Self::S3(address) => address.location.to_string(),
        }
    }
}
