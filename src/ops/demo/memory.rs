//! An S3 store in memory, with as much of the protocol as warmfs and common clients use.
//!
//! It keeps no versions, and a bucket comes into being when it is first named.

use std::collections::BTreeMap;
use std::ops::Bound;
use std::sync::Arc;
use std::time::SystemTime;

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::{Bytes, BytesMut};
use futures_util::TryStreamExt;
use md5::{Digest, Md5};
use parking_lot::Mutex;
use s3s::dto::*;
use s3s::{S3, S3Request, S3Response, S3Result, s3_error};

const PAGE_KEYS: i32 = 1000;

/// An object or a part.
#[derive(Clone)]
struct Stored {
    bytes: Bytes,
    etag: String,
    modified: Timestamp,
}

impl Stored {
    fn new(bytes: Bytes) -> Self {
        Self { etag: hex::encode(Md5::digest(&bytes)), bytes, modified: SystemTime::now().into() }
    }

    async fn receive(body: Option<StreamingBlob>, content_md5: Option<String>) -> S3Result<Self> {
        let mut bytes = BytesMut::new();
        if let Some(mut body) = body {
            while let Some(chunk) = body.try_next().await.map_err(|_| s3_error!(IncompleteBody))? {
                bytes.extend_from_slice(&chunk);
            }
        }
        let stored = Self::new(bytes.freeze());
        match content_md5.map(|sum| BASE64_STANDARD.decode(sum).map(hex::encode)) {
            Some(sum) if sum.as_ref() != Ok(&stored.etag) => Err(s3_error!(BadDigest)),
            _ => Ok(stored),
        }
    }

    fn etag(&self) -> Option<ETag> {
        Some(ETag::Strong(self.etag.clone()))
    }

    fn size(&self) -> Option<i64> {
        Some(self.bytes.len() as i64)
    }

    fn matches(&self, condition: &ETagCondition) -> bool {
        condition.as_etag().is_none_or(|etag| etag.value() == self.etag)
    }

    fn slice(&self, range: Range) -> S3Result<(Bytes, String)> {
        let range = range.check(self.bytes.len() as u64)?;
        let header = format!("bytes {}-{}/{}", range.start, range.end.saturating_sub(1), self.bytes.len());
        Ok((self.bytes.slice(range.start as usize..range.end as usize), header))
    }
}

struct Upload {
    key: String,
    initiated: Timestamp,
    parts: BTreeMap<i32, Stored>,
}

#[derive(Default)]
struct Contents {
    objects: BTreeMap<String, Stored>,
    uploads: BTreeMap<String, Upload>,
}

impl Contents {
    fn object(&self, key: &str, if_match: Option<&ETagCondition>) -> S3Result<Stored> {
        match self.objects.get(key) {
            None => Err(s3_error!(NoSuchKey)),
            Some(stored) if if_match.is_some_and(|etag| !stored.matches(etag)) => {
                Err(s3_error!(PreconditionFailed))
            }
            Some(stored) => Ok(stored.clone()),
        }
    }

    fn store(
        &mut self,
        key: String,
        stored: Stored,
        if_match: Option<ETagCondition>,
        if_none_match: Option<ETagCondition>,
    ) -> S3Result<Option<ETag>> {
        if if_match.is_some() {
            self.object(&key, if_match.as_ref())?;
        }
        if self.objects.get(&key).zip(if_none_match).is_some_and(|(old, etag)| old.matches(&etag)) {
            return Err(s3_error!(PreconditionFailed));
        }
        let etag = stored.etag();
        self.objects.insert(key, stored);
        Ok(etag)
    }

    fn upload(&mut self, id: &str) -> S3Result<&mut Upload> {
        self.uploads.get_mut(id).ok_or_else(|| s3_error!(NoSuchUpload))
    }

    fn join(&mut self, id: &str, named: Vec<CompletedPart>) -> S3Result<Stored> {
        let upload = self.upload(id)?;
        let (mut bytes, mut digests) = (BytesMut::new(), Md5::new());
        for name in &named {
            let part = name.part_number.and_then(|number| upload.parts.get(&number));
            let part = part.filter(|part| part.etag() == name.e_tag).ok_or_else(|| s3_error!(InvalidPart))?;
            bytes.extend_from_slice(&part.bytes);
            digests.update(hex::decode(&part.etag).unwrap_or_default());
        }
        let etag = format!("{}-{}", hex::encode(digests.finalize()), named.len());
        Ok(Stored { bytes: bytes.freeze(), etag, modified: SystemTime::now().into() })
    }

