//! Listing keys. A listing is whole or an error.

use aws_sdk_s3::Client;
use aws_sdk_s3::operation::list_objects_v2::ListObjectsV2Output;
use aws_sdk_s3::types::EncodingType;

use super::Store;
use super::call::{Call, Kind};
use super::fault::Fault;
use crate::origin::{ListPage, ListRequest, Listed, StoreError};

impl Store {
    pub(super) async fn list_page(&self, request: &ListRequest) -> Result<ListPage, StoreError> {
        let list = |client: Client| async move {
            let reply = client
                .list_objects_v2()
                .bucket(self.bucket())
                .prefix(&request.prefix)
                // Without it, one control character in a key breaks the page's XML.
                .encoding_type(EncodingType::Url)
                .set_delimiter(request.delimiter.then(|| "/".to_owned()))
                .set_start_after(request.start_after.clone().filter(|_| request.token.is_none()))
                .set_continuation_token(request.token.clone())
                .set_max_keys(request.max_keys.map(|most| i32::try_from(most).unwrap_or(i32::MAX)))
                .send()
                .await?;
            read_page(request, reply).map_err(Fault::BadReply)
        };
        Call::new(self, Kind::List, &request.prefix).run(&(), list).await
    }
}

fn read_page(request: &ListRequest, reply: ListObjectsV2Output) -> Result<ListPage, String> {
    if reply.is_truncated.is_none() && reply.key_count.is_none() && reply.name.is_none() {
        return Err("it isn't a listing; check the endpoint".into());
    }
    let next =
        reply.next_continuation_token.filter(|token| !token.is_empty() && reply.is_truncated != Some(false));
    if reply.is_truncated == Some(true) && next.is_none() {
        return Err("the page is marked as truncated, but has no token to continue from".into());
    }
    if next.is_some() && next == request.token {
        return Err("the page is truncated, and its token leads back to itself".into());
    }
    let name = |text: Option<String>| {
        let name = decode_key(text.ok_or("an entry has no key")?, reply.encoding_type.as_ref());
        if name.starts_with(&request.prefix) {
            Ok(name)
        } else {
            Err(format!("{name:?} is outside the prefix"))
        }
    };
    let mut page = ListPage { next, ..ListPage::default() };
    for object in reply.contents.unwrap_or_default() {
        let key = name(object.key)?;
        let size = object.size.and_then(|size| u64::try_from(size).ok());
        let size = size.ok_or_else(|| format!("{key:?} has no size"))?;
        page.objects.push(Listed::new(key, size, object.e_tag.as_deref(), object.last_modified.as_ref()));
    }
    for folded in reply.common_prefixes.unwrap_or_default() {
        page.prefixes.push(name(folded.prefix)?);
    }
    // The XML parser takes a document that breaks off between two entries for a whole one.
    let entries = page.objects.len() + page.prefixes.len();
    match reply.key_count {
        Some(stated) if usize::try_from(stated).is_ok_and(|stated| stated > entries) => {
            Err(format!("the page holds {entries} of the {stated} keys that it announces"))
        }
        _ => Ok(page),
    }
}

/// Decodes only if the reply says that it encoded: some stores ignore the request to.
pub(super) fn decode_key(text: String, encoding: Option<&EncodingType>) -> String {
    if encoding != Some(&EncodingType::Url) || !text.contains(['%', '+']) {
        return text;
    }
    percent_encoding::percent_decode_str(&text.replace('+', " ")).decode_utf8_lossy().into_owned()
}
