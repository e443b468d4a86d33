//! The process-wide settings that a daemon needs, and undoing them for a child.

use nix::sys::resource::{Resource, getrlimit, rlim_t, setrlimit};
use nix::sys::signal::{SigHandler, Signal, signal};

/// What this process was started with.
#[derive(Clone, Copy)]
pub struct Inherited {
    descriptor_limits: Option<(rlim_t, rlim_t)>,
}

/// Prepares for working on a spool and a cache.
pub fn prepare() -> Inherited {
    // The spool probes for writers with leases, and a broken lease sends SIGIO. Rust ignores SIGPIPE itself.
    ignore(Signal::SIGIO);
    // Under `ulimit -f` a write then fails instead.
    ignore(Signal::SIGXFSZ);
    #[cfg(target_env = "gnu")]
    restrain_malloc();
    let descriptor_limits = getrlimit(Resource::RLIMIT_NOFILE).ok();
    if let Some((_, hard)) = descriptor_limits {
        _ = setrlimit(Resource::RLIMIT_NOFILE, hard, hard);
    }
    Inherited { descriptor_limits }
}

/// Left alone, glibc gives each of our many threads an arena, and lets each keep up to 64 MiB that is free. It also
/// sorts its fast bins again at each large allocation, of which every request makes several.
#[cfg(target_env = "gnu")]
fn restrain_malloc() {
    // SAFETY: these only change malloc's policy.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 4);
        libc::mallopt(libc::M_MXFAST, 0);
        libc::mallopt(libc::M_MMAP_THRESHOLD, 1 << 20);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 4 << 20);
    }
}

pub fn ignore(which: Signal) {
    // SAFETY: no handler is installed.
    _ = unsafe { signal(which, SigHandler::SigIgn) };
}

impl Inherited {
    /// Safe between fork and exec.
    pub fn restore(self) {
        for ignored in [Signal::SIGIO, Signal::SIGXFSZ] {
            // SAFETY: no handler is installed.
            _ = unsafe { signal(ignored, SigHandler::SigDfl) };
        }
        if let Some((soft, hard)) = self.descriptor_limits {
            _ = setrlimit(Resource::RLIMIT_NOFILE, soft, hard);
        }
    }
}
