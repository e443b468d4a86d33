//! The benchmark behind `docs/performance.md`. Run it with `scripts/bench.sh`.
//!
//! Rows that share their set-up form a group, which `groups/` defines and measures. A group's rows go
//! to standard output as Markdown when it ends; each sample goes to standard error as it is taken.

mod bare;
mod bench;
mod datasets;
mod groups;
mod loads;
mod peers;
mod row;
mod sheet;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use clap::Parser;
use wildmatch::WildMatch;

use crate::bench::Bench;
use crate::peers::Peer;
use crate::row::Row;

/// Measures warmfs against the local disk, s5cmd and other mounts.
#[derive(Parser)]
#[command(name = "scripts/bench.sh", bin_name = "scripts/bench.sh")]
struct Args {
    /// Rows to run: names, patterns such as 'small-*', 'main' or 'extra' [default: all]
    rows: Vec<String>,
    /// Lists the rows
    #[arg(long)]
    list: bool,
    /// Times that each column is measured
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,
    /// More rounds for the groups of short rows, which the machine's drift moves most
    #[arg(long, value_name = "ROUNDS", value_parser = clap::value_parser!(u16).range(1..))]
    short_rounds: Option<u16>,
    /// Fewer rounds for the peers, which take most of the time
    #[arg(long, value_name = "ROUNDS")]
    peer_rounds: Option<u16>,
    /// Columns to leave out; 'peers' is all other mounts
    #[arg(long, value_delimiter = ',', value_parser = ["peers", "bare", "s5cmd", "rclone", "s3fs", "mount-s3", "juicefs"])]
    skip: Vec<String>,
    /// The binary to measure
    #[arg(long, value_name = "PATH", default_value = env!("CARGO_BIN_EXE_warmfs"), hide_default_value = true)]
    warmfs: PathBuf,
    /// An earlier release, to be measured in turns with it
    #[arg(long, value_name = "PATH")]
    baseline: Option<PathBuf>,
    /// Fewer rounds for the earlier release
    #[arg(long, value_name = "ROUNDS")]
    baseline_rounds: Option<u16>,
    /// Rounds in which warmfs is also measured with restart=off
    #[arg(long, value_name = "ROUNDS", default_value_t = 0)]
    restart_off_rounds: u16,
    /// Options added to every warmfs mount
    #[arg(short, long, default_value = "", hide_default_value = true)]
    options: String,
    /// Divides all counts and sizes, to try the harness; the figures then mean little
    #[arg(long, value_name = "FACTOR", default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..=64))]
    shrink: u16,
    /// Keeps the data sets and the store between runs; its disk also holds the caches
    #[arg(long)]
    dir: PathBuf,
    /// Cargo passes this.
    #[arg(long, hide = true)]
    bench: bool,
}

impl Args {
    fn picks(&self, row: &Row) -> bool {
        self.rows.is_empty() || self.rows.iter().any(|pattern| matches(pattern, row))
    }

    fn skips(&self, column: &str) -> bool {
        self.skip.iter().any(|skipped| skipped == column)
    }
}

fn matches(pattern: &str, row: &Row) -> bool {
    pattern == row.set() || WildMatch::new(pattern).matches(row.name)
}

fn measure(bench: &Bench, group: &groups::Group) {
    let has_baseline =
        bench.args.baseline.is_some() && !groups::WITHOUT_BASELINE.contains(&group.rows[0].name);
    let can_be_off = !groups::WITHOUT_RESTART_OFF.contains(&group.rows[0].name);
    let short_rounds = bench.args.short_rounds.filter(|_| groups::SHORT.contains(&group.rows[0].name));
    for round in 0..short_rounds.unwrap_or(bench.args.rounds) {
        bench.round.set(round);
        let mut turns = vec![None];
        let is_due = bench.args.baseline_rounds.is_none_or(|rounds| round < rounds);
        turns.extend((has_baseline && is_due).then_some(Some(row::BASELINE)));
        turns.extend((can_be_off && round < bench.args.restart_off_rounds).then_some(Some(row::RESTART_OFF)));
        for other in bench.in_turn(&turns) {
            bench.sheet.other.set(other);
            (group.run)(bench);
        }
    }
}

fn main() -> ExitCode {
    if let [_, command, args @ ..] = &std::env::args().collect::<Vec<_>>()[..]
        && command == bare::COMMAND
    {
        bare::serve(args);
        return ExitCode::SUCCESS;
    }
    let args = Args::parse();
    let rows = || groups::ALL.iter().flat_map(|group| group.rows);
    if let Some(unknown) = args.rows.iter().find(|pattern| !rows().any(|row| matches(pattern, row))) {
        eprintln!("no row is named {unknown}; --list shows them");
        return ExitCode::from(2);
    }
    if args.list {
        for row in rows().filter(|row| args.picks(row)) {
            println!("{:<16} {:<6} {}", row.name, row.set(), row.work);
        }
        return ExitCode::SUCCESS;
    }

    let dir = std::path::absolute(&args.dir).expect("a directory").join(format!("shrink-{}", args.shrink));
    std::fs::create_dir_all(dir.join("tmp")).expect("the benchmark's directory");
    let lock = std::fs::File::create(dir.join("lock")).expect("a lock file");
    if lock.try_lock().is_err() {
        eprintln!("another benchmark is using {}", dir.display());
        return ExitCode::FAILURE;
    }
    // Puts caches and spools on the disk that stands for "local".
    // SAFETY: no other thread has started.
    unsafe { std::env::set_var("TMPDIR", dir.join("tmp")) };

    let peers = Peer::ALL.into_iter().filter(|peer| !args.skips("peers") && !args.skips(peer.name()));
    let bench = Bench::start(dir, peers.filter(|peer| peer.is_installed()).collect(), args);
    println!("{}\n\n{}", bench.describe(), row::HEADER);
    let mut outcome = ExitCode::SUCCESS;
    for group in groups::ALL {
        let rows: Vec<_> = group.rows.iter().filter(|row| bench.args.picks(row)).collect();
        if rows.is_empty() {
            continue;
        }
        let start = Instant::now();
        // One broken row should not cost the rest of a long run.
        let failed = catch_unwind(AssertUnwindSafe(|| measure(&bench, group))).is_err();
        if failed {
            outcome = ExitCode::FAILURE;
        }
        eprintln!("    that took {:.0?}", start.elapsed());
        rows.iter().for_each(|row| print!("{}", row.markdown(&bench.sheet, failed)));
    }
    print!("{}", bench.sheet.memory_markdown());
    outcome
}
