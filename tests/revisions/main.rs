//! Revisions: `publish`, `seal`, `verify`, and mounts of what they make.

mod bases;
mod depths;
mod manifests;
mod mounting;
mod publishing;
mod racing;
mod sealing;
mod verifying;

use std::collections::BTreeMap;
use std::path::Path;

use rig::{Kind, MIB, Output, Process, Request, Rig};
use serde_json::{Value, json};

const MANIFEST: &str = "rev/_SUCCESS.json";

type Files = BTreeMap<String, Vec<u8>>;

/// A few small files, an empty one, and one of several chunks.
fn sample(seed: u64) -> Files {
    let sizes =
        [("a.txt", 100), ("a/b.bin", 9000), ("a/c/d.bin", 70_000), ("empty", 0), ("large", 3 * MIB + 5)];
    (seed..).zip(sizes).map(|(seed, (path, size))| (path.to_owned(), rig::data(seed, size))).collect()
}

fn numbered(seed: u64, count: u64) -> Files {
    (0..count).map(|n| (format!("d{}/f{n:05}", n % 7), rig::data(seed + n, 600 + n as usize % 900))).collect()
}

/// Writes `files` into a new directory, and returns its path.
fn directory(rig: &Rig, name: &str, files: &Files) -> String {
    let root = rig.dir(name);
    files.iter().for_each(|(path, bytes)| rig::write_file(root.join(path), bytes));
    root.to_string_lossy().into_owned()
}

fn store(rig: &Rig, files: &Files) {
    rig.bucket.put_many(files.iter().map(|(path, bytes)| (format!("rev/{path}"), bytes)));
}

fn start_publish(rig: &Rig, dir: &str, flags: &[&str]) -> Process {
    Process::spawn(rig.command_with([&["publish", dir, &rig.url("rev"), "--json"], flags].concat(), ""))
}

fn publish(rig: &Rig, dir: &str, flags: &[&str]) -> Output {
    start_publish(rig, dir, flags).wait()
}

/// Publishes `files` as `rev`.
fn published(rig: &Rig, files: &Files, flags: &[&str]) -> Value {
    publish(rig, &directory(rig, "source", files), flags).ok().json()
}

fn seal(rig: &Rig, flags: &[&str]) -> Output {
    rig.warmfs_with([&["seal", &rig.url("rev"), "--json"], flags].concat(), "")
}

fn verify(rig: &Rig, what: &str) -> Output {
    rig.warmfs_with(["verify", what, "--json"], "")
}

fn manifest(rig: &Rig) -> Value {
    serde_json::from_slice(&rig.bucket.get(MANIFEST)).unwrap()
}

fn entry(path: &str, bytes: &[u8]) -> Value {
    json!({"path": path, "size": bytes.len(), "sha256": rig::sha256(bytes)})
}

fn complete(files: &Files) -> Value {
    let entries: Vec<_> = files.iter().map(|(path, bytes)| entry(path, bytes)).collect();
    json!({"format": 1, "status": "complete", "files": entries})
}

/// A part of a manifest in the store, as the head names it.
fn put_part(rig: &Rig, stored: &[u8]) -> Value {
    rig.bucket.put(&part_key(stored), stored);
    json!({"sha256": rig::sha256(stored), "size": stored.len()})
}

fn part_key(stored: &[u8]) -> String {
    format!("rev/.warmfs/parts/{}.jsonl.zst", rig::sha256(stored))
}

fn compress(text: impl AsRef<[u8]>) -> Vec<u8> {
    zstd::encode_all(text.as_ref(), 1).unwrap()
}

fn is_data(request: &Request) -> bool {
    request.key.starts_with("rev/") && request.key != MANIFEST && !request.key.contains(".warmfs/")
}

fn data_requests(rig: &Rig, kind: Kind) -> Vec<String> {
    let log = rig.proxy.log();
    log.iter().filter(|request| request.kind == kind && is_data(request)).map(|r| r.key.clone()).collect()
}

/// The revision holds exactly `files`, by another client's reading and by `verify`.
#[track_caller]
fn assert_revision_is(rig: &Rig, files: &Files) {
    let mut stored = rig.bucket.files("rev");
    stored.remove("_SUCCESS.json");
    assert_eq!(Vec::from_iter(stored.keys()), Vec::from_iter(files.keys()));
    assert!(stored == *files, "the stored bytes differ");
    assert_eq!(verify(rig, &rig.url("rev")).ok().json()["files"], files.len());
}

fn text(path: impl AsRef<Path>) -> String {
    path.as_ref().to_string_lossy().into_owned()
}
