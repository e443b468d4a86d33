//! A simulated accelerator in the shape of MLPerf Storage's RetinaNet. This is no MLPerf result: that takes data of
//! five times the memory.

use std::path::Path;
use std::sync::mpsc::sync_channel;
use std::time::{Duration, Instant};

use rig::MIB;

use super::Group;
use super::scale::{PREFIX, serve};
use crate::bench::{Bench, DISTANT};
use crate::loads::{THREADS, read_through};
use crate::row::Row;
use crate::row::Target::AtLeast;

const FILE_BYTES: usize = 323_000;
const BATCH: usize = 24;
const STEPS: usize = 200;
const STEP: Duration = Duration::from_micros(47_550);
const FIRST: &str = "busy in the first epoch";
const SECOND: &str = "busy in the second";

pub const RETINANET: Group = Group {
    rows: &[Row::extra(
        "accelerator",
        "A simulated accelerator that takes 24 files of 323 KB every 48 ms",
        &[AtLeast(0.85, FIRST), AtLeast(0.98, SECOND)],
    )],
    run,
};

fn run(bench: &Bench) {
    let mut names: Vec<_> =
        (0..bench.scaled(STEPS) * BATCH).map(|number| format!("{number:08}.jpg")).collect();
    let machine = bench.machine(DISTANT);
    serve(&machine, &names.iter().map(|name| (name.clone(), FILE_BYTES)).collect::<Vec<_>>());
    let mount = bench.mount(&machine, PREFIX, "");
    for (seed, column) in (1..).zip([FIRST, SECOND]) {
        fastrand::Rng::with_seed(seed).shuffle(&mut names);
        bench.sheet.add("accelerator", column, busy_share(mount.path(), &names));
    }
    bench.sheet.add_memory("accelerator", &mount);
}

/// As PyTorch's loader does, the workers take whole batches in turn, and each runs two ahead. The wait for the first
/// batch doesn't count.
fn busy_share(dir: &Path, names: &[String]) -> f64 {
    std::thread::scope(|scope| {
        let start_worker = |worker| {
            let (loaded, batches) = sync_channel(1);
            scope.spawn(move || {
                let mut buffer = vec![0; MIB];
                for batch in names.chunks(BATCH).skip(worker).step_by(THREADS) {
                    let bytes = batch.iter().map(|name| read_through(&dir.join(name), &mut buffer));
                    loaded.send(bytes.sum::<usize>()).expect("the accelerator");
                }
            });
            batches
        };
        let workers: Vec<_> = (0..THREADS).map(start_worker).collect();
        let (mut began, mut busy) = (None, Duration::ZERO);
        for worker in workers.iter().cycle().take(names.len() / BATCH) {
            assert_eq!(worker.recv().expect("a batch"), BATCH * FILE_BYTES, "bytes of a batch");
            let step = Instant::now();
            began.get_or_insert(step);
            std::thread::sleep(STEP);
            busy += step.elapsed();
        }
        busy.div_duration_f64(began.expect("a step").elapsed())
    })
}
