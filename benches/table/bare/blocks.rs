//! The prototype's bytes: a thread for each connection fetches ahead of the reads, into files on the disk.

use std::collections::{HashMap, HashSet, VecDeque};
use std::fs::File;
use std::io::Read;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::PathBuf;
use std::sync::{Arc, mpsc};

use fuser::ReplyData;
use memmap2::{Advice, MmapMut};
use parking_lot::{Condvar, Mutex};
use rig::MIB;

use super::Prototype;
use super::get::Connection;

const REQUEST_BYTES: usize = 8 * MIB;
const REQUESTS_AHEAD: usize = 24;
/// A frugal prototype may fetch so many bytes ahead for each that has been read, as warmfs does in a stream.
const AHEAD_FOR_A_BYTE: usize = 8;
const CONNECTIONS_FOR_LARGE: usize = 16;
const CONNECTIONS_FOR_SMALL: usize = 64;

/// A file's number, and an offset in it.
type Spot = (usize, usize);

struct Object {
    path: String,
    size: usize,
    /// Small files share one.
    copy: Arc<File>,
    start: usize,
}

struct Waiting {
    spot: Spot,
    len: usize,
    reply: ReplyData,
}

#[derive(Default)]
struct State {
    asked: HashSet<Spot>,
    queue: VecDeque<Spot>,
    on_disk: HashSet<Spot>,
    /// With how much of each is still to be read.
    held: HashMap<Spot, (Arc<Block>, usize)>,
    waiting: Vec<Waiting>,
    read_bytes: usize,
}

static SPARE: Mutex<Vec<&'static mut [u8]>> = Mutex::new(Vec::new());

