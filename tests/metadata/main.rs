//! Names, sizes and times through real mounts. `docs/reading.md` states what is tested here.
//!
//! Large trees, and keys that a real server refuses, come from a mock LIST in the proxy.

mod consistency;
mod names;
mod readdir;
mod saved;
mod scale;
mod stores;
mod watching;

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::path::Path;
use std::sync::Arc;

use parking_lot::RwLock;
use rig::{Action, Kind, Mount, Reply, Request, Rig};

/// Objects that exist only in the proxy's listings, with their sizes. They can change under a mount.
#[derive(Clone)]
struct Mock(Arc<RwLock<Vec<(String, u64)>>>);

impl Mock {
    /// Each object has one byte.
    fn new(keys: impl IntoIterator<Item: Into<String>>) -> Self {
        let objects: BTreeMap<_, _> = keys.into_iter().map(|key| (key.into(), 1)).collect();
        Self(Arc::new(RwLock::new(objects.into_iter().collect())))
    }

    /// Answers every LIST that no earlier rule takes.
    fn serve(self, rig: &Rig) -> Self {
        let mock = self.clone();
        on_list(rig, move |request| mock.page(request).into());
        self
    }

    fn page(&self, request: &Request) -> Reply {
        let objects = self.0.read();
        Reply::listing(request, objects.len(), |position| objects[position].clone())
    }

    /// Adds or replaces an object, or with `None` deletes it.
    fn set(&self, key: &str, size: Option<u64>) {
        let mut objects = self.0.write();
        objects.retain(|object| object.0 != key);
        objects.extend(size.map(|size| (key.to_owned(), size)));
        objects.sort();
    }
}

fn on_list(rig: &Rig, decide: impl Fn(&Request) -> Action + Send + Sync + 'static) -> rig::Rule {
    rig.proxy.rule(move |request| if request.kind == Kind::List { decide(request) } else { Action::Pass })
}

/// Whether a LIST asks for a page other than the first.
fn is_later_page(request: &Request) -> bool {
    request.query("start-after").or(request.query("continuation-token")).is_some()
}

/// `PREFIX00000`, `PREFIX00001` and so on.
fn numbered(prefix: &str, count: usize) -> Vec<String> {
    (0..count).map(|number| format!("{prefix}{number:05}")).collect()
}

/// The size of a file, or `None` for `ENOENT`. Any other error fails the test.
#[track_caller]
fn size(mount: &Mount, path: &str) -> Option<u64> {
    match mount.join(path).symlink_metadata() {
        Ok(metadata) => Some(metadata.len()),
        Err(error) if error.kind() == ErrorKind::NotFound => None,
        Err(error) => panic!("stat {path}: {error}"),
    }
}

/// Like `find`: the sorted paths of all that is below `top` and not a directory. Stats each.
fn walk(top: &Path) -> Vec<String> {
    let (mut found, mut dirs) = (Vec::new(), vec![top.to_owned()]);
    while let Some(dir) = dirs.pop() {
        let before = dirs.len();
        for entry in dir.read_dir().unwrap() {
            let path = entry.unwrap().path();
            match path.symlink_metadata().unwrap().is_dir() {
                true => dirs.push(path),
                false => found.push(path.strip_prefix(top).unwrap().to_str().unwrap().to_owned()),
            }
        }
        dirs[before..].reverse();
    }
    found.sort();
    found
}

fn index_status(mount: &Mount) -> serde_json::Value {
    mount.status()["mounts"][0]["index"].take()
}

fn figure(mount: &Mount, name: &str) -> u64 {
    index_status(mount)[name].as_u64().unwrap()
}

/// Returns once no request has been in flight for a moment.
fn wait_for_rest(rig: &Rig) {
    rig::wait_until("the listing rests", || {
        let before = (rig.proxy.total(), rig.proxy.in_flight());
        std::thread::sleep(std::time::Duration::from_millis(500));
        before == (rig.proxy.total(), 0)
    });
}
