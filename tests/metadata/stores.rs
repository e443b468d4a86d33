//! Stores that list badly, or not at all for a while.

use std::io::ErrorKind;

use rig::{Kind, Reply, Request, Rig};

use crate::{Mock, is_later_page, numbered, on_list, size, walk};

/// 3,500 paths: a flat part, and directories that straddle pages.
fn paths() -> Vec<String> {
    let nested = (0..1000).map(|number| format!("d{}/{number:04}", number % 7));
    let mut paths: Vec<_> = numbered("f", 2500).into_iter().chain(nested).collect();
    paths.sort();
    paths
}

fn mock() -> Mock {
    Mock::new(paths().iter().map(|path| format!("data/{path}")))
}

fn without(request: &Request, parameter: &str) -> Request {
    let mut request = request.clone();
    request.target = request.target.replace(&format!("{parameter}="), "ignored=");
    request
}

fn with_max_keys(request: &Request, max_keys: usize) -> Request {
    let mut request = without(request, "max-keys");
    request.target += &format!("&max-keys={max_keys}");
    request
}

#[track_caller]
fn assert_whole(rig: &Rig) {
    let mount = rig.mount("data", "");
    assert_eq!(
        (size(&mount, "f02499"), size(&mount, "d6/0006"), size(&mount, "f0")),
        (Some(1), Some(1), None)
    );
    assert_eq!(walk(mount.path()), paths());
}

#[test]
fn a_store_that_ignores_start_after_is_listed_by_tokens() {
    let (rig, mock) = (rig::new!(), mock());
    on_list(&rig, move |request| mock.page(&without(request, "start-after")).into());
    assert_whole(&rig);
    assert!(rig.proxy.log().iter().any(|list| list.query("start-after").is_some()));
}

/// Lists in a shuffled order, and refuses `start-after` and prefixes that don't end in `/`.
#[test]
fn a_directory_bucket_is_listed_plainly() {
    let rig = rig::new!();
    let mut paths = paths();
    fastrand::Rng::with_seed(1).shuffle(&mut paths);
    on_list(&rig, move |request| {
        let prefix = request.query("prefix").unwrap();
        if !prefix.ends_with('/') || request.query("start-after").is_some() {
            return Reply::error(400, "InvalidRequest").into();
        }
        let keys = paths.iter().map(|path| format!("data/{path}")).filter(|key| key.starts_with(&prefix));
        let keys: Vec<_> = keys.collect();
        let start = request.query("continuation-token").map_or(0, |token| token.parse().unwrap());
        let mut page = format!("<ListBucketResult><IsTruncated>{}</IsTruncated>", start + 1000 < keys.len());
        if start + 1000 < keys.len() {
            page += &format!("<NextContinuationToken>{}</NextContinuationToken>", start + 1000);
        }
        for key in keys.iter().skip(start).take(1000) {
            page += &match key[prefix.len()..].find('/').filter(|_| request.query("delimiter").is_some()) {
                Some(cut) => format!(
                    "<CommonPrefixes><Prefix>{}</Prefix></CommonPrefixes>",
                    &key[..=prefix.len() + cut]
                ),
                None => format!("<Contents><Key>{key}</Key><ETag>1</ETag><Size>1</Size></Contents>"),
            };
        }
        Reply::new(200, page + "</ListBucketResult>").into()
    });
    assert_whole(&rig);
    assert!(rig.proxy.count(Kind::List) < 30);
}

#[test]
fn short_and_empty_pages_do_not_end_a_listing() {
    let (rig, mock) = (rig::new!(), mock());
    let sent = std::sync::atomic::AtomicUsize::new(0);
    on_list(&rig, move |request| {
        let sizes = [0, 3, 200, 0, 0, 40];
        let max_keys = sizes[sent.fetch_add(1, std::sync::atomic::Ordering::Relaxed) % sizes.len()];
        mock.page(&with_max_keys(request, max_keys)).into()
    });
    assert_whole(&rig);
}

/// Without a way to go on, or with one that leads back to the start.
#[test]
fn broken_pagination_is_an_error_and_never_a_short_directory() {
    for loses_token in [true, false] {
        let (rig, mock) = (rig::new!(), mock());
        on_list(&rig, move |request| {
            let mut page = match loses_token {
                true => mock.page(&without(request, "start-after")),
                false => mock.page(&without(&without(request, "start-after"), "continuation-token")),
            };
            if loses_token && is_later_page(request) {
                page.replace("NextContinuationToken", "Other");
            }
            page.into()
        });
        let mount = rig.mount("data", "timeout=1s");
        let listed = mount.path().read_dir().and_then(|entries| entries.collect::<Result<Vec<_>, _>>());
        assert_eq!(listed.unwrap_err().raw_os_error(), Some(libc::EIO));
        assert!(!mount.join("f02499").metadata().is_err_and(|error| error.kind() == ErrorKind::NotFound));
    }
}

#[test]
fn throttling_is_waited_out_or_an_error_but_never_absence() {
    let rig = rig::new!();
    let is_about_late =
        |list: &Request| list.query("prefix").is_some_and(|prefix| prefix.starts_with("data/late/"));
    let is_throttled =
        move |list: &Request| list.kind == Kind::List && (is_later_page(list) || is_about_late(list));
    let throttle = rig.proxy.on(is_throttled, Reply::slow_down());
    let few = rig.proxy.first(2, is_about_late, Reply::slow_down());
    let early = numbered("data/early/", 1000).into_iter();
    Mock::new(early.chain(["data/late/file".into(), "data/more/file".into()])).serve(&rig);
    let mount = rig.mount("data", "timeout=3s");

    assert_eq!(mount.join("late/file").metadata().unwrap_err().raw_os_error(), Some(libc::EIO));
    assert!(throttle.fired() > 1);
    throttle.remove();
    assert_eq!(size(&mount, "late/file"), Some(1));
    assert_eq!(few.fired(), 2);
    assert_eq!(walk(mount.path()).len(), 1002);
}
