//! `kill -9`, and what the next mount or `recover` makes of the spool.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File, OpenOptions};
use std::io::{self, Write};
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

use rig::{Action, Gate, Kind, Link, MIB, Rig, data};

use crate::{PATHS, files, hold, uploads};

const SHARDS: [&str; 3] = ["shard-0", "shard-1", "shard-2"];
const MARKER: &str = ".metadata";

fn content(path: &str) -> Vec<u8> {
    let seed = path
        .trim_end_matches(".tmp")
        .bytes()
        .fold(0u64, |seed, byte| seed.wrapping_mul(31) + u64::from(byte));
    data(seed, 2000 + seed as usize % 90_000)
}

/// A trainer that saves and prunes until a call fails.
struct Trainer<'a> {
    root: &'a Path,
    calls: &'a AtomicUsize,
    /// Closed, and not removed or renamed since.
    closed: BTreeSet<String>,
}

impl Trainer<'_> {
    fn call<T>(&self, call: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        self.calls.fetch_add(1, SeqCst);
        std::thread::sleep(Duration::from_micros(700));
        call()
    }

    fn write(&mut self, path: &str) -> io::Result<()> {
        let mut file = self.call(|| File::create(self.root.join(path)))?;
        let (bytes, half) = (content(path), 1000);
        self.call(|| file.write_all(&bytes[..half]))?;
        self.call(|| file.write_all(&bytes[half..]))?;
        self.call(|| Ok(nix::unistd::close(file)?))?;
        self.closed.insert(path.to_owned());
        Ok(())
    }

    fn save(&mut self, step: usize) -> io::Result<()> {
        let dir = format!("checkpoint-{step}");
        self.call(|| fs::create_dir(self.root.join(&dir)))?;
        SHARDS.iter().try_for_each(|shard| self.write(&format!("{dir}/{shard}")))?;
        let (temporary, marker) = (format!("{dir}/{MARKER}.tmp"), format!("{dir}/{MARKER}"));
        self.write(&temporary)?;
        self.closed.remove(&temporary);
        self.call(|| fs::rename(self.root.join(&temporary), self.root.join(&marker)))?;
        self.closed.insert(marker);
        let list =
            |dir: &Path| fs::read_dir(dir)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>();
        for old in list(self.root)?.into_iter().filter(|old| !old.ends_with(&dir)) {
            for file in list(&old)? {
                self.closed.remove(file.strip_prefix(self.root).unwrap().to_str().unwrap());
                self.call(|| fs::remove_file(file))?;
            }
            self.call(|| fs::remove_dir(old))?;
        }
        Ok(())
    }
}

/// Replays the proxy's log. A request may take effect at any time between its arrival and its answer.
fn check_every_moment(rig: &Rig) {
    let mut events: Vec<(Instant, bool, bool, String)> = Vec::new();
    for request in rig.proxy.log().iter().filter(|r| r.key.contains("/checkpoint-") && !r.key.ends_with('/'))
    {
        let (is_put, path) = (request.stores(), request.key["out/".len()..].to_owned());
        if request.kind == Kind::Put {
            assert_eq!(request.body_bytes(), content(&path).len(), "a partial {path} was sent");
        }
        if is_put || request.kind == Kind::Delete {
            events.push((request.arrived, false, is_put, path.clone()));
            let answered = request.answered.filter(|_| matches!(request.status, Some(200..300)));
            events.extend(answered.map(|at| (at, true, is_put, path)));
        }
    }
    events.sort();
    let (mut maybe, mut surely, mut was_whole) = (BTreeSet::new(), BTreeSet::new(), false);
    for (_, is_answer, is_put, path) in events {
        match (is_put, is_answer) {
            (true, false) => maybe.insert(path.clone()),
            (true, true) => surely.insert(path.clone()),
            (false, false) => surely.remove(&path),
            (false, true) => maybe.remove(&path),
        };
        for dir in maybe.iter().filter_map(|path| path.strip_suffix(MARKER)) {
            let has_all = SHARDS.iter().all(|shard| surely.contains(&format!("{dir}{shard}")));
            assert!(has_all, "at {path}, the marker of {dir} is ahead of its shards");
        }
        let is_whole = surely.iter().any(|path| path.ends_with(MARKER));
        assert!(is_whole || !was_whole, "at {path}, the bucket has no whole checkpoint");
        was_whole = is_whole;
    }
    assert!(was_whole);
}

