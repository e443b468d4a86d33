//! Multipart uploads.
//!
//! - All parts but the last have one size, as R2 demands.
//! - An upload that fails, is cancelled or is dropped is aborted, so that its parts aren't billed.

use std::collections::HashSet;
use std::fs::File;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use aws_sdk_s3::Client;
use aws_sdk_s3::types::{ChecksumAlgorithm, CompletedMultipartUpload, CompletedPart, EncodingType};
use bytes::Bytes;
use futures_util::stream::{FuturesUnordered, StreamExt};
use md5::{Digest, Md5};

use super::call::{Call, Kind};
use super::checksum::Algorithm;
use super::fault::Fault;
use super::get::unless_absent;
use super::labels::labelled;
use super::list::decode_key;
use super::payload::{Payload, Sender, unreadable};
use super::put::stored_as;
use super::{PutOptions, Store};
use crate::origin::object::bare_etag;
use crate::origin::policy::Ticket;
use crate::origin::{Condition, ObjectRef, Origin, StoreError, Watch, figures};

const MIB: u64 = 1 << 20;
/// Larger files go up in parts.
pub const SINGLE_PUT_BYTES: u64 = 8 * MIB;
const MOST_PARTS: u64 = 10_000;
const LARGEST_PART: u64 = 5 << 30;
/// A failure is reported only after the abort, which shouldn't wait out a dead store a second time.
const ABORT_TIMEOUT: Duration = Duration::from_secs(5);
const CANCEL_POLL: Duration = Duration::from_millis(100);
/// The slowest that a store is expected to join parts, in bytes a second.
const JOIN_RATE: u64 = 100 * MIB;

/// A multipart upload that was neither completed nor aborted.
#[derive(Clone, Debug)]
pub struct OpenUpload {
    pub key: String,
    pub id: String,
    pub initiated: Option<SystemTime>,
}

/// The size of the parts in which [`Store::upload`] sends a file; `None` for a single PUT.
pub fn part_size(size: u64) -> Option<u64> {
    part_bytes(size).filter(|_| size > SINGLE_PUT_BYTES)
}

/// Small enough to keep the connections of a fast link busy to the end, and large enough for 10,000 to suffice.
fn part_bytes(size: u64) -> Option<u64> {
    let bytes = (size / 1024).clamp(8 * MIB, 64 * MIB).max(size.div_ceil(MOST_PARTS)).next_multiple_of(MIB);
    (bytes <= LARGEST_PART).then_some(bytes)
}

/// An upload that has all its parts, and shows nothing until it is completed.
pub struct Parts {
    key: String,
    id: String,
    size: u64,
    parts: Vec<CompletedPart>,
}

pub(super) struct Multipart<'a> {
    store: &'a Store,
    key: &'a str,
    size: u64,
    part_bytes: u64,
    watch: &'a dyn Watch,
    ticket: Ticket,
    pub id: String,
    abort: Abort<'a>,
}

impl<'a> Multipart<'a> {
    pub async fn create(
        store: &'a Store,
        key: &'a str,
        size: u64,
        algorithm: Algorithm,
        options: &PutOptions,
        watch: &'a dyn Watch,
    ) -> Result<Self, StoreError> {
        let too_large =
            || StoreError::TooLarge { key: key.to_owned(), size, limit: MOST_PARTS * LARGEST_PART };
        let part_bytes = part_bytes(size).ok_or_else(too_large)?;
        if watch.cancelled() {
            return Err(StoreError::Cancelled);
        }
        let create = |client: Client| async move {
            let reply =
                labelled!(stored_as!(store, client.create_multipart_upload(), key), options.labels, key)
                    .set_checksum_algorithm(algorithm.is_crc32().then_some(ChecksumAlgorithm::Crc32))
                    .set_object_lock_mode(options.lock_mode())
                    .set_object_lock_retain_until_date(options.lock_date())
                    .send()
                    .await?;
            let id = reply.upload_id.ok_or_else(|| Fault::BadReply("it names no upload id".into()))?;
            Ok((id, reply.checksum_algorithm == Some(ChecksumAlgorithm::Crc32)))
        };
        let mut call = Call::new(store, Kind::Put, key);
        let began = SystemTime::now();
        watch.multipart_starting();
        let (id, checks_crc) = call.run(watch, create).await?;
        watch.multipart_started(&id);
        let abort = Abort { store, key, id: Some(id.clone()), watch };
        let mut upload = Self { store, key, size, part_bytes, watch, ticket: call.ticket, id, abort };
        if call.ambiguous
            && let Err(error) = upload.abort_twins(began).await
        {
            tracing::warn!("an empty multipart upload of {key} may be left open: {error}");
        }
        if algorithm == Algorithm::ConfirmedCrc32 && !checks_crc {
            upload.abort.unless(false).await;
            let (code, cause) = ("NotImplemented".into(), "it would not check a CRC-32".into());
            return Err(StoreError::Refused { action: call.action(), status: 501, code, cause });
        }
        Ok(upload)
    }

