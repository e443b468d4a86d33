//! The only code that knows fuser: mounts, requests to `fs` calls, and errors to errno.

mod adapter;
mod convert;
mod dispatch;
pub mod figures;
mod kernel;

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use fuser::{Config, MountOption, Session, SessionACL};
use tokio_util::sync::CancellationToken;

use crate::config::Options;
use crate::fs::Fs;
use adapter::Adapter;
use kernel::Connection;

/// The kernel overshoots each run of reads by up to twice this, which sparse readers pay for.
const READAHEAD_KIB: u32 = 256;

pub enum Target {
    Path(PathBuf),
    /// A `/dev/fuse` descriptor that someone else has mounted.
    Fd(OwnedFd),
}

/// A file system being served. Dropping this changes nothing: it is served until it is unmounted.
pub struct Mount {
    ended: CancellationToken,
}

impl Mount {
    /// Blocking, and needs a tokio context. Returns once the kernel is being answered.
    pub fn start(fs: Arc<Fs>, target: Target, options: &Options) -> io::Result<Self> {
        let runtime = tokio::runtime::Handle::current();
        let has_passthrough = Arc::new(AtomicBool::new(false));
        let mut config = config(&fs, options);
        let threads = config.n_threads.unwrap_or(1);
        let adapter =
            Adapter::new(fs.clone(), runtime.clone(), threads, stack_depth(options), has_passthrough.clone());
        let (session, path) = match target {
            Target::Path(path) => (Session::new(adapter, &path, &config)?, Some(path)),
            Target::Fd(fd) => {
                // Cloning needs /dev/fuse, which an unprivileged container lacks.
                config.clone_fd = false;
                (Session::from_fd(adapter, fd, config.acl, config)?, None)
            }
        };
        let device = session.as_fd().try_clone_to_owned()?;
        fs.attach(Connection::start(device, session.notifier(), &has_passthrough)?);
        let ended = CancellationToken::new();
        let ending = ended.clone().drop_guard();
        std::thread::Builder::new().name("fuse".into()).spawn(move || {
            if let Err(error) = session.run() {
                tracing::error!("the FUSE session of {} failed: {error}", fs.location());
            }
            runtime.spawn(async move {
                fs.handles.release_closed_handles().await;
                drop(ending);
            });
        })?;
        path.map(|path| widen_readahead(&path));
        Ok(Self { ended })
    }

    /// Returns when the kernel has let go, by any means, and the files that were closed are queued.
    pub async fn ended(&self) {
        self.ended.cancelled().await;
    }
}

fn config(fs: &Fs, options: &Options) -> Config {
    let mut config = Config::default();
    config.mount_options = vec![
        // The option string has no way to quote a comma or a backslash.
        MountOption::FSName(fs.location().to_string().replace([',', '\\'], "_")),
        // A direct mount ignores `MountOption::Subtype`.
        MountOption::CUSTOM("subtype=warmfs".into()),
        if fs.is_writable() { MountOption::RW } else { MountOption::RO },
        MountOption::NoDev,
        MountOption::NoSuid,
    ];
    config.mount_options.extend(options.kernel_flags.iter().filter_map(|flag| match flag.as_str() {
        "noexec" => Some(MountOption::NoExec),
        "noatime" => Some(MountOption::NoAtime),
        "sync" => Some(MountOption::Sync),
        "dirsync" => Some(MountOption::DirSync),
        _ => None,
    }));
    if options.allow_other {
        config.mount_options.push(MountOption::DefaultPermissions);
        config.acl = SessionACL::All;
    }
    // With more threads than cores, each request wakes a sleeping one where a running one would have done.
    config.n_threads = Some(std::thread::available_parallelism().map_or(1, usize::from).clamp(2, 32));
    config.clone_fd = true;
    config
}

/// Backing files on overlayfs need 2, which in turn keeps this mount from being an overlay layer.
fn stack_depth(options: &Options) -> u32 {
    use nix::sys::statfs::{OVERLAYFS_SUPER_MAGIC, statfs};
    let is_stacked =
        |dir: &PathBuf| statfs(dir).is_ok_and(|it| it.filesystem_type() == OVERLAYFS_SUPER_MAGIC);
    1 + u32::from(options.cache_dirs.iter().chain([&options.spool_dir]).any(is_stacked))
}

/// INIT can only lower the kernel's 128 KiB; root can raise it afterwards.
fn widen_readahead(mount_point: &Path) -> Option<()> {
    use std::os::unix::fs::MetadataExt;
    let device = std::fs::metadata(mount_point).ok()?.dev();
    let setting = format!("/sys/class/bdi/{}:{}/read_ahead_kb", libc::major(device), libc::minor(device));
    std::fs::write(setting, READAHEAD_KIB.to_string()).ok()
}
