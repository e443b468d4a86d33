//! `prefetch`, `evict` and `batch`, and what a revision adds to reads: packs and hash checks.

mod batch;
mod commands;
mod hashes;
mod packs;

use std::collections::BTreeMap;

use rig::{Kind, Mount, Rig};

type Files = BTreeMap<String, Vec<u8>>;

/// `count` files of 4 to 12 KB in four directories.
fn images(count: usize) -> Files {
    (0..count)
        .map(|at| (format!("c{}/{at:04}.jpg", at % 4), rig::data(at as u64, 4000 + at * 37 % 8000)))
        .collect()
}

fn total_bytes(files: &Files) -> u64 {
    files.values().map(|bytes| bytes.len() as u64).sum()
}

/// Stores `files` below `data/`.
fn store(rig: &Rig, files: &Files) {
    rig.bucket.put_many(files.iter().map(|(name, bytes)| (format!("data/{name}"), bytes)));
}

/// Publishes `files` as the revision `data/`.
fn publish(rig: &Rig, files: &Files, flags: &[&str]) {
    let dir = rig.dir("source");
    files.iter().for_each(|(name, bytes)| rig::write_file(dir.join(name), bytes));
    rig.warmfs_with([&["publish", dir.to_str().unwrap(), &rig.url("data")], flags].concat(), "").ok();
    rig.proxy.reset();
}

/// The names below `data/` that GETs asked for, in order, without the manifest's.
fn fetched(rig: &Rig) -> Vec<String> {
    let names = rig
        .proxy
        .requests(Kind::Get)
        .into_iter()
        .filter_map(|get| Some(get.key.strip_prefix("data/")?.to_owned()));
    names
        .filter(|name| name != "_SUCCESS.json" && (!name.starts_with(".warmfs/") || name.ends_with(".tar")))
        .collect()
}

fn assert_files(mount: &Mount, files: &Files) {
    files.iter().for_each(|(name, bytes)| rig::assert_same(&mount.read(name), bytes));
}

/// Saves a `--from-list` file and returns its path.
fn list(rig: &Rig, text: impl AsRef<[u8]>) -> String {
    let path = rig.path("list.txt");
    rig::write_file(&path, text);
    path.to_str().unwrap().to_owned()
}
