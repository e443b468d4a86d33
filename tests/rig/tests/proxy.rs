//! Other tests trust the proxy's faults and figures; these check them with a plain S3 client.

use std::time::{Duration, Instant};

use aws_sdk_s3::config::retry::RetryConfig;
use rig::{Action, Bucket, Endpoint, Gate, Kind, Link, MIB, Proxy, Reply, assert_same, data};

/// A bucket, a proxy, and the same bucket through the proxy.
fn proxied() -> (Bucket, Proxy, Bucket) {
    let direct = Bucket::fresh();
    let proxy = Proxy::start(direct.endpoint.address);
    let distant =
        Bucket::named(&Endpoint { address: proxy.address(), ..direct.endpoint.clone() }, &direct.name);
    proxy.reset();
    (direct, proxy, distant)
}

/// How many bytes one attempt to get `key` delivers, and whether it ends well.
fn attempt(bucket: &Bucket, key: &str) -> (usize, bool) {
    let once = aws_sdk_s3::Config::builder().retry_config(RetryConfig::disabled());
    let request = bucket.client.get_object().bucket(&bucket.name).key(key).customize().config_override(once);
    bucket.call(async {
        let Ok(mut reply) = request.send().await else { return Ok::<_, std::io::Error>((0, false)) };
        let mut received = 0;
        loop {
            match reply.body.try_next().await {
                Ok(Some(bytes)) => received += bytes.len(),
                end => return Ok((received, end.is_ok())),
            }
        }
    })
}

#[test]
fn bytes_pass_unchanged_and_are_counted() {
    let (direct, proxy, distant) = proxied();
    let sizes = [0, 100, 70_000, 3 * MIB + 1];
    for size in sizes {
        let (key, bytes) = (format!("d/a b+{size}"), data(1, size));
        distant.put(&key, &bytes);
        assert_same(&direct.get(&key), &bytes);
        assert_same(&distant.get(&key), &bytes);
        assert!(distant.exists(&key));
    }
    assert_eq!(distant.list("d/").len(), 4);
    distant.delete("d/a b+0");
    assert_eq!(distant.try_get("d/a b+0"), None);

    let counts = [Kind::Put, Kind::Get, Kind::Head, Kind::List, Kind::Delete].map(|kind| proxy.count(kind));
    assert_eq!(counts, [4, 5, 4, 1, 1]);
    let total = sizes.iter().sum::<usize>() as u64;
    assert_eq!((proxy.bytes_up(), proxy.bytes_down()), (total, total));
    assert_eq!(proxy.stored_keys(), sizes.map(|size| format!("d/a b+{size}")));
    assert_eq!(proxy.peak_in_flight(), 1);
}

#[test]
fn faults_reach_the_client() {
    let (direct, proxy, distant) = proxied();
    for size in [2000, MIB] {
        direct.put("a", data(1, size));
        let faults = [
            (Action::CutBody(1000), (1000, false)),
            (Action::CutBody(usize::MAX), (size - 1, false)),
            (Action::Reset, (0, false)),
            (Action::LoseReply, (0, false)),
            (Reply::slow_down().into(), (0, false)),
            (Action::edit(|reply| reply.body.truncate(7)), (7, true)),
        ];
        for (action, outcome) in faults {
            let rule = proxy.first(1, |request| request.kind == Kind::Get, action);
            assert_eq!(attempt(&distant, "a"), outcome);
            assert_eq!(attempt(&distant, "a"), (size, true));
            assert_eq!(rule.fired(), 1);
        }
    }
    proxy.set_down(true);
    assert_eq!(attempt(&distant, "a"), (0, false));
}

#[test]
fn gates_hold_requests_and_bodies() {
    let (direct, proxy, distant) = proxied();
    let (put, get, bytes) = (Gate::closed(), Gate::closed(), data(1, MIB));
    proxy.on(|request| request.stores(), Action::Hold(put.clone()));
    proxy.on(|request| request.kind == Kind::Get, Action::StallBody(1000, get.clone()));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            distant.put("a", &bytes);
            assert_same(&distant.get("a"), &bytes);
        });
        put.wait_for(1);
        assert!(!direct.exists("a"));
        put.open();
        get.wait_for(1);
        assert_eq!(proxy.bytes_down(), 1000);
        get.open();
    });
}

#[test]
fn the_link_is_no_faster_than_set() {
    let (_, proxy, distant) = proxied();
    proxy.set_link(Link {
        latency_ms: 50,
        connection_down: 10_000_000,
        total_up: 10_000_000,
        ..Link::default()
    });
    let start = Instant::now();
    distant.put("a", data(1, 1_000_000));
    distant.get("a");
    assert!(start.elapsed() > Duration::from_millis(290));
}

#[test]
fn a_made_up_listing_pages_and_groups() {
    let (_, proxy, distant) = proxied();
    let key = |i: usize| format!("d/{}/{i:04}", i / 1000);
    proxy.rule(move |request| Reply::listing(request, 2500, |i| (key(i), 1)).into());
    assert_eq!(distant.list("d/"), (0..2500).map(key).collect::<Vec<_>>());
    assert_eq!(distant.list("d/1/").len(), 1000);
    let request = distant.client.list_objects_v2().bucket(&distant.name).prefix("d/").delimiter("/");
    let page = distant.call(request.start_after("d/1").send());
    assert_eq!(
        page.common_prefixes().iter().flat_map(|dir| dir.prefix()).collect::<Vec<_>>(),
        ["d/1/", "d/2/"]
    );
}

#[test]
fn an_ignored_condition_lets_a_put_through() {
    let (direct, proxy, distant) = proxied();
    direct.allow_anonymous(&["s3:*"]);
    direct.put("a", "old");
    proxy.on(|request| request.stores(), Action::Ignore("if-none-match"));
    let request = distant.client.put_object().bucket(&distant.name).key("a").if_none_match("*");
    distant.call(request.body(b"new".to_vec().into()).send());
    assert_eq!(direct.get("a"), b"new");
}

#[test]
fn open_uploads_are_those_of_one_bucket() {
    let (ours, theirs) = (Bucket::fresh(), Bucket::fresh());
    theirs.start_upload("a");
    let upload = ours.start_upload("a");
    assert_eq!(ours.open_uploads(), [upload]);
}
