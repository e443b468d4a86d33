//! Our side's calls to the kernel: backing files and invalidation.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, mpsc};

use fuser::{BackingId, INodeNo, Notifier};
use tokio::sync::oneshot;

use crate::fs::{Backing, Kernel, Names};
use crate::index::NodeId;

nix::ioctl_write_ptr!(backing_close, 229, 2, u32);

type Invalidation = Box<dyn FnOnce(&Notifier) + Send>;

pub struct Connection {
    device: Arc<OwnedFd>,
    obstacle: Option<String>,
    can_expire: bool,
    invalidations: mpsc::Sender<Invalidation>,
}

struct Registered {
    device: Arc<OwnedFd>,
    id: u32,
}

impl Connection {
    pub fn start(device: OwnedFd, notifier: Notifier, has_passthrough: &AtomicBool) -> io::Result<Arc<Self>> {
        let (invalidations, queue) = mpsc::channel::<Invalidation>();
        // There is no such directory, so this takes no lock.
        let probed = notifier.expire_entry(INodeNo(u64::MAX), "probe".as_ref());
        let can_expire = !probed.is_err_and(|error| error.raw_os_error() == Some(libc::ENOTSUP));
        // Invalidating a name locks its directory, so from inside a request on that directory it would deadlock.
        let thread = std::thread::Builder::new().name("invalidate".into());
        thread.spawn(move || queue.into_iter().for_each(|invalidation| invalidation(&notifier)))?;
        let mut connection = Self { device: Arc::new(device), obstacle: None, can_expire, invalidations };
        // Negotiation succeeds without the privilege; only a registration shows whether we have it.
        let probe = File::open("/proc/self/exe").and_then(|file| connection.register_backing(&file));
        connection.obstacle = match probe {
            _ if !has_passthrough.load(SeqCst) => {
                Some("this kernel lacks it (it came with Linux 6.9)".into())
            }
            Err(error) if error.raw_os_error() == Some(libc::EPERM) => {
                Some("it needs root (CAP_SYS_ADMIN)".into())
            }
            _ => None,
        };
        Ok(Arc::new(connection))
    }

    /// `send` may ignore errors: they mean that the kernel had nothing cached.
    fn notify(&self, send: impl FnOnce(&Notifier) + Send + 'static) -> oneshot::Receiver<()> {
        let (done, finished) = oneshot::channel();
        let _ = self.invalidations.send(Box::new(move |notifier| {
            send(notifier);
            let _ = done.send(());
        }));
        finished
    }
}

impl Kernel for Connection {
    fn passthrough_obstacle(&self) -> Option<String> {
        self.obstacle.clone()
    }

    fn register_backing(&self, file: &File) -> io::Result<Arc<dyn Backing>> {
        Ok(Arc::new(Registered {
            id: BackingId::create_raw(&self.device, file)?,
            device: self.device.clone(),
        }))
    }

    fn invalidate(&self, names: Vec<(NodeId, String)>) -> oneshot::Receiver<()> {
        self.notify(move |notifier| {
            names.iter().for_each(|(dir, name)| drop(notifier.inval_entry(INodeNo(dir.0), name.as_ref())));
            let dirs: std::collections::BTreeSet<_> = names.iter().map(|(dir, _)| dir.0).collect();
            dirs.into_iter().for_each(|dir| drop(notifier.inval_inode(INodeNo(dir), 0, 0)));
        })
    }

    fn can_expire(&self) -> bool {
        self.can_expire
    }

    fn expire(&self, dir: NodeId, names: Names) -> oneshot::Receiver<()> {
        self.notify(move |notifier| {
            names.for_each(|name| drop(notifier.expire_entry(INodeNo(dir.0), name.as_ref())));
        })
    }
}

impl Backing for Registered {
    fn id(&self) -> u32 {
        self.id
    }
}

impl Drop for Registered {
    fn drop(&mut self) {
        // SAFETY: the ioctl only reads the id. It fails once the file system is unmounted, which is harmless.
        let _ = unsafe { backing_close(self.device.as_raw_fd(), &self.id) };
    }
}
