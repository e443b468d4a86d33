//! Our side's calls to the kernel: backing files and invalidation.

use std::collections::BTreeSet;
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use fuser::{BackingId, INodeNo, Notifier};
use tokio::sync::oneshot;

use super::notify::{Notice, Notices};
use crate::fs::{Kernel, Names};
use crate::index::NodeId;

nix::ioctl_write_ptr!(backing_close, 229, 2, u32);

pub struct Connection {
    device: OwnedFd,
    obstacle: Option<String>,
    can_expire: bool,
    notices: Notices,
}

impl Connection {
    /// `device` is the session's own descriptor.
    pub fn start(device: BorrowedFd, notifier: Notifier, has_passthrough: bool) -> io::Result<Arc<Self>> {
        // A probe for support. It names a directory that doesn't exist, so it takes no lock.
        let probed = notifier.expire_entry(INodeNo(u64::MAX), "probe".as_ref());
        let can_expire = !probed.is_err_and(|error| error.raw_os_error() == Some(libc::ENOTSUP));
        let notices = Notices::start(notifier, device.as_raw_fd())?;
        let mut connection =
            Self { device: device.try_clone_to_owned()?, obstacle: None, can_expire, notices };
        // Negotiation succeeds without the privilege; only a registration shows whether we have it.
        let probe = File::open("/proc/self/exe").and_then(|file| connection.register_backing(&file));
        connection.obstacle = match probe.map(|id| connection.close_backing(id)) {
            _ if !has_passthrough => Some("this kernel lacks it (it came with Linux 6.9)".into()),
            Err(error) if error.raw_os_error() == Some(libc::EPERM) => {
                Some("it needs root (CAP_SYS_ADMIN)".into())
            }
            _ => None,
        };
        Ok(Arc::new(connection))
    }
}

impl Kernel for Connection {
    fn passthrough_obstacle(&self) -> Option<String> {
        self.obstacle.clone()
    }

    fn register_backing(&self, file: &File) -> io::Result<u32> {
        BackingId::create_raw(&self.device, file)
    }

    fn close_backing(&self, id: u32) {
        // SAFETY: the ioctl only reads the id. It fails once the file system is unmounted, which is harmless.
        let _ = unsafe { backing_close(self.device.as_raw_fd(), &id) };
    }

    fn invalidate(&self, names: Vec<(NodeId, String)>) -> oneshot::Receiver<()> {
        let dirs: BTreeSet<_> = names.iter().map(|(dir, _)| *dir).collect();
        let names = names.into_iter().map(|(dir, name)| Notice::Name(dir, name));
        self.notices.send(names.chain(dirs.into_iter().map(Notice::Inode)))
    }

    fn restat(&self, ids: Vec<NodeId>) -> oneshot::Receiver<()> {
        self.notices.send(ids.into_iter().map(Notice::Attributes))
    }

    fn can_expire(&self) -> bool {
        self.can_expire
    }

    fn expire(&self, dir: NodeId, names: Names) -> oneshot::Receiver<()> {
        self.notices.send(names.map(move |name| Notice::Expiry(dir, name)))
    }
}
