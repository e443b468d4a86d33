//! The shared tier: several machines, each with its own cache, before one counted origin.

mod directory;
mod faults;
mod sharing;
mod valkey;

use std::fs::File;
use std::io::Read;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::thread;

use rig::{MIB, Mount, Rig};
use valkey::Valkey;

struct Fleet {
    origin: Rig,
    /// The object `data/weights`.
    weights: Vec<u8>,
}

impl Fleet {
    fn new(bytes: usize) -> Self {
        let fleet = Self { origin: rig::new!(), weights: rig::data(1, bytes) };
        fleet.origin.bucket.put("data/weights", &fleet.weights);
        fleet
    }

    fn options(&self, options: &str) -> String {
        format!("endpoint={},prefetch=off,{options}", self.origin.proxy.url())
    }

    /// A new machine, whatever the state of its tier.
    fn mount(&self, options: &str) -> Mount {
        self.origin.node().mount("data", &self.options(options))
    }

    /// A new machine that has reached its tier.
    fn join(&self, options: &str) -> Mount {
        let mount = self.mount(options);
        rig::wait_until("the tier is up", || problem(&mount).is_none());
        mount
    }

    fn read_part(&self, mount: &Mount, part: Range<usize>) {
        let mut bytes = vec![0; part.len()];
        File::open(mount.join("weights")).unwrap().read_exact_at(&mut bytes, part.start as u64).unwrap();
        rig::assert_same(&bytes, &self.weights[part]);
    }

    /// Reads the weights on all mounts at once, and returns how many copies of them the origin sent.
    fn copies_fetched<'a>(&self, mounts: impl IntoIterator<Item = &'a Mount>) -> f64 {
        self.origin.proxy.reset();
        let read = |mount: &Mount| {
            let (mut file, mut buffer) = (File::open(mount.join("weights")).unwrap(), vec![0; MIB]);
            for expected in self.weights.chunks(MIB) {
                file.read_exact(&mut buffer[..expected.len()]).unwrap();
                rig::assert_same(&buffer[..expected.len()], expected);
            }
        };
        thread::scope(|scope| mounts.into_iter().for_each(|mount| drop(scope.spawn(move || read(mount)))));
        self.origin.proxy.bytes_down() as f64 / self.weights.len() as f64
    }

    /// Has one machine put the weights into the tier.
    fn fill(&self, options: &str) {
        let first = self.join(options);
        assert!(self.copies_fetched([&first]) >= 1.0);
        first.unmount();
    }
}

fn problem(mount: &Mount) -> Option<String> {
    mount.status()["cache"]["shared"]["problem"].as_str().map(str::to_owned)
}

fn shared(mount: &Mount, figure: &str) -> u64 {
    mount.figure(&format!("cache_shared_{figure}"))
}
