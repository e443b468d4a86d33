//! A small checkpoint whose files all hold its version, so that a mixed one shows.

use rig::{Mount, Rig};

pub const MARKER: &str = ".metadata";
const FILES: [&str; 3] = ["config.json", "weights", MARKER];

pub fn save(mount: &Mount, dir: &str, version: &str) {
    FILES.iter().for_each(|name| mount.write(&format!("{dir}/{name}"), version));
}

/// The version that a reader of the bucket finds committed in `dir`. Panics on a marker over missing or
/// mixed files, so call it only while `dir` is at rest.
#[track_caller]
pub fn committed(rig: &Rig, dir: &str) -> Option<String> {
    let read =
        |name: &str| Some(String::from_utf8(rig.bucket.try_get(&format!("out/{dir}/{name}"))?).unwrap());
    let version = read(MARKER)?;
    for name in FILES {
        assert_eq!(read(name).as_ref(), Some(&version), "{dir}/{name} doesn't belong to its marker");
    }
    Some(version)
}
