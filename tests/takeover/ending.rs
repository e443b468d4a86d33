//! Takeover beside the start and the end of a mount.

use std::fs;
use std::thread;

use rig::{Kind, Process, Request, Signal};

use crate::{hold, replace_server};

#[test]
fn status_and_metrics_count_restarts_and_name_the_cause() {
    let (rig, port) = (rig::new!(), rig::free_port());
    rig.bucket.put("data/a", "alpha");
    let mount = rig.mount("data", &format!("metrics=127.0.0.1:{port}"));
    let before = mount.status();
    mount.daemon.end_server(Signal::SIGABRT);
    let after = mount.status();
    assert_eq!((&after["pid"], &before["restarts_total"]), (&before["pid"], &0.into()));
    assert_ne!(after["server_pid"], before["server_pid"]);
    assert!(after["uptime_seconds"].as_f64() > before["uptime_seconds"].as_f64());
    assert!(rig.warmfs(["status", &mount.arg("")]).ok().stdout.contains("SIGABRT"));
    let mut socket = std::net::TcpStream::connect(("127.0.0.1", port)).unwrap();
    std::io::Write::write_all(&mut socket, b"GET /metrics HTTP/1.0\r\n\r\n").unwrap();
    let text = std::io::read_to_string(socket).unwrap();
    assert!(
        text.contains("\nwarmfs_restarts_total 1\n")
            && text.contains("last_restart_cause=\"it got SIGABRT\""),
        "{text}"
    );
}

#[test]
fn a_server_that_keeps_dying_ends_the_mount_and_frees_its_callers() {
    let rig = rig::new!();
    rig.bucket.put("data/a", "alpha");
    let (mount, gate) = (rig.mount("data", "prefetch=off"), hold(&rig, |r: &Request| r.kind == Kind::Get));
    thread::scope(|scope| {
        let reader = scope.spawn(|| fs::read(mount.join("a")));
        for servers in 1..=5 {
            gate.wait_for(servers);
            mount.daemon.end_server(Signal::SIGABRT);
        }
        mount.daemon.wait().fails(1, "5 servers in a row have failed").fails(1, "SIGABRT");
        assert!(reader.join().unwrap().is_err());
    });
    rig.warmfs(["unmount", &mount.arg("")]).ok();
}

#[test]
fn a_takeover_that_cannot_work_ends_the_mount_with_its_cause() {
    let rig = rig::new!();
    let mount = rig.mount("out", "rw");
    fs::remove_dir_all(rig.spool_dir()).unwrap();
    mount.kill_server();
    mount.daemon.wait().fails(1, "could not take over").fails(1, "spool");
}

#[test]
fn with_restart_off_the_mount_ends_with_its_server() {
    let rig = rig::new!();
    let (mount, gate) = (rig.mount("out", "rw,restart=off"), hold(&rig, |r: &Request| r.key == "out/a"));
    mount.write("a", "alpha");
    gate.wait_for(1);
    rig.warmfs(["upgrade", &mount.arg("")]).fails(1, "restart=off");
    mount.kill_server();
    mount.daemon.wait().fails(1, "restart=off");
    assert_eq!(fs::read_dir(mount.path()).unwrap_err().raw_os_error(), Some(libc::ENOTCONN));
    gate.open();
    assert_eq!(mount.remount().read("a"), b"alpha");
}

#[test]
fn a_drain_goes_on_however_it_was_begun() {
    for way in ["unmount", "umount", "signal"] {
        let rig = rig::new!();
        let (mount, gate) = (rig.mount("out", "rw"), hold(&rig, |r: &Request| r.key == "out/a"));
        mount.write("a", "alpha");
        gate.wait_for(1);
        let command = (way == "unmount").then(|| Process::spawn(rig.command([way, &mount.arg("")])));
        match way {
            "umount" => nix::mount::umount(mount.path()).unwrap(),
            "signal" => mount.daemon.signal(Signal::SIGTERM),
            _ => thread::sleep(std::time::Duration::from_millis(500)),
        }
        rig::wait_until("it is unmounted", || command.is_some() || !rig::is_mounted(mount.path()));
        replace_server(&mount);
        gate.open();
        command.map(|command| command.wait().ok());
        mount.daemon.wait().ok();
        assert_eq!(
            (rig.bucket.get("out/a"), rig::is_mounted(mount.path())),
            (b"alpha".into(), false),
            "{way}"
        );
    }
}

