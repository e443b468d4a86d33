//! Saving over checkpoints, rotating them and moving them keeps a whole one in the store.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::symlink;

use rig::{Action, Gate, Kind, Mount, Request, Rig};

use crate::checkpoint::{MARKER, committed, save};
use crate::{hold, in_parallel};

/// Saves the checkpoint of one step.
type Trainer = fn(&Mount, u32);

const SLOTS: [&str; 2] = ["checkpoint-0", "checkpoint-1"];

fn carries_bytes(request: &Request) -> bool {
    matches!(request.kind, Kind::Put | Kind::Copy | Kind::UploadPart | Kind::CopyPart)
}

fn remove_if_present(mount: &Mount, dir: &str) {
    if mount.join(dir).exists() {
        fs::remove_dir_all(mount.join(dir)).unwrap();
    }
}

fn alternate(mount: &Mount, step: u32) {
    let slot = SLOTS[step as usize % 2];
    remove_if_present(mount, slot);
    save(mount, slot, &step.to_string());
}

fn rotate(mount: &Mount, step: u32) {
    save(mount, "tmp", &step.to_string());
    remove_if_present(mount, "checkpoint-prev");
    if step > 1 {
        fs::rename(mount.join("checkpoint-last"), mount.join("checkpoint-prev")).unwrap();
    }
    fs::rename(mount.join("tmp"), mount.join("checkpoint-last")).unwrap();
}

/// Steps 1 and 2 are stored, and the weights of steps 3 and 4 are held on their way.
struct Run {
    rig: Rig,
    mount: Mount,
    gate: Gate,
    markers: BTreeSet<String>,
}

impl Run {
    fn start(trainer: Trainer) -> Self {
        let (rig, gate) = (rig::new!(), Gate::closed());
        let mount = rig.mount("out", "rw");
        for step in [1, 2] {
            trainer(&mount, step);
            mount.sync().ok();
        }
        let markers = rig.bucket.list("out/").into_iter().filter(|key| key.ends_with(MARKER)).collect();
        rig.proxy.reset();
        rig.proxy.on(|r| carries_bytes(r) && r.key.ends_with("weights"), Action::Hold(gate.clone()));
        trainer(&mount, 3);
        gate.wait_for(1);
        trainer(&mount, 4);
        crate::sync_times_out(&rig, &mount, "weights");
        Self { rig, mount, gate, markers }
    }

    /// Lets the uploads end and replays the log. Returns the fewest markers that the store ever had.
    fn finish(&self) -> usize {
        self.gate.open();
        self.mount.sync().ok();
        let mut found = self.rig.bucket.files("out");
        found.retain(|path, _| !path.ends_with(".warmfs-symlink"));
        assert_eq!(found, rig::files_under(self.mount.path()));
        rig::wait_until("no upload is left open", || self.rig.bucket.open_uploads().is_empty());

        let (mut markers, mut fewest) = (self.markers.clone(), self.markers.len());
        for change in self.rig.proxy.completed().iter().filter(|r| r.stores() || r.kind == Kind::Delete) {
            let (dir, name) = change.key.rsplit_once('/').unwrap();
            if name == MARKER && change.stores() {
                markers.insert(change.key.clone());
            } else if name == MARKER {
                markers.remove(&change.key);
            } else if !name.is_empty() {
                assert!(!markers.contains(&format!("{dir}/{MARKER}")), "{change:?} came under a marker");
            }
            fewest = fewest.min(markers.len());
        }
        fewest
    }
}

#[test]
fn two_alternating_slots_always_leave_a_whole_checkpoint() {
    let run = Run::start(alternate);
    assert_eq!(SLOTS.map(|slot| committed(&run.rig, slot)), [Some("2".into()), Some("1".into())]);
    assert!(run.finish() > 0);
}

#[test]
fn rotating_last_and_prev_always_leaves_a_whole_checkpoint() {
    let run = Run::start(rotate);
    let whole = ["checkpoint-last", "checkpoint-prev"].map(|dir| committed(&run.rig, dir));
    assert!(whole.contains(&Some("2".into())), "{whole:?}");
    assert!(run.finish() > 0);
}

#[test]
fn a_checkpoint_that_is_saved_in_place_stays_whole_until_its_new_bytes_are_sent() {
    let trainers: [Trainer; 2] = [
        |mount, step| save(mount, "model", &step.to_string()),
        |mount, step| {
            if step > 1 {
                fs::remove_file(mount.join("model").join(MARKER)).unwrap();
            }
            save(mount, "model", &step.to_string());
        },
    ];
    in_parallel(trainers, |trainer| {
        let run = Run::start(trainer);
        assert_eq!(committed(&run.rig, "model").as_deref(), Some("2"));
        run.finish();
        let mut is_withdrawn = false;
        for request in run.rig.proxy.completed().iter().filter(|r| r.writes()) {
            match request.key.strip_prefix("out/model/") {
                Some(MARKER) if request.kind == Kind::Delete => is_withdrawn = true,
                Some(MARKER) if request.stores() => is_withdrawn = false,
                Some("weights" | "config.json") => {
                    assert!(!(is_withdrawn && carries_bytes(request)), "{request:?} lengthened the gap");
                }
                _ => {}
            }
        }
    });
}

#[test]
fn a_pointer_to_a_slot_is_never_deleted_and_never_ahead() {
    let trainers: [(&str, Trainer); 2] = [
        ("out/latest", |mount, step| {
            alternate(mount, step);
            mount.write("latest", SLOTS[step as usize % 2]);
        }),
        ("out/latest.warmfs-symlink", |mount, step| {
            alternate(mount, step);
            symlink(SLOTS[step as usize % 2], mount.join("next")).unwrap();
            fs::rename(mount.join("next"), mount.join("latest")).unwrap();
        }),
    ];
    in_parallel(trainers, |(pointer, trainer)| {
        let run = Run::start(trainer);
        let pointed_at = || committed(&run.rig, &String::from_utf8(run.rig.bucket.get(pointer)).unwrap());
        assert_eq!(pointed_at().as_deref(), Some("2"));
        assert!(run.finish() > 0);
        assert_eq!(pointed_at().as_deref(), Some("4"));
        assert!(run.rig.proxy.requests(Kind::Delete).iter().all(|delete| delete.key != pointer));
    });
}

#[test]
fn a_move_between_dirs_deletes_nothing_until_the_copy_is_stored() {
    let rig = rig::new!();
    let dirs = ["hot", "cold"].map(|name| format!("--dir={name}={},rw", rig.url(&format!("out/{name}"))));
    let mount = rig.mount_at(&rig.mount_point(), dirs, "");
    let sync = |dir, timeout| rig.warmfs(["sync", &mount.arg(dir), "--timeout", timeout]);
    save(&mount, "hot/checkpoint-1", "1");
    sync("hot", "60s").ok();
    let gate = hold(&rig, "cold/checkpoint-1/weights");
    let mut mv = rig.program("mv");
    mv.arg(mount.join("hot/checkpoint-1")).arg(mount.join("cold"));
    rig::run(mv).ok();
    gate.wait_for(1);
    let early = sync("hot", "1500ms");
    assert_eq!(committed(&rig, "hot/checkpoint-1").as_deref(), Some("1"));
    early.fails(1, "checkpoint-1");
    gate.open();
    sync("hot", "60s").ok();
    assert_eq!(committed(&rig, "cold/checkpoint-1").as_deref(), Some("1"));
    assert_eq!(rig.bucket.files("out/hot").len(), 0);
}
