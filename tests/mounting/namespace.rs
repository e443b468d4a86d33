//! Shell scripts on a machine where warmfs is installed and anyone may open `/dev/fuse`.
//!
//! That machine is a mount and PID namespace, so this one isn't changed and nothing outlives the script.

use std::process::Command;

use rig::Rig;

/// Copies of other tests' mounts would keep those alive, so they go first.
const PRELUDE: &str = r#"
set -eu
awk '/ - fuse/ { print $5 }' /proc/self/mountinfo | sort -r | while read -r point; do
    umount -icl "$(printf %b "$point")" 2>/dev/null || true
done
mkdir system
mount -t tmpfs -o mode=755 tmpfs system
mknod -m 666 system/fuse c 10 229
mount --bind system/fuse /dev/fuse
mkdir system/sbin system/run
touch system/warmfs
mount --bind "$BINARY" system/warmfs
for name in warmfs mount.warmfs umount.fuse.warmfs; do ln -s "$PWD/system/warmfs" "system/sbin/$name"; done
mount -t overlay -o "lowerdir=$PWD/system/sbin:/sbin" overlay /sbin
if [ -d /run/mount ]; then mount --bind system/run /run/mount; fi
PATH=/sbin:$PATH
as_user() { uid=$1; shift; setpriv --reuid "$uid" --regid "$uid" --clear-groups "$@"; }
fails() { if "$@"; then echo "expected a failure: $*" >&2; exit 99; fi; }
is_mounted() { grep -qF " $PWD/$1 " /proc/self/mountinfo; }
set -x
"#;

/// The script starts in the rig's directory, with the rig's options in `$OPTS` and its bucket in `$S3`.
pub fn script(rig: &Rig, script: &str) -> Command {
    let mut command = rig.program("unshare");
    command.args([
        "--mount",
        "--pid",
        "--kill-child",
        "--mount-proc",
        "sh",
        "-c",
        &format!("{PRELUDE}{script}"),
    ]);
    command.env("BINARY", rig.binary()).env("OPTS", rig.options(""));
    command.env("S3", rig.url("").trim_end_matches('/'));
    command
}
