//! A store that is sometimes very slow.

use std::time::{Duration, Instant};

use rig::{Action, Kind};

use super::Group;
use crate::bench::{Bench, DISTANT, settle};
use crate::loads;
use crate::row::Target::Time;
use crate::row::{Row, WARMFS};

const UNHEDGED: &str = "no hedging";
const STALL: Duration = Duration::from_secs(2);

pub const HEDGING: Group = Group {
    rows: &[Row::extra(
        "stragglers",
        "p99 of 5,000 cold reads when 1% of GETs stall for 2 s",
        &[Time(0.2, &[UNHEDGED])],
    )],
    run: hedging,
};

fn hedging(bench: &Bench) {
    let dataset = bench.few();
    for column in bench.beside_itself(&[WARMFS, UNHEDGED]) {
        let machine = if column == WARMFS { bench.machine(DISTANT) } else { bench.unhedged_machine(DISTANT) };
        // Prefetching would hide the stalls from the reads.
        let mount = bench.mount(&machine, dataset.name, "prefetch=off");
        settle(&machine);
        machine.proxy.every(100, |request| request.kind == Kind::Get, Action::Delay(STALL));
        let mut times = loads::in_parallel(&dataset.files, |(name, size), buffer| {
            let start = Instant::now();
            assert_eq!(loads::read_through(&mount.join(name), buffer), *size, "bytes of {name}");
            start.elapsed()
        });
        times.sort();
        // The quickest of the slowest hundredth.
        let p99 = times[times.len() - (times.len() / 100).max(1)];
        bench.sheet.add("stragglers", column, p99.as_secs_f64());
        bench.sheet.add_memory("stragglers", &mount);
    }
}
