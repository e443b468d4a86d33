//! A model or dataset on the Hugging Face Hub, read-only and pinned to one commit.
//!
//! - The whole tree is listed once, when the revision is resolved.
//! - A large file's SHA-256 goes to the reader with its listing. The Hub knows a small one only by git's hash of
//!   all of it, so those are fetched whole and checked here.
//! - The token goes only to the Hub's own address.

mod access;
mod client;
mod download;
mod tree;

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;

use self::client::Client;
use self::download::Downloads;
use self::tree::Tree;
use super::sink::ReadOnly;
use super::{
    Body, Connected, ListPage, ListRequest, Listed, ObjectRef, Origin, Priority, Result, StoreError, Urgency,
    Window,
};
use crate::config::{Connection, Location, Options};

#[derive(Clone)]
struct Hub {
    identity: Arc<str>,
    client: Client,
    tree: Arc<Tree>,
    downloads: Arc<Downloads>,
}

pub async fn connect(location: &Location, options: &Options) -> Result<Connected> {
    let (repository, revision) = location.bucket.split_once('@').unwrap_or((&location.bucket, "main"));
    let client = Client::new(repository, options)?;
    let tree = Arc::new(Tree::fetch(&client, revision, &location.prefix).await?);
    // Without the commit: a file that the next one leaves as it is stays cached.
    let identity = format!("{}/{repository}", client.access().endpoint).into();
    let hub = Hub { identity, downloads: Arc::new(Downloads::new(&tree.commit)), client, tree };
    let Connection { anonymous, ca_bundle, .. } = options.connection.clone();
    let connection = Connection { anonymous, ca_bundle, ..Connection::default() };
    Ok(Connected { origin: Arc::new(hub), sink: Arc::new(ReadOnly), connection })
}

#[async_trait]
impl Origin for Hub {
    fn identity(&self) -> &str {
        &self.identity
    }

    fn commit(&self) -> Option<&str> {
        Some(&self.tree.commit)
    }

    async fn list(&self, request: &ListRequest) -> Result<ListPage> {
        Ok(self.tree.page(request))
    }

    async fn stat(&self, key: &str) -> Result<Option<Listed>> {
        Ok(self.tree.file(key).cloned())
    }

    async fn read(&self, object: &ObjectRef, range: Range<u64>, urgency: Urgency) -> Result<Body> {
        let is_it = |file: &&Listed| {
            file.size == object.size && object.etag.as_ref().is_none_or(|etag| *etag == file.etag)
        };
        let file = self.tree.file(&object.key).filter(is_it);
        let file = file.ok_or_else(|| StoreError::Replaced { key: object.key.clone() })?;
        let range = range.start.min(file.size)..range.end.clamp(range.start.min(file.size), file.size);
        self.downloads.read(&self.client, file, range, urgency).await
    }

    async fn read_small(&self, key: &str, limit: u64) -> Result<Option<(Bytes, Listed)>> {
        let Some(file) = self.tree.file(key) else { return Ok(None) };
        if file.size > limit {
            return Err(StoreError::TooLarge { key: key.into(), size: file.size, limit });
        }
        let body = self.downloads.read(&self.client, file, 0..file.size, Priority::Demand.into()).await?;
        Ok(Some((body.collect().await?, file.clone())))
    }

    fn set_limits(&self, options: &Options) {
        self.client.link().set_limits(options);
    }

    fn read_window(&self) -> &Window {
        &self.client.link().reads
    }

    fn impatient(&self, timeout: Duration) -> Arc<dyn Origin> {
        Arc::new(Self { client: self.client.impatient(timeout), ..self.clone() })
    }
}
