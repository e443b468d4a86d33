//! The bytes of one PUT or part: hashed once, then streamed for each try.

use std::fs::File;
use std::io::{self, IoSliceMut};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, OnceLock};

use aws_sdk_s3::primitives::{ByteStream, SdkBody};
use bytes::Bytes;
use http_body::Frame;
use http_body_util::StreamBody;
use rustix::io::{ReadWriteFlags, preadv2};

use super::call::Call;
use super::checksum::{Algorithm, Checksum, Hasher};
use super::fault::Fault;
use crate::origin::policy::{Link, Pacer, Progress, Ticket};
use crate::origin::{StoreError, Urgency};

const CHUNK_BYTES: u64 = 256 << 10;
/// Reading or hashing less than this costs less than a trip to another thread.
const IN_PLACE_BYTES: usize = 32 << 10;

#[derive(Clone)]
pub enum Payload {
    Memory(Bytes),
    File(Arc<File>, Range<u64>),
}

impl Payload {
    pub fn len(&self) -> u64 {
        match self {
            Self::Memory(bytes) => bytes.len() as u64,
            Self::File(_, range) => range.end - range.start,
        }
    }

    /// `range` is within the payload.
    pub async fn read(&self, range: Range<u64>) -> io::Result<Bytes> {
        match self {
            Self::Memory(bytes) => Ok(bytes.slice(range.start as usize..range.end as usize)),
            Self::File(file, whole) => {
                let (file, offset, len) =
                    (file.clone(), whole.start + range.start, (range.end - range.start) as usize);
                if let Some(bytes) =
                    (len <= IN_PLACE_BYTES).then(|| read_cached(&file, offset, len)).flatten()
                {
                    return Ok(bytes);
                }
                let read = move || {
                    let mut bytes = vec![0; len];
                    file.read_exact_at(&mut bytes, offset).map(|()| bytes.into())
                };
                tokio::task::spawn_blocking(read).await?
            }
        }
    }

    pub async fn checksum(&self, algorithm: Algorithm, link: &Link) -> io::Result<Checksum> {
        let payload = self.clone();
        match self {
            _ if algorithm == Algorithm::None => Ok(Checksum::default()),
            Self::Memory(bytes) if bytes.len() <= IN_PLACE_BYTES => self.hash(algorithm),
            _ => {
                let _core = link.hashers.acquire().await;
                tokio::task::spawn_blocking(move || payload.hash(algorithm)).await?
            }
        }
    }

    fn hash(&self, algorithm: Algorithm) -> io::Result<Checksum> {
        let mut hasher = Hasher::new(algorithm);
        match self {
            Self::Memory(bytes) => hasher.update(bytes),
            Self::File(file, range) => {
                let mut buffer = vec![0; CHUNK_BYTES as usize];
                for offset in range.clone().step_by(buffer.len()) {
                    let chunk = &mut buffer[..(range.end - offset).min(CHUNK_BYTES) as usize];
                    file.read_exact_at(chunk, offset)?;
                    hasher.update(chunk);
                }
            }
        }
        Ok(hasher.finish())
    }
}

/// `None` unless the kernel has all of it in memory.
fn read_cached(file: &File, offset: u64, len: usize) -> Option<Bytes> {
    let mut bytes = vec![0; len];
    let read = preadv2(file, &mut [IoSliceMut::new(&mut bytes)], offset, ReadWriteFlags::NOWAIT);
    (read == Ok(len)).then(|| bytes.into())
}

pub fn unreadable(key: &str, error: &io::Error) -> StoreError {
    StoreError::Local { key: key.to_owned(), cause: error.to_string() }
}

/// Makes the request bodies of one call.
#[derive(Clone)]
pub struct Sender {
    payload: Payload,
    chunk_bytes: u64,
    progress: Progress,
    urgency: Urgency,
    pacer: Option<Arc<Pacer>>,
    /// The HTTP client would report this as a broken connection.
    read_error: Arc<OnceLock<io::Error>>,
}

impl Sender {
    pub fn new(payload: Payload, call: &Call) -> Self {
        let pacer = call.link().upload_pacer().cloned();
        Self {
            payload,
            chunk_bytes: call.link().chunk_bytes(),
            progress: call.progress.clone(),
            urgency: call.urgency.clone(),
            pacer,
            read_error: Arc::default(),
        }
    }

    pub fn body(&self) -> ByteStream {
        if self.payload.len() == 0 {
            return ByteStream::from_static(b"");
        }
        let sender = self.clone();
        // Retryable, so that a redirect can send it again.
        ByteStream::new(SdkBody::retryable(move || {
            let frames =
                futures_util::stream::try_unfold((sender.clone(), 0), |(sender, offset)| async move {
                    let chunk = sender.chunk_at(offset).await?;
                    io::Result::Ok(chunk.map(|chunk| {
                        let next = offset + chunk.len() as u64;
                        (Frame::data(chunk), (sender, next))
                    }))
                });
            SdkBody::from_body_1_x(StreamBody::new(frames))
        }))
    }

    async fn chunk_at(&self, offset: u64) -> io::Result<Option<Bytes>> {
        self.progress.touch();
        let mut bytes = (self.payload.len() - offset).min(self.chunk_bytes);
        if bytes == 0 {
            return Ok(None);
        }
        if let Some(pacer) = &self.pacer {
            bytes = bytes.min(pacer.quantum());
            // In turn, not oldest first: the store closes a connection that is left idle.
            self.progress.excusing(pacer.take(bytes, &self.urgency, Ticket::next())).await;
        }
        let chunk = self.payload.read(offset..offset + bytes).await;
        chunk.map(Some).map_err(|error| self.read_error.get_or_init(|| error).kind().into())
    }

    /// Blames the file rather than the store, if reading it is what failed.
    pub fn blame(&self, key: &str, fault: impl Into<Fault>) -> Fault {
        self.read_error.get().map_or_else(|| fault.into(), |error| Fault::Fatal(unreadable(key, error)))
    }
}
