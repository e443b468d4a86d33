//! Reading directories, against the real server.

use std::ffi::{CStr, CString};
use std::os::unix::fs::MetadataExt;

use rig::{Kind, Mount};

use crate::{index_status, numbered, walk};

/// A directory stream of the C library, which shows what `std` hides.
struct Stream(*mut libc::DIR);

impl Stream {
    fn open(mount: &Mount, dir: &str) -> Self {
        let path = CString::new(mount.arg(dir)).unwrap();
        // SAFETY: `path` is a C string.
        let stream = unsafe { libc::opendir(path.as_ptr()) };
        assert!(!stream.is_null());
        Self(stream)
    }

    fn seek(&mut self, offset: i64) {
        // SAFETY: the stream is open.
        unsafe { libc::seekdir(self.0, offset) }
    }
}

#[derive(Debug, PartialEq)]
struct Dirent {
    name: String,
    kind: u8,
    inode: u64,
    next_offset: i64,
}

impl Iterator for Stream {
    type Item = Dirent;

    fn next(&mut self) -> Option<Dirent> {
        // SAFETY: the stream is open, and the entry is copied before the next call.
        unsafe {
            let entry = libc::readdir(self.0);
            (!entry.is_null()).then(|| Dirent {
                name: CStr::from_ptr((&raw const (*entry).d_name).cast()).to_str().unwrap().to_owned(),
                kind: (*entry).d_type,
                inode: (*entry).d_ino,
                next_offset: (*entry).d_off,
            })
        }
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: the stream is open.
        unsafe { libc::closedir(self.0) };
    }
}

#[test]
fn a_directory_of_many_pages_is_whole_and_resumable_and_then_free() {
    let rig = rig::new!();
    let names = numbered("file-", 2600);
    rig.bucket.put_many(names.iter().map(|name| (format!("data/{name}"), "")));
    let mount = rig.mount("data", "");
    let entries: Vec<_> = Stream::open(&mount, "").collect();
    assert!(entries.iter().map(|entry| &entry.name).skip(2).eq(&names));
    assert_eq!((rig.proxy.count(Kind::Head), rig.proxy.count(Kind::Get)), (0, 0));
    assert_eq!(index_status(&mount)["complete"], true);

    crate::wait_for_rest(&rig);
    rig.proxy.reset();
    for position in [1777, 0, 999, 2601] {
        let mut stream = Stream::open(&mount, "");
        stream.seek(entries[position].next_offset);
        assert_eq!(stream.collect::<Vec<_>>(), entries[position + 1..]);
    }
    assert_eq!(walk(mount.path()), names);
    assert!(!mount.join("absent").exists());
    assert_eq!(rig.proxy.total(), 0);
}

#[test]
fn entries_carry_their_type_and_inode_number() {
    let rig = rig::new!();
    rig.bucket.put_many([("data/dir/inner", "1"), ("data/file", "2"), ("data/link.warmfs-symlink", "file")]);
    let mount = rig.mount("data", "");
    let entries: Vec<_> = Stream::open(&mount, "").skip(2).collect();
    let kinds: Vec<_> = entries.iter().map(|entry| (entry.name.as_str(), entry.kind)).collect();
    assert_eq!(kinds, [("dir", libc::DT_DIR), ("file", libc::DT_REG), ("link", libc::DT_LNK)]);
    for entry in &entries {
        assert_eq!(mount.join(&entry.name).symlink_metadata().unwrap().ino(), entry.inode);
    }
}
