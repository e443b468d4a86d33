//! From a dataset, the drives and a job's pace to what it needs and the options to use. No I/O.

use std::fmt;
use std::time::Duration;

use serde::Serialize;

use super::drive::Drive;
use super::source::Dataset;
use crate::config::{Options, Size};

/// Every need is stated with this much to spare.
const HEADROOM: f64 = 1.25;
/// Fewer small files than this arrive in moments anyway.
const WORTH_PACKING: u64 = 1000;
/// The cache's and the store's usual request for a large file.
const REQUEST_BYTES: u64 = 8 << 20;

pub struct Workload {
    /// How long one pass takes when storage keeps up.
    pub epoch_time: Option<Duration>,
    /// Jobs on this machine that each read the whole dataset.
    pub jobs: u32,
    /// `None` is many.
    pub epochs: Option<u32>,
}

#[derive(Serialize)]
pub(super) struct Advice {
    #[serde(flatten)]
    dataset: Dataset,
    needs: Vec<Need>,
    notes: Vec<String>,
    /// For `-o`, beside what names the store and the directories.
    options: String,
}

#[derive(Serialize)]
struct Need {
    name: &'static str,
    unit: Unit,
    needed: u64,
    measured: u64,
    met: bool,
}

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
enum Unit {
    Bytes,
    BytesPerSecond,
    PerSecond,
}

impl Need {
    fn new(name: &'static str, unit: Unit, bare: f64, measured: u64) -> Self {
        let needed = (bare * HEADROOM).ceil() as u64;
        Self { name, unit, needed, measured, met: measured >= needed }
    }
}

impl Advice {
    pub fn new(dataset: Dataset, drives: &[Drive], workload: &Workload, options: &Options) -> Self {
        let mut advice = Self { dataset, needs: Vec::new(), notes: Vec::new(), options: String::new() };
        let mut drives = drives.to_vec();
        drives.sort_by_key(|drive| drive.device);
        drives.dedup_by_key(|drive| drive.device);
        let single_pass = workload.epochs == Some(1) && workload.jobs == 1;

        let store_is_enough = workload.epoch_time.is_none_or(|epoch| advice.weigh_store(epoch));
        advice.options = if single_pass {
            advice.note("Each byte is read once, so a disk cache would only wear the drive.");
            "cache_dir=none".into()
        } else {
            if let Some(epoch) = workload.epoch_time {
                advice.weigh_drives(&drives, f64::from(workload.jobs) / epoch.as_secs_f64());
            }
            advice.size_cache(&drives, options, store_is_enough)
        };
        advice.consider_packs();
        if workload.epoch_time.is_none() {
            advice.note("Add --epoch-time and --jobs to see the bandwidth and IOPS that a job needs.");
        }
        if !single_pass && workload.epochs.is_none() {
            advice.note("For a single pass (--epochs 1), use cache_dir=none.");
        }
        advice
    }

    fn note(&mut self, note: impl Into<String>) {
        self.notes.push(note.into());
    }

    /// Adds the need, and says whether it is met.
    fn need(&mut self, name: &'static str, unit: Unit, bare: f64, measured: u64) -> bool {
        let need = Need::new(name, unit, bare, measured);
        let met = need.met;
        self.needs.push(need);
        met
    }

    /// In the first epoch each byte is fetched once, however many jobs read it.
    fn weigh_store(&mut self, epoch: Duration) -> bool {
        let Dataset { files, bytes, store_bytes_per_second, store_requests_per_second, packed, .. } =
            self.dataset;
        let rate = |amount: u64| amount as f64 / epoch.as_secs_f64();
        if packed && self.is_mostly_small() {
            self.note("The store's sample was of plain files. A mount reads the packs, which is far faster.");
            return true;
        }
        let requests = rate(files.max(bytes / REQUEST_BYTES));
        let enough = self.need("store_bandwidth", Unit::BytesPerSecond, rate(bytes), store_bytes_per_second)
            & self.need("store_requests", Unit::PerSecond, requests, store_requests_per_second);
        if !enough {
            self.note("The store can't keep up with an epoch that isn't cached.");
        }
        enough
    }

    fn weigh_drives(&mut self, drives: &[Drive], passes_per_second: f64) {
        let [bytes, files] =
            [self.dataset.bytes, self.dataset.files].map(|all| all as f64 * passes_per_second);
        let bandwidth = drives.iter().map(|drive| drive.read_bytes_per_second).sum();
        let reads = drives.iter().map(|drive| drive.reads_per_second).sum();
        if !(self.need("cache_bandwidth", Unit::BytesPerSecond, bytes, bandwidth)
            & self.need("cache_iops", Unit::PerSecond, files, reads))
        {
            self.note("Unless the dataset fits in RAM, the cache will be the limit: add a cache_dir on another SSD.");
        }
    }

