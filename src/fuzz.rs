//! Entry points for `fuzz/`, one for each reader of outside input.
//!
//! Each takes any bytes and must not panic. Where a checksum would turn most inputs away, the bytes
//! are also offered under a right one.

use std::path::Path;

use bytes::Bytes;

use crate::config::{Location, MountPlan, Settings};
use crate::manifest::{Digest, File, Head, Pack, Part, PartLines};
use crate::write::journal;

pub fn options(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes);
    if let Ok(given) = Settings::parse(&text) {
        let _ = MountPlan::new(Some("s3://bucket/prefix"), &[], &given);
    }
    let _ = MountPlan::new(None, &[format!("data=s3://bucket/{text}")], &Settings::default());
}

pub fn toml(bytes: &[u8]) {
    let _ =
        MountPlan::from_toml(&String::from_utf8_lossy(bytes), Path::new("fuzz.toml"), &Settings::default());
}

pub fn manifest(bytes: &[u8]) {
    let location = Location { scheme: Default::default(), bucket: "bucket".into(), prefix: "rev/".into() };
    let Ok(Some(head)) = Head::parse(bytes, &location) else { return };
    let files = head.files.as_deref().unwrap_or_default();
    assert!(files.is_sorted_by(|a, b| a.path < b.path));
    files.iter().for_each(|file| assert_safe(file, &head));
    let written = head.encode().expect("a head that was read can be written");
    let again = Head::parse(&written, &location).ok().flatten().expect("and read again");
    assert_eq!(again.files, head.files);
}

pub fn part(bytes: &[u8]) {
    let mut head = Head::default();
    head.packs.push(Pack { sha256: Digest::default(), size: 4096, etag: None, version_id: None });
    let as_stored =
        (Part { sha256: Digest::of(bytes), size: bytes.len() as u64 }, Bytes::copy_from_slice(bytes));
    for (part, stored) in Part::encode(bytes).into_iter().chain([as_stored]) {
        let Ok(mut lines) = PartLines::open(part, stored) else { continue };
        while let Ok(Some(file)) = lines.next_file(&head) {
            assert_safe(&file, &head);
        }
    }
}

/// What the index and the read path take on trust.
fn assert_safe(file: &File, head: &Head) {
    assert!(!file.path.is_empty() && !file.path.starts_with('/') && !file.path.contains("//"));
    assert!(file.path.split('/').all(|name| name != ".." && name != "."));
    assert!(file.pack.is_none_or(|place| place.offset + file.size <= head.packs[place.index as usize].size));
    assert!(file.chunks.as_ref().is_none_or(|chunks| chunks.size * chunks.sha256.len() as u64 >= file.size));
}

pub fn index(bytes: &[u8]) {
    crate::index::fuzz(bytes);
}

pub fn journal(bytes: &[u8]) {
    journal::decode(bytes);
    if let Ok(records) = serde_json::from_slice::<Vec<_>>(bytes) {
        let frame = journal::encode(&records);
        assert!(!journal::decode(&frame).torn);
        assert!(journal::decode(&frame[..frame.len() - 1]).torn);
    }
}

pub fn parquet(bytes: &[u8]) {
    let _ = crate::read::parquet::column_chunks(bytes);
}

#[cfg(test)]
mod tests {
    const ROUNDS: usize = 1500;
    const TOKENS: [&str; 16] = [
        "0",
        "-1",
        "1e999",
        "18446744073709551615",
        "9223372036854775807",
        "..",
        "./",
        "/",
        "\"",
        "\\u0000",
        "\u{feff}",
        "\r\n",
        "null",
        "=",
        ",",
        "%",
    ];

    fn mutate(bytes: &mut Vec<u8>, random: &mut fastrand::Rng) {
        let start = random.usize(..=bytes.len());
        let span = start..bytes.len().min(start + random.usize(..6));
        let from = random.usize(..=bytes.len());
        let new = match random.u8(..8) {
            0 => return bytes.truncate(start),
            1 => Vec::new(),
            2 | 3 => span.clone().map(|_| random.u8(..)).collect(),
            4 => bytes[from..].iter().copied().take(random.usize(..200)).collect(),
            _ => TOKENS[random.usize(..TOKENS.len())].into(),
        };
        bytes.splice(span, new);
    }

    /// Feeds `read` each seed of `target`, and mutations of it.
    fn survives(target: &str, read: fn(&[u8])) {
        let seeds = rig::files_under(format!("{}/fuzz/seeds/{target}", env!("CARGO_MANIFEST_DIR")));
        assert!(!seeds.is_empty());
        let mut random = fastrand::Rng::with_seed(1);
        for (name, seed) in seeds {
            for round in 0..ROUNDS {
                let mut bytes = seed.clone();
                (0..round % 4).for_each(|_| mutate(&mut bytes, &mut random));
                let outcome = std::panic::catch_unwind(|| read(&bytes));
                assert!(outcome.is_ok(), "{name}, round {round}: b\"{}\"", bytes.escape_ascii());
            }
        }
    }

    macro_rules! targets {
        ($($target:ident)*) => {
            $(#[test] fn $target() { survives(stringify!($target), super::$target); })*
        };
    }

    targets!(options toml manifest part index journal parquet);
}
