//! `cache list`, `cache clear`, `status` with no path, and messages that must name a cause.

use std::fs;
use std::os::unix::fs::chown;

use rig::{Action, Gate, Kind, MIB, Reply, Request, Rig, wait_until};
use serde_json::Value;

fn with_two_sources() -> Rig {
    let rig = rig::new!();
    for (seed, prefix) in [(1, "a"), (2, "ab")] {
        rig.bucket.put(&format!("{prefix}/large"), rig::data(seed, 4 * MIB));
        rig.bucket.put(&format!("{prefix}/small"), prefix);
    }
    rig
}

fn cache(rig: &Rig, args: &[&str]) -> Value {
    rig.warmfs([&["cache"], args, &["--json", "-o", &rig.options("")]].concat()).ok().json()
}

fn listed(rig: &Rig, prefix: &str) -> Option<Value> {
    let (list, source) = (cache(rig, &["list"]), format!("{}/", rig.url(prefix)));
    list["sources"].as_array().unwrap().iter().find(|it| it["source"] == source).cloned()
}

fn overview(rig: &Rig) -> Value {
    rig.warmfs_with(["status", "--json"], "").ok().json()
}

#[test]
fn the_cache_is_listed_by_source_and_cleared_beside_a_running_mount() {
    let rig = with_two_sources();
    assert_eq!(cache(&rig, &["list"])["sources"], serde_json::json!([]));
    assert!(!rig.cache_dir().exists());
    let (running, ended) = (rig.mount("a", "fast_path=off"), rig.mount("ab", ""));
    rig.warmfs(["prefetch", &running.arg("")]).ok();
    rig.warmfs(["prefetch", "--pin", &ended.arg("")]).ok();
    ended.unmount();

    let (a, ab) = (listed(&rig, "a").unwrap(), listed(&rig, "ab").unwrap());
    assert!(a["bytes"].as_u64().unwrap() > 4 << 20 && a["pinned_bytes"] == 0, "{a}");
    assert_eq!(a["mounted_at"][0]["mount_point"], running.arg(""));
    assert!(ab["pinned_bytes"].as_u64().unwrap() > 4 << 20 && ab["mounted"] == false, "{ab}");
    let text = rig.warmfs(["cache", "list", "-o", &rig.options("")]).ok().stdout;
    assert!(text.contains(&format!("{}/, mounted at {}", rig.url("a"), running.arg(""))), "{text}");

    assert_eq!(cache(&rig, &["clear", "--older-than", "1h", "--unpin"])["freed_bytes"], 0);
    assert_eq!(cache(&rig, &["clear", &rig.url("a"), "--unpin"])["freed_bytes"], a["bytes"]);
    assert_eq!(
        (listed(&rig, "a"), listed(&rig, "ab").unwrap()["bytes"].clone()),
        (None, ab["bytes"].clone())
    );
    rig::assert_same(&running.read("large"), &rig::data(1, 4 * MIB));
    assert_eq!(running.read("small"), b"a");
}

#[test]
fn pins_on_objects_that_were_replaced_can_be_freed_and_the_error_says_how() {
    let rig = rig::new!();
    rig.bucket.put("data/large", rig::data(1, 12 * MIB));
    let mount = rig.mount("data", "cache_size=20M");
    rig.warmfs(["prefetch", "--pin", &mount.arg("")]).ok();
    rig.bucket.put("data/large", rig::data(2, 12 * MIB));
    let mount = mount.remount();
    rig.warmfs(["prefetch", "--pin", &mount.arg("")]).fails(1, "cache clear --unpin");
    assert!(cache(&rig, &["clear"])["pinned_bytes"].as_u64().unwrap() >= 12 << 20);
    assert!(cache(&rig, &["clear", "--unpin"])["freed_bytes"].as_u64().unwrap() >= 12 << 20);
    rig.warmfs(["prefetch", "--pin", &mount.arg("")]).ok();
}

#[test]
fn what_an_older_release_cached_has_no_name_and_is_cleared_by_its_source() {
    let rig = with_two_sources();
    for prefix in ["a", "ab"] {
        let mount = rig.mount(prefix, "prefetch=all");
        mount.unmount();
    }
    fs::remove_dir_all(rig.cache_dir().join("blocks/sources")).unwrap();
    cache(&rig, &["clear", &rig.url("a")]);
    let left = cache(&rig, &["list"]);
    assert_eq!((left["sources"].as_array().unwrap().len(), &left["sources"][0]["source"]), (1, &Value::Null));
    let _mount = rig.mount("ab", "");
    assert!(listed(&rig, "ab").is_some());
}

#[test]
fn a_mount_with_a_smaller_cache_size_is_announced_in_both() {
    let rig = with_two_sources();
    let (first, alike) = (rig.mount("a", "cache_size=1G"), rig.mount("a", "cache_size=1G"));
    assert_eq!(alike.status()["cache"]["drives"][0]["notice"], Value::Null);
    let second = rig.mount("ab", "cache_size=64M");
    for mount in [&first, &second] {
        wait_until("it warns", || mount.daemon.log().contains("give them the same cache_size"));
        assert_eq!(mount.status()["cache"]["disk_limit_bytes"], 64 << 20);
    }
    second.unmount();
    wait_until("the limit is back", || first.status()["cache"]["disk_limit_bytes"] == 1 << 30);
}