    /// Aborts the uploads that earlier tries created although their answers were lost: the empty ones of this key
    /// that are as new as ours.
    async fn abort_twins(&self, began: SystemTime) -> Result<(), StoreError> {
        let store = self.store.impatient(ABORT_TIMEOUT);
        let open = store.list_uploads(self.key).await?;
        // By the store's clock, which may differ from ours and count whole seconds.
        let span = began.elapsed().unwrap_or_default() + Duration::from_secs(1);
        let ours = open.iter().find(|upload| upload.id == self.id).and_then(|upload| upload.initiated);
        let Some(since) = ours.and_then(|ours| ours.checked_sub(span)) else { return Ok(()) };
        for twin in open.iter().filter(|upload| upload.key == self.key && upload.id != self.id) {
            if twin.initiated >= Some(since) && !store.has_parts(self.key, &twin.id).await? {
                store.abort_upload(self.key, &twin.id).await?;
            }
        }
        Ok(())
    }

    /// Runs `send` for each part's number and range. If one fails, the upload is aborted.
    pub async fn fill<F>(
        mut self,
        uses_link: bool,
        send: impl Fn(i32, Range<u64>) -> F,
    ) -> Result<Parts, StoreError>
    where
        F: Future<Output = Result<CompletedPart, StoreError>>,
    {
        let parts = self.send_parts(uses_link, send).await;
        self.abort.unless(parts.is_ok()).await;
        Ok(Parts { key: self.key.to_owned(), id: self.id.clone(), size: self.size, parts: parts? })
    }

    async fn send_parts<F>(
        &self,
        uses_link: bool,
        send: impl Fn(i32, Range<u64>) -> F,
    ) -> Result<Vec<CompletedPart>, StoreError>
    where
        F: Future<Output = Result<CompletedPart, StoreError>>,
    {
        let (window, count) = (&self.store.link().parts, self.size.div_ceil(self.part_bytes));
        let part = async |index: u64| {
            let mut place = window.enter_with(self.ticket).await;
            if self.watch.cancelled() {
                return Err(StoreError::Cancelled);
            }
            uses_link.then(|| place.begin());
            let range = index * self.part_bytes..((index + 1) * self.part_bytes).min(self.size);
            let part = send(index as i32 + 1, range.clone()).await?;
            place.end(range.end - range.start);
            self.watch.sent(range.end - range.start);
            Ok(part)
        };
        let parts = async {
            let (mut indexes, mut running, mut parts) = (0..count, FuturesUnordered::new(), Vec::new());
            loop {
                // Queue more parts than can run, so that a freed place goes to this upload and not to a younger one.
                let room = (2 * window.width()).saturating_sub(running.len());
                running.extend(indexes.by_ref().take(room).map(&part));
                let Some(sent) = running.next().await else { return Ok::<_, StoreError>(parts) };
                parts.push(sent?);
            }
        };
        let cancelled = async {
            while !self.watch.cancelled() {
                tokio::time::sleep(CANCEL_POLL).await;
            }
        };
        let mut parts = tokio::select! {
            parts = parts => parts?,
            () = cancelled => return Err(StoreError::Cancelled),
        };
        parts.sort_by_key(CompletedPart::part_number);
        Ok(parts)
    }
}

/// Aborts an upload, also when it is dropped, unless it is told not to.
struct Abort<'a> {
    store: &'a Store,
    key: &'a str,
    id: Option<String>,
    watch: &'a dyn Watch,
}

impl Abort<'_> {
    async fn unless(&mut self, is_kept: bool) {
        if let Some(id) = self.id.as_ref().filter(|_| !is_kept)
            && abort_or_warn(self.store, self.key, id).await
        {
            self.watch.multipart_ended();
        }
        self.id = None;
    }
}

impl Drop for Abort<'_> {
    fn drop(&mut self) {
        if let (Some(id), Ok(runtime)) = (self.id.take(), tokio::runtime::Handle::try_current()) {
            let (store, key) = (self.store.clone(), self.key.to_owned());
            runtime.spawn(async move { abort_or_warn(&store, &key, &id).await });
        }
    }
}

async fn abort_or_warn(store: &Store, key: &str, id: &str) -> bool {
    let outcome = store.impatient(ABORT_TIMEOUT).abort_upload(key, id).await;
    outcome.inspect_err(|error| tracing::warn!("a multipart upload of {key} is left open: {error}")).is_ok()
}

/// The ETag that S3 gives to an object made of these parts.
fn joined_etag(parts: &[CompletedPart]) -> Option<String> {
    let mut digest = Md5::new();
    for part in parts {
        digest.update(hex::decode(bare_etag(part.e_tag()?)).ok()?);
    }
    Some(format!("{}-{}", hex::encode(digest.finalize()), parts.len()))
}

