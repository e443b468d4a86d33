//! The readahead policy for one file. It does no I/O: reads go in, byte ranges to fetch come out.
//!
//! - A stream is a run of reads that cover their span densely, in roughly rising order.
//! - A stream's window is at most half of what it has read, unless there is reason to expect more: the
//!   file is being read through from byte 0, the file's other streams ran longer, or it began a tensor or a known chunk.

#[cfg(test)]
mod tests;

use std::ops::Range;

use super::content::length;
use super::format::Format;

const MIB: u64 = 1 << 20;
const MAX_STREAMS: usize = 32;
/// One kernel readahead window can be this long without the program having asked for more than a page.
const GLANCE_BYTES: u64 = 128 << 10;
/// The first part of a run doesn't count towards its window. The kernel reads up to two requests past what a program
/// asks for, and with whole blocks that already doubles what a short run fetches.
const UNEARNED_BYTES: u64 = 2 * MIB;
const UNEARNED_REQUESTS: u64 = 5;
const FIRST_WINDOW_BYTES: u64 = 4 * MIB;
/// Long enough that a request's latency is a small part of its time.
pub const MAX_REQUEST_BYTES: u64 = 8 * MIB;
/// Misses at separate places, and misses far behind the one before, that count as "all over the file".
const MANY_JUMPS: u64 = 4;
const MANY_PROBES: u64 = 16;
/// A program that reads more than this of a file of weights is loading it, and not just looking at its header.
const FEW_TENSORS_BYTES: u64 = 8 * MIB;
/// A run of this length in a file of weights is a tensor, and no glance at a bias.
const TENSOR_BYTES: u64 = 4 * GLANCE_BYTES;
/// The widest windows are fetched by at least this many requests at once.
const LEAST_REQUESTS: u64 = 16;
/// The kernel starts a read at a page, and may take it this far past the end that the program asked for.
const PAGE_BYTES: u64 = 64 << 10;
const OVERSHOOT_BYTES: u64 = 3 * MIB;
/// How far the kernel's requests for one sequential reader can overtake each other. A late one that had to go to the
/// drive would leave a lone block in the page cache, where the kernel's readahead later starts over with small pages.
const OVERTAKING_BYTES: u64 = 2 * MIB;

/// The furthest that a file's streams are read ahead. Requests that share a full link end together, and the reader's
/// work on the last of them overlaps nothing.
pub fn widest_for_file(size: u64) -> u64 {
    (size / 4).max(2 * LEAST_REQUESTS * MAX_REQUEST_BYTES)
}

#[derive(Debug, Default)]
struct Stream {
    start: u64,
    head: u64,
    read_bytes: u64,
    longest_read_bytes: u64,
    /// Everything from `head` to here has been asked for.
    ahead: u64,
    last_use: u64,
    missed: bool,
    /// Began with a miss far behind the previous one, and is still short.
    is_probe: bool,
}

impl Stream {
    /// The kernel's requests overtake each other by a few of their own lengths.
    fn continues_with(&self, read: &Range<u64>) -> bool {
        let slack =
            (2 * (read.end - read.start)).max(2 * GLANCE_BYTES).max(self.read_bytes.min(64 * MIB) / 8);
        let span = self.head.max(read.end) - self.start.min(read.start);
        let is_dense = span <= 2 * self.read_bytes + 2 * slack;
        is_dense
            && read.start <= self.head.saturating_add(slack)
            && read.end.saturating_add(slack) >= self.head
    }
}

/// What to do about one read.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Advice {
    /// To fetch ahead, in requests of `request_bytes`.
    pub ahead: Range<u64>,
    pub request_bytes: u64,
    /// The reader is about to wait for the first of them, since it has just begun a known chunk.
    pub is_due: bool,
    /// This read ended a stream over most of the file.
    pub read_through: bool,
    /// All the rest of the file will be wanted too.
    pub wants_rest: bool,
}

#[derive(Debug)]
pub struct Readahead {
    size: u64,
    format: Format,
    longest_request_bytes: u64,
    /// Parts that are read whole or not at all, in rising order.
    chunks: Vec<Range<u64>>,
    streams: Vec<Stream>,
    clock: u64,
    jumps: u64,
    probes: u64,
    last_miss: u64,
    /// A program is taking all the tensors of a file of weights.
    is_loading: bool,
    /// The least window of a pass through the file.
    first_window_bytes: u64,
}

impl Readahead {
    /// `widest_bytes` is the most that the file's windows can ever be allowed.
    pub fn new(size: u64, format: Format, widest_bytes: u64) -> Self {
        let longest_request_bytes = (widest_bytes / LEAST_REQUESTS).clamp(MIB, MAX_REQUEST_BYTES);
        let (chunks, streams, clock, jumps, probes, last_miss, is_loading) = Default::default();
        Self {
            size,
            format,
            longest_request_bytes,
            chunks,
            streams,
            clock,
            jumps,
            probes,
            last_miss,
            is_loading,
            first_window_bytes: FIRST_WINDOW_BYTES,
        }
    }

