//! Which of a lost node's directories a new mount hides, and which it must not.

use std::fs::{self, File};

use rig::{Action, Gate, Mount, Rig};

use crate::checkpoint::save;
use crate::{hold, in_parallel};

/// What another node sees once this one is gone.
fn shown_after_losing(rig: &Rig, mount: &Mount) -> Vec<String> {
    mount.kill();
    rig.node().mount("out", "rw").list("")
}

#[test]
fn a_committed_checkpoint_shows_although_the_lost_node_was_adding_to_it() {
    type Addition = fn(&Rig, &Mount) -> Option<File>;
    let additions: [Addition; 3] = [
        |_, mount| Some(File::create(mount.join("checkpoint-1/eval.json")).unwrap()),
        |rig, mount| {
            mount.write("checkpoint-1/eval.json", "{}");
            rig::wait_until("it is stored", || rig.bucket.exists("out/checkpoint-1/eval.json"));
            None
        },
        |rig, mount| {
            let gate = hold(rig, "eval.json");
            mount.write("checkpoint-1/eval.json", "{}");
            gate.wait_for(1);
            None
        },
    ];
    in_parallel(additions, |add| {
        let rig = rig::new!();
        let mount = rig.mount("out", "rw");
        save(&mount, "checkpoint-1", "1");
        mount.sync().ok();
        let _open = add(&rig, &mount);
        // An upload that never ends keeps the lease in the store.
        let gate = hold(&rig, "unrelated");
        mount.write("unrelated", "owed");
        gate.wait_for(1);
        assert_eq!(shown_after_losing(&rig, &mount), ["checkpoint-1"]);
    });
}

#[test]
fn a_half_stored_directory_is_hidden_from_trainers_that_go_by_number() {
    let cases = [
        ("200.tmp", "200", ".incomplete-200"),
        ("checkpoint_5", "checkpoint_5", ".incomplete-0-checkpoint_5"),
    ];
    in_parallel(cases, |(written, name, shown)| {
        let (rig, gate) = (rig::new!(), Gate::closed());
        let mount = rig.mount("out", "rw");
        let slow = format!("out/{name}/slow");
        rig.proxy.on(move |r| r.stores() && r.key == slow, Action::Hold(gate.clone()));
        ["fast", "slow"].iter().for_each(|file| mount.write(&format!("{written}/{file}"), file));
        if written != name {
            fs::rename(mount.join(written), mount.join(name)).unwrap();
        }
        gate.wait_for(1);
        rig::wait_until("half is stored", || rig.bucket.exists(&format!("out/{name}/fast")));
        let mut names = shown_after_losing(&rig, &mount);
        // On a slow machine the temporary name reaches the store too, and no trainer looks at it.
        names.retain(|name| !name.ends_with(".tmp"));
        assert_eq!(names, [shown]);
    });
}

#[test]
fn a_note_from_before_leases_were_fenced_is_honoured() {
    let note = r#"{"format":1,"host":"gone","beat":4,"clock":9,"checkpoints":["checkpoint-2"],"files":[]}"#;
    in_parallel(["ro", "rw"], |access| {
        let rig = rig::new!();
        rig.bucket.put_many([
            ("out/.warmfs/owed/0123456789abcdef.json", note),
            ("out/checkpoint-1/weights", "1"),
            ("out/checkpoint-2/weights", "2"),
        ]);
        assert_eq!(rig.mount("out", access).list(""), [".incomplete-checkpoint-2", "checkpoint-1"]);
    });
}

#[test]
fn a_lost_nodes_directory_is_taken_over_however_late_our_lease_is_renewed() {
    let note = r#"{"format":1,"host":"gone","beat":4,"clock":9,"checkpoints":["checkpoint-2"],"files":[]}"#;
    let (rig, gate) = (rig::new!(), Gate::closed());
    rig.bucket
        .put_many([("out/.warmfs/owed/0123456789abcdef.json", note), ("out/checkpoint-2/weights", "2")]);
    let mount = rig.mount("out", "rw");
    rig.proxy.on(|r| r.stores() && r.key.starts_with("out/.warmfs/owed/"), Action::Hold(gate.clone()));
    mount.write("plain", "plain");
    gate.wait_for(1);
    let dir = mount.join("checkpoint-2");
    let made = std::thread::spawn(|| fs::create_dir(dir));
    // Longer than a directory in which nothing happens stays on the note.
    std::thread::sleep(std::time::Duration::from_secs(6));
    gate.open();
    rig::wait_until("the directory is made", || made.is_finished());
    made.join().unwrap().unwrap();
    mount.sync().ok();
    assert_eq!(rig.bucket.get("out/.incomplete-checkpoint-2/weights"), b"2");
}
