//! Facts about this machine and this process: what defaults take from them, and what identifies them.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use nix::unistd::{User, getgid, getuid};

pub(super) struct Host {
    /// The environment, without what is empty or not UTF-8.
    pub variables: HashMap<String, String>,
    pub memory_bytes: u64,
    pub uid: u32,
    pub gid: u32,
}

impl Host {
    pub fn this() -> Self {
        Self {
            variables: std::env::vars_os()
                .filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)))
                .filter(|(_, value)| !value.is_empty())
                .collect(),
            memory_bytes: memory_limit(),
            uid: getuid().as_raw(),
            gid: getgid().as_raw(),
        }
    }

    /// No machine in particular.
    pub fn any() -> Self {
        Self { variables: [("HOME".into(), "/".into())].into(), memory_bytes: 1 << 30, uid: 0, gid: 0 }
    }

    pub fn cache_dir(&self) -> PathBuf {
        self.own_dir("XDG_CACHE_HOME", ".cache").unwrap_or_else(|| self.homeless().join("cache"))
    }

    pub fn spool_dir(&self) -> PathBuf {
        self.own_dir("XDG_STATE_HOME", ".local/state").unwrap_or_else(|| self.homeless()).join("spool")
    }

    /// The password database stands in for `HOME`, so that a mount made at boot and a later
    /// `recover` from a shell agree on the spool.
    pub fn home(&self) -> Option<PathBuf> {
        self.directory("HOME").or_else(|| registered_home(self.uid)).filter(|home| home != Path::new("/"))
    }

    fn own_dir(&self, variable: &str, under_home: &str) -> Option<PathBuf> {
        let base = self.directory(variable).or_else(|| Some(self.home()?.join(under_home)))?;
        Some(base.join("warmfs"))
    }

    fn directory(&self, variable: &str) -> Option<PathBuf> {
        self.variables.get(variable).map(PathBuf::from).filter(|path| path.is_absolute())
    }

    fn homeless(&self) -> PathBuf {
        format!("/var/tmp/warmfs-{}", self.uid).into()
    }
}

fn registered_home(uid: u32) -> Option<PathBuf> {
    Some(User::from_uid(uid.into()).ok()??.dir).filter(|dir| dir.is_dir())
}

/// Sets a missing `HOME` from the password database. The AWS SDK finds its configuration, credentials and
/// SSO tokens through that variable alone, and so do many programs that a `credential_process` names.
///
/// # Safety
///
/// The process must have no other thread yet.
pub unsafe fn supply_home() {
    if std::env::var_os("HOME").is_none_or(|home| home.is_empty())
        && let Some(home) = registered_home(getuid().as_raw())
    {
        // SAFETY: there is no other thread to read the environment.
        unsafe { std::env::set_var("HOME", home) };
    }
}

/// The cores that this process may use. Finding that out reads several cgroup files, so it is done once.
pub fn cores() -> usize {
    static CORES: LazyLock<usize> =
        LazyLock::new(|| std::thread::available_parallelism().map_or(1, usize::from));
    *CORES
}

/// Empty if it can't be read.
pub fn host_name() -> String {
    std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default().trim().to_owned()
}

/// Differs after each boot. It keeps the kernel's newline, which the cache's stored fingerprints include.
pub fn boot_id() -> Option<String> {
    std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()
}

/// The bytes of memory that this process may use: the machine's, or its cgroup's if that is less.
fn memory_limit() -> u64 {
    // SAFETY: sysconf only reads system constants.
    let (pages, page_bytes) =
        unsafe { (libc::sysconf(libc::_SC_PHYS_PAGES), libc::sysconf(libc::_SC_PAGESIZE)) };
    let physical = (pages.max(0) as u64).saturating_mul(page_bytes.max(0) as u64);
    let membership = std::fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    cgroup_limit(Path::new("/sys/fs/cgroup"), &membership).map_or(physical, |limit| limit.min(physical))
}

/// The tightest limit on the groups in `membership` or on any above them. In a container the named
/// group may not be visible; its limit is then the one at the root.
pub(super) fn cgroup_limit(root: &Path, membership: &str) -> Option<u64> {
    let mut files = Vec::new();
    for line in membership.lines() {
        let Some((controllers, group)) = line.split_once(':').and_then(|(_, rest)| rest.split_once(':'))
        else {
            continue;
        };
        for group in Path::new(group.trim_start_matches('/')).ancestors() {
            if controllers.is_empty() {
                files.extend(["memory.max", "memory.high"].map(|name| root.join(group).join(name)));
            } else if controllers.split(',').any(|controller| controller == "memory") {
                files.push(root.join("memory").join(group).join("memory.limit_in_bytes"));
            }
        }
    }
    files.iter().filter_map(|file| std::fs::read_to_string(file).ok()?.trim().parse().ok()).min()
}
