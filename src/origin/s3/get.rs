//! Reading objects.
//!
//! All bytes of a [`Body`] come from one version: each request names it, and each reply must confirm it.

use std::ops::Range;
use std::sync::Arc;

use aws_sdk_s3::Client;
use aws_sdk_s3::primitives::ByteStream;
use bytes::{Bytes, BytesMut};

use super::Store;
use super::call::{Call, Kind};
use super::fault::Fault;
use super::lean::Ask;
use super::session::Session;
use crate::origin::object::{bare_etag, quoted_etag};
use crate::origin::policy::{Chunks, Pieces, Ranges, Reply, hedged};
use crate::origin::ranged::{Head, check};
use crate::origin::wire::{Incoming, root_cause};
use crate::origin::{Body, Listed, ObjectRef, StoreError, Urgency, figures};

/// Sizes come from the store or a manifest and may be wrong, so no more than this is allocated before the bytes
/// arrive.
const MOST_PREALLOCATED: u64 = 64 << 20;

impl Store {
    pub(super) async fn get(
        &self,
        object: &ObjectRef,
        range: Range<u64>,
        urgency: Urgency,
    ) -> Result<Body, StoreError> {
        let call = Call::with_urgency(self, Kind::Get, &object.key, urgency);
        let (mut object, range) = (object.clone(), range.start..range.end.min(object.size));
        object.etag.take_if(|etag| etag.is_empty());
        // An ETag is tried first: naming a version needs a permission of its own.
        Body::open(Version { by_version_id: object.etag.is_none(), object }, call, range).await
    }

    pub(super) async fn get_whole(
        &self,
        key: &str,
        max_bytes: u64,
    ) -> Result<Option<(Bytes, Listed)>, StoreError> {
        let mut call = Call::new(self, Kind::Get, key);
        let progress = &call.progress.clone();
        let too_large =
            |size| Fault::Fatal(StoreError::TooLarge { key: key.to_owned(), size, limit: max_bytes });
        let fetch = |client: Client| async move {
            let mut reply = client.get_object().bucket(self.bucket()).key(key).send().await?;
            if let Some(range) = reply.content_range() {
                return Err(Fault::BadReply(format!("it sent {range} when asked for the whole object")));
            }
            let stated = reply.content_length.and_then(|length| u64::try_from(length).ok()).unwrap_or(0);
            if stated > max_bytes {
                return Err(too_large(stated));
            }
            let mut bytes = BytesMut::with_capacity(stated.min(MOST_PREALLOCATED) as usize);
            while let Some(chunk) = next_piece(&mut reply.body).await.map_err(Fault::Broken)? {
                progress.touch();
                bytes.extend_from_slice(&chunk);
                if bytes.len() as u64 > max_bytes {
                    return Err(too_large(bytes.len() as u64));
                }
            }
            let listed =
                Listed::new(key.to_owned(), bytes.len() as u64, reply.e_tag(), reply.last_modified());
            Ok((bytes.freeze(), listed))
        };
        let found = unless_absent(call.run(&(), fetch).await)?;
        if let (Some(pacer), Some((_, listed))) = (self.link().read_pacer(), &found) {
            pacer.take(listed.size, &call.urgency, call.ticket).await;
        }
        Ok(found)
    }

    /// The current version of `key`, with its id where the bucket keeps versions.
    pub async fn head_version(&self, key: &str) -> Result<Option<ObjectRef>, StoreError> {
        let found = self.head(key).await?;
        Ok(found.map(|(listed, id)| ObjectRef::written(key, listed.size, Some(&listed.etag), id.as_deref())))
    }

    pub(super) async fn head(&self, key: &str) -> Result<Option<(Listed, Option<String>)>, StoreError> {
        let ask = |client: Client| async move {
            let reply = client.head_object().bucket(self.bucket()).key(key).send().await?;
            let size = reply.content_length.and_then(|length| u64::try_from(length).ok());
            let size = size.ok_or_else(|| Fault::BadReply("it states no size".into()))?;
            Ok((Listed::new(key.to_owned(), size, reply.e_tag(), reply.last_modified()), reply.version_id))
        };
        unless_absent(Call::new(self, Kind::Head, key).run(&(), ask).await)
    }
}

/// Turns a 404 for a key or an upload into `None`. A missing bucket stays an error.
pub(super) fn unless_absent<T>(outcome: Result<T, StoreError>) -> Result<Option<T>, StoreError> {
    match outcome {
        Err(error) if error.status() == Some(404) => Ok(None),
        outcome => outcome.map(Some),
    }
}

