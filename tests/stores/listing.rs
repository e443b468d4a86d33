//! LIST replies that are unencoded, broken or slow.

use std::time::Duration;

use rig::{Action, Gate, Reply};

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

fn of_data(request: &Request) -> bool {
    is_list(request) && request.query("prefix").as_deref() == Some("data/")
}

#[test]
fn aistore_sends_all_pages_in_one_reply_that_outlasts_the_timeout() {
    const FILES: usize = 2500;
    let name = |number| format!("{number:05}");
    for consistency in ["snapshot", "open"] {
        let rig = rig::new!();
        rig.proxy.rule(move |request| {
            let reply =
                || Reply::whole_listing(request, FILES, |number| (format!("data/{}", name(number)), 1));
            match request.kind {
                Kind::List if of_data(request) => Action::Drip(reply(), Duration::from_secs(5)),
                Kind::List => reply().into(),
                _ => Action::Pass,
            }
        });
        let mount = rig.mount("data", &format!("timeout=4s,prefetch=off,consistency={consistency}"));
        assert!(mount.join("02499").is_file() && !mount.join("0").exists());
        assert_eq!(mount.list(""), (0..FILES).map(name).collect::<Vec<_>>());
    }
}

#[test]
fn aistore_is_silent_while_it_gathers_and_the_first_request_is_still_heard() {
    let rig = rig_with(b"bytes");
    let mount = rig.mount("data", "consistency=open,prefetch=off,timeout=12s");
    let (first, later) = (Gate::closed(), Gate::closed());
    rig.proxy.first(1, of_data, Action::HoldReply(first.clone()));
    rig.proxy.on(of_data, Action::Hold(later.clone()));
    std::thread::scope(|scope| {
        scope.spawn(|| assert_eq!(mount.list(""), ["file"]));
        later.wait_for(1);
        first.open();
    });
}