/// Returns how many kills left uploads owed.
fn crash_repeatedly(seed: u64, kills: usize) -> usize {
    let (rig, mut rng) = (rig::new!(), fastrand::Rng::with_seed(seed));
    rig.proxy.set_link(Link { latency_ms: 3, ..Link::default() });
    let mut mount = rig.mount("out", PATHS[seed as usize % 2]);
    let (mut step, mut owing) = (0, 0);
    for kill in 0..kills {
        let (calls, root) = (AtomicUsize::new(0), mount.path().to_owned());
        let mut trainer = Trainer { root: &root, calls: &calls, closed: BTreeSet::new() };
        let (hurry_at, kill_at, lag) =
            (rng.usize(..40), rng.usize(..90), Duration::from_micros(rng.u64(..1500)));
        std::thread::scope(|scope| {
            let training = scope.spawn(|| {
                while trainer
                    .save({
                        step += 1;
                        step
                    })
                    .is_ok()
                {}
            });
            let reach = |count| {
                while calls.load(SeqCst) < count {
                    assert!(!training.is_finished(), "the trainer failed before the kill");
                    std::thread::sleep(Duration::from_micros(100));
                }
            };
            reach(hurry_at);
            // Skips the grace period, so that kills also fall among uploads, markers and deletes.
            let _hurry = rig::Process::spawn(rig.command(["sync", &mount.arg("")]));
            reach(hurry_at + kill_at);
            std::thread::sleep(lag);
            mount.kill();
        });
        let sent_before = rig.proxy.stored_keys().len();
        let mut report = serde_json::Value::Null;
        if kill % 2 == 0 {
            let output = rig.warmfs_with(["recover", "--json"], "");
            report = serde_json::from_str(&output.stdout).unwrap();
            assert_eq!(report["errors"], serde_json::json!([]), "{output}");
            let has_none = |list: &str| report[list].as_array().is_none_or(Vec::is_empty);
            assert_eq!(output.code == Some(0), has_none("set_aside") && has_none("set_aside_earlier"));
        }
        mount = mount.remount();
        mount.sync().ok();
        let report = if report.is_null() { uploads(&mount) } else { report };
        owing += usize::from(rig.proxy.stored_keys().len() > sent_before);

        let kept = |entry: &serde_json::Value| {
            Some((entry["path"].as_str()?.to_owned(), fs::read(entry["kept_at"].as_str()?).ok()?))
        };
        let kept: BTreeMap<_, _> = report["set_aside"].as_array().unwrap().iter().filter_map(kept).collect();
        let bucket = rig.bucket.files("out");
        for path in &trainer.closed {
            let found = bucket.get(path).or(kept.get(path));
            assert!(found == Some(&content(path)), "seed {seed}, kill {kill}: {path} is lost; {report}");
        }
        bucket.iter().for_each(|(path, bytes)| assert!(*bytes == content(path), "{path} is partial"));
    }
    check_every_moment(&rig);
    owing
}

#[test]
fn two_hundred_kills_in_a_save_and_prune_loop() {
    let owing: usize = std::thread::scope(|scope| {
        let lanes = [0, 1, 2, 3].map(|seed| scope.spawn(move || crash_repeatedly(seed, 50)));
        lanes.into_iter().map(|lane| lane.join().unwrap()).sum()
    });
    assert!(owing >= 100, "only {owing} kills left anything to recover");
}

#[test]
fn an_open_file_is_set_aside_and_its_closed_version_delivered() {
    for options in PATHS {
        let rig = rig::new!();
        let (mount, gate) = (rig.mount("out", options), hold(&rig, "-file"));
        ["appended-file", "truncated-file", "edited-file"]
            .iter()
            .for_each(|name| mount.write(name, "closed"));
        let open = |name: &str, options: &mut OpenOptions| {
            let mut file = options.write(true).open(mount.join(name)).unwrap();
            file.write_all(b"open").map(|()| file).unwrap()
        };
        let _open = [
            open("appended-file", File::options().append(true)),
            open("truncated-file", File::options().truncate(true)),
            open("edited-file", &mut File::options()),
            open("new-file", File::options().create(true)),
        ];
        mount.kill();
        rig.proxy.clear_rules();
        drop(gate);
        rig.warmfs_with(["recover"], "").fails(1, "new-file was still open");
        let delivered =
            [("appended-file", "closed"), ("truncated-file", "closed"), ("edited-file", "closed")];
        assert_eq!(rig.bucket.files("out"), files(delivered));
        let kept: BTreeSet<_> = rig::files_under(rig.spool_dir()).into_values().collect();
        assert_eq!(kept, ["closedopen", "open", "opened"].map(Vec::from).into());
    }
}

#[test]
fn a_file_that_was_never_released_holds_back_later_markers_and_deletes() {
    let rig = rig::new!();
    rig.bucket.put("out/old", "old");
    let mount = rig.mount("out", "rw");
    let file = crate::open_rw(&mount, "shard");
    file.set_len(10).unwrap();
    let _mapping = crate::Mapping::new(&file, 10);
    drop(file);
    ["other", "_SUCCESS"].iter().for_each(|name| mount.write(name, name));
    fs::remove_file(mount.join("old")).unwrap();
    rig::wait_until("the others are released", || uploads(&mount)["open_files"] == 1);
    mount.kill();
    let report = rig.warmfs_with(["recover"], "").fails(1, "shard was still open");
    report.fails(1, "_SUCCESS is a commit marker").fails(1, "old was not deleted");
    assert_eq!(rig.bucket.files("out"), files([("old", "old"), ("other", "other")]));
}

