//! SHA-256 of files and of their chunks.

use std::fmt;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use sha2::{Digest as _, Sha256};

use super::Chunks;

/// A SHA-256. Written as lower-case hex, read in either case.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Digest(pub [u8; 32]);

impl Digest {
    pub fn of(bytes: &[u8]) -> Self {
        Self(Sha256::digest(bytes).into())
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&hex::encode(self.0))
    }
}

impl Serialize for Digest {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Digest {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Hex;
        impl de::Visitor<'_> for Hex {
            type Value = Digest;

            fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str("a SHA-256 as 64 hex digits")
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<Digest, E> {
                let mut bytes = [0; 32];
                hex::decode_to_slice(text.trim(), &mut bytes)
                    .map_err(|_| E::invalid_value(de::Unexpected::Str(text), &self))?;
                Ok(Digest(bytes))
            }
        }
        deserializer.deserialize_str(Hex)
    }
}

/// Hashes a file whole and, where it is large, chunk by chunk, in one pass.
pub struct FileHasher {
    whole: Sha256,
    chunks: Option<Chunks>,
    /// `None` in the first chunk, whose hash is that of the file so far.
    chunk: Option<Sha256>,
    chunk_filled: u64,
}

impl FileHasher {
    pub fn new(file_bytes: u64) -> Self {
        let chunks = Chunks::size_for(file_bytes).map(|size| Chunks { size, sha256: Vec::new() });
        Self { chunks, ..Self::whole_only() }
    }

    pub fn whole_only() -> Self {
        Self { whole: Sha256::new(), chunks: None, chunk: None, chunk_filled: 0 }
    }

    pub fn update(&mut self, mut bytes: &[u8]) {
        let Some(chunk_bytes) = self.chunks.as_ref().map(|chunks| chunks.size) else {
            return self.whole.update(bytes);
        };
        while !bytes.is_empty() {
            let (now, later) = bytes.split_at(bytes.len().min((chunk_bytes - self.chunk_filled) as usize));
            self.whole.update(now);
            if let Some(chunk) = &mut self.chunk {
                chunk.update(now);
            }
            self.chunk_filled += now.len() as u64;
            if self.chunk_filled == chunk_bytes {
                self.end_chunk();
            }
            bytes = later;
        }
    }

    pub fn finish(mut self) -> (Digest, Option<Chunks>) {
        if self.chunk_filled > 0 {
            self.end_chunk();
        }
        (Digest(self.whole.finalize().into()), self.chunks)
    }

    fn end_chunk(&mut self) {
        let chunk = self.chunk.replace(Sha256::new()).unwrap_or_else(|| self.whole.clone());
        if let Some(chunks) = &mut self.chunks {
            chunks.sha256.push(Digest(chunk.finalize().into()));
        }
        self.chunk_filled = 0;
    }
}
