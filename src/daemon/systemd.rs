//! Notifications for a `Type=notify` unit. They cost nothing where there is none.

use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::time::Duration;

const RENEWAL: Duration = Duration::from_secs(2);
const EXTENSION: Duration = Duration::from_secs(30);

pub fn notify(state: &str) {
    let Some(name) = std::env::var_os("NOTIFY_SOCKET") else { return };
    let address = match name.as_bytes().strip_prefix(b"@") {
        Some(name) => SocketAddr::from_abstract_name(name),
        None => SocketAddr::from_pathname(&name),
    };
    let sent = address.and_then(|address| {
        let socket = UnixDatagram::unbound()?;
        socket.set_write_timeout(Some(RENEWAL))?;
        socket.send_to_addr(state.as_bytes(), &address)
    });
    if let Err(error) = sent {
        tracing::debug!("cannot notify systemd: {error}");
    }
}

/// Runs `work`, and keeps the unit's start or stop timeout from expiring meanwhile.
pub async fn keeping_alive<T>(work: impl Future<Output = T>, status: impl Fn() -> String) -> T {
    let extend = || notify(&format!("EXTEND_TIMEOUT_USEC={}\nSTATUS={}", EXTENSION.as_micros(), status()));
    extend();
    crate::control::every(RENEWAL, extend, work).await
}
