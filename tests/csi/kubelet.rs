//! A node: its directories, the driver's container, kubelet's calls, and a pod's view.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use nix::mount::MsFlags;
use rig::{Output, Process, Rig, TempDir};
use serde_json::{Value, json};

pub struct Node {
    pub rig: Rig,
    /// A shared mount, as `/var/lib/kubelet` is.
    root: TempDir,
}

/// In its own PID and mount namespaces. Dropping it kills everything in there.
pub struct Container {
    pub process: Process,
    ready_file: PathBuf,
}

/// Only this node's directory stays shared with the test. Copies of other tests' mounts would keep those alive.
const ENTER: &str = r#"set -e
mount --make-private /
mount --make-private /proc
awk -v own="$0" '$5 != own && index($5, own "/") != 1 && /warmfs-rig/ { print $5 }' /proc/self/mountinfo >"$HOME/others.$$"
while read -r point; do mount -c --make-private "$point" 2>/dev/null || true; done <"$HOME/others.$$"
sort -r "$HOME/others.$$" | while read -r point; do umount -icl "$point" 2>/dev/null || true; done
mount -t proc proc /proc
exec "$@""#;

impl Node {
    pub fn new() -> Self {
        let (rig, root) = (rig::new!(), TempDir::new());
        rig.bucket.put("data/a", "alpha");
        for flags in [MsFlags::MS_BIND, MsFlags::MS_PRIVATE, MsFlags::MS_SHARED] {
            nix::mount::mount(Some(&*root), &*root, None::<&str>, flags, None::<&str>).unwrap();
        }
        Self { rig, root }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.root.join(name)
    }

    pub fn container(&self) -> Container {
        let (mut command, ready_file) = (self.rig.program("unshare"), self.rig.mount_point().join("ready"));
        command.args(["--mount", "--propagation=unchanged", "--pid", "--kill-child", "sh", "-c", ENTER]);
        command.arg(&*self.root).arg(self.rig.binary()).args(["csi", "--node-id", "node-1", "--ready-file"]);
        command.arg(&ready_file).arg("--state-dir").arg(self.path("state"));
        command.arg("--endpoint").arg(format!("unix://{}", self.path("csi.sock").display()));
        command.arg("--registration-dir").arg(self.path("registry"));
        Container { process: Process::spawn(command), ready_file }
    }

    pub fn start(&self) -> Container {
        let container = self.container();
        container.wait_until_ready();
        container
    }

    pub fn command(&self, socket: &str, method: &str, request: &Value) -> Command {
        let mut command = self.rig.program("grpcurl");
        command.args([
            "-plaintext",
            "-authority",
            "localhost",
            "-max-time",
            "80",
            "-d",
            &request.to_string(),
        ]);
        command.args(["-import-path", concat!(env!("CARGO_MANIFEST_DIR"), "/tests/csi")]);
        command.args(["-proto", "calls.proto", "-proto", "registration.proto"]);
        command.arg(format!("unix://{}", self.path(socket).display())).arg(method);
        command
    }

    pub fn call(&self, method: &str, request: &Value) -> Output {
        rig::run(self.command("csi.sock", &format!("csi.v1.{method}"), request))
    }

    /// An inline volume of a pod in the namespace `team`, with the store's keys in a Secret.
    pub fn volume(&self, pod: &str, prefix: &str, options: &str) -> Value {
        let store = &self.rig.bucket.endpoint;
        fs::create_dir_all(self.path(&format!("pods/{pod}"))).unwrap();
        json!({
            "volume_id": format!("volume-of-{pod}"),
            "target_path": self.target(pod),
            "volume_capability": {"mount": {}, "access_mode": {"mode": "SINGLE_NODE_WRITER"}},
            "secrets": {"AWS_ACCESS_KEY_ID": store.access_key, "AWS_SECRET_ACCESS_KEY": store.secret_key},
            "volume_context": {
                "source": self.rig.url(prefix),
                "options": options,
                "csi.storage.k8s.io/ephemeral": "true",
                "csi.storage.k8s.io/pod.name": pod,
                "csi.storage.k8s.io/pod.namespace": "team",
                "csi.storage.k8s.io/serviceAccount.name": "default",
            },
        })
    }

    pub fn target(&self, pod: &str) -> PathBuf {
        self.path(&format!("pods/{pod}/mount"))
    }

