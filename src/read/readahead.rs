//! The readahead policy for one file. It does no I/O: reads go in, byte ranges to fetch come out.
//!
//! - A stream is a run of reads that cover their span densely, in roughly rising order.
//! - A stream's window is at most half of what it has read, unless there is reason to expect more: the
//!   file is being read through from byte 0, or the file's other streams ran longer.

use std::ops::Range;

const MIB: u64 = 1 << 20;
const MAX_STREAMS: usize = 32;
/// One kernel readahead window can be this long without the program having asked for more than a page.
const GLANCE_BYTES: u64 = 128 << 10;
/// So much of a run earns no window. The kernel reads up to two requests past what a program asks for, and
/// with whole blocks that already costs a short run about as much again as it needs.
const UNEARNED_BYTES: u64 = 2 * MIB;
const UNEARNED_REQUESTS: u64 = 5;
/// Long enough that a request's latency is a small part of its time.
pub const MAX_REQUEST_BYTES: u64 = 8 * MIB;
/// Misses at separate places, and misses far behind the one before, that count as "all over the file".
const MANY_JUMPS: u64 = 4;
const MANY_PROBES: u64 = 16;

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
#[derive(Debug, Default, PartialEq)]
pub struct Advice {
    /// To fetch ahead, in requests of `request_bytes`.
    pub ahead: Range<u64>,
    pub request_bytes: u64,
    /// This read ended a stream over most of the file.
    pub read_through: bool,
}

#[derive(Debug)]
pub struct Readahead {
    size: u64,
    streams: Vec<Stream>,
    clock: u64,
    jumps: u64,
    probes: u64,
    last_miss: u64,
}

impl Readahead {
    pub fn new(size: u64) -> Self {
        Self { size, streams: Vec::new(), clock: 0, jumps: 0, probes: 0, last_miss: 0 }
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

        let window = self.window(at).min(limit_bytes / self.streams_reading_ahead(at));
        let request_bytes = (window / 16).clamp(MIB, MAX_REQUEST_BYTES);
        let stream = &mut self.streams[at];
        let (from, to) = (stream.ahead.max(stream.head), stream.head.saturating_add(window).min(self.size));
        // Topping up a full window by less than a request would turn it into many small requests.
        let is_due = to == self.size || from == stream.head || to.saturating_sub(from) >= request_bytes;
        if from >= to || !is_due {
            return Advice { read_through, ..Advice::default() };
        }
        stream.ahead = to;
        Advice { ahead: from..to, request_bytes, read_through }
    }

