//! Copies within the store, for renames.

use std::ops::Range;
use std::time::Duration;

use aws_sdk_s3::Client;
use aws_sdk_s3::types::{CompletedPart, MetadataDirective};
use percent_encoding::utf8_percent_encode;

use super::call::{Call, Kind};
use super::checksum::Algorithm;
use super::fault::Fault;
use super::labels::labelled;
use super::lean::IN_PATH;
use super::multipart::{Multipart, Parts};
use super::put::stored_as;
use super::{PutOptions, Store};
use crate::origin::object::{content_type, quoted_etag};
use crate::origin::{ObjectRef, StoreError, Watch};

/// The slowest that a store is expected to copy, in bytes a second. It is silent meanwhile.
const COPY_RATE: u64 = 10 << 20;

struct Copy<'a> {
    store: &'a Store,
    /// The source, as its header wants it.
    from: String,
    from_key: String,
    if_match: Option<String>,
    to_key: &'a str,
    watch: &'a dyn Watch,
}

impl Store {
    /// Copies one version within the bucket; [`StoreError::Replaced`] if it is gone.
    pub async fn copy(
        &self,
        source: &ObjectRef,
        to_key: &str,
        watch: &dyn Watch,
    ) -> Result<ObjectRef, StoreError> {
        if source.size > self.shared.storage.copy_limit.max(1) {
            let parts = self.stage_copy(source, to_key, watch).await?;
            return Box::pin(self.complete_or_abort(parts, &PutOptions::default(), watch)).await;
        }
        Copy::new(self, source, to_key, watch).whole(source.size).await.map_err(replaced(source))
    }

    /// As [`Self::copy`], but nothing shows until [`Self::complete`]. The source must not be empty.
    pub async fn stage_copy(
        &self,
        source: &ObjectRef,
        to_key: &str,
        watch: &dyn Watch,
    ) -> Result<Parts, StoreError> {
        let copy = Copy::new(self, source, to_key, watch);
        Box::pin(copy.in_parts(source.size)).await.map_err(replaced(source))
    }
}

fn replaced(source: &ObjectRef) -> impl Fn(StoreError) -> StoreError {
    |error| match &error {
        StoreError::Refused { status: 404 | 412, .. } if !error.is_upload_gone() => {
            StoreError::Replaced { key: source.key.clone() }
        }
        _ => error,
    }
}

impl<'a> Copy<'a> {
    fn new(store: &'a Store, source: &ObjectRef, to_key: &'a str, watch: &'a dyn Watch) -> Self {
        Self {
            store,
            from: format!("{}/{}", store.bucket(), utf8_percent_encode(&source.key, IN_PATH)),
            from_key: source.key.clone(),
            if_match: source.etag.as_deref().filter(|etag| !etag.is_empty()).map(quoted_etag),
            to_key,
            watch,
        }
    }

    fn call(&self, bytes: u64) -> Call {
        let mut call = Call::new(self.store, Kind::Put, self.to_key);
        call.allowance = Duration::from_secs(bytes / COPY_RATE);
        call
    }

    async fn whole(&self, size: u64) -> Result<ObjectRef, StoreError> {
        if self.watch.cancelled() || !self.watch.may_commit() {
            return Err(StoreError::Cancelled);
        }
        // The store keeps the labels by itself, but a temporary name has given no type.
        let gains_type = content_type(&self.from_key).is_none() && content_type(self.to_key).is_some();
        let labels = &if gains_type { Some(self.store.labels(&self.from_key).await?) } else { None };
        let copy = |client: Client| async move {
            let mut request = stored_as!(self.store, client.copy_object(), self.to_key);
            if let Some(labels) = labels {
                request =
                    labelled!(request, labels, self.to_key).metadata_directive(MetadataDirective::Replace);
            }
            let reply = request
                .copy_source(&self.from)
                .set_copy_source_if_match(self.if_match.clone())
                .send()
                .await?;
            let etag = confirmed(reply.copy_object_result().and_then(|result| result.e_tag()))?;
            Ok(ObjectRef::written(self.to_key, size, Some(etag), reply.version_id()))
        };
        let object = self.call(size).run(self.watch, copy).await?;
        self.watch.sent(size);
        Ok(object)
    }

    async fn in_parts(&self, size: u64) -> Result<Parts, StoreError> {
        let options =
            PutOptions { labels: self.store.labels(&self.from_key).await?, ..PutOptions::default() };
        let upload =
            Multipart::create(self.store, self.to_key, size, Algorithm::None, &options, self.watch).await?;
        let id = upload.id.clone();
        upload.fill(false, |number, range| self.part(&id, number, range)).await
    }

    async fn part(&self, id: &str, number: i32, range: Range<u64>) -> Result<CompletedPart, StoreError> {
        let copy = |client: Client| async move {
            let reply = client
                .upload_part_copy()
                .bucket(self.store.bucket())
                .key(self.to_key)
                .upload_id(id)
                .part_number(number)
                .copy_source(&self.from)
                .copy_source_range(format!("bytes={}-{}", range.start, range.end - 1))
                .set_copy_source_if_match(self.if_match.clone())
                .send()
                .await?;
            let etag = confirmed(reply.copy_part_result().and_then(|result| result.e_tag()))?;
            Ok(CompletedPart::builder().part_number(number).e_tag(etag).build())
        };
        self.call(range.end - range.start).run(self.watch, copy).await
    }
}

/// A copy's status is sent before its work is done, so only the ETag shows that it was.
fn confirmed(etag: Option<&str>) -> Result<&str, Fault> {
    etag.ok_or_else(|| Fault::BadReply("it names no ETag for the copy".into()))
}
