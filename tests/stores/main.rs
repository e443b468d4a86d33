//! What warmfs asks of a store, and how it takes each store's faults and habits.

mod credentials;
mod everyday;
mod limits;
mod listing;
mod providers;
mod reading;
mod spreading;
mod writing;

use std::sync::Mutex;

use rig::{Kind, MIB, Mount, Request, Rig};

/// Three parts, the last one short.
const LARGE: usize = 17 * MIB + 5;

fn is_get(request: &Request) -> bool {
    request.kind == Kind::Get && request.key.ends_with("file")
}

/// Whether the request carries bytes of a user's file, or makes it appear.
fn is_upload(request: &Request) -> bool {
    request.writes() && request.kind != Kind::Delete && !request.key.contains(".warmfs/")
}

/// A rig whose `data/file` has these bytes.
fn rig_with(bytes: &[u8]) -> Rig {
    let rig = rig::new!();
    rig.bucket.put("data/file", bytes);
    rig
}

/// Stores `count` small files in `data/`, and returns their names.
fn put_small_files(rig: &Rig, count: usize) -> Vec<String> {
    let names: Vec<_> = (0..count).map(|number| format!("{number:05}-file")).collect();
    rig.bucket.put_many(names.iter().map(|name| (format!("data/{name}"), name)));
    names
}

/// Reads and checks files made by [`put_small_files`].
fn read_small_files(mount: &Mount, names: &[String], readers: usize) {
    let names = Mutex::new(names.iter());
    let next = || names.lock().unwrap().next();
    std::thread::scope(|scope| {
        for _ in 0..readers {
            scope.spawn(|| {
                std::iter::from_fn(next).for_each(|name| assert_eq!(mount.read(name), name.as_bytes()))
            });
        }
    });
}

#[track_caller]
fn assert_read_fails(mount: &Mount, name: &str, errno: i32) {
    assert_eq!(
        std::fs::read(mount.join(name)).map(|bytes| bytes.len()).unwrap_err().raw_os_error(),
        Some(errno)
    );
}

#[track_caller]
fn assert_logged(mount: &Mount, cause: &str) {
    rig::wait_until(&format!("{cause:?} in the log"), || mount.daemon.log().contains(cause));
}

/// Writes a file through `mount` on `out/`, and checks what the store then holds.
#[track_caller]
fn save(rig: &Rig, mount: &Mount, name: &str, len: usize) -> Vec<u8> {
    let bytes = rig::data(len as u64, len);
    mount.write(name, &bytes);
    mount.sync().ok();
    rig::assert_same(&rig.bucket.get(&format!("out/{name}")), &bytes);
    bytes
}
