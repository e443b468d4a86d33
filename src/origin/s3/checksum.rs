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

/// The algorithm for one store, and the one to change to if the store refuses it.
pub struct Choice {
    first: Algorithm,
    fallback: Option<Algorithm>,
    fell_back: AtomicBool,
    may_offer_crc: AtomicBool,
}

impl Choice {
    pub fn new(option: UploadChecksum, is_aws: bool) -> Self {
        let (first, fallback) = match option {
            UploadChecksum::Auto if !is_aws => (Algorithm::Md5, Some(Algorithm::Crc32)),
            UploadChecksum::Auto | UploadChecksum::Crc32 => (Algorithm::Crc32, Some(Algorithm::Md5)),
            UploadChecksum::Md5 => (Algorithm::Md5, None),
            UploadChecksum::Off => (Algorithm::None, None),
        };
        let may_offer_crc = (option == UploadChecksum::Auto && !is_aws).into();
        Self { first, fallback, fell_back: AtomicBool::new(false), may_offer_crc }
    }

    /// As [`Self::with`], for a multipart upload. MinIO is offered CRC-32 first; older releases ignore it.
    pub async fn with_parts<T, F>(
        &self,
        (locked, is_minio): (bool, bool),
        write: impl Fn(Algorithm) -> F,
    ) -> Result<T, StoreError>
    where
        F: Future<Output = Result<T, StoreError>>,
    {
        if !is_minio || !self.may_offer_crc.load(Relaxed) {
            return self.with(locked, write).await;
        }
        match write(Algorithm::ConfirmedCrc32).await {
            Err(StoreError::Refused { status: 400 | 501, .. }) => {
                self.with(locked, write).await.inspect(|_| self.may_offer_crc.store(false, Relaxed))
            }
            outcome => outcome,
        }
    }

    /// Runs `write` with the current algorithm, and once more if the store refuses that and another is left.
    pub async fn with<T, F>(&self, locked: bool, write: impl Fn(Algorithm) -> F) -> Result<T, StoreError>
    where
        F: Future<Output = Result<T, StoreError>>,
    {
        let (algorithm, fallback) = match self.fallback {
            Some(fallback) if self.fell_back.load(Relaxed) => (fallback, None),
            // Object Lock takes no upload without a checksum.
            _ if locked && self.first == Algorithm::None => (Algorithm::Md5, None),
            fallback => (self.first, fallback),
        };
        let mut outcome = write(algorithm).await;
        if let Some(fallback) = fallback
            && outcome.as_ref().is_err_and(refuses_checksum)
        {
            outcome = write(fallback).await;
            if outcome.is_ok() && !self.fell_back.swap(true, Relaxed) {
                tracing::warn!("the store refuses {algorithm:?} checksums; uploads now carry {fallback:?}");
            }
        }
        outcome.map_err(|mut error| {
            if refuses_checksum(&error)
                && let StoreError::Refused { cause, .. } = &mut error
            {
                cause.push_str("; check the option upload_checksum");
            }
            error
        })
    }
}

/// Stores have no common error code for this, so the message has to be matched.
fn refuses_checksum(error: &StoreError) -> bool {
    let StoreError::Refused { status: 400 | 501, code, cause, .. } = error else { return false };
    let cause = cause.to_ascii_lowercase();
    let damaged = code == "BadDigest" || code.ends_with("Mismatch");
    !damaged && ["checksum", "crc32", "md5"].iter().any(|word| cause.contains(word))
}
