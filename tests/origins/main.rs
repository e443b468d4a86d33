//! Every kind of source: one contract for all, and what is particular to each.

mod archives;
mod azure;
mod azurite;
mod contract;
mod dir;
mod hub;
mod mock_hub;

use std::collections::BTreeMap;
use std::path::Path;

use rig::{Mount, Rig};

type Files = BTreeMap<String, Vec<u8>>;

/// A source, and a way to it that has no warmfs in it.
trait Source {
    fn new() -> Self;
    fn rig(&self) -> &Rig;
    fn url(&self) -> String;
    fn put(&self, path: &str, bytes: &[u8]);
    /// One whose bucket, directory or repository is not there, and what the refusal says.
    fn missing(&self) -> (String, &'static str);

    fn fill(&self, files: &Files) {
        files.iter().for_each(|(path, bytes)| self.put(path, bytes));
    }

    fn mount(&self, options: &str) -> Mount {
        self.rig().mount_at(&self.rig().mount_point(), [self.url()], options)
    }

    /// As another machine would, with a cache and a spool of its own.
    fn mount_afresh(&self, options: &str) -> Mount {
        let state = self.rig().mount_point();
        self.mount(&format!("cache_dir={0}/cache,spool_dir={0}/spool,{options}", state.display()))
    }
}

trait Writable: Source {
    /// Without markers, symlinks and warmfs's own notes.
    fn files(&self) -> Files;
}

struct S3(Rig);

impl Source for S3 {
    fn new() -> Self {
        Self(rig::new!())
    }

    fn rig(&self) -> &Rig {
        &self.0
    }

    fn url(&self) -> String {
        self.0.url("data").replace("s3://", "s3a://")
    }

    fn put(&self, path: &str, bytes: &[u8]) {
        self.0.bucket.put(&format!("data/{path}"), bytes);
    }

    fn missing(&self) -> (String, &'static str) {
        ("s3://no-such-bucket/data".into(), "there is no bucket")
    }
}

impl Writable for S3 {
    fn files(&self) -> Files {
        self.0.bucket.files("data").into_iter().filter(|(path, _)| is_data(path)).collect()
    }
}

fn is_data(key: &str) -> bool {
    !key.ends_with('/') && !key.contains(".warmfs")
}

/// One of the daemon's figures about its store.
fn figure(mount: &Mount, name: &str) -> u64 {
    mount.figure(&format!("store_{name}_total"))
}

fn requests(mount: &Mount) -> u64 {
    ["get", "head", "list"].into_iter().map(|name| figure(mount, name)).sum()
}

fn small_files(count: u64, path: impl Fn(u64) -> String) -> Files {
    (0..count).map(|n| (path(n), rig::data(n, 100 + n as usize % 50))).collect()
}

#[derive(Debug, PartialEq)]
enum Node {
    Dir,
    File(String),
    Link(std::path::PathBuf),
}

/// Everything below `dir` but warmfs's own, with each file's hash.
fn tree(dir: &Path) -> BTreeMap<String, Node> {
    let mut nodes = BTreeMap::new();
    for entry in
        std::fs::read_dir(dir).unwrap().map(Result::unwrap).filter(|entry| entry.file_name() != ".warmfs")
    {
        let (name, kind) = (entry.file_name().into_string().unwrap(), entry.file_type().unwrap());
        let node = if kind.is_dir() {
            nodes
                .extend(tree(&entry.path()).into_iter().map(|(path, node)| (format!("{name}/{path}"), node)));
            Node::Dir
        } else if kind.is_symlink() {
            Node::Link(std::fs::read_link(entry.path()).unwrap())
        } else {
            Node::File(rig::sha256(&std::fs::read(entry.path()).unwrap()))
        };
        nodes.insert(name, node);
    }
    nodes
}

#[track_caller]
fn assert_files(found: &Files, expected: &Files) {
    assert_eq!(Vec::from_iter(found.keys()), Vec::from_iter(expected.keys()));
    found.iter().for_each(|(path, bytes)| assert!(*bytes == expected[path], "{path} has other bytes"));
}
