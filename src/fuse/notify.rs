//! Telling the kernel to drop what it has cached.
//!
//! A notice locks a directory, so it waits for the calls in progress there, and no signal ends that wait. If the
//! server is killed meanwhile, the waiting thread lives on until the next server has answered those calls. That
//! thread therefore holds no descriptor but the connection's, so that the keeper still sees the server end, and its
//! file locks are released.

use std::io;
use std::os::fd::RawFd;
use std::sync::mpsc::{self, Receiver, Sender};

use fuser::{INodeNo, Notifier};
use tokio::sync::oneshot;

use crate::index::NodeId;

const NOTICES_AT_ONCE: usize = 1024;

pub enum Notice {
    Name(NodeId, String),
    /// As `Name`, but pages are kept if the name turns out to be unchanged.
    Expiry(NodeId, String),
    Inode(NodeId),
    /// As `Inode`, but pages are kept.
    Attributes(NodeId),
}

type Job = (Box<dyn Iterator<Item = Notice> + Send>, oneshot::Sender<()>);

pub struct Notices(Sender<Job>);

impl Notices {
    /// `device` is the descriptor that `notifier` writes to.
    pub fn start(notifier: Notifier, device: RawFd) -> io::Result<Self> {
        let (jobs, queue) = mpsc::channel::<Job>();
        let ((chunks, to_send), (sent, confirmations)) = (mpsc::channel(), mpsc::channel());
        let thread = |name: &str| std::thread::Builder::new().name(name.into());
        thread("invalidate").spawn(move || send(&notifier, device, &to_send, &sent))?;
        // Making the notices and waking their callers both need other descriptors.
        thread("notices").spawn(move || {
            for (mut notices, done) in queue {
                let next_chunk = || Some(notices.by_ref().take(NOTICES_AT_ONCE).collect::<Vec<_>>());
                for chunk in std::iter::from_fn(next_chunk).take_while(|chunk| !chunk.is_empty()) {
                    _ = chunks.send(chunk).map(|()| confirmations.recv());
                }
                _ = done.send(());
            }
        })?;
        Ok(Self(jobs))
    }

    /// The receiver fires when the kernel has had them all.
    pub fn send(&self, notices: impl Iterator<Item = Notice> + Send + 'static) -> oneshot::Receiver<()> {
        let (done, finished) = oneshot::channel();
        _ = self.0.send((Box::new(notices), done));
        finished
    }
}

/// Confirms each chunk.
fn send(notifier: &Notifier, device: RawFd, chunks: &Receiver<Vec<Notice>>, sent: &Sender<()>) {
    for (first, last) in [(device + 1, RawFd::MAX), (0, device - 1)] {
        // SAFETY: this thread gets a table of its own first, and uses no other descriptor. Before Linux 5.9 the call
        // fails, and there is no takeover either.
        unsafe { libc::syscall(libc::SYS_close_range, first, last, libc::CLOSE_RANGE_UNSHARE) };
    }
    for chunk in chunks {
        for notice in chunk {
            // An error means that the kernel had nothing cached.
            _ = match notice {
                Notice::Name(dir, name) => notifier.inval_entry(INodeNo(dir.0), name.as_ref()),
                Notice::Expiry(dir, name) => notifier.expire_entry(INodeNo(dir.0), name.as_ref()),
                Notice::Inode(id) => notifier.inval_inode(INodeNo(id.0), 0, 0),
                Notice::Attributes(id) => notifier.inval_inode(INodeNo(id.0), -1, 0),
            };
        }
        _ = sent.send(());
    }
}
