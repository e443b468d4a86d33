//! Signals as a stream that, unlike tokio's, says which ones the terminal sent.

use std::io;
use std::os::fd::IntoRawFd;
use std::sync::atomic::{AtomicI32, Ordering::SeqCst};

use nix::errno::Errno;
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};
use tokio::io::AsyncReadExt;
use tokio::net::UnixStream;

const FROM_TERMINAL: u8 = 0x80;

/// Where the handler writes one byte for each signal.
static SINK: AtomicI32 = AtomicI32::new(-1);

pub struct Caught {
    pub signal: Signal,
    /// A key was pressed, so every process of the foreground job has had this signal.
    pub from_terminal: bool,
}

/// A process has one.
pub struct Signals(UnixStream);

impl Signals {
    pub fn catch(signals: impl IntoIterator<Item = Signal>) -> io::Result<Self> {
        let (source, sink) = UnixStream::pair()?;
        SINK.store(sink.into_std()?.into_raw_fd(), SeqCst);
        let action = SigAction::new(SigHandler::SigAction(note), SaFlags::SA_RESTART, SigSet::empty());
        for signal in signals {
            // SAFETY: the handler only reads an atomic and calls write.
            let before = unsafe { sigaction(signal, &action) }?;
            if signal == Signal::SIGHUP && matches!(before.handler(), SigHandler::SigIgn) {
                // That was nohup.
                super::process::ignore(signal);
            }
        }
        Ok(Self(source))
    }

    /// Waits for Ctrl-C, and discards other signals meanwhile.
    pub async fn interrupted(&mut self) {
        while !matches!(self.next().await, Caught { signal: Signal::SIGINT, from_terminal: true }) {}
    }

    pub async fn next(&mut self) -> Caught {
        let byte = self.0.read_u8().await.unwrap_or(0);
        match Signal::try_from(i32::from(byte & !FROM_TERMINAL)) {
            Ok(signal) => Caught { signal, from_terminal: byte & FROM_TERMINAL != 0 },
            Err(_) => std::future::pending().await,
        }
    }
}

extern "C" fn note(number: libc::c_int, info: *mut libc::siginfo_t, _: *mut libc::c_void) {
    // SAFETY: with SA_SIGINFO the kernel passes a valid siginfo.
    let typed =
        matches!(number, libc::SIGINT | libc::SIGQUIT) && unsafe { (*info).si_code } == libc::SI_KERNEL;
    let byte = number as u8 | if typed { FROM_TERMINAL } else { 0 };
    let errno = Errno::last_raw();
    // SAFETY: `byte` is valid for one byte, and the sink is never closed.
    unsafe { libc::write(SINK.load(SeqCst), (&raw const byte).cast(), 1) };
    Errno::set_raw(errno);
}
