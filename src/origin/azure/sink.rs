//! The sink for Azure. Blocks that are not committed yet are what stages a blob; Azure drops them after a week.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use http::Method;
use md5::{Digest, Md5};

use super::client::{Ask, Container};
use crate::origin::http::{Fault, header};
use crate::origin::object::{content_type, quoted_etag};
use crate::origin::policy::{Call, Kind, Ticket};
use crate::origin::sink::Body;
use crate::origin::{
    Condition, Fence, HIDDEN_DIR, Input, ObjectRef, Priority, Result, Sink, Staged, Staging, StoreError,
    Watch, figures,
};

const BLOCK_BYTES: u64 = 8 << 20;
const MOST_BLOCKS: u64 = 50_000;
/// The window and the memory for uploads allow fewer.
const MOST_BLOCKS_AT_ONCE: usize = 256;
/// The slowest that a body is expected to travel, in bytes a second.
const SEND_RATE: u64 = 100 << 10;
/// Tells a write of ours, whose answer was lost, from another writer's.
const WRITE_ID: &str = "x-ms-meta-warmfswrite";
const CONTENT_TYPE: &str = "x-ms-blob-content-type";

#[derive(Clone)]
pub struct AzureSink {
    container: Container,
    prefix: String,
}

struct Blocks {
    /// The body of the request that commits them.
    list: Bytes,
    size: u64,
}

/// Azure copies in the background, and shows an empty blob meanwhile. The caller sends the bytes instead.
fn no_copy(key: &str) -> StoreError {
    let cause = "a copy would not appear whole".into();
    StoreError::Refused { action: format!("a copy to {key}"), status: 501, code: String::new(), cause }
}

/// Some bytes, and their MD5 as its header wants it.
async fn load(
    key: &str,
    read: impl FnOnce() -> std::io::Result<Bytes> + Send + 'static,
) -> Result<(Bytes, String)> {
    let load = || read().map(|bytes| (bytes.clone(), BASE64_STANDARD.encode(Md5::digest(bytes))));
    let loaded = tokio::task::spawn_blocking(load).await.map_err(std::io::Error::from).flatten();
    loaded.map_err(|error| StoreError::Local { key: key.into(), cause: error.to_string() })
}

fn reading(file: &Arc<File>, range: Range<u64>) -> impl FnOnce() -> std::io::Result<Bytes> + use<> {
    let file = file.clone();
    move || {
        let mut bytes = vec![0; (range.end - range.start) as usize];
        file.read_exact_at(&mut bytes, range.start).map(|()| bytes.into())
    }
}

impl AzureSink {
    pub fn new(container: Container, prefix: &str) -> Self {
        Self { container, prefix: prefix.into() }
    }

    /// A PUT of so many bytes, once `upload_limit` allows them.
    async fn call(&self, key: &str, bytes: u64) -> Call<Container> {
        let mut call = Call::new(&self.container, Kind::Put, key);
        call.allowance = Duration::from_secs(bytes / SEND_RATE);
        if key.split('/').any(|name| name == HIDDEN_DIR) {
            // A lease must not wait behind the data.
            call.urgency = Priority::Demand.into();
        } else if let Some(pacer) = self.container.link().upload_pacer() {
            pacer.take(bytes, &call.urgency, call.ticket).await;
        }
        call
    }

    async fn send_blocks(&self, key: &str, file: &Arc<File>, size: u64, watch: &dyn Watch) -> Result<Blocks> {
        let (link, ticket, upload) = (self.container.link(), Ticket::next(), fastrand::u64(..));
        let block_bytes = BLOCK_BYTES.max(size.div_ceil(MOST_BLOCKS));
        let id = |number: u64| BASE64_STANDARD.encode(format!("{upload:016x}{number:08}"));
        let send = move |number: u64| async move {
            let range = number * block_bytes..size.min((number + 1) * block_bytes);
            let (len, mut place) = (range.end - range.start, link.parts.enter_with(ticket).await);
            let _memory = link.reserve(len).await;
            if watch.cancelled() {
                return Err(StoreError::Cancelled);
            }
            let (bytes, md5) = load(key, reading(file, range)).await?;
            let ask =
                Ask::blob(Method::PUT, key).query("comp", Some("block")).query("blockid", Some(&id(number)));
            let ask = ask.header("content-md5", Some(md5)).body(bytes);
            place.begin();
            self.call(key, len).await.hold(watch, |_| self.container.send(&ask)).await?;
            place.end(len);
            figures::WRITTEN_BYTES.add(len);
            watch.sent(len);
            Ok(())
        };
        let numbers = 0..size.div_ceil(block_bytes);
        stream::iter(numbers.clone())
            .map(send)
            .buffer_unordered(MOST_BLOCKS_AT_ONCE)
            .try_collect::<()>()
            .await?;
        let blocks: String = numbers.map(|number| format!("<Latest>{}</Latest>", id(number))).collect();
        Ok(Blocks {
            list: format!("<?xml version=\"1.0\" encoding=\"utf-8\"?><BlockList>{blocks}</BlockList>").into(),
            size,
        })
    }

    async fn put_whole(
        &self,
        key: &str,
        loaded: (Bytes, String),
        fence: &Fence,
        watch: &dyn Watch,
    ) -> Result<ObjectRef> {
        let (bytes, md5) = loaded;
        let size = bytes.len() as u64;
        let ask = Ask::blob(Method::PUT, key).header("x-ms-blob-type", Some("BlockBlob".into()));
        let ask = ask.header("content-md5", Some(md5)).body(bytes);
        if !watch.may_commit() {
            return Err(StoreError::Cancelled);
        }
        let object = self.show(self.call(key, size).await, ask, (key, size), &fence.condition, watch).await?;
        figures::WRITTEN_BYTES.add(size);
        watch.sent(size);
        Ok(object)
    }