#[test]
fn status_lists_recent_errors_with_file_and_cause() {
    let rig = with_two_sources();
    let mount = rig.mount("a", "prefetch=off");
    rig.proxy.on(|r: &Request| r.kind == Kind::Get, Reply::error(403, "AccessDenied"));
    assert_eq!(fs::read(mount.join("small")).unwrap_err().raw_os_error(), Some(libc::EIO));
    let error = &mount.status()["mounts"][0]["recent_errors"][0];
    assert!(error["path"] == "small" && error["cause"].as_str().unwrap().contains("AccessDenied"), "{error}");
    assert!(rig.warmfs(["status", &mount.arg("")]).ok().stdout.contains("error         small: "));
}

#[test]
fn status_with_no_path_lists_what_a_user_has_with_next_steps() {
    let rig = with_two_sources();
    let (live, dead) = (rig.mount("a", ""), rig.mount("out", "rw"));
    let gate = Gate::closed();
    rig.proxy.on(|r: &Request| r.key == "out/model", Action::Hold(gate.clone()));
    dead.write("model", "weights");
    gate.wait_for(1);
    let mut open = fs::File::create(dead.join("half")).unwrap();
    std::io::Write::write_all(&mut open, b"half").unwrap();
    assert_eq!(overview(&rig)["spools"], serde_json::json!([]));
    dead.kill();
    drop(open);

    let found = overview(&rig);
    let step = |point: String| {
        found["mounts"].as_array().unwrap().iter().find(|it| it["mount_point"] == point).unwrap().clone()
    };
    assert_eq!((&step(live.arg(""))["access"], &step(live.arg(""))["problem"]), (&"ro".into(), &Value::Null));
    assert_eq!(step(dead.arg(""))["next_step"], format!("warmfs unmount {}", dead.arg("")));
    assert_eq!(found["spools"][0]["files"], serde_json::json!(["half", "model"]));
    assert!(found["spools"][0]["next_step"].as_str().unwrap().starts_with("warmfs recover -o spool_dir="));

    gate.open();
    rig.warmfs_with(["recover"], "").fails(1, "half was still open");
    let kept = overview(&rig)["set_aside"][0]["path"].as_str().unwrap().to_owned();
    rig.warmfs_with(["recover"], "").fails(1, &kept);
    assert!(rig.warmfs_with(["status"], "").ok().stdout.contains(&kept));
    fs::remove_file(kept).unwrap();
    rig.warmfs_with(["recover"], "").ok();
}

#[test]
fn several_overlays_of_one_prefix_are_named_and_can_be_dropped() {
    let rig = with_two_sources();
    let (older, newer) = (rig.mount("a", "overlay"), rig.mount("a", "overlay"));
    for (mount, name) in [(&older, "older"), (&newer, "newer")] {
        mount.write(name, name);
        mount.unmount();
    }
    let overlays = overview(&rig)["overlays"].clone();
    let [older_dir, newer_dir] = [0, 1].map(|at| overlays[at]["path"].as_str().unwrap().to_owned());
    let mount = newer.remount();
    assert!(
        mount.daemon.log().contains(&format!("shows {newer_dir}, and not {older_dir}")),
        "{}",
        mount.daemon.log()
    );
    assert_eq!(mount.read("newer"), b"newer");
    mount.unmount();
    assert!(overlays[1]["next_step"].as_str().unwrap().ends_with(&format!("rm -r {newer_dir}")));
    fs::remove_dir_all(newer_dir).unwrap();
    let mount = mount.remount();
    assert_eq!(
        (mount.read("older"), &mount.status()["mounts"][0]["notices"]),
        (b"older".into(), &serde_json::json!([]))
    );
}

#[test]
fn status_says_that_dirs_are_dead() {
    let rig = with_two_sources();
    let mount = rig.mount_at(&rig.mount_point(), ["--dir", &format!("one={}", rig.url("a"))], "");
    mount.kill();
    rig.warmfs(["status", &mount.arg("")]).fails(1, "it has died");
}

#[test]
fn doctor_fails_the_directories_that_mount_refuses() {
    let rig = with_two_sources();
    for (option, cause) in
        [("cache_dir", "belongs to another user"), ("spool_dir", "belongs to another user")]
    {
        let dir = rig.dir(option);
        chown(&dir, Some(65534), None).unwrap();
        let options = format!("rw,{option}={}", dir.display());
        rig.refused_mount(&rig.url("a"), &options).fails(1, cause);
        let report = rig.warmfs_with(["doctor", &rig.url("a")], &options);
        assert!(report.code == Some(1) && report.stdout.contains(cause), "{report}");
    }
}

#[test]
fn an_option_that_is_typed_as_a_flag_gets_a_hint() {
    let rig = with_two_sources();
    rig.warmfs(["mount", "--cache-dir", "/tmp/cache", &rig.url("a"), "mnt"]).fails(2, "use -o cache_dir=DIR");
    rig.warmfs(["mount", "--allow-other", &rig.url("a"), "mnt"]).fails(2, "use -o allow_other");
    rig.warmfs(["mount", "--cache_size=1G", &rig.url("a"), "mnt"]).fails(2, "use -o cache_size=SIZE");
}
