//! Manifests that warmfs did not write: untidy, foreign, broken and hostile ones.

use std::io::Write;

use super::*;

fn two_files() -> Files {
    Files::from([("a/x".into(), b"one".to_vec()), ("b".into(), b"two".to_vec())])
}

fn with_parts(parts: &[Value], sorted: bool) -> String {
    json!({"format": 1, "status": "complete", "parts": parts, "sorted": sorted}).to_string()
}

/// `verify` and `mount` both refuse it, and neither writes anything. The limit bounds their heap.
#[track_caller]
fn assert_refused(rig: &Rig, head: impl AsRef<[u8]>, cause: &str) {
    rig.bucket.put(MANIFEST, head);
    let mut command = rig.program("sh");
    command.args(["-c", r#"ulimit -d 400000 && exec "$@""#, "sh"]).arg(rig.binary());
    command.args(["verify", &rig.url("rev")]).env("TOKIO_WORKER_THREADS", "2");
    let refusal = rig::run(command).fails(1, cause);
    assert!(refusal.stderr.len() < 2000, "{}", refusal.stderr.len());
    rig.refused_mount(&rig.url("rev"), "").fails(1, cause);
    assert!(rig.proxy.log().iter().all(|request| ["GET", "HEAD"].contains(&&*request.method)));
}

#[test]
fn manifests_as_people_save_them_work() {
    let (rig, files) = (rig::new!(), two_files());
    store(&rig, &files);
    let bucket = &rig.bucket;
    let quoted_etag = bucket.call(bucket.client.head_object().bucket(&bucket.name).key("rev/b").send()).e_tag;
    let entries = [
        json!({"path": "./b", "size": 3, "sha256": rig::sha256(b"two").to_uppercase(), "etag": quoted_etag}),
        json!({"path": "a/x", "size": 3, "sha256": rig::sha256(b"one"), "etag": null, "note": ["more"]}),
    ];
    let head = json!({"status": "complete", "files": entries, "format": 1, "inputs": null, "team": "x"});
    let pretty = format!("\u{feff}\r\n{head:#}\n\n").replace('\n', "\r\n");
    let utf16 = pretty.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let lines = format!("\u{feff}{}\r\n\r\n  \r\n{}", entries[0], entries[1]);
    let parts = with_parts(&[put_part(&rig, &compress(lines))], false);
    for head in [pretty.into_bytes(), utf16, parts.into_bytes()] {
        rig.bucket.put(MANIFEST, head);
        assert_revision_is(&rig, &files);
        let mount = rig.mount("rev", "verify=require");
        files.iter().for_each(|(path, bytes)| rig::assert_same(&mount.read(path), bytes));
    }
}

#[test]
fn someone_elses_success_file_is_an_ordinary_file() {
    let rig = rig::new!();
    store(&rig, &two_files());
    let theirs = [
        "",
        "done\n",
        r#"[1, "complete"]"#,
        r#"{"status": "complete", "files": ["b"]}"#,
        r#"{"format": "parquet", "status": "complete"}"#,
        r#"{"format": 3, "rows": 12}"#,
        r#"{"committer": "magic", "success": tr"#,
    ];
    for text in theirs {
        rig.bucket.put(MANIFEST, text);
        let mount = rig.mount("rev", "");
        assert_eq!(mount.list(""), ["_SUCCESS.json", "a", "b"]);
        assert_eq!(mount.read("_SUCCESS.json"), text.as_bytes());
    }
}

#[test]
fn bad_entries_are_refused_by_name() {
    let rig = rig::new!();
    store(&rig, &two_files());
    let cases = [
        (json!({"path": "a/../../etc/passwd"}), r#""a/../../etc/passwd" contains "..""#),
        (json!({"path": "/etc/passwd"}), "absolute"),
        (json!({"path": "a//x"}), "empty name"),
        (json!({"path": "./b"}), "duplicate"),
        (json!({"path": ".warmfs/x"}), "reserved"),
        (json!({"path": "x/".repeat(300_000)}), "longer than 1024"),
        (json!({"size": -1}), "-1"),
        (json!({"size": u64::MAX}), "larger than a file"),
        (json!({"sha256": "abc"}), "64 hex digits"),
        (json!({"etag": "a\r\nb"}), "malformed ETag"),
        (json!({"chunks": {"size": 0, "sha256": []}}), "chunk size"),
        (json!({"chunks": {"size": MIB, "sha256": []}}), "number of chunk hashes"),
        (json!({"pack": {"index": 0, "offset": 0}}), "pack that is not listed"),
    ];
    for (fields, cause) in cases {
        let mut head = complete(&two_files());
        head["files"][0].as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
        assert_refused(&rig, head.to_string(), cause);
    }
}

#[test]
fn bad_heads_are_refused() {
    let rig = rig::new!();
    store(&rig, &two_files());
    let good = complete(&two_files()).to_string();
    assert_refused(&rig, r#"{"format": 2, "status": "complete", "files": {"new": "shape"}}"#, "format 2");
    publish(&rig, &directory(&rig, "source", &two_files()), &[]).fails(1, "format 2");
    assert_refused(&rig, &good[..good.len() / 2], "EOF");
    assert_refused(&rig, good.replace("complete", "done"), "`done`");
    assert_refused(&rig, format!("// Made by hand.\n{good}"), "line 1");
    assert_refused(&rig, r#"{"format": 1, "status": "complete"}"#, "neither");
    assert_refused(&rig, good + &" ".repeat(64 * MIB), "limit of 64 MiB");
}

#[test]
fn bad_parts_are_refused() {
    let rig = rig::new!();
    store(&rig, &two_files());
    let (a, b) = (format!("{}\n", entry("a/x", b"one")), format!("{}\n", entry("b", b"two")));
    let refuses = |stored: &[&[u8]], sorted, cause| {
        let parts: Vec<_> = stored.iter().map(|stored| put_part(&rig, stored)).collect();
        assert_refused(&rig, with_parts(&parts, sorted), cause);
    };
    let whole = compress(format!("{a}{b}"));
    refuses(&[&whole, &compress(&b)], true, "duplicate");
    refuses(&[&whole, &compress(&a)], false, "duplicate");
    refuses(&[&compress(format!("{b}{a}"))], true, "out of order");
    refuses(&[&compress(format!("{a}{}", &b[..20]))], true, "line 2");
    refuses(&[&compress(entry("../x", b"").to_string())], true, "\"..\"");
    refuses(&[&whole[..whole.len() - 4]], true, "cannot decompress");

    let head = with_parts(&[put_part(&rig, &whole)], true);
    rig.bucket.put(&part_key(&whole), &whole[..whole.len() - 1]);
    assert_refused(&rig, &head, "truncated");
    rig.bucket.put(&part_key(&whole), vec![0; whole.len()]);
    assert_refused(&rig, &head, "does not match");
    rig.bucket.delete(&part_key(&whole));
    assert_refused(&rig, &head, "missing");
    let huge = json!({"sha256": rig::sha256(b""), "size": 1u64 << 40});
    assert_refused(&rig, with_parts(&[huge], true), "limit of 32 MiB");
}

#[test]
fn bombs_are_refused_in_bounded_memory() {
    let rig = rig::new!();
    store(&rig, &two_files());
    // Frames may follow one another, so each of these holds 16 GiB.
    let bomb = |unit: &str| compress(unit.repeat(MIB / unit.len())).repeat(16 << 10);
    let padded = format!("{}{}\n", entry("b", b"two"), " ".repeat(MIB / 2));
    let mut wide = zstd::Encoder::new(Vec::new(), 1).unwrap();
    wide.window_log(30).and_then(|()| wide.write_all(b"\n")).unwrap();
    let cases = [
        (bomb("x"), "limit of 8 MiB"),
        (bomb("\n"), "blank lines"),
        (bomb(&padded), "limit of 64 MiB"),
        (wide.finish().unwrap(), "too much memory"),
    ];
    for (stored, cause) in cases {
        assert_refused(&rig, with_parts(&[put_part(&rig, &stored)], false), cause);
    }
}
