//! Loads one mount for a long time while its store misbehaves. Run by `scripts/soak.sh`.
//!
//! A wrong byte, a failed call, a worker that stops advancing or a daemon that keeps growing is a panic.

mod loads;
mod series;

use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use loads::{Load, World};
use rig::{Action, Bucket, Gate, KIB, Kind, MIB, Process, Reply, Request, Rig, Rule, Signal};
use series::Series;

/// Both caches are smaller than the data.
const OPTIONS: &str = "rw,cache_size=192M,ram_cache=64M";
/// No fault lasts nearly as long.
const HANG: Duration = Duration::from_secs(120);

const LOADS: [(&str, Load); 10] = [
    ("small reads, in order", loads::read_small_in_order),
    ("small reads, shuffled", loads::read_small_at_random),
    ("large reads, in order", loads::stream_large),
    ("large reads, at random", loads::read_large_at_random),
    ("mapped reads", loads::map_large),
    ("saves of small shards", |world, round| loads::save(world, round, "small", 300 * KIB)),
    ("saves of large shards", |world, round| loads::save(world, round, "large", 20 * MIB)),
    ("prefetches", |world, _| loads::command(world, "prefetch")),
    ("evictions", |world, _| loads::command(world, "evict")),
    ("outages", loads::outage),
];

struct Worker {
    name: &'static str,
    thread: Option<JoinHandle<()>>,
    rounds: Arc<AtomicU64>,
    last_seen: (u64, Instant),
}

impl Worker {
    fn start(name: &'static str, load: Load, world: Arc<World>, end: Instant) -> Self {
        let rounds = Arc::new(AtomicU64::new(0));
        let counter = rounds.clone();
        let thread = thread::Builder::new().name(name.into()).spawn(move || {
            while Instant::now() < end {
                load(&world, counter.load(Ordering::Relaxed));
                counter.fetch_add(1, Ordering::Relaxed);
            }
        });
        Self { name, thread: Some(thread.expect("a thread")), rounds, last_seen: (0, Instant::now()) }
    }

    /// Whether it still runs. An error if it has failed or hangs.
    fn check(&mut self) -> Result<bool, String> {
        if let Some(thread) = self.thread.take_if(|thread| thread.is_finished()) {
            thread.join().map_err(|_| format!("{} failed", self.name))?;
        }
        let rounds = self.rounds.load(Ordering::Relaxed);
        if rounds > self.last_seen.0 {
            self.last_seen = (rounds, Instant::now());
        }
        if self.thread.is_some() && self.last_seen.1.elapsed() > HANG {
            return Err(format!("{} hang", self.name));
        }
        Ok(self.thread.is_some())
    }
}

fn inject_faults(rig: &Rig) -> [(&'static str, Rule); 4] {
    let is_get = |request: &Request| request.kind == Kind::Get;
    [
        ("503s", rig.proxy.every(41, |_| true, Reply::slow_down())),
        ("resets", rig.proxy.every(53, |_| true, Action::Reset)),
        ("cut bodies", rig.proxy.every(37, is_get, Action::CutBody(200 * KIB))),
        ("stalled bodies", rig.proxy.every(151, is_get, Action::StallBody(20 * KIB, Gate::closed()))),
    ]
}

/// Runs every load for `length`. Returns the daemon's memory and descriptors, second by second.
fn soak(world: &Arc<World>, length: Duration) -> [Series; 2] {
    let (end, daemon) = (Instant::now() + length, &world.mount.daemon);
    let mut workers = LOADS.map(|(name, load)| Worker::start(name, load, world.clone(), end));
    let (mut memory, mut descriptors) = (Series::new("heap, MiB", 16), Series::new("descriptors", 32));
    loop {
        thread::sleep(Duration::from_secs(1));
        assert!(daemon.is_running(), "the daemon died\n{}", daemon.log());
        let running: Result<Vec<_>, _> = workers.iter_mut().map(Worker::check).collect();
        if !running.unwrap_or_else(|failure| panic!("{failure}\n{}", daemon.log())).contains(&true) {
            break;
        }
        if Instant::now() < end {
            let open = std::fs::read_dir(format!("/proc/{}/fd", daemon.server_pid().expect("a server")))
                .expect("a live daemon");
            descriptors.push(open.count() as u64);
            memory.push(daemon.memory("RssAnon") / MIB as u64);
        }
    }
    for worker in &workers {
        println!("{:>9} {}", worker.last_seen.0, worker.name);
    }
    [memory, descriptors]
}

fn kill_a_blocked_reader(World { rig, mount, .. }: &World) {
    // Looked up and opened while the store lives, so that it is the read that blocks.
    let file = std::fs::File::open(mount.join(loads::UNREAD)).expect("the unread file");
    rig.proxy.set_down(true);
    let mut cat = rig.program("cat");
    cat.stdin(file);
    let reader = Process::spawn(cat);
    rig::wait_until("the reader to block", || mount.figure("read_waiting") > 0);
    let start = Instant::now();
    reader.signal(Signal::SIGKILL);
    assert_eq!(reader.wait_within(Duration::from_secs(10)).code, None);
    println!("A reader blocked on a dead store was killed in {:.0?}", start.elapsed());
    rig.proxy.set_down(false);
}

fn main() -> ExitCode {
    let args: Vec<_> = std::env::args().skip(1).collect();
    let (Some(binary), Some(Ok(minutes))) = (args.first(), args.get(1).map(|word| word.parse::<u64>()))
    else {
        eprintln!("Skipping the soak: scripts/soak.sh runs it");
        return ExitCode::SUCCESS;
    };
    let rig = Rig::new(binary, Bucket::fresh());
    rig.allow_hedging();
    rig.proxy.stop_logging();
    let world = Arc::new(World::new(&rig, OPTIONS));
    let faults = inject_faults(&rig);

    let series = soak(&world, Duration::from_secs(60 * minutes));
    for (name, rule) in &faults {
        println!("{:>9} {name}", rule.fired());
        assert!(rule.fired() > 0, "there were no {name}");
    }
    series.iter().for_each(|series| println!("{series}"));

    world.mount.sync().ok();
    world.check_bucket();
    kill_a_blocked_reader(&world);
    world.mount.unmount();
    if let Some(growing) = series.iter().find(|series| !series.is_flat()) {
        eprintln!("Not flat: {growing}");
        return ExitCode::FAILURE;
    }
    println!("Passed");
    ExitCode::SUCCESS
}
