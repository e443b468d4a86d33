//! Two writers of one prefix.

use rig::{Action, Gate, Reply};

use super::*;

/// Two trees that share some names, with other bytes, and each have some of their own.
fn rivals() -> [Files; 2] {
    [numbered(1, 20), numbered(500, 30).into_iter().skip(5).collect()]
}

fn pending_by(holder: Value) -> String {
    json!({"format": 1, "status": "pending", "holder": holder}).to_string()
}

fn elsewhere(lease_seconds: u64) -> Value {
    json!({"id": "1", "command": "publish", "host": "node-7", "machine": "other", "pid": 1, "beat": 1,
        "lease_seconds": lease_seconds})
}

/// Lets both find the prefix free before either claims it. Returns the winner's output.
fn race(rig: &Rig) -> Output {
    let (trees, gate) = (rivals(), Gate::closed());
    let dirs = [0, 1].map(|n| directory(rig, &n.to_string(), &trees[n]));
    rig.proxy.first(2, |r| r.kind == Kind::List, Action::HoldReply(gate.clone()));
    let runs = dirs.map(|dir| start_publish(rig, &dir, &[]));
    gate.wait_for(2);
    gate.open();
    let mut outputs = Vec::from(runs.map(|run| run.wait()));
    let winner = outputs.iter().position(|output| output.code == Some(0));
    let winner = winner.unwrap_or_else(|| panic!("neither won: {} {}", outputs[0], outputs[1]));
    let won = outputs.remove(winner);
    outputs.remove(0).fails(1, "another writer");
    assert_revision_is(rig, &trees[winner]);
    won
}

#[test]
fn of_two_at_once_exactly_one_wins() {
    for _ in 0..3 {
        assert_eq!(race(&rig::new!()).stderr, "");
    }
}

#[test]
fn one_wins_and_says_so_where_the_store_refuses_conditions() {
    let rig = rig::new!();
    let is_conditional =
        |r: &Request| r.kind == Kind::Put && r.header("if-none-match").or(r.header("if-match")).is_some();
    let refusals = rig.proxy.on(is_conditional, Reply::error(501, "NotImplemented"));
    let won = race(&rig);
    assert!(refusals.fired() > 0);
    assert_eq!(won.json()["conditional_writes"], false);
    won.fails(0, "lacks conditional writes");
}

#[test]
fn a_store_that_ignores_conditions_is_found_out() {
    let rig = rig::new!();
    rig.bucket.allow_anonymous(&["s3:*"]);
    let ignored = rig.proxy.on(|r| r.header("if-none-match").is_some(), Action::Ignore("if-none-match"));
    assert_eq!(published(&rig, &sample(1), &[])["conditional_writes"], false);
    assert!(ignored.fired() > 0);
}

#[test]
fn a_latecomer_writes_nothing_while_the_first_lives() {
    let (rig, [ours, theirs]) = (rig::new!(), rivals());
    let (other, gate) = (rig.node(), Gate::closed());
    rig.proxy.on(is_data, Action::Hold(gate.clone()));
    let first = start_publish(&rig, &directory(&rig, "source", &ours), &[]);
    gate.wait_for(1);
    publish(&other, &directory(&other, "source", &theirs), &[]).fails(1, &format!("process {}", first.pid()));
    assert!(other.proxy.log().iter().all(|request| request.method == "GET"));
    gate.open();
    first.wait().ok();
    assert_revision_is(&rig, &ours);
}

#[test]
fn a_silent_holder_is_replaced_after_its_lease() {
    let (rig, files) = (rig::new!(), sample(1));
    rig.bucket.put(MANIFEST, pending_by(elsewhere(2)));
    published(&rig, &files, &[]);
    let log = rig.proxy.log();
    let first_write = log.iter().find(|request| request.kind == Kind::Put).unwrap();
    assert!((first_write.arrived - log[0].arrived).as_secs() >= 2);
    assert_revision_is(&rig, &files);
}

#[test]
fn late_writes_of_a_replaced_holder_do_not_touch_the_winner() {
    let (rig, ours, theirs) = (rig::new!(), sample(1), sample(50));
    let (other, gate) = (rig.node(), Gate::closed());
    // Cut off, so that neither its data nor its beats arrive.
    let held = rig.proxy.on(is_data, Action::Hold(gate.clone()));
    let is_beat = |r: &Request| r.key == MANIFEST && r.header("if-match").is_some();
    rig.proxy.on(is_beat, Action::Hold(gate.clone()));
    let first = start_publish(&rig, &directory(&rig, "source", &ours), &[]);
    held.wait_for(1);
    // Shortens the wait for its lease.
    rig.bucket.put(MANIFEST, pending_by(elsewhere(1)));
    published(&other, &theirs, &[]);
    gate.open();
    first.wait().fails(1, "another writer");
    assert_revision_is(&rig, &theirs);
}
