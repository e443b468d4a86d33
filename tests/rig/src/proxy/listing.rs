//! ListObjectsV2 over keys that exist only as a function: millions of them, or ones that a real server
//! refuses to store.

use std::fmt::Write;
use std::hash::{DefaultHasher, Hash, Hasher};

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use super::reply::Reply;
use super::request::Request;

const ENCODED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'-').remove(b'_').remove(b'.');

/// Quoted, and as incompressible as a real one.
pub(super) fn etag(key: &str, size: u64) -> String {
    let half = |salt: u8| {
        let mut hasher = DefaultHasher::new();
        (salt, key, size).hash(&mut hasher);
        hasher.finish()
    };
    format!("\"{:016x}{:016x}\"", half(0), half(1))
}

/// The first index below `count` at which `is_before` no longer holds.
fn partition_point(count: usize, is_before: impl Fn(usize) -> bool) -> usize {
    let (mut low, mut high) = (0, count);
    while low < high {
        let middle = low.midpoint(high);
        if is_before(middle) { low = middle + 1 } else { high = middle }
    }
    low
}

impl Reply {
    /// The page that `request` asks of a bucket of `count` objects. `object(i)` gives a key and a size,
    /// with keys in byte order.
    pub fn listing(request: &Request, count: usize, object: impl Fn(usize) -> (String, u64)) -> Self {
        let max_keys = request.query("max-keys").and_then(|most| most.parse().ok()).unwrap_or(1000);
        Self::page(request, max_keys.min(1000), count, object)
    }

    /// The same from a store that joins all pages in one reply, whatever `max-keys` says.
    pub fn whole_listing(request: &Request, count: usize, object: impl Fn(usize) -> (String, u64)) -> Self {
        Self::page(request, usize::MAX, count, object)
    }

    fn page(
        request: &Request,
        max_keys: usize,
        count: usize,
        object: impl Fn(usize) -> (String, u64),
    ) -> Self {
        let parameter = |name| request.query(name).unwrap_or_default();
        let (prefix, delimiter, after) =
            (parameter("prefix"), parameter("delimiter"), parameter("start-after"));
        let url_encoded = parameter("encoding-type") == "url";
        let encode = |text: &str| match url_encoded {
            true => utf8_percent_encode(text, ENCODED).to_string(),
            false => text.replace('&', "&amp;").replace('<', "&lt;"),
        };
        let past = |prefix: &str| {
            partition_point(count, |i| {
                let (key, _) = object(i);
                key.as_str() < prefix || key.starts_with(prefix)
            })
        };
        let first = || partition_point(count, |i| object(i).0 < prefix || object(i).0 <= after);
        let (mut next, end) =
            (parameter("continuation-token").parse().unwrap_or_else(|_| first()), past(&prefix));

        let (mut entries, mut listed) = (String::new(), 0);
        while next < end && listed < max_keys {
            let (key, size) = object(next);
            let cut = key[prefix.len()..].find(&delimiter).filter(|_| !delimiter.is_empty());
            if let Some(cut) = cut {
                let common = &key[..prefix.len() + cut + delimiter.len()];
                let _ =
                    write!(entries, "<CommonPrefixes><Prefix>{}</Prefix></CommonPrefixes>", encode(common));
                next = past(common);
            } else {
                let _ = write!(
                    entries,
                    "<Contents><Key>{}</Key><LastModified>2026-01-01T00:00:00.000Z</LastModified>\
                     <ETag>{}</ETag><Size>{size}</Size></Contents>",
                    encode(&key),
                    etag(&key, size),
                );
                next += 1;
            }
            listed += 1;
        }

        let mut page = format!("<ListBucketResult><KeyCount>{listed}</KeyCount>");
        let _ = write!(page, "<IsTruncated>{}</IsTruncated>", next < end);
        if next < end {
            // Even an empty page must not repeat its token.
            let given = parameter("continuation-token");
            let token = if given.parse() == Ok(next) { format!("0{given}") } else { next.to_string() };
            let _ = write!(page, "<NextContinuationToken>{token}</NextContinuationToken>");
        }
        if url_encoded {
            page.push_str("<EncodingType>url</EncodingType>");
        }
        Self::new(200, page + &entries + "</ListBucketResult>")
    }
}
