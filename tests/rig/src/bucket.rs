//! A bucket, seen through an S3 client that shares no code with warmfs and bypasses the proxy.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use aws_sdk_s3::Client;
use aws_sdk_s3::config::retry::RetryConfig;
use aws_sdk_s3::config::{
    BehaviorVersion, Credentials, Region, RequestChecksumCalculation, ResponseChecksumValidation,
    StalledStreamProtectionConfig,
};
use aws_sdk_s3::error::{DisplayErrorContext, SdkError};
use aws_sdk_s3::types::{BucketVersioningStatus, VersioningConfiguration};
use futures_util::{StreamExt, stream};
use tokio::runtime::Runtime;

use crate::server::{Endpoint, Server};

const PARALLEL_REQUESTS: usize = 16;

static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| {
    tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build().expect("a runtime")
});

/// A multipart upload that was neither completed nor aborted.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct OpenUpload {
    pub key: String,
    pub id: String,
}

/// Keys and prefixes are whole: nothing is added to them. Call from outside any tokio runtime.
#[derive(Clone)]
pub struct Bucket {
    pub name: String,
    pub endpoint: Endpoint,
    /// For what the methods lack: `bucket.call(bucket.client.head_object().bucket(..).key(..).send())`.
    pub client: Client,
}

impl Bucket {
    /// A new, empty bucket on the shared server.
    pub fn fresh() -> Self {
        Self::create(false)
    }

    /// A fresh bucket that keeps every version.
    pub fn versioned() -> Self {
        let bucket = Self::fresh();
        let enabled = VersioningConfiguration::builder().status(BucketVersioningStatus::Enabled).build();
        let request = bucket.client.put_bucket_versioning().bucket(&bucket.name);
        bucket.call(request.versioning_configuration(enabled).send());
        bucket
    }

    /// A fresh bucket with Object Lock, and so with versions.
    pub fn with_object_lock() -> Self {
        Self::create(true)
    }

    /// The bucket of this name on any server, made if it is missing.
    pub fn named(endpoint: &Endpoint, name: &str) -> Self {
        let bucket = Self::connect(endpoint, name.to_owned());
        if RUNTIME.block_on(bucket.client.head_bucket().bucket(name).send()).is_err() {
            bucket.call(bucket.client.create_bucket().bucket(name).send());
        }
        bucket
    }

    fn create(object_lock: bool) -> Self {
        let bucket = Self::connect(&Server::shared().endpoint, format!("test-{:08x}", fastrand::u32(..)));
        let request = bucket.client.create_bucket().bucket(&bucket.name);
        bucket.call(request.set_object_lock_enabled_for_bucket(object_lock.then_some(true)).send());
        bucket
    }

    fn connect(endpoint: &Endpoint, name: String) -> Self {
        let credentials = Credentials::new(&endpoint.access_key, &endpoint.secret_key, None, None, "rig");
        let config = aws_sdk_s3::Config::builder()
            .behavior_version(BehaviorVersion::latest())
            .http_client(aws_smithy_http_client::Builder::new().build_http())
            .endpoint_url(endpoint.url())
            .force_path_style(true)
            .region(Region::new(endpoint.region.clone()))
            .credentials_provider(credentials)
            .retry_config(RetryConfig::standard().with_max_attempts(6))
            .stalled_stream_protection(StalledStreamProtectionConfig::disabled())
            .request_checksum_calculation(RequestChecksumCalculation::WhenRequired)
            .response_checksum_validation(ResponseChecksumValidation::WhenRequired);
        Self { name, endpoint: endpoint.clone(), client: Client::from_conf(config.build()) }
    }

    /// Runs a request of [`client`](Self::client), and panics if it fails.
    #[track_caller]
    pub fn call<T, E: std::error::Error>(&self, request: impl Future<Output = Result<T, E>>) -> T {
        match RUNTIME.block_on(request) {
            Ok(value) => value,
            Err(error) => panic!("a request to {} failed: {}", self.name, DisplayErrorContext(error)),
        }
    }

    /// `s3://bucket/prefix`.
    pub fn url(&self, prefix: &str) -> String {
        format!("s3://{}/{prefix}", self.name)
    }

    /// Lets unsigned requests do these things, such as `["s3:GetObject", "s3:ListBucket"]` or `["s3:*"]`.
    /// With `-o anonymous`, the first pair is a user who may only read.
    pub fn allow_anonymous(&self, actions: &[&str]) {
        let arn = format!("arn:aws:s3:::{}", self.name);
        let policy = serde_json::json!({"Version": "2012-10-17", "Statement": [{
            "Effect": "Allow", "Principal": {"AWS": ["*"]},
            "Action": actions, "Resource": [arn, format!("{arn}/*")],
        }]});
        self.call(self.client.put_bucket_policy().bucket(&self.name).policy(policy.to_string()).send());
    }

    #[track_caller]
    pub fn put(&self, key: &str, bytes: impl AsRef<[u8]>) {
        self.put_many([(key, bytes)]);
    }

