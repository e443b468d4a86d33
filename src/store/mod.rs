//! The object store: the only code that knows aws-sdk-s3.
#![allow(unused_variables)]

mod error;
pub mod figures;
mod object;

use std::fs::File;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use bytes::Bytes;

use crate::config::{Connection, Options};
pub use error::StoreError;
pub use object::*;

/// One object as LIST or HEAD shows it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Listed {
    /// The whole key, decoded.
    pub key: String,
    pub size: u64,
    /// Without quotes. Empty where the store gives none.
    pub etag: String,
    pub modified: SystemTime,
}

impl Listed {
    /// The version that was seen.
    pub fn object(&self) -> ObjectRef {
        todo!()
    }
}

#[derive(Clone, Debug, Default)]
pub struct ListRequest {
    pub prefix: String,
    /// Whether to fold keys at `/` into `prefixes`.
    pub delimiter: bool,
    pub start_after: Option<String>,
    /// The `next` of the page before. Keep the other fields as they were.
    pub token: Option<String>,
    /// `None` leaves it to the store, which mostly means 1,000.
    pub max_keys: Option<u32>,
}

/// In the store's order. A page may be short or empty: only `next == None` ends a listing.
#[derive(Clone, Debug, Default)]
pub struct ListPage {
    pub objects: Vec<Listed>,
    /// Whole prefixes, each ending in `/`.
    pub prefixes: Vec<String>,
    pub next: Option<String>,
}

/// Who waits for a read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Priority {
    Demand,
    Readahead,
    Background,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Condition {
    #[default]
    None,
    IfAbsent,
    /// An ETag without quotes.
    IfMatch(String),
}

#[derive(Clone, Debug, Default)]
pub struct PutOptions {
    /// When it fails the error is [`StoreError::Conflict`].
    pub condition: Condition,
    /// Object Lock retention.
    pub retain_until: Option<SystemTime>,
}

/// Follows and steers one upload or copy. `&()` watches nothing.
pub trait Watch: Send + Sync {
    /// A multipart upload is about to be created; its id isn't known yet.
    fn multipart_starting(&self) {}
    fn multipart_started(&self, _id: &str) {}
    /// It was completed or aborted. Not called if the abort failed too.
    fn multipart_ended(&self) {}
    /// So many more bytes are in the store.
    fn sent(&self, _bytes: u64) {}
    /// A request failed and will be tried again.
    fn retrying(&self, _error: &StoreError) {}
    /// Asked once all bytes are read, before the object can appear. False cancels.
    fn may_commit(&self) -> bool {
        true
    }
    /// Polled between parts and between tries.
    fn cancelled(&self) -> bool {
        false
    }
}

impl Watch for () {}

/// A multipart upload that was neither completed nor aborted.
#[derive(Clone, Debug)]
pub struct OpenUpload {
    pub key: String,
    pub id: String,
    pub initiated: Option<SystemTime>,
}

/// What one request shows of the server.
#[derive(Clone, Debug)]
pub struct ServerInfo {
    /// The `Server` header.
    pub name: Option<String>,
    pub region: String,
    /// This machine's clock minus the server's.
    pub clock_skew_seconds: Option<i64>,
    pub latency: Duration,
}

/// The bytes of one range, in order. Dropping it ends the request.
pub struct Body {}

impl Body {
    /// The next bytes; `None` only after the whole range. Cut and stalled bodies are resumed.
    pub async fn next(&mut self) -> Result<Option<Bytes>, StoreError> {
        todo!()
    }

    /// All that is left, in one buffer.
    pub async fn collect(self) -> Result<Bytes, StoreError> {
        todo!()
    }
}

/// One bucket. Retries, timeouts, hedging and limits are all inside.
#[derive(Clone)]
pub struct Store {}

impl Store {
    /// Resolves endpoint, region and credentials. Sends no request: the first call finds a wrong bucket,
    /// key or endpoint, within seconds, since a store that never answered isn't waited for.
    pub async fn connect(bucket: &str, options: &Options) -> Result<Self, StoreError> {
        todo!()
    }

    /// Endpoint and bucket, for cache keys.
    pub fn identity(&self) -> &str {
        todo!()
    }

    pub fn bucket(&self) -> &str {
        todo!()
    }

    /// The same client with a `timeout` no longer than this.
    pub fn impatient(&self, timeout: Duration) -> Self {
        todo!()
    }

    /// As resolved from options and environment. Holds no secret.
    pub fn connection(&self) -> Connection {
        todo!()
    }

    pub async fn list_page(&self, request: &ListRequest) -> Result<ListPage, StoreError> {
        todo!()
    }

    /// Every object under `prefix`, sorted by key.
    pub async fn list_all(&self, prefix: &str) -> Result<Vec<Listed>, StoreError> {
        todo!()
    }

    pub async fn head(&self, key: &str) -> Result<Option<Listed>, StoreError> {
        todo!()
    }

    /// The current version of `key`, whole; [`StoreError::TooLarge`] past `max_bytes`.
    pub async fn get_small(&self, key: &str, max_bytes: u64) -> Result<Option<(Bytes, Listed)>, StoreError> {
        todo!()
    }

    /// A range of one version, clipped to its size; [`StoreError::Replaced`] if that version is gone.
    pub async fn get(
        &self,
        object: &ObjectRef,
        range: Range<u64>,
        priority: Priority,
    ) -> Result<Body, StoreError> {
        todo!()
    }

    pub async fn put(&self, key: &str, bytes: Bytes, options: &PutOptions) -> Result<ObjectRef, StoreError> {
        todo!()
    }

    /// Stores the first `len` bytes of `file`. A failed or cancelled upload aborts its multipart upload.
    pub async fn upload(
        &self,
        key: &str,
        file: Arc<File>,
        len: u64,
        options: &PutOptions,
        watch: &dyn Watch,
    ) -> Result<ObjectRef, StoreError> {
        todo!()
    }

    /// Copies one version within the bucket; [`StoreError::Replaced`] if it is gone.
    pub async fn copy(
        &self,
        source: &ObjectRef,
        to_key: &str,
        watch: &dyn Watch,
    ) -> Result<ObjectRef, StoreError> {
        todo!()
    }

    /// Succeeds also when the key is absent.
    pub async fn delete(&self, key: &str) -> Result<(), StoreError> {
        todo!()
    }

    /// Succeeds also when the upload is gone.
    pub async fn abort_upload(&self, key: &str, id: &str) -> Result<(), StoreError> {
        todo!()
    }

    /// MinIO answers only for a whole key, so pass one where it is known.
    pub async fn list_uploads(&self, key_prefix: &str) -> Result<Vec<OpenUpload>, StoreError> {
        todo!()
    }

    pub async fn has_parts(&self, key: &str, id: &str) -> Result<bool, StoreError> {
        todo!()
    }

    /// Whether [`Condition`]s are enforced. Writes and deletes a small object in `prefix`'s hidden directory.
    pub async fn honours_conditions(&self, prefix: &str) -> Result<bool, StoreError> {
        todo!()
    }

    /// Answers even when the credentials are refused.
    pub async fn server_info(&self) -> Result<ServerInfo, StoreError> {
        todo!()
    }
}
