//! The Kubernetes CSI node driver.
//!
//! - Each mount has an ordinary daemon, which outlives the driver. A pod gets a bind mount of it.
//! - A driver that starts takes every daemon over, so that the last driver's container can go.
//! - A daemon has only its volume's credentials, and the cache shows it only what those have fetched.

mod grpc;
mod health;
mod identity;
mod init;
mod messages;
mod mount;
mod node;
mod office;
mod records;
mod refusal;
mod volume;
mod worker;

use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use tokio::signal::unix::{SignalKind, signal};

use self::grpc::{DRIVER_NAME, Services};
use self::node::Node;
use self::office::Office;
use self::refusal::Refusal;
pub use self::volume::Defaults;
pub use self::worker::work;

/// Environment variables. The first is set for a driver that has handed over to a newer one, and the second for one
/// that runs as the child of its container's first process.
const HAS_LEFT: &str = "WARMFS_CSI_HAS_LEFT";
const IS_SUPERVISED: &str = "WARMFS_CSI_IS_SUPERVISED";
const TICK: Duration = Duration::from_millis(100);
const TICKS_BETWEEN_ROUNDS: u32 = 50;

pub struct Driver {
    pub endpoint: PathBuf,
    pub registration_dir: Option<PathBuf>,
    /// Exists while this driver is the one that answers.
    pub ready_file: Option<PathBuf>,
    pub node_id: String,
    pub defaults: Defaults,
}

/// This program, with the same arguments.
fn again(mark: &str) -> Command {
    let mut command = Command::new("/proc/self/exe");
    command.arg0("warmfs").args(std::env::args_os().skip(1)).env(mark, "1");
    command
}

impl Driver {
    /// Call it before any thread is started. Returns on SIGTERM, or when a newer driver has taken over.
    pub fn run(mut self) -> anyhow::Result<()> {
        if std::process::id() == 1 {
            return init::supervise(|| again(IS_SUPERVISED));
        }
        _ = nix::sys::prctl::set_name(c"warmfs");
        self.ready_file.iter().for_each(|file| _ = std::fs::remove_file(file));
        let state_dir = &mut self.defaults.state_dir;
        let office = Office::of(state_dir).with_context(|| format!("cannot use {}", state_dir.display()))?;
        *state_dir = state_dir.canonicalize()?;
        let can_give_back = match std::env::var_os(HAS_LEFT) {
            None => office.enter()?,
            Some(_) if office.enter_again()? => false,
            Some(_) => {
                tracing::info!("a newer driver has taken over");
                return Ok(());
            }
        };
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let outcome = runtime.block_on(self.serve(&office, can_give_back));
        runtime.shutdown_background();
        outcome
    }

    async fn serve(self, office: &Office, can_give_back: bool) -> anyhow::Result<()> {
        let [mut terminate, mut interrupt] =
            [signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?];
        init::stop_signals().thread_unblock()?;
        let node = Arc::new(Node::load(self.defaults)?);
        for mount in node.mounts() {
            match node.take_over(&mount) {
                Err(error) if can_give_back => return Err(error.context("the running driver carries on")),
                Err(error) => tracing::warn!("{error:#}"),
                Ok(()) => {}
            }
        }
        let endpoint = self.endpoint.display().to_string();
        let services = Services { node: node.clone(), node_id: self.node_id, endpoint };
        let registration = self.registration_dir.map(|dir| dir.join(format!("{DRIVER_NAME}-reg.sock")));
        [&self.endpoint].into_iter().chain(&registration).try_for_each(|socket| services.listen(socket))?;
        if let Some(file) = &self.ready_file {
            std::fs::write(file, "").with_context(|| format!("cannot write {}", file.display()))?;
        }
        office.settle()?;

        let mut is_stopping = false;
        for tick in (0..TICKS_BETWEEN_ROUNDS).cycle() {
            if office.is_wanted()? {
                // This ends the calls that are under way, as a crash would. kubelet repeats them.
                init::stop_signals().thread_block()?;
                return Err(again(HAS_LEFT).exec().into());
            }
            // If the driver's exit would end the container, and so the daemons, it stays until their pods have gone.
            if is_stopping && (std::env::var_os(IS_SUPERVISED).is_none() || node.is_idle()) {
                // Give the last reply time to be sent.
                tokio::time::sleep(TICK).await;
                break;
            }
            for (mount, node) in node.mounts().into_iter().filter(|_| tick == 0).map(|it| (it, node.clone()))
            {
                let warn = move |refusal: Refusal| tracing::warn!("{}", refusal.message);
                tokio::task::spawn_blocking(move || node.tend(&mount).map_err(warn));
            }
            let stop = async {
                tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} }
            };
            is_stopping |= tokio::time::timeout(TICK, stop).await.is_ok();
        }
        Ok(())
    }
}
