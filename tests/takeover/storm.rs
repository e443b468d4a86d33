//! The server is killed at random moments, under readers, listers, random writes and a saving trainer.
//!
//! `scripts/takeover.sh` runs the long form, with fsx beside them.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use fastrand::Rng;
use rig::{KIB, MIB, Mount, Process, Rig};

use crate::drop_pages;

const FILES: u64 = 400;

fn input(n: u64) -> (String, Vec<u8>) {
    (format!("d{}/f{n}", n % 10), rig::data(n, if n.is_multiple_of(100) { 3 * MIB } else { 5 * KIB }))
}

fn read_and_list(root: &Path, rng: &mut Rng) {
    let (name, bytes) = input(rng.u64(..FILES));
    drop_pages(&File::open(root.join(&name)).unwrap());
    rig::assert_same(&fs::read(root.join(&name)).unwrap(), &bytes);
    assert_eq!(
        fs::read_dir(root.join(format!("d{}", rng.u8(..10)))).unwrap().map(Result::unwrap).count(),
        40
    );
}

/// Every call here fails if it takes effect twice.
fn churn(dir: &Path, step: u64) {
    let [made, renamed, file, link] =
        ["made", "renamed", "made/file", "made/link"].map(|name| dir.join(name));
    fs::create_dir(&made).unwrap();
    File::create_new(&file).unwrap().write_all_at(&step.to_le_bytes(), 0).unwrap();
    std::os::unix::fs::symlink("file", &link).unwrap();
    fs::rename(&made, &renamed).unwrap();
    assert_eq!(fs::read(renamed.join("link")).unwrap(), step.to_le_bytes());
    fs::remove_file(renamed.join("link")).unwrap();
    fs::rename(renamed.join("file"), dir.join(format!("kept-{}", step % 50))).unwrap();
    fs::remove_dir(&renamed).unwrap();
}

fn scribble(file: &File, model: &mut Vec<u8>, rng: &mut Rng) {
    let (offset, bytes) = (rng.usize(..200 * KIB), rig::data(rng.u64(..), rng.usize(1..20 * KIB)));
    file.write_all_at(&bytes, offset as u64).unwrap();
    model.resize(model.len().max(offset + bytes.len()), 0);
    model[offset..][..bytes.len()].copy_from_slice(&bytes);
    if rng.u8(..10) == 0 {
        model.truncate(offset);
        file.set_len(offset as u64).unwrap();
    }
    let mut back = vec![0; file.metadata().unwrap().len() as usize];
    drop_pages(file);
    file.read_exact_at(&mut back, 0).unwrap();
    rig::assert_same(&back, model);
}

fn checkpoint(step: u64) -> [(String, Vec<u8>); 3] {
    [("model.bin", 2 * MIB), ("optimizer.bin", 100 * KIB), ("trainer_state.json", 10)]
        .map(|(name, len)| (format!("checkpoint-{step}/{name}"), rig::data(step, len)))
}

fn save(dir: &Path, step: u64) {
    checkpoint(step).iter().for_each(|(name, bytes)| rig::write_file(dir.join(name), bytes));
    if let Some(old) = step.checked_sub(2) {
        fs::remove_dir_all(dir.join(format!("checkpoint-{old}"))).unwrap();
    }
    thread::sleep(Duration::from_millis(300));
}

/// One LIST shows one moment.
fn assert_no_marker_stands_alone(rig: &Rig) {
    let keys = rig.bucket.list("out/run/");
    for dir in keys.iter().filter_map(|key| key.strip_suffix("trainer_state.json")) {
        let is_whole =
            ["model.bin", "optimizer.bin"].iter().all(|name| keys.contains(&format!("{dir}{name}")));
        assert!(is_whole || !rig.bucket.exists(&format!("{dir}trainer_state.json")), "{keys:#?}");
    }
}

/// Stops the others when one load fails.
struct Stop<'a>(&'a AtomicBool);

