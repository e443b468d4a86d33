//! Whether this kernel, and this process's privileges, allow a mount and passthrough.

use std::fs::{File, read_to_string};
use std::io::{BufRead, BufReader};

use super::Check;

const CAP_SYS_ADMIN: u64 = 1 << 21;

pub(super) fn fuse(allow_other: bool) -> Check {
    if let Err(crate::fuse::NoDevice { cause, fix }) = crate::fuse::check_device() {
        return Check::fail("fuse", format!("cannot open /dev/fuse: {cause}"), fix);
    }
    if is_admin() {
        return Check::ok("fuse", "/dev/fuse opens, and this user may mount");
    }
    let path = std::env::var_os("PATH").unwrap_or_default();
    let mut dirs = std::env::split_paths(&path).chain(["/usr/bin", "/bin"].map(Into::into));
    if !dirs.any(|dir| dir.join("fusermount3").is_file() || dir.join("fusermount").is_file()) {
        let fix = "install the fuse3 package; in a container, add --cap-add SYS_ADMIN";
        return Check::fail("fuse", "this user may not mount, and there is no fusermount3", fix);
    }
    let allowed = |conf: String| conf.lines().any(|line| line.trim() == "user_allow_other");
    if allow_other && !nix::unistd::getuid().is_root() && !read_to_string("/etc/fuse.conf").is_ok_and(allowed)
    {
        let fix = "add the line user_allow_other to /etc/fuse.conf";
        return Check::fail("fuse", "only root may use allow_other here", fix);
    }
    Check::ok("fuse", "/dev/fuse opens, and fusermount3 mounts for this user")
}

/// The kernel's release, and whether that is before 6.9, which brought both passthrough and resending.
fn release() -> (String, bool) {
    let release = read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default().trim().to_owned();
    let version: Vec<u32> = release.split(['.', '-']).take(2).filter_map(|part| part.parse().ok()).collect();
    (release, version[..] < [6, 9][..])
}

pub(super) fn restart(is_wanted: bool) -> Check {
    let loss = "so a mount ends with its server, and can't be upgraded; closed files stay in the spool";
    match release() {
        _ if !is_wanted => Check::ok("restart", format!("it is off, {loss}")),
        (release, true) => Check::warn(
            "restart",
            format!("Linux {release} can't resend calls, {loss}"),
            "use Linux 6.9 or later",
        ),
        (release, false) => {
            Check::ok("restart", format!("Linux {release} lets a new server take over a mount"))
        }
    }
}

pub(super) fn passthrough() -> Check {
    let (release, is_old) = release();
    let (lack, fix) = if is_old {
        (format!("Linux {release} is too old"), "use Linux 6.9 or later")
    } else if built_without_passthrough() {
        (format!("Linux {release} was built without it"), "use a kernel with CONFIG_FUSE_PASSTHROUGH")
    } else if !is_admin() || !is_in_first_user_namespace() {
        ("this user lacks CAP_SYS_ADMIN on the host".into(), "mount as root, with -o allow_other,uid=USER")
    } else {
        return Check::ok("passthrough", format!("Linux {release} and this user's privileges allow it"));
    };
    Check::warn("passthrough", format!("{lack}, so large files and writes go through the daemon"), fix)
}

fn is_admin() -> bool {
    let status = read_to_string("/proc/self/status").unwrap_or_default();
    let mask =
        status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("CapEff:")?.trim(), 16).ok());
    mask.is_some_and(|mask| mask & CAP_SYS_ADMIN != 0)
}

fn is_in_first_user_namespace() -> bool {
    read_to_string("/proc/self/uid_map")
        .map_or(true, |map| map.split_whitespace().eq(["0", "0", "4294967295"]))
}

/// True only where the kernel's symbols show FUSE, and no passthrough among them.
fn built_without_passthrough() -> bool {
    let Ok(symbols) = File::open("/proc/kallsyms") else { return false };
    let mut has_fuse = false;
    for line in BufReader::new(symbols).lines().map_while(Result::ok) {
        if line.contains(" fuse_passthrough") {
            return false;
        }
        has_fuse |= line.contains(" fuse_");
    }
    has_fuse
}
