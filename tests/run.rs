//! `warmfs run`: a whole job in one command.

use std::fs;
use std::process::Command;

use rig::{Action, Gate, Kind, Output, Process, Reply, Rig, Signal, is_mounted, wait_until};
use serde_json::Value;

/// A machine whose bucket holds `data/a`.
fn machine() -> Rig {
    let rig = rig::new!();
    rig.bucket.put("data/a", "alpha");
    rig.dir("mnt");
    rig
}

/// A job that reads `mnt/in` and writes `mnt/out`.
fn job(rig: &Rig, flags: &[&str], command: &[&str]) -> Command {
    let dirs = [format!("--dir=in={}", rig.url("data")), format!("--dir=out={},rw", rig.url("out"))];
    let mut job = rig.command_with(["run", "mnt", "--report", "report.json"], "timeout=5s");
    job.args(dirs).args(flags).arg("--").args(command);
    job
}

#[track_caller]
fn run_script(rig: &Rig, flags: &[&str], script: &str) -> Output {
    let output = rig::run(job(rig, flags, &["sh", "-ec", script]));
    assert!(!is_mounted(rig.path("mnt")), "{output}");
    output
}

fn report(rig: &Rig) -> Value {
    serde_json::from_slice(&fs::read(rig.path("report.json")).unwrap()).unwrap()
}

#[test]
fn the_job_ends_when_its_output_is_stored() {
    let (rig, gate) = (machine(), Gate::closed());
    rig.proxy.on(|r| r.kind == Kind::Put && r.key == "out/b", Action::Hold(gate.clone()));
    let running = Process::spawn(job(&rig, &[], &["sh", "-c", "tee mnt/out/b < mnt/in/a"]));
    gate.wait_for(1);
    wait_until("the command ends", || !is_mounted(rig.path("mnt")));
    assert!(running.is_running());
    gate.open();
    assert_eq!(running.wait().ok().stdout, "alpha");
    assert_eq!(rig.bucket.get("out/b"), b"alpha");
    assert_eq!(fs::read_dir(rig.path("mnt")).unwrap().count(), 0);

    let report = report(&rig);
    assert_eq!((&report["exit_code"], &report["error"]), (&0.into(), &Value::Null));
    assert_eq!(report["inputs"][0]["source"], rig.url("data/"));
    assert_eq!(report["requests"]["get"], rig.proxy.count(Kind::Get));
    assert!(report["bytes"]["store"].as_u64() >= Some(5) && report["bytes"]["uploaded"].as_u64() >= Some(5));
    for phase in ["mount_seconds", "command_seconds", "publish_seconds"] {
        assert!(report[phase].as_f64() > Some(0.0), "{report}");
    }
}

#[test]
fn exit_codes_are_those_of_a_shell() {
    let rig = machine();
    assert_eq!(run_script(&rig, &[], "echo kept > mnt/out/log; exit 42").code, Some(42));
    assert_eq!(rig.bucket.get("out/log"), b"kept\n");
    assert_eq!(run_script(&rig, &[], "kill -9 $$").code, Some(137));
    rig::run(job(&rig, &[], &["no-such-program"])).fails(127, "no-such-program");
    rig::run(job(&rig, &[], &["mnt/in/a"])).fails(126, "permission denied");
    assert!(!is_mounted(rig.path("mnt")));
}

#[test]
fn a_failed_upload_fails_the_job() {
    let rig = machine();
    let refusal =
        rig.proxy.on(|r| r.kind == Kind::Put && r.key == "out/model", Reply::error(403, "AccessDenied"));
    run_script(&rig, &["--seal"], "echo weights > mnt/out/model")
        .fails(1, "model")
        .fails(1, "warmfs recover");
    assert!(refusal.fired() > 0 && !rig.bucket.exists("out/_SUCCESS.json"));
    assert_eq!((&report(&rig)["exit_code"], &report(&rig)["command_exit_code"]), (&1.into(), &0.into()));
}

#[test]
fn mistakes_are_found_before_the_command_runs() {
    let rig = machine();
    let attempt = |words: &[&str]| rig.warmfs_with([&["run"], words, &["--", "touch", "ran"]].concat(), "");
    let data = rig.url("data");
    attempt(&[&rig.url("typo"), "mnt", "--report", "report.json"]).fails(1, "typo");
    assert_eq!(report(&rig)["command_exit_code"], Value::Null);
    attempt(&[&data, "mnt", "--seal"]).fails(2, "rw");
    attempt(&[&data, "mnt", "--user", "no-such-user"]).fails(2, "no-such-user");
    attempt(&[&data, "mnt", "--report", "mnt/report.json"]).fails(2, "inside the mount");
    attempt(&[&data, "mnt", "--report", "no/dir/report.json"]).fails(1, "no/dir/report.json");
    rig.warmfs_with(["run", &data, "mnt"], "").fails(2, "COMMAND");
    assert!(!rig.path("ran").exists());
}

