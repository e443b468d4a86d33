//! Storing the tables of a revision's tars.

use std::io;
use std::sync::Arc;

use anyhow::{Context, ensure};
use bytes::{Buf, Bytes};
use futures_util::{StreamExt, TryStreamExt, stream};

use super::stored;
use super::target::Target;
use crate::index::scan_archive;
use crate::manifest::{ArchiveTable, Digest, File};
use crate::origin::ObjectRef;

const SCANS_AT_ONCE: usize = 16;

/// Reads each of `tars` from the store, where it has just been hashed or put.
pub async fn store_tables(tars: Vec<File>, target: &Arc<Target>) -> anyhow::Result<Vec<ArchiveTable>> {
    let store = |tar: File| async move {
        store_table(&tar, target).await.with_context(|| format!("cannot index the archive {}", tar.path))
    };
    stream::iter(tars).map(store).buffered(SCANS_AT_ONCE).try_collect().await
}

async fn store_table(tar: &File, target: &Arc<Target>) -> anyhow::Result<ArchiveTable> {
    let File { path, size, etag, version_id, .. } = tar.clone();
    let object = ObjectRef { key: target.key(&path), size, etag, version_id, sha256: None };
    let (origin, failed, runtime) =
        (target.store.origin(), target.failed.clone(), tokio::runtime::Handle::current());
    let scan = move || {
        let (mut pieces, mut piece, mut end) = (stored::pieces(&origin, &object, None), Bytes::new(), 0);
        let bytes_at = |offset: u64| {
            // Only a zip under another name is read backwards.
            if offset < end - piece.len() as u64 {
                (pieces, end) = (stored::pieces(&origin, &object, None), 0);
            }
            while end <= offset {
                let next = runtime.block_on(failed.run_until_cancelled(pieces.try_next())).transpose();
                piece = next.map_err(io::Error::other)?.flatten().ok_or(io::ErrorKind::UnexpectedEof)?;
                end += piece.len() as u64;
            }
            let mut bytes = piece.clone();
            bytes.advance(piece.len() - (end - offset) as usize);
            Ok(bytes)
        };
        scan_archive(&path, size, bytes_at, Vec::new())
    };
    let bytes = Bytes::from(tokio::task::spawn_blocking(scan).await??);
    let table = ArchiveTable { archive: tar.sha256, sha256: Digest::of(&bytes), size: bytes.len() as u64 };
    ensure!(table.size <= ArchiveTable::MOST_BYTES, "its table is larger than 1 GiB");
    target.put(&table.path(), bytes, table.sha256).await?;
    Ok(table)
}
