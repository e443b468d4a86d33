//! GETs that fail, stall or lie.

use std::time::Duration;

use rig::{Action, Bucket, Gate, KIB, Reply, assert_same};

use crate::*;

fn offsets(rig: &Rig) -> Vec<u64> {
    rig.proxy.log().iter().filter(|r| is_get(r)).map(|r| r.range().unwrap().start).collect()
}

#[test]
fn cut_and_stalled_bodies_resume_at_the_cut() {
    let bytes = rig::data(1, 100 * KIB);
    let rig = rig_with(&bytes);
    rig.proxy.first(1, is_get, Action::CutBody(1000));
    rig.proxy.first(1, is_get, Action::StallBody(500, Gate::closed()));
    assert_same(&rig.mount("data", "prefetch=off,timeout=12s").read("file"), &bytes);
    assert_eq!(offsets(&rig), [0, 1000, 1500]);
}

#[test]
fn errors_resets_and_silence_are_tried_again() {
    let rig = rig_with(b"bytes");
    let replies =
        [Reply::slow_down(), Reply::error(500, "InternalError"), Reply::new(502, "<html>Bad gateway")];
    let faults = replies.map(Action::from).into_iter().chain([Action::Reset, Action::Hold(Gate::closed())]);
    let rules: Vec<_> = faults.map(|fault| rig.proxy.first(1, is_get, fault)).collect();
    let mount = rig.mount("data", "prefetch=off,timeout=12s");
    assert_eq!(mount.read("file"), b"bytes");
    assert!(rules.iter().all(|rule| rule.fired() == 1));
    assert_eq!((mount.figure("store_retries_total"), mount.figure("store_throttles_total")), (5, 1));
    assert_eq!(mount.figure("store_requests_in_flight"), 0);
}

#[test]
fn a_transfer_that_keeps_advancing_outlives_the_timeout() {
    let bytes = rig::data(1, 40 * KIB);
    let rig = rig_with(&bytes);
    let mount = rig.mount("data", "prefetch=off,timeout=4s");
    rig.proxy.set_link(rig::Link { latency_ms: 250, ..Default::default() });
    let cuts = rig.proxy.first(20, is_get, Action::CutBody(KIB));
    assert_same(&mount.read("file"), &bytes);
    assert_eq!(cuts.fired(), 20);
}

#[test]
fn throttling_is_an_io_error_and_never_a_missing_file() {
    let rig = rig_with(b"bytes");
    let mount = rig.mount("data", "prefetch=off,consistency=open,timeout=1s");
    let throttle = rig.proxy.on(|_| true, Reply::slow_down());
    assert_read_fails(&mount, "file", libc::EIO);
    assert_logged(&mount, "503 SlowDown");
    throttle.remove();
    assert_eq!(mount.read("file"), b"bytes");
}

#[test]
fn an_object_replaced_during_a_cut_is_not_mixed_even_if_the_store_ignores_if_match() {
    let rig = rig_with(&rig::data(1, 100 * KIB));
    rig.bucket.allow_anonymous(&["s3:*"]);
    let mount = rig.mount("data", "prefetch=off");
    let (cut, failing) =
        (rig.proxy.first(1, is_get, Action::CutBody(1000)), rig.proxy.on(is_get, Action::Reset));
    let ignored = rig.proxy.on(is_get, Action::Ignore("if-match"));
    let mut file = std::fs::File::open(mount.join("file")).unwrap();
    let reader = std::thread::spawn(move || std::io::copy(&mut file, &mut std::io::sink()));
    failing.wait_for(1);
    rig.bucket.put("data/file", rig::data(2, 100 * KIB));
    failing.remove();
    assert_eq!(reader.join().unwrap().unwrap_err().raw_os_error(), Some(libc::ESTALE));
    assert!(cut.fired() == 1 && ignored.fired() >= 1);
}

#[test]
fn replies_that_are_not_the_asked_bytes_are_refused() {
    let bytes = rig::data(1, 10_000);
    let rig = rig_with(&bytes);
    let mount = rig.mount("data", "prefetch=off");
    let other_range = Reply::new(206, vec![0; 9_999]).header("content-range", "bytes 1-9999/10000");
    let short = Reply::new(206, vec![0; 10]).header("content-range", "bytes 0-9999/10000");
    // What GCS sends for an object stored with Content-Encoding: gzip.
    let inflated = Reply::new(200, vec![0; 30_000]);
    for (lie, cause) in
        [(other_range, "sent the range"), (short, "sent 10 bytes"), (inflated, "ignored the range")]
    {
        let rule = rig.proxy.on(is_get, lie);
        assert_read_fails(&mount, "file", libc::EIO);
        assert_logged(&mount, cause);
        rule.remove();
    }
    assert_same(&mount.read("file"), &bytes);
}

#[test]
fn a_revision_reads_its_own_version_after_an_overwrite() {
    let rig = rig::new!(Bucket::versioned());
    let dir = rig.dir("source");
    rig::write_file(dir.join("file"), "published");
    rig.warmfs_with(["publish", dir.to_str().unwrap(), &rig.url("rev")], "").ok();
    rig.bucket.put("rev/file", "overwrite");
    assert_eq!(rig.mount("rev", "").read("file"), b"published");
    assert!(rig.proxy.log().iter().any(|r| is_get(r) && r.query("versionId").is_some()));
}

#[test]
fn a_get_that_others_overtake_is_hedged() {
    for stall in [Action::Hold(Gate::closed()), Action::StallBody(4, Gate::closed())] {
        let rig = rig::new!();
        rig.allow_hedging();
        let names = put_small_files(&rig, 60);
        let mount = rig.mount("data", "prefetch=off");
        read_small_files(&mount, &names[..32], 1);
        let stalled = rig.proxy.first(1, is_get, stall);
        read_small_files(&mount, &names[32..], 2);
        assert_eq!(stalled.fired(), 1);
        assert!(mount.figure("store_hedges_total") >= 1);
        assert_eq!(mount.figure("store_retries_total"), 0);
    }
}

#[test]
fn a_store_that_is_slow_for_all_gets_no_second_requests() {
    let rig = rig::new!();
    rig.allow_hedging();
    let names = put_small_files(&rig, 64);
    let mount = rig.mount("data", "prefetch=off");
    let slow = rig.proxy.on(is_get, Action::Delay(Duration::from_millis(400)));
    read_small_files(&mount, &names, 8);
    assert_eq!((slow.fired(), mount.figure("store_hedges_total")), (64, 0));
}
