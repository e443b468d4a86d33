//! Drivers that are killed and replaced, and pods that vanish.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use rig::{Action, Gate, Process, Request, Signal};

use crate::kubelet::*;

/// Keeps one file open, and counts in it until the file `stop` appears. Prints the count.
const WRITER: &str = r#"exec 3> counted; n=0
    while [ ! -e stop ]; do n=$((n + 1)); echo $n >&3; cat a > "copy"; cmp a copy; ls > /dev/null; sleep 0.02; done
    echo -n $n"#;

fn start_writer(node: &Node) -> Process {
    node.publish(&node.volume("writer", "data", "rw,uid=1000")).ok();
    let pod = node.pod("writer", WRITER);
    goes_on(node);
    pod
}

fn goes_on(node: &Node) {
    let lines = || node.read("writer", "counted").unwrap_or_default().lines().count();
    let before = lines();
    rig::wait_until("the pod writes", || lines() > before + 2);
}

fn finish_writer(node: &Node, pod: &Process) {
    goes_on(node);
    fs::write(node.target("writer").join("stop"), "").unwrap();
    let count: usize = pod.wait().ok().stdout.parse().unwrap();
    node.unpublish("writer").ok();
    let expected: String = (1..=count).map(|n| format!("{n}\n")).collect();
    assert_eq!(String::from_utf8(node.rig.bucket.get("data/counted")).unwrap(), expected);
}

fn hold_uploads(node: &Node) -> Gate {
    let gate = Gate::closed();
    node.rig.proxy.on(|r: &Request| r.key == "out/model" && r.writes(), Action::Hold(gate.clone()));
    node.publish(&node.volume("one", "out", "rw")).ok();
    fs::write(node.target("one").join("model"), "weights").unwrap();
    gate.wait_for(1);
    gate
}

#[test]
fn a_pod_notices_no_kill_of_the_driver_or_of_a_server() {
    let node = Node::new();
    let container = node.start();
    let pod = start_writer(&node);
    for _ in 0..2 {
        container.kill_driver();
        container.wait_until_ready();
        goes_on(&node);
        kill(container.processes("server")[0], Signal::SIGKILL);
        goes_on(&node);
    }
    assert!(node.condition("writer")["abnormal"].is_null());
    finish_writer(&node, &pod);
}

#[test]
fn in_a_rolling_update_the_new_container_takes_the_mounts() {
    let node = Node::new();
    let mut old = node.start();
    let pod = start_writer(&node);
    node.publish(&node.volume("reader", "data", "ro,prefetch=off")).ok();
    for _ in 0..2 {
        let new = node.start();
        rig::wait_until("the old one has nothing left", || {
            ["csi", "csi-worker", "server"].iter().all(|it| old.processes(it).is_empty())
        });
        assert!(!old.is_ready() && old.process.is_running());
        kill(old.first_process(), Signal::SIGTERM);
        old.process.wait().ok();
        old = new;
        goes_on(&node);
        assert!(node.condition("writer")["abnormal"].is_null());
    }
    assert_eq!(node.read("reader", "a").unwrap(), "alpha");
    node.unpublish("reader").ok();
    finish_writer(&node, &pod);
    assert_eq!((node.count("mounts"), old.processes("server").len()), (0, 0));
}

#[test]
fn a_driver_that_is_killed_while_it_takes_a_mount_over_breaks_nothing() {
    let node = Node::new();
    let container = node.start();
    let (pod, keeper) = (start_writer(&node), container.processes("csi-worker")[0]);
    kill(keeper, Signal::SIGSTOP);
    container.kill_driver();
    // A worker whose driver dies before it has given the order just ends. One that has it opens the mount's directory.
    let has_its_order = |worker: &_| {
        let open = fs::read_dir(format!("/proc/{worker}/fd")).into_iter().flatten().flatten();
        open.filter_map(|it| it.path().read_link().ok())
            .any(|it| it.parent().is_some_and(|it| it.ends_with("mounts")))
    };
    let keepers = || container.processes("csi-worker").into_iter().filter(has_its_order).count();
    rig::wait_until("a new keeper waits for the old", || keepers() == 2);
    kill(container.processes("csi")[0], Signal::SIGKILL);
    rig::wait_until("and another", || keepers() == 3);
    kill(keeper, Signal::SIGCONT);
    container.wait_until_ready();
    goes_on(&node);
    assert_eq!(node.condition("writer")["abnormal"], serde_json::Value::Null);
    finish_writer(&node, &pod);
}

