//! The life of a daemon, which is two processes.
//!
//! The user starts the [`keeper`]. It takes the signals, holds the kernel's descriptors, and does no other work. Its
//! child, the [`server`], mounts, answers the kernel and commands, drains and unmounts. When a server dies, the keeper
//! starts another on what it holds.
//!
//! - A start that fails leaves nothing mounted, and no directory that it made for a `--dir`.
//! - However a mount ends, its uploads are drained before it is closed. What can't be delivered stays in
//!   the spool and is named.
//! - A mount is unmounted only if the mount table still shows it as ours.

pub mod background;
mod channel;
mod dead_mount;
mod descriptor;
pub mod keeper;
pub mod logging;
pub mod process;
mod protocol;
pub mod server;

pub use self::dead_mount::clear_dead;
pub use self::keeper::Launch;
pub use self::logging::say;
pub use self::protocol::{Event, Ground};
