//! SIGINT and SIGTERM, for commands that must clean up before they end.

use anyhow::bail;
use tokio::signal::unix::{SignalKind, signal};

/// On a signal, drops `work`, so that it unmounts and removes its directories.
pub async fn unless_stopped<T>(work: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    let stopped = stop_signal()?;
    tokio::select! {
        biased;
        () = stopped => bail!("interrupted"),
        outcome = work => outcome,
    }
}

/// Catches SIGINT and SIGTERM from now on; the future ends at the first.
pub fn stop_signal() -> std::io::Result<impl Future<Output = ()>> {
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    Ok(async move {
        tokio::select! { _ = interrupt.recv() => {}, _ = terminate.recv() => {} }
    })
}