    /// The token is the first key of the next page, in hex, since a key may hold what XML can't.
    fn list(&self, input: ListObjectsV2Input) -> S3Result<ListObjectsV2Output> {
        let prefix = input.prefix.as_deref().unwrap_or_default();
        let delimiter = input.delimiter.as_deref().filter(|text| !text.is_empty());
        let most = input.max_keys.unwrap_or(PAGE_KEYS).clamp(0, PAGE_KEYS) as usize;
        let start = match (&input.continuation_token, &input.start_after) {
            (Some(token), _) => {
                let key = hex::decode(token).ok().and_then(|key| String::from_utf8(key).ok());
                Bound::Included(key.ok_or_else(|| s3_error!(InvalidArgument))?)
            }
            (None, Some(after)) if after.as_str() >= prefix => Bound::Excluded(after.clone()),
            (None, _) => Bound::Included(prefix.to_owned()),
        };
        let encode = |name: &str| match input.encoding_type {
            Some(_) => {
                percent_encoding::utf8_percent_encode(name, percent_encoding::NON_ALPHANUMERIC).to_string()
            }
            None => name.to_owned(),
        };
        let (mut objects, mut folded, mut next) = (Vec::new(), Vec::new(), None);
        for (key, stored) in self.objects.range((start, Bound::Unbounded)) {
            let Some(rest) = key.strip_prefix(prefix) else { break };
            let fold = delimiter.and_then(|text| Some(&key[..prefix.len() + rest.find(text)? + text.len()]));
            if fold.is_some() && fold == folded.last().copied() {
                continue;
            }
            if objects.len() + folded.len() == most {
                next = Some(hex::encode(key));
                break;
            }
            match fold {
                Some(fold) => folded.push(fold),
                None => objects.push(Object {
                    key: Some(encode(key)),
                    size: stored.size(),
                    e_tag: stored.etag(),
                    last_modified: Some(stored.modified.clone()),
                    ..Default::default()
                }),
            }
        }
        Ok(ListObjectsV2Output {
            key_count: Some((objects.len() + folded.len()) as i32),
            contents: Some(objects),
            common_prefixes: Some(
                folded.iter().map(|fold| CommonPrefix { prefix: Some(encode(fold)) }).collect(),
            ),
            is_truncated: Some(next.is_some()),
            next_continuation_token: next,
            prefix: Some(encode(prefix)),
            name: Some(input.bucket),
            encoding_type: input.encoding_type.clone(),
            ..Default::default()
        })
    }
}

/// Clones share the objects.
#[derive(Clone, Default)]
pub struct Memory(Arc<Mutex<BTreeMap<String, Contents>>>);

impl Memory {
    pub fn insert(&self, bucket: &str, key: String, bytes: Bytes) {
        self.with(bucket, |contents| contents.objects.insert(key, Stored::new(bytes)));
    }

    pub fn get(&self, bucket: &str, key: &str) -> Option<Bytes> {
        Some(self.with(bucket, |contents| contents.object(key, None)).ok()?.bytes)
    }

    fn with<T>(&self, bucket: &str, work: impl FnOnce(&mut Contents) -> T) -> T {
        work(self.0.lock().entry(bucket.to_owned()).or_default())
    }

    fn source(&self, source: &CopySource, if_match: Option<&ETagCondition>) -> S3Result<Stored> {
        let CopySource::Bucket { bucket, key, .. } = source else { return Err(s3_error!(NotImplemented)) };
        self.with(bucket, |contents| contents.object(key, if_match))
    }

    fn add_part(&self, bucket: &str, id: &str, number: i32, part: Stored) -> S3Result<Option<ETag>> {
        let etag = part.etag();
        self.with(bucket, |contents| contents.upload(id).map(|upload| upload.parts.insert(number, part)))?;
        Ok(etag)
    }
}

type Reply<T> = S3Result<S3Response<T>>;

fn reply<T>(output: T) -> Reply<T> {
    Ok(S3Response::new(output))
}

#[async_trait::async_trait]
impl S3 for Memory {
    async fn create_bucket(&self, _: S3Request<CreateBucketInput>) -> Reply<CreateBucketOutput> {
        reply(Default::default())
    }

    async fn head_bucket(&self, _: S3Request<HeadBucketInput>) -> Reply<HeadBucketOutput> {
        reply(Default::default())
    }

    async fn list_objects_v2(&self, request: S3Request<ListObjectsV2Input>) -> Reply<ListObjectsV2Output> {
        reply(self.with(&request.input.bucket.clone(), |contents| contents.list(request.input))?)
    }

    async fn head_object(&self, request: S3Request<HeadObjectInput>) -> Reply<HeadObjectOutput> {
        let input = request.input;
        let stored =
            self.with(&input.bucket, |contents| contents.object(&input.key, input.if_match.as_ref()))?;
        reply(HeadObjectOutput {
            content_length: stored.size(),
            e_tag: stored.etag(),
            last_modified: Some(stored.modified),
            ..Default::default()
        })
    }

    async fn get_object(&self, request: S3Request<GetObjectInput>) -> Reply<GetObjectOutput> {
        let input = request.input;
        let stored =
            self.with(&input.bucket, |contents| contents.object(&input.key, input.if_match.as_ref()))?;
        let (bytes, content_range) = input.range.map(|range| stored.slice(range)).transpose()?.unzip();
        let bytes = bytes.unwrap_or_else(|| stored.bytes.clone());
        reply(GetObjectOutput {
            content_length: Some(bytes.len() as i64),
            content_range,
            e_tag: stored.etag(),
            last_modified: Some(stored.modified),
            body: Some(s3s::Body::from(bytes).into()),
            ..Default::default()
        })
    }

