//! Builds the tree of a complete revision from its manifest, with no listing.

use std::sync::Arc;

use super::builder::{Builder, Reach};
use super::commit::Policy;
use super::error::{Result, blocking};
use super::record::{encode_file, nanos};
use super::tree::Tree;
use super::version::Version;
use super::{Kind, NodeId};
use crate::manifest::{File, Files, Head, MANIFEST_NAME, Pack, PartsAt};
use crate::origin::Listed;

struct Loader {
    tree: Arc<Tree>,
    builder: Builder,
    /// The nodes of the manifest's packs, in its order.
    packs: Vec<NodeId>,
    /// A manifest records no times, so every file has the revision's.
    mtime: u64,
}

/// Fills the empty `tree`. `manifest` is the object that `head` was read from.
pub async fn build(tree: Arc<Tree>, head: Head, manifest: Listed, parts_at: PartsAt) -> Result<()> {
    let head = Arc::new(head);
    let created = head.created.as_deref().and_then(|text| humantime::parse_rfc3339_weak(text).ok());
    let mtime = nanos(created.unwrap_or(manifest.modified));
    let builder = Builder::new(tree.clone(), NodeId::ROOT, Reach::Deep, Policy::Keep);
    let mut loader = Loader { tree, builder, packs: Vec::new(), mtime };
    let mut files = Files::new(head.clone(), parts_at);
    loader = blocking(move || {
        let version = Version { mtime, sha256: Some(head.sha256.0), ..Version::of(&manifest) };
        loader.builder.add(MANIFEST_NAME, Some(&version))?;
        loader.add_packs(&head.packs).map(|()| loader)
    })
    .await?;
    while let Some(batch) = files.next().await? {
        loader = blocking(move || loader.add_files(&batch).map(|()| loader)).await?;
    }
    blocking(move || loader.builder.close(loader.tree.now(), |_| true)).await
}

impl Loader {
    /// Packs are files in directories that no listing shows.
    fn add_packs(&mut self, packs: &[Pack]) -> Result<()> {
        let mut record = Vec::new();
        for pack in packs {
            let path = pack.path();
            let (dirs, name) = path.rsplit_once('/').unwrap_or_default();
            let dir = dirs.split('/').try_fold(NodeId::ROOT, |parent, name| self.tree.dir(parent, name))?;
            let version = Version {
                size: pack.size,
                etag: pack.etag.as_deref().map(Into::into),
                version_id: pack.version_id.as_deref(),
                sha256: Some(pack.sha256.0),
                ..Version::default()
            };
            encode_file(&mut record, dir, Kind::File, name, &version)?;
            self.packs.push(self.tree.nodes.add(&record)?);
        }
        Ok(())
    }

    fn add_files(&mut self, files: &[File]) -> Result<()> {
        self.builder.begin_batch();
        for file in files {
            let mut version = Version {
                size: file.size,
                mtime: self.mtime,
                etag: file.etag.as_deref().map(Into::into),
                version_id: file.version_id.as_deref(),
                sha256: Some(file.sha256.0),
                attributes: file.attributes(),
                pack: file
                    .pack
                    .and_then(|place| Some((*self.packs.get(place.index as usize)?, place.offset))),
                ..Version::default()
            };
            if let Some(chunks) = &file.chunks {
                let hashes: Vec<u8> = chunks.sha256.iter().flat_map(|digest| digest.0).collect();
                version.chunks = Some((chunks.size, self.tree.nodes.arena.append(&hashes)?));
            }
            self.builder.add(&file.path, Some(&version))?;
        }
        // Paths ascend, so only the directories around the last one can get more.
        let Some(last) = files.last() else { return Ok(()) };
        self.builder.close(self.tree.now(), |path| !last.path.starts_with(path))
    }
}
