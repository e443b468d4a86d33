//! Test data: making it, laying it out and comparing it.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use sha2::{Digest, Sha256};

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;
pub const GIB: usize = 1 << 30;

/// `len` incompressible bytes that depend only on `seed`.
pub fn data(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

/// In lower-case hex.
pub fn sha256(bytes: &[u8]) -> String {
    hex::encode(Sha256::digest(bytes))
}

/// Like `assert_eq!`, but reports the first difference in place of megabytes.
#[track_caller]
pub fn assert_same(actual: &[u8], expected: &[u8]) {
    if actual != expected {
        let same = actual.iter().zip(expected).take_while(|(a, b)| a == b).count();
        panic!("got {} bytes, expected {}; they differ from offset {same}", actual.len(), expected.len());
    }
}

/// Writes a file, making its parents first.
#[track_caller]
pub fn write_file(path: impl AsRef<Path>, bytes: impl AsRef<[u8]>) {
    let path = path.as_ref();
    let written = path.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| fs::write(path, bytes));
    if let Err(error) = written {
        panic!("cannot write {}: {error}", path.display());
    }
}

/// The content of every regular file below `dir`, by relative path.
pub fn files_under(dir: impl AsRef<Path>) -> BTreeMap<String, Vec<u8>> {
    fn walk(dir: &Path, prefix: &str, files: &mut BTreeMap<String, Vec<u8>>) -> std::io::Result<()> {
        for entry in fs::read_dir(dir)? {
            let entry = entry?;
            let name = format!("{prefix}{}", entry.file_name().to_string_lossy());
            let kind = entry.file_type()?;
            if kind.is_dir() {
                walk(&entry.path(), &format!("{name}/"), files)?;
            } else if kind.is_file() {
                files.insert(name, fs::read(entry.path())?);
            }
        }
        Ok(())
    }
    let (dir, mut files) = (dir.as_ref(), BTreeMap::new());
    walk(dir, "", &mut files).unwrap_or_else(|error| panic!("cannot read {}: {error}", dir.display()));
    files
}
