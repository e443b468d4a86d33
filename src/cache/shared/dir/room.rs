//! The size limit of a shared directory, which holds with no node in charge and no scan. All of it blocks.
//!
//! Values go into the newest of a few generations, each with an equal share of the limit. A share is handed out as
//! tickets, and a node takes one by creating its file. When the tickets run out, a new generation is opened and the
//! oldest is removed. None is opened while the one that was retired before is still there.

use std::fs;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use parking_lot::Mutex;

use super::{Fault, create, make_dir, unless_absent};

/// The live generations. One more may exist while it is being removed.
const GENERATIONS: usize = 4;
const TICKETS: u64 = 4096;
const LEAST_TICKET_BYTES: u64 = 256 << 10;
/// A file takes whole blocks.
const BLOCK_BYTES: u64 = 4096;
const RETIRED: &str = ".old";

pub struct Room {
    dir: PathBuf,
    share_bytes: u64,
    held: Mutex<Held>,
    is_removing: Arc<AtomicBool>,
}

#[derive(Default)]
struct Held {
    generation: u64,
    next_ticket: u64,
    /// What is left of this node's tickets.
    bytes: u64,
}

/// Each newest first.
#[derive(Default)]
struct Found {
    live: Vec<u64>,
    retired: Vec<u64>,
}

impl Room {
    pub fn new(dir: PathBuf, limit_bytes: u64) -> Self {
        let share_bytes = limit_bytes / (GENERATIONS as u64 + 1);
        Self { dir, share_bytes, held: Mutex::default(), is_removing: Arc::default() }
    }

    fn find(&self) -> io::Result<Found> {
        let mut found = Found::default();
        for entry in fs::read_dir(&self.dir)? {
            let name = entry?.file_name();
            let name = name.to_string_lossy();
            match name.strip_suffix(RETIRED) {
                Some(number) => found.retired.extend(number.parse::<u32>().map(u64::from)),
                None => found.live.extend(name.parse::<u32>().map(u64::from)),
            }
        }
        found.live.sort_unstable_by(|a, b| b.cmp(a));
        Ok(found)
    }

    fn path(&self, generation: u64) -> PathBuf {
        self.dir.join(generation.to_string())
    }

    /// Newest first.
    pub fn generations(&self) -> io::Result<Vec<PathBuf>> {
        Ok(self.find()?.live.into_iter().map(|generation| self.path(generation)).collect())
    }

    /// The generation in which this node may now write so many bytes.
    pub fn take(&self, bytes: u64) -> Result<PathBuf, Fault> {
        let (bytes, held) = (bytes.next_multiple_of(BLOCK_BYTES), &mut *self.held.lock());
        if bytes > self.share_bytes / 2 {
            return Err(Fault::Declined("shared_size is too small for blocks of this size".into()));
        }
        // Up to three tries: the first may have to open a new generation, and other nodes may fill that before the
        // second.
        for _ in 0..3 {
            let found = self.find()?;
            self.retire(&found)?;
            let newest = found.live.first().copied().unwrap_or(0);
            if newest != held.generation {
                *held = Held { generation: newest, ..Held::default() };
            }
            if newest > 0 && unless_absent(self.take_tickets(held, bytes))? == Some(true) {
                held.bytes -= bytes;
                return Ok(self.path(newest));
            }
            if found.live.len() + found.retired.len() <= GENERATIONS {
                make_dir(&self.path(newest + 1))?;
            }
        }
        Err(Fault::Declined("it is full until its oldest part has been removed".into()))
    }

    /// Returns whether there were enough.
    fn take_tickets(&self, held: &mut Held, bytes: u64) -> io::Result<bool> {
        let ticket_bytes = (self.share_bytes / TICKETS).max(LEAST_TICKET_BYTES);
        let dir = self.path(held.generation).join("tickets");
        while held.bytes < bytes && held.next_ticket < self.share_bytes / ticket_bytes {
            if create(&dir.join(held.next_ticket.to_string()))?.is_some() {
                held.bytes += ticket_bytes;
                held.next_ticket += 1;
            } else {
                held.next_ticket = (fs::read_dir(&dir)?.count() as u64).max(held.next_ticket + 1);
            }
        }
        Ok(held.bytes >= bytes)
    }

    /// Removes the retired generations. Every writing node helps, since the one that began may be gone.
    fn retire(&self, found: &Found) -> io::Result<()> {
        let retired = |generation: &u64| self.dir.join(format!("{generation}{RETIRED}"));
        let surplus = found.live.get(GENERATIONS..).unwrap_or_default();
        for generation in surplus {
            unless_absent(fs::rename(self.path(*generation), retired(generation)))?;
        }
        let dirs: Vec<_> = surplus.iter().chain(&found.retired).map(retired).collect();
        if !dirs.is_empty() && !self.is_removing.swap(true, SeqCst) {
            let is_removing = self.is_removing.clone();
            let remove = move || {
                dirs.iter().for_each(|dir| _ = fs::remove_dir_all(dir));
                is_removing.store(false, SeqCst);
            };
            let thread = std::thread::Builder::new().name("shared-remove".into());
            thread.spawn(remove).inspect_err(|_| self.is_removing.store(false, SeqCst))?;
        }
        Ok(())
    }
}
