//! Callers that fork, get signals, or live in a PID namespace that the daemon can't see.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::thread::JoinHandleExt;
use std::path::Path;
use std::time::Duration;

use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, sigaction};
use rig::{Action, Gate, Link, MIB, Mount, Process, Rig, Signal, data};

use crate::checkpoint::{committed, save};

fn mount_in_a_namespace(rig: &Rig, options: &str) -> Mount {
    rig.use_pid_namespace();
    let mount = rig.mount("out", options);
    assert_eq!(mount.status()["pid"], 1);
    mount
}

/// Runs `script` in the mount, and returns while the shell still has its files open.
fn keep_open(rig: &Rig, mount: &Mount, script: &str) -> Process {
    let mut shell = rig.program("bash");
    shell.args(["-ec", &format!("cd \"$0\"; {script}; echo ready >&2; exec sleep 600")]).arg(mount.path());
    let shell = Process::spawn(shell);
    rig::wait_until("the files are open", || !shell.log().is_empty());
    assert_eq!(shell.log(), "ready\n");
    shell
}

#[test]
fn a_handled_signal_fails_no_call_from_another_namespace() {
    extern "C" fn handle(_: libc::c_int) {}
    /// One `read`, since the looping ones of `std` would hide an `EINTR`.
    fn read_once(path: &Path, flags: i32) -> io::Result<()> {
        let mut block = [0; 4096];
        let len = File::options().read(true).custom_flags(flags).open(path)?.read(&mut block)?;
        rig::assert_same(&block[..len], &data(1, MIB)[..4096]);
        Ok(())
    }
    type Call = fn(&Path) -> io::Result<()>;
    // Each call is held at its first request whose target has this text.
    let calls: [(&str, &str, Call); 3] = [
        ("buffered", "buffered/file", |path| read_once(path, 0)),
        ("direct", "direct/file", |path| read_once(path, libc::O_DIRECT)),
        ("unlisted", "unlisted", |path| fs::metadata(path).map(drop)),
    ];
    let handler = SigAction::new(SigHandler::Handler(handle), SaFlags::SA_RESTART, SigSet::empty());
    // SAFETY: the handler does nothing.
    unsafe { sigaction(Signal::SIGUSR1, &handler) }.unwrap();

    let rig = rig::new!();
    let mount = mount_in_a_namespace(&rig, "rw,prefetch=off,metadata_ttl=0s");
    for (dir, held, call) in calls {
        rig.bucket.put(&format!("out/{dir}/file"), data(1, MIB));
        let (gate, path) = (Gate::closed(), mount.join(dir).join("file"));
        rig.proxy.on(move |r| r.target.contains(held), Action::Hold(gate.clone()));
        let caller = std::thread::spawn(move || call(&path));
        gate.wait_for(1);
        for _ in 0..10 {
            // SAFETY: the thread has not been joined, so its id is valid.
            unsafe { libc::pthread_kill(caller.as_pthread_t(), libc::SIGUSR1) };
            std::thread::sleep(Duration::from_millis(50));
        }
        gate.open();
        caller.join().unwrap().unwrap_or_else(|error| panic!("the {dir} call failed: {error}"));
    }
}

#[test]
fn a_killed_caller_in_another_namespace_is_freed() {
    let rig = rig::new!();
    rig.bucket.put("out/large", data(1, 16 * MIB));
    let mount = mount_in_a_namespace(&rig, "rw,prefetch=off,timeout=2s");
    // The download before the append never stalls, and outlasts the test's patience.
    rig.proxy.set_link(Link { total_down: 100_000, ..Link::default() });
    let mut shell = rig.program("sh");
    shell.args(["-c", "echo more >> \"$0\""]).arg(mount.join("large"));
    let caller = Process::spawn(shell);
    rig::wait_until("the download is under way", || rig.proxy.bytes_down() > 50_000);
    caller.signal(Signal::SIGKILL);
    assert_eq!(caller.wait().code, None);
}

#[test]
fn the_exit_of_a_forked_child_in_another_namespace_holds_nothing_back() {
    let rig = rig::new!();
    let mount = mount_in_a_namespace(&rig, "rw");
    let shell = keep_open(&rig, &mount, "exec 3> progress.txt; echo started >&3; (:)");
    save(&mount, "checkpoint-1", "1");
    rig.warmfs(["sync", &mount.arg(""), "--timeout", "20s"]).ok();
    assert_eq!(committed(&rig, "checkpoint-1").as_deref(), Some("1"));
    assert!(!rig.bucket.exists("out/progress.txt"));
    shell.kill();
    rig::wait_until("the file is stored", || rig.bucket.exists("out/progress.txt"));
    assert_eq!(rig.bucket.get("out/progress.txt"), b"started\n");
}

#[test]
fn sync_returns_after_a_fork_with_many_open_files() {
    let rig = rig::new!();
    let mount = rig.mount("out", "rw");
    let _shell =
        keep_open(&rig, &mount, "ulimit -n 4096; for n in {1..2000}; do exec {fd}> part-$n; done; (:)");
    mount.write("_SUCCESS", "");
    mount.sync().ok();
    assert_eq!(crate::stored(&rig), ["out/_SUCCESS"]);
    // Or it would start on 2,000 uploads when the shell ends.
    mount.kill();
}

#[test]
fn a_daemon_that_is_the_first_process_of_its_namespace_delivers_on_sigterm() {
    let rig = rig::new!();
    let mount = mount_in_a_namespace(&rig, "rw");
    save(&mount, "checkpoint-1", "1");
    mount.terminate().ok();
    assert_eq!(committed(&rig, "checkpoint-1").as_deref(), Some("1"));
}
