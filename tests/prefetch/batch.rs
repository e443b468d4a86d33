//! `batch`.

use std::io::Read;

use rig::{Link, MIB, Reply};

use crate::*;

fn members(stream: &[u8]) -> std::io::Result<Vec<(String, Vec<u8>)>> {
    let read = |entry: std::io::Result<tar::Entry<&[u8]>>| {
        let (mut entry, mut bytes) = (entry?, Vec::new());
        entry.read_to_end(&mut bytes)?;
        Ok((entry.path()?.to_str().unwrap().to_owned(), bytes))
    };
    tar::Archive::new(stream).entries()?.map(read).collect()
}

#[test]
fn a_directory_comes_in_name_order_and_is_fetched_in_parallel() {
    let (rig, mut files) = (rig::new!(), images(200));
    let long_name = format!("c1/{}/{} é.json", "d".repeat(150), "n".repeat(200));
    files.extend([
        (long_name, b"{}".to_vec()),
        ("empty".into(), Vec::new()),
        ("large".into(), rig::data(1, 5 * MIB + 1)),
    ]);
    store(&rig, &files);
    let mount = rig.mount("data", "prefetch=off");
    rig.proxy.set_link(Link { latency_ms: 200, ..Link::default() });
    let output = rig.warmfs(["batch", "--json", &mount.arg("")]).ok();
    assert!(members(&output.stdout_bytes).unwrap() == Vec::from_iter(files.clone()));
    let totals = serde_json::json!({"files": files.len(), "bytes": total_bytes(&files)});
    assert_eq!(serde_json::from_str::<serde_json::Value>(&output.stderr).unwrap(), totals);
    assert!(rig.proxy.peak_in_flight() >= 32, "{} at once", rig.proxy.peak_in_flight());
}

#[test]
fn a_list_gives_its_order_and_its_repeats() {
    let (rig, files) = (rig::new!(), images(8));
    store(&rig, &files);
    let mount = rig.mount("data", "");
    let names = list(&rig, "\u{feff}c3/0007.jpg\r\n./c0/0000.jpg\r\n\r\nc3/0007.jpg");
    let output = rig.warmfs(["batch", &mount.arg(""), "--from-list", &names]).ok();
    let expected =
        ["c3/0007.jpg", "c0/0000.jpg", "c3/0007.jpg"].map(|name| (name.to_owned(), files[name].clone()));
    assert!(members(&output.stdout_bytes).unwrap() == expected);
    let single = rig.warmfs(["batch", &mount.arg("c1/0001.jpg")]).ok();
    assert!(
        members(&single.stdout_bytes).unwrap() == [("0001.jpg".to_owned(), files["c1/0001.jpg"].clone())]
    );
}

#[test]
fn a_failure_names_the_file_and_leaves_a_stream_that_no_reader_takes_for_whole() {
    let rig = rig::new!();
    store(&rig, &images(8));
    let mount = rig.mount("data", "");
    let names = list(&rig, "c0/0000.jpg\nc0/nope\n");
    let missing = rig.warmfs(["batch", &mount.arg(""), "--from-list", &names]).fails(1, "c0/nope");
    assert!(members(&missing.stdout_bytes).is_err());
    rig.proxy.on(|r| r.key == "data/c2/0002.jpg", Reply::error(403, "AccessDenied"));
    let denied = rig.warmfs(["batch", &mount.arg("")]).fails(1, "c2/0002.jpg");
    assert!(members(&denied.stdout_bytes).is_err());
    rig.warmfs(["batch", rig.dir("plain").to_str().unwrap()]).fails(1, "not in a warmfs mount");
}