    /// For a file that is likely to be read through.
    pub fn with_head_start(self, bytes: u64) -> Self {
        Self { first_window_bytes: bytes.max(FIRST_WINDOW_BYTES), ..self }
    }

    /// From now on, a stream that begins one of these chunks is expected to run to its end. They come from the file's
    /// own footer, so impossible and useless ones are dropped, which also bounds their memory.
    pub fn expect_chunks(&mut self, mut chunks: Vec<Range<u64>>) {
        chunks.retain(|chunk| chunk.end <= self.size && length(chunk) > MIB);
        chunks.sort_unstable_by_key(|chunk| chunk.start);
        chunks.dedup_by(|later, earlier| later.start < earlier.end);
        chunks.shrink_to_fit();
        self.chunks = chunks;
    }

    /// `read` is within the file. All of the file's windows together stay within `limit_bytes`.
    pub fn on_read(&mut self, read: Range<u64>, limit_bytes: u64) -> Advice {
        self.clock += 1;
        let at = self.stream_for(&read);
        let stream = &mut self.streams[at];
        let was_through = stream.head == self.size && stream.read_bytes > self.size / 2;
        stream.start = stream.start.min(read.start);
        stream.head = stream.head.max(read.end);
        stream.read_bytes = (stream.read_bytes + read.end - read.start).min(stream.head - stream.start);
        stream.longest_read_bytes = stream.longest_read_bytes.max(read.end - read.start);
        stream.last_use = self.clock;
        if stream.is_probe && stream.read_bytes > MIB {
            stream.is_probe = false;
            self.probes = self.probes.saturating_sub(1);
        }
        let read_through = !was_through && stream.head == self.size && stream.read_bytes > self.size / 2;
        let begins_loading = self.format == Format::Weights && !self.is_loading && self.has_read_tensors();
        self.is_loading |= begins_loading;
        // The page cache may have hidden parts of a pass, and only a whole file gets passthrough.
        let wants_rest = read_through || begins_loading;

        let chunk = self.begun_chunk(at);
        let (wanted, end) = self.window(at, chunk);
        let limit_bytes = limit_bytes / self.streams_reading_ahead(at);
        let window = wanted.min(limit_bytes);
        // One request is on its way while another is read. In a pass the window grows fast enough to see to that.
        let useful_bytes = match self.expected_bytes(at) == self.size {
            true => wanted,
            // Its reader wants it all at once, and one connection is slow.
            false if self.begins_tensor(at) => 0,
            false => wanted / 2,
        };
        let request_bytes =
            1 << useful_bytes.min(limit_bytes / 2).clamp(MIB, self.longest_request_bytes).ilog2();
        let is_due = self.streams[at].ahead == 0 && chunk.is_some();
        let stream = &mut self.streams[at];
        let (from, edge) = (stream.ahead.max(stream.head), stream.head.saturating_add(window).min(end));
        // A window grows by whole requests, since a short one costs the store nearly as much as a long one.
        let to = if edge == end || window < request_bytes { edge } else { edge - edge % request_bytes };
        if from >= to {
            return Advice { read_through, wants_rest, ..Advice::default() };
        }
        stream.ahead = to;
        Advice { ahead: from..to, request_bytes, is_due, read_through, wants_rest }
    }

    /// Notes that the latest read at `offset` needed a fetch of its own. Returns whether to fetch all the
    /// rest. `held_bytes` tells how much of the file is cached, and may be slow for a huge one.
    pub fn on_miss(&mut self, offset: u64, held_bytes: impl FnOnce() -> u64) -> bool {
        let previous = std::mem::replace(&mut self.last_miss, offset);
        let covering = self.streams.iter_mut().filter(|stream| (stream.start..stream.head).contains(&offset));
        let Some(stream) = covering.max_by_key(|stream| stream.last_use).filter(|stream| !stream.missed)
        else {
            return false;
        };
        stream.missed = true;
        // Column readers work forwards through a file; lookups in a database land anywhere.
        stream.is_probe = previous.saturating_sub(offset) > self.size / 4;
        self.probes += u64::from(stream.is_probe);
        self.jumps += 1;
        let is_time_to_ask = self.jumps >= MANY_JUMPS && self.jumps.is_multiple_of(1 + (self.size >> 33));
        let share = if self.probes >= MANY_PROBES { 64 } else { 4 };
        let is_loading_weights = self.format == Format::Weights
            && self.jumps >= MANY_JUMPS
            && self.read_bytes() >= FEW_TENSORS_BYTES;
        let is_all_over = is_loading_weights || is_time_to_ask && held_bytes() >= self.size / share;
        if is_all_over {
            (self.jumps, self.probes) = (0, 0);
        }
        is_all_over
    }

    /// How much has been advised to live streams and not yet read.
    pub fn ahead_bytes(&self) -> u64 {
        self.streams
            .iter()
            .filter(|stream| self.is_live(stream))
            .map(|stream| stream.ahead - stream.head)
            .sum()
    }

