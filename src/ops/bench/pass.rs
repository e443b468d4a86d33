//! One timed pass over a set of files, as a data loader makes it.

use std::fmt;
use std::fs::File;
use std::io::{self, Read};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::Context;
use serde::Serialize;
use tokio_util::sync::CancellationToken;

use crate::config::Size;

const READ_BYTES: usize = 1 << 20;
const PAGE_BYTES: usize = 4096;

/// One line of a report.
#[derive(Serialize)]
pub struct Step {
    pub name: &'static str,
    pub seconds: f64,
    pub files: u64,
    pub bytes: u64,
    /// Of every kind, to the store.
    pub requests: u64,
}

impl Step {
    pub fn new(name: &'static str, took: Duration, read: Tally, requests: u64) -> Self {
        Self { name, seconds: took.as_secs_f64(), files: read.files, bytes: read.bytes, requests }
    }

    pub fn table(steps: &[Self], f: &mut fmt::Formatter) -> fmt::Result {
        writeln!(f, "{:<10} {:>9} {:>10} {:>13} {:>9}", "", "seconds", "files/s", "bytes/s", "requests")?;
        for Self { name, seconds, files, bytes, requests } in steps {
            let rate = |amount: u64| (amount as f64 / seconds.max(1e-6)) as u64;
            let (files, bytes) = match files {
                0 => Default::default(),
                _ => (rate(*files).to_string(), Size(rate(*bytes)).to_string()),
            };
            writeln!(f, "{name:<10} {seconds:>9.3} {files:>10} {bytes:>13} {requests:>9}")?;
        }
        Ok(())
    }
}

/// What was read, whatever the order of the files.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Tally {
    pub files: u64,
    pub bytes: u64,
    checksum: u64,
}

impl std::iter::Sum for Tally {
    fn sum<I: Iterator<Item = Self>>(tallies: I) -> Self {
        tallies.fold(Self::default(), |sum, tally| Self {
            files: sum.files + tally.files,
            bytes: sum.bytes + tally.bytes,
            checksum: sum.checksum.wrapping_add(tally.checksum),
        })
    }
}

/// Makes the tally of one file.
pub struct FileTally(crc_fast::Digest);

impl FileTally {
    /// `number` is the file's place in its set, so that two files' bytes can't be swapped unnoticed.
    pub fn new(number: usize) -> Self {
        let algorithm = crc_fast::CrcAlgorithm::Crc32Iscsi;
        Self(crc_fast::Digest::new_with_init_state(algorithm, u64::from(!(number as u32))))
    }

    pub fn add(&mut self, bytes: &[u8]) {
        self.0.update(bytes);
    }

    pub fn finish(&self) -> Tally {
        Tally { files: 1, bytes: self.0.get_amount(), checksum: self.0.finalize() }
    }
}

/// Reads so many bytes of each path, on `readers` threads. Dropping the future stops them.
pub async fn read_files(files: &Arc<[(PathBuf, u64)]>, readers: usize) -> anyhow::Result<(Duration, Tally)> {
    let (next, stop) = (Arc::new(AtomicUsize::new(0)), CancellationToken::new());
    let _stop_on_drop = stop.clone().drop_guard();
    let began = Instant::now();
    let reader = |_| {
        let (files, next, stop) = (files.clone(), next.clone(), stop.clone());
        let thread = tokio::task::spawn_blocking(move || {
            // Some CPUs copy several times more slowly to a buffer that starts just past a page's start.
            let mut buffer = vec![0; READ_BYTES + PAGE_BYTES];
            let start = buffer.as_ptr().align_offset(PAGE_BYTES);
            let buffer = &mut buffer[start..][..READ_BYTES];
            let numbers = std::iter::repeat_with(|| next.fetch_add(1, Relaxed));
            let read = |number| {
                let (path, bytes) = files.get(number).filter(|_| !stop.is_cancelled())?;
                let tally =
                    File::open(path).and_then(|file| read_file(file.take(*bytes), number, buffer, &stop));
                Some(tally.with_context(|| format!("cannot read {}", path.display())))
            };
            numbers.map_while(read).sum::<anyhow::Result<Tally>>()
        });
        async { thread.await? }
    };
    let tallies = futures_util::future::try_join_all((0..readers).map(reader)).await?;
    Ok((began.elapsed(), tallies.into_iter().sum()))
}

fn read_file(
    mut file: impl Read,
    number: usize,
    buffer: &mut [u8],
    stop: &CancellationToken,
) -> io::Result<Tally> {
    let mut tally = FileTally::new(number);
    while let read @ 1.. = file.read(buffer)?
        && !stop.is_cancelled()
    {
        tally.add(&buffer[..read]);
    }
    Ok(tally.finish())
}