#[test]
fn no_multipart_upload_of_ours_stays_open() {
    // Killed among the parts, and killed before the upload's id has come back.
    for (kind, hold) in
        [(Kind::UploadPart, Action::Hold as fn(Gate) -> Action), (Kind::CreateUpload, Action::HoldReply)]
    {
        let (rig, gate) = (rig::new!(), Gate::closed());
        let theirs = rig.bucket.start_upload("out/theirs");
        let mount = rig.mount("out", "rw");
        rig.proxy.on(move |r| r.kind == kind, hold(gate.clone()));
        mount.write("weights", data(1, 20 * MIB));
        gate.wait_for(1);
        mount.kill();
        assert_eq!(rig.bucket.open_uploads().len(), 2);
        rig.proxy.clear_rules();
        rig.warmfs_with(["recover"], "").ok();
        rig::assert_same(&rig.bucket.get("out/weights"), &data(1, 20 * MIB));
        assert_eq!(rig.bucket.open_uploads(), [theirs]);
    }
}

#[test]
fn a_running_mounts_spool_is_left_alone() {
    let rig = rig::new!();
    let (mount, gate) = (rig.mount("out", "rw"), hold(&rig, "first"));
    mount.write("first", "first");
    gate.wait_for(1);
    assert_eq!(rig.warmfs_with(["recover", "--json"], "").json()["in_use"], 1);
    let second = rig.mount("out", "rw");
    second.write("second", "second");
    second.unmount();
    gate.open();
    mount.unmount();
    assert_eq!(crate::stored(&rig), ["out/second", "out/first"]);
}

#[test]
fn one_mount_delivers_for_two_that_died() {
    let rig = rig::new!();
    let (mounts, gate) = ([rig.mount("out", "rw"), rig.mount("out", "rw")], hold(&rig, "-file"));
    mounts.iter().zip(["a-file", "b-file"]).for_each(|(mount, name)| mount.write(name, "closed"));
    gate.wait_for(2);
    mounts.iter().for_each(rig::Mount::kill);
    rig.proxy.clear_rules();
    rig.mount("out", "rw").unmount();
    assert_eq!(rig.bucket.files("out"), files([("a-file", "closed"), ("b-file", "closed")]));
}

/// Lays a spool in `tests/fixtures` out as this rig's spool, and returns the path of its header.
fn stored_spool(rig: &Rig, fixture: &str) -> std::path::PathBuf {
    let dir = rig.spool_dir().join("0001");
    for (name, bytes) in rig::files_under(format!("{}/tests/fixtures/{fixture}", env!("CARGO_MANIFEST_DIR")))
    {
        rig::write_file(dir.join(name), bytes);
    }
    let header =
        fs::read_to_string(dir.join("spool.json")).unwrap().replace("fixture-bucket", &rig.bucket.name);
    fs::write(dir.join("spool.json"), header).unwrap();
    dir.join("spool.json")
}

#[test]
fn a_spool_of_format_1_is_delivered() {
    let rig = rig::new!();
    rig.bucket.put_many([("out/old", "old"), ("out/before", "renamed")]);
    stored_spool(&rig, "spool-1");
    rig.warmfs_with(["recover"], "").ok();
    let expected = [
        ("step/shard", "shard"),
        ("step/state.json", "{}"),
        ("last.warmfs-symlink", "step"),
        ("after", "renamed"),
    ];
    assert_eq!(rig.bucket.files("out"), files(expected));
}

#[test]
fn a_spool_of_format_1_with_batches_and_a_lease_is_delivered() {
    let rig = rig::new!();
    rig.bucket.put_many([
        ("out/last/shard", "old"),
        ("out/last/.metadata", "old marker"),
        ("out/checkpoint-1/shard", "one"),
        ("out/checkpoint-1/_SUCCESS", ""),
    ]);
    stored_spool(&rig, "spool-1-batches");
    rig.warmfs_with(["recover"], "").ok();
    let expected = [
        ("last/shard", "new"),
        ("last/.metadata", "new marker"),
        ("checkpoint-2/shard", "two"),
        ("checkpoint-2/_SUCCESS", ""),
        ("latest.warmfs-symlink", "checkpoint-2"),
    ];
    assert_eq!(rig.bucket.files("out"), files(expected));
}

#[test]
fn a_spool_of_a_newer_format_is_refused_and_left_untouched() {
    let rig = rig::new!();
    let header = stored_spool(&rig, "spool-1");
    fs::write(&header, fs::read_to_string(&header).unwrap().replace("\"format\": 1", "\"format\": 2"))
        .unwrap();
    let before = rig::files_under(rig.spool_dir());
    rig.warmfs_with(["recover"], "").fails(1, "format 2");
    rig.mount("out", "rw").unmount();
    assert_eq!(rig::files_under(rig.spool_dir()), before);
}
