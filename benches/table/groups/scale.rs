//! Ten times the files, and ten times the bytes.
//!
//! The proxy itself serves these objects, so that the rows show how warmfs scales and not how MinIO does.

use std::path::PathBuf;

use memmap2::MmapOptions;
use rig::{GIB, Kind, Reply, Rig};

use super::{Group, cold};
use crate::bench::{Bench, DISTANT, settle};
use crate::datasets::{Dataset, small_file};
use crate::row::Target::Time;
use crate::row::{Row, WARMFS};

const TENTH: &str = "ten times a tenth";
pub const PREFIX: &str = "served";

pub const FILES: Group = Group {
    rows: &[
        Row::extra("many-cold", "200,000 small files, cold", &[Time(1.3, &[TENTH])]),
        Row::extra("many-warm", "The same, warm", &[Time(1.3, &[TENTH])]),
    ],
    run: |bench| {
        let files = |factor| (0..bench.scaled(20_000) * factor).map(|index| small_file(index, 200)).collect();
        compare(bench, ["many-cold", "many-warm"], files);
    },
};

pub const BYTES: Group = Group {
    rows: &[
        Row::extra("huge-cold", "10 GiB file, sequential, cold", &[Time(1.3, &[TENTH])]),
        Row::extra("huge-warm", "The same, warm", &[Time(1.3, &[TENTH])]),
    ],
    run: |bench| {
        compare(bench, ["huge-cold", "huge-warm"], |factor| {
            vec![("weights.bin".into(), bench.scaled(GIB) * factor)]
        });
    },
};

/// Has the machine's proxy answer for these sorted files, which hold zeros.
pub fn serve(machine: &Rig, files: &[(String, usize)]) {
    let objects: Vec<_> = files.iter().map(|(path, size)| (format!("{PREFIX}/{path}"), *size)).collect();
    let largest = files.iter().map(|(_, size)| *size).max().unwrap_or(0);
    // Pages that are never written take no memory.
    let zeros = MmapOptions::new().len(largest).no_reserve_swap().map_anon().expect("a mapping");
    machine.proxy.rule(move |request| {
        let reply = match (request.kind, objects.binary_search_by(|(key, _)| key.cmp(&request.key))) {
            (Kind::List, _) => {
                Reply::listing(request, objects.len(), |i| (objects[i].0.clone(), objects[i].1 as u64))
            }
            (Kind::Get, Ok(index)) => Reply::object(request, &zeros[..objects[index].1]),
            _ => return rig::Action::Pass,
        };
        reply.into()
    });
}

fn compare(bench: &Bench, [cold_row, warm_row]: [&str; 2], files: impl Fn(usize) -> Vec<(String, usize)>) {
    for (column, factor) in bench.beside_itself(&[(WARMFS, 10), (TENTH, 1)]) {
        let dataset = Dataset { name: PREFIX, local: PathBuf::new(), files: files(factor) };
        let (machine, to_ten) = (bench.machine(DISTANT), 10.0 / factor as f64);
        serve(&machine, &dataset.files);
        let (seconds, mount) = cold::warmfs(bench, &machine, &dataset, "");
        bench.sheet.add(cold_row, column, seconds * to_ten);
        bench.sheet.add_memory(cold_row, &mount);
        if bench.wants(&[warm_row]) {
            settle(&machine);
            dataset.time_pass(mount.path());
            for _ in 0..3 {
                bench.sheet.add(warm_row, column, dataset.time_pass(mount.path()) * to_ten);
            }
            bench.sheet.add_memory(warm_row, &mount);
        }
    }
}
