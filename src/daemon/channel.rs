//! Lines of JSON on a Unix socket, each of which may carry a descriptor.
//!
//! What has been sent arrives even if the sender is killed at once.

use std::collections::VecDeque;
use std::io::{self, IoSlice, IoSliceMut, Write};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;

use nix::errno::Errno;
use nix::sys::socket::{ControlMessage, ControlMessageOwned, MsgFlags, recvmsg, sendmsg};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::control::encode;

/// Only one thread at a time may send.
pub fn send(mut socket: &UnixStream, message: &impl Serialize, file: Option<BorrowedFd>) -> io::Result<()> {
    let (line, files) = (encode(&(file.is_some(), message))?, file.map(|file| [file.as_raw_fd()]));
    let rights = files.as_ref().map(|files| ControlMessage::ScmRights(files));
    let parts = [IoSlice::new(&line)];
    loop {
        match sendmsg::<()>(socket.as_raw_fd(), &parts, rights.as_slice(), MsgFlags::MSG_NOSIGNAL, None) {
            Err(Errno::EINTR) => {}
            sent => return socket.write_all(&line[sent?..]),
        }
    }
}

pub struct Receiver {
    socket: UnixStream,
    bytes: Vec<u8>,
    files: VecDeque<OwnedFd>,
}

impl Receiver {
    pub fn new(socket: UnixStream) -> Self {
        Self { socket, bytes: Vec::new(), files: VecDeque::new() }
    }

    /// Blocking. `None` once the other process has gone.
    pub fn next<M: DeserializeOwned>(&mut self) -> Option<(M, Option<OwnedFd>)> {
        loop {
            let Some(end) = self.bytes.iter().position(|byte| *byte == b'\n') else {
                self.fill()?;
                continue;
            };
            let line: Vec<_> = self.bytes.drain(..=end).collect();
            let (has_file, message): (bool, serde_json::Value) = serde_json::from_slice(&line).ok()?;
            let file = has_file.then(|| self.files.pop_front()).flatten();
            match serde_json::from_value(message) {
                Ok(message) => return Some((message, file)),
                Err(error) => tracing::debug!("passing over a message: {error}"),
            }
        }
    }

    fn fill(&mut self) -> Option<()> {
        let (mut buffer, mut rights) = ([0; 16 << 10], nix::cmsg_space!(RawFd));
        let mut parts = [IoSliceMut::new(&mut buffer)];
        let flags = MsgFlags::MSG_CMSG_CLOEXEC;
        let received = match recvmsg::<()>(self.socket.as_raw_fd(), &mut parts, Some(&mut rights), flags) {
            Err(Errno::EINTR) => return Some(()),
            received => received.ok().filter(|received| received.bytes > 0)?,
        };
        for message in received.cmsgs().into_iter().flatten() {
            if let ControlMessageOwned::ScmRights(files) = message {
                // SAFETY: the kernel has just made these descriptors for us.
                self.files.extend(files.into_iter().map(|file| unsafe { OwnedFd::from_raw_fd(file) }));
            }
        }
        let len = received.bytes;
        self.bytes.extend_from_slice(&buffer[..len]);
        Some(())
    }
}
