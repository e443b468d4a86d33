//! mount(8), umount(8) and fstab.

use std::os::unix::process::CommandExt;

use rig::{Kind, Process, Proxy, Reply, wait_until};

use crate::namespace::script;
use crate::{arg, hold_upload, with_data};

#[test]
fn mount_and_umount_work_for_both_types_and_umount_waits_for_uploads() {
    for kind in ["warmfs", "fuse.warmfs"] {
        let rig = rig::new!();
        let gate = hold_upload(&rig, "out/model");
        let steps = format!(
            r#"mkdir mnt
            mount -t {kind} "$S3/out" mnt -o "$OPTS"
            echo weights > mnt/model
            umount mnt
            fails is_mounted mnt"#
        );
        let shell = Process::spawn(script(&rig, &steps));
        wait_until("the upload", || {
            !shell.is_running() || rig.proxy.log().iter().any(|e| e.key == "out/model")
        });
        assert!(shell.is_running(), "{}", shell.log());
        gate.open();
        shell.wait().ok();
        assert_eq!(rig.bucket.get("out/model"), b"weights\n");
    }
}

#[test]
fn mount_a_reads_fstab_and_can_be_repeated() {
    let rig = with_data();
    let steps = r#"mkdir one two
        printf '[dir.data]\nsource = "%s"\n' "$S3/data" > job.toml
        echo "$S3/data $PWD/one warmfs defaults,ro,_netdev,nofail,noexec,x-systemd.automount,$OPTS 0 0" > fstab
        echo "$PWD/job.toml $PWD/two warmfs defaults,$OPTS 0 0" >> fstab
        mount -a -T fstab
        mount -a -T fstab
        test "$(grep -c ' - fuse.warmfs ' /proc/self/mountinfo)" = 2
        grep " $PWD/one " /proc/self/mountinfo | grep -q noexec
        cat one/a two/data/a
        fails touch two/data/b
        umount one two/data
        fails grep ' - fuse.warmfs ' /proc/self/mountinfo"#;
    assert_eq!(rig::run(script(&rig, steps)).ok().stdout, "alphaalpha");
}

#[test]
fn unasked_rw_falls_back_to_ro_and_asked_rw_does_not() {
    let rig = with_data();
    let refusal = rig.proxy.on(|r| r.kind == Kind::Put, Reply::error(403, "AccessDenied"));
    let steps = r#"mkdir mnt
        fails warmfs mount "$S3/data" mnt -o "rw,$OPTS"
        mount -t warmfs "$S3/data" mnt -o "$OPTS"
        cat mnt/a
        fails touch mnt/b
        umount mnt"#;
    let output = rig::run(script(&rig, steps)).ok();
    assert!(output.stdout == "alpha" && output.stderr.contains("/data/ read-only: "), "{output}");
    assert!(refusal.fired() >= 2);
}

#[test]
fn netdev_waits_for_the_store_and_needs_no_home() {
    let rig = with_data();
    for name in ["HOME", "XDG_CACHE_HOME", "XDG_STATE_HOME", "XDG_RUNTIME_DIR", "TMPDIR", "AWS_ENDPOINT_URL"]
    {
        rig.unset_env(name);
    }
    // Or the files of the user who runs the tests would be read.
    rig.set_env("AWS_CONFIG_FILE", "/dev/null");
    rig.set_env("AWS_SHARED_CREDENTIALS_FILE", "/dev/null");
    let (port, point) = (rig::free_port(), rig.mount_point());
    let options = rig.options(&format!("ro,_netdev,log_file=log,endpoint=http://127.0.0.1:{port}"));
    let mut helper = rig.command([&rig.url("data"), arg(&point), "-n", "-s", "-o", &options]);
    helper.arg0("/sbin/mount.warmfs");
    let mounting = Process::spawn(helper);
    let log = || std::fs::read_to_string(rig.path("log")).unwrap_or_default();
    wait_until("a failed try", || !mounting.is_running() || log().contains("waiting for the network"));

    let _store = Proxy::start_on(port, rig.bucket.endpoint.address);
    mounting.wait().ok();
    assert_eq!(std::fs::read(point.join("a")).unwrap(), b"alpha");
    rig.warmfs(["unmount", arg(&point)]).ok();
}

#[test]
fn without_home_the_password_database_leads_to_credentials_cache_and_spool() {
    let rig = with_data();
    let steps = r#"mkdir -p mnt registered/.aws
        echo "root:x:0:0::$PWD/registered:/bin/sh" > passwd
        mount --bind passwd /etc/passwd
        echo "[default]
        aws_access_key_id = $AWS_ACCESS_KEY_ID
        aws_secret_access_key = $AWS_SECRET_ACCESS_KEY" | sed 's/^ *//' > registered/.aws/credentials
        unset HOME XDG_CACHE_HOME XDG_STATE_HOME AWS_ACCESS_KEY_ID AWS_SECRET_ACCESS_KEY
        mount -t warmfs "$S3/data" mnt -o "endpoint=$AWS_ENDPOINT_URL"
        cat mnt/a
        echo more > mnt/b
        test -d registered/.cache/warmfs -a -d registered/.local/state/warmfs/spool
        umount mnt
        HOME= warmfs run "$S3/data" mnt -o "$OPTS" -- cat mnt/b"#;
    assert_eq!(rig::run(script(&rig, steps)).ok().stdout, "alphamore\n");
}

#[test]
fn mount_and_umount_work_in_the_namespace_that_they_are_given() {
    let rig = with_data();
    let steps = r#"mkdir mnt
        mkfifo ready
        unshare --mount sh -c 'echo > ready; exec sleep infinity' > /dev/null 2>&1 &
        other=$!
        read -r _ < ready
        mount -N "$other" -t warmfs "$S3/data" "$PWD/mnt" -o "ro,$OPTS"
        fails is_mounted mnt
        cat "/proc/$other/root$PWD/mnt/a"
        umount -N "$other" "$PWD/mnt"
        fails grep ' - fuse.warmfs ' "/proc/$other/mountinfo"
        fails mount.warmfs "$S3/data" mnt -N ready.not -o "$OPTS""#;
    let output = rig::run(script(&rig, steps)).ok();
    assert!(output.stdout == "alpha" && output.stderr.contains("mount namespace ready.not"), "{output}");
}
