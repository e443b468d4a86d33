//! The first question about a prefix: whether it has a `_SUCCESS.json`.

use std::sync::Arc;
use std::time::Duration;

use tokio_util::task::AbortOnDropHandle;

use super::error::Result;
use crate::config::Location;
use crate::manifest::MANIFEST_NAME;
use crate::origin::{ListRequest, Listed, Origin, StoreError};

const TIMEOUT: Duration = Duration::from_secs(10);

/// The question on its way, so that the machine can be prepared meanwhile.
pub struct Inquiry {
    pub(super) store: Arc<dyn Origin>,
    pub(super) location: Location,
    answer: AbortOnDropHandle<Result<Option<Listed>>>,
}

impl Inquiry {
    /// Needs a tokio context.
    pub fn start(store: Arc<dyn Origin>, location: &Location) -> Self {
        let (asked, prefix) = (store.clone(), location.prefix.clone());
        let answer =
            AbortOnDropHandle::new(tokio::spawn(async move { find_manifest(&*asked, &prefix).await }));
        Self { store, location: location.clone(), answer }
    }

    pub(super) async fn answer(self) -> Result<Option<Listed>> {
        self.answer.await?
    }
}

/// Asks with LIST, so that a plain prefix costs no GET and no HEAD.
pub async fn find_manifest(store: &dyn Origin, prefix: &str) -> Result<Option<Listed>> {
    let (store, key) = (store.impatient(TIMEOUT), format!("{prefix}{MANIFEST_NAME}"));
    let request = ListRequest { prefix: key.clone(), delimiter: true, ..ListRequest::default() };
    match store.list(&request).await {
        Ok(page) => match page.objects.into_iter().find(|object| object.key == key) {
            None if page.next.is_some() => Ok(store.stat(&key).await?),
            found => Ok(found),
        },
        // A directory bucket takes no such prefix.
        Err(StoreError::Refused { .. }) => Ok(store.stat(&key).await?),
        // A revision can be read without leave to list.
        Err(denied @ StoreError::Denied { .. }) => {
            store.stat(&key).await.ok().flatten().map(Some).ok_or(denied.into())
        }
        Err(cause) => Err(cause.into()),
    }
}
