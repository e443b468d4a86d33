//! LIST replies that are unencoded or broken.

use rig::Reply;

use crate::*;

fn page(keys: &[&str], tail: &str) -> Reply {
    let entry = |key| format!("<Contents><Key>{key}</Key><Size>1</Size><ETag>\"1\"</ETag></Contents>");
    let entries: String = keys.iter().map(entry).collect();
    Reply::new(200, format!("<ListBucketResult>{entries}{tail}</ListBucketResult>"))
}

fn is_list(request: &Request) -> bool {
    request.kind == Kind::List
}

/// Listing the mount must fail soon, and the log must say `cause`.
#[track_caller]
fn assert_listing_fails(reply: Reply, cause: &str) {
    let rig = rig_with(b"bytes");
    let mount = rig.mount("data", "consistency=open");
    let rule = rig.proxy.on(is_list, reply);
    let listing = std::fs::read_dir(mount.path()).and_then(|dir| dir.collect::<Result<Vec<_>, _>>());
    assert_eq!(listing.unwrap_err().raw_os_error(), Some(libc::EIO));
    assert_logged(&mount, cause);
    assert!(rule.fired() < 50);
}

#[test]
fn keys_are_decoded_only_if_the_reply_says_that_it_encoded_them() {
    for (tail, names) in [("", ["a%2Bb", "c+d"]), ("<EncodingType>url</EncodingType>", ["a+b", "c d"])] {
        let rig = rig::new!();
        let whole = format!("<IsTruncated>false</IsTruncated>{tail}");
        let of_the_directory = |r: &Request| is_list(r) && r.query("prefix").as_deref() == Some("data/");
        rig.proxy.on(of_the_directory, page(&["data/a%2Bb", "data/c+d"], &whole));
        assert_eq!(rig.mount("data", "prefetch=off").list(""), names);
        assert!(
            rig.proxy.requests(Kind::List).iter().all(|r| r.query("encoding-type").as_deref() == Some("url"))
        );
    }
}

#[test]
fn a_truncated_page_without_a_token_is_an_error() {
    assert_listing_fails(page(&["data/file"], "<IsTruncated>true</IsTruncated>"), "no token");
}

#[test]
fn a_token_that_leads_to_itself_is_an_error() {
    let tail = "<IsTruncated>true</IsTruncated><NextContinuationToken>same</NextContinuationToken>";
    assert_listing_fails(page(&[], tail), "leads back to itself");
}

#[test]
fn a_page_that_breaks_off_is_an_error() {
    let mut broken = page(&["data/file"], "<KeyCount>2</KeyCount>");
    broken.replace("</ListBucketResult>", "");
    assert_listing_fails(broken, "bad answer");
}

#[test]
fn a_web_server_is_not_taken_for_an_empty_bucket() {
    let rig = rig::new!();
    rig.proxy.on(|_| true, Reply::new(200, "<html><body>Welcome</body></html>"));
    rig.refused_mount(&rig.url("data"), "").fails(1, "bad answer");
}
