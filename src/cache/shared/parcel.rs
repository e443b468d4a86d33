//! Whole files by name, such as a revision's index, which one node builds for the fleet.
//!
//! A parcel is pieces and a head that is written last. Each edition names its pieces differently, so a
//! reader never mixes two.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::Duration;

use bytes::{Buf, BufMut};
use futures_util::{StreamExt, TryStreamExt, stream};

use super::SharedTier;
use super::breaker::Unavailable;
use super::lease::{Lease, Turn};
use crate::cache::item::Key;
use crate::cache::policy::Stamp;

const PIECE_BYTES: u64 = 1 << 20;
const HEAD_BYTES: usize = 24;
const PARALLEL_PIECES: usize = 8;
/// How long to wait for a live node to build a parcel.
const BUILD_WAIT: Duration = Duration::from_secs(300);

/// The answer to [`SharedTier::parcel`].
pub enum Parcel {
    /// The file now holds the parcel, checked.
    Found,
    /// The caller should build the parcel. Other nodes wait for it until the lease is used or dropped.
    Missing(ParcelLease),
}

pub struct ParcelLease {
    tier: Arc<SharedTier>,
    name: Key,
    _lease: Option<Lease>,
}

fn pieces(name: Key, edition: u64, len: u64) -> impl Iterator<Item = (Key, Range<u64>)> {
    (0..len).step_by(PIECE_BYTES as usize).map(move |start| {
        let piece = Key::of(&[&name.0.to_le_bytes(), &edition.to_le_bytes(), &start.to_le_bytes(), b"piece"]);
        (piece, start..len.min(start + PIECE_BYTES))
    })
}

impl ParcelLease {
    /// Stores the whole of `file` as the parcel, for at most `lifetime`. It stops quietly at the first failure.
    pub async fn publish(self, file: Arc<File>, lifetime: Duration) {
        let Ok(len) = file.metadata().map(|found| found.len()) else { return };
        let edition = fastrand::u64(..);
        if self.tier.put_pieces(&file, pieces(self.name, edition, len), Some(lifetime)).await.is_ok() {
            let expires = Stamp::now().0.saturating_add(lifetime.as_nanos().try_into().unwrap_or(u64::MAX));
            let mut head = Vec::with_capacity(HEAD_BYTES);
            [edition, len, expires].into_iter().for_each(|field| head.put_u64_le(field));
            let _ = self.tier.put(self.name, &head, Some(lifetime)).await;
        }
    }
}

impl SharedTier {
    /// Writes the parcel called `name` into the empty file `into`, waiting while another node builds it.
    pub async fn parcel(self: &Arc<Self>, name: &str, into: Arc<File>) -> Parcel {
        let name = Key::of(&[b"blob", name.as_bytes()]);
        let lease = match self.take_turn(name, BUILD_WAIT, || self.download(name, &into)).await {
            Turn::Found(()) => return Parcel::Found,
            Turn::Ours(lease) => Some(lease),
            Turn::Alone => None,
        };
        let _ = into.set_len(0);
        Parcel::Missing(ParcelLease { tier: self.clone(), name, _lease: lease })
    }

    /// `None` if the head or any piece is missing.
    async fn download(&self, name: Key, into: &Arc<File>) -> Result<Option<()>, Unavailable> {
        let head = self.get(name, HEAD_BYTES as u64).await?;
        let Some(mut head) = head.filter(|head| head.len() == HEAD_BYTES) else { return Ok(None) };
        let (edition, len, expires) = (head.get_u64_le(), head.get_u64_le(), Stamp(head.get_u64_le()));
        if expires < Stamp::now() {
            return Ok(None);
        }
        let fetch = |(piece, range): (Key, Range<u64>)| async move {
            let bytes = self.get(piece, PIECE_BYTES).await?;
            Ok(bytes
                .filter(|bytes| bytes.len() as u64 == range.end - range.start)
                .map(|bytes| (range.start, bytes)))
        };
        let mut fetched =
            stream::iter(pieces(name, edition, len)).map(fetch).buffered(PARALLEL_PIECES).boxed();
        while let Some(piece) = fetched.try_next().await? {
            let Some((offset, bytes)) = piece else { return Ok(None) };
            let into = into.clone();
            let written = tokio::task::spawn_blocking(move || into.write_all_at(&bytes, offset)).await;
            written.ok().and_then(Result::ok).ok_or(Unavailable)?;
        }
        into.set_len(len).map(Some).map_err(|_| Unavailable)
    }
}
