//! A bare prototype with no warmfs in it, which shows what FUSE and this machine allow.
//!
//! It fetches, keeps a copy on the disk, and serves. It is told the names and sizes, computes checksums but checks
//! no reply, retries nothing,
//! evicts nothing and has no limit on its memory. The benchmark runs its own program again as its daemon.

mod blocks;
mod get;
mod tree;

use std::path::{Path, PathBuf};

use rig::{Process, Rig, TempDir, is_mounted, wait_until};

use crate::bench::Bench;
use crate::datasets::Dataset;

pub const COMMAND: &str = "--serve-bare";

#[derive(Clone, Copy, PartialEq)]
pub enum Prototype {
    /// Read-only, and the kernel sends no OPEN.
    NoOpen,
    /// The same, but it holds blocks in memory until they are read, and writes them with `O_DIRECT`.
    Direct,
    /// Answers OPEN and RELEASE, as a writable mount must.
    Writable,
    /// As `NoOpen`, but it fetches ahead only in proportion to what has been read, so that a header stays cheap.
    Frugal,
}

pub struct BareMount {
    pub daemon: Process,
    point: TempDir,
}

impl BareMount {
    pub fn path(&self) -> &Path {
        &self.point
    }
}

impl Prototype {
    pub const FOR_LARGE_FILES: [Self; 2] = [Self::NoOpen, Self::Direct];
    /// One for each column.
    pub const SHOWN: [Self; 3] = [Self::NoOpen, Self::Direct, Self::Frugal];

    pub const fn column(self) -> &'static str {
        match self {
            Self::NoOpen | Self::Writable => "bare",
            Self::Direct => "bare, `O_DIRECT`",
            Self::Frugal => "bare, frugal",
        }
    }

    pub fn mount(self, bench: &Bench, machine: &Rig, dataset: &Dataset) -> BareMount {
        let (mut command, point) =
            (machine.program(std::env::current_exe().expect("our program")), TempDir::new());
        command.args([
            COMMAND,
            &(self as u8).to_string(),
            &format!("/{}/{}", bench.bucket.name, dataset.name),
        ]);
        let list: String = dataset.files.iter().map(|(name, size)| format!("{size} {name}\n")).collect();
        rig::write_file(machine.path("bare/list"), list);
        command.arg(machine.path("bare")).arg(&*point);
        let daemon = Process::spawn(command);
        wait_until("the prototype to mount", || is_mounted(&*point) || !daemon.is_running());
        assert!(daemon.is_running(), "{}", daemon.wait());
        BareMount { daemon, point }
    }
}

/// The daemon, with the arguments that [`Prototype::mount`] gives after [`COMMAND`].
pub fn serve(args: &[String]) {
    let [kind, prefix, dir, point] = args else { panic!("four arguments") };
    let kind = [Prototype::NoOpen, Prototype::Direct, Prototype::Writable, Prototype::Frugal]
        [kind.parse::<usize>().expect("a kind")];
    let list = std::fs::read_to_string(Path::new(dir).join("list")).expect("the list of files");
    let files: Vec<_> = list.lines().filter_map(|line| line.split_once(' ')).collect();
    let objects =
        files.iter().map(|(size, name)| (format!("{prefix}/{name}"), size.parse().expect("a size")));
    let blocks = blocks::Blocks::start(objects.collect(), PathBuf::from(dir), kind);
    tree::serve(files.iter().map(|(_, name)| *name), blocks, Path::new(point), kind == Prototype::Writable);
}
