//! Small files that lie in an archive.

use std::fs::File;
use std::io::BufWriter;
use std::process::Command;

use super::{Group, cold};
use crate::bench::{Bench, DISTANT, LOOPBACK, finish, timed};
use crate::datasets::{Dataset, small_file};
use crate::row::Target::{AtMost, Speed};
use crate::row::{Row, S5CMD, WARMFS};

const PLAIN: &str = "plain files on a mount";
const BYTES: &str = "bytes a member";
const HEAP: &str = "MiB of heap";

pub const MEMBERS: Group = Group {
    rows: &[
        Row::extra("zip-cold", "20,000 small files in a zip, shuffled, cold", &[Speed(6.0, &[S5CMD])]),
        Row::extra("zip-warm", "The same, warm", &[Speed(1.0, &[PLAIN])]),
        Row::extra(
            "tar-cold",
            "The same in a tar that was sealed with its index, cold",
            &[Speed(6.0, &[S5CMD])],
        ),
        Row::extra("tar-warm", "The same, warm", &[Speed(1.0, &[PLAIN])]),
    ],
    run: members,
};

pub const INDEX: Group = Group {
    rows: &[Row::extra(
        "tar-index",
        "The index of a tar of a million members",
        &[AtMost(100.0, BYTES), AtMost(200.0, HEAP)],
    )],
    run: index,
};

/// A revision that has the small files as `small.tar` and `small.zip`.
fn archived(bench: &Bench) -> Dataset {
    let small = bench.small();
    let dataset = bench.made("archives", |dir| {
        for (program, flags, name) in [("tar", "-cf", "small.tar"), ("zip", "-qr", "small.zip")] {
            let mut pack = Command::new(program);
            pack.arg(flags).arg(dir.join(name)).arg(".").current_dir(&small.local);
            finish(pack);
        }
    });
    let machine = bench.machine(LOOPBACK);
    bench.once("archives-sealed", || {
        _ = finish(machine.command_with(["seal", &machine.url(dataset.name)], "archives=*.tar"))
    });
    dataset
}

fn members(bench: &Bench) {
    let (small, archives, near) = (bench.small(), archived(bench), bench.machine(LOOPBACK));
    if !bench.args.skips("s5cmd") {
        bench.sheet.add_to_each(&["zip-cold", "tar-cold"], S5CMD, cold::download(bench, &small));
    }
    let (plain, order) = (bench.mount(&near, bench.packed().name, ""), small.shuffled(1));
    for kind in bench.in_turn(&["zip", "tar"]) {
        let (machine, name) = (bench.machine(DISTANT), format!("small.{kind}"));
        bench.warm_store(&archives);
        let (seconds, mount) = timed(|| {
            let mount = bench.mount(&machine, archives.name, "archives=*.tar:*.zip");
            small.read(&mount.join(&name), &order);
            mount
        });
        bench.record(&format!("{kind}-cold"), seconds, &mount);
        let columns = [(PLAIN, plain.path()), (WARMFS, &mount.join(&name))];
        bench.sample(&format!("{kind}-warm"), &columns, |dir| small.time_pass(dir));
    }
}

fn index(bench: &Bench) {
    let (count, path) = (bench.scaled(1_000_000), bench.dir.join("million.tar"));
    bench.once("million", || {
        let mut archive = tar::Builder::new(BufWriter::new(File::create(&path).expect("a tar")));
        for (name, _) in (0..count).map(|number| small_file(number, 1000)) {
            let mut header = tar::Header::new_gnu();
            header.set_size(0);
            archive.append_data(&mut header, name, std::io::empty()).expect("a member");
        }
        archive.finish().expect("a whole tar");
    });
    let machine = bench.machine(LOOPBACK);
    let mount = bench.mount_source(&machine, [format!("file://{}", path.display())], "");
    // The buffers through which the archive was read are given back within two seconds.
    std::thread::sleep(std::time::Duration::from_secs(3));
    let index = mount.status()["mounts"][0]["index"].take();
    assert_eq!(index["files"], count);
    bench.sheet.add("tar-index", BYTES, index["index_bytes"].as_f64().expect("a size") / count as f64);
    bench.sheet.add("tar-index", HEAP, (mount.daemon.memory("RssAnon") >> 20) as f64);
    bench.sheet.add_memory("tar-index", &mount);
}
