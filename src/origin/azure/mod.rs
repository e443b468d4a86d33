//! A container in Azure Blob Storage.
//!
//! `object_store` finds the credentials and signs. The requests are ours, because its own would lose what a mount
//! depends on: they can't name a key that ends in `/`, leave out of a listing the key that equals its prefix, fail
//! a whole page for one odd key, and put no condition on the commit of a large file.

mod account;
mod client;
mod list;
mod sink;

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use aws_smithy_types::date_time::{DateTime, Format};
use bytes::Bytes;
use http::{Method, Response};

use self::client::{Ask, Container};
use super::http::{self as plain, Fault, header};
use super::object::{bare_etag, quoted_etag};
use super::policy::{Call, Kind, Pieces, Ranges, Reply, hedged};
use super::{
    Body, Connected, ListPage, ListRequest, Listed, ObjectRef, Origin, Result, StoreError, Urgency, Window,
    ranged,
};
use crate::config::{Connection, Location, Options};

pub fn connect(location: &Location, options: &Options) -> Result<Connected> {
    let container = Container::new(&location.bucket, options)?;
    let sink = Arc::new(sink::AzureSink::new(container.clone(), &location.prefix));
    let Connection { anonymous, ca_bundle, .. } = options.connection.clone();
    let connection = Connection { anonymous, ca_bundle, ..Connection::default() };
    Ok(Connected { origin: Arc::new(container), sink, connection })
}

fn time(text: Option<&str>) -> Option<DateTime> {
    DateTime::from_str(text?, Format::HttpDate).ok()
}

fn listed<B>(key: &str, size: u64, response: &Response<B>) -> Listed {
    Listed::new(key.into(), size, header(response, "etag"), time(header(response, "last-modified")).as_ref())
}

fn unless_absent<T>(outcome: Result<T>) -> Result<Option<T>> {
    match outcome {
        Err(error) if error.status() == Some(404) => Ok(None),
        outcome => outcome.map(Some),
    }
}

impl Container {
    async fn head(&self, key: &str) -> Result<Option<Response<()>>> {
        let ask = &Ask::blob(Method::HEAD, key);
        let head = |_| async move { Ok(self.send(ask).await?.map(drop)) };
        Ok(unless_absent(Call::new(self, Kind::Head, key).hold(&(), head).await)?
            .map(|(response, _)| response))
    }
}

#[async_trait]
impl Origin for Container {
    fn identity(&self) -> &str {
        self.address()
    }

    async fn list(&self, request: &ListRequest) -> Result<ListPage> {
        list::page(self, request).await
    }

    async fn stat(&self, key: &str) -> Result<Option<Listed>> {
        // With a hierarchical namespace, a directory answers like an empty file.
        let is_file = |response: &Response<()>| {
            key.ends_with('/') || header(response, "x-ms-resource-type") != Some("directory")
        };
        let Some(response) = self.head(key).await?.filter(is_file) else { return Ok(None) };
        let sizeless =
            || StoreError::BadReply { action: format!("HEAD {key}"), problem: "it states no size".into() };
        Ok(Some(listed(key, plain::head(&response).length.ok_or_else(sizeless)?, &response)))
    }

    async fn read(&self, object: &ObjectRef, range: Range<u64>, urgency: Urgency) -> Result<Body> {
        let call = Call::with_urgency(self, Kind::Get, &object.key, urgency);
        Body::open(Version(object.clone()), call, range.start..range.end.min(object.size)).await
    }

    async fn read_small(&self, key: &str, limit: u64) -> Result<Option<(Bytes, Listed)>> {
        let mut call = Call::new(self, Kind::Get, key);
        let (ask, progress) = (&Ask::blob(Method::GET, key), &call.progress.clone());
        let get = |_| async move {
            let response = self.send(ask).await?;
            if let Some(size) = plain::head(&response).length.filter(|size| *size > limit) {
                return Err(Fault::Fatal(StoreError::TooLarge { key: key.into(), size, limit }));
            }
            let listed = listed(key, 0, &response);
            let bytes = plain::collect_object(response.into_body(), key, limit, progress).await?;
            Ok((bytes.clone(), Listed { size: bytes.len() as u64, ..listed }))
        };
        Ok(unless_absent(call.hold(&(), get).await)?.map(|(found, _)| found))
    }

    fn set_limits(&self, options: &Options) {
        self.link().set_limits(options);
    }

    fn read_window(&self) -> &Window {
        &self.link().reads
    }

    fn impatient(&self, timeout: Duration) -> Arc<dyn Origin> {
        Arc::new(Self::impatient(self, timeout))
    }
}

struct Version(ObjectRef);

impl Ranges for Version {
    type Service = Container;
    type Chunks = Pieces;

    async fn open(&mut self, call: &mut Call<Container>, range: Range<u64>) -> Result<Reply<Pieces>> {
        let (container, urgency, ticket) = (&call.service.clone(), &call.urgency.clone(), call.ticket);
        let (object, range) = (&self.0, &range);
        let ask = &Ask::blob(Method::GET, &object.key)
            .header("range", Some(format!("bytes={}-{}", range.start, range.end - 1)))
            .header("if-match", object.etag.as_deref().map(quoted_etag));
        let get = move || async move {
            let response = container.send(ask).await?;
            let head = plain::head(&response);
            ranged::check(object, range, &head).map(|()| (head.etag, plain::pieces(response.into_body())))
        };
        let answered = call.hold(&(), |_| hedged(container.link(), (urgency, ticket), get)).await;
        let (((etag, chunks), began), slot) = answered.map_err(|error| match error.status() {
            Some(404 | 412 | 416) => StoreError::Replaced { key: object.key.clone() },
            _ => error,
        })?;
        self.0.etag = self.0.etag.take().or(etag.map(|etag| bare_etag(&etag).into()));
        Ok(Reply { chunks, began, slot })
    }
}