#[test]
fn the_command_gets_no_credentials() {
    let rig = machine();
    let secret = "a-dummy-password";
    let hidden = [
        "AWS_SHARED_CREDENTIALS_FILE",
        "AWS_CONFIG_FILE",
        "AWS_SECURITY_TOKEN",
        "AWS_CONTAINER_AUTHORIZATION_TOKEN",
        "MINIO_ROOT_PASSWORD",
        "MC_HOST_local",
        "RCLONE_CONFIG_S3_SECRET_ACCESS_KEY",
    ];
    hidden.iter().for_each(|name| rig.set_env(name, "dummy"));
    rig.set_env("WARMFS_SHARED_CACHE", format!("valkey://127.0.0.1:{}", rig::free_port()));
    rig.set_env("WARMFS_SHARED_PASSWORD", secret);
    rig.set_env("A_COPY", format!("password={secret}"));
    rig.set_env("AWS_BATCH_JOB_ID", "7");
    let environment = run_script(&rig, &[], "env").ok().stdout;
    for gone in hidden.iter().chain(&["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "WARMFS_SHARED", secret])
    {
        assert!(!environment.contains(gone), "{gone} in {environment}");
    }
    assert!(environment.contains("AWS_BATCH_JOB_ID=7") && environment.contains("AWS_REGION="));
}

#[test]
fn the_command_inherits_none_of_the_daemons_settings() {
    let rig = machine();
    let probe = "ulimit -Sn; grep -E '^Sig(Ign|Blk)' /proc/self/status; ls /proc/self/fd";
    let under_limit = |command: Command| {
        let mut shell = rig.program("sh");
        shell.args(["-c", r#"ulimit -Sn 300; exec "$@""#, "sh"]).arg(command.get_program());
        shell.args(command.get_args());
        rig::run(shell).ok().stdout
    };
    let mut plain = Command::new("sh");
    plain.args(["-c", probe]);
    assert_eq!(under_limit(job(&rig, &[], &["sh", "-c", probe])), under_limit(plain));
}

#[test]
fn signals_reach_the_command_and_the_mount_outlasts_it() {
    let rig = machine();
    let script = "trap 'touch warned' USR1; trap 'echo saved > mnt/out/last; exit 3' TERM; touch started
        while [ -e started ]; do sleep 0.05; done";
    let running = Process::spawn(job(&rig, &[], &["sh", "-c", script]));
    wait_until("the command starts", || rig.path("started").exists());
    running.signal(Signal::SIGUSR1);
    wait_until("the warning arrives", || rig.path("warned").exists());
    running.signal(Signal::SIGTERM);
    assert_eq!(running.wait().code, Some(3));
    assert_eq!(rig.bucket.get("out/last"), b"saved\n");
}

#[test]
fn seal_records_the_inputs_and_only_after_success() {
    let rig = machine();
    rig.warmfs_with(["seal", &rig.url("data")], "").ok();
    assert_eq!(run_script(&rig, &["--seal"], "exit 5").code, Some(5));
    assert!(!rig.bucket.exists("out/_SUCCESS.json"));

    run_script(&rig, &["--seal"], "cp mnt/in/a mnt/out/b").ok();
    let (input, output) = (rig.bucket.get("data/_SUCCESS.json"), rig.bucket.get("out/_SUCCESS.json"));
    let manifest: Value = serde_json::from_slice(&output).unwrap();
    assert_eq!(manifest["status"], "complete");
    assert_eq!(manifest["files"][0]["sha256"], rig::sha256(b"alpha"));
    assert_eq!(manifest["inputs"][0]["manifest_sha256"], rig::sha256(&input));
    assert_eq!(report(&rig)["inputs"], manifest["inputs"]);
    assert_eq!(report(&rig)["outputs"][0]["manifest_sha256"], rig::sha256(&output));
    assert!(rig.proxy.requests(Kind::Get).iter().all(|get| get.key != "out/b"));
}

#[test]
fn another_user_gets_the_files_but_not_the_cache_or_the_spool() {
    let rig = machine();
    let script = "id -u; id -G; cp mnt/in/a mnt/out/b; test ! -r cache; test ! -r spool; test ! -r /proc/$PPID/environ";
    assert_eq!(run_script(&rig, &["--user", "4321:8765"], script).ok().stdout, "4321\n8765\n");
    assert_eq!(rig.bucket.get("out/b"), b"alpha");
}
