//! Cold reads by real Python libraries, which `formats.py` drives.

use std::ffi::OsStr;

use rig::{GIB, Rig};

use super::{Group, cold};
use crate::bare::Prototype;
use crate::bench::{Bench, DISTANT, LOOPBACK, TOUCHED_BYTES, Turn, finish, settle};
use crate::datasets::Dataset;
use crate::peers::Job;
use crate::row::Target::{AtMost, Speed, Time};
use crate::row::{PEERS, Row, S5CMD, WARMFS};

const PYARROW: &str = "pyarrow's S3 reader";
const COPY_FIRST: &str = "s5cmd and then the copy";
const BYTES: &str = "times its bytes";

pub const SAFETENSORS: Group = Group {
    rows: &[Row::extra(
        "safetensors",
        "1 GiB of `safetensors` by mmap, in name order, cold",
        &[Speed(1.0, &[COPY_FIRST]), Speed(2.0, PEERS)],
    )],
    run: safetensors,
};

pub const PARQUET: Group = Group {
    rows: &[Row::extra(
        "parquet",
        "2 of 20 columns of 1 GiB of Parquet, cold",
        &[Time(1.0, &[PYARROW]), AtMost(2.0, BYTES)],
    )],
    run: parquet,
};

pub const WEBDATASET: Group = Group {
    rows: &[Row::extra(
        "webdataset",
        "16 WebDataset shards of 64 MiB, 8 workers, cold",
        &[Speed(1.0, &[COPY_FIRST]), Speed(0.9, &[S5CMD])],
    )],
    run: webdataset,
};

fn python(machine: &Rig, args: &[&OsStr]) -> rig::Output {
    let mut command = machine.program(std::env::var_os("PYTHON").expect("scripts/bench.sh sets PYTHON"));
    command.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/benches/table/formats.py")).args(args);
    finish(command)
}

/// A format's data set, and the digest that reading it must give.
struct Format {
    dataset: Dataset,
    digest: String,
}

impl Format {
    fn prepare(bench: &Bench, name: &'static str) -> Self {
        let (machine, size) = (bench.machine(LOOPBACK), bench.scaled(GIB).to_string());
        let dataset = bench.made(name, |dir| {
            python(&machine, &["make".as_ref(), name.as_ref(), dir.as_ref(), size.as_ref()]);
        });
        let digest = format!("{name}.digest");
        bench.once(&digest, || {
            let local = python(&machine, &["read".as_ref(), name.as_ref(), dataset.local.as_ref()]);
            rig::write_file(bench.dir.join(&digest), local.json()["digest"].as_str().expect("a digest"));
        });
        bench.warm_store(&dataset);
        Self { digest: std::fs::read_to_string(bench.dir.join(digest)).expect("the digest"), dataset }
    }

    /// Python times itself, to leave its imports out.
    fn time_read(&self, machine: &Rig, place: impl AsRef<OsStr>) -> f64 {
        nix::unistd::sync();
        let touched = TOUCHED_BYTES.to_string();
        let args = ["read".as_ref(), self.dataset.name.as_ref(), place.as_ref(), touched.as_ref()];
        let report = python(machine, &args).json();
        assert_eq!(report["digest"], self.digest, "what was read");
        report["seconds"].as_f64().expect("seconds")
    }

    /// Downloads the files, and then reads the copy.
    fn measure_s5cmd(&self, bench: &Bench) {
        let machine = bench.machine(DISTANT);
        let (seconds, copy) = cold::download_to(bench, &machine, &self.dataset);
        bench.sheet.add(self.dataset.name, S5CMD, seconds);
        bench.sheet.add(self.dataset.name, COPY_FIRST, seconds + self.time_read(&machine, copy));
    }

    fn measure_prototypes(&self, bench: &Bench, prototypes: &[Prototype]) {
        for prototype in bench.prototypes(&[self.dataset.name], prototypes) {
            let machine = bench.machine(DISTANT);
            let mount = prototype.mount(bench, &machine, &self.dataset);
            bench.sheet.add(self.dataset.name, prototype.column(), self.time_read(&machine, mount.path()));
        }
    }

    /// Gives the bytes that warmfs fetched.
    fn measure_warmfs(&self, bench: &Bench) -> u64 {
        let machine = bench.machine(DISTANT);
        let mount = bench.mount(&machine, self.dataset.name, "");
        bench.record(self.dataset.name, self.time_read(&machine, mount.path()), &mount);
        settle(&machine);
        machine.proxy.bytes_down()
    }
}

fn safetensors(bench: &Bench) {
    let format = Format::prepare(bench, "safetensors");
    for turn in bench.turns() {
        match turn {
            Turn::Warmfs => _ = format.measure_warmfs(bench),
            Turn::Peer(peer) => {
                let (machine, job) = (bench.machine(DISTANT), Job::Read(&format.dataset));
                peer.prepare(bench, job);
                let mount = peer.mount(bench, &machine, job);
                bench.sheet.add("safetensors", peer.name(), format.time_read(&machine, &mount.path));
            }
            Turn::S5cmd => format.measure_s5cmd(bench),
        }
    }
    format.measure_prototypes(bench, &Prototype::SHOWN);
}

fn parquet(bench: &Bench) {
    let format = Format::prepare(bench, "parquet");
    let (mut own_bytes, mut direct_bytes) = (0, 0);
    for column in bench.in_turn(&[WARMFS, PYARROW]) {
        if column == WARMFS {
            own_bytes += format.measure_warmfs(bench);
        } else {
            let machine = bench.machine(DISTANT);
            bench.sheet.add("parquet", PYARROW, format.time_read(&machine, machine.url("parquet")));
            direct_bytes += machine.proxy.bytes_down();
        }
    }
    bench.sheet.add("parquet", BYTES, own_bytes as f64 / direct_bytes as f64);
}

fn webdataset(bench: &Bench) {
    let format = Format::prepare(bench, "webdataset");
    for turn in bench.turns() {
        match turn {
            Turn::Warmfs => _ = format.measure_warmfs(bench),
            Turn::S5cmd => format.measure_s5cmd(bench),
            Turn::Peer(_) => {}
        }
    }
    format.measure_prototypes(bench, &Prototype::FOR_LARGE_FILES);
}
