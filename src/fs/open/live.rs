//! Uploading files that are still open: `live_files` at intervals, and any file for `fsync=remote`.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::RELEASE_LAG;
use super::drafts::Drafts;
use crate::fs::Result;
use crate::fs::mounted::Mounted;
use crate::fs::namespace::Namespace;
use crate::fs::node::Node;
use crate::index::Kind;
use crate::write::{Blob, Cause, Place, on_drive};

const TICK: Duration = Duration::from_millis(100);
/// After a takeover, the calls that the kernel sends again reach their drafts within this time.
const RESEND_LAG: Duration = Duration::from_secs(2);
/// A large live file is uploaded less often, so that its uploads average no more than this.
const LIVE_BYTES_PER_SECOND: u64 = 10 << 20;

/// Uploads live files at intervals, and ends the drafts whose mappings have gone. The kernel sends no request for
/// that.
pub async fn tend_drafts(mount: Arc<Mounted>, names: Arc<Namespace>, drafts: Arc<Drafts>) {
    if mount.handover.is_resumed() {
        tokio::time::sleep(RESEND_LAG).await;
    }
    loop {
        tokio::time::sleep(TICK).await;
        for node in drafts.nodes() {
            if let Err(error) = tend(&mount, &names, &drafts, &node).await {
                tracing::warn!("cannot upload an open file: {error}");
            }
        }
    }
}

async fn tend(mount: &Mounted, names: &Namespace, drafts: &Drafts, node: &Node) -> Result<()> {
    let Ok(_turn) = node.turn.try_lock() else { return Ok(()) };
    let (writer, is_mapped) = (mount.writer()?, drafts.end_draft_if_closed(node));
    let (path, file, snapshot_at) = {
        let state = node.state();
        let (Some(path), Some(draft)) = (&state.path, &state.draft) else { return Ok(()) };
        (path.clone(), draft.file.clone(), draft.snapshot_at)
    };
    let len = file.look()?.0.len;
    if is_mapped && !writer.shows_mappings() {
        // Drop the kernel's name, so that it forgets the node when the mapping ends.
        names.invalidate(&path);
    }
    let seems_closed = writer.closing_since(&file).is_some_and(|at| at.elapsed() > RELEASE_LAG);
    let interval = mount.options.live_interval.max(Duration::from_secs(len / LIVE_BYTES_PER_SECOND));
    if writer.rules().is_live(&path) && (seems_closed || snapshot_at.elapsed() >= interval) {
        // A log that a child process has inherited may never be released. Publishing what it has so far ends its
        // hold.
        snapshot(mount, names, drafts, node, seems_closed).await?;
    }
    Ok(())
}

/// Publishes a draft as it stands. The caller has the node's turn.
pub async fn snapshot(
    mount: &Mounted,
    names: &Namespace,
    drafts: &Drafts,
    node: &Node,
    as_closed: bool,
) -> Result<()> {
    let writer = mount.writer()?;
    let draft = node.state().draft.as_ref().map(|it| (it.file.clone(), it.is_direct, it.is_dirty));
    let Some((own, is_direct, is_dirty)) = draft.filter(|&(.., is_dirty)| is_dirty || as_closed) else {
        return Ok(());
    };
    let (stamp, mtime) = own.look()?;
    let blob = if is_direct {
        // The kernel may change these bytes during the upload, so upload a copy.
        let copy = on_drive(|| writer.create_file())?;
        drafts.copy(own.open_to_read()?, &copy, stamp.len).await?;
        Blob::spooled(copy.clone(), copy.look()?.0)
    } else {
        Blob::spooled(own.clone(), stamp)
    };
    let tree = names.tree.lock();
    let state = &mut *tree.edit(node);
    if let Some(draft) = &mut state.draft {
        (draft.is_dirty, draft.snapshot_at) = (is_direct, Instant::now());
        draft.floor = if is_direct { draft.floor } else { stamp.len };
    }
    (state.blob, state.mtime) = (if is_dirty { Some(blob) } else { state.blob.take() }, mtime);
    let is_edit = state.draft.as_ref().is_some_and(|draft| draft.is_edit);
    tree.change(writer, |change| {
        let (place, cause) = match (as_closed, is_edit) {
            (true, true) => (change.reopen(own.id), Cause::Edited),
            (true, false) => (change.reopen(own.id), Cause::Written),
            (false, _) => (Place::Now, Cause::Snapshot { is_edit }),
        };
        state.publish(change, Kind::File, place, cause);
    });
    Ok(())
}