    async fn put_object(&self, request: S3Request<PutObjectInput>) -> Reply<PutObjectOutput> {
        let PutObjectInput { bucket, key, body, content_md5, if_match, if_none_match, .. } = request.input;
        let stored = Stored::receive(body, content_md5).await?;
        let e_tag = self.with(&bucket, |contents| contents.store(key, stored, if_match, if_none_match))?;
        reply(PutObjectOutput { e_tag, ..Default::default() })
    }

    async fn copy_object(&self, request: S3Request<CopyObjectInput>) -> Reply<CopyObjectOutput> {
        let input = request.input;
        let stored = Stored::new(self.source(&input.copy_source, input.copy_source_if_match.as_ref())?.bytes);
        let e_tag = self.with(&input.bucket, |contents| contents.store(input.key, stored, None, None))?;
        let result = CopyObjectResult { e_tag, ..Default::default() };
        reply(CopyObjectOutput { copy_object_result: Some(result), ..Default::default() })
    }

    async fn delete_object(&self, request: S3Request<DeleteObjectInput>) -> Reply<DeleteObjectOutput> {
        self.with(&request.input.bucket, |contents| contents.objects.remove(&request.input.key));
        reply(Default::default())
    }

    async fn create_multipart_upload(
        &self,
        request: S3Request<CreateMultipartUploadInput>,
    ) -> Reply<CreateMultipartUploadOutput> {
        let input = request.input;
        let id = format!("{:032x}", fastrand::u128(..));
        let upload = Upload { key: input.key, initiated: SystemTime::now().into(), parts: BTreeMap::new() };
        self.with(&input.bucket, |contents| contents.uploads.insert(id.clone(), upload));
        reply(CreateMultipartUploadOutput { upload_id: Some(id), ..Default::default() })
    }

    async fn upload_part(&self, request: S3Request<UploadPartInput>) -> Reply<UploadPartOutput> {
        let input = request.input;
        let part = Stored::receive(input.body, input.content_md5).await?;
        let e_tag = self.add_part(&input.bucket, &input.upload_id, input.part_number, part)?;
        reply(UploadPartOutput { e_tag, ..Default::default() })
    }

    async fn upload_part_copy(&self, request: S3Request<UploadPartCopyInput>) -> Reply<UploadPartCopyOutput> {
        let input = request.input;
        let source = self.source(&input.copy_source, input.copy_source_if_match.as_ref())?;
        let bytes = match &input.copy_source_range {
            Some(range) => source.slice(Range::parse(range).map_err(|_| s3_error!(InvalidArgument))?)?.0,
            None => source.bytes,
        };
        let e_tag = self.add_part(&input.bucket, &input.upload_id, input.part_number, Stored::new(bytes))?;
        let result = CopyPartResult { e_tag, ..Default::default() };
        reply(UploadPartCopyOutput { copy_part_result: Some(result), ..Default::default() })
    }

    async fn complete_multipart_upload(
        &self,
        request: S3Request<CompleteMultipartUploadInput>,
    ) -> Reply<CompleteMultipartUploadOutput> {
        let input = request.input;
        let named = input.multipart_upload.and_then(|upload| upload.parts).unwrap_or_default();
        self.with(&input.bucket, |contents| {
            let stored = contents.join(&input.upload_id, named)?;
            let e_tag = contents.store(input.key, stored, input.if_match, input.if_none_match)?;
            contents.uploads.remove(&input.upload_id);
            reply(CompleteMultipartUploadOutput { e_tag, ..Default::default() })
        })
    }

    async fn abort_multipart_upload(
        &self,
        request: S3Request<AbortMultipartUploadInput>,
    ) -> Reply<AbortMultipartUploadOutput> {
        self.with(&request.input.bucket, |contents| contents.uploads.remove(&request.input.upload_id));
        reply(Default::default())
    }

    async fn list_multipart_uploads(
        &self,
        request: S3Request<ListMultipartUploadsInput>,
    ) -> Reply<ListMultipartUploadsOutput> {
        let prefix = request.input.prefix.unwrap_or_default();
        let describe = |(id, upload): (&String, &Upload)| {
            upload.key.starts_with(&prefix).then(|| MultipartUpload {
                key: Some(upload.key.clone()),
                upload_id: Some(id.clone()),
                initiated: Some(upload.initiated.clone()),
                ..Default::default()
            })
        };
        let uploads =
            self.with(&request.input.bucket, |all| all.uploads.iter().filter_map(describe).collect());
        reply(ListMultipartUploadsOutput { uploads: Some(uploads), ..Default::default() })
    }

    async fn list_parts(&self, request: S3Request<ListPartsInput>) -> Reply<ListPartsOutput> {
        let describe = |(number, part): (&i32, &Stored)| Part {
            part_number: Some(*number),
            e_tag: part.etag(),
            size: part.size(),
            ..Default::default()
        };
        self.with(&request.input.bucket, |contents| {
            let parts = contents.upload(&request.input.upload_id)?.parts.iter().map(describe).collect();
            reply(ListPartsOutput { parts: Some(parts), ..Default::default() })
        })
    }
}
