//! Serving a connection that another process began. INIT comes only once, and fuser can't start without it. So it is
//! given a socket that holds a copy of the request, and the real descriptor then takes that socket's number.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, AsRawFd};

use fuser::{Config, Filesystem, InitFlags, KernelConfig, Session};
use nix::errno::Errno;
use nix::sys::socket::{AddressFamily, SockFlag, SockType, socketpair};
use serde::{Deserialize, Serialize};

const INIT_OPCODE: u32 = 26;
const NOTIFY_RESEND: u32 = 7;

/// What the kernel offered.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Init {
    version: (u32, u32),
    flags: u64,
}

impl Init {
    pub fn of(config: &KernelConfig) -> Self {
        let version = config.kernel_abi();
        Self { version: (version.0, version.1), flags: config.capabilities().bits() }
    }

    pub fn can_resend(self) -> bool {
        InitFlags::from_bits_retain(self.flags).contains(InitFlags::FUSE_HAS_RESEND)
    }

    /// A `fuse_in_header` and a `fuse_init_in`.
    fn request(self) -> Vec<u8> {
        let mut words = [0; 26];
        (words[0], words[1]) = (size_of_val(&words) as u32, INIT_OPCODE);
        let flags = self.flags | InitFlags::FUSE_INIT_EXT.bits();
        words[10..15].copy_from_slice(&[
            self.version.0,
            self.version.1,
            128 << 10,
            flags as u32,
            (flags >> 32) as u32,
        ]);
        words.map(u32::to_ne_bytes).as_flattened().to_vec()
    }
}

/// The requests that the last server had read and not answered are the first that the session gets.
pub fn session<F: Filesystem>(
    adapter: F,
    device: File,
    init: Init,
    config: Config,
) -> io::Result<Session<F>> {
    let (ours, theirs) = socketpair(AddressFamily::Unix, SockType::SeqPacket, None, SockFlag::SOCK_CLOEXEC)?;
    let mut ours = File::from(ours);
    ours.write_all(&init.request())?;
    let session = Session::from_fd(adapter, theirs, config.acl, config)?;
    // SAFETY: the session owns that number, and goes on owning it. It has no thread yet.
    Errno::result(unsafe { libc::dup3(device.as_raw_fd(), session.as_fd().as_raw_fd(), libc::O_CLOEXEC) })?;
    match (&device).write([16, NOTIFY_RESEND, 0, 0].map(u32::to_ne_bytes).as_flattened()) {
        // It has been unmounted meanwhile, and the session will end at once.
        Err(error) if matches!(error.raw_os_error(), Some(libc::ENODEV | libc::EINVAL)) => Ok(session),
        sent => sent.map(|_| session),
    }
}