    /// Sends the request that makes a blob appear.
    async fn show(
        &self,
        mut call: Call<Container>,
        ask: Ask,
        (key, size): (&str, u64),
        condition: &Condition,
        watch: &dyn Watch,
    ) -> Result<ObjectRef> {
        let id = format!("{:032x}", fastrand::u128(..));
        let mut ask = ask.header(CONTENT_TYPE, content_type(key));
        let earlier = if watch.is_edit() { self.container.head(key).await? } else { None };
        for (name, value) in earlier.iter().flat_map(|earlier| earlier.headers()) {
            let name = match name.as_str() {
                "content-type" if value != "application/octet-stream" => CONTENT_TYPE.into(),
                "cache-control" | "content-disposition" | "content-encoding" | "content-language" => {
                    format!("x-ms-blob-{name}")
                }
                name if name.starts_with("x-ms-meta-") && name != WRITE_ID => name.into(),
                _ => continue,
            };
            ask = ask.header(&name, value.to_str().ok().map(str::to_owned));
        }
        let ask = &match condition {
            Condition::None => ask,
            Condition::IfAbsent => ask.header("if-none-match", Some("*".into())),
            Condition::IfMatch(etag) => ask.header("if-match", Some(quoted_etag(etag))),
        }
        .header(WRITE_ID, Some(id.clone()));
        let put = |_| async move {
            let response = self.container.send(ask).await?;
            header(&response, "etag")
                .map(str::to_owned)
                .ok_or_else(|| Fault::BadReply("it names no ETag".into()))
        };
        let error = match call.hold(watch, put).await {
            Ok((etag, _)) => return Ok(ObjectRef::written(key, size, Some(&etag), None)),
            Err(error) => error,
        };
        let StoreError::Refused { code, .. } = &error else { return Err(error) };
        if call.ambiguous
            && let Some(found) = self.container.head(key).await?
            && header(&found, WRITE_ID) == Some(&id)
        {
            return Ok(ObjectRef::written(key, size, header(&found, "etag"), None));
        }
        let has_failed = matches!(&**code, "ConditionNotMet" | "BlobAlreadyExists" | "BlobNotFound");
        Err(if has_failed && *condition != Condition::None {
            StoreError::Conflict { key: key.into() }
        } else {
            error
        })
    }

    async fn write(&self, staged: &Staged, fence: &Fence, watch: &dyn Watch) -> Result<ObjectRef> {
        let key = &*staged.key;
        match &staged.body {
            Body::Sent(_) => {
                let Blocks { list, size } = staged.sent()?;
                let ask = Ask::blob(Method::PUT, key).query("comp", Some("blocklist")).body(list.clone());
                self.show(self.call(key, 0).await, ask, (key, *size), &fence.condition, watch).await
            }
            Body::Unsent(Input::Bytes(bytes)) => {
                let bytes = bytes.clone();
                self.put_whole(key, load(key, || Ok(bytes)).await?, fence, watch).await
            }
            Body::Unsent(Input::File(file, len)) => {
                let _memory = self.container.link().reserve(*len).await;
                self.put_whole(key, load(key, reading(file, 0..*len)).await?, fence, watch).await
            }
            Body::Unsent(Input::Object(_)) => Err(no_copy(key)),
        }
    }
}

#[async_trait]
impl Sink for AzureSink {
    async fn probe(&self) -> Result<bool> {
        let (key, open) = (
            format!("{}{HIDDEN_DIR}/probe-{:016x}", self.prefix, fastrand::u64(..)),
            Fence::on(Condition::None),
        );
        self.put(&key, Bytes::new(), &open).await?;
        if let Err(error) = self.delete(&key, &open).await {
            tracing::warn!("a probe is left in the container, and other deletes may fail too: {error}");
        }
        Ok(true)
    }

    async fn stage(&self, key: &str, input: Input, staging: Staging, watch: &dyn Watch) -> Result<Staged> {
        let body = match input {
            Input::File(file, len) if len > if staging == Staging::Always { 0 } else { BLOCK_BYTES } => {
                Body::Sent(Box::new(self.send_blocks(key, &file, len, watch).await?))
            }
            Input::Object(_) => return Err(no_copy(key)),
            input => Body::Unsent(input),
        };
        Ok(Staged { key: key.into(), body })
    }

    async fn commit(&self, staged: &Staged, fence: &Fence, watch: &dyn Watch) -> Result<ObjectRef> {
        fence.guard(self.write(staged, fence, watch)).await
    }

    async fn copy(&self, _: &ObjectRef, key: &str, _: &Fence, _: &dyn Watch) -> Result<ObjectRef> {
        Err(no_copy(key))
    }

    async fn delete(&self, key: &str, fence: &Fence) -> Result<()> {
        let (ask, mut call) =
            (&Ask::blob(Method::DELETE, key), Call::new(&self.container, Kind::Delete, key));
        super::unless_absent(fence.guard(call.hold(&(), |_| self.container.send(ask))).await).map(drop)
    }

    async fn abort(
        &self,
        _: &str,
        _: Option<&str>,
        _: &(dyn for<'a> Fn(&'a str) -> bool + Sync),
    ) -> Result<()> {
        Ok(())
    }

    fn impatient(&self, timeout: Duration) -> Arc<dyn Sink> {
        Arc::new(Self { container: self.container.impatient(timeout), ..self.clone() })
    }
}
