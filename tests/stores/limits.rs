//! How many requests and bytes may be under way.

use std::time::{Duration, Instant};

use rig::{Action, Gate, Link};

use crate::*;

#[test]
fn max_requests_holds_for_all_the_mounts_of_a_daemon() {
    let rig = rig::new!();
    let names = put_small_files(&rig, 100);
    rig.bucket.put_many(names.iter().map(|name| (format!("more/{name}"), name)));
    rig.proxy.set_link(Link { latency_ms: 20, ..Link::default() });
    let dirs = ["data", "more"].map(|name| format!("--dir={name}={}", rig.url(name)));
    let mount = rig.mount_at(&rig.mount_point(), dirs, "max_requests=3,prefetch=off");
    std::thread::scope(|scope| {
        for dir in ["data", "more"] {
            let path = mount.join(dir);
            let names = &names;
            for share in names.chunks(20) {
                let path = path.clone();
                scope.spawn(move || {
                    share.iter().for_each(|name| drop(std::fs::read(path.join(name)).unwrap()))
                });
            }
        }
    });
    assert_eq!(rig.proxy.peak_in_flight(), 3);
}

#[test]
fn the_limit_settles_at_what_a_throttling_store_accepts() {
    let rig = rig::new!();
    let names = put_small_files(&rig, 1500);
    let mount = rig.mount("data", "prefetch=off");
    rig.proxy.set_link(Link { latency_ms: 50, ..Link::default() });
    let throttle = rig.proxy.throttle_above(16);
    rig.warmfs(["prefetch", &mount.arg("")]).ok();
    assert!((1..names.len() / 3).contains(&throttle.fired()), "{} throttled", throttle.fired());
    assert!((8..64).contains(&figure(&mount, "store_request_limit")));
    read_small_files(&mount, &names, 4);
}

#[test]
fn a_reader_passes_a_prefetch_that_fills_the_limit() {
    let rig = rig::new!();
    let names = put_small_files(&rig, 50);
    let mount = rig.mount("data", "prefetch=off,max_requests=8");
    let (gate, last) = (Gate::closed(), format!("data/{}", names[49]));
    rig.proxy.on(move |r| is_get(r) && r.key != last, Action::Hold(gate.clone()));
    rig.warmfs(["prefetch", "--background", &mount.arg("")]).ok();
    gate.wait_for(7);
    read_small_files(&mount, &names[49..], 1);
    assert_eq!(figure(&mount, "store_retries_total"), 0);
}

#[test]
fn read_limit_and_upload_limit_bound_the_rate() {
    let bytes = rig::data(1, LARGE);
    let rig = rig_with(&bytes);
    let least = Duration::from_secs_f64(0.9 * LARGE as f64 / (10 * MIB) as f64);

    let mount = rig.mount("data", "read_limit=10M,prefetch=off");
    let began = Instant::now();
    rig::assert_same(&mount.read("file"), &bytes);
    assert!(began.elapsed() > least);
    assert_eq!(rig.proxy.bytes_down(), LARGE as u64);

    let mount = rig.mount("out", "rw,upload_limit=10M");
    let began = Instant::now();
    save(&rig, &mount, "file", LARGE);
    assert!(began.elapsed() > least);
}