    /// Takes back the end of an advised range, which there was no memory for, so it is advised again.
    pub fn put_back(&mut self, rest: Range<u64>) {
        if let Some(stream) = self.streams.iter_mut().find(|stream| stream.ahead == rest.end) {
            stream.ahead = rest.start;
        }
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
        let is_all_over = is_time_to_ask && held_bytes() >= self.size / share;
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

    /// Whether a stream has yet to read some of `range`, counting requests that were overtaken.
    pub fn awaits(&self, range: Range<u64>) -> bool {
        let mut live = self.streams.iter().filter(|stream| self.is_live(stream));
        live.any(|stream| range.start < stream.ahead && range.end + stream.longest_read_bytes > stream.head)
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

    fn window(&self, at: usize) -> u64 {
        let run = self.streams[at].read_bytes;
        if run <= GLANCE_BYTES {
            return 0;
        }
        let unearned = UNEARNED_BYTES.max(UNEARNED_REQUESTS * self.streams[at].longest_read_bytes);
        let earned = run.saturating_sub(unearned) / 2;
        let hoped = self.expected_bytes(at).saturating_sub(run).min(run.saturating_mul(8).max(4 * MIB));
        earned.max(hoped)
    }

    /// How long the stream is likely to get: column chunks, like tensors, resemble each other.
    fn expected_bytes(&self, at: usize) -> u64 {
        // Judged over all streams, because on a busy machine a request can be late enough to start its own.
        let front = self.streams.iter().map(|stream| stream.head).max().unwrap_or(0);
        let read_bytes: u64 = self.streams.iter().map(|stream| stream.read_bytes).sum();
        let is_pass = self.streams.iter().any(|stream| stream.start == 0) && read_bytes >= front / 4 * 3;
        if is_pass && (self.streams[at].head == front || self.streams[at].start == 0) {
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

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    const REQUEST: u64 = 128 << 10;
    const LIMIT: u64 = 256 * MIB;

    /// A file whose blocks arrive at once, and what the policy made of the reads so far.
    struct Simulation {
        policy: Readahead,
        blocks: BTreeSet<u64>,
        misses: u64,
        widest: u64,
        fetched_rest: bool,
        read_through: u32,
    }

    impl Simulation {
        fn new(size: u64) -> Self {
            let (policy, blocks) = (Readahead::new(size), BTreeSet::new());
            Self { policy, blocks, misses: 0, widest: 0, fetched_rest: false, read_through: 0 }
        }

        fn request(&mut self, read: Range<u64>) {
            let advice = self.policy.on_read(read.clone(), LIMIT);
            assert!(advice.ahead.end <= self.policy.size);
            for block in read.start / MIB..read.end.div_ceil(MIB) {
                if self.blocks.insert(block) {
                    self.misses += 1;
                    let held_bytes = self.fetched();
                    self.fetched_rest |= self.policy.on_miss(read.start, || held_bytes);
                }
            }
            self.widest = self.widest.max(advice.ahead.end.saturating_sub(read.end));
            self.blocks.extend(advice.ahead.start / MIB..advice.ahead.end.div_ceil(MIB));
            self.read_through += u32::from(advice.read_through);
        }

        fn read(&mut self, range: Range<u64>) {
            for start in range.clone().step_by(REQUEST as usize) {
                self.request(start..range.end.min(start + REQUEST));
            }
        }

        fn fetched(&self) -> u64 {
            self.blocks.len() as u64 * MIB
        }
    }

    #[test]
    fn a_stream_from_the_start_widens_to_the_limit_within_40_mib() {
        let mut file = Simulation::new(1024 * MIB);
        file.read(0..40 * MIB);
        assert_eq!((file.misses, file.widest), (1, LIMIT));
        file.read(40 * MIB..1024 * MIB);
        assert_eq!((file.misses, file.read_through, file.fetched_rest), (1, 1, false));
    }

    #[test]
    fn requests_that_overtake_each_other_are_one_stream() {
        let mut random = fastrand::Rng::with_seed(1);
        for length in [REQUEST, MIB] {
            let mut file = Simulation::new(512 * MIB);
            let mut starts: Vec<u64> = (0..512 * MIB).step_by(length as usize).collect();
            starts.chunks_mut(3).for_each(|group| random.shuffle(group));
            starts.into_iter().for_each(|start| file.request(start..start + length));
            assert_eq!(file.policy.streams.len(), 1);
            assert!(file.misses <= 3 && file.widest >= LIMIT, "{} misses", file.misses);
        }
    }

    #[test]
    fn a_very_late_request_does_not_narrow_the_window() {
        let mut file = Simulation::new(1024 * MIB);
        file.read(0..MIB);
        file.read(MIB + REQUEST..4 * MIB);
        file.read(MIB..MIB + REQUEST);
        file.read(4 * MIB..40 * MIB);
        assert_eq!((file.policy.streams.len(), file.widest), (2, LIMIT));
    }

    #[test]
    fn a_header_and_a_tail_fetch_nothing_ahead() {
        let mut file = Simulation::new(100 * MIB);
        file.read(0..REQUEST);
        file.read(100 * MIB - (64 << 10)..100 * MIB);
        assert_eq!((file.fetched(), file.read_through), (2 * MIB, 0));
    }

    #[test]
    fn two_columns_of_twenty_fetch_at_most_twice_their_bytes() {
        for (column, groups) in [(3 * MIB / 2 + 999, 40), (5 * MIB + 7, 8), (40 * MIB, 1), (40 * MIB, 3)] {
            let size = 20 * column * groups;
            let mut file = Simulation::new(size);
            file.read(size - (64 << 10)..size);
            for first in (0..groups).flat_map(|group| [20 * group, 20 * group + 11]) {
                file.read(first * column..(first + 1) * column);
            }
            assert!(!file.fetched_rest);
            assert!(file.fetched() <= 2 * size / 10, "{} of {size}", file.fetched());
        }
    }

    #[test]
    fn interleaved_streams_each_get_a_window_and_share_the_limit() {
        let mut file = Simulation::new(8 << 30);
        for step in (0..200 * MIB).step_by(REQUEST as usize) {
            (0..8).for_each(|worker| file.read((worker << 30) + step..(worker << 30) + step + REQUEST));
        }
        assert!(file.misses <= 8 * 4, "{} misses", file.misses);
        assert!(file.widest <= LIMIT / 8);
    }

    #[test]
    fn strided_reads_are_no_stream() {
        let mut file = Simulation::new(1024 * MIB);
        (0..50).for_each(|step| file.read(step * 4 * MIB..step * 4 * MIB + 4096));
        assert_eq!(file.fetched(), 50 * MIB);
    }

    #[test]
    fn lookups_all_over_a_file_fetch_the_rest_but_a_few_do_not() {
        let mut random = fastrand::Rng::with_seed(2);
        let mut file = Simulation::new(1024 * MIB);
        for lookups in 0..120 {
            let start = random.u64(0..1023 * MIB);
            file.read(start..start + 4096);
            assert!(lookups > 20 || !file.fetched_rest);
        }
        assert!(file.fetched_rest);
    }

    #[test]
    fn tensors_in_name_order_fetch_the_rest() {
        let mut file = Simulation::new(1000 * MIB);
        for tensor in (0..35).map(|step| step * 37 % 100) {
            file.read(tensor * 10 * MIB..(tensor + 1) * 10 * MIB);
        }
        assert!(file.fetched_rest);
    }

    #[test]
    fn what_is_put_back_is_advised_again() {
        let mut policy = Readahead::new(1024 * MIB);
        let ahead = policy.on_read(0..MIB, LIMIT).ahead;
        policy.put_back(3 * MIB..ahead.end);
        assert_eq!(policy.on_read(MIB..2 * MIB, LIMIT).ahead.start, 3 * MIB);
    }
}