    /// What the streams have been advised and have yet to read, counting requests that were overtaken.
    pub fn awaited(&self) -> Vec<Range<u64>> {
        let live = self.streams.iter().filter(|stream| self.is_live(stream));
        // A window that is narrow for want of memory keeps little behind it too.
        let behind = |it: &Stream| OVERTAKING_BYTES.min(it.ahead - it.head).max(it.longest_read_bytes);
        live.map(|stream| stream.head.saturating_sub(behind(stream))..stream.ahead).collect()
    }

    /// One long run may be one tensor. A second tensor elsewhere is a loader at work.
    fn has_read_tensors(&self) -> bool {
        let runs = |least| self.streams.iter().filter(|stream| stream.read_bytes >= least).count();
        runs(FEW_TENSORS_BYTES) > 0 && runs(MIB) > 1
    }

    /// Until a loader has shown itself, the link idles through each round trip that a window needs to widen.
    fn begins_tensor(&self, at: usize) -> bool {
        self.format == Format::Weights
            && (TENSOR_BYTES + 1..FEW_TENSORS_BYTES).contains(&self.streams[at].read_bytes)
    }

    fn is_live(&self, stream: &Stream) -> bool {
        stream.ahead > stream.head && self.clock - stream.last_use < 256
    }

    fn stream_for(&mut self, read: &Range<u64>) -> usize {
        let matching = self.streams.iter().enumerate().filter(|(_, stream)| stream.continues_with(read));
        if let Some((at, _)) = matching.min_by_key(|(_, stream)| stream.head.abs_diff(read.start)) {
            return at;
        }
        if self.streams.len() == MAX_STREAMS {
            let idlest = (0..MAX_STREAMS).min_by_key(|&at| self.streams[at].last_use);
            self.streams.swap_remove(idlest.unwrap_or(0));
        }
        self.streams.push(Stream { start: read.start, head: read.start, ..Stream::default() });
        self.streams.len() - 1
    }

    fn read_bytes(&self) -> u64 {
        self.streams.iter().map(|stream| stream.read_bytes).sum()
    }

    fn begun_chunk(&self, at: usize) -> Option<&Range<u64>> {
        let stream = &self.streams[at];
        let next = self.chunks.get(self.chunks.partition_point(|chunk| chunk.start < stream.start));
        next.filter(|chunk| chunk.start < stream.head.min(stream.start + PAGE_BYTES))
    }

    /// How wide the stream's window should be, and where it must end. `chunk` is the one that it began.
    fn window(&self, at: usize, chunk: Option<&Range<u64>>) -> (u64, u64) {
        let Some(chunk) = chunk else { return (self.guessed_window(at), self.size) };
        let stream = &self.streams[at];
        // A reader of neighbouring columns runs on through several chunks.
        let runs_on = stream.read_bytes.max(self.expected_bytes(at)) > length(chunk) + OVERSHOOT_BYTES;
        if runs_on {
            (self.guessed_window(at).max(length(chunk)), self.size)
        } else {
            // A request is up to half a window, so this takes the chunk in as few as may be.
            (2 * length(chunk), chunk.end)
        }
    }

    fn guessed_window(&self, at: usize) -> u64 {
        let run = self.streams[at].read_bytes;
        if run <= GLANCE_BYTES {
            return 0;
        }
        let unearned = UNEARNED_BYTES.max(UNEARNED_REQUESTS * self.streams[at].longest_read_bytes);
        let earned = run.saturating_sub(unearned) / 2;
        let expected = self.expected_bytes(at);
        let first = if expected == self.size { self.first_window_bytes } else { FIRST_WINDOW_BYTES };
        let hoped = expected.saturating_sub(run).min(run.saturating_mul(8).max(first));
        earned.max(hoped).max(if self.begins_tensor(at) { FEW_TENSORS_BYTES } else { 0 })
    }

    /// How long the stream is likely to get: column chunks, like tensors, resemble each other.
    fn expected_bytes(&self, at: usize) -> u64 {
        // Judged over all streams, because on a busy machine a request can be late enough to start its own.
        let front = self.streams.iter().map(|stream| stream.head).max().unwrap_or(0);
        let is_pass =
            self.streams.iter().any(|stream| stream.start == 0) && self.read_bytes() >= front / 4 * 3;
        if self.is_loading || is_pass && (self.streams[at].head == front || self.streams[at].start == 0) {
            return self.size;
        }
        if self.streams.len() == 1 {
            return 0;
        }
        let mut runs = [0; MAX_STREAMS];
        let others = self.streams.iter().enumerate().filter(|(other, _)| *other != at);
        runs.iter_mut().zip(others).for_each(|(run, (_, stream))| *run = stream.read_bytes);
        let runs = &mut runs[..self.streams.len() - 1];
        *runs.select_nth_unstable((runs.len() - 1) / 2).1
    }

    fn streams_reading_ahead(&self, at: usize) -> u64 {
        1 + self
            .streams
            .iter()
            .enumerate()
            .filter(|(other, stream)| *other != at && self.is_live(stream))
            .count() as u64
    }
}
