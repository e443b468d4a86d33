//! `seal`, and `run --seal`.

use rig::{Action, Gate, Reply};

use super::*;

#[test]
fn seal_lists_what_publish_would_and_uploads_no_data() {
    let (sealed, uploaded, mut files) = (rig::new!(), rig::new!(), sample(1));
    files.insert("pieces".into(), rig::data(3, 7 * MIB));
    store(&sealed, &files);
    sealed.bucket.put("rev/.warmfs/mtimes.json", "{}");
    sealed.bucket.put("rev/a/", "");
    sealed.bucket.put("rev-2/neighbour", "x");
    seal(&sealed, &["--pack"]).ok();
    assert_eq!(data_requests(&sealed, Kind::Put), [""; 0]);
    published(&uploaded, &files, &["--pack"]);
    let [ours, theirs] = [&sealed, &uploaded].map(manifest);
    assert_eq!((&ours["files"], &ours["packs"]), (&theirs["files"], &theirs["packs"]));
    assert_revision_is(&sealed, &files);
}

#[test]
fn seal_completes_a_pending_manifest_written_by_hand() {
    let (rig, files) = (rig::new!(), sample(1));
    let inputs = json!([{"source": "s3://raw/1/", "manifest_sha256": rig::sha256(b"raw")}]);
    rig.bucket.put(MANIFEST, json!({"format": 1, "status": "pending", "inputs": inputs}).to_string());
    store(&rig, &files);
    seal(&rig, &[]).ok();
    assert_eq!(manifest(&rig)["inputs"], inputs);
    assert_revision_is(&rig, &files);
}

#[test]
fn seal_waits_for_what_a_mount_owes() {
    let (rig, gate) = (rig::new!(), Gate::closed());
    let mount = rig.mount("rev", "rw");
    rig.proxy.on(|r| r.kind == Kind::Put && r.key == "rev/step-1/shard", Action::Hold(gate.clone()));
    let files = Files::from([("step-1/config".into(), b"1".into()), ("step-1/shard".into(), b"2".into())]);
    files.iter().for_each(|(path, bytes)| mount.write(path, bytes));
    gate.wait_for(1);
    seal(&rig, &[]).fails(1, "still owes uploads");
    gate.open();
    mount.unmount();
    seal(&rig, &[]).ok();
    assert_revision_is(&rig, &files);
}

#[test]
fn a_failed_seal_leaves_the_prefix_as_it_was() {
    let rig = rig::new!();
    seal(&rig, &[]).fails(1, "nothing to seal");
    store(&rig, &sample(1));
    let denied = rig.proxy.on(|r| r.key == "rev/large", Reply::error(403, "AccessDenied"));
    seal(&rig, &[]).fails(1, "denied");
    denied.remove();
    assert!(!rig.bucket.exists(MANIFEST));

    type Change = fn(&Rig);
    let changes: [(&str, Change); 3] = [
        ("a.txt", |rig| rig.bucket.put("rev/a.txt", "other")),
        ("late", |rig| rig.bucket.put("rev/late", "x")),
        ("empty", |rig| rig.bucket.delete("rev/empty")),
    ];
    for (name, change) in changes {
        let gate = Gate::closed();
        rig.proxy.first(1, |r| r.key == "rev/a.txt", Action::HoldReply(gate.clone()));
        let run = Process::spawn(rig.command_with(["seal", &rig.url("rev")], ""));
        gate.wait_for(1);
        change(&rig);
        gate.open();
        run.wait().fails(1, name);
        assert!(!rig.bucket.exists(MANIFEST));
    }
}

#[test]
fn a_jobs_output_is_sealed_and_read_back_with_no_get() {
    let (rig, files) = (rig::new!(), sample(1));
    rig.warmfs_with(["publish", &directory(&rig, "source", &files), &rig.url("raw")], "").ok();
    let point = text(rig.mount_point());
    let (input, output) = (format!("in={}", rig.url("raw")), format!("out={},rw", rig.url("rev")));
    let job = format!("cd {point}/in && cp -r a a.txt empty large ../out/");
    rig.warmfs_with(["run", "--dir", &input, "--dir", &output, &point, "--seal", "--", "sh", "-c", &job], "")
        .ok();
    let hash = rig::sha256(&rig.bucket.get("raw/_SUCCESS.json"));
    assert_eq!(manifest(&rig)["inputs"], json!([{"source": rig.url("raw/"), "manifest_sha256": hash}]));

    assert_eq!(data_requests(&rig, Kind::Get), [""; 0]);

    rig.proxy.reset();
    let mount = rig.mount("rev", "verify=require");
    files.iter().for_each(|(path, bytes)| rig::assert_same(&mount.read(path), bytes));
    assert_eq!(rig.proxy.count(Kind::Get), 0);
    assert_revision_is(&rig, &files);
}
