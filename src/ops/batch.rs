//! `batch`: many files as one tar stream, in order.
//!
//! It reads through the mount like any program, so it sees unfinished uploads, obeys the mount's
//! permissions, and needs no access to the daemon.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};

/// So many files are open at once, each with at most its head in memory.
const FILES_AHEAD: usize = 128;
const HEAD_BYTES: u64 = 512 << 10;

pub type Names = Box<dyn Iterator<Item = anyhow::Result<PathBuf>>>;

#[derive(Default, serde::Serialize)]
pub struct Sent {
    files: u64,
    bytes: u64,
}

/// Writes the files that `names` give below `base`.
pub async fn send(base: &Path, names: Names, out: impl Write) -> anyhow::Result<Sent> {
    // Dropping a builder ends the archive properly, which a failed run must not do.
    let mut archive = std::mem::ManuallyDrop::new(tar::Builder::new(out));
    let sent = append_all(base, names, &mut archive).await;
    match &sent {
        Ok(_) => archive.finish()?,
        // A reader at the end of a pipe sees no exit code, and takes a stream that stops between two files
        // for a whole one. A header with no data makes it fail.
        Err(_) => _ = archive.append_data(&mut header(1 << 20, 0), "warmfs-batch-failed", io::empty()),
    }
    let flushed = archive.get_mut().flush();
    sent.and_then(|sent| Ok(flushed.map(|()| sent)?))
}

async fn append_all(
    base: &Path,
    names: Names,
    archive: &mut tar::Builder<impl Write>,
) -> anyhow::Result<Sent> {
    let mut names = names.fuse();
    let mut opening = VecDeque::new();
    let mut sent = Sent::default();
    loop {
        for name in names.by_ref().take(FILES_AHEAD - opening.len()) {
            let name = name?;
            let path = base.join(&name);
            opening.push_back((name, tokio::task::spawn_blocking(move || Member::open(&path))));
        }
        let Some((name, member)) = opening.pop_front() else { return Ok(sent) };
        let failed = || format!("cannot send {:?}", base.join(&name));
        let Member { size, mtime, head, rest } = member.await?.with_context(failed)?;
        let mut data = head
            .as_slice()
            .chain(io::BufReader::with_capacity(rest.limit().min(1 << 20) as usize, rest))
            .take(size);
        archive.append_data(&mut header(size, mtime), &name, &mut data).with_context(failed)?;
        ensure!(data.limit() == 0, "{}: it shrank while it was read", failed());
        sent = Sent { files: sent.files + 1, bytes: sent.bytes + size };
    }
}

fn header(size: u64, mtime: u64) -> tar::Header {
    let mut header = tar::Header::new_gnu();
    header.set_entry_type(tar::EntryType::Regular);
    header.set_size(size);
    header.set_mtime(mtime);
    header.set_mode(0o644);
    header.set_uid(0);
    header.set_gid(0);
    header
}

/// A file whose head has been read, which also starts the daemon's readahead for the rest.
struct Member {
    size: u64,
    mtime: u64,
    head: Vec<u8>,
    rest: io::Take<File>,
}

impl Member {
    fn open(path: &Path) -> anyhow::Result<Self> {
        let file = File::open(path)?;
        let metadata = file.metadata()?;
        ensure!(metadata.is_file(), "it is not a regular file; a list for batch names only files");
        let size = metadata.len();
        let mut head = vec![0; size.min(HEAD_BYTES) as usize];
        (&file).read_exact(&mut head)?;
        let rest = file.take(size - head.len() as u64);
        Ok(Self { size, mtime: metadata.mtime().max(0) as u64, head, rest })
    }
}

/// The files below `dir`, depth first in name order. Symlinks to directories are left out.
pub fn names_below(dir: &Path) -> Names {
    Box::new(Tree { base: dir.into(), stack: vec![(PathBuf::new(), true)] })
}

struct Tree {
    base: PathBuf,
    /// Names still to visit, last first, and whether each is a directory.
    stack: Vec<(PathBuf, bool)>,
}

impl Tree {
    fn enter(&mut self, dir: &Path) -> io::Result<()> {
        let first = self.stack.len();
        for entry in fs::read_dir(self.base.join(dir))? {
            let entry = entry?;
            let kind = entry.file_type()?;
            if !(kind.is_symlink() && entry.path().is_dir()) {
                self.stack.push((dir.join(entry.file_name()), kind.is_dir()));
            }
        }
        self.stack[first..].sort_unstable_by(|(a, _), (b, _)| b.as_os_str().cmp(a.as_os_str()));
        Ok(())
    }
}

impl Iterator for Tree {
    type Item = anyhow::Result<PathBuf>;

    fn next(&mut self) -> Option<Self::Item> {
        loop {
            let (name, is_dir) = self.stack.pop()?;
            if !is_dir {
                return Some(Ok(name));
            }
            if let Err(error) = self.enter(&name) {
                return Some(Err(error).with_context(|| format!("cannot list {:?}", self.base.join(name))));
            }
        }
    }
}
