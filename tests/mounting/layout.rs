//! Several prefixes under one mount point.

use std::fs::{self, File};
use std::io::{Read, Write};

use rig::{MIB, Mount, Rig, is_mounted};

use crate::with_data;

/// The dataset, the model and the checkpoints of one job.
fn mount_job(rig: &Rig, options: &str) -> Mount {
    let dirs = [("data", "ro"), ("model", "ro"), ("out", "rw")];
    let dirs = dirs.map(|(name, access)| format!("--dir={name}={},{access}", rig.url(name)));
    rig.mount_at(&rig.mount_point(), dirs, options)
}

#[test]
fn each_dir_takes_its_own_fast_path() {
    let rig = rig::new!();
    let (weights, checkpoint) = (rig::data(1, 32 * MIB), rig::data(2, 8 * MIB));
    rig.bucket.put_many((0..50).map(|n| (format!("data/{n}.jpg"), rig::data(n, 4096))));
    rig.bucket.put("model/weights", &weights);
    let mount = mount_job(&rig, "");
    rig::assert_same(&mount.read("data/7.jpg"), &rig::data(7, 4096));
    rig::assert_same(&mount.read("model/weights"), &weights);
    mount.write("out/checkpoint", &checkpoint);

    let status = mount.status();
    let mounts = status["mounts"].as_array().unwrap();
    let paths: Vec<_> = mounts.iter().map(|mount| mount["fast_path"].as_str().unwrap()).collect();
    assert_eq!(paths, ["no_open", "passthrough", "passthrough"], "{status}");

    mount.unmount();
    rig::assert_same(&rig.bucket.get("out/checkpoint"), &checkpoint);
    assert_eq!(fs::read_dir(mount.path()).unwrap().count(), 0);
}

#[test]
fn dirs_go_together_or_one_by_one() {
    let rig = with_data();
    rig.bucket.put("model/weights", "weights");
    let mount = mount_job(&rig, "");
    let other = format!("--dir=other={}", rig.url("data"));
    rig.warmfs_with(["mount", &other, &mount.arg("")], "").fails(1, "already mounted");

    let open = File::create(mount.join("out/log")).unwrap();
    rig.warmfs(["unmount", &mount.arg("")]).fails(1, "out is busy");
    assert_eq!(mount.read("data/a"), b"alpha");
    drop(open);

    rig.warmfs(["unmount", &mount.arg("out")]).ok();
    assert!(rig.bucket.exists("out/log") && !is_mounted(mount.join("out")));
    assert_eq!(mount.read("model/weights"), b"weights");
    mount.sync().ok();
    mount.unmount();
    assert!(!is_mounted(mount.path()));
}

#[test]
fn dead_dirs_are_cleared_together() {
    let rig = with_data();
    rig.bucket.put("model/weights", "weights");
    let mount = mount_job(&rig, "");
    mount.kill();
    let mount = mount.remount();
    assert_eq!(mount.read("data/a"), b"alpha");
    mount.kill();
    rig.warmfs(["unmount", &mount.arg("")]).ok();
    assert!(!is_mounted(mount.path()));
}

#[test]
fn a_toml_file_gives_the_layout_and_the_metrics_address() {
    let rig = with_data();
    let (address, data, out) = (format!("127.0.0.1:{}", rig::free_port()), rig.url("data"), rig.url("out"));
    let toml = format!(
        "metrics = '{address}'\n[dir.in]\nsource = '{data}'\n[dir.out]\nsource = '{out}'\nrw = true\n"
    );
    fs::write(rig.path("job.toml"), toml).unwrap();
    let point = rig.mount_point();
    rig.warmfs_with(["mount", "job.toml", crate::arg(&point)], "").ok();
    fs::copy(point.join("in/a"), point.join("out/b")).unwrap();
    assert_eq!(fs::write(point.join("in/b"), "").unwrap_err().raw_os_error(), Some(libc::EROFS));

    let (mut scrape, mut text) = (std::net::TcpStream::connect(address).unwrap(), String::new());
    scrape.write_all(b"GET /metrics HTTP/1.1\r\nHost: node\r\nConnection: close\r\n\r\n").unwrap();
    scrape.read_to_string(&mut text).unwrap();
    assert!(text.contains("warmfs_store_get_total"), "{text}");

    rig.warmfs(["unmount", crate::arg(&point)]).ok();
    assert_eq!(rig.bucket.get("out/b"), b"alpha");
}