    /// Stores `(key, bytes)` pairs in parallel.
    #[track_caller]
    pub fn put_many(&self, objects: impl IntoIterator<Item = (impl AsRef<str>, impl AsRef<[u8]>)>) {
        self.call_each(objects.into_iter().map(|(key, bytes)| {
            let request = self.client.put_object().bucket(&self.name).key(key.as_ref());
            request.body(bytes.as_ref().to_vec().into()).send()
        }));
    }

    #[track_caller]
    pub fn get(&self, key: &str) -> Vec<u8> {
        let Some(bytes) = self.try_get(key) else { panic!("{} is not in the store", self.url(key)) };
        bytes
    }

    /// `None` if there is no such object.
    #[track_caller]
    pub fn try_get(&self, key: &str) -> Option<Vec<u8>> {
        let reply = self.call(unless_missing(self.client.get_object().bucket(&self.name).key(key).send()))?;
        Some(self.call(reply.body.collect()).to_vec())
    }

    #[track_caller]
    pub fn exists(&self, key: &str) -> bool {
        self.call(unless_missing(self.client.head_object().bucket(&self.name).key(key).send())).is_some()
    }

    /// The keys that start with `prefix`, sorted.
    #[track_caller]
    pub fn list(&self, prefix: &str) -> Vec<String> {
        self.sizes(prefix).into_keys().collect()
    }

    /// The size of each object whose key starts with `prefix`.
    #[track_caller]
    pub fn sizes(&self, prefix: &str) -> BTreeMap<String, u64> {
        let request = self.client.list_objects_v2().bucket(&self.name).prefix(prefix);
        let pages = self.call(request.into_paginator().send().try_collect());
        let objects = pages.into_iter().flat_map(|page| page.contents.unwrap_or_default());
        objects.filter_map(|object| Some((object.key?, object.size?.cast_unsigned()))).collect()
    }

    /// What [`files_under`](crate::files_under) gives for a directory: contents by path below the
    /// directory `prefix`, without directory markers and `.warmfs/`.
    #[track_caller]
    pub fn files(&self, prefix: &str) -> BTreeMap<String, Vec<u8>> {
        let prefix = if prefix.is_empty() { String::new() } else { format!("{}/", prefix.trim_matches('/')) };
        let keys = self.list(&prefix).into_iter();
        keys.filter(|key| !key.ends_with('/') && !key.split('/').any(|name| name == ".warmfs"))
            .filter_map(|key| Some((key[prefix.len()..].to_owned(), self.try_get(&key)?)))
            .collect()
    }

    #[track_caller]
    pub fn delete(&self, key: &str) {
        self.call(self.client.delete_object().bucket(&self.name).key(key).send());
    }

    /// Deletes every object whose key starts with `prefix`.
    #[track_caller]
    pub fn delete_all(&self, prefix: &str) {
        let keys = self.list(prefix).into_iter();
        self.call_each(keys.map(|key| self.client.delete_object().bucket(&self.name).key(key).send()));
    }

    /// Opens a multipart upload, as another client might have, and leaves it open.
    #[track_caller]
    pub fn start_upload(&self, key: &str) -> OpenUpload {
        let reply = self.call(self.client.create_multipart_upload().bucket(&self.name).key(key).send());
        OpenUpload { key: key.to_owned(), id: reply.upload_id.expect("an upload id") }
    }

    #[track_caller]
    pub fn open_uploads(&self) -> Vec<OpenUpload> {
        let reply = self.call(self.client.list_multipart_uploads().bucket(&self.name).send());
        let uploads = reply.uploads.unwrap_or_default().into_iter();
        let uploads =
            uploads.filter_map(|upload| Some(OpenUpload { key: upload.key?, id: upload.upload_id? }));
        // MinIO lists the uploads of all its buckets.
        uploads.filter(|upload| self.has_upload(upload)).collect()
    }

    fn has_upload(&self, upload: &OpenUpload) -> bool {
        let request = self.client.list_parts().bucket(&self.name).key(&upload.key).upload_id(&upload.id);
        self.call(unless_missing(request.send())).is_some()
    }

    #[track_caller]
    fn call_each<T, E: std::error::Error>(
        &self,
        requests: impl Iterator<Item: Future<Output = Result<T, E>>>,
    ) {
        self.call(async {
            let mut replies = stream::iter(requests).buffer_unordered(PARALLEL_REQUESTS);
            while let Some(reply) = replies.next().await {
                reply?;
            }
            Ok::<_, E>(())
        });
    }
}

/// Turns a 404 into `None`.
async fn unless_missing<T, E>(
    request: impl Future<Output = Result<T, SdkError<E>>>,
) -> Result<Option<T>, SdkError<E>> {
    match request.await {
        Err(error) if error.raw_response().is_some_and(|raw| raw.status().as_u16() == 404) => Ok(None),
        reply => reply.map(Some),
    }
}
