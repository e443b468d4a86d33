//! Who may read what, and where secrets must not appear.

use std::fs::{Permissions, read_to_string, set_permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::process::CommandExt;

use rig::{Kind, Mount, Output, Reply, Rig};

const NOBODY: u32 = 65534;

fn cat_as_nobody(rig: &Rig, mount: &Mount) -> Output {
    set_permissions(rig.path(""), Permissions::from_mode(0o755)).unwrap();
    let mut cat = rig.program("cat");
    cat.arg(mount.join("a")).uid(NOBODY).gid(NOBODY);
    rig::run(cat)
}

#[test]
fn others_get_in_only_with_allow_other_and_then_by_the_modes() {
    let rig = rig::new!();
    rig.bucket.put("data/a", "bytes");
    for options in ["allow_other", "allow_other,file_mode=0600,uid=65534"] {
        assert_eq!(cat_as_nobody(&rig, &rig.mount("data", options)).ok().stdout, "bytes", "{options}");
    }
    for options in ["", "allow_other,file_mode=0600", "allow_other,dir_mode=0700"] {
        let mount = rig.mount("data", options);
        // The kernel's caches must not let anyone past the check.
        mount.read("a");
        cat_as_nobody(&rig, &mount).fails(1, "Permission denied");
    }
}

#[test]
fn cache_and_spool_are_private_wherever_they_default_to() {
    let rig = rig::new!();
    rig.bucket.put("data/a", "bytes");
    rig.unset_env("XDG_CACHE_HOME");
    rig.unset_env("XDG_STATE_HOME");
    let point = rig.mount_point();
    let point = point.to_str().unwrap();
    rig.warmfs(["mount", &rig.url("data"), point, "-o", "rw"]).ok();
    for dir in ["home/.cache/warmfs", "home/.local/state/warmfs/spool"] {
        assert_eq!(rig.path(dir).metadata().unwrap().mode() & 0o777, 0o700, "{dir}");
    }
    rig.warmfs(["unmount", point]).ok();
}

#[test]
fn no_secret_reaches_the_log_status_metrics_mount_table_command_line_or_disk() {
    const PASSWORD: &str = "a-shared-cache-password";
    let rig = rig::new!();
    rig.bucket.put("data/a", "bytes");
    let (port, point, log) = (rig::free_port(), rig.mount_point(), rig.path("log"));
    let point = point.to_str().unwrap();
    // Nothing listens there, so the log has cause to name the address.
    let shared = format!("valkey://:{PASSWORD}@127.0.0.1:{}", rig::free_port());
    let options = format!("rw,log_level=trace,log_file=log,metrics=127.0.0.1:{port},shared_cache={shared}");
    let mounting = rig.warmfs_with(["mount", &rig.url("data"), point], &options).ok();
    let refusal =
        rig.proxy.on(|r| r.kind == Kind::Put && r.key == "data/b", Reply::error(403, "AccessDenied"));
    std::fs::read(format!("{point}/a")).unwrap();
    std::fs::write(format!("{point}/b"), "more").unwrap();
    let syncing = rig.warmfs(["sync", point]).fails(1, "AccessDenied");

    let status = rig.warmfs(["status", point, "--json"]).json();
    let mut seen = vec![
        mounting.stdout + &mounting.stderr + &syncing.stderr,
        status.to_string(),
        rig.warmfs(["status", point]).ok().stdout,
        rig.warmfs_with(["doctor", &rig.url("data")], &options).stdout,
        crate::monitoring::get(port, "/metrics"),
        read_to_string("/proc/self/mountinfo").unwrap(),
        read_to_string(format!("/proc/{}/cmdline", status["pid"])).unwrap(),
        read_to_string(&log).unwrap(),
    ];
    assert!(refusal.fired() > 0 && seen.last().unwrap().contains("AccessDenied"));
    for dir in [rig.cache_dir(), rig.spool_dir()] {
        seen.extend(rig::files_under(dir).values().map(|bytes| String::from_utf8_lossy(bytes).into()));
    }
    for secret in [PASSWORD, &rig.bucket.endpoint.secret_key] {
        assert_eq!(seen.iter().find(|text| text.contains(secret)), None);
    }
}