impl Store {
    /// Sends the first `size` bytes of `file`, at least one. Nothing shows until [`Self::complete`].
    pub async fn stage_file(
        &self,
        key: &str,
        file: &Arc<File>,
        size: u64,
        options: &PutOptions,
        watch: &dyn Watch,
    ) -> Result<Parts, StoreError> {
        let part = |range, _| std::future::ready(Ok((Payload::File(file.clone(), range), ())));
        let in_parts = |algorithm| self.upload_parts((key, size), part, algorithm, options, watch);
        self.with_checksum(options, in_parts).await
    }

    /// Stores `size` bytes that are in no file. `begin` runs before each try of the whole upload. `part` then gives each
    /// range once, and is told the length of all but the last.
    pub async fn upload_from<B: Future<Output = ()>, P: Future<Output = Result<Bytes, StoreError>>>(
        &self,
        key: &str,
        size: u64,
        (begin, part): (impl Fn() -> B + Copy, impl Fn(Range<u64>, u64) -> P + Copy),
        options: &PutOptions,
        watch: &dyn Watch,
    ) -> Result<ObjectRef, StoreError> {
        let part = move |range: Range<u64>, part_bytes| async move {
            let memory = self.link().reserve(range.end - range.start).await;
            Ok((Payload::Memory(part(range, part_bytes).await?), memory))
        };
        let in_parts = |algorithm| async move {
            begin().await;
            self.upload_parts((key, size), part, algorithm, options, watch).await
        };
        let parts = self.with_checksum(options, in_parts).await?;
        Box::pin(self.complete_or_abort(parts, options, watch)).await
    }

    async fn with_checksum<F: Future<Output = Result<Parts, StoreError>>>(
        &self,
        options: &PutOptions,
        in_parts: impl Fn(Algorithm) -> F,
    ) -> Result<Parts, StoreError> {
        let (locked, is_minio) = (options.retain_until.is_some(), self.shared.sessions.is_minio());
        Box::pin(self.shared.checksums.with(locked, is_minio, in_parts)).await
    }

    /// Makes the object appear. After a failure the upload stays open, and this may be called again.
    pub async fn complete(
        &self,
        upload: &Parts,
        condition: &Condition,
        watch: &dyn Watch,
    ) -> Result<ObjectRef, StoreError> {
        let (key, size) = (upload.key.as_str(), upload.size);
        let parts = &CompletedMultipartUpload::builder().set_parts(Some(upload.parts.clone())).build();
        let complete = |client: Client| async move {
            let outcome = client
                .complete_multipart_upload()
                .bucket(self.bucket())
                .key(key)
                .upload_id(&upload.id)
                .multipart_upload(parts.clone())
                .set_if_none_match(condition.if_none_match())
                .set_if_match(condition.if_match())
                .send()
                .await;
            match outcome.map_err(Fault::from) {
                // The status is sent before the work is done, so only the ETag shows that it was.
                Ok(reply) if reply.e_tag.is_none() => Err(Fault::BadReply("it names no ETag".into())),
                Ok(reply) => Ok(ObjectRef::written(key, size, reply.e_tag(), reply.version_id())),
                // An upload that lost a race can't be completed again.
                Err(Fault::Answer(answer)) if answer.status == 409 && *condition != Condition::None => {
                    Err(Fault::Fatal(StoreError::Conflict { key: key.to_owned() }))
                }
                Err(fault) => Err(fault),
            }
        };
        let mut call = Call::new(self, Kind::Put, key);
        call.allowance = Duration::from_secs(size / JOIN_RATE);
        let error = match call.run(watch, complete).await {
            Ok(object) => {
                watch.multipart_ended();
                return Ok(object);
            }
            Err(error) => error,
        };
        // An earlier try whose answer was lost may have completed it.
        if (call.ambiguous || error.status() == Some(404))
            && error.status().is_some()
            && let Some(stored) = self.stat(key).await?
            && stored.size == size
            && Some(&stored.etag) == joined_etag(parts.parts()).as_ref()
        {
            watch.multipart_ended();
            return Ok(stored.object());
        }
        Err(if condition.failed(&error) { StoreError::Conflict { key: key.to_owned() } } else { error })
    }

    pub(super) async fn complete_or_abort(
        &self,
        upload: Parts,
        options: &PutOptions,
        watch: &dyn Watch,
    ) -> Result<ObjectRef, StoreError> {
        let mut open = Abort { store: self, key: &upload.key, id: Some(upload.id.clone()), watch };
        let outcome = match watch.may_commit() {
            true => self.complete(&upload, &options.condition, watch).await,
            false => Err(StoreError::Cancelled),
        };
        open.unless(outcome.is_ok()).await;
        outcome
    }

