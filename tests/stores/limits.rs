//! How many requests and bytes may be under way.

use std::io::Read;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use rig::{Action, Gate, Kind, Link, Reply};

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
    assert!((8..64).contains(&mount.figure("store_request_limit")));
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
    assert_eq!(mount.figure("store_retries_total"), 0);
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

#[test]
fn the_window_widens_on_a_long_link_shrinks_at_a_burst_of_503s_and_recovers() {
    let rig = rig::new!();
    // The proxy answers by itself, so that time goes by only on the link.
    rig.proxy.rule(|r| match r.kind {
        Kind::List => Reply::listing(r, 100_000, |number| (format!("data/{number:06}"), 1)).into(),
        _ => Action::Pass,
    });
    let is_throttling = Arc::new(AtomicBool::new(false));
    let throttles = is_throttling.clone();
    rig.proxy.rule(move |r| match r.kind {
        Kind::Get if throttles.load(SeqCst) && r.in_flight > 16 => Reply::slow_down().into(),
        Kind::Get => Reply::object(r, b"x").into(),
        _ => Action::Pass,
    });
    let mount = rig.mount("data", "prefetch=off");
    rig.proxy.set_link(Link { latency_ms: 400, ..Link::default() });
    let _prefetch = rig::Process::spawn(rig.command(["prefetch", &mount.arg("")]));
    let is_wide = || mount.figure("store_read_window") >= 64 && rig.proxy.in_flight() >= 48;
    rig::wait_until("the window is wide", is_wide);
    is_throttling.store(true, SeqCst);
    rig::wait_until("the window is narrow", || mount.figure("store_read_window") <= 24);
    is_throttling.store(false, SeqCst);
    rig::wait_until("the window is wide again", is_wide);
}

#[test]
fn one_reader_is_read_ahead_further_than_ram_cache_could_hold() {
    const SIZE: usize = 1 << 30;
    let rig = rig::new!();
    let (gate, zeros) = (Gate::closed(), vec![0; SIZE]);
    rig.proxy.on(|r| r.range().is_some_and(|range| range.start >= 32 << 20), Action::Hold(gate.clone()));
    rig.proxy.rule(move |r| match r.kind {
        Kind::List => Reply::listing(r, 1, |_| ("data/file".into(), SIZE as u64)).into(),
        _ => Reply::object(r, &zeros).into(),
    });
    let mount = rig.mount("data", "prefetch=off,ram_cache=128M,max_requests=64");
    let mut file = std::fs::File::open(mount.join("file")).unwrap().take(30 << 20);
    assert_eq!(std::io::copy(&mut file, &mut std::io::sink()).unwrap(), 30 << 20);
    // All windows together may take 19 MiB of this `ram_cache`.
    assert!(mount.figure("read_readahead_bytes_total") > 128 << 20);
    gate.wait_for(24);
}
