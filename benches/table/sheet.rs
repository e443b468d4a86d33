//! The samples taken so far.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;

use rig::{MIB, Mount};

use crate::row::WARMFS;

/// What a daemon may use beyond `ram_cache`.
const OVERHEAD_MIB: u64 = 150;

/// In MiB.
#[derive(Clone, Copy, Default)]
pub struct Memory {
    /// The most that was ever resident, mapped files included.
    pub peak: u64,
    /// Anonymous memory at the end of the load.
    pub heap: u64,
    pub ram_cache: u64,
}

#[derive(Default)]
pub struct Sheet {
    /// While set, samples are those of this other warmfs: the earlier release, or one with `restart=off`.
    pub other: Cell<Option<&'static str>>,
    samples: RefCell<BTreeMap<(String, String), Vec<f64>>>,
    memory: RefCell<BTreeMap<String, Memory>>,
}

impl Sheet {
    pub fn is_for_other(&self) -> bool {
        self.other.get().is_some()
    }

    pub fn add(&self, row: &str, column: &str, value: f64) {
        let column = &match (self.other.get(), column) {
            (None, column) => column.to_owned(),
            (Some(other), WARMFS) => other.to_owned(),
            (Some(other), column) => format!("{other} {column}"),
        };
        eprintln!("    {row:<16} {column:<16} {value:.5}");
        self.samples.borrow_mut().entry((row.to_owned(), column.to_owned())).or_default().push(value);
    }

    /// For one measurement that several rows compare with.
    pub fn add_to_each(&self, rows: &[&str], column: &str, value: f64) {
        rows.iter().for_each(|row| self.add(row, column, value));
    }

    pub fn median(&self, row: &str, column: &str) -> Option<f64> {
        let mut samples = self.samples.borrow().get(&(row.to_owned(), column.to_owned()))?.clone();
        samples.sort_by(f64::total_cmp);
        Some(samples[(samples.len() - 1) / 2].midpoint(samples[samples.len() / 2]))
    }

    /// The lowest and the highest sample.
    pub fn spread(&self, row: &str, column: &str) -> Option<(f64, f64)> {
        let samples = self.samples.borrow().get(&(row.to_owned(), column.to_owned()))?.clone();
        Some((samples.iter().copied().reduce(f64::min)?, samples.into_iter().reduce(f64::max)?))
    }

    /// Notes the memory of the daemon that has just done a row's work. The largest figures are kept.
    pub fn add_memory(&self, row: &str, mount: &Mount) -> Memory {
        let mib = |bytes: u64| bytes.div_ceil(MIB as u64);
        // The RAM tier gets 3/8 of `ram_cache`.
        let ram_cache = mount.status()["cache"]["ram_limit_bytes"].as_u64().expect("its limit") / 3 * 8;
        let mut memory = self.memory.borrow_mut();
        let mut unrecorded = Memory::default();
        let most =
            if self.is_for_other() { &mut unrecorded } else { memory.entry(row.to_owned()).or_default() };
        most.peak = most.peak.max(mib(mount.daemon.memory("VmHWM")));
        most.heap = most.heap.max(mib(mount.daemon.memory("RssAnon")));
        most.ram_cache = mib(ram_cache);
        *most
    }

    pub fn memory(&self, row: &str) -> Option<Memory> {
        self.memory.borrow().get(row).copied()
    }

    /// The table's last line: the daemon that came closest to its bound.
    pub fn memory_markdown(&self) -> String {
        let memory = self.memory.borrow();
        let worst =
            memory.iter().max_by_key(|(_, used)| used.peak.cast_signed() - used.ram_cache.cast_signed());
        let Some((row, &Memory { peak, heap, ram_cache })) = worst else { return String::new() };
        let bound = ram_cache + OVERHEAD_MIB;
        let result = crate::row::verdict(peak <= bound);
        format!(
            "| `memory` | Daemon memory under the loads above; closest to its bound in `{row}` | {peak} MiB | \
             `ram_cache` {ram_cache} MiB | | at most {bound} MiB | {result} ||| {peak}/{heap} |\n"
        )
    }
}
