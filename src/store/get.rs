//! Reading objects.
//!
//! All bytes of a [`Body`] come from one version: each request names it, and each reply must confirm it.

use std::ops::Range;

use aws_sdk_s3::Client;
use aws_sdk_s3::operation::get_object::GetObjectOutput;
use aws_sdk_s3::primitives::ByteStream;
use bytes::{Bytes, BytesMut};
use tokio::time::{Instant, sleep};

use super::call::{Call, Kind};
use super::fault::{Fault, root_cause};
use super::gate::Slot;
use super::object::{bare_etag, quoted_etag};
use super::{Listed, ObjectRef, Store, StoreError, Urgency, figures};

/// Sizes come from the store or a manifest, so no more than this is allocated on their word.
const MOST_PREALLOCATED: u64 = 64 << 20;

impl Store {
    /// A range of one version, clipped to its size; [`StoreError::Replaced`] if that version is gone.
    ///
    /// The ETag decides, also beside a SHA-256, since nothing here hashes. A caller that checks the bytes
    /// itself may leave the ETag out, and then gets whichever version of that size is current.
    pub async fn get(
        &self,
        object: &ObjectRef,
        range: Range<u64>,
        urgency: impl Into<Urgency>,
    ) -> Result<Body, StoreError> {
        let mut call = Call::new(self, Kind::Get, &object.key);
        call.urgency = urgency.into();
        let mut object = object.clone();
        object.etag.take_if(|etag| etag.is_empty());
        let mut body = Body {
            call,
            // An ETag is tried first: naming a version needs a permission of its own.
            by_version_id: object.etag.is_none(),
            left: range.start..range.end.min(object.size),
            paid_until: range.start,
            object,
            reply: None,
        };
        if !body.left.is_empty() {
            body.pay().await;
            body.open().await?;
        }
        Ok(body)
    }

