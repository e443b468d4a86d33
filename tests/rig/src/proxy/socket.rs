//! Moving bodies between sockets without copying them, since the proxy shares the cores of what it
//! measures.

use std::io::{self, BufRead, BufReader, PipeReader, PipeWriter, Write};
use std::net::TcpStream;
use std::os::fd::AsRawFd;
use std::ptr::null_mut;

use super::link::MAX_STEP_BYTES;

pub(super) struct Socket {
    pub reader: BufReader<TcpStream>,
    pipe: Option<(PipeReader, PipeWriter)>,
}

impl Socket {
    pub fn new(stream: TcpStream) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        Ok(Self { reader: BufReader::with_capacity(16 * 1024, stream), pipe: None })
    }

    pub fn send(&self, bytes: &[u8]) -> io::Result<()> {
        self.reader.get_ref().write_all(bytes)
    }

    /// Whether the other end has closed, even with bytes still unread.
    pub fn is_closed(&self) -> bool {
        let mut watch =
            libc::pollfd { fd: self.reader.get_ref().as_raw_fd(), events: libc::POLLRDHUP, revents: 0 };
        // SAFETY: `watch` is one valid entry.
        unsafe { libc::poll(&raw mut watch, 1, 0) > 0 }
    }

    /// Makes the coming close a reset.
    pub fn reset_on_close(&self) {
        let linger = libc::linger { l_onoff: 1, l_linger: 0 };
        let (fd, size) = (self.reader.get_ref().as_raw_fd(), size_of_val(&linger) as libc::socklen_t);
        // SAFETY: the pointer and size describe `linger`.
        unsafe { libc::setsockopt(fd, libc::SOL_SOCKET, libc::SO_LINGER, (&raw const linger).cast(), size) };
    }

    /// Moves `bytes` to `to`, at most `step` at a time. `admit` sees each step's size before it is sent.
    pub fn relay(
        &mut self,
        to: &Self,
        mut bytes: usize,
        step: usize,
        mut admit: impl FnMut(usize) -> io::Result<()>,
    ) -> io::Result<()> {
        let buffered = self.reader.buffer().len().min(bytes);
        if buffered > 0 {
            admit(buffered)?;
            to.send(&self.reader.buffer()[..buffered])?;
            self.reader.consume(buffered);
            bytes -= buffered;
        }
        while bytes > 0 {
            let (outlet, inlet) = match &mut self.pipe {
                Some(pipe) => pipe,
                empty => empty.insert(large_pipe()?),
            };
            let mut piped = splice(self.reader.get_ref(), inlet, bytes.min(step))?;
            admit(piped)?;
            bytes -= piped;
            while piped > 0 {
                piped -= splice(outlet, to.reader.get_ref(), piped)?;
            }
        }
        Ok(())
    }
}

fn large_pipe() -> io::Result<(PipeReader, PipeWriter)> {
    let (outlet, inlet) = io::pipe()?;
    // SAFETY: the descriptor is open. If the size is refused, the pipe only takes more steps.
    unsafe { libc::fcntl(inlet.as_raw_fd(), libc::F_SETPIPE_SZ, MAX_STEP_BYTES as libc::c_int) };
    Ok((outlet, inlet))
}

/// Moves at least one byte.
fn splice(from: &impl AsRawFd, to: &impl AsRawFd, bytes: usize) -> io::Result<usize> {
    // SAFETY: both descriptors are open, and no offsets are passed.
    match unsafe { libc::splice(from.as_raw_fd(), null_mut(), to.as_raw_fd(), null_mut(), bytes, 0) } {
        0 => Err(io::ErrorKind::UnexpectedEof.into()),
        moved => usize::try_from(moved).map_err(|_| io::Error::last_os_error()),
    }
}
