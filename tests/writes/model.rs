//! Random calls on a mount and on a local directory must agree, and after `sync` so must the bucket.

use std::collections::BTreeMap;
use std::fs::{self, File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, symlink};
use std::path::{Path, PathBuf};

use fastrand::Rng;
use rig::{Link, Rig};

use crate::{Mapping, PATHS};

const HANDLES: usize = 3;

#[derive(Clone, Debug)]
enum Call {
    Write(String, usize),
    Append(String, usize),
    Truncate(String, u64),
    Read(String),
    List(String),
    Mkdir(String),
    Rmdir(String),
    Unlink(String),
    Rename(String, String),
    Symlink(String),
    Open { handle: usize, path: String, write: bool, truncate: bool, exclusive: bool },
    WriteAt(usize, u64, usize),
    WriteMapped(usize),
    ReadAll(usize),
    SetLen(usize, u64),
    Fsync(usize),
    Close(usize),
}

fn path(rng: &mut Rng) -> String {
    let dir = ["", "", "", "d/", "d/", "checkpoint-1/", "d/d/"][rng.usize(..7)];
    format!("{dir}{}", ["a", "a", "b", "b", "x.log", "state.json", "d", "checkpoint-1"][rng.usize(..8)])
}

fn dir(rng: &mut Rng) -> String {
    ["d", "checkpoint-1", "d/d", "checkpoint-1/d"][rng.usize(..4)].to_owned()
}

fn call(rng: &mut Rng) -> Call {
    let (len, handle) = ([0, 10, 5000, 70_000][rng.usize(..4)] + rng.usize(..3), rng.usize(..HANDLES));
    match rng.u8(..27) {
        0..4 => Call::Write(path(rng), len),
        4 | 5 => Call::Append(path(rng), len),
        6 => Call::Truncate(path(rng), len as u64),
        7 => Call::Read(path(rng)),
        8 => Call::List(dir(rng)),
        9 | 10 => Call::Mkdir(dir(rng)),
        11 => Call::Rmdir(dir(rng)),
        12 | 13 => Call::Unlink(path(rng)),
        14..17 => Call::Rename(path(rng), path(rng)),
        17 => Call::Rename(dir(rng), dir(rng)),
        18 => Call::Symlink(path(rng)),
        19 | 20 => {
            let write = rng.u8(..3) > 0;
            let (truncate, exclusive) = (write && rng.u8(..3) == 0, write && rng.u8(..6) == 0);
            Call::Open { handle, path: path(rng), write, truncate, exclusive }
        }
        21 | 22 => Call::WriteAt(handle, rng.u64(..9000), len),
        23 => Call::ReadAll(handle),
        24 => [Call::SetLen(handle, len as u64), Call::WriteMapped(handle)][rng.usize(..2)].clone(),
        25 => Call::Fsync(handle),
        _ => Call::Close(handle),
    }
}

struct Side {
    root: PathBuf,
    handles: [Option<(File, bool)>; HANDLES],
}

impl Side {
    /// What the call showed, or its errno.
    fn apply(&mut self, call: &Call, seed: u64) -> Result<Vec<u8>, Option<i32>> {
        self.run(call, seed).map_err(|error| error.raw_os_error())
    }

    fn run(&mut self, call: &Call, seed: u64) -> io::Result<Vec<u8>> {
        let at = |path: &str| self.root.join(path);
        let file =
            |handle: usize| self.handles[handle].as_ref().map(|it| &it.0).ok_or(io::ErrorKind::NotFound);
        match *call {
            Call::Write(ref path, len) => fs::write(at(path), rig::data(seed, len))?,
            Call::Append(ref path, len) => {
                File::options().append(true).open(at(path))?.write_all(&rig::data(seed, len))?
            }
            Call::Truncate(ref path, len) => nix::unistd::truncate(&at(path), len as i64)?,
            Call::Read(ref path) => return fs::read(at(path)),
            Call::List(ref path) => return Ok(format!("{:?}", tree(&at(path))?).into()),
            Call::Mkdir(ref path) => fs::create_dir(at(path))?,
            Call::Rmdir(ref path) => fs::remove_dir(at(path))?,
            Call::Unlink(ref path) => fs::remove_file(at(path))?,
            Call::Rename(ref from, ref to) => fs::rename(at(from), at(to))?,
            Call::Symlink(ref path) => symlink(format!("nowhere/{seed}"), at(path))?,
            Call::Open { handle, ref path, write, truncate, exclusive } => {
                let mut options = OpenOptions::new();
                options.read(true).write(write).create(write).truncate(truncate).create_new(exclusive);
                self.handles[handle] = Some((options.open(at(path))?, write)).filter(|_| at(path).is_file());
            }
            Call::WriteAt(handle, offset, len) => {
                file(handle)?.write_all_at(&rig::data(seed, len), offset)?
            }
            Call::WriteMapped(handle) => {
                let len = file(handle)?.metadata()?.len().min(6000) as usize;
                if let (Some((file, true)), 1..) = (&self.handles[handle], len) {
                    Mapping::new(file, len).bytes().copy_from_slice(&rig::data(seed, len));
                }
            }
            Call::ReadAll(handle) => {
                let mut bytes = vec![0; file(handle)?.metadata()?.len() as usize];
                return file(handle)?.read_exact_at(&mut bytes, 0).map(|()| bytes);
            }
            Call::SetLen(handle, len) => file(handle)?.set_len(len)?,
            Call::Fsync(handle) => file(handle)?.sync_data()?,
            Call::Close(handle) => self.handles[handle] = None,
        }
        Ok(Vec::new())
    }
}

