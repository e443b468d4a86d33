use std::collections::BTreeSet;

use super::*;
use crate::read::content::cut;

const REQUEST: u64 = 128 << 10;
const LIMIT: u64 = 256 * MIB;

/// A file whose blocks arrive at once, and what the policy made of the reads so far.
struct Simulation {
    policy: Readahead,
    blocks: BTreeSet<u64>,
    requests: usize,
    misses: u64,
    widest: u64,
    fetched_rest: bool,
    read_through: u32,
}

impl Simulation {
    fn new(size: u64) -> Self {
        Self::of(Format::Other, size)
    }

    fn of(format: Format, size: u64) -> Self {
        let (policy, blocks) = (Readahead::new(size, format, LIMIT), BTreeSet::new());
        Self { policy, blocks, requests: 0, misses: 0, widest: 0, fetched_rest: false, read_through: 0 }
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
        self.requests += cut(advice.ahead.clone(), advice.request_bytes).count();
        self.widest = self.widest.max(advice.ahead.end.saturating_sub(read.end));
        self.blocks.extend(advice.ahead.start / MIB..advice.ahead.end.div_ceil(MIB));
        self.fetched_rest |= advice.wants_rest && !advice.read_through;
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
fn a_few_tensors_fetch_the_rest_of_a_file_of_weights_but_a_look_at_it_does_not() {
    let mut file = Simulation::of(Format::Weights, 10_000 * MIB);
    (0..8).for_each(|bias| file.read(bias * 900 * MIB..bias * 900 * MIB + 4096));
    assert!(!file.fetched_rest);
    (1..=2).for_each(|tensor| file.read(tensor * 400 * MIB..(tensor * 400 + 10) * MIB));
    assert!(file.fetched_rest);
}

#[test]
fn a_second_tensor_fetches_the_rest_even_if_it_was_read_ahead_and_one_alone_does_not() {
    let mut file = Simulation::of(Format::Weights, 6000 * MIB);
    file.read(0..4096);
    file.read(3000 * MIB..3500 * MIB);
    assert!(!file.fetched_rest);

    let mut file = Simulation::of(Format::Weights, 6000 * MIB);
    file.read(0..32 * MIB);
    file.read(160 * MIB..176 * MIB);
    assert_eq!((file.misses, file.fetched_rest), (1, true));
}

#[test]
fn a_first_tensor_is_asked_for_at_once_and_a_bias_fetches_nothing_ahead() {
    let mut file = Simulation::of(Format::Weights, 6000 * MIB);
    file.read(1000 * MIB..1000 * MIB + 2 * REQUEST);
    assert_eq!(file.fetched(), MIB);
    file.read(3000 * MIB..3001 * MIB);
    assert!(file.fetched() >= 10 * MIB && file.requests >= 8, "{} requests", file.requests);
    file.read(3001 * MIB..3008 * MIB);
    assert!(file.misses == 2 && file.fetched() <= 18 * MIB && !file.fetched_rest);
}

#[test]
fn a_known_chunk_is_fetched_at_its_first_read_and_nothing_past_it() {
    let column = 40 * MIB + 12_345;
    let chunk = |at: u64| 4 + at * column..4 + (at + 1) * column;
    let mut file = Simulation::of(Format::Parquet, 20 * column + MIB);
    file.policy.expect_chunks((0..20).rev().map(chunk).collect());
    for Range { start, end } in [chunk(3), chunk(14)] {
        file.read(start - start % 4096..end);
    }
    assert_eq!((file.misses, file.fetched()), (2, 2 * 41 * MIB));

    file.read(chunk(5).start..chunk(10).end);
    assert!(file.misses <= 2 + 5, "{} misses", file.misses);
}

#[test]
fn chunks_that_cannot_be_true_are_dropped() {
    let mut policy = Readahead::new(100 * MIB, Format::Parquet, LIMIT);
    policy.expect_chunks(vec![0..10 * MIB, MIB..5 * MIB, 90 * MIB..u64::MAX, 20 * MIB..30 * MIB]);
    assert_eq!(policy.chunks, [0..10 * MIB, 20 * MIB..30 * MIB]);
}

#[test]
fn a_short_pass_takes_few_requests() {
    let mut file = Simulation::new(64 * MIB);
    file.read(0..64 * MIB);
    assert!(file.requests <= 16, "{} requests", file.requests);
}
