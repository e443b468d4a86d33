//! An object's type and metadata. A new one has the type of its name; an edit or a copy keeps what it had.

use std::collections::HashMap;

use aws_sdk_s3::Client;

use super::Store;
use super::call::{Call, Kind};
use super::get::unless_absent;
use crate::origin::StoreError;
use crate::origin::object::content_type;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Labels {
    pub content_type: Option<String>,
    pub cache_control: Option<String>,
    pub content_disposition: Option<String>,
    pub content_encoding: Option<String>,
    pub content_language: Option<String>,
    pub metadata: Option<HashMap<String, String>>,
}

impl Labels {
    /// A generic stored type is replaced by the type of the name's extension.
    pub fn type_for(&self, key: &str) -> Option<String> {
        self.content_type.clone().filter(|it| !it.ends_with("/octet-stream")).or_else(|| content_type(key))
    }
}

/// Applies labels to a request that creates an object. The SDK's builders share no trait.
macro_rules! labelled {
    ($request:expr, $labels:expr, $key:expr) => {
        $request
            .set_content_type($labels.type_for($key))
            .set_cache_control($labels.cache_control.clone())
            .set_content_disposition($labels.content_disposition.clone())
            .set_content_encoding($labels.content_encoding.clone())
            .set_content_language($labels.content_language.clone())
            .set_metadata($labels.metadata.clone())
    };
}
pub(super) use labelled;

impl Store {
    /// None if there is no such object, or it may not be read.
    pub(super) async fn labels(&self, key: &str) -> Result<Labels, StoreError> {
        let ask = |client: Client| async move {
            let reply = client.head_object().bucket(self.bucket()).key(key).send().await?;
            Ok(Labels {
                content_type: reply.content_type,
                cache_control: reply.cache_control,
                content_disposition: reply.content_disposition,
                content_encoding: reply.content_encoding,
                content_language: reply.content_language,
                metadata: reply.metadata,
            })
        };
        match unless_absent(Call::new(self, Kind::Head, key).run(&(), ask).await) {
            Err(StoreError::Denied { .. }) => Ok(Labels::default()),
            found => Ok(found?.unwrap_or_default()),
        }
    }
}