/// Everything below `root` under its key, with a hash of its bytes. Directories end in `/`.
fn tree(root: &Path) -> io::Result<BTreeMap<String, String>> {
    let mut found = BTreeMap::new();
    for entry in fs::read_dir(root)? {
        let entry = entry?;
        let (name, kind) = (entry.file_name().into_string().unwrap(), entry.file_type()?);
        if kind.is_dir() {
            found.extend(tree(&entry.path())?.into_iter().map(|(key, hash)| (format!("{name}/{key}"), hash)));
            found.insert(format!("{name}/"), String::new());
        } else if kind.is_symlink() {
            let target = fs::read_link(entry.path())?;
            found
                .insert(format!("{name}.warmfs-symlink"), rig::sha256(target.as_os_str().as_encoded_bytes()));
        } else {
            let bytes = fs::read(entry.path())?;
            assert_eq!(entry.metadata()?.len(), bytes.len() as u64, "{name}");
            found.insert(name, rig::sha256(&bytes));
        }
    }
    Ok(found)
}

fn bucket_tree(rig: &Rig) -> BTreeMap<String, String> {
    let mut found: BTreeMap<_, _> =
        rig.bucket.files("out").into_iter().map(|(key, it)| (key, rig::sha256(&it))).collect();
    for key in rig
        .bucket
        .list("out/")
        .iter()
        .map(|key| &key["out/".len()..])
        .filter(|key| !key.starts_with(".warmfs/"))
    {
        found.extend(key.match_indices('/').map(|(end, _)| (key[..=end].to_owned(), String::new())));
    }
    found
}

fn agree(seed: u64, options: &str) {
    agree_under(seed, options, false);
}

/// With `kills`, the server is killed every few calls: within one, or just after it.
fn agree_under(seed: u64, options: &str, kills: bool) {
    let (rig, mut rng) = (rig::new!(), Rng::with_seed(seed));
    rig.proxy.set_link(Link { latency_ms: seed % 3 * 4, ..Link::default() });
    let mut mount = rig.mount("out", options);
    let mut local = Side { root: rig.dir("local"), handles: Default::default() };
    let mut ours = Side { root: mount.path().to_owned(), handles: Default::default() };
    let mut calls = Vec::new();
    for round in 0..10 {
        // Uploads then run between the calls, so that these meet files at every stage.
        let mut hurry = None;
        for step in 0..rng.usize(5..120) {
            if step % 25 == 10 {
                hurry = Some(rig::Process::spawn(rig.command(["sync", &mount.arg("")])));
            }
            std::thread::sleep(std::time::Duration::from_millis(rng.u64(..3)));
            let (call, bytes) = (call(&mut rng), rng.u64(..));
            let victim =
                (kills && step % 8 == 3).then(|| (mount.status(), mount.daemon.server_pid().unwrap()).1);
            let delay = std::time::Duration::from_micros(bytes % 1500);
            let killer = victim.map(|pid| {
                // A server that is killed at once counts towards the keeper's giving up.
                std::thread::sleep(std::time::Duration::from_millis(25));
                std::thread::spawn(move || {
                    std::thread::sleep(delay);
                    nix::sys::signal::kill(
                        nix::unistd::Pid::from_raw(pid.cast_signed()),
                        rig::Signal::SIGKILL,
                    )
                })
            });
            let (got, expected) = (ours.apply(&call, bytes), local.apply(&call, bytes));
            killer.into_iter().for_each(|killer| killer.join().unwrap().unwrap());
            calls.push(format!("{call:?} -> {:?}", expected.as_ref().map(Vec::len)));
            assert!(got == expected, "seed {seed}: got {:?} after {calls:#?}", got.map(|it| it.len()));
        }
        (ours.handles, local.handles) = Default::default();
        drop(hurry);
        let expected = tree(&local.root).unwrap();
        assert_eq!(tree(mount.path()).unwrap(), expected, "seed {seed}: the mount after {calls:#?}");
        if round % 4 == 1 {
            rig::wait_until("the releases arrive", || crate::uploads(&mount)["open_files"] == 0);
            mount.kill();
            mount = mount.remount();
            assert_eq!(
                tree(mount.path()).unwrap(),
                expected,
                "seed {seed}: the resumed mount after {calls:#?}"
            );
        }
        mount.sync().ok();
        assert_eq!(bucket_tree(&rig), expected, "seed {seed}: the bucket after {calls:#?}");
        if round % 4 == 3 {
            mount = mount.remount();
        }
        calls.push(format!("end of round {round}"));
    }
}

fn seeds() -> std::ops::Range<u64> {
    0..std::env::var("RIG_SEEDS").map_or(3, |count| count.parse().unwrap())
}

#[test]
fn with_passthrough() {
    seeds().for_each(|seed| agree(seed, PATHS[0]));
}

#[test]
fn without_passthrough() {
    seeds().for_each(|seed| agree(seed + 1000, PATHS[1]));
}

#[test]
fn with_listings_that_expire_at_once() {
    seeds().take(2).for_each(|seed| agree(seed * 3 + 2001, "rw,metadata_ttl=20ms,live_interval=10ms"));
}

#[test]
fn while_the_server_is_being_killed() {
    let options = [PATHS[0], PATHS[1], "rw,metadata_ttl=20ms,live_interval=10ms"];
    seeds().for_each(|seed| agree_under(seed + 3000, options[seed as usize % 3], true));
}
