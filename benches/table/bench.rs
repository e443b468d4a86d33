//! What every group uses: the store, fresh machines, turns and the clock.

use std::cell::Cell;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use rig::{Bucket, Link, Mount, Output, Process, Rig, Server};

use crate::Args;
use crate::bare::Prototype;
use crate::datasets::Dataset;
use crate::loads::PAGE;
use crate::peers::Peer;
use crate::row::{BASELINE, LOCAL, RESTART_OFF, WARMFS};
use crate::sheet::Sheet;

const BUCKET: &str = "bench";
/// Where everything that a run writes goes.
const OUTPUT: &str = "out";
/// See [`touch_free_memory`].
pub const TOUCHED_BYTES: usize = 4 << 30;

pub const LOOPBACK: Link =
    Link { latency_ms: 0, connection_down: 0, connection_up: 0, total_down: 0, total_up: 0 };
/// The store of most rows.
pub const DISTANT: Link =
    Link { latency_ms: 20, connection_down: 80_000_000, connection_up: 80_000_000, ..LOOPBACK };

/// Whose turn it is to be measured.
#[derive(Clone, Copy, PartialEq)]
pub enum Turn {
    Warmfs,
    S5cmd,
    Peer(Peer),
}

pub struct Bench {
    pub args: Args,
    pub sheet: Sheet,
    pub bucket: Bucket,
    /// Outlives the run.
    pub dir: PathBuf,
    pub peers: Vec<Peer>,
    server: Server,
    outputs: Cell<usize>,
    pub round: Cell<u16>,
}

/// The seconds that `work` takes, and its result. Earlier writes reach the disk first.
pub fn timed<T>(work: impl FnOnce() -> T) -> (f64, T) {
    nix::unistd::sync();
    let start = Instant::now();
    let result = work();
    (start.elapsed().as_secs_f64(), result)
}

/// A virtual machine's host takes back pages that stay free, and their next use then costs several times as much.
/// That would fall on whichever column follows a pause, so each load that fills gigabytes is preceded by this.
pub fn touch_free_memory() {
    touch_memory_for(0);
}

/// The same for a load that may fill more.
pub fn touch_memory_for(bytes: usize) {
    let available = field("/proc/meminfo", "MemAvailable").trim_end_matches(" kB").parse::<usize>();
    let bytes = bytes.max(TOUCHED_BYTES).min(available.expect("the available memory") * 1024 / 10 * 9);
    let memory = memmap2::MmapMut::map_anon(bytes).expect("memory");
    _ = memory.advise(memmap2::Advice::HugePage);
    memory.advise(memmap2::Advice::PopulateWrite).expect("touching memory");
}

/// Runs `fill` while the next `bytes` of free memory are single pages, as on a machine that has been up for long. The
/// kernel caches a mount's files page by page, and reads neighbouring pages twice as fast as scattered ones. Without
/// this, what the last column freed decides which a mount gets.
pub fn on_scattered_pages<T>(bytes: usize, fill: impl FnOnce() -> T) -> T {
    let memory = memmap2::MmapMut::map_anon(2 * bytes).expect("memory");
    _ = memory.advise(memmap2::Advice::NoHugePage);
    memory.advise(memmap2::Advice::PopulateWrite).expect("touching memory");
    for page in (0..2 * bytes).step_by(2 * PAGE) {
        // SAFETY: nothing refers to the mapping's bytes.
        unsafe { memory.unchecked_advise_range(memmap2::UncheckedAdvice::DontNeed, page, PAGE) }
            .expect("freeing a page");
    }
    fill()
}

/// The value of a `name: value` line in a file of `/proc`.
fn field(path: &str, name: &str) -> String {
    let value = |line: &str| Some(line.strip_prefix(name)?.split_once(':')?.1.trim().to_owned());
    std::fs::read_to_string(path).unwrap_or_default().lines().find_map(value).unwrap_or_default()
}

/// Runs a command that may take minutes, and must succeed.
pub fn finish(command: Command) -> Output {
    Process::spawn(command).wait_within(Duration::from_secs(3600)).ok()
}

/// Returns when the store has been left alone for a moment.
pub fn settle(machine: &Rig) {
    let mut requests = None;
    while requests.replace(machine.proxy.total()) != requests || machine.proxy.in_flight() > 0 {
        std::thread::sleep(Duration::from_millis(200));
    }
}

/// Empties the page, dentry and inode caches of the whole machine.
pub fn drop_kernel_caches() {
    nix::unistd::sync();
    std::fs::write("/proc/sys/vm/drop_caches", "3").expect("dropping the kernel's caches, which needs root");
}

