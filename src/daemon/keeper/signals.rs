//! Signals as a stream that, unlike tokio's, says which ones the terminal sent.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::io;
use std::os::unix::net::UnixStream;

use nix::sys::signal::{SigHandler, Signal};
use signal_hook::iterator::backend::SignalDelivery;
use signal_hook::iterator::exfiltrator::WithRawSiginfo;
use tokio::io::AsyncReadExt;
use tokio::sync::mpsc::UnboundedSender;

use crate::daemon::protocol::Order;

pub struct Caught {
    pub signal: Signal,
    /// A key was pressed, so every process of the foreground job has had this signal.
    pub from_terminal: bool,
}

pub struct Signals {
    delivery: SignalDelivery<UnixStream, WithRawSiginfo>,
    /// Gets a byte for each signal.
    arrivals: tokio::net::UnixStream,
    caught: VecDeque<Caught>,
}

impl Signals {
    pub fn catch(signals: impl IntoIterator<Item = Signal>) -> io::Result<Self> {
        let (source, sink) = UnixStream::pair()?;
        source.set_nonblocking(true)?;
        let arrivals = tokio::net::UnixStream::from_std(source.try_clone()?)?;
        let wanted = signals.into_iter().filter(|&signal| signal != Signal::SIGHUP || !is_under_nohup());
        let delivery = SignalDelivery::with_pipe(source, sink, WithRawSiginfo, wanted.map(|it| it as i32))?;
        Ok(Self { delivery, arrivals, caught: Default::default() })
    }

    /// Makes each an order for the server.
    pub async fn pass_on(&mut self, orders: &UnboundedSender<Order>) -> Infallible {
        loop {
            let Caught { signal, from_terminal } = self.next().await;
            tracing::info!("got {signal}");
            _ = orders.send(Order::Signal { is_ctrl_c: from_terminal && signal == Signal::SIGINT });
        }
    }

    /// Cancel-safe.
    pub async fn next(&mut self) -> Caught {
        loop {
            if let Some(caught) = self.caught.pop_front() {
                return caught;
            }
            if self.arrivals.read_u8().await.is_err() {
                return std::future::pending().await;
            }
            self.caught.extend(self.delivery.pending().filter_map(|info| {
                let signal = Signal::try_from(info.si_signo).ok()?;
                let is_key = matches!(signal, Signal::SIGINT | Signal::SIGQUIT);
                Some(Caught { signal, from_terminal: is_key && info.si_code == libc::SI_KERNEL })
            }));
        }
    }
}

/// Leaves SIGHUP ignored.
fn is_under_nohup() -> bool {
    // SAFETY: no handler is installed.
    matches!(unsafe { nix::sys::signal::signal(Signal::SIGHUP, SigHandler::SigIgn) }, Ok(SigHandler::SigIgn))
}
