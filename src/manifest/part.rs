//! Parts: runs of a manifest's entries as zstd-compressed JSON lines, named by their hashes.

use std::io::{self, BufRead, BufReader, Cursor, Read};

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::{Digest, File, Head, ManifestError};
use crate::origin::HIDDEN_DIR;

const MAX_STORED_BYTES: u64 = 32 << 20;
const MAX_TEXT_BYTES: u64 = 128 << 20;
const MAX_LINE_BYTES: u64 = 8 << 20;
const MAX_BLANK_LINES: u32 = 1000;
/// The decoder allocates the window that a part asks for.
const MAX_WINDOW_LOG: u32 = 25;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Part {
    /// Of the stored, compressed bytes; so is `size`.
    pub sha256: Digest,
    pub size: u64,
}

impl Part {
    /// Its key below the revision's prefix.
    pub fn path(&self) -> String {
        format!("{HIDDEN_DIR}/parts/{}.jsonl.zst", self.sha256)
    }

    /// Compresses JSON lines.
    pub fn encode(lines: &[u8]) -> io::Result<(Self, Bytes)> {
        let bytes = zstd::bulk::compress(lines, zstd::DEFAULT_COMPRESSION_LEVEL)?;
        Ok((Self { sha256: Digest::of(&bytes), size: bytes.len() as u64 }, bytes.into()))
    }

    pub(super) fn check_size(&self) -> Result<(), ManifestError> {
        if self.size > MAX_STORED_BYTES {
            return Err(self.invalid(format!("it is over the limit of {} MiB", MAX_STORED_BYTES >> 20)));
        }
        Ok(())
    }

    pub(super) fn invalid(&self, reason: impl std::fmt::Display) -> ManifestError {
        ManifestError::invalid(&self.path(), reason)
    }
}

/// The entries of one part, decompressed a line at a time.
pub struct PartLines {
    part: Part,
    text: BufReader<zstd::Decoder<'static, Cursor<Bytes>>>,
    line: Vec<u8>,
    line_number: u64,
    text_bytes: u64,
}

impl PartLines {
    /// Checks `stored` against the size and hash in the head.
    pub fn open(part: Part, stored: Bytes) -> Result<Self, ManifestError> {
        if (stored.len() as u64) < part.size {
            return Err(part.invalid(format!("it is truncated: {} of {} bytes", stored.len(), part.size)));
        }
        if Digest::of(&stored) != part.sha256 {
            return Err(part.invalid("its SHA-256 does not match its name"));
        }
        let mut decoder = zstd::Decoder::with_buffer(Cursor::new(stored)).map_err(|e| part.invalid(e))?;
        decoder.window_log_max(MAX_WINDOW_LOG).map_err(|e| part.invalid(e))?;
        let text = BufReader::with_capacity(128 << 10, decoder);
        Ok(Self { part, text, line: Vec::new(), line_number: 0, text_bytes: 0 })
    }

    /// How much has been decompressed so far.
    pub(super) fn text_bytes(&self) -> u64 {
        self.text_bytes
    }

    pub fn next_file(&mut self, head: &Head) -> Result<Option<File>, ManifestError> {
        for _ in 0..=MAX_BLANK_LINES {
            if !self.read_line()? {
                return Ok(None);
            }
            let line = self.line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&self.line).trim_ascii();
            if !line.is_empty() {
                let mut file: File = serde_json::from_slice(line).map_err(|cause| self.invalid(cause))?;
                file.settle(head).map_err(|reason| self.invalid(reason))?;
                return Ok(Some(file));
            }
        }
        Err(self.invalid(format!("over the limit of {MAX_BLANK_LINES} blank lines in a row")))
    }

    pub(super) fn invalid(&self, reason: impl std::fmt::Display) -> ManifestError {
        self.part.invalid(format!("line {}: {reason}", self.line_number))
    }

    fn read_line(&mut self) -> Result<bool, ManifestError> {
        self.line.clear();
        self.line_number += 1;
        let read = self.text.by_ref().take(MAX_LINE_BYTES + 1).read_until(b'\n', &mut self.line);
        let length = read.map_err(|cause| self.invalid(format!("cannot decompress it: {cause}")))? as u64;
        self.text_bytes += length;
        if length > MAX_LINE_BYTES {
            return Err(self.invalid(format!("it is over the limit of {} MiB", MAX_LINE_BYTES >> 20)));
        }
        if self.text_bytes > MAX_TEXT_BYTES {
            return Err(self.invalid(format!("the text is over the limit of {} MiB", MAX_TEXT_BYTES >> 20)));
        }
        Ok(length > 0)
    }
}
