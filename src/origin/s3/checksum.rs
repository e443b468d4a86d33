//! The checksum that goes with an upload.
//!
//! It is always a plain header, computed beforehand. Many stores refuse the chunked bodies with trailers
//! that the SDK would send. The signature covers the header, so the body needs no SHA-256 as well.
//!
//! MD5 is what all stores check, but it takes a core for every few Gb/s. So CRC-32 is used where it is known to be checked.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use base64::prelude::{BASE64_STANDARD, Engine};
use md5::{Digest, Md5};

use crate::config::UploadChecksum;
use crate::origin::StoreError;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Algorithm {
    Crc32,
    /// For the parts of an upload, which is given up unless the store says that it will check them.
    ConfirmedCrc32,
    Md5,
    None,
}

impl Algorithm {
    pub fn is_crc32(self) -> bool {
        matches!(self, Self::Crc32 | Self::ConfirmedCrc32)
    }

    /// Stores have no common error code for this, so the message has to be matched.
    fn is_refused_with(self, error: &StoreError) -> bool {
        let StoreError::Refused { status: 400 | 501, code, cause, .. } = error else { return false };
        let cause = cause.to_ascii_lowercase();
        let damaged = code == "BadDigest" || code.ends_with("Mismatch");
        let is_named = ["checksum", "crc32", "md5"].iter().any(|word| cause.contains(word));
        !damaged && (is_named || self == Self::ConfirmedCrc32)
    }
}

/// Header values, of which at most one is set.
#[derive(Default)]
pub struct Checksum {
    pub crc32: Option<String>,
    pub md5: Option<String>,
}

pub enum Hasher {
    Crc32(Box<crc_fast::Digest>),
    Md5(Md5),
    None,
}

impl Hasher {
    pub fn new(algorithm: Algorithm) -> Self {
        match algorithm {
            Algorithm::Crc32 | Algorithm::ConfirmedCrc32 => {
                Self::Crc32(Box::new(crc_fast::Digest::new(crc_fast::CrcAlgorithm::Crc32IsoHdlc)))
            }
            Algorithm::Md5 => Self::Md5(Md5::new()),
            Algorithm::None => Self::None,
        }
    }

    pub fn update(&mut self, bytes: &[u8]) {
        match self {
            Self::Crc32(digest) => digest.update(bytes),
            Self::Md5(digest) => digest.update(bytes),
            Self::None => {}
        }
    }

    pub fn finish(self) -> Checksum {
        match self {
            Self::Crc32(digest) => {
                let sum = crc_fast::Digest::finalize(&digest) as u32;
                Checksum { crc32: Some(BASE64_STANDARD.encode(sum.to_be_bytes())), md5: None }
            }
            Self::Md5(digest) => {
                Checksum { crc32: None, md5: Some(BASE64_STANDARD.encode(digest.finalize())) }
            }
            Self::None => Checksum::default(),
        }
    }
}

/// The algorithms for one store: those that it may refuse, best first, and the last resort.
pub struct Choice {
    /// With whether the store has refused each.
    preferred: Vec<(Algorithm, AtomicBool)>,
    last: Algorithm,
}

impl Choice {
    pub fn new(option: UploadChecksum, is_aws: bool) -> Self {
        let (preferred, last): (&[_], _) = match option {
            UploadChecksum::Auto if !is_aws => {
                (&[Algorithm::ConfirmedCrc32, Algorithm::Md5], Algorithm::Crc32)
            }
            UploadChecksum::Auto | UploadChecksum::Crc32 => (&[Algorithm::Crc32], Algorithm::Md5),
            UploadChecksum::Md5 => (&[], Algorithm::Md5),
            UploadChecksum::Off => (&[], Algorithm::None),
        };
        Self { preferred: preferred.iter().map(|&algorithm| (algorithm, false.into())).collect(), last }
    }

    /// Runs `write` with one algorithm after another, while the store refuses them. `can_confirm`: it is a multipart
    /// upload to MinIO, whose older releases ignore a CRC-32.
    pub async fn with<T, F>(
        &self,
        locked: bool,
        can_confirm: bool,
        write: impl Fn(Algorithm) -> F,
    ) -> Result<T, StoreError>
    where
        F: Future<Output = Result<T, StoreError>>,
    {
        // Object Lock takes no upload without a checksum.
        let last = if locked && self.last == Algorithm::None { Algorithm::Md5 } else { self.last };
        let open = self.preferred.iter().filter(|(algorithm, is_refused)| {
            !is_refused.load(Relaxed) && (can_confirm || *algorithm != Algorithm::ConfirmedCrc32)
        });
        let open: Vec<_> = open.map(|(algorithm, _)| *algorithm).collect();
        for (tried, &algorithm) in open.iter().enumerate() {
            match write(algorithm).await {
                Err(error) if algorithm.is_refused_with(&error) => {}
                outcome => return outcome.inspect(|_| self.give_up(&open[..tried], algorithm)),
            }
        }
        write(last).await.inspect(|_| self.give_up(&open, last)).map_err(|mut error| {
            if last.is_refused_with(&error)
                && let StoreError::Refused { cause, .. } = &mut error
            {
                cause.push_str("; check the option upload_checksum");
            }
            error
        })
    }

    /// Only once a write has succeeded `instead` is it sure that the checksum was the cause of a refusal.
    fn give_up(&self, refused: &[Algorithm], instead: Algorithm) {
        for (algorithm, is_refused) in self.preferred.iter().filter(|(it, _)| refused.contains(it)) {
            if !is_refused.swap(true, Relaxed) && *algorithm != Algorithm::ConfirmedCrc32 {
                tracing::warn!("the store refuses {algorithm:?} checksums; uploads now carry {instead:?}");
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use futures_util::FutureExt;

    use super::Algorithm::{ConfirmedCrc32, Crc32, Md5};
    use super::*;

    /// The algorithms that one write tries, and whether it succeeds. The store answers `code` to those that it `fails`.
    fn tried(choice: &Choice, fails: &[Algorithm], code: &str) -> (Vec<Algorithm>, bool) {
        let tried = RefCell::new(Vec::new());
        let write = |algorithm| {
            tried.borrow_mut().push(algorithm);
            let (action, code, cause) = ("write".into(), code.into(), "bad checksum".into());
            let refusal = StoreError::Refused { action, status: 400, code, cause };
            std::future::ready(if fails.contains(&algorithm) { Err(refusal) } else { Ok(()) })
        };
        let outcome = choice.with(false, true, write).now_or_never().unwrap();
        (tried.take(), outcome.is_ok())
    }

    #[test]
    fn damaged_bytes_are_no_reason_to_try_another_algorithm() {
        let choice = Choice::new(UploadChecksum::Auto, false);
        for code in ["BadDigest", "XAmzContentChecksumMismatch"] {
            assert_eq!(tried(&choice, &[ConfirmedCrc32], code), (vec![ConfirmedCrc32], false));
        }
        assert_eq!(tried(&choice, &[], ""), (vec![ConfirmedCrc32], true));
    }

    #[test]
    fn an_algorithm_is_given_up_only_once_another_has_worked() {
        let (choice, all) = (Choice::new(UploadChecksum::Auto, false), [ConfirmedCrc32, Md5, Crc32]);
        assert_eq!(tried(&choice, &all, "InvalidRequest"), (all.to_vec(), false));
        assert_eq!(tried(&choice, &all[..1], "InvalidRequest"), (all[..2].to_vec(), true));
        assert_eq!(tried(&choice, &[Md5], "InvalidRequest"), (all[1..].to_vec(), true));
        assert_eq!(tried(&choice, &[], ""), (vec![Crc32], true));
    }
}