struct Block(Option<&'static mut [u8]>);

impl Block {
    fn new() -> Self {
        let mut spare = SPARE.lock();
        if spare.is_empty() {
            // Recent kernels align a mapping of this size for huge pages.
            let map = MmapMut::map_anon(2 * MIB).expect("memory");
            _ = map.advise(Advice::HugePage);
            spare.extend(Box::leak(Box::new(map)).chunks_mut(MIB));
        }
        Self(spare.pop())
    }

    fn bytes(&self) -> &[u8] {
        self.0.as_deref().unwrap_or_default()
    }

    fn space(&mut self) -> &mut [u8] {
        self.0.as_deref_mut().unwrap_or_default()
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        SPARE.lock().extend(self.0.take());
    }
}

pub struct Blocks {
    objects: Vec<Object>,
    state: Mutex<State>,
    work: Condvar,
    is_frugal: bool,
    /// To the thread that writes with `O_DIRECT`, if there is one.
    direct: Option<mpsc::Sender<(Spot, Arc<Block>)>>,
}

impl Blocks {
    pub fn start(objects: Vec<(String, usize)>, dir: PathBuf, kind: Prototype) -> Arc<Self> {
        let create = move |name: usize, flags| {
            let mut options = File::options();
            options.read(true).write(true).create(true).custom_flags(flags);
            options.open(dir.join(name.to_string())).expect("a file for the copy")
        };
        let (shared, mut end) = (Arc::new(create(usize::MAX, 0)), 0);
        let object = |(number, (path, size))| match size > MIB {
            true => Object { path, size, copy: Arc::new(create(number, 0)), start: 0 },
            false => (Object { path, size, copy: shared.clone(), start: end }, end += size).0,
        };
        let objects: Vec<_> = objects.into_iter().enumerate().map(object).collect();
        let (sender, arrivals) = mpsc::channel();
        let (state, work, direct) =
            (Mutex::default(), Condvar::new(), (kind == Prototype::Direct).then_some(sender));
        let blocks = Arc::new(Self { objects, state, work, is_frugal: kind == Prototype::Frugal, direct });
        for _ in 0..if end > 0 { CONNECTIONS_FOR_SMALL } else { CONNECTIONS_FOR_LARGE } {
            let blocks = blocks.clone();
            std::thread::spawn(move || blocks.fetch());
        }
        let written = blocks.clone();
        std::thread::spawn(move || {
            let mut files = HashMap::new();
            for (spot, block) in arrivals {
                let file = files.entry(spot.0).or_insert_with(|| create(spot.0, libc::O_DIRECT));
                file.write_all_at(block.bytes(), spot.1 as u64).expect("a direct write");
                written.arrived(|state| _ = state.on_disk.insert(spot));
            }
        });
        blocks
    }

    pub fn size(&self, file: usize) -> usize {
        self.objects[file].size
    }

    pub fn read(&self, (file, offset): Spot, len: usize, reply: ReplyData) {
        let (size, mut state) = (self.size(file), self.state.lock());
        if size <= MIB && state.asked.is_empty() {
            state.queue.extend((0..self.objects.len()).map(|file| (file, 0)));
        }
        let first = offset - offset % REQUEST_BYTES;
        state.read_bytes += len;
        // A read can lie across two requests.
        let needed = (offset + len - first).div_ceil(REQUEST_BYTES);
        let earned = if self.is_frugal {
            needed + state.read_bytes * AHEAD_FOR_A_BYTE / REQUEST_BYTES
        } else {
            usize::MAX
        };
        for start in (first..size).step_by(REQUEST_BYTES).take(REQUESTS_AHEAD.min(earned)) {
            if !state.asked.contains(&(file, start)) {
                match start == first {
                    true => state.queue.push_front((file, start)),
                    false => state.queue.push_back((file, start)),
                }
            }
        }
        if !state.queue.is_empty() {
            self.work.notify_all();
        }
        let read = Waiting { spot: (file, offset), len: len.min(size.saturating_sub(offset)), reply };
        if !is_here(&state, &read) {
            return state.waiting.push(read);
        }
        let parts = take_parts(&mut state, &read);
        drop(state);
        self.answer(read, parts);
    }

    fn fetch(&self) {
        let (mut connection, mut small) = (Connection::open(), Vec::new());
        loop {
            let (file, start) = self.next_request();
            let object = &self.objects[file];
            let range = start..object.size.min(start + REQUEST_BYTES);
            let body = connection.get(&object.path, &range);
            for offset in range.clone().step_by(MIB) {
                let (spot, len) = ((file, offset), MIB.min(range.end - offset));
                let mut block = (object.size > MIB).then(Block::new);
                small.resize(if block.is_some() { 0 } else { len }, 0);
                let bytes = block.as_mut().map_or(&mut small[..], |block| &mut block.space()[..len]);
                body.read_exact(bytes).expect("a body");
                sum(bytes);
                let Some(direct) = &self.direct else {
                    object.copy.write_all_at(bytes, (object.start + offset) as u64).expect("a write");
                    self.arrived(|state| _ = state.on_disk.insert(spot));
                    continue;
                };
                let block = Arc::new(block.expect("a large file"));
                self.arrived(|state| _ = state.held.insert(spot, (block.clone(), len)));
                direct.send((spot, block)).expect("the writing thread");
            }
        }
    }

    fn next_request(&self) -> Spot {
        let mut state = self.state.lock();
        loop {
            match state.queue.pop_front() {
                Some(spot) if state.asked.insert(spot) => return spot,
                Some(_) => {}
                None => self.work.wait(&mut state),
            }
        }
    }

    fn arrived(&self, note: impl FnOnce(&mut State)) {
        let mut state = self.state.lock();
        note(&mut state);
        let mut ready = Vec::new();
        for read in std::mem::take(&mut state.waiting) {
            match is_here(&state, &read) {
                true => ready.push((take_parts(&mut state, &read), read)),
                false => state.waiting.push(read),
            }
        }
        drop(state);
        ready.into_iter().for_each(|(parts, read)| self.answer(read, parts));
    }

    fn answer(&self, read: Waiting, held: Vec<Option<Arc<Block>>>) {
        if let [Some(block)] = &held[..] {
            return read.reply.data(&block.bytes()[read.spot.1 % MIB..][..read.len]);
        }
        let (object, mut joined) = (&self.objects[read.spot.0], Block::new());
        for (((_, start), part), block) in parts(&read).zip(held) {
            let into = &mut joined.space()[start + part.start - read.spot.1..][..part.len()];
            match block {
                Some(block) => into.copy_from_slice(&block.bytes()[part]),
                None => {
                    object
                        .copy
                        .read_exact_at(into, (object.start + start + part.start) as u64)
                        .expect("a read");
                    sum(into);
                }
            }
        }
        read.reply.data(&joined.bytes()[..read.len]);
    }
}

/// The work of the checksum that a cache owes each byte that it stores, and each that it reads back.
fn sum(bytes: &[u8]) {
    std::hint::black_box(crc_fast::crc32_iscsi(bytes));
}

/// The blocks that a read covers, and which bytes of each.
fn parts(read: &Waiting) -> impl Iterator<Item = (Spot, std::ops::Range<usize>)> + use<> {
    let ((file, from), to) = (read.spot, read.spot.1 + read.len);
    let part = move |start| ((file, start), from.max(start) - start..to.min(start + MIB) - start);
    (from - from % MIB..to).step_by(MIB).map(part)
}

fn is_here(state: &State, read: &Waiting) -> bool {
    parts(read).all(|(spot, _)| state.on_disk.contains(&spot) || state.held.contains_key(&spot))
}

fn take_parts(state: &mut State, read: &Waiting) -> Vec<Option<Arc<Block>>> {
    let take = |(spot, part): (Spot, std::ops::Range<usize>)| {
        let (block, left) = state.held.remove(&spot)?;
        if left > part.len() {
            state.held.insert(spot, (block.clone(), left - part.len()));
        }
        Some(block)
    };
    parts(read).map(take).collect()
}
