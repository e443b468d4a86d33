//! Notifications for a `Type=notify` unit. They cost nothing where there is none.
//!
//! The sd-notify crate can't reach a socket with an abstract name, which systemd may give.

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

/// Runs `work`, and keeps the unit's start or stop timeout from expiring whenever there is a `status`.
pub async fn keeping_alive<T>(work: impl Future<Output = T>, status: impl Fn() -> Option<String>) -> T {
    let extend = || {
        status().inspect(|status| {
            notify(&format!("EXTEND_TIMEOUT_USEC={}\nSTATUS={status}", EXTENSION.as_micros()))
        });
    };
    extend();
    crate::control::every(RENEWAL, extend, work).await
}
