//! The lease as the store sees it: when it exists, and how it is written.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use rig::{Kind, Reply, Rig};

use crate::checkpoint::{committed, save};
use crate::{hold, in_parallel};

const OWED: &str = "out/.warmfs/owed/";

/// When each key under [`OWED`] was put.
fn renewals(rig: &Rig) -> BTreeMap<String, Vec<Instant>> {
    let mut times = BTreeMap::<_, Vec<_>>::new();
    for put in rig.proxy.requests(Kind::Put).iter().filter(|put| put.key.starts_with(OWED)) {
        times.entry(put.key.clone()).or_default().push(put.arrived);
    }
    times
}

fn wait_for_renewals(rig: &Rig) {
    rig::wait_until("the lease is renewed", || renewals(rig).values().any(|times| times.len() >= 3));
}

#[test]
fn a_lease_is_held_while_a_file_is_owed_and_renewed_on_condition() {
    let rig = rig::new!();
    let (mount, gate) = (rig.mount("out", "rw"), hold(&rig, "plain"));
    mount.write("plain", "plain");
    gate.wait_for(1);
    let leases = rig.bucket.list(OWED);
    assert!(leases.len() == 1 && leases[0].ends_with(".json"), "{leases:?}");
    let lease: serde_json::Value = serde_json::from_slice(&rig.bucket.get(&leases[0])).unwrap();
    assert_eq!(lease["format"], 1);
    wait_for_renewals(&rig);
    gate.open();
    mount.sync().ok();
    assert_eq!(rig.bucket.list(OWED), [""; 0]);
    for put in rig.proxy.requests(Kind::Put).iter().filter(|put| put.key == leases[0]) {
        assert!(put.header("if-match").or(put.header("if-none-match")).is_some(), "{put:?}");
    }
}

/// R2 and GCS answer 429 to more.
#[test]
fn no_lease_key_is_put_more_than_once_a_second() {
    /// A request can reach the proxy late, which brings it closer to the next.
    const JITTER: Duration = Duration::from_millis(700);
    in_parallel(["rw", "rw,writers=many"], |options| {
        let rig = rig::new!();
        let mount = rig.mount("out", options);
        for step in 1..=3 {
            save(&mount, &format!("checkpoint-{step}"), "synced");
            mount.sync().ok();
        }
        let gate = hold(&rig, "weights");
        (4..=9).for_each(|step| save(&mount, &format!("checkpoint-{step}"), "hurried"));
        wait_for_renewals(&rig);
        gate.open();
        mount.sync().ok();
        for (key, times) in renewals(&rig) {
            for (nth, first) in times.iter().enumerate() {
                for (later, seconds) in times[nth..].iter().zip(0..) {
                    let span = later.duration_since(*first);
                    let is_spaced = span + JITTER >= Duration::from_secs(seconds);
                    assert!(is_spaced, "{options}: {key} was put {} times in {span:?}", seconds + 1);
                }
            }
        }
    });
}

#[test]
fn a_writer_that_may_not_delete_empties_its_lease() {
    let rig = rig::new!();
    let denied = rig.proxy.on(|r| r.kind == Kind::Delete, Reply::error(403, "AccessDenied"));
    let mount = rig.mount("out", "rw");
    save(&mount, "checkpoint-1", "1");
    mount.sync().ok();
    let leases = rig.bucket.sizes(OWED);
    assert!(denied.fired() > 0);
    assert!(!leases.is_empty() && leases.values().all(|&size| size == 0), "{leases:?}");
    save(&mount, "checkpoint-2", "2");
    mount.unmount();
    assert_eq!(committed(&rig, "checkpoint-2").as_deref(), Some("2"));
    assert_eq!(rig.node().mount("out", "rw").list(""), ["checkpoint-1", "checkpoint-2"]);
}