/// Runs s5cmd through a machine's proxy.
pub fn s5cmd(machine: &Rig, from: &str, to: &str) {
    finish(s5cmd_command(machine, from, to));
}

pub fn s5cmd_command(machine: &Rig, from: &str, to: &str) -> Command {
    let mut command = machine.program("s5cmd");
    command.args(["--endpoint-url", &machine.proxy.url(), "--log", "error"]);
    command.args(["cp", "--concurrency", "16", "--part-size", "16", from, to]);
    command
}

/// Removing outputs while the server is down is far quicker than one DELETE for each.
fn remove_outputs(dir: &Path) {
    for path in [format!("{BUCKET}/{OUTPUT}"), ".minio.sys/multipart".to_owned()] {
        let _ = std::fs::remove_dir_all(dir.join("store/data").join(path));
    }
}

impl Bench {
    pub fn start(dir: PathBuf, peers: Vec<Peer>, args: Args) -> Self {
        remove_outputs(&dir);
        std::fs::create_dir_all(dir.join("store")).expect("the store's directory");
        let server = Server::start("minio", &dir.join("store"));
        let bucket = Bucket::named(&server.endpoint, BUCKET);
        Self {
            args,
            sheet: Sheet::default(),
            bucket,
            dir,
            peers,
            server,
            outputs: Cell::new(0),
            round: Cell::new(0),
        }
    }

    /// The machine and settings, for the head of the table.
    pub fn describe(&self) -> String {
        let read = |path| std::fs::read_to_string(path).unwrap_or_default();
        let Args { rounds, short_rounds, peer_rounds, shrink, options, .. } = &self.args;
        let mut facts = vec![
            format!("{} cores", std::thread::available_parallelism().map_or(1, usize::from)),
            field("/proc/cpuinfo", "model name"),
            format!("{} of memory", field("/proc/meminfo", "MemTotal")),
            format!("Linux {}", read("/proc/sys/kernel/osrelease").trim()),
            format!("rounds: {rounds}"),
        ];
        facts.extend(short_rounds.map(|rounds| format!("short rows' rounds: {rounds}")));
        facts.extend(peer_rounds.map(|rounds| format!("peers' rounds: {rounds}")));
        facts.extend((*shrink > 1).then(|| format!("counts and sizes divided by {shrink}")));
        facts.extend((!options.is_empty()).then(|| format!("options: `{options}`")));
        facts.join(", ") + "."
    }

    /// A count or size under `--shrink`.
    pub fn scaled(&self, full: usize) -> usize {
        full / usize::from(self.args.shrink)
    }

    /// Whether any of these rows is to be run.
    pub fn wants(&self, names: &[&str]) -> bool {
        let row = |name| crate::groups::ALL.iter().flat_map(|group| group.rows).find(|row| row.name == name);
        names.iter().any(|&name| self.args.picks(row(name).expect("a row's name")))
    }

    /// The binary whose turn it is.
    pub fn binary(&self) -> &Path {
        self.args
            .baseline
            .as_ref()
            .filter(|_| self.sheet.other.get() == Some(BASELINE))
            .unwrap_or(&self.args.warmfs)
    }

    /// `columns`, starting one further on in each round.
    pub fn in_turn<T: Copy>(&self, columns: &[T]) -> Vec<T> {
        columns.iter().cycle().skip(self.round.get().into()).take(columns.len()).copied().collect()
    }

    /// The same for warmfs, which comes first, and columns that compare it with itself. The baseline needs none of those.
    pub fn beside_itself<T: Copy>(&self, columns: &[T]) -> Vec<T> {
        self.in_turn(if self.sheet.is_for_other() { &columns[..1] } else { columns })
    }

    /// This round's turns of warmfs, s5cmd and the peers, less those that the arguments leave out.
    pub fn turns(&self) -> Vec<Turn> {
        let mut columns = vec![Turn::Warmfs];
        if !self.sheet.is_for_other() {
            columns.extend((!self.args.skips("s5cmd")).then_some(Turn::S5cmd));
            let has_peers = self.args.peer_rounds.is_none_or(|rounds| self.round.get() < rounds);
            columns.extend(self.peers.iter().copied().filter(|_| has_peers).map(Turn::Peer));
        }
        self.in_turn(&columns)
    }

