//! The data sets. Each is made once, on the local disk and in the store, and kept between runs.

use std::fs;
use std::path::{Path, PathBuf};

use rig::{GIB, KIB, MIB};

use crate::bench::{Bench, LOOPBACK, finish, s5cmd, timed};
use crate::loads;

pub struct Dataset {
    /// Also its prefix in the store.
    pub name: &'static str,
    pub local: PathBuf,
    /// Paths and sizes.
    pub files: Vec<(String, usize)>,
}

impl Dataset {
    pub fn bytes(&self) -> usize {
        self.files.iter().map(|(_, size)| size).sum()
    }

    /// The paths, in the order that `seed` gives them.
    pub fn shuffled(&self, seed: u64) -> Vec<String> {
        let mut names: Vec<_> = self.files.iter().map(|(name, _)| name.clone()).collect();
        fastrand::Rng::with_seed(seed).shuffle(&mut names);
        names
    }

    /// Reads `order`, which names every file, from a copy of the data set at `dir`.
    pub fn read(&self, dir: &Path, order: &[String]) {
        assert_eq!(loads::read_files(dir, order), self.bytes(), "bytes read in {}", dir.display());
    }

    /// The seconds of one shuffled pass.
    pub fn time_pass(&self, dir: &Path) -> f64 {
        let order = self.shuffled(1);
        timed(|| self.read(dir, &order)).0
    }
}

/// The path and size of a small file: 4 to 12 KB, `per_dir` to a directory. Paths sort as indexes do.
pub fn small_file(index: usize, per_dir: usize) -> (String, usize) {
    let size = fastrand::Rng::with_seed(index as u64).usize(4000..=12_000);
    (format!("class-{:05}/image-{index:08}.jpg", index / per_dir), size)
}

impl Bench {
    /// 20,000 small files in 100 directories.
    pub fn small(&self) -> Dataset {
        self.seeded("small", self.small_files(20_000))
    }

    /// 5,000 small files in 25 directories.
    pub fn few(&self) -> Dataset {
        self.seeded("few", self.small_files(5000))
    }

    /// One file of 1 GiB.
    pub fn large(&self) -> Dataset {
        self.seeded("large", vec![("weights.bin".to_owned(), self.scaled(GIB))])
    }

    /// One file of 256 MiB.
    pub fn medium(&self) -> Dataset {
        self.seeded("medium", vec![("weights.bin".to_owned(), self.scaled(256 * MIB))])
    }

    /// 2,048 files of 256 KiB.
    pub fn clips(&self) -> Dataset {
        self.seeded(
            "clips",
            (0..self.scaled(2048)).map(|i| (format!("clip-{i:05}.bin"), 256 * KIB)).collect(),
        )
    }

    /// The files of [`small`](Self::small), as a revision with packs.
    pub fn packed(&self) -> Dataset {
        let dataset = Dataset { name: "packed", ..self.small() };
        self.once(dataset.name, || self.publish_packed(&dataset));
        dataset
    }

    /// A revision of 20,000 small files and ten of 100 MiB.
    pub fn mixed(&self) -> Dataset {
        let mut files = self.small_files(20_000);
        files.extend((0..10).map(|i| (format!("video/{i}.mp4"), self.scaled(100 * MIB))));
        let dataset = Dataset { name: "mixed", local: self.local("mixed"), files };
        self.once(dataset.name, || {
            write_seeded(&dataset);
            self.publish_packed(&dataset);
        });
        dataset
    }

    /// The files that `make` puts in the directory that it is given.
    pub fn made(&self, name: &'static str, make: impl FnOnce(&Path)) -> Dataset {
        let local = self.local(name);
        self.once(name, || {
            fs::create_dir_all(&local).expect("a data set's directory");
            make(&local);
            self.upload(name);
        });
        Dataset { name, files: loads::sizes_in(&local), local }
    }

    /// Does `work` unless an earlier run finished it.
    pub fn once(&self, name: &str, work: impl FnOnce()) {
        let done = self.dir.join("done").join(name);
        if !done.exists() {
            eprintln!("    preparing {name}");
            work();
            rig::write_file(done, "");
        }
    }

    fn small_files(&self, count: usize) -> Vec<(String, usize)> {
        (0..self.scaled(count)).map(|index| small_file(index, 200)).collect()
    }

    fn local(&self, name: &str) -> PathBuf {
        self.dir.join("local").join(name)
    }

    fn seeded(&self, name: &'static str, files: Vec<(String, usize)>) -> Dataset {
        let dataset = Dataset { name, local: self.local(name), files };
        self.once(name, || {
            write_seeded(&dataset);
            self.upload(name);
        });
        dataset
    }

    fn upload(&self, name: &str) {
        let from = format!("{}/", self.local(name).display());
        s5cmd(&self.machine(LOOPBACK), &from, &self.bucket.url(&format!("{name}/")));
    }

    fn publish_packed(&self, dataset: &Dataset) {
        self.bucket.delete_all(&format!("{}/", dataset.name));
        let (machine, from) = (self.machine(LOOPBACK), dataset.local.to_string_lossy());
        finish(machine.command_with(["publish", &from, &machine.url(dataset.name), "--pack"], ""));
    }
}

fn write_seeded(dataset: &Dataset) {
    for (seed, (name, size)) in (0..).zip(&dataset.files) {
        rig::write_file(dataset.local.join(name), rig::data(seed, *size));
    }
}
