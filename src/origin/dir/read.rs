//! Reading a file. Bytes are handed on only if the file is the same version after they were read.

use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::sync::Arc;

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use rustix::fs::FileType;
use tokio::time::Instant;

use super::path::{Facts, kind_of, path_of, refresh_parent, unless_absent};
use super::{Directory, Fault};
use crate::buffer::Buffer;
use crate::origin::policy::{Call, Pieces, Ranges, Reply};
use crate::origin::{Listed, ObjectRef, StoreError, figures};

const PIECE_BYTES: u64 = 1 << 20;

/// One version of a file, symlink or marker. Its methods block.
pub struct Opened {
    pub file: File,
    pub listed: Listed,
}

impl Opened {
    /// `None` if there is nothing of the kind that `key` names.
    fn current(key: &str) -> io::Result<Option<Self>> {
        // A FIFO that has taken a file's place must not hang the open.
        let how = if kind_of(key) == FileType::RegularFile { libc::O_NONBLOCK } else { libc::O_PATH };
        let opened = File::options().read(true).custom_flags(how | libc::O_NOFOLLOW).open(path_of(key));
        let Some(file) = unless_absent(opened)? else { return Ok(None) };
        let facts = Facts::of(&file)?;
        std::thread::sleep(facts.unsettled_for());
        Ok(facts.listed(key).map(|listed| Self { file, listed }))
    }

    /// `None` if that version is gone.
    pub fn version(object: &ObjectRef) -> io::Result<Option<Self>> {
        let is_it = |Self { listed, .. }: &Self| {
            listed.size == object.size && object.etag.as_ref().is_none_or(|etag| *etag == listed.etag)
        };
        if let Some(found) = Self::current(&object.key)?.filter(is_it) {
            return Ok(Some(found));
        }
        refresh_parent(&path_of(&object.key));
        Ok(Self::current(&object.key)?.filter(is_it))
    }

    pub fn is_unchanged(&self) -> io::Result<bool> {
        Ok(Facts::of(&self.file)?.listed(&self.listed.key).is_some_and(|now| now.etag == self.listed.etag))
    }

    /// `None` if the file has changed. For pieces of a stream, whose memory is used again: threads that each map and
    /// unmap their own wait for one another.
    pub fn read(&self, range: Range<u64>) -> io::Result<Option<Bytes>> {
        let mut piece = Buffer::new((range.end - range.start) as usize);
        Ok(self.fill(piece.space(), range.start)?.then(|| piece.freeze_whole()))
    }

    /// Whether all of `into` now holds bytes of this version.
    fn fill(&self, into: &mut [u8], offset: u64) -> io::Result<bool> {
        let filled = if kind_of(&self.listed.key) == FileType::Symlink {
            let target = nix::fcntl::readlinkat(&self.file, "")?.into_vec();
            target.get(offset as usize..).unwrap_or_default().read_exact(into)
        } else {
            self.file.read_exact_at(into, offset)
        };
        match filled {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Ok(false),
            outcome => outcome.and_then(|()| self.is_unchanged()),
        }
    }
}

/// Blocking.
pub fn whole(key: &str, limit: u64) -> Result<Option<(Bytes, Listed)>, Fault> {
    refresh_parent(&path_of(key));
    let Some(opened) = Opened::current(key)? else { return Ok(None) };
    let size = opened.listed.size;
    if size > limit {
        return Err(Fault::Fatal(StoreError::TooLarge { key: key.into(), size, limit }));
    }
    let mut bytes = vec![0; size as usize];
    if !opened.fill(&mut bytes, 0)? {
        return Err(Fault::Broken(CHANGED.into()));
    }
    figures::READ_BYTES.add(size);
    Ok(Some((bytes.into(), opened.listed)))
}

const CHANGED: &str = "the file changed while it was read";

pub struct Version(pub ObjectRef);

impl Ranges for Version {
    type Service = Directory;
    type Chunks = Pieces;

    async fn open(
        &mut self,
        call: &mut Call<Directory>,
        range: Range<u64>,
    ) -> Result<Reply<Pieces>, StoreError> {
        let (threads, object, end) = (call.service.threads.clone(), self.0.clone(), range.end);
        let piece_at = move |start: u64| start..end.min(start + PIECE_BYTES);
        // A small file takes one trip to a thread.
        let begin = move || {
            let replaced = || Fault::Fatal(StoreError::Replaced { key: object.key.clone() });
            let opened = Opened::version(&object)?.ok_or_else(replaced)?;
            let first = opened.read(piece_at(range.start))?.ok_or_else(replaced)?;
            Ok((Arc::new(opened), first))
        };
        let began = Instant::now();
        let ((opened, first), slot) = call.hold(&(), |_| threads.run(begin.clone())).await?;
        self.0.etag = Some(opened.listed.etag.clone());
        let starts = (range.start + first.len() as u64..end).step_by(PIECE_BYTES as usize);
        // After a failure the range is opened again, which finds out whether the version is gone.
        let rest = stream::iter(starts).then(move |start| {
            let (threads, opened) = (threads.clone(), opened.clone());
            async move {
                let read = threads.run(move || opened.read(piece_at(start))).await;
                read.map_err(|error| error.to_string())?.ok_or_else(|| CHANGED.to_owned())
            }
        });
        Ok(Reply { chunks: Pieces::new(stream::iter([Ok(first)]).chain(rest)), began, slot })
    }
}
