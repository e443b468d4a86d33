//! Reads from a store that fails.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use rig::{Action, Gate, KIB, Kind, MIB, Process, Reply};

use crate::*;

fn errno<T>(result: std::io::Result<T>) -> Option<i32> {
    result.err().and_then(|error| error.raw_os_error())
}

#[test]
fn bytes_survive_503s_resets_and_cut_bodies() {
    let rig = rig::new!();
    let mut files = store_images(&rig, 2, 40);
    files.push(("shard".into(), store(&rig, "shard", 24 * MIB + 9)));
    let mount = rig.mount("data", "");
    let rules = [
        rig.proxy.every(7, is_get, Reply::slow_down()),
        rig.proxy.every(9, is_get, Action::Reset),
        rig.proxy.every(5, is_get, Action::CutBody(300 * KIB)),
    ];
    epoch(&mount, &files);
    assert!(rules.iter().all(|rule| rule.fired() > 0));
}

#[test]
fn a_cut_body_resumes_at_the_cut() {
    let rig = rig::new!();
    let source = store(&rig, "file", 100 * KIB);
    let mount = rig.mount("data", "");
    rig.proxy.reset();
    rig.proxy.first(1, is_get, Action::CutBody(1000));
    rig::assert_same(&mount.read("file"), &source);
    let starts: Vec<_> =
        rig.proxy.requests(Kind::Get).iter().map(|get| get.range().map_or(0, |range| range.start)).collect();
    assert_eq!(starts, [0, 1000]);
}

#[test]
fn a_stalled_body_is_asked_for_again() {
    let rig = rig::new!();
    let source = store(&rig, "file", 3 * MIB);
    let mount = rig.mount("data", "timeout=20s");
    let stall = rig.proxy.first(1, is_get, Action::StallBody(5000, Gate::closed()));
    rig::assert_same(&mount.read("file"), &source);
    assert_eq!(stall.fired(), 1);
}

#[test]
fn a_straggler_is_hedged() {
    let rig = rig::new!();
    let files = store_images(&rig, 1, 120);
    rig.allow_hedging();
    let mount = rig.mount("data", "prefetch=off");
    let (last, others) = files.split_last().unwrap();
    epoch(&mount, others);
    let hedges = || mount.figure("store_hedges_total");
    let before = hedges();
    let hold = rig.proxy.first(1, is_get, Action::Hold(Gate::closed()));
    rig::assert_same(&mount.read(&last.0), &last.1);
    assert_eq!(hold.fired(), 1);
    assert!(hedges() > before);
}

#[test]
fn a_replaced_object_gives_old_bytes_or_estale() {
    let rig = rig::new!();
    let old = store(&rig, "large", 16 * MIB);
    store(&rig, "small", 10);
    for options in ["fast_path=no_open", "fast_path=off"] {
        rig.bucket.put("data/large", &old);
        rig.bucket.put("data/small", [1; 10]);
        let node = rig.node();
        let mount = node.mount("data", options);
        let (large, small) =
            (File::open(mount.join("large")).unwrap(), File::open(mount.join("small")).unwrap());
        assert_range(&large, &old, 6 * MIB, 4096);
        rig.bucket.put("data/large", rig::data(2, old.len()));
        rig.bucket.put("data/small", [2; 100]);

        assert_range(&large, &old, 6 * MIB + 200 * KIB, 4096);
        assert_eq!(errno(large.read_at(&mut [0; 4096], 13 * MIB as u64)), Some(libc::ESTALE));
        assert_eq!(errno(small.read_at(&mut [0; 4096], 0)), Some(libc::ESTALE));
    }
}

#[test]
fn an_object_replaced_in_mid_body_is_never_mixed() {
    let rig = rig::new!();
    store(&rig, "file", 100 * KIB);
    let mount = rig.mount("data", "");
    let (file, gate) = (File::open(mount.join("file")).unwrap(), Gate::closed());
    rig.proxy.first(1, is_get, Action::CutBody(1000));
    rig.proxy.first(1, is_get, Action::Hold(gate.clone()));
    std::thread::scope(|scope| {
        let reader = scope.spawn(|| errno(file.read_at(&mut [0; 8192], 0)));
        gate.wait_for(1);
        rig.bucket.put("data/file", rig::data(2, 100 * KIB));
        gate.open();
        assert_eq!(reader.join().unwrap(), Some(libc::ESTALE));
    });
}

#[test]
fn a_store_that_ignores_range_never_gives_wrong_bytes() {
    let rig = rig::new!();
    let source = store(&rig, "file", 5 * MIB);
    rig.bucket.allow_anonymous(&["s3:GetObject"]);
    let mount = rig.mount("data", "timeout=2s");
    let ignore = rig.proxy.on(is_get, Action::Ignore("range"));
    let (file, mut page) = (File::open(mount.join("file")).unwrap(), [0; 4096]);
    match file.read_exact_at(&mut page, 3 * MIB as u64) {
        Ok(()) => rig::assert_same(&page, &source[3 * MIB..][..4096]),
        failed => assert_eq!(errno(failed), Some(libc::EIO)),
    }
    assert!(ignore.fired() > 0);

    ignore.remove();
    let inflate = rig.proxy.on(is_get, Reply::new(200, vec![7; 6 * MIB]));
    assert_eq!(errno(file.read_at(&mut page, 0)), Some(libc::EIO));
    inflate.remove();
    drop_pages(&mount.join("file"));
    rig::assert_same(&mount.read("file"), &source);
}

#[test]
fn a_read_fails_with_eio_after_the_timeout_and_works_again_later() {
    let rig = rig::new!();
    let source = store(&rig, "file", 5000);
    let mount = rig.mount("data", "timeout=1s");
    let refuse = rig.proxy.on(is_get, Reply::slow_down());
    assert_eq!(errno(fs::read(mount.join("file"))), Some(libc::EIO));
    assert!(refuse.fired() > 1);
    rig::wait_until("the cause in the log", || mount.daemon.log().contains("data/file"));
    refuse.remove();
    rig::assert_same(&mount.read("file"), &source);
}

#[test]
fn a_blocked_reader_can_be_killed_and_the_others_go_on() {
    let rig = rig::new!();
    let source = store(&rig, "file", 900 * KIB);
    let mount = rig.mount("data", "");
    let gate = Gate::closed();
    rig.proxy.on(is_get, Action::Hold(gate.clone()));
    for flags in ["iflag=fullblock", "iflag=direct"] {
        let mut dd = rig.program("dd");
        dd.args([&format!("if={}", mount.arg("file")), "of=/dev/null", "bs=4096", flags]);
        let waiting = || mount.figure("read_waiting");
        let before = waiting();
        let reader = Process::spawn(dd);
        rig::wait_until("the reader to block", || waiting() > before);
        reader.signal(rig::Signal::SIGKILL);
        assert_eq!(reader.wait_within(Duration::from_secs(20)).code, None);
    }
    gate.open();
    rig::assert_same(&mount.read("file"), &source);
    assert_eq!(gets(&rig), 1);
}
