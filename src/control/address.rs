//! Names of control sockets.
//!
//! They are abstract, so they need no writable directory and vanish with the daemon. Anyone can take
//! such a name, so a daemon that finds its own taken adds a random suffix, and a command tries every
//! socket of that family.

use std::cell::OnceCell;
use std::collections::BTreeSet;
use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::path::Path;

use nix::sys::socket::{self, AddressFamily, SockFlag, SockType, UnixAddr};
use sha2::{Digest, Sha256};

use super::Device;

pub struct Address(String);

impl Address {
    /// The address by the mount's device number, which is the same in every view of the mount.
    pub fn of_device(device: Device) -> Self {
        Self(format!("warmfs/device/{}:{}", device.major, device.minor))
    }

    /// The address by the mount point, which still works after the mount has left the mount table.
    pub fn of_mount_point(path: &Path) -> Self {
        // Containers that share a network may each have a mount at this path.
        let namespace = std::fs::read_link("/proc/self/ns/mnt").unwrap_or_default();
        let digest = Sha256::digest([namespace.as_os_str().as_bytes(), path.as_os_str().as_bytes()].concat());
        Self(format!("warmfs/path/{}", hex::encode(&digest[..16])))
    }

    pub fn bind(&self) -> io::Result<UnixListener> {
        let bind = |name: &str| UnixListener::bind_addr(&SocketAddr::from_abstract_name(name)?);
        match bind(&self.0) {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => {
                bind(&format!("{}/{:016x}", self.0, fastrand::u64(..)))
            }
            other => other,
        }
    }

    /// A connection to each socket of this family. The suffixed ones are looked for only when asked for.
    pub fn connections(&self, sockets: &Sockets) -> impl Iterator<Item = UnixStream> {
        let family = format!("{}/", self.0);
        let suffixed = std::iter::once_with(|| sockets.names()).flatten();
        let suffixed = suffixed.filter(move |name| name.starts_with(&family)).cloned();
        std::iter::once(self.0.clone()).chain(suffixed).filter_map(|name| connect(&name).ok())
    }
}

/// The names of all control sockets, read once when first needed: a busy host has a long table.
#[derive(Default)]
pub struct Sockets(OnceCell<BTreeSet<String>>);

impl Sockets {
    fn names(&self) -> &BTreeSet<String> {
        self.0.get_or_init(|| {
            let table = std::fs::read("/proc/net/unix").unwrap_or_default();
            let table = String::from_utf8_lossy(&table);
            let names = table.lines().filter_map(|line| Some(line.split_once(" @")?.1));
            names.filter(|name| name.starts_with("warmfs/")).map(String::from).collect()
        })
    }
}

/// Another connection to the socket at the other end of `stream`.
pub fn connect_again(stream: &UnixStream) -> Option<UnixStream> {
    connect(str::from_utf8(stream.peer_addr().ok()?.as_abstract_name()?).ok()?).ok()
}

/// Fails where a plain connect would wait for ever: on a socket whose owner accepts nothing.
fn connect(name: &str) -> io::Result<UnixStream> {
    use std::os::fd::AsRawFd;
    let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
    let stream = UnixStream::from(socket::socket(AddressFamily::Unix, SockType::Stream, flags, None)?);
    socket::connect(stream.as_raw_fd(), &UnixAddr::new_abstract(name.as_bytes())?)?;
    stream.set_nonblocking(false)?;
    Ok(stream)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_taken_name_keeps_nobody_from_listening() {
        let dir = tempfile::tempdir().unwrap();
        let address = Address::of_mount_point(dir.path());
        assert_eq!(address.connections(&Sockets::default()).count(), 0);
        let _listeners = [address.bind().unwrap(), address.bind().unwrap()];
        assert_eq!(address.connections(&Sockets::default()).count(), 2);
    }
}
