//! Keeping the journal in step with what the next server is left.
//!
//! A call changes the mount's names and queues frames, and the next server must find both or neither. So the frames
//! that aren't in the file yet are recorded together with the names, and none is written before that.

use std::fs::{File, OpenOptions};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;

use super::{Replayed, read};
use crate::handover::{Batch, Handover, Table, Tag, missing};

// A *position* counts the bytes that this server has queued.

/// By the inode of a journal file: a position, and the offset that it has there.
const FILES: Table<u64, (u64, u64)> = Table::new(Tag::JournalFiles);
/// Frames that may be missing from the file, and the position of the first.
const UNWRITTEN: Table<(), (u64, Vec<u8>)> = Table::new(Tag::Unwritten);

/// To be called before `file` becomes the journal.
pub fn add_file(batch: &mut Batch, file: &File, position: u64, offset: u64) -> io::Result<()> {
    batch.put(FILES, &file.metadata()?.ino(), &(position, offset));
    Ok(())
}

pub fn remove_file(handover: &Handover, inode: u64) {
    handover.remove(FILES, &inode);
}

pub fn set_unwritten(batch: &mut Batch, position: u64, frames: &[u8]) {
    batch.put(UNWRITTEN, &(), &(position, frames.to_vec()));
}

/// Blocking. Writes the frames that the last server had queued, and reads the journal.
pub fn catch_up(dir: &Path, handover: &Handover) -> io::Result<Replayed> {
    let (file, replayed) = (OpenOptions::new().write(true).open(dir.join("journal"))?, read(dir)?);
    let (inode, files) = (file.metadata()?.ino(), handover.take(FILES)?);
    let &(_, (known, offset)) = files.iter().find(|it| it.0 == inode).ok_or_else(|| missing("journal"))?;
    let (first, frames) = handover.take_one(UNWRITTEN)?.unwrap_or_default();
    let present =
        (known + replayed.len).checked_sub(offset + first).ok_or_else(|| missing("journal's end"))?;
    match frames.get(present as usize..) {
        None | Some([]) => Ok(replayed),
        Some(absent) => file.write_all_at(absent, replayed.len).and_then(|()| read(dir)),
    }
}
