//! The things that all parts of one mount share.

use std::sync::{Arc, OnceLock};
use std::time::SystemTime;

use super::node::Owner;
use super::{FsError, Kernel, Result};
use crate::attributes::{Binding, Name, Stored};
use crate::config::{Access, AttributeLevel, Consistency, Location, Options, Writers};
use crate::handover::Handover;
use crate::index::{Entry, Index, Kind, NodeId};
use crate::origin::{Attributes, Origin, Sink};
use crate::write::{Peers, Writer};

pub struct Mounted {
    pub location: Location,
    /// As given at the mount. Later changes by `warmfs set` don't show here.
    pub options: Options,
    pub origin: Arc<dyn Origin>,
    pub sink: Arc<dyn Sink>,
    pub index: Arc<Index>,
    pub attributes: Stored,
    pub peers: Arc<Peers>,
    /// Absent on a read-only mount.
    pub writer: Option<Arc<Writer>>,
    /// Set before the first request.
    pub kernel: OnceLock<Arc<dyn Kernel>>,
    pub handover: Handover,
    /// The notices that the first server collected at the mount.
    pub notices: Vec<String>,
}

impl Mounted {
    pub fn is_writable(&self) -> bool {
        self.writer.is_some()
    }

    /// Whether its prefix may have attributes that mounts have stored.
    pub fn stores_attributes(&self) -> bool {
        let is_fixed = self.index.revision().is_some_and(|it| it.complete) || self.origin.commit().is_some();
        self.options.attributes != AttributeLevel::Off
            && !is_fixed
            && self.index.archive_of(NodeId::ROOT).is_none()
    }

    /// HOT. The attributes that mounts have stored for a path. The closures are called only if the prefix has any.
    pub fn stored_attributes(
        &self,
        path: impl FnOnce() -> Option<String>,
        version: impl FnOnce() -> Binding,
    ) -> Attributes {
        let table = self.attributes.is_used().then(|| self.attributes.table());
        let stored = table.and_then(|table| Some(table.get(Name::of(&path()?), version)));
        stored.unwrap_or_default().at_level(self.options.attributes)
    }

    /// HOT. The attributes that a listed file has from its manifest or its origin.
    pub fn own_attributes(&self, id: NodeId) -> Attributes {
        self.index.attributes(id).at_level(self.options.attributes)
    }

    /// HOT. The owner of something listed, and its mtime if that was set.
    pub fn listed_attributes(&self, &Entry { id, kind, .. }: &Entry) -> (Owner, Option<SystemTime>) {
        let version = || {
            self.index.object(id).filter(|_| kind != Kind::Dir).map_or(Binding::ANY, |it| Binding::to(&it))
        };
        let attributes = self.stored_attributes(|| self.index.path(id), version).or(self.own_attributes(id));
        (Owner::by_default(&self.options, kind).with(attributes, kind), attributes.mtime())
    }

    /// Whether it shows others' changes by itself.
    pub fn may_change(&self) -> bool {
        self.options.consistency != Consistency::Snapshot
    }

    /// HOT. Whether it is a listed file whose open descriptors see what another node adds.
    pub fn may_grow(&self, id: NodeId) -> bool {
        let live = &self.options.live_files;
        self.may_change()
            && self.index.has_name(id, |name| live.may_match(name))
            && self.index.path(id).is_some_and(|path| live.matches(&path))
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
