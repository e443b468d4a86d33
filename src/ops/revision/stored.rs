//! Listing and reading the objects of a prefix.

use std::ops::Range;
use std::sync::Arc;

use anyhow::bail;
use bytes::Bytes;
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use tokio_util::task::AbortOnDropHandle;

use super::some_of;
use crate::cache::{Cache, Item};
use crate::config::Location;
use crate::manifest::{Digest, FileHasher, MANIFEST_NAME};
use crate::origin::{HIDDEN_DIR, Listed, ObjectRef, Origin, Priority};

const PIECE_BYTES: u64 = 4 << 20;
const PIECES_AHEAD: usize = 4;

/// The listed objects that are a revision's data, each with its path: not the manifest, the prefix's
/// own marker or anything in a hidden directory.
pub fn data<'a>(listing: &'a [Listed], prefix: &'a str) -> impl Iterator<Item = (&'a str, &'a Listed)> {
    listing.iter().filter_map(move |listed| {
        let path = listed.key.strip_prefix(prefix)?;
        let is_hidden = path.split('/').any(|name| name == HIDDEN_DIR);
        (!path.is_empty() && path != MANIFEST_NAME && !is_hidden).then_some((path, listed))
    })
}

/// Looks `key` up in a sorted listing.
pub fn position(listing: &[Listed], key: &str) -> Option<usize> {
    listing.binary_search_by(|listed| listed.key.as_str().cmp(key)).ok()
}

/// An object's bytes in order. What the cache holds is not fetched.
pub fn pieces(
    store: &Arc<dyn Origin>,
    object: &ObjectRef,
    cached: Option<(Arc<Cache>, Item)>,
) -> impl Stream<Item = anyhow::Result<Bytes>> + Unpin + use<> {
    let (store, object) = (store.clone(), object.clone());
    stream::iter((0..object.size).step_by(PIECE_BYTES as usize))
        .map(move |start| {
            let range = start..object.size.min(start + PIECE_BYTES);
            AbortOnDropHandle::new(tokio::spawn(piece(store.clone(), object.clone(), range, cached.clone())))
        })
        .buffered(PIECES_AHEAD)
        .map(|piece| piece?)
}

async fn piece(
    store: Arc<dyn Origin>,
    object: ObjectRef,
    range: Range<u64>,
    cached: Option<(Arc<Cache>, Item)>,
) -> anyhow::Result<Bytes> {
    if let Some((cache, item)) = cached {
        let (offset, len) = (range.start, (range.end - range.start) as usize);
        let read = move || cache.read(&item, offset, len, Bytes::copy_from_slice);
        if let Some(bytes) = tokio::task::spawn_blocking(read).await? {
            return Ok(bytes);
        }
    }
    Ok(store.read(&object, range, Priority::Demand.into()).await?.collect().await?)
}

/// The SHA-256 of a stored object. `read` is told the length of each piece.
pub async fn sha256(
    store: &Arc<dyn Origin>,
    object: &ObjectRef,
    read: impl Fn(u64),
) -> anyhow::Result<Digest> {
    let (mut pieces, mut hasher) = (pieces(store, object, None), FileHasher::whole_only());
    while let Some(piece) = pieces.try_next().await? {
        hasher.update(&piece);
        read(piece.len() as u64);
    }
    Ok(hasher.finish().0)
}

/// Goes by the leases of writing mounts, which cover all but live files.
pub fn refuse_if_owed(listing: &[Listed], location: &Location) -> anyhow::Result<()> {
    let notes_dir = format!("/{}", crate::write::notes_dir());
    let is_note = |key: &&str| key.contains(&notes_dir) || key.starts_with(&notes_dir[1..]);
    // A writer that may not delete its note empties it.
    match some_of(
        listing.iter().filter(|listed| listed.size > 0).map(|listed| listed.key.as_str()).filter(is_note),
    ) {
        None => Ok(()),
        Some(notes) => bail!(
            "a mount still owes uploads to {location}: run `warmfs sync` or `warmfs recover` on its node, \
             or delete its note if the node is lost: {notes}"
        ),
    }
}
