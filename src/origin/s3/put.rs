//! Writing and deleting objects. An object appears whole or not at all.

use std::fs::File;
use std::sync::Arc;
use std::time::SystemTime;

use aws_sdk_s3::Client;
use aws_sdk_s3::primitives::DateTime;
use aws_sdk_s3::types::{
    ObjectLockMode, ObjectLockRetention, ObjectLockRetentionMode, ServerSideEncryption, StorageClass,
};
use bytes::Bytes;

use super::call::{Call, Kind};
use super::checksum::{Algorithm, Checksum};
use super::fault::Fault;
use super::get::unless_absent;
use super::labels::{Labels, labelled};
use super::lean::{Ask, Lean};
use super::multipart::SINGLE_PUT_BYTES;
use super::payload::{Payload, Sender, unreadable};
use super::session::Session;
use super::{Store, arrival};
use crate::config::Options;
use crate::origin::object::quoted_etag;
use crate::origin::wire::MOST_BODY_BYTES;
use crate::origin::{
    Condition, HIDDEN_DIR, ObjectRef, Priority, SYMLINK_SUFFIX, StoreError, Urgency, Watch, figures,
};

/// Bookkeeping of up to this size goes ahead of other writes, and outside `upload_limit`.
const MOST_URGENT_BYTES: u64 = 64 << 10;

impl Condition {
    pub(super) fn if_none_match(&self) -> Option<String> {
        (*self == Self::IfAbsent).then(|| "*".to_owned())
    }

    pub(super) fn if_match(&self) -> Option<String> {
        if let Self::IfMatch(etag) = self { Some(quoted_etag(etag)) } else { None }
    }

