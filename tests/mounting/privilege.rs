//! Mounts without root, and what other users may do.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;

use nix::mount::MsFlags;
use rig::{MIB, wait_until};

use crate::namespace::script;
use crate::{arg, has_exited, with_data};

#[test]
fn without_root_everything_works_and_status_says_why_it_is_slower() {
    let rig = with_data();
    let weights = rig::data(1, 16 * MIB);
    rig.bucket.put("model/weights", &weights);
    let steps = r#"mkdir mnt cache spool
        chown 65534 mnt cache spool
        nobody() { as_user 65534 "$@"; }
        nobody warmfs mount -o "$OPTS" mnt \
            --dir "data=$S3/data" --dir "model=$S3/model" --dir "out=$S3/out,rw"
        nobody cp mnt/data/a mnt/model/weights mnt/out
        nobody cmp mnt/model/weights mnt/out/weights
        nobody sh -ec 'exec 3> mnt/out/b
            kill -9 "$(warmfs status mnt --json | sed "s/.*\"server_pid\":\([0-9]*\).*/\1/")"
            cat mnt/data/a >&3
            warmfs upgrade mnt'
        nobody warmfs status mnt --json
        warmfs sync mnt/out
        fails as_user 65533 warmfs unmount mnt
        nobody sh -c 'exec 3< mnt/out/a; ! warmfs unmount mnt/out'
        nobody warmfs unmount mnt
        test -z "$(ls mnt)"

        nobody warmfs mount "$S3/data" mnt -o "$OPTS" --json > mounted
        kill -9 "$(sed 's/.*"pid":\([0-9]*\).*/\1/' mounted)"
        while nobody stat -f mnt > /dev/null; do sleep 0.1; done
        nobody warmfs mount "$S3/data" mnt -o "$OPTS"
        warmfs unmount mnt
        fails is_mounted mnt"#;
    let output = rig::run(script(&rig, steps)).ok();
    for said in ["obeys only uid 65534 and root", "out is busy", "cleared a dead mount"] {
        assert!(output.stderr.contains(said), "{said}: {output}");
    }
    let mounts = &output.json()["mounts"];
    assert_eq!((&output.json()["restarts_total"], rig.bucket.get("out/b")), (&1.into(), b"alpha".into()));
    assert_eq!(mounts[0]["fast_path"], "no_open");
    assert_eq!(mounts[2]["fast_path"], "off");
    assert!(mounts[2]["fast_path_reason"].as_str().unwrap().contains("CAP_SYS_ADMIN"), "{mounts}");
    rig::assert_same(&rig.bucket.get("out/weights"), &weights);
}

#[test]
fn unmount_is_answered_though_the_kernel_takes_long_to_finish_it() {
    let rig = with_data();
    let steps = r#"mkdir mnt cache slow
        chown 65534 mnt cache
        printf '#!/bin/sh\n%s "$@" || exit\n[ "$1" != -u ] || sleep 4\n' "$(command -v fusermount3)" > slow/fusermount3
        chmod +x slow/fusermount3
        PATH=$PWD/slow:$PATH as_user 65534 warmfs mount "$S3/data" mnt -o "$OPTS"
        as_user 65534 warmfs unmount mnt
        fails is_mounted mnt"#;
    rig::run(script(&rig, steps)).ok();
}

#[test]
fn the_owner_of_the_files_may_use_a_mount_that_root_made_but_not_end_it() {
    let rig = with_data();
    rig.warmfs_with(["seal", &rig.url("data")], "cache_dir=none").ok();
    let steps = r#"mkdir mnt
        warmfs mount mnt -o "allow_other,$OPTS" --dir "data=$S3/data,uid=65534" --dir "out=$S3/out,rw,uid=65534" \
            --dir "other=$S3/other,rw,uid=65533"
        alice() { as_user 65534 "$@"; }
        alice cp mnt/data/a mnt/out
        for command in status sync refresh prefetch evict; do alice warmfs $command mnt/out; done
        alice warmfs verify mnt/data
        for command in "unmount mnt/out" "set mnt/out -o log_level=info" "upgrade mnt/out" "sync mnt/other"; do
            alice warmfs $command 2>&1 | grep -q 'permission denied'
        done
        as_user 65532 warmfs status mnt/out 2>&1 | grep -q 'permission denied'
        warmfs unmount mnt"#;
    rig::run(script(&rig, steps)).ok();
    assert_eq!(rig.bucket.get("out/a"), b"alpha");
}

#[test]
fn a_device_that_cannot_be_opened_is_named() {
    let rig = with_data();
    let steps = r#"mkdir mnt cache
        chown 65534 mnt cache
        chmod 600 /dev/fuse
        fails as_user 65534 warmfs mount "$S3/data" mnt -o "$OPTS""#;
    let said = rig::run(script(&rig, steps)).ok().stderr;
    assert!(said.contains("warmfs: cannot open /dev/fuse") && said.contains("chmod 0666"), "{said}");
}

#[test]
fn allow_other_lets_the_kernel_check_modes_and_opens_no_control() {
    let rig = with_data();
    let steps = r#"mkdir private open closed
        warmfs mount "$S3/data" private -o "$OPTS"
        warmfs mount "$S3/data" open -o "rw,allow_other,$OPTS"
        warmfs mount "$S3/data" closed -o "allow_other,file_mode=600,$OPTS"
        as_user 65534 cat open/a
        fails as_user 65534 touch open/b
        fails as_user 65534 cat private/a
        fails as_user 65534 cat closed/a
        for command in status sync refresh unmount; do
            as_user 65534 warmfs $command open 2>&1 | grep -q 'permission denied'
        done
        is_mounted open"#;
    assert_eq!(rig::run(script(&rig, steps)).ok().stdout, "alpha");
}

#[test]
fn a_descriptor_that_someone_else_mounted_is_served() {
    let rig = rig::new!();
    let (point, device) =
        (rig.mount_point(), File::options().read(true).write(true).open("/dev/fuse").unwrap());
    let fd = device.as_raw_fd();
    let data = format!("fd={fd},rootmode=40000,user_id=0,group_id=0");
    nix::mount::mount(Some("handed"), &point, Some("fuse"), MsFlags::empty(), Some(data.as_str())).unwrap();
    let name = format!("/dev/fd/{fd}");
    let mut mounting = rig.command_with(["mount", &rig.url("out"), &name, "--json"], "rw");
    // SAFETY: fcntl is safe between fork and exec.
    unsafe {
        mounting.pre_exec(move || Ok(nix::errno::Errno::result(libc::fcntl(fd, libc::F_SETFD, 0)).map(drop)?))
    };
    let pid = rig::run(mounting).ok().json()["pid"].as_u64().unwrap();
    let kernel_names_it =
        fs::read_to_string(format!("/proc/self/fdinfo/{fd}")).unwrap().contains("fuse_connection");
    drop(device);

    fs::write(point.join("model"), "weights").unwrap();
    rig.warmfs(["sync", if kernel_names_it { arg(&point) } else { &name }]).ok();
    assert_eq!(rig.bucket.get("out/model"), b"weights");
    let status = rig.warmfs(["status", &name, "--json"]).ok().json();
    assert_eq!(status["pid"], pid);
    let server = nix::unistd::Pid::from_raw(status["server_pid"].as_i64().unwrap() as i32);
    nix::sys::signal::kill(server, rig::Signal::SIGKILL).unwrap();
    fs::write(point.join("last"), "last").unwrap();
    wait_until("umount", || nix::mount::umount(&point).is_ok());
    wait_until("the daemon exits", || has_exited(pid));
    assert_eq!(rig.bucket.get("out/last"), b"last");
}
