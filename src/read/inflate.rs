//! Reading a deflated member of a zip at any offset.
//!
//! Deflate can only be read forwards, so the inflater's state is kept at marks along the way, and where the last few
//! reads ended. It does no I/O.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use crc_fast::{CrcAlgorithm, Digest};
use miniz_oxide::inflate::stream::{InflateState, inflate};
use miniz_oxide::{DataFormat, MZError, MZFlush, MZStatus};

/// Each takes 43 KiB.
const MOST_MARKS: u64 = 64;
const LEAST_SPAN_BYTES: u64 = 4 << 20;
/// The kernel's requests overtake each other by a few.
const RECENT: usize = 8;
const STEP_BYTES: u64 = 64 << 10;

#[derive(Clone)]
pub struct Inflater {
    state: Box<InflateState>,
    /// Of the member's deflated bytes.
    pub taken: u64,
    pub given: u64,
    crc: Digest,
}

impl Inflater {
    fn new() -> Self {
        Self {
            state: InflateState::new_boxed(DataFormat::Raw),
            taken: 0,
            given: 0,
            crc: Digest::new(CrcAlgorithm::Crc32IsoHdlc),
        }
    }

    pub fn crc(&self) -> u32 {
        self.crc.finalize() as u32
    }
}

pub struct Marks {
    span_bytes: u64,
    marks: BTreeMap<u64, Inflater>,
    recent: VecDeque<Inflater>,
}

impl Marks {
    pub fn new(size: u64) -> Self {
        let span_bytes = (size / MOST_MARKS).max(LEAST_SPAN_BYTES);
        Self { span_bytes, marks: BTreeMap::new(), recent: VecDeque::new() }
    }

    /// The inflater that is nearest before `offset`.
    pub fn before(&self, offset: u64) -> Inflater {
        let known =
            self.marks.range(..=offset).next_back().map(|(_, mark)| mark).into_iter().chain(&self.recent);
        known.filter(|it| it.given <= offset).max_by_key(|it| it.given).cloned().unwrap_or_else(Inflater::new)
    }

    pub fn keep(&mut self, inflater: Inflater) {
        self.recent.truncate(RECENT - 1);
        self.recent.push_front(inflater);
    }

    /// Inflates `input`, which begins at `inflater.taken`, until it is used up or `wanted` has been added to `output`.
    pub fn advance(
        &mut self,
        inflater: &mut Inflater,
        mut input: &[u8],
        wanted: &Range<u64>,
        output: &mut Vec<u8>,
    ) -> Result<(), &'static str> {
        let (mut step, began) =
            (vec![0; STEP_BYTES.min(wanted.end - inflater.given) as usize], (inflater.taken, inflater.given));
        while inflater.given < wanted.end {
            let (at, is_wanted) = (inflater.given, inflater.given >= wanted.start);
            let stop = (at - at % self.span_bytes + self.span_bytes).min(if is_wanted {
                wanted.end
            } else {
                wanted.start
            });
            let space = &mut step[..STEP_BYTES.min(stop - at) as usize];
            let done = inflate(&mut inflater.state, input, space, MZFlush::None);
            let bytes = &space[..done.bytes_written];
            input = &input[done.bytes_consumed..];
            inflater.taken += done.bytes_consumed as u64;
            inflater.given += bytes.len() as u64;
            inflater.crc.update(bytes);
            output.extend_from_slice(if is_wanted { bytes } else { &[] });
            if !bytes.is_empty() && inflater.given.is_multiple_of(self.span_bytes) {
                self.marks.insert(inflater.given, inflater.clone());
            }
            match done.status {
                Ok(MZStatus::Ok | MZStatus::StreamEnd) | Err(MZError::Buf)
                    if bytes.is_empty() && done.bytes_consumed == 0 =>
                {
                    break;
                }
                Ok(MZStatus::Ok | MZStatus::StreamEnd) | Err(MZError::Buf) => {}
                _ => return Err("its compressed bytes are damaged"),
            }
        }
        if (inflater.taken, inflater.given) == began {
            Err("it is shorter than its stated size")
        } else {
            Ok(())
        }
    }
}