    /// Whether `error` says that this condition didn't hold.
    pub(super) fn failed(&self, error: &StoreError) -> bool {
        let StoreError::Refused { status, code, .. } = error else { return false };
        match self {
            Self::None => false,
            Self::IfAbsent => *status == 412,
            Self::IfMatch(_) => *status == 412 || code == "NoSuchKey",
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct PutOptions {
    /// When it fails the error is [`StoreError::Conflict`].
    pub condition: Condition,
    /// Object Lock retention, in governance mode.
    pub retain_until: Option<SystemTime>,
    pub labels: Labels,
}

impl PutOptions {
    /// Governance, since a mistyped duration in compliance mode can be undone by nobody.
    pub(super) fn lock_mode(&self) -> Option<ObjectLockMode> {
        self.retain_until.map(|_| ObjectLockMode::Governance)
    }

    pub(super) fn lock_date(&self) -> Option<DateTime> {
        self.retain_until.map(whole_seconds)
    }
}

fn whole_seconds(time: SystemTime) -> DateTime {
    DateTime::from_secs(DateTime::from(time).secs())
}

/// How new objects are kept.
pub(super) struct Storage {
    pub class: Option<StorageClass>,
    pub encryption: Option<ServerSideEncryption>,
    pub kms_key: Option<String>,
    pub copy_limit: u64,
}

impl Storage {
    pub fn new(options: &Options) -> Self {
        Self {
            class: options.storage_class.as_deref().map(StorageClass::from),
            encryption: options.sse.as_deref().map(ServerSideEncryption::from),
            kms_key: options.sse_kms_key.clone(),
            copy_limit: options.copy_limit,
        }
    }

    /// Only files and packs get the class: in an archive class, the rest could not be read back. A probe gets it
    /// too, so that a mount finds out if it is refused.
    pub fn class_for(&self, key: &str) -> Option<StorageClass> {
        let is_file = !(key.ends_with('/') || key.ends_with(SYMLINK_SUFFIX) || is_bookkeeping(key));
        self.class.clone().filter(|_| is_file || super::probe::is_probe(key))
    }
}

fn is_bookkeeping(key: &str) -> bool {
    let mut names = key.split('/');
    names.any(|name| name == HIDDEN_DIR) && names.next() != Some("packs")
}

/// Applies [`Storage`] to a request that creates an object. The SDK's builders share no trait.
macro_rules! stored_as {
    ($store:expr, $request:expr, $key:expr) => {
        $request
            .bucket($store.bucket())
            .key($key)
            .set_storage_class($store.shared.storage.class_for($key))
            .set_server_side_encryption($store.shared.storage.encryption.clone())
            .set_ssekms_key_id($store.shared.storage.kms_key.clone())
    };
}
pub(super) use stored_as;

impl Store {
    pub async fn put(&self, key: &str, bytes: Bytes, options: &PutOptions) -> Result<ObjectRef, StoreError> {
        self.put_watched(key, &bytes, options, &()).await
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
        if len > SINGLE_PUT_BYTES {
            let parts = self.stage_file(key, &file, len, options, watch).await?;
            return Box::pin(self.complete_or_abort(parts, options, watch)).await;
        }
        // Read whole beforehand: once the last byte of a PUT is sent, nothing can hold the object back.
        let _room = self.link().reserve(len).await;
        let bytes =
            Payload::File(file, 0..len).read(0..len).await.map_err(|error| unreadable(key, &error))?;
        if watch.cancelled() || !watch.may_commit() {
            return Err(StoreError::Cancelled);
        }
        self.put_watched(key, &bytes, options, watch).await
    }

    async fn put_watched(
        &self,
        key: &str,
        bytes: &Bytes,
        options: &PutOptions,
        watch: &dyn Watch,
    ) -> Result<ObjectRef, StoreError> {
        let put = |algorithm| self.put_with(key, bytes, algorithm, options, watch);
        let object = self.shared.checksums.with(options.retain_until.is_some(), false, put).await?;
        figures::WRITTEN_BYTES.add(object.size);
        watch.sent(object.size);
        Ok(object)
    }

    async fn put_with(
        &self,
        key: &str,
        bytes: &Bytes,
        algorithm: Algorithm,
        options: &PutOptions,
        watch: &dyn Watch,
    ) -> Result<ObjectRef, StoreError> {
        let payload = Payload::Memory(bytes.clone());
        let size = payload.len();
        let checksum =
            &payload.checksum(algorithm, self.link()).await.map_err(|error| unreadable(key, &error))?;
        let mut call = Call::new(self, Kind::Put, key);
        // A lease that queued behind a checkpoint's parts would run out.
        let is_urgent = is_bookkeeping(key) && size <= MOST_URGENT_BYTES;
        if is_urgent {
            call.urgency = Urgency::new(Priority::Demand);
        }
        let sender = &Sender::new(payload, &call);
        let put_by_sdk = |client: Client| async move {
            let reply = labelled!(stored_as!(self, client.put_object(), key), options.labels, key)
                .content_length(size as i64)
                .set_content_md5(checksum.md5.clone())
                .set_checksum_crc32(checksum.crc32.clone())
                .set_if_none_match(options.condition.if_none_match())
                .set_if_match(options.condition.if_match())
                .set_object_lock_mode(options.lock_mode())
                .set_object_lock_retain_until_date(options.lock_date())
                .body(if is_urgent { bytes.clone().into() } else { sender.body() })
                .send()
                .await?;
            Ok(ObjectRef::written(key, size, reply.e_tag(), reply.version_id()))
        };
        let is_plain = options.labels == Labels::default() && options.retain_until.is_none();
        let is_lean = is_plain && !is_urgent && bytes.len() <= MOST_BODY_BYTES;
        let progress = &call.progress.clone();
        let put = |session: Arc<Session>| async move {
            if let Some(lean) =
                session.lean.as_ref().filter(|_| is_lean && self.link().upload_pacer().is_none())
                && let Some(object) = self.put_lean(lean, key, bytes, checksum, options).await?
            {
                return Ok(object);
            }
            Box::pin(arrival::noting(Some(progress.clone()), put_by_sdk(session.client.clone()))).await
        };
        match call.hold(watch, put).await.map(|(object, _slot)| object) {
            Err(error) if options.condition.failed(&error) => {
                // The conflicting object may be from our own earlier try, whose answer was lost.
                let stored = if call.ambiguous { self.get_whole(key, size).await } else { Ok(None) };
                match stored {
                    Ok(Some((stored, listed))) if stored == bytes => Ok(listed.object()),
                    Ok(_) | Err(StoreError::TooLarge { .. }) => {
                        Err(StoreError::Conflict { key: key.to_owned() })
                    }
                    Err(error) => Err(error),
                }
            }
            outcome => outcome,
        }
    }

    /// `None` where only the SDK can reach the store.
    async fn put_lean(
        &self,
        lean: &Lean,
        key: &str,
        bytes: &[u8],
        checksum: &Checksum,
        PutOptions { condition, labels, .. }: &PutOptions,
    ) -> Result<Option<ObjectRef>, Fault> {
        let (storage, content_type) = (&self.shared.storage, labels.type_for(key));
        let (class, if_match, if_none_match) =
            (storage.class_for(key), condition.if_match(), condition.if_none_match());
        let headers = &[
            ("content-md5", checksum.md5.as_deref()),
            ("content-type", content_type.as_deref().or(Some("application/octet-stream"))),
            ("if-match", if_match.as_deref()),
            ("if-none-match", if_none_match.as_deref()),
            ("x-amz-checksum-crc32", checksum.crc32.as_deref()),
            ("x-amz-server-side-encryption", storage.encryption.as_ref().map(ServerSideEncryption::as_str)),
            ("x-amz-server-side-encryption-aws-kms-key-id", storage.kms_key.as_deref()),
            ("x-amz-storage-class", class.as_ref().map(StorageClass::as_str)),
        ];
        let reply = lean.send(&Ask { key, version_id: None, headers, body: Some(bytes) }).await?;
        let size = bytes.len() as u64;
        Ok(reply.map(|it| ObjectRef::written(key, size, it.header("etag"), it.header("x-amz-version-id"))))
    }

    /// Sets Object Lock retention on a stored version, as [`PutOptions::retain_until`] does on a new one.
    pub async fn retain(&self, object: &ObjectRef, until: SystemTime) -> Result<(), StoreError> {
        let retention = &ObjectLockRetention::builder()
            .mode(ObjectLockRetentionMode::Governance)
            .retain_until_date(whole_seconds(until))
            .build();
        let retain = |client: Client| async move {
            let request = client.put_object_retention().bucket(self.bucket()).key(&object.key);
            Ok(request.set_version_id(object.version_id.clone()).retention(retention.clone()).send().await?)
        };
        Call::new(self, Kind::Put, &object.key).run(&(), retain).await.map(drop)
    }

    /// Succeeds also when the key is absent.
    pub async fn delete(&self, key: &str) -> Result<(), StoreError> {
        let delete = |client: Client| async move {
            Ok(client.delete_object().bucket(self.bucket()).key(key).send().await?)
        };
        unless_absent(Call::new(self, Kind::Delete, key).run(&(), delete).await).map(drop)
    }
}
