//! `warmfs demo` and `warmfs bench`.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use rig::{Action, Gate, KIB, Kind, MIB, Process, Rig, Signal};
use serde_json::Value;

fn step<'a>(report: &'a Value, name: &str) -> &'a Value {
    report["steps"].as_array().unwrap().iter().find(|step| step["name"] == name).unwrap()
}

#[track_caller]
fn assert_nothing_left(rig: &Rig) {
    assert!(!rig::is_mounted(rig.path("")));
    assert_eq!(std::fs::read_dir(rig.path("tmp")).unwrap().count(), 0);
    assert_eq!(rig::files_under(rig.path("")).into_keys().collect::<Vec<_>>(), [""; 0]);
}

#[test]
fn demo_runs_the_whole_job_whatever_the_users_settings() {
    let rig = rig::new!();
    rig.set_env("AWS_PROFILE", "absent");
    rig.set_env("WARMFS_ENDPOINT", rig.proxy.url());
    let report = rig.warmfs(["demo", "--json"]).ok().json();
    assert!(
        step(&report, "cold read")["requests"].as_u64() >= report["files"].as_u64().map(|files| files / 2)
    );
    assert_eq!(step(&report, "warm read")["requests"], 0);
    assert_eq!(step(&report, "warm read")["bytes"], report["bytes"]);
    assert_eq!(rig.proxy.total(), 0);
    assert_nothing_left(&rig);
}

#[test]
fn an_interrupted_demo_leaves_nothing() {
    let rig = rig::new!();
    let demo = Process::spawn(rig.command(["demo"]));
    rig::wait_until("the mount", || rig::is_mounted(rig.path("tmp")));
    demo.signal(Signal::SIGINT);
    demo.wait().fails(1, "interrupted");
    assert_nothing_left(&rig);
}

#[test]
fn the_served_store_takes_a_revision_and_a_checkpoint() {
    let rig = rig::new!();
    let mut server = rig.command(["demo", "--serve", "--json"]).stdout(Stdio::piped()).spawn().unwrap();
    let printed = BufReader::new(server.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
        use_served_store(&rig, &serde_json::from_str(&printed).unwrap());
    }));
    nix::sys::signal::kill(nix::unistd::Pid::from_raw(server.id() as i32), Signal::SIGTERM).unwrap();
    assert!(server.wait().unwrap().success() && outcome.is_ok());
}

fn use_served_store(rig: &Rig, printed: &Value) {
    for (name, value) in printed["export"].as_object().unwrap() {
        rig.set_env(name, value.as_str().unwrap());
    }
    rig.set_env("WARMFS_COPY_LIMIT", MIB.to_string());
    let endpoint = format!("endpoint={}", printed["export"]["AWS_ENDPOINT_URL"].as_str().unwrap());
    let dir = rig.dir("source");
    (0..1100)
        .for_each(|seed| rig::write_file(dir.join(format!("d {}/+%{seed}", seed % 2)), rig::data(seed, 100)));
    let publish = || rig.warmfs_with(["publish", dir.to_str().unwrap(), "s3://any-name/rev"], &endpoint);
    assert!(!publish().ok().to_string().contains("conditional"));
    rig.warmfs_with(["verify", "s3://any-name/rev"], &endpoint).ok();

    let mount = rig.mount_at(&rig.mount_point(), ["s3://any-name/out"], &format!("rw,{endpoint}"));
    let bytes = rig::data(1, 20 * MIB);
    mount.write("old +%", &bytes);
    mount.sync().ok();
    std::fs::rename(mount.join("old +%"), mount.join("new")).unwrap();
    mount.unmount();
    let mount = rig.mount_at(&rig.mount_point(), ["s3://any-name"], &format!("cache_dir=none,{endpoint}"));
    assert_eq!((mount.list(""), mount.list("out")), (vec!["out".into(), "rev".into()], vec!["new".into()]));
    assert_eq!(mount.list("rev/d 1").len(), 550);
    rig::assert_same(&mount.read("out/new"), &bytes);
}

#[test]
fn bench_reads_direct_cold_and_warm_and_writes_nothing() {
    let rig = rig::new!();
    rig.bucket.put_many((0..40).map(|seed| (format!("data/dir/{seed}"), rig::data(seed, 5 * KIB))));
    rig.bucket.put("data/empty", "");
    let report = rig.warmfs_with(["bench", &rig.url("data"), "--json"], "rw").ok().json();
    assert_eq!((&report["files"], &report["whole_source"]), (&41.into(), &true.into()));
    for (name, requests) in [("direct", 40..41), ("cold", 40..45), ("warm", 0..1)] {
        assert_eq!(step(&report, name)["bytes"], 200 * KIB);
        assert!(requests.contains(&step(&report, name)["requests"].as_u64().unwrap()), "{report}");
    }
    assert!(!rig.proxy.log().iter().any(|request| request.writes()));
    assert_nothing_left(&rig);
}

#[test]
fn bench_keeps_to_its_limits() {
    let rig = rig::new!();
    rig.bucket.put("large/file", rig::data(1, 64 * MIB));
    let report = rig.warmfs_with(["bench", &rig.url("large"), "--max-bytes=8M", "--json"], "").ok().json();
    assert_eq!((&report["bytes"], &report["whole_source"]), (&(8 * MIB).into(), &false.into()));
    assert!(rig.proxy.bytes_down() <= 3 * 8 * MIB as u64, "{}", rig.proxy.bytes_down());

    rig.bucket.put_many((0..200).map(|seed| (format!("small/{seed}"), rig::data(seed, KIB))));
    rig.proxy.reset();
    let text = rig.warmfs_with(["bench", &rig.url("small"), "--max-files=50"], "").ok().stdout;
    assert!(text.contains("50 files") && text.contains("part of the source"), "{text}");
    assert_eq!(rig.proxy.bytes_down(), 2 * 50 * KIB as u64);
}

#[test]
fn a_failed_or_interrupted_bench_leaves_nothing() {
    let rig = rig::new!();
    rig.warmfs_with(["bench", &rig.url("data")], "").fails(1, "no files");
    rig.warmfs_with(["bench", "data"], "").fails(2, "s3://");

    rig.bucket.put("data/file", "bytes");
    let gate = Gate::closed();
    rig.proxy.every(2, |r| r.kind == Kind::Get && r.key == "data/file", Action::Hold(gate.clone()));
    let bench = Process::spawn(rig.command_with(["bench", &rig.url("data")], ""));
    gate.wait_for(1);
    bench.signal(Signal::SIGTERM);
    bench.wait().fails(1, "interrupted");
    assert_nothing_left(&rig);
}
