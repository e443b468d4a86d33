//! Which files are likely to be read through: those with the directory and the extension of one that just was.
//!
//! Such a file starts with a wide window, which spares it the round trips and the short requests of a slow start.

use std::path::Path;

use super::readahead::MAX_REQUEST_BYTES;

const HEAD_START_BYTES: u64 = 4 * MAX_REQUEST_BYTES;
/// Wrong guesses fetch at most one part in this many of what was read through.
const SHARE: u64 = 2;
/// Enough for each worker of a loader to begin a file at the same moment.
const MOST_CREDIT_BYTES: u64 = 32 * HEAD_START_BYTES;

#[derive(Default)]
pub struct Likeness {
    last_key: String,
    credit_bytes: u64,
}

impl Likeness {
    pub fn was_read_through(&mut self, key: &str, size: u64) {
        let kept_bytes = if self.is_like(key) { self.credit_bytes } else { 0 };
        (self.last_key, self.credit_bytes) =
            (key.to_owned(), MOST_CREDIT_BYTES.min(kept_bytes + size / SHARE));
    }

    /// How far ahead a pass through this file may be fetched from its start.
    pub fn take_head_start(&mut self, key: &str) -> u64 {
        let bytes = if self.is_like(key) { self.credit_bytes.min(HEAD_START_BYTES) } else { 0 };
        self.credit_bytes -= bytes;
        bytes
    }

    fn is_like(&self, key: &str) -> bool {
        let [last, new] = [&self.last_key, key].map(Path::new);
        last.parent() == new.parent() && last.extension() == new.extension()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_like_files_get_a_head_start_and_only_while_the_credit_lasts() {
        let mut likeness = Likeness::default();
        assert_eq!(likeness.take_head_start("train/0.tar"), 0);
        likeness.was_read_through("train/0.tar", 3 * HEAD_START_BYTES);
        let keys = ["test/1.tar", "train/1.parquet", "train/1.tar", "train/2.tar", "train/3.tar"];
        assert_eq!(
            keys.map(|key| likeness.take_head_start(key)),
            [0, 0, HEAD_START_BYTES, HEAD_START_BYTES / 2, 0]
        );
    }
}