    pub fn read(&self, pod: &str, name: &str) -> std::io::Result<String> {
        fs::read_to_string(self.target(pod).join(name))
    }

    pub fn publish(&self, volume: &Value) -> Output {
        self.call("Node/NodePublishVolume", volume)
    }

    pub fn at(&self, pod: &str) -> Value {
        json!({"volume_id": format!("volume-of-{pod}"), "path": self.target(pod)})
    }

    pub fn unpublish(&self, pod: &str) -> Output {
        self.call("Node/NodeUnpublishVolume", &self.at(pod))
    }

    pub fn condition(&self, pod: &str) -> Value {
        self.call("Node/NodeGetVolumeStats", &self.at(pod)).ok().json()["volumeCondition"].take()
    }

    pub fn count(&self, dir: &str) -> usize {
        fs::read_dir(self.path("state").join(dir)).map_or(0, Iterator::count)
    }

    /// Runs a script as uid 1000 with the group 2000, in namespaces of its own, in its own bind mount of the volume.
    pub fn pod(&self, pod: &str, script: &str) -> Process {
        let mut command = self.rig.program("unshare");
        let enter = r#"mount --bind "$0" "$1" && cd "$1" && exec setpriv --reuid 1000 --regid 1000 --groups 2000 sh -ec "$2""#;
        command.args(["--mount", "--pid", "--kill-child", "sh", "-c", enter]);
        command.arg(self.target(pod)).arg(self.rig.mount_point()).arg(script);
        Process::spawn(command)
    }
}

fn children(parent: u32) -> Vec<u32> {
    let tasks = fs::read_dir(format!("/proc/{parent}/task")).into_iter().flatten().flatten();
    let lists = tasks.filter_map(|task| fs::read_to_string(task.path().join("children")).ok());
    lists.collect::<String>().split_whitespace().map(|pid| pid.parse().unwrap()).collect()
}

pub fn kill(pid: u32, signal: rig::Signal) {
    nix::sys::signal::kill(nix::unistd::Pid::from_raw(pid.cast_signed()), signal).unwrap();
}

impl Container {
    pub fn is_ready(&self) -> bool {
        self.ready_file.exists()
    }

    pub fn wait_until_ready(&self) {
        rig::wait_until("the driver is ready", || {
            assert!(self.process.is_running(), "{}", self.process.log());
            self.is_ready()
        });
    }

    pub fn first_process(&self) -> u32 {
        children(self.process.pid())[0]
    }

    /// Those below the first process that run this subcommand.
    pub fn processes(&self, subcommand: &str) -> Vec<u32> {
        let (mut all, mut at) = (children(self.first_process()), 0);
        while at < all.len() {
            all.extend(children(all[at]));
            at += 1;
        }
        // While a process dies its children pass from thread to thread, so a walk can meet one twice.
        let (start, mut seen) = (format!("warmfs\0{subcommand}\0"), std::collections::HashSet::new());
        all.retain(|pid| seen.insert(*pid));
        all.retain(|pid| {
            fs::read(format!("/proc/{pid}/cmdline")).is_ok_and(|it| it.starts_with(start.as_bytes()))
        });
        all
    }

    pub fn kill_driver(&self) {
        fs::remove_file(&self.ready_file).unwrap();
        kill(self.processes("csi")[0], rig::Signal::SIGKILL);
    }
}

impl Drop for Container {
    fn drop(&mut self) {
        let first = children(self.process.pid());
        self.process.kill();
        let is_gone = |pid: &u32| !Path::new(&format!("/proc/{pid}/ns/pid")).exists();
        rig::wait_until("the container is gone", || first.iter().all(is_gone));
        if std::thread::panicking() {
            eprintln!("{}", self.process.log());
        }
    }
}

/// grpcurl's exit codes.
pub const INVALID_ARGUMENT: i32 = 64 + 3;
pub const NOT_FOUND: i32 = 64 + 5;
pub const ALREADY_EXISTS: i32 = 64 + 6;
pub const PERMISSION_DENIED: i32 = 64 + 7;
pub const FAILED_PRECONDITION: i32 = 64 + 9;
pub const ABORTED: i32 = 64 + 10;
pub const UNIMPLEMENTED: i32 = 64 + 12;
pub const UNAVAILABLE: i32 = 64 + 14;
