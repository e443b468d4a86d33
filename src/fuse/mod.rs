//! The only code that knows fuser: mounts, requests to `fs` calls, and errors to errno.

mod adapter;
mod buffers;
mod convert;
mod dispatch;
pub mod figures;
mod kernel;
mod links;
mod notify;
mod resume;

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use fuser::{Config, MountOption, Session, SessionACL};
use tokio_util::sync::CancellationToken;

use crate::config::{Access, FastPath, Options};
use crate::fs::Fs;
use crate::handover::{Handover, Table, Tag, missing};
use adapter::Adapter;
use kernel::Connection;
use resume::Init;

/// The kernel overshoots each run of reads by up to twice this, which sparse readers pay for.
const READAHEAD_KIB: u32 = 256;

const INIT: Table<(), Init> = Table::new(Tag::Init);
const CONNECTION: &str = "kernel-connection";

#[derive(Debug, thiserror::Error)]
#[error("cannot open /dev/fuse: {cause}; {fix}")]
pub struct NoDevice {
    pub cause: io::Error,
    pub fix: &'static str,
}

/// Checks `/dev/fuse` early. If the mount itself failed on it, the error would seem to be about the mount point.
pub fn check_device() -> Result<(), NoDevice> {
    let Err(cause) = std::fs::File::options().read(true).write(true).open("/dev/fuse") else { return Ok(()) };
    let fix = match cause.kind() {
        io::ErrorKind::PermissionDenied => "chmod 0666 /dev/fuse; in a container, allow the device",
        _ => "modprobe fuse; in a container, add --device /dev/fuse",
    };
    Err(NoDevice { cause, fix })
}

pub enum Target {
    Path(PathBuf),
    /// A `/dev/fuse` descriptor that someone else has mounted.
    Fd(OwnedFd),
    /// The connection that the last server left.
    Held,
}

/// A file system being served. Dropping this changes nothing: it is served until it is unmounted.
pub struct Mount {
    ended: CancellationToken,
    handover: Handover,
}

impl Mount {
    /// Blocking, and needs a tokio context. Returns once the kernel is being answered.
    pub fn start(fs: Arc<Fs>, target: Target, options: &Options) -> io::Result<Self> {
        let runtime = tokio::runtime::Handle::current();
        let (agreed, handover) = (Arc::new(OnceLock::new()), fs.handover().clone());
        let mut config = config(&fs, options);
        let threads = config.n_threads.unwrap_or(1);
        let takes_no_open = options.fast_path == FastPath::NoOpen && !fs.is_writable();
        let adapter = Adapter::new(
            fs.clone(),
            runtime.clone(),
            threads,
            stack_depth(options, takes_no_open),
            agreed.clone(),
        );
        buffers::settle();
        let (session, path) = match target {
            Target::Path(path) => (Session::new(adapter, &path, &config)?, Some(path)),
            Target::Fd(fd) => {
                // Cloning needs /dev/fuse, which an unprivileged container lacks.
                config.clone_fd = false;
                (Session::from_fd(adapter, fd, config.acl, config)?, None)
            }
            Target::Held => {
                let init = handover.take_one(INIT)?.ok_or_else(|| missing("connection"))?;
                (resume::session(adapter, handover.file(CONNECTION)?, init, config)?, None)
            }
        };
        let &(init, has_passthrough) = agreed.get().ok_or(io::ErrorKind::NotConnected)?;
        if !Init::can_resend(init) {
            handover.forfeit("this kernel can't send unanswered calls again, which came with Linux 6.9");
        } else if handover.is_on() && !handover.is_resumed() {
            handover.put(INIT, &(), &init);
            handover.hold(CONNECTION, &session);
        }
        fs.attach(Connection::start(session.as_fd(), session.notifier(), has_passthrough)?);
        let ended = CancellationToken::new();
        let ending = ended.clone().drop_guard();
        let takes_writes = fs.is_writable() && handover.is_on();
        let serve = move || {
            if let Err(error) = session.run() {
                tracing::error!("the FUSE session of {} failed: {error}", fs.location());
            }
            runtime.spawn(async move {
                fs.handles.release_closed_handles().await;
                drop(ending);
            });
        };
        buffers::expect(threads, takes_writes);
        std::thread::Builder::new().name("fuse".into()).spawn(serve)?;
        path.map(|path| widen_readahead(&path));
        Ok(Self { ended, handover })
    }

    /// From now on the connection ends with this server.
    pub fn release(&self) {
        self.handover.release(CONNECTION);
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
    config.n_threads = Some(crate::config::cores().clamp(2, 32));
    // Closing a clone fails its unanswered requests, before the next server could get them.
    config.clone_fd = !fs.handover().is_on();
    config
}

/// How many file systems this one stacks on. The kernel allows two, and backing files on overlayfs need both. That
/// keeps the mount from being a layer of an overlayfs itself, so the depth is one wherever passthrough won't be used.
fn stack_depth(options: &Options, takes_no_open: bool) -> u32 {
    use nix::sys::statfs::{OVERLAYFS_SUPER_MAGIC, statfs};
    let is_stacked =
        |dir: &PathBuf| statfs(dir).is_ok_and(|it| it.filesystem_type() == OVERLAYFS_SUPER_MAGIC);
    // Where a writable mount's cache is stacked, it does without passthrough for the revisions in it.
    let dirs = if options.access == Access::Ro {
        &options.cache_dirs[..]
    } else {
        std::slice::from_ref(&options.spool_dir)
    };
    let is_stacked = dirs.iter().any(is_stacked);
    1 + u32::from(is_stacked && options.fast_path != FastPath::Off && !takes_no_open)
}

/// INIT can only lower the kernel's 128 KiB; root can raise it afterwards.
fn widen_readahead(mount_point: &Path) -> Option<()> {
    use rustix::fs::{AtFlags, CWD, StatxFlags, statx};
    // The kernel knows the device, so it need not ask us.
    let found = statx(CWD, mount_point, AtFlags::STATX_DONT_SYNC, StatxFlags::empty()).ok()?;
    let setting = format!("/sys/class/bdi/{}:{}/read_ahead_kb", found.stx_dev_major, found.stx_dev_minor);
    std::fs::write(setting, READAHEAD_KIB.to_string()).ok()
}
