//! Everything that must hold before a mount is usable.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use super::approach::{Approach, PATIENCE, Root};
use super::mounted::Mounted;
use super::namespace::{Namespace, attributes, times};
use super::node::NodeState;
use super::resume::{Findings, SOURCE};
use super::{Fs, OpenError, Result};
use crate::attributes::{Binding, Stored, decode, segment_stem};
use crate::cache::Cache;
use crate::config::{Access, AttributeLevel, Location, Options, Verify};
use crate::handover::Handover;
use crate::index::{Index, Kind, NodeId, ReadFiles};
use crate::origin::{Connected, HIDDEN_DIR, Listed, StoreError};
use crate::path::split;
use crate::read::Reader;
use crate::write::{self, Inherited, Peers, Setting, Siblings, Writer};

/// Starts the index, checks that an `rw` mount may write, and resumes a dead mount's uploads.
pub async fn open(
    approach: Approach,
    location: &Location,
    options: &Options,
    cache: Arc<Cache>,
    siblings: &Arc<Siblings>,
    handover: &Handover,
) -> Result<Arc<Fs>, OpenError> {
    let ((connected, root), shared) = (approach.reached().await?, cache.shared());
    let (index, prefix) = match root {
        Root::Archive(dir, archive) => (
            Index::of_archive(connected.origin.clone(), (&dir, &archive), options, shared, handover)?,
            dir.prefix,
        ),
        Root::Prefix(inquiry) => {
            (Index::open(inquiry, options, shared, handover).await?, location.prefix.clone())
        }
    };
    let opened = over((index.clone(), prefix), connected, location, options, cache, siblings, handover).await;
    if opened.is_err() {
        index.close().await;
    }
    opened
}

/// `prefix` is that of the index.
async fn over(
    (index, prefix): (Arc<Index>, String),
    Connected { origin: store, sink, connection }: Connected,
    location: &Location,
    options: &Options,
    cache: Arc<Cache>,
    siblings: &Arc<Siblings>,
    handover: &Handover,
) -> Result<Arc<Fs>, OpenError> {
    let revision =
        index.revision().filter(|revision| revision.complete).map(|revision| &revision.manifest_sha256);
    if options.revision.is_some() && options.revision.as_ref() != revision {
        return Err(OpenError::OtherRevision(location.clone(), revision.cloned()));
    }
    let (is_sealed, quick) = (revision.is_some(), store.impatient(PATIENCE));
    match options.access {
        Access::Rw | Access::Overlay if index.shows_archives() => {
            return Err(OpenError::Archives(location.clone()));
        }
        Access::Rw if is_sealed => {
            let above = index.revision().and_then(|revision| revision.above.clone());
            return Err(OpenError::Sealed(above.unwrap_or_else(|| location.to_string())));
        }
        Access::Rw => match sink.impatient(PATIENCE).probe().await {
            // `close` can't report a refused upload, so the mount must.
            Err(error @ StoreError::Denied { .. }) => {
                return Err(OpenError::Unwritable(location.clone(), error));
            }
            probed => drop(probed?),
        },
        _ if index.is_empty_prefix() => return Err(OpenError::Empty(location.clone())),
        _ => {}
    }
    if options.verify == Verify::Require && !is_sealed && store.commit().is_none() {
        return Err(OpenError::Unverifiable(location.clone()));
    }
    let hidden_dir = format!("{}{HIDDEN_DIR}/", location.prefix);
    let has_no_writers = is_sealed || index.archive_of(NodeId::ROOT).is_some();
    let mut hidden = if has_no_writers { Vec::new() } else { quick.list_all(&hidden_dir).await? };
    let (peers, commit) = (Peers::new(store.clone(), location, handover), store.commit().map(str::to_owned));
    let (mut writer, mut inherited, mut has_changed) = (None, Vec::new(), false);
    if options.access != Access::Ro {
        let opened = write::open(Setting {
            store: store.clone(),
            connection: connection.clone(),
            sink: sink.clone(),
            location: location.clone(),
            options: options.clone(),
            cache: Some(cache.clone()),
            peers: peers.clone(),
            siblings: siblings.clone(),
        });
        (writer, inherited, has_changed) =
            opened.await.map(|(it, left, changed)| (Some(it), left, changed))?;
    }
    let overlay = writer.as_ref().filter(|_| options.access == Access::Overlay);
    let notices = overlay.and_then(|writer| writer.other_overlays()).into_iter().collect();
    if has_changed {
        hidden = quick.list_all(&hidden_dir).await?;
    }
    let revoker = (options.access == Access::Rw).then_some(&*sink);
    // The index may have been listed before those writers' last uploads.
    if peers.take_stock(&hidden, revoker).await? || has_changed {
        index.refresh(NodeId::ROOT).await?;
    }
    let reader = Arc::new(Reader::new(index.clone(), store.clone(), cache, location, options));
    let files: Arc<dyn ReadFiles> = reader.clone();
    index.attach(Arc::downgrade(&files)).await.inspect_err(|_| reader.close())?;
    let (location, options) = (location.clone(), options.clone());
    writer.iter().try_for_each(|writer| writer.keep(handover))?;
    let source =
        Findings { prefix, commit, is_index_only: writer.is_none() && peers.incomplete_dirs().is_empty() };
    handover.put(SOURCE, &(), &source);
    let attributes = Stored::new(store.clone(), &location.prefix, handover)?;
    let (kernel, handover) = (OnceLock::new(), handover.clone());
    let mount = Arc::new(Mounted {
        location,
        options,
        origin: store,
        sink,
        attributes,
        index,
        peers,
        writer,
        kernel,
        handover,
        notices,
    });
    let fs = Arc::new(Fs::new(mount.clone(), connection, &source, reader));
    load_attributes(&mount, &hidden, &inherited).await?;
    times::load(&mount, &fs.names, fs.reads.reader(), &hidden, &inherited).await;
    inherited.into_iter().for_each(|change| show(&mount, &fs.names, change));
    fs.incomplete.hide().await?;
    fs.start(siblings);
    Ok(fs)
}

