//! What every part of one mount stands on.

use std::sync::{Arc, OnceLock};

use super::{FsError, Kernel, Result};
use crate::config::{Access, Location, Options, Writers};
use crate::index::Index;
use crate::write::{Peers, Writer};

pub struct Mounted {
    pub location: Location,
    pub options: Options,
    pub index: Arc<Index>,
    pub peers: Arc<Peers>,
    /// Absent on a read-only mount.
    pub writer: Option<Arc<Writer>>,
    /// Set before the first request.
    pub kernel: OnceLock<Arc<dyn Kernel>>,
}

impl Mounted {
    pub fn is_writable(&self) -> bool {
        self.writer.is_some()
    }

    pub fn has_peers(&self) -> bool {
        self.options.writers == Writers::Many && self.options.access == Access::Rw
    }

    /// To be called before `path` is changed. An overlay's changes never reach the store.
    pub fn admit_change(&self, path: &str) -> Result<()> {
        let is_admitted = self.options.access != Access::Rw || self.index.admit_change(path);
        is_admitted.then_some(()).ok_or(FsError::WriteOnce)
    }

    pub fn writer(&self) -> Result<&Arc<Writer>> {
        self.writer.as_ref().ok_or(FsError::ReadOnly)
    }
}
