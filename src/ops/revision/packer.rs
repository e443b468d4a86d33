//! The packs of a new revision: copies of the base's for the files that are as they were, and new ones for the rest.

use std::collections::HashMap;
use std::sync::Arc;

use tokio::task::JoinHandle;

use super::target::Target;
use crate::manifest::{File, Pack, PackBuilder, Place};
use crate::origin::ObjectRef;

/// Fills one pack while the one before is uploaded.
pub struct Packer {
    pack_bytes: u64,
    /// With its index.
    open: Option<(u32, PackBuilder)>,
    /// `None` for the one that is open.
    packs: Vec<Option<Pack>>,
    upload: Option<(u32, JoinHandle<anyhow::Result<ObjectRef>>)>,
    /// From an index in the base to that of the copy, if it could be made.
    copies: HashMap<u32, Option<u32>>,
}

impl Packer {
    pub fn new(small_bytes: u64) -> Self {
        // Small packs spread over many connections; large ones keep a huge revision's head short.
        let pack_bytes = (small_bytes / 4096).next_power_of_two().clamp(16 << 20, 128 << 20);
        Self { pack_bytes, open: None, packs: Vec::new(), upload: None, copies: HashMap::new() }
    }

    pub async fn add(&mut self, file: &File, bytes: &[u8], target: &Arc<Target>) -> anyhow::Result<Place> {
        if let Some((pack, place)) = target.base.place_of(file)
            && let Some(index) = self.copy(pack, place.index, target).await?
        {
            return Ok(Place { index, ..place });
        }
        // Leaves room for the headers and the trailer.
        if self
            .open
            .as_ref()
            .is_some_and(|(_, open)| open.bytes() + bytes.len() as u64 + 4096 > self.pack_bytes)
        {
            self.close(target).await?;
        }
        let (index, open) = match self.open.take() {
            Some(open) => self.open.insert(open),
            None => {
                let index = self.push(None)?;
                self.open.insert((index, PackBuilder::default()))
            }
        };
        Ok(Place { index: *index, offset: open.add(&file.path, bytes)? })
    }

    fn push(&mut self, pack: Option<Pack>) -> anyhow::Result<u32> {
        self.packs.push(pack);
        Ok((self.packs.len() - 1).try_into()?)
    }

    async fn copy(&mut self, pack: &Pack, base_index: u32, target: &Target) -> anyhow::Result<Option<u32>> {
        if let Some(index) = self.copies.get(&base_index) {
            return Ok(*index);
        }
        let etag = || pack.etag.clone().unwrap_or_default();
        let copied = target.obtain(&target.key(&pack.path()), (pack.size, pack.sha256), etag).await?;
        let copy =
            copied.map(|(ObjectRef { etag, version_id, .. }, _)| Pack { etag, version_id, ..pack.clone() });
        let index = copy.map(|copy| self.push(Some(copy))).transpose()?;
        self.copies.insert(base_index, index);
        Ok(index)
    }

    async fn close(&mut self, target: &Arc<Target>) -> anyhow::Result<()> {
        let Some((index, open)) = self.open.take() else { return Ok(()) };
        let (pack, bytes) = open.finish()?;
        self.await_upload().await?;
        self.upload = Some((index, target.put_later(pack.path(), bytes, pack.sha256)));
        self.packs[index as usize] = Some(pack);
        Ok(())
    }

    async fn await_upload(&mut self) -> anyhow::Result<()> {
        if let Some((index, upload)) = self.upload.take()
            && let Some(pack) = &mut self.packs[index as usize]
        {
            ObjectRef { etag: pack.etag, version_id: pack.version_id, .. } = upload.await??;
        }
        Ok(())
    }

    pub async fn finish(mut self, target: &Arc<Target>) -> anyhow::Result<Vec<Pack>> {
        self.close(target).await?;
        self.await_upload().await?;
        Ok(self.packs.into_iter().flatten().collect())
    }
}
