//! Each call, with the spec's codes.

use std::fs;
use std::os::unix::fs::MetadataExt;

use rig::{Action, Gate, Kind, Process, Reply, Request};
use serde_json::json;

use crate::kubelet::*;

#[test]
fn kubelet_finds_the_driver_and_learns_what_it_can_do() {
    let (node, none) = (Node::new(), json!({}));
    let _driver = node.start();
    let register = |method: &str, request| {
        let method = format!("pluginregistration.Registration/{method}");
        rig::run(node.command("registry/csi.warmfs.io-reg.sock", &method, request)).ok().json()
    };
    assert_eq!(
        register("GetInfo", &none),
        json!({"type": "CSIPlugin", "name": "csi.warmfs.io", "endpoint": node.path("csi.sock"), "supportedVersions": ["1.0.0"]})
    );
    let ask = |method| node.call(method, &none).ok().json();
    assert_eq!(ask("Node/NodeGetInfo")["nodeId"], "node-1");
    register("NotifyRegistrationStatus", &json!({"plugin_registered": true}));
    assert_eq!(ask("Identity/GetPluginInfo")["name"], "csi.warmfs.io");
    assert_eq!(ask("Identity/GetPluginCapabilities"), none);
    assert_eq!(ask("Identity/Probe")["ready"]["value"], true);
    let kinds = ["GET_VOLUME_STATS", "VOLUME_CONDITION", "VOLUME_MOUNT_GROUP"];
    assert_eq!(
        ask("Node/NodeGetCapabilities")["capabilities"],
        json!(kinds.map(|it| json!({"rpc": {"type": it}})))
    );
    node.call("Node/NodeStageVolume", &none).fails(UNIMPLEMENTED, "NodeStageVolume");
}

#[test]
fn a_pod_writes_through_its_group_and_every_call_can_be_repeated() {
    let node = Node::new();
    let (_driver, mut volume) = (node.start(), node.volume("one", "data", ""));
    volume["volume_capability"]["mount"] = json!({"volume_mount_group": "2000", "mount_flags": ["noatime"]});
    node.publish(&volume).ok();
    node.rig.proxy.reset();
    node.publish(&volume).ok();
    assert_eq!(node.rig.proxy.count(Kind::Put), 0);
    node.pod("one", "mkdir out; cp a out/b; echo -n ,beta >> out/b; echo -n 2 >> a").wait().ok();
    let stats = node.call("Node/NodeGetVolumeStats", &node.at("one")).ok().json();
    assert!(
        stats["usage"][0]["total"].is_string() && stats["volumeCondition"]["abnormal"].is_null(),
        "{stats}"
    );

    volume["readonly"] = true.into();
    node.publish(&volume).fails(ALREADY_EXISTS, "another volume or options");
    for _ in 0..2 {
        node.unpublish("one").ok();
        assert_eq!(
            [node.rig.bucket.get("data/out/b"), node.rig.bucket.get("data/a")],
            [&b"alpha,beta"[..], b"alpha2"]
        );
    }
    assert!(!node.target("one").exists());
    assert_eq!(["mounts", "targets", "spool"].map(|dir| node.count(dir)), [0; 3]);
    node.call("Node/NodeGetVolumeStats", &node.at("one")).fails(NOT_FOUND, "not published");
}

#[test]
fn read_only_outranks_options_and_a_revision_needs_no_word_of_it() {
    let node = Node::new();
    let _driver = node.start();
    node.rig.bucket.put("sealed/a", "alpha");
    node.rig.warmfs_with(["seal", &node.rig.url("sealed")], "").ok();
    let mut volumes = [
        node.volume("flag", "data", "rw"),
        node.volume("mode", "data", "overlay"),
        node.volume("sealed", "sealed", ""),
    ];
    volumes[0]["readonly"] = true.into();
    volumes[1]["volume_capability"]["access_mode"]["mode"] = "MULTI_NODE_READER_ONLY".into();
    for (pod, volume) in ["flag", "mode", "sealed"].into_iter().zip(volumes) {
        node.publish(&volume).ok();
        assert_eq!(node.pod(pod, "cat a").wait().ok().stdout, "alpha");
        assert_eq!(fs::write(node.target(pod).join("b"), "").unwrap_err().raw_os_error(), Some(libc::EROFS));
        node.unpublish(pod).ok();
    }
}