#[test]
fn a_container_that_is_stopping_hands_its_mounts_to_a_new_one() {
    let node = Node::new();
    let old = node.start();
    let pod = start_writer(&node);
    kill(old.first_process(), Signal::SIGTERM);
    goes_on(&node);
    let _new = node.start();
    old.process.wait().ok();
    finish_writer(&node, &pod);
}

#[test]
fn the_old_driver_carries_on_if_the_new_one_cannot_serve_a_mount() {
    let node = Node::new();
    let old = node.start();
    let pod = start_writer(&node);
    // The new server fails after the old one has gone, when it finds no certificates.
    node.rig.set_env("AWS_CA_BUNDLE", node.rig.path("absent.pem"));
    let new = node.container();
    rig::wait_until("it has failed", || new.process.log().contains("the running driver carries on"));
    old.wait_until_ready();
    assert!(!new.is_ready() && new.process.log().contains("absent.pem"));
    drop(new);
    finish_writer(&node, &pod);
}

#[test]
fn a_container_that_is_told_to_stop_stays_until_its_pods_have_gone() {
    let node = Node::new();
    let container = node.start();
    let pod = start_writer(&node);
    kill(container.first_process(), Signal::SIGTERM);
    std::thread::sleep(std::time::Duration::from_secs(1));
    finish_writer(&node, &pod);
    container.process.wait().ok();
}

#[test]
fn a_drain_goes_on_under_the_next_driver() {
    let node = Node::new();
    let old = node.start();
    let gate = hold_uploads(&node);
    let call = Process::spawn(node.command("csi.sock", "csi.v1.Node/NodeUnpublishVolume", &node.at("one")));
    rig::wait_until("the pod's mount is gone", || !node.target("one").exists());
    let _new = node.start();
    drop(old);
    assert_ne!(call.wait().code, Some(0));
    gate.open();
    rig::wait_until("a retry succeeds", || node.unpublish("one").code == Some(0));
    assert_eq!(node.rig.bucket.get("out/model"), b"weights");
}

#[test]
fn what_a_vanished_pod_owed_is_delivered_though_the_whole_container_was_killed() {
    let node = Node::new();
    let old = node.start();
    let gate = hold_uploads(&node);
    let credentials =
        fs::read_dir(node.path("state/mounts")).unwrap().next().unwrap().unwrap().path().join("credentials");
    assert_eq!(fs::metadata(&credentials).unwrap().permissions().mode() & 0o777, 0o600);
    drop(old);
    nix::mount::umount(&node.target("one")).unwrap();
    fs::remove_dir_all(node.path("pods/one")).unwrap();
    node.rig.proxy.clear_rules();
    let _new = node.start();
    rig::wait_until("all is tidied", || {
        node.count("mounts") + node.count("targets") + node.count("spool") == 0
    });
    assert_eq!(node.rig.bucket.get("out/model"), b"weights");
    drop(gate);
}

#[test]
fn a_mount_that_died_with_its_container_is_reported_and_mounted_again() {
    let node = Node::new();
    let old = node.start();
    let gate = hold_uploads(&node);
    drop(old);
    gate.open();
    let _new = node.start();
    assert!(node.condition("one")["message"].as_str().unwrap().contains("daemon has ended"));
    node.publish(&node.volume("one", "out", "rw")).ok();
    assert_eq!(node.read("one", "model").unwrap(), "weights");
    node.unpublish("one").ok();
}

/// The fixture is what a node has of one writer after a reboot.
#[test]
fn a_state_directory_of_format_1_opens_and_a_newer_one_is_refused() {
    let node = Node::new();
    let fixture = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/csi-1");
    for (name, bytes) in rig::files_under(fixture) {
        let text = String::from_utf8(bytes).unwrap().replace("s3://bucket/", &node.rig.url(""));
        let text = text.replace("/var/lib/kubelet", node.path("").to_str().unwrap());
        rig::write_file(node.path("state").join(name), text);
    }
    let volume = node.volume("one", "data", "rw");
    let driver = node.start();
    assert_eq!(node.condition("one")["abnormal"], true);
    node.publish(&volume).ok();
    assert_eq!((node.read("one", "a").unwrap().as_str(), node.count("mounts")), ("alpha", 1));
    drop(driver);

    rig::write_file(node.path("state/targets/other.json"), r#"{"format": 2}"#);
    let refusing = node.container();
    rig::wait_until("it says why", || refusing.process.log().contains("format 2, and needs a newer warmfs"));
}