/// From the store, and from what an earlier mount has left in the spool.
async fn load_attributes(
    mount: &Mounted,
    hidden: &[Listed],
    inherited: &[Inherited],
) -> Result<(), OpenError> {
    let is_wanted = |change: &&Inherited| {
        change.path.starts_with(&segment_stem()) && mount.options.attributes != AttributeLevel::Off
    };
    for Inherited { path, blob, .. } in inherited.iter().filter(is_wanted) {
        if let Some(rows) = blob.as_ref().and_then(|blob| decode(&blob.local_bytes().ok()?).ok()) {
            let mut batch = Default::default();
            mount.attributes.add(path, &rows, &mut batch);
            mount.handover.commit(&mut batch);
        }
    }
    if mount.stores_attributes() {
        mount.attributes.read(Some(hidden.into()), drop).await?;
    }
    Ok(())
}

pub(super) async fn keep_up(names: Arc<Namespace>, writer: Arc<Writer>) {
    let mut quiet_seconds = u32::MAX;
    loop {
        tokio::time::sleep(Duration::from_secs(1)).await;
        times::save(&names, &writer);
        attributes::save(&names, &writer, "");
        quiet_seconds = if names.tree.lock().rest() { 0 } else { quiet_seconds.saturating_add(1) };
        // A burst of files frees its memory bit by bit, and malloc would keep it.
        #[cfg(target_env = "gnu")]
        if (1..5).contains(&quiet_seconds) {
            // SAFETY: it only returns free pages to the system.
            unsafe { libc::malloc_trim(0) };
        }
    }
}

/// Puts a change that an earlier mount still owed into the tree.
fn show(mount: &Mounted, names: &Namespace, Inherited { path, kind, blob, mtime }: Inherited) {
    if split(&path).0 == HIDDEN_DIR {
        return;
    }
    let tree = &mut *names.tree.lock();
    let present = tree.node_at(&path).map(|node| node.kind);
    match blob {
        // A name that changed its kind has a delete beside its put.
        None if present.is_some_and(|present| present != kind) => {}
        None => tree.hide(&path),
        Some(_) if kind == Kind::Dir => drop(tree.dir_node(&path)),
        Some(blob) => {
            let version = || blob.object().as_ref().map_or(Binding::ANY, Binding::to);
            let stored = mount.stored_attributes(|| Some(path.clone()), version);
            let owner = tree.default_owner(kind).with(stored, kind);
            let state = NodeState::closed(&path, kind, blob, stored.mtime().unwrap_or(mtime), owner);
            tree.note_version(kind, &state, stored.mtime());
            let node = tree.add(kind, state);
            tree.dir_node(split(&path).0);
            tree.place(&path, node);
        }
    }
}
