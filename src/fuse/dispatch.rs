//! Running calls so that FUSE threads never wait: what is ready is answered inline, the rest from a task.

use std::collections::HashMap;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use fuser::{Errno, Request, RequestId};
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::Notify;

use super::{convert, figures};
use crate::fs::FsError;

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
    /// The requests that tasks are working on.
    waiting: Arc<Mutex<HashMap<RequestId, Arc<Notify>>>>,
}

impl Dispatcher {
    pub fn new(runtime: Handle) -> Self {
        Self { runtime, waiting: Arc::default() }
    }

    pub fn run<R: Reply, T>(
        &self,
        request: &Request,
        reply: R,
        call: impl Future<Output = Result<T, FsError>> + Send + 'static,
        answer: impl FnOnce(R, T) + Send + 'static,
    ) {
        figures::REQUESTS.add(1);
        let finish = move |reply: R, result: Result<T, FsError>| match result {
            Ok(value) => answer(reply, value),
            Err(error) => reply.fail(convert::errno(&error)),
        };
        let mut call = Box::pin(call);
        let _context = self.runtime.enter();
        if let Poll::Ready(result) = call.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
            return finish(reply, result);
        }
        let (id, caller, interrupt) = (request.request_id(), request.pid(), Arc::new(Notify::new()));
        let waiting = self.waiting.clone();
        waiting.lock().insert(id, interrupt.clone());
        self.runtime.spawn(async move {
            tokio::select! {
                biased;
                result = call => finish(reply, result),
                () = abandoned(&interrupt, caller) => reply.fail(Errno::EINTR),
            }
            waiting.lock().remove(&id);
        });
    }

    pub fn interrupt(&self, id: RequestId) -> Result<(), Errno> {
        self.waiting.lock().get(&id).map(|interrupt| interrupt.notify_one()).ok_or(Errno::EAGAIN)
    }
}

/// Programs don't expect `EINTR` from a file, and a page fault would turn it into SIGBUS. So a call is given
/// up only for a signal that asks its process to end. The kernel tells us of the first signal alone.
async fn abandoned(interrupt: &Notify, caller: u32) {
    interrupt.notified().await;
    while !is_asked_to_end(caller) {
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
}

/// True also for a caller that we can't see: it must stay killable.
fn is_asked_to_end(caller: u32) -> bool {
    let Ok(status) = std::fs::read_to_string(format!("/proc/{caller}/status")) else { return true };
    let masks =
        status.lines().filter_map(|line| line.strip_prefix("SigPnd:").or(line.strip_prefix("ShdPnd:")));
    let pending =
        masks.filter_map(|mask| u64::from_str_radix(mask.trim(), 16).ok()).fold(0, |all, mask| all | mask);
    // The kernel turns every signal that will kill the process into a pending SIGKILL.
    [libc::SIGKILL, libc::SIGINT, libc::SIGQUIT].iter().any(|signal| pending >> (signal - 1) & 1 == 1)
}
