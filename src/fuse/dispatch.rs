//! Running calls so that the mount always has a free thread. A call that is ready is answered inline, and any other
//! from a task.
//!
//! A call that changes something waits for the spool's drive. Handing it to another thread would cost more than most
//! such calls do, so up to half of the FUSE threads may run them. The rest go through the spool's queue.

use std::collections::HashMap;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use fuser::{Errno, Request, RequestId};
use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::{Notify, Semaphore};
use tokio::task::block_in_place;

use super::figures;

/// The calls in the spool's queue that may be waiting for its drive at once.
const SPOOL_THREADS: usize = 32;

#[derive(Clone, Copy, PartialEq)]
pub enum Needs {
    NoDrive,
    Spool,
}

pub trait Reply: Send + 'static {
    fn fail(self, errno: Errno);
}

macro_rules! replies {
    ($($name:ident)*) => {
        $(impl Reply for fuser::$name {
            fn fail(self, errno: Errno) {
                self.error(errno);
            }
        })*
    };
}
replies!(ReplyAttr ReplyCreate ReplyData ReplyDirectory ReplyDirectoryPlus ReplyEmpty ReplyEntry ReplyOpen ReplyWrite);

pub struct Dispatcher {
    runtime: Handle,
    timeout: Duration,
    threads_to_lend: Semaphore,
    spool_turns: Arc<Semaphore>,
    /// The requests that tasks are working on.
    waiting: Arc<Mutex<HashMap<RequestId, Arc<Notify>>>>,
}

impl Dispatcher {
    pub fn new(runtime: Handle, timeout: Duration, threads: usize) -> Self {
        let (threads_to_lend, spool_turns) =
            (Semaphore::new(threads / 2), Semaphore::new(SPOOL_THREADS).into());
        Self { runtime, timeout, threads_to_lend, spool_turns, waiting: Arc::default() }
    }

    /// Runs `work`, which waits for the spool's drive, on this FUSE thread if it can be spared.
    pub fn lend<T>(&self, work: impl FnOnce() -> T) -> Option<T> {
        self.threads_to_lend.try_acquire().ok().map(|_lent| work())
    }

    pub fn run<R: Reply, T>(
        &self,
        (request, needs): (&Request, Needs),
        reply: R,
        call: impl Future<Output = Result<T, Errno>> + Send + 'static,
        answer: impl FnOnce(R, T) + Send + 'static,
    ) {
        figures::REQUESTS.add(1);
        let finish = move |reply: R, result: Result<T, Errno>| match result {
            Ok(value) => answer(reply, value),
            Err(errno) => reply.fail(errno),
        };
        let mut call = Box::pin(call);
        let _context = self.runtime.enter();
        let mut poll = || call.as_mut().poll(&mut Context::from_waker(Waker::noop()));
        let polled = if needs == Needs::Spool { self.lend(poll) } else { Some(poll()) };
        if let Some(Poll::Ready(result)) = polled {
            return finish(reply, result);
        }
        let (id, caller, interrupt) = (request.request_id(), request.pid(), Arc::new(Notify::new()));
        let (waiting, timeout) = (self.waiting.clone(), self.timeout);
        let turns = (needs == Needs::Spool).then(|| self.spool_turns.clone());
        let call = async move {
            match turns {
                Some(turns) => in_queue(&turns, call).await,
                None => call.await,
            }
        };
        waiting.lock().insert(id, interrupt.clone());
        self.runtime.spawn(async move {
            tokio::select! {
                biased;
                result = call => finish(reply, result),
                () = abandoned(&interrupt, caller, timeout) => reply.fail(Errno::EINTR),
            }
            waiting.lock().remove(&id);
        });
    }

    pub fn interrupt(&self, id: RequestId) -> Result<(), Errno> {
        self.waiting.lock().get(&id).map(|interrupt| interrupt.notify_one()).ok_or(Errno::EAGAIN)
    }
}

/// Polls `call` under the queue's limit, while another thread takes over this one's tasks.
async fn in_queue<T>(turns: &Semaphore, mut call: impl Future<Output = T> + Unpin) -> T {
    loop {
        let turn = turns.acquire().await;
        let step = |context: &mut Context| Poll::Ready(block_in_place(|| call.poll_unpin(context)));
        if let Poll::Ready(outcome) = std::future::poll_fn(step).await {
            return outcome;
        }
        drop(turn);
        futures_util::pending!();
    }
}

/// Programs don't expect `EINTR` from a file, and a page fault would turn it into SIGBUS. But the kernel
/// doesn't say which signal came, and even a killed caller waits for our answer. So an interrupted call gets
/// `timeout` more, after which a store that is away would have failed it anyway.
///
/// Where the caller can be seen, a signal that asks it to end cuts that short. Nothing depends on seeing it.
async fn abandoned(interrupt: &Notify, caller: u32, timeout: Duration) {
    interrupt.notified().await;
    let signalled = Instant::now();
    loop {
        match is_asked_to_end(caller) {
            Some(true) => return,
            None if signalled.elapsed() >= timeout => return,
            _ => tokio::time::sleep(Duration::from_millis(50)).await,
        }
    }
}

/// `None` for a caller in another PID namespace, or if `/proc` is not that of ours.
fn is_asked_to_end(caller: u32) -> Option<bool> {
    std::fs::read_link("/proc/self")
        .ok()
        .filter(|own| own.to_str() == Some(&std::process::id().to_string()))?;
    let status = std::fs::read_to_string(format!("/proc/{caller}/status")).ok()?;
    let masks =
        status.lines().filter_map(|line| line.strip_prefix("SigPnd:").or(line.strip_prefix("ShdPnd:")));
    let pending =
        masks.filter_map(|mask| u64::from_str_radix(mask.trim(), 16).ok()).fold(0, |all, mask| all | mask);
    // The kernel turns every signal that will kill the process into a pending SIGKILL.
    Some([libc::SIGKILL, libc::SIGINT, libc::SIGQUIT].iter().any(|signal| pending >> (signal - 1) & 1 == 1))
}
