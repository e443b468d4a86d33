//! Many mounts on one origin, and an origin that pushes back.

use std::net::{Ipv4Addr, TcpStream};
use std::process::Command;

use rig::{Link, Process};

use super::{Group, cold};
use crate::bench::{Bench, DISTANT, finish, timed};
use crate::row::Target::{Speed, Time};
use crate::row::{Columns, Row, WARMFS};

const NO_TIER: &str = "no tier";
const FIXED: Columns = &["max_requests=24", "max_requests=32", "max_requests=48"];

pub const SHARING: Group = Group {
    rows: &[Row::main(
        "fleet-share",
        "8 mounts read one cold file of 256 MiB, origin at 50 MB/s in all",
        &[Speed(4.0, &[NO_TIER])],
    )],
    run: sharing,
};

pub const TIER_DOWN: Group = Group {
    rows: &[Row::main(
        "fleet-tier-down",
        "1 GiB file, cold, with the shared tier down",
        &[Time(1.1, &[NO_TIER])],
    )],
    run: tier_down,
};

pub const THROTTLED: Group = Group {
    rows: &[Row::main(
        "fleet-throttled",
        "`prefetch` of 5,000 small files from a 50 ms origin that answers 503 above 32 requests",
        &[Speed(0.9, FIXED)],
    )],
    run: throttled,
};

/// An empty Valkey, and the option that names it.
fn start_valkey() -> (Process, String) {
    let port = rig::free_port();
    let mut command = Command::new("valkey-server");
    command.args(["--bind", "127.0.0.1", "--port", &port.to_string(), "--save", ""]);
    command.args(["--maxmemory", "2gb", "--maxmemory-policy", "allkeys-lru"]);
    let valkey = Process::spawn(command);
    rig::wait_until("Valkey to listen", || TcpStream::connect((Ipv4Addr::LOCALHOST, port)).is_ok());
    (valkey, format!("shared_cache=valkey://127.0.0.1:{port}"))
}

fn sharing(bench: &Bench) {
    let dataset = bench.medium();
    let order = dataset.shuffled(1);
    for column in bench.beside_itself(&[WARMFS, NO_TIER]) {
        let (origin, (_valkey, tier)) =
            (bench.machine(Link { total_down: 50_000_000, ..DISTANT }), start_valkey());
        let options =
            format!("endpoint={},{}", origin.proxy.url(), if column == WARMFS { &tier } else { "" });
        let mounts: Vec<_> =
            (0..8).map(|_| bench.mount(&bench.machine(DISTANT), dataset.name, &options)).collect();
        cold::prepare(bench, &dataset, mounts.len());
        let (seconds, ()) = timed(|| {
            std::thread::scope(|scope| {
                for mount in &mounts {
                    scope.spawn(|| dataset.read(mount.path(), &order));
                }
            });
        });
        bench.sheet.add("fleet-share", column, seconds);
        mounts.iter().for_each(|mount| _ = bench.sheet.add_memory("fleet-share", mount));
    }
}

fn tier_down(bench: &Bench) {
    let (dataset, (valkey, tier)) = (bench.large(), start_valkey());
    valkey.kill();
    for (column, options) in bench.beside_itself(&[(WARMFS, tier.as_str()), (NO_TIER, "")]) {
        let (seconds, mount) = cold::warmfs(bench, &bench.machine(DISTANT), &dataset, options);
        bench.sheet.add("fleet-tier-down", column, seconds);
        bench.sheet.add_memory("fleet-tier-down", &mount);
    }
}

fn throttled(bench: &Bench) {
    let dataset = bench.few();
    for column in bench.beside_itself(&[&[WARMFS], FIXED].concat()) {
        // At 20 ms, two cores would limit the rate before 32 requests did.
        let machine = bench.machine(Link { latency_ms: 50, ..DISTANT });
        machine.proxy.throttle_above(32);
        let mount = bench.mount(&machine, dataset.name, if column == WARMFS { "" } else { column });
        let (seconds, _) = timed(|| finish(machine.command(["prefetch", &mount.arg("")])));
        assert!(machine.proxy.bytes_down() >= dataset.bytes() as u64, "prefetch left files out");
        bench.sheet.add("fleet-throttled", column, seconds);
        bench.sheet.add_memory("fleet-throttled", &mount);
    }
}
