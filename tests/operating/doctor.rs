//! `doctor` fails where a mount would, and only there.

use rig::{Action, Output, Rig};
use serde_json::Value;

fn doctor(rig: &Rig, prefix: &str, flags: &[&str], options: &str) -> Output {
    rig.warmfs_with([&["doctor", "--json", &rig.url(prefix)], flags].concat(), options)
}

/// The level of the check of this name. Any but `ok` comes with a fix.
fn level(output: &Output, name: &str) -> String {
    let report: Value = serde_json::from_str(&output.stdout).unwrap();
    let check = report["checks"].as_array().unwrap().iter().find(|check| check["name"] == name);
    let check = check.unwrap_or_else(|| panic!("no {name} check: {output}"));
    assert_eq!(check["fix"].is_null(), check["level"] == "ok");
    assert_eq!(output.code, Some(i32::from(report["can_mount"] == false)));
    check["level"].as_str().unwrap().into()
}

#[test]
fn without_a_source_it_sends_nothing_and_leaves_nothing() {
    let rig = rig::new!();
    let text = rig.warmfs_with(["doctor"], "").ok().stdout;
    assert!(["fuse", "passthrough", "IOPS", "spool"].iter().all(|word| text.contains(word)), "{text}");
    assert_eq!(rig.proxy.total(), 0);
    assert!(!rig.cache_dir().exists() && !rig.spool_dir().exists());
}

#[test]
fn it_sizes_a_dataset_and_its_options_mount() {
    let rig = rig::new!();
    rig.bucket.put_many((0..1000).map(|n| (format!("data/{n}"), [7; 100])));
    let output = doctor(&rig, "data", &["--epoch-time", "10s", "--jobs", "4"], "");
    assert_eq!([level(&output, "credentials"), level(&output, "clock")], ["ok", "ok"]);
    let advice = &output.json()["advice"][0];
    assert_eq!([&advice["files"], &advice["bytes"]], [1000, 100_000]);
    let iops = advice["needs"].as_array().unwrap().iter().find(|need| need["name"] == "cache_iops").unwrap();
    assert_eq!(iops["needed"], 500);
    assert!(iops["measured"].as_u64() > Some(0) && advice["store_bytes_per_second"].as_u64() > Some(0));
    assert!(advice["notes"].to_string().contains("--pack"));
    assert!(rig.proxy.log().iter().all(|exchange| !exchange.writes()));

    assert_eq!(rig.mount("data", advice["options"].as_str().unwrap()).read("5"), [7; 100]);
}

#[test]
fn what_stops_a_mount_fails() {
    let rig = rig::new!();
    rig.bucket.put("data/a", "bytes");
    rig::write_file(rig.path("file"), "");
    let fails_both = |prefix, options: &str, check| {
        assert_eq!(level(&doctor(&rig, prefix, &[], options), check), "fail");
        rig.refused_mount(&rig.url(prefix), options);
    };
    fails_both("typo", "", "source");
    fails_both("data", &format!("endpoint=http://127.0.0.1:{}", rig::free_port()), "store");
    fails_both("data", "cache_dir=file/cache", "cache");
    fails_both("out", "rw,spool_dir=file/spool", "spool");
    let read_only = rig.proxy.on(|request| request.writes(), rig::Reply::error(403, "AccessDenied"));
    fails_both("out", "rw", "writing");
    assert!(read_only.fired() > 0);
    rig.set_env("AWS_SECRET_ACCESS_KEY", "wrong");
    fails_both("data", "", "credentials");
}

#[test]
fn what_a_mount_survives_only_warns() {
    let rig = rig::new!();
    rig.bucket.put("data/a", "bytes");
    rig::write_file(rig.path("file"), "");
    let mut date = rig.program("date");
    date.args(["-u", "-d", "-5 minutes", "+%a, %d %b %Y %T GMT"]);
    let date = rig::run(date).ok().stdout;
    rig.proxy.on(|_| true, Action::edit(move |reply| reply.headers.set("date", date.trim())));
    let ram = rig::SmallDisk::new(16 * rig::MIB);
    let options = format!("spool_dir=file/spool,cache_dir={}", ram.path().display());
    let output = doctor(&rig, "data", &["--epochs", "1"], &options).ok();
    assert_eq!(["clock", "spool", "cache"].map(|name| level(&output, name)), ["warn"; 3]);
    assert_eq!(output.json()["advice"][0]["options"], "cache_dir=none");
}