impl Drop for Stop<'_> {
    fn drop(&mut self) {
        self.0.store(true, SeqCst);
    }
}

fn fsx(rig: &Rig, mount: &Mount, seed: u64) {
    let Some(program) = std::env::var_os("FSX") else { return thread::sleep(Duration::from_millis(100)) };
    let mut command = rig.program(program);
    command
        .args(["-N", "2000", "-S", &seed.to_string(), "-P"])
        .arg(rig.dir("fsx"))
        .arg(mount.join("out/fsx"));
    Process::spawn(command).wait_within(Duration::from_secs(600)).ok();
}

/// Takes the number of its step.
type Load<'a> = &'a mut (dyn FnMut(u64, &mut Rng) + Send);

fn storm(fast_path: &str) {
    let kills: u64 = std::env::var("KILLS").map_or(25, |count| count.parse().unwrap());
    let (rig, is_over) = (rig::new!(), AtomicBool::new(false));
    rig.bucket.put_many((0..FILES).map(input).map(|(name, bytes)| (format!("in/{name}"), bytes)));
    let dirs = [
        format!("in={}", rig.url("in")),
        format!("ttl={},rw,metadata_ttl=1s", rig.url("in")),
        format!("out={},rw", rig.url("out")),
    ];
    let options = format!("fast_path={fast_path},cache_size=16M");
    let mount = rig.mount_at(&rig.mount_point(), dirs.iter().flat_map(|dir| ["--dir", dir]), &options);
    fs::create_dir(mount.join("out/churn")).unwrap();
    let (scribbled, mut model, mut saves) =
        (File::create_new(mount.join("out/scribbled")).unwrap(), Vec::new(), 0);
    let loads: [Load; 7] = [
        &mut |_, rng| read_and_list(&mount.join("in"), rng),
        &mut |_, rng| read_and_list(&mount.join("ttl"), rng),
        &mut |step, _| churn(&mount.join("out/churn"), step),
        &mut |_, rng| scribble(&scribbled, &mut model, rng),
        &mut |step, _| saves = (save(&mount.join("out/run"), step), step).1,
        &mut |_, _| (assert_no_marker_stands_alone(&rig), thread::sleep(Duration::from_millis(100))).0,
        &mut |step, _| fsx(&rig, &mount, step + 1),
    ];
    thread::scope(|scope| {
        for (seed, load) in loads.into_iter().enumerate() {
            let (stop, mut rng) = (Stop(&is_over), Rng::with_seed(seed as u64));
            scope.spawn(move || {
                let stop = stop;
                (0..).take_while(|_| !stop.0.load(SeqCst)).for_each(|step| load(step, &mut rng));
            });
        }
        let (_stop, mut rng) = (Stop(&is_over), Rng::with_seed(99));
        for _ in (0..kills).take_while(|_| !is_over.load(SeqCst)) {
            // Some die while they start, and some live long enough to upload.
            let longest_ms = [30, 300, 300, 300, 2500][rng.usize(..5)];
            thread::sleep(Duration::from_millis(rng.u64(..longest_ms)));
            mount.kill_server();
        }
    });
    drop(scribbled);
    assert_eq!(mount.status()["restarts_total"], kills);
    mount.sync().ok();
    let files = rig::files_under(mount.join("out"));
    assert!(
        files["scribbled"] == model
            && checkpoint(saves).iter().all(|it| files[&format!("run/{}", it.0)] == it.1)
    );
    let sums = |files: BTreeMap<String, Vec<u8>>| {
        files.into_iter().map(|(name, it)| (name, rig::sha256(&it))).collect::<Vec<_>>()
    };
    assert_eq!(sums(rig.bucket.files("out")), sums(files));
    mount.unmount();
    assert_eq!((rig.bucket.open_uploads().len(), fs::read_dir(rig.spool_dir()).unwrap().count()), (0, 0));
}

#[test]
fn with_fast_paths() {
    storm("auto");
}

#[test]
fn without_fast_paths() {
    storm("off");
}
