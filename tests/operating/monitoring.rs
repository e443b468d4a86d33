//! `status` and `/metrics`.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::Stdio;

use rig::{Action, Gate, Kind, MIB, Reply};

pub fn get(port: u16, path: &str) -> String {
    let mut stream = TcpStream::connect(("127.0.0.1", port)).unwrap();
    write!(stream, "GET {path} HTTP/1.1\r\nHost: localhost\r\n\r\n").unwrap();
    let mut reply = String::new();
    stream.read_to_string(&mut reply).unwrap();
    reply
}

fn assert_says(text: &str, phrases: &[&str]) {
    for phrase in phrases {
        assert!(text.contains(phrase), "no {phrase:?} in:\n{text}");
    }
}

#[test]
fn status_shows_the_fast_path_hidden_keys_and_traffic() {
    let rig = rig::new!();
    rig.bucket.put("data/a", rig::data(1, 3 * MIB));
    rig.bucket.put("data/b", "a name too long to show");
    let too_long = "n".repeat(300);
    let renamed = Action::edit(move |reply| reply.replace("data/b<", &format!("data/{too_long}<")));
    rig.proxy.on(|request| request.kind == Kind::List, renamed);
    let mount = rig.mount("data", "fast_path=no_open");
    assert_eq!(mount.list(""), ["a"]);
    mount.read("a");

    let status = mount.status();
    assert_eq!(status["figures"]["store_get_total"], rig.proxy.count(Kind::Get));
    assert_eq!(status["figures"]["store_read_bytes_total"], 3 * MIB);
    let reason = status["mounts"][0]["fast_path_reason"].as_str().unwrap();
    let text = rig.warmfs(["status", &mount.arg("a")]).ok().stdout;
    assert_says(&text, &[&rig.url("data"), "no_open", reason, "1 can't be shown", "3.0 MiB", "p99"]);
    assert!(text.lines().last().unwrap().starts_with("Verdict: readers are"), "{text}");
    rig.warmfs(["status", "."]).fails(1, "not in a warmfs mount");
}

#[test]
fn status_names_a_failed_upload_and_the_marker_behind_it() {
    let rig = rig::new!();
    let mount = rig.mount("out", "rw");
    let refusal = rig.proxy.on(|request| request.key == "out/shard", Reply::error(403, "AccessDenied"));
    mount.write("shard", rig::data(1, 2 * MIB));
    mount.write("_SUCCESS", "");
    mount.sync().fails(1, "shard");
    assert!(refusal.fired() > 0);
    let text = rig.warmfs(["status", &mount.arg("")]).ok().stdout;
    assert_says(&text, &["2 pending, 2.0 MiB", "oldest", "FAILED", "shard: ", "AccessDenied", "held back"]);
}

#[test]
fn watch_blames_the_store_only_while_a_reader_waits_and_ends_with_the_mount() {
    let rig = rig::new!();
    rig.bucket.put("data/a", "bytes");
    let mount = rig.mount("data", "prefetch=off");
    let gate = Gate::closed();
    rig.proxy.on(|request| request.key == "data/a" && request.kind == Kind::Get, Action::Hold(gate.clone()));
    let mut watch =
        rig.command(["status", "--watch", &mount.arg("")]).stdout(Stdio::piped()).spawn().unwrap();
    let lines = BufReader::new(watch.stdout.take().unwrap()).lines().map(Result::unwrap);
    let mut verdicts = lines.filter(|line| line.starts_with("Verdict")).skip(1).take(60);

    assert!(verdicts.any(|verdict| verdict.contains("not waiting")));
    let file = mount.join("a");
    let reader = std::thread::spawn(|| std::fs::read(file).unwrap());
    assert!(verdicts.any(|verdict| verdict.contains("waiting on the store")));
    gate.open();
    assert_eq!(reader.join().unwrap(), b"bytes");
    assert!(verdicts.any(|verdict| verdict.contains("not waiting")));
    mount.unmount();
    assert!(watch.wait().unwrap().success());
}

#[test]
fn metrics_hold_every_figure_of_status_and_all_that_the_dashboard_and_alerts_name() {
    let rig = rig::new!();
    rig.bucket.put("data/a", "bytes");
    let port = rig::free_port();
    let dirs = [format!("--dir=data={}", rig.url("data")), format!("--dir=out={},rw", rig.url("out"))];
    let mount = rig.mount_at(&rig.mount_point(), dirs, &format!("metrics=127.0.0.1:{port}"));
    mount.read("data/a");
    let _silent_client = TcpStream::connect(("127.0.0.1", port)).unwrap();

    let text = get(port, "/metrics");
    let files = format!("warmfs_mount_index_files{{mount=\"{}\"}} 1\n", mount.arg("data"));
    assert_says(
        &text,
        &["200 OK", "text/plain; version=0.0.4", "\nwarmfs_read_miss_bytes_total 5\n", &files],
    );
    assert_says(&get(port, "/"), &["404"]);

    let figures = mount.status()["figures"].take();
    for name in figures.as_object().unwrap().keys() {
        assert_says(&text, &[&format!("# TYPE warmfs_{name} ")]);
    }
    let served: Vec<_> = text.lines().filter_map(|line| line.split(['{', ' ']).next()).collect();
    for document in [
        include_str!("../../packaging/monitoring/alerts.yml"),
        include_str!("../../packaging/monitoring/dashboard.json"),
        include_str!("../../docs/deployment.md"),
    ] {
        let words = document.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
        let named: Vec<_> =
            words.filter(|word| word.starts_with("warmfs_") && !word.ends_with('_')).collect();
        let missing: Vec<_> = named.iter().filter(|name| !served.contains(name)).collect();
        assert!(!named.is_empty() && missing.is_empty(), "not served: {missing:?}");
    }
}

#[test]
fn a_metrics_address_in_use_stops_the_mount() {
    let rig = rig::new!();
    rig.bucket.put("data/a", "bytes");
    rig.refused_mount(&rig.url("data"), &format!("metrics={}", rig.proxy.address())).fails(1, "metrics");
}