    /// Those of `all` that are to be measured in this turn, for any of `rows`.
    pub fn prototypes(&self, rows: &[&str], all: &[Prototype]) -> Vec<Prototype> {
        let is_due = self.wants(rows) && !self.args.skips("bare") && !self.sheet.is_for_other();
        if is_due { self.in_turn(all) } else { Vec::new() }
    }

    /// A machine with empty caches, behind `link`.
    pub fn machine(&self, link: Link) -> Rig {
        let machine = self.unhedged_machine(link);
        machine.allow_hedging();
        machine
    }

    pub fn unhedged_machine(&self, link: Link) -> Rig {
        let machine = Rig::new(self.binary(), self.bucket.clone());
        if self.sheet.other.get() == Some(RESTART_OFF) {
            machine.set_env("WARMFS_RESTART", "off");
        }
        machine.proxy.stop_logging();
        machine.proxy.set_link(link);
        machine
    }

    pub fn mount(&self, machine: &Rig, prefix: &str, options: &str) -> Mount {
        self.mount_source(machine, [machine.url(prefix)], options)
    }

    /// The layout of a training job, once it is idle: `small` at `data/`, `large` at `model/`, and a new,
    /// writable prefix at `out/`. Also gives that prefix.
    pub fn mount_job(&self, machine: &Rig, options: &str) -> (Mount, String) {
        let output = self.new_output();
        let dirs = [
            format!("--dir=data={}", machine.url(self.small().name)),
            format!("--dir=model={}", machine.url(self.large().name)),
            format!("--dir=out={},rw", machine.url(&output)),
        ];
        let mount = self.mount_source(machine, dirs, options);
        settle(machine);
        (mount, output)
    }

    pub fn mount_source(
        &self,
        machine: &Rig,
        source: impl IntoIterator<Item: AsRef<OsStr>>,
        options: &str,
    ) -> Mount {
        machine.mount_at(&machine.mount_point(), source, &format!("{options},{}", self.args.options))
    }

    /// Brings the store's own files of a data set into memory. Otherwise the column that follows a start of the
    /// store, or a row that drops the kernel's caches, pays for the store's disk, and the others don't.
    pub fn warm_store(&self, dataset: &Dataset) {
        let dir = self.dir.join("store/data").join(BUCKET).join(dataset.name);
        if dir.exists() {
            let mut read = Command::new("sh");
            read.args(["-c", "find . -type f -exec cat {} + >/dev/null"]).current_dir(dir);
            finish(read);
        }
    }

    /// An empty prefix, removed when the run ends.
    pub fn new_output(&self) -> String {
        format!("{OUTPUT}/{}", self.outputs.replace(self.outputs.get() + 1))
    }

    /// Records warmfs's time for a row and its daemon's memory, and prints what the daemon has spent.
    pub fn record(&self, row: &str, seconds: f64, mount: &Mount) {
        self.sheet.add(row, WARMFS, seconds);
        let (cpu, figures) = (mount.daemon.cpu_seconds(), &mount.status()["figures"]);
        let (requests, gets) = (&figures["fuse_requests_total"], &figures["store_get_total"]);
        eprintln!("        {cpu:.2} s of CPU, {requests} FUSE requests, {gets} GETs");
        self.sheet.add_memory(row, mount);
    }

    /// If the row is wanted, has `load` run on each column's directory in turns, and take the seconds.
    /// Warm loads are short, so a round takes several samples, after one that is not counted.
    pub fn sample(&self, row: &str, columns: &[(&str, &Path)], load: impl Fn(&Path) -> f64) {
        const SAMPLES: usize = 3;
        /// A peer that takes this long is a hundred times slower than the rest, and one sample shows that.
        const LONG_SECONDS: f64 = 30.0;
        for sample in (0..=SAMPLES).filter(|_| self.wants(&[row])) {
            for (column, dir) in columns {
                let seconds = load(dir);
                if sample > 0 {
                    self.sheet.add(row, column, seconds);
                    if columns.len() == 1 && seconds > LONG_SECONDS {
                        return;
                    }
                }
            }
        }
    }

    /// Samples the local disk, and `dir` in the mount.
    pub fn against_local(
        &self,
        row: &str,
        local: &Path,
        mount: &Mount,
        dir: &str,
        load: impl Fn(&Path) -> f64,
    ) {
        if self.wants(&[row]) {
            self.sample(row, &[(LOCAL, local), (WARMFS, &mount.join(dir))], load);
            self.sheet.add_memory(row, mount);
        }
    }
}

impl Drop for Bench {
    fn drop(&mut self) {
        self.server.process.kill();
        remove_outputs(&self.dir);
    }
}