    /// The current version of `key`, whole; [`StoreError::TooLarge`] past `max_bytes`.
    pub async fn get_small(&self, key: &str, max_bytes: u64) -> Result<Option<(Bytes, Listed)>, StoreError> {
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
            while let Some(chunk) = next_chunk(&mut reply.body).await? {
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
        if let (Some(pacer), Some((_, listed))) = (&self.link().read_pacer, &found) {
            pacer.take(listed.size, &call.urgency, call.ticket).await;
        }
        Ok(found)
    }

    pub async fn head(&self, key: &str) -> Result<Option<Listed>, StoreError> {
        Ok(self.head_with_id(key).await?.map(|(listed, _)| listed))
    }

    /// The current version of `key`, with its id where the bucket keeps versions.
    pub async fn head_version(&self, key: &str) -> Result<Option<ObjectRef>, StoreError> {
        let found = self.head_with_id(key).await?;
        Ok(found.map(|(listed, id)| ObjectRef::written(key, listed.size, Some(&listed.etag), id.as_deref())))
    }

    async fn head_with_id(&self, key: &str) -> Result<Option<(Listed, Option<String>)>, StoreError> {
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

/// The bytes of one range, in order. It holds a request slot until it is read to its end or dropped.
pub struct Body {
    call: Call,
    object: ObjectRef,
    by_version_id: bool,
    left: Range<u64>,
    /// The offset up to which `read_limit` has been charged.
    paid_until: u64,
    reply: Option<Reply>,
}

struct Reply {
    stream: ByteStream,
    began: Instant,
    _slot: Slot,
}

impl Body {
    /// The next bytes; `None` only after the whole range. Cut and stalled bodies are resumed.
    pub async fn next(&mut self) -> Result<Option<Bytes>, StoreError> {
        while !self.left.is_empty() {
            self.pay().await;
            let Some(reply) = &mut self.reply else {
                self.open().await?;
                continue;
            };
            // The time that the caller took isn't the store's.
            self.call.progress.touch();
            let outcome = tokio::select! {
                biased;
                chunk = next_chunk(&mut reply.stream) => chunk,
                () = sleep(self.call.stall_limit()) => Err(Fault::Stalled),
                () = self.call.store.link().stuck(true) => {
                    figures::HEDGES.add(1);
                    self.reply = None;
                    continue;
                }
            };
            let fault = match outcome {
                Ok(Some(chunk)) if chunk.is_empty() => continue,
                Ok(Some(chunk)) if chunk.len() as u64 <= self.left.end - self.left.start => {
                    self.advance(chunk.len() as u64);
                    return Ok(Some(chunk));
                }
                Ok(Some(_)) => Fault::Fatal(StoreError::BadReply {
                    action: self.call.action(),
                    problem: "the body is longer than its range".into(),
                }),
                Ok(None) => Fault::Broken("the body ended early".into()),
                Err(fault) => fault,
            };
            self.reply = None;
            self.call.back_off(fault, &()).await?;
        }
        Ok(None)
    }

    /// All that is left, in one buffer.
    pub async fn collect(mut self) -> Result<Bytes, StoreError> {
        // Copied even from one chunk, which would keep the connection's whole buffer alive.
        let expected = self.left.end.saturating_sub(self.left.start);
        let mut bytes = BytesMut::with_capacity(expected.min(MOST_PREALLOCATED) as usize);
        while let Some(chunk) = self.next().await? {
            bytes.extend_from_slice(&chunk);
        }
        Ok(bytes.freeze())
    }

    fn advance(&mut self, bytes: u64) {
        self.left.start += bytes;
        self.call.advanced();
        if self.left.is_empty()
            && let Some(reply) = self.reply.take()
            && let Some(stragglers) = &self.call.store.link().stragglers
        {
            stragglers.finished(reply.began);
        }
    }

    /// Pays ahead of receiving, the first time before the request: what the kernel has buffered has
    /// crossed the link already.
    async fn pay(&mut self) {
        let Some(pacer) = &self.call.store.link().read_pacer else { return };
        if self.paid_until <= self.left.start {
            let until = self.left.start.saturating_add(pacer.quantum()).min(self.left.end);
            pacer.take(until - self.paid_until, &self.call.urgency, self.call.ticket).await;
            self.paid_until = until;
        }
    }

    async fn open(&mut self) -> Result<(), StoreError> {
        loop {
            let version_id = self.object.version_id.as_deref().filter(|_| self.by_version_id);
            let store = self.call.store.clone();
            let (urgency, ticket) = (&self.call.urgency.clone(), self.call.ticket);
            let request =
                &Request { store: &store, object: &self.object, version_id, range: self.left.clone() };
            let hedged = |client: Client| async move {
                let second = async {
                    request.store.link().stuck(false).await;
                    let _slot = urgency.enter(&request.store.link().requests, ticket).await;
                    figures::HEDGES.add(1);
                    figures::GETS.add(1);
                    Box::pin(request.send(&client)).await
                };
                tokio::select! {
                    biased;
                    outcome = request.send(&client) => outcome,
                    Ok(reply) = second => Ok(reply),
                }
            };
            self.call.bytes = self.left.end - self.left.start;
            let error = match self.call.hold(&(), hedged).await {
                Ok(((reply, began), slot)) => {
                    if self.object.etag.is_none() {
                        self.object.etag = reply.e_tag().map(|etag| bare_etag(etag).to_owned());
                    }
                    self.reply = Some(Reply { stream: reply.body, began, _slot: slot });
                    return Ok(());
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

struct Request<'a> {
    store: &'a Store,
    object: &'a ObjectRef,
    version_id: Option<&'a str>,
    range: Range<u64>,
}

impl Request<'_> {
    async fn send(&self, client: &Client) -> Result<(GetObjectOutput, Instant), Fault> {
        let began = Instant::now();
        let reply = client
            .get_object()
            .bucket(self.store.bucket())
            .key(&self.object.key)
            .range(format!("bytes={}-{}", self.range.start, self.range.end - 1))
            .set_if_match(self.object.etag.as_deref().map(quoted_etag))
            .set_version_id(self.version_id.map(str::to_owned))
            .send()
            .await?;
        if let Some(stragglers) = &self.store.link().stragglers {
            stragglers.answered(began.elapsed());
        }
        check(self.object, &self.range, &reply)?;
        Ok((reply, began))
    }
}

/// Whether `reply` holds exactly `range` of `object`.
fn check(object: &ObjectRef, range: &Range<u64>, reply: &GetObjectOutput) -> Result<(), Fault> {
    let replaced = || Fault::Fatal(StoreError::Replaced { key: object.key.clone() });
    let etags = object.etag.as_deref().zip(reply.e_tag());
    // Some stores ignore If-Match.
    if etags.is_some_and(|(ours, theirs)| bare_etag(ours) != bare_etag(theirs)) {
        return Err(replaced());
    }
    let length = reply.content_length.and_then(|length| u64::try_from(length).ok());
    let bad = |what: String| {
        let asked = format!("bytes {}-{} of {}", range.start, range.end - 1, object.size);
        Err(Fault::BadReply(format!("asked for {asked}, it {what}")))
    };
    let Some(header) = reply.content_range() else {
        return match length {
            Some(length) if length == object.size && *range == (0..length) => Ok(()),
            Some(length) => bad(format!("ignored the range and sent {length} bytes")),
            None => bad("ignored the range and stated no length".into()),
        };
    };
    match parse_content_range(header) {
        Some((_, Some(total))) if total != object.size && etags.is_none() => Err(replaced()),
        Some((sent, total)) if sent == *range && total.is_none_or(|total| total == object.size) => {
            match length {
                Some(length) if length != range.end - range.start => bad(format!("sent {length} bytes")),
                _ => Ok(()),
            }
        }
        _ => bad(format!("sent the range {header:?}")),
    }
}

/// `bytes 0-9/100`, where the total may be `*`.
fn parse_content_range(header: &str) -> Option<(Range<u64>, Option<u64>)> {
    let (range, total) = header.strip_prefix("bytes ")?.split_once('/')?;
    let (first, last) = range.split_once('-')?;
    let total = if total == "*" { None } else { Some(total.parse().ok()?) };
    Some((first.parse().ok()?..last.parse::<u64>().ok()?.checked_add(1)?, total))
}

async fn next_chunk(stream: &mut ByteStream) -> Result<Option<Bytes>, Fault> {
    let chunk = stream.try_next().await.map_err(|error| Fault::Broken(root_cause(&error)))?;
    figures::READ_BYTES.add(chunk.as_ref().map_or(0, Bytes::len) as u64);
    Ok(chunk)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn verdict(
        range: Range<u64>,
        etag: Option<&str>,
        content_range: Option<&str>,
        length: Option<i64>,
    ) -> &'static str {
        let reply = GetObjectOutput::builder()
            .set_e_tag(etag.map(str::to_owned))
            .set_content_range(content_range.map(str::to_owned))
            .set_content_length(length)
            .build();
        match check(&ObjectRef::written("key", 100, Some("v1"), None), &range, &reply) {
            Ok(()) => "good",
            Err(Fault::Fatal(StoreError::Replaced { .. })) => "replaced",
            Err(_) => "bad",
        }
    }

    #[test]
    fn only_the_asked_range_of_the_asked_version_passes() {
        let v1 = Some("\"v1\"");
        assert_eq!(verdict(10..20, v1, Some("bytes 10-19/100"), Some(10)), "good");
        assert_eq!(verdict(10..20, v1, Some("bytes 10-19/*"), None), "good");
        assert_eq!(verdict(0..100, v1, None, Some(100)), "good");
        assert_eq!(verdict(10..20, Some("\"v2\""), Some("bytes 10-19/100"), Some(10)), "replaced");
        assert_eq!(verdict(10..20, None, Some("bytes 10-19/101"), Some(10)), "replaced");
        assert_eq!(verdict(10..20, v1, Some("bytes 0-9/100"), Some(10)), "bad");
        assert_eq!(verdict(10..20, v1, Some("bytes 10-19/100"), Some(9)), "bad");
        assert_eq!(verdict(10..20, v1, Some("bytes 10-18446744073709551615/100"), Some(10)), "bad");
        assert_eq!(verdict(10..20, v1, None, Some(10)), "bad");
        assert_eq!(verdict(0..100, v1, None, Some(300)), "bad");
        assert_eq!(verdict(0..100, v1, None, None), "bad");
    }
}
