//! `seal`: objects that are already in the store become a revision.

use std::sync::Arc;

use anyhow::{Context, bail, ensure};
use bytes::Bytes;
use futures_util::{TryFutureExt, TryStreamExt};

use super::assemble::{Supply, Written, assemble};
use super::attributes::Gathered;
use super::claim::Vacancy;
use super::target::Target;
use super::{Outcome, Progress, Request, some_of, stored};
use crate::cache::{Cache, Group, Item};
use crate::config::{Access, Location, Options};
use crate::index::{Index, Inquiry};
use crate::manifest::{File, FileHasher, MAX_PACKED_BYTES, check_path};
use crate::origin::s3::Store;
use crate::origin::{Listed, Origin, StoreError};

/// Hashes every object under `location` and completes the revision.
///
/// What `cache` holds of an object's listed version is hashed from there, with no GET. The revision's
/// index is then saved beside it, so that a mount with this cache needs no GET either.
pub async fn seal(
    location: &Location,
    options: &Options,
    request: &Request,
    cache: Option<Arc<Cache>>,
    progress: &Arc<Progress>,
) -> anyhow::Result<Outcome> {
    let store = Store::at(location, options).await?;
    let vacancy = progress.unless_stopped(Vacancy::find(location, options, progress)).await?;
    if vacancy.left_by() == Some("publish") {
        bail!(
            "a `warmfs publish` to {location} did not finish, so files may be missing: run it again, \
             or delete _SUCCESS.json to seal what is there"
        );
    }
    let listing = progress.unless_stopped(store.list_all(&location.prefix).err_into()).await?;
    stored::refuse_if_owed(&listing, location)?;
    let unfit = stored::data(&listing, &location.prefix).filter_map(|(path, listed)| {
        let is_odd_marker = path.ends_with('/') && listed.size > 0;
        let reason = check_path(path).err().or(is_odd_marker.then_some("ends in / but is not empty"))?;
        Some(format!("{path:?} {reason}"))
    });
    if let Some(reasons) = some_of(unfit) {
        bail!("cannot seal {location}: {reasons}");
    }
    let objects: Vec<_> = stored::data(&listing, &location.prefix)
        .filter_map(|(_, listed)| Some((stored::position(&listing, &listed.key)?, listed.size)))
        .filter(|&(position, _)| !is_implied(&listing[position..]))
        .collect();
    ensure!(!objects.is_empty(), "{location} holds no objects: there is nothing to seal");
    let attributes = Gathered::read(&store.origin(), &location.prefix, &listing, options.attributes).await?;
    let claim = vacancy.claim("seal", &request.inputs).await?;
    progress.enter("hashing");
    let grouped = cache.clone().map(|cache| (cache.group(store.identity(), location), cache));
    let target = Target::new(store.clone(), claim, listing, progress);
    let outcome =
        assemble(Prefix { objects, cache: grouped, attributes }, target, request.pack, &options.archives)
            .await?;
    if let Some(cache) = cache {
        // Opening an index saves it. If that fails, the next mount only has to fetch the manifest.
        let options = Options { access: Access::Ro, ..options.clone() };
        let unkept = Default::default();
        let opening =
            Index::open(Inquiry::start(store.origin(), location), &options, cache.shared(), &unkept);
        if let Some(Ok(index)) = progress.stop.run_until_cancelled(opening).await {
            index.close().await;
        }
    }
    Ok(outcome)
}

/// Whether the first of these is the marker of a directory that shows without it.
fn is_implied(listing: &[Listed]) -> bool {
    let marker = &listing[0].key;
    let inside = || listing.partition_point(|listed| listed.key.starts_with(marker));
    marker.ends_with('/') && stored::data(&listing[..inside()], marker).next().is_some()
}

struct Prefix {
    /// Positions in the target's listing, and sizes.
    objects: Vec<(usize, u64)>,
    cache: Option<(Group, Arc<Cache>)>,
    attributes: Gathered,
}

impl Supply for Prefix {
    const WITHDRAWS: bool = true;

    fn count(&self) -> usize {
        self.objects.len()
    }

    fn size(&self, number: usize) -> u64 {
        self.objects[number].1
    }

    async fn take(&self, number: usize, target: &Target) -> anyhow::Result<(File, Bytes)> {
        let listed = &target.listing[self.objects[number].0];
        let hashing = target.failed.run_until_cancelled(self.hash(listed, target));
        hashing.await.context(StoreError::Cancelled)?
    }

    async fn confirm(&self, target: &Target, written: &Written) -> anyhow::Result<()> {
        written.check(target).await
    }
}

impl Prefix {
    async fn hash(&self, listed: &Listed, target: &Target) -> anyhow::Result<(File, Bytes)> {
        let (store, size) = (&target.store, listed.size);
        let object = target.version_of(listed).await?;
        let cached =
            self.cache.clone().map(|(group, cache)| (cache, Item::new(store.identity(), &object, group)));
        let mut pieces = stored::pieces(&store.origin(), &object, cached);
        let (mut hasher, mut small) = (FileHasher::new(size), Bytes::new());
        while let Some(piece) = pieces.try_next().await? {
            hasher.update(&piece);
            target.progress.done_bytes.add(piece.len() as u64);
            if size <= MAX_PACKED_BYTES {
                small = piece;
            }
        }
        let (sha256, chunks) = hasher.finish();
        let path = listed.key[target.claim.location.prefix.len()..].to_owned();
        let file = File {
            path,
            size,
            sha256,
            etag: object.etag,
            version_id: object.version_id,
            chunks,
            ..File::default()
        };
        Ok((file.with(self.attributes.of(listed)), small))
    }
}