    /// What `part` gives beside a payload is kept until that has been sent.
    async fn upload_parts<K, P: Future<Output = Result<(Payload, K), StoreError>>>(
        &self,
        (key, size): (&str, u64),
        part: impl Fn(Range<u64>, u64) -> P + Copy,
        algorithm: Algorithm,
        options: &PutOptions,
        watch: &dyn Watch,
    ) -> Result<Parts, StoreError> {
        let upload = Multipart::create(self, key, size, algorithm, options, watch).await?;
        let (id, part_bytes) = (&upload.id.clone(), upload.part_bytes);
        let send = |number, range| async move {
            let (payload, _kept) = part(range, part_bytes).await?;
            let bytes = payload.len();
            let checksum =
                &payload.checksum(algorithm, self.link()).await.map_err(|error| unreadable(key, &error))?;
            let mut call = Call::new(self, Kind::Put, key);
            let sender = &Sender::new(payload, &call);
            let put = |client: Client| async move {
                let request = client
                    .upload_part()
                    .bucket(self.bucket())
                    .key(key)
                    .upload_id(id)
                    .part_number(number)
                    .content_length(bytes as i64)
                    .set_content_md5(checksum.md5.clone())
                    .set_checksum_crc32(checksum.crc32.clone())
                    .body(sender.body());
                let reply = request.send().await.map_err(|error| sender.blame(key, error))?;
                reply.e_tag.ok_or_else(|| Fault::BadReply("it names no ETag for a part".into()))
            };
            let etag = call.run(watch, put).await?;
            figures::WRITTEN_BYTES.add(bytes);
            let part = CompletedPart::builder().part_number(number).e_tag(etag);
            Ok(part.set_checksum_crc32(checksum.crc32.clone()).build())
        };
        upload.fill(true, send).await
    }

    /// Succeeds also when the upload is gone.
    pub async fn abort_upload(&self, key: &str, id: &str) -> Result<(), StoreError> {
        let abort = |client: Client| async move {
            Ok(client.abort_multipart_upload().bucket(self.bucket()).key(key).upload_id(id).send().await?)
        };
        unless_absent(Call::new(self, Kind::Delete, key).run(&(), abort).await).map(drop)
    }

    /// MinIO answers only for a whole key, so pass one where it is known.
    pub async fn list_uploads(&self, key_prefix: &str) -> Result<Vec<OpenUpload>, StoreError> {
        let mut uploads = Vec::new();
        let mut markers: (Option<String>, Option<String>) = (None, None);
        let mut seen = HashSet::new();
        while seen.insert(markers.clone()) {
            let (key_marker, id_marker) = &markers;
            let list = |client: Client| async move {
                let request = client
                    .list_multipart_uploads()
                    .bucket(self.bucket())
                    .prefix(key_prefix)
                    .encoding_type(EncodingType::Url)
                    .set_key_marker(key_marker.clone())
                    .set_upload_id_marker(id_marker.clone());
                Ok(request.send().await?)
            };
            let page = Call::new(self, Kind::List, key_prefix).run(&(), list).await?;
            let decode = |key| decode_key(key, page.encoding_type.as_ref());
            uploads.extend(page.uploads.unwrap_or_default().into_iter().filter_map(|upload| {
                let initiated = upload.initiated.and_then(|time| time.try_into().ok());
                Some(OpenUpload { key: decode(upload.key?), id: upload.upload_id?, initiated })
            }));
            if page.is_truncated != Some(true) {
                return Ok(uploads);
            }
            markers = (page.next_key_marker.map(decode), page.next_upload_id_marker);
        }
        Err(StoreError::endless_listing(self.identity(), key_prefix))
    }

    /// False also when the upload is gone.
    pub async fn has_parts(&self, key: &str, id: &str) -> Result<bool, StoreError> {
        let list = |client: Client| async move {
            Ok(client.list_parts().bucket(self.bucket()).key(key).upload_id(id).max_parts(1).send().await?)
        };
        let page = unless_absent(Call::new(self, Kind::List, key).run(&(), list).await)?;
        Ok(page.is_some_and(|page| !page.parts().is_empty()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parts_stay_within_the_limits_of_s3() {
        for size in
            [8 * MIB + 1, 1 << 30, 640_000 * MIB + 1, 1_000_000_000_000, 5 << 40, MOST_PARTS * LARGEST_PART]
        {
            let bytes = part_bytes(size).unwrap();
            assert!((5 * MIB..=LARGEST_PART).contains(&bytes), "{size}");
            assert!(size.div_ceil(bytes) <= MOST_PARTS, "{size}");
        }
        assert_eq!(part_bytes(MOST_PARTS * LARGEST_PART + 1), None);
        assert_eq!(part_bytes(u64::MAX), None);
    }
}
