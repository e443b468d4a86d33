//! The checks on an HTTP reply to a request for a range.

use std::ops::Range;

use super::object::bare_etag;
use super::policy::Fault;
use super::{ObjectRef, StoreError};

/// What a reply says of its body.
pub struct Head {
    pub etag: Option<String>,
    pub range: Option<String>,
    pub length: Option<u64>,
}

/// Whether the reply holds exactly `range` of `object`.
pub fn check<A>(object: &ObjectRef, range: &Range<u64>, head: &Head) -> Result<(), Fault<A>> {
    let replaced = || Fault::Fatal(StoreError::Replaced { key: object.key.clone() });
    let etags = object.etag.as_deref().zip(head.etag.as_deref());
    // Some stores ignore If-Match.
    if etags.is_some_and(|(ours, theirs)| bare_etag(ours) != bare_etag(theirs)) {
        return Err(replaced());
    }
    let length = head.length;
    let bad = |what: String| {
        let asked = format!("bytes {}-{} of {}", range.start, range.end - 1, object.size);
        Err(Fault::BadReply(format!("asked for {asked}, it {what}")))
    };
    let Some(header) = head.range.as_deref() else {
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

#[cfg(test)]
mod tests {
    use super::*;

    fn verdict(
        range: Range<u64>,
        etag: Option<&str>,
        content_range: Option<&str>,
        length: Option<u64>,
    ) -> &'static str {
        let reply = Head { etag: etag.map(str::to_owned), range: content_range.map(str::to_owned), length };
        match check::<()>(&ObjectRef::written("key", 100, Some("v1"), None), &range, &reply) {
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
