//! What can happen to an upload between its last part and its completion.

use std::collections::HashSet;
use std::sync::Arc;

use parking_lot::Mutex;
use rig::{Action, Gate, Kind, Mount, Reply, Rig};

use crate::checkpoint::{committed, save};

fn mount_with_a_checkpoint(rig: &Rig) -> Mount {
    let mount = rig.mount("out", "rw");
    save(&mount, "model", "1");
    mount.sync().ok();
    mount
}

/// As AWS may: if a key changes after its upload began, completing that succeeds and shows nothing. Returns the
/// keys that have changed so.
fn swallow_overtaken_uploads(rig: &Rig) -> Arc<Mutex<HashSet<String>>> {
    let changed = Arc::new(Mutex::new(HashSet::new()));
    let keys = changed.clone();
    rig.proxy.rule(move |request| {
        let mut keys = keys.lock();
        match request.kind {
            Kind::CreateUpload => _ = keys.remove(&request.key),
            Kind::Delete | Kind::Put | Kind::Copy => _ = keys.insert(request.key.clone()),
            Kind::CompleteUpload if keys.contains(&request.key) && request.header("if-match").is_none() => {
                let done = "<CompleteMultipartUploadResult><ETag>0-1</ETag></CompleteMultipartUploadResult>";
                return Reply::new(200, done).into();
            }
            _ => {}
        }
        Action::Pass
    });
    changed
}

#[track_caller]
fn second_save_is_stored(rig: &Rig, mount: &Mount) {
    mount.sync().ok();
    assert_eq!(committed(rig, "model").as_deref(), Some("2"));
    rig::wait_until("no upload is left open", || rig.bucket.open_uploads().is_empty());
}

#[test]
fn a_marker_is_sent_anew_after_its_withdrawal() {
    let rig = rig::new!();
    let mount = mount_with_a_checkpoint(&rig);
    swallow_overtaken_uploads(&rig);
    save(&mount, "model", "2");
    second_save_is_stored(&rig, &mount);
}

#[test]
fn a_file_that_another_writer_changed_meanwhile_is_sent_anew() {
    let rig = rig::new!();
    let mount = mount_with_a_checkpoint(&rig);
    let (changed, gate) = (swallow_overtaken_uploads(&rig), Gate::closed());
    rig.proxy.on(|r| r.kind == Kind::UploadPart && r.key.ends_with("weights"), Action::Hold(gate.clone()));
    save(&mount, "model", "2");
    gate.wait_for(1);
    rig.bucket.put("out/model/weights", "another writer's");
    changed.lock().insert("out/model/weights".into());
    gate.open();
    mount.sync().ok();
    assert_eq!(committed(&rig, "model").as_deref(), Some("2"));
}

/// A lifecycle rule does that, and so does Garage when the key changes.
#[test]
fn an_upload_that_the_store_has_dropped_is_sent_anew() {
    let rig = rig::new!();
    let mount = mount_with_a_checkpoint(&rig);
    let dropped = rig.proxy.first(
        1,
        |r| r.kind == Kind::CompleteUpload && r.key.ends_with("weights"),
        Reply::error(404, "NoSuchUpload"),
    );
    save(&mount, "model", "2");
    second_save_is_stored(&rig, &mount);
    assert_eq!(dropped.fired(), 1);
}

#[test]
fn a_conflict_with_an_earlier_change_costs_no_second_upload() {
    let rig = rig::new!();
    let mount = mount_with_a_checkpoint(&rig);
    rig.bucket.put("out/model/weights", "another writer's");
    rig.proxy.reset();
    save(&mount, "model", "2");
    second_save_is_stored(&rig, &mount);
    let count = |kind| rig.proxy.requests(kind).iter().filter(|r| r.key.ends_with("weights")).count();
    assert_eq!([Kind::CompleteUpload, Kind::UploadPart, Kind::Put].map(count), [2, 1, 0]);
}
