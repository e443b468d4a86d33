//! The revision that `publish --base` copies from.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use anyhow::ensure;

use super::{complete_head, stored};
use crate::config::Location;
use crate::manifest::{Chunks, Digest, File, Files, Pack, PartsAt, Place};
use crate::origin::s3::Store;
use crate::origin::{ObjectRef, Origin};

/// What a pack spends on a file beside its bytes, on average.
const TAR_BYTES: u64 = 768;

/// The default has nothing to give.
#[derive(Default)]
pub struct Base {
    /// Sorted by path.
    files: Vec<File>,
    /// `None` for a pack that mostly holds files which the base no longer has. Its remaining files are packed anew.
    packs: Vec<Option<Pack>>,
    /// The files and packs that are in the store as the manifest has them, and for a file its position.
    objects: HashMap<Digest, (ObjectRef, Option<usize>)>,
    sizes: HashSet<u64>,
}

impl Base {
    pub async fn load(store: &Store, location: &Location, target: &Location) -> anyhow::Result<Self> {
        let is_beside = (location.scheme, &location.bucket) == (target.scheme, &target.bucket);
        ensure!(is_beside, "it must be in the same bucket as {target}");
        let head = Arc::new(complete_head(store, location).await?);
        let parts_at = PartsAt::Store { store: store.origin(), prefix: location.prefix.clone() };
        let (mut batches, mut base) = (Files::new(head.clone(), parts_at), Self::default());
        while let Some(batch) = batches.next().await? {
            base.files.extend(batch);
        }
        let mut live_bytes = vec![0; head.packs.len()];
        for (place, size) in base.files.iter().filter_map(|file| Some((file.pack?, file.size))) {
            let live = &mut live_bytes[place.index as usize];
            *live = size.saturating_add(TAR_BYTES).saturating_add(*live);
        }
        base.packs = head
            .packs
            .iter()
            .zip(live_bytes)
            .map(|(pack, live)| (live >= pack.size / 2).then(|| pack.clone()))
            .collect();

        // Nothing is hashed again, so only an ETag that is still the manifest's shows what a copy will hold.
        let listing = store.list_all(&location.prefix).await?;
        let files = base
            .files
            .iter()
            .enumerate()
            .map(|(at, file)| (file.path.clone(), &file.etag, file.sha256, Some(at)));
        for (path, etag, sha256, at) in
            files.chain(head.packs.iter().map(|pack| (pack.path(), &pack.etag, pack.sha256, None)))
        {
            let listed =
                stored::position(&listing, &format!("{}{path}", location.prefix)).map(|at| &listing[at]);
            if let Some(listed) =
                listed.filter(|listed| listed.size > 0 && Some(&listed.etag) == etag.as_ref())
            {
                base.objects.insert(sha256, (listed.object(), at));
                base.sizes.insert(listed.size);
            }
        }
        Ok(base)
    }

    pub fn is_packed(&self) -> bool {
        !self.packs.is_empty()
    }

    pub fn has_size(&self, size: u64) -> bool {
        self.sizes.contains(&size)
    }

    /// An object with this content, under whatever path.
    pub fn object(&self, size: u64, sha256: Digest) -> Option<ObjectRef> {
        self.objects.get(&sha256).map(|(object, _)| object.clone()).filter(|object| object.size == size)
    }

    pub fn chunks(&self, sha256: Digest) -> Option<Chunks> {
        self.files[self.objects.get(&sha256)?.1?].chunks.clone()
    }

    /// Where a pack that is worth copying has this file, with the same path and content.
    pub fn place_of(&self, file: &File) -> Option<(&Pack, Place)> {
        let old = &self.files[self.files.binary_search_by(|old| old.path.cmp(&file.path)).ok()?];
        let place = old.pack.filter(|_| (old.size, old.sha256) == (file.size, file.sha256))?;
        Some((self.packs[place.index as usize].as_ref()?, place))
    }
}