    /// Returns the options to use.
    fn size_cache(&mut self, drives: &[Drive], options: &Options, store_is_enough: bool) -> String {
        let reserve = |drive: &Drive| (drive.total_bytes as f64 * (1.0 - options.cache_high)) as u64;
        let room = drives.iter().map(|drive| drive.free_bytes.saturating_sub(reserve(drive))).sum();
        // Eviction begins at the high watermark, so the data must fit below that.
        let bare = self.dataset.bytes as f64 / options.cache_high;
        if self.need("cache_size", Unit::Bytes, bare, room) {
            let size = format!("cache_size={}G", ((bare * HEADROOM) as u64).div_ceil(1 << 30).max(1));
            if store_is_enough {
                return size;
            }
            self.note("With prefetch=all, mount fills the cache before the job starts.");
            return size + ",prefetch=all";
        }
        let share = (100.0 * room as f64 / bare).min(100.0).floor();
        self.note(format!(
            "The cache has room for {share:.0}% of the dataset, with nothing to spare, and each epoch fetches the \
             rest again. Add a cache_dir, or a shared_cache for several machines."
        ));
        "cache_size=100%".into()
    }

    fn is_mostly_small(&self) -> bool {
        self.dataset.small_files >= WORTH_PACKING && self.dataset.small_files > self.dataset.files / 2
    }

    fn consider_packs(&mut self) {
        if !self.is_mostly_small() || self.dataset.packed {
            return;
        }
        let how = match self.dataset.has_manifest {
            true => "publish the next revision with --pack".into(),
            false => format!("warmfs seal --pack {} (which makes it write-once)", self.dataset.source),
        };
        self.note(format!("Most files are small. Packs fetch them in a few large requests: {how}."));
    }
}

impl fmt::Display for Advice {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Dataset { source, files, small_files, bytes, counted_all, .. } = &self.dataset;
        let at_least = if *counted_all { "" } else { "at least " };
        writeln!(f, "{source} holds {at_least}{files} files ({small_files} up to 1 MiB), {}", Size(*bytes))?;
        if !self.needs.is_empty() {
            let needed = format!("needed +{:.0}%", (HEADROOM - 1.0) * 100.0);
            writeln!(f, "  {:16} {needed:>14} {:>14}", "", "measured")?;
        }
        for need in &self.needs {
            let [needed, measured] = [need.needed, need.measured].map(|amount| match need.unit {
                Unit::Bytes => Size(amount).to_string(),
                Unit::BytesPerSecond => format!("{}/s", Size(amount)),
                Unit::PerSecond => format!("{amount}/s"),
            });
            let verdict = if need.met { "enough" } else { "SHORT" };
            writeln!(f, "  {:16} {needed:>14} {measured:>14}  {verdict}", need.name.replace('_', " "))?;
        }
        self.notes.iter().try_for_each(|note| writeln!(f, "  {note}"))?;
        writeln!(f, "  Options: -o {}", self.options)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GIB: u64 = 1 << 30;

    /// 100 GiB in a million files, read by two jobs in 1,000 s, from a store that gives 100 MiB/s.
    fn advice(free_bytes: u64, epochs: Option<u32>, jobs: u32) -> Advice {
        let dataset = Dataset {
            files: 1_000_000,
            small_files: 1_000_000,
            bytes: 100 * GIB,
            store_bytes_per_second: 100 << 20,
            store_requests_per_second: 2000,
            ..Dataset::default()
        };
        let speed = Drive { read_bytes_per_second: GIB, reads_per_second: 2000, ..Drive::default() };
        let drive = Drive { free_bytes, total_bytes: free_bytes, ..speed };
        let workload = Workload { epoch_time: Some(Duration::from_secs(1000)), jobs, epochs };
        Advice::new(dataset, &[drive, drive], &workload, &Options::for_test("/"))
    }

    #[test]
    fn needs_follow_pace_and_jobs() {
        let found = advice(200 * GIB, None, 2);
        let needs: Vec<_> =
            found.needs.iter().take(4).map(|need| (need.name, need.needed, need.met)).collect();
        let expected = [
            ("store_bandwidth", 128 << 20, false),
            ("store_requests", 1250, true),
            ("cache_bandwidth", 256 << 20, true),
            ("cache_iops", 2500, false),
        ];
        assert_eq!(needs, expected);
        assert_eq!(found.options, "cache_size=139G,prefetch=all");
        assert!(found.to_string().contains("seal --pack"));
    }

    #[test]
    fn a_dataset_too_large_gets_all_the_room() {
        let found = advice(50 * GIB, None, 1);
        assert_eq!(found.options, "cache_size=100%");
        assert!(found.to_string().contains("room for 40%"), "{found}");
    }

    #[test]
    fn only_a_single_pass_goes_without_a_disk_cache() {
        assert_eq!(advice(200 * GIB, Some(1), 1).options, "cache_dir=none");
        assert_ne!(advice(200 * GIB, Some(1), 2).options, "cache_dir=none");
    }
}