struct Version {
    object: ObjectRef,
    by_version_id: bool,
}

impl Ranges for Version {
    type Service = Store;
    type Chunks = Arriving;

    async fn open(&mut self, call: &mut Call, range: Range<u64>) -> Result<Reply<Arriving>, StoreError> {
        let (store, urgency, ticket, range) =
            (&call.service.clone(), &call.urgency.clone(), call.ticket, &range);
        loop {
            let (object, version_id) =
                (&self.object, self.object.version_id.as_deref().filter(|_| self.by_version_id));
            let get = &Get {
                key: &object.key,
                range: format!("bytes={}-{}", range.start, range.end - 1),
                if_match: object.etag.as_deref().map(quoted_etag),
                version_id,
            };
            let attempt = |session: Arc<Session>| async move {
                let checked = || async {
                    let (head, body) = send(store, &session, get).await?;
                    check(object, range, &head).map(|()| (head.etag, body))
                };
                hedged(store.link(), (urgency, ticket), checked).await
            };
            let error = match call.hold(&(), attempt).await {
                Ok((((etag, chunks), began), slot)) => {
                    if self.object.etag.is_none() {
                        self.object.etag = etag.map(|etag| bare_etag(&etag).to_owned());
                    }
                    return Ok(Reply { chunks, began, slot });
                }
                Err(error) => error,
            };
            let gone = match &error {
                StoreError::Replaced { .. } | StoreError::Refused { status: 404 | 412 | 416, .. } => true,
                error if error.is_archived() => false,
                // The id may be another bucket's, or the store may keep no versions.
                StoreError::Refused { .. } => version_id.is_some(),
                StoreError::Denied { .. } => version_id.is_some() && self.object.etag.is_some(),
                _ => false,
            };
            if !gone {
                return Err(error);
            }
            if self.by_version_id || self.object.version_id.is_none() {
                return Err(StoreError::Replaced { key: self.object.key.clone() });
            }
            self.by_version_id = true;
        }
    }
}

struct Get<'a> {
    key: &'a str,
    /// As their headers want them.
    range: String,
    if_match: Option<String>,
    version_id: Option<&'a str>,
}

async fn send(store: &Store, session: &Session, get: &Get<'_>) -> Result<(Head, Arriving), Fault> {
    let headers = &[("if-match", get.if_match.as_deref()), ("range", Some(get.range.as_str()))];
    let ask = Ask { key: get.key, version_id: get.version_id, headers, body: None };
    if let Some(lean) = &session.lean
        && let Some(mut response) = lean.send(&ask).await?
    {
        let [etag, range] = ["etag", "content-range"].map(|name| response.take_header(name));
        return Ok((Head { etag, range, length: response.length }, Arriving::Lean(response.body)));
    }
    Box::pin(send_by_sdk(store, &session.client, get)).await
}

async fn send_by_sdk(store: &Store, client: &Client, get: &Get<'_>) -> Result<(Head, Arriving), Fault> {
    let reply = client
        .get_object()
        .bucket(store.bucket())
        .key(get.key)
        .range(&get.range)
        .set_if_match(get.if_match.clone())
        .set_version_id(get.version_id.map(str::to_owned))
        .send()
        .await?;
    let length = reply.content_length.and_then(|length| u64::try_from(length).ok());
    Ok((
        Head { etag: reply.e_tag, range: reply.content_range, length },
        Arriving::Sdk(crate::origin::http::pieces(reply.body.into_inner())),
    ))
}

enum Arriving {
    Lean(Incoming),
    Sdk(Pieces),
}

impl Chunks for Arriving {
    async fn read(&mut self, into: &mut [u8]) -> Result<usize, String> {
        match self {
            Self::Lean(body) => {
                let count = body.read(into).await.map_err(|error| root_cause(&error))?;
                figures::READ_BYTES.add(count as u64);
                Ok(count)
            }
            Self::Sdk(body) => body.read(into).await,
        }
    }

    fn finish(self) -> bool {
        match self {
            Self::Lean(body) => (!body.has_more(), body.discard()).0,
            Self::Sdk(body) => body.finish(),
        }
    }
}

async fn next_piece(stream: &mut ByteStream) -> Result<Option<Bytes>, String> {
    let piece = stream.try_next().await.map_err(|error| root_cause(&error))?;
    figures::READ_BYTES.add(piece.as_ref().map_or(0, Bytes::len) as u64);
    Ok(piece)
}
