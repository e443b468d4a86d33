//! Letting an open descriptor see what another node appends to a live file.
//!
//! An inode is one version of an object. It moves on to a longer version only if the end of the old version, as far
//! as that can still be read, matches the new one. So no reader gets a mix of two files.

use std::io;
use std::sync::Arc;

use parking_lot::RwLock;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use crate::fs::Result;
use crate::fs::mounted::Mounted;
use crate::fs::namespace::Namespace;
use crate::fs::namespace::tree::Child;
use crate::handover::{Table, Tag};
use crate::index::{Entry, NodeId};
use crate::path::split;
use crate::read::{ReadError, Reader, Target};

const STEP_BYTES: u64 = 1 << 20;

const FOLLOWED: Table<NodeId, Versions> = Table::new(Tag::Followed);

#[derive(Clone, Copy, Serialize, Deserialize)]
struct Versions {
    shown: NodeId,
    /// The last version that was compared with it.
    compared: NodeId,
}

pub struct Following {
    mount: Arc<Mounted>,
    names: Arc<Namespace>,
    files: RwLock<FxHashMap<NodeId, Versions>>,
}

impl Following {
    pub fn new(mount: &Arc<Mounted>, names: &Arc<Namespace>) -> Self {
        Self { mount: mount.clone(), names: names.clone(), files: RwLock::default() }
    }

    pub fn resume(&self) -> io::Result<()> {
        self.files.write().extend(self.mount.handover.take(FOLLOWED)?);
        Ok(())
    }

    /// HOT. The later version that an inode has moved on to.
    pub fn version_of(&self, id: NodeId) -> Option<Entry> {
        self.mount.may_change().then_some(())?;
        let shown = self.files.read().get(&id)?.shown;
        self.mount.index.entry(shown).filter(|_| shown != id && self.is_untouched(id))
    }

    /// Whether it is a listed file that this mount has not changed.
    fn is_untouched(&self, id: NodeId) -> bool {
        match self.names.child(id) {
            Ok(Child::Listed(_)) => true,
            Ok(Child::Node(node)) => {
                let state = node.state();
                let object =
                    state.blob.as_ref().filter(|_| state.draft.is_none()).and_then(|blob| blob.object());
                object.is_some() && object == self.mount.index.object(id)
            }
            _ => false,
        }
    }

    pub fn forget(&self, id: NodeId) {
        if self.mount.may_change() && self.files.read().contains_key(&id) {
            self.files.write().remove(&id);
            self.mount.handover.remove(FOLLOWED, &id);
        }
    }

    /// Moves the inode on, if its name now has a version that adds to it.
    pub async fn catch_up(
        &self,
        id: NodeId,
        reader: &Reader,
        since: Option<std::time::Instant>,
    ) -> Result<()> {
        let index = &self.mount.index;
        let Some(path) = index.path(id).filter(|_| self.is_untouched(id)) else { return Ok(()) };
        let Some(dir) = self.names.tree.lock().dir_id(split(&path).0) else { return Ok(()) };
        let latest = self.names.find(dir, split(&path).1, since).await?.map(|child| child.id());
        let known = self.files.read().get(&id).copied().unwrap_or(Versions { shown: id, compared: id });
        let latest = latest.filter(|&it| it != id && it != known.compared && self.is_untouched(it));
        let (Some(old), Some(new)) = (index.entry(known.shown), latest.and_then(|it| index.entry(it))) else {
            return Ok(());
        };
        let adds = new.kind == old.kind && new.size > old.size && begins_with(reader, new.id, old).await?;
        let versions = Versions { shown: if adds { new.id } else { old.id }, compared: new.id };
        let files = &mut *self.files.write();
        if files.get(&id).is_none_or(|now| now.shown == known.shown) {
            self.mount.handover.put(FOLLOWED, &id, &versions);
            files.insert(id, versions);
        }
        Ok(())
    }
}

async fn begins_with(reader: &Reader, new: NodeId, old: Entry) -> Result<bool> {
    for step in (0..old.size.div_ceil(STEP_BYTES)).rev() {
        let (offset, end) = (step * STEP_BYTES, old.size.min((step + 1) * STEP_BYTES));
        let read = async |id| reader.read(&Target::Listed(id), offset, (end - offset) as usize).await;
        match read(old.id).await {
            Err(ReadError::Replaced { .. }) => return Ok(end < old.size),
            Ok(bytes) if bytes == read(new).await? => {}
            other => return Ok(other.map(|_| false)?),
        }
    }
    Ok(true)
}