#[test]
fn text_as_people_write_it_in_yaml_and_secrets_is_understood() {
    let node = Node::new();
    let _driver = node.start();
    let mut volume = node.volume("one", "data", "ro,\r\n  UID = 7\nfile-mode=0444\n");
    for name in ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"] {
        volume["secrets"][name] = format!("\u{feff}{}\r\n", volume["secrets"][name].as_str().unwrap()).into();
    }
    volume["volume_context"]["source"] = format!(" {}/\n", node.rig.url("data")).into();
    node.publish(&volume).ok();
    let file = fs::metadata(node.target("one").join("a")).unwrap();
    assert_eq!((file.uid(), file.mode() & 0o777), (7, 0o444));
}

#[test]
fn a_request_that_cannot_work_gets_its_code_and_leaves_nothing() {
    let node = Node::new();
    let _driver = node.start();
    let mistakes = [
        ("/volume_id", json!(""), INVALID_ARGUMENT, "volume_id"),
        ("/target_path", json!(""), INVALID_ARGUMENT, "path is missing"),
        ("/target_path", json!("mount"), INVALID_ARGUMENT, "absolute"),
        ("/volume_capability", json!(null), INVALID_ARGUMENT, "volume_capability"),
        ("/volume_capability", json!({"block": {}}), FAILED_PRECONDITION, "block"),
        ("/volume_context", json!({}), INVALID_ARGUMENT, "source"),
        ("/volume_context", json!({"bucket": "b"}), INVALID_ARGUMENT, "no attribute \"bucket\""),
        ("/volume_context/options", json!("timeout=soon"), INVALID_ARGUMENT, "timeout"),
        ("/volume_context/options", json!("rw,fast_path=no_open"), INVALID_ARGUMENT, "needs ro"),
        ("/volume_context/source", json!("s3://no-such-bucket/x"), NOT_FOUND, "no-such-bucket"),
        ("/volume_context/source", json!(node.rig.url("empty")), FAILED_PRECONDITION, "empty"),
        ("/secrets/AWS_SECRET_ACCESS_KEY", json!("a-wrong-secret"), PERMISSION_DENIED, "denied"),
        ("/secrets/AWS_SECRET_ACCESS_KEY", json!(""), INVALID_ARGUMENT, "needs both"),
    ];
    for (field, value, code, cause) in mistakes {
        let mut volume = node.volume("one", "data", "ro");
        *volume.pointer_mut(field).unwrap() = value;
        assert!(!node.publish(&volume).fails(code, cause).stderr.contains("a-wrong-secret"));
        assert_eq!((node.count("mounts"), node.count("targets"), node.target("one").exists()), (0, 0, false));
    }
    node.unpublish("one").ok();
    node.call("Node/NodeUnpublishVolume", &json!({"volume_id": "a"})).fails(INVALID_ARGUMENT, "path");
}

#[test]
fn a_publish_that_kubelet_gave_up_on_is_finished_for_its_retry() {
    let (node, gate) = (Node::new(), Gate::closed());
    let (_driver, volume) = (node.start(), node.volume("one", "data", "ro,prefetch=all"));
    node.rig.proxy.on(|r: &Request| r.key == "data/a", Action::Hold(gate.clone()));
    let first = Process::spawn(node.command("csi.sock", "csi.v1.Node/NodePublishVolume", &volume));
    gate.wait_for(1);
    first.kill();
    node.publish(&volume).fails(ABORTED, "another call");
    gate.open();
    rig::wait_until("a retry succeeds", || node.publish(&volume).code == Some(0));
    assert_eq!((node.read("one", "a").unwrap().as_str(), node.count("mounts")), ("alpha", 1));
}

#[test]
fn unpublish_fails_until_the_store_has_the_files() {
    let node = Node::new();
    let _driver = node.start();
    node.publish(&node.volume("one", "out", "rw")).ok();
    let refusal = node
        .rig
        .proxy
        .on(|r: &Request| r.key == "out/model" && r.writes(), Reply::error(403, "AccessDenied"));
    fs::write(node.target("one").join("model"), "weights").unwrap();
    let condition =
        rig::wait_for("it is abnormal", || Some(node.condition("one")).filter(|it| it["abnormal"] == true));
    assert!(condition["message"].as_str().unwrap().contains("model"), "{condition}");
    for _ in 0..2 {
        node.unpublish("one").fails(UNAVAILABLE, "model");
    }
    refusal.remove();
    rig::wait_until("a retry succeeds", || node.unpublish("one").code == Some(0));
    assert_eq!((node.rig.bucket.get("out/model"), node.count("spool")), (b"weights".into(), 0));
}