#[test]
fn dirs_carry_on_though_one_of_them_is_closed() {
    let (rig, source) = (rig::new!(), rig::TempDir::new());
    rig::write_file(source.join("a"), "alpha");
    let dirs = [
        format!("in=file://{}", source.display()),
        format!("one={},rw", rig.url("one")),
        format!("two={},rw", rig.url("two")),
    ];
    let mount = rig.mount_at(&rig.mount_point(), dirs.iter().flat_map(|dir| ["--dir", dir]), "");
    ["one/a", "two/a"].iter().for_each(|name| mount.write(name, mount.read("in/a")));
    replace_server(&mount);
    rig.warmfs(["unmount", &mount.arg("one")]).ok();
    replace_server(&mount);
    mount.write("two/b", mount.read("in/a"));
    assert_eq!(mount.terminate().code, Some(0));
    assert_eq!(
        [rig.bucket.files("one").len(), rig.bucket.files("two").len(), mount.list("").len()],
        [1, 2, 0]
    );
}

#[test]
fn a_job_runs_through_kills_and_is_sealed() {
    let (rig, point) = (rig::new!(), rig::TempDir::new());
    rig.bucket.put("data/a", "alpha");
    let script = r#"set -e; cd "$1"; exec 3>out/log.txt
        for n in 1 2 3; do
            cat in/a >&3; kill -9 "$("$0" status . --json | sed 's/.*"server_pid":\([0-9]*\).*/\1/')"
        done"#;
    let (dirs, report) =
        ([format!("in={}", rig.url("data")), format!("out={},rw", rig.url("out"))], rig.path("report"));
    let mut command =
        rig.command_with(["run", "--seal", "--dir", &dirs[0], "--dir", &dirs[1], "--report"], "");
    command.arg(&report).arg(&*point).args(["--", "sh", "-c", script]).arg(rig.binary()).arg(&*point);
    assert_eq!(rig::run(command).ok().stderr.matches("replacing the server").count(), 3);
    assert_eq!(rig.bucket.get("out/log.txt"), b"alphaalphaalpha");
    let report: serde_json::Value = serde_json::from_slice(&fs::read(report).unwrap()).unwrap();
    assert!(report["outputs"][0]["manifest_sha256"].is_string(), "{report}");
}

/// The thread that tells the kernel of a change then waits for a directory, whose call only the next server answers.
/// Recent kernels don't make it wait.
#[test]
fn a_server_that_is_killed_while_it_invalidates_is_replaced() {
    let rig = rig::new!();
    rig.bucket.put("out/dir/a", "alpha");
    let mount = rig.mount("out", "rw,writers=many,consistency=snapshot");
    assert_eq!(mount.read("dir/a"), b"alpha");
    let server = mount.daemon.server_pid().unwrap();
    let stat = |task: &std::path::Path| fs::read_to_string(task.join("stat")).unwrap_or_default();
    let mut tasks = fs::read_dir(format!("/proc/{server}/task")).unwrap().map(|task| task.unwrap().path());
    let invalidator = tasks.find(|task| stat(task).contains("(invalidate)")).unwrap();
    assert_eq!(fs::read_dir(invalidator.join("fd")).unwrap().count(), 1);
    rig.bucket.put("out/dir/a", "changed");
    // With several writers, mkdir waits for the store, and has its parent locked meanwhile.
    let gate = hold(&rig, |r: &Request| r.writes());
    thread::scope(|scope| {
        let maker = scope.spawn(|| fs::create_dir(mount.join("dir/sub")));
        gate.wait_for(1);
        let refresh = Process::spawn(rig.command(["refresh", &mount.arg("dir")]));
        rig::wait_until("the invalidation waits, or is done", || {
            stat(&invalidator).contains(") D") || !refresh.is_running()
        });
        mount.kill_server();
        gate.wait_for(2);
        gate.open();
        maker.join().unwrap().unwrap();
        refresh.wait().ok();
    });
    assert_eq!(mount.read("dir/a"), b"changed");
}
