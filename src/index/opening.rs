//! Opening and closing one prefix's index, which comes from the cheapest place that has it.
//!
//! In order: this machine's saved index, the shared tier, the manifest or a listing.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio_util::task::TaskTracker;

use super::archive::{Archives, Tables};
use super::error::{IndexError, Result, blocking};
use super::fetch::Fetcher;
use super::image::Subject;
use super::inquiry::find_manifest;
use super::lister::Lister;
use super::pages::Pages;
use super::part::Seat;
use super::plan::{UNLIMITED, Want};
use super::prefix::Prefix;
use super::record::{Shown, encode_file};
use super::scan::Scan;
use super::shelf::{Saved, Shelf};
use super::tree::{Stamp, Tree};
use super::version::Version;
use super::{Kind, NodeId, Revision, sealed};
use crate::cache::{Parcel, ParcelLease, SharedTier};
use crate::config::{Access, Consistency, IndexMode, Location, Options};
use crate::handover::Handover;
use crate::manifest::{self, Head, PartsAt};
use crate::origin::{Listed, Origin};

/// The first page tells whether the prefix is empty and how large its files are. It is not essential.
const FIRST_PAGE_WAIT: Duration = Duration::from_secs(5);
/// After this a node stops waiting for another's listing, and lists for itself.
const SHARED_LISTING_WAIT: Duration = Duration::from_secs(60);
const SHARED_LISTING_LIFETIME: Duration = Duration::from_secs(60 * 60);
const SHARED_REVISION_LIFETIME: Duration = Duration::from_secs(7 * 24 * 60 * 60);
/// A mount that doesn't ask for `index=reuse` saves its listing only if that takes no time to speak of.
const UNASKED_SAVE_BYTES: u64 = 32 << 20;
/// How many pages are listed at the mount, before anyone has asked; fewer where they will expire.
const FIRST_PAGES: u64 = 128;
const FIRST_EXPIRING_PAGES: u64 = 32;
/// The address space for one revision below the mount. With the most revisions that a mount enters, all fit in 47
/// bits.
const ROOM_BELOW: u64 = 8 << 30;

/// When a listing is saved for `index=reuse`.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Saving {
    Never,
    IfSmall,
    Always,
}

/// What a prefix's `_SUCCESS.json` makes of it.
pub enum Found {
    /// There is none, or it is someone else's.
    Nothing,
    Pending {
        revision: Revision,
        /// Whether all its files are there, as they are under `seal`.
        is_whole: bool,
    },
    Complete(Box<Prefix>),
}

/// The revision that this machine last saw at a prefix.
pub struct Seen {
    manifest_etag: String,
    pub prefix: Prefix,
}

/// A new listing, whose first page has been asked for. Dropping it ends that.
pub struct Begun(Prefix, Arc<Scan>);

#[derive(Clone)]
pub struct Opening {
    store: Arc<dyn Origin>,
    pub location: Location,
    pub options: Arc<Options>,
    pub seat: Seat,
    /// See [`super::part::Part::base`].
    base: u64,
    shared: Option<Arc<SharedTier>>,
    shelf: Shelf,
    /// Saves that `close` waits for.
    saves: TaskTracker,
}

impl Prefix {
    /// Stops all scans and saves what `index=reuse` needs.
    pub async fn close(&self) {
        let source = &self.fetcher.lister;
        source.stop.cancel();
        source.progress.notify_waiters();
        self.saves.close();
        self.saves.wait().await;
        self.save_listing().await;
    }

    async fn save_listing(&self) {
        let (tree, shelf, saving) = (self.tree.clone(), self.shelf.clone(), self.saving);
        if saving == Saving::Never || shelf.dir().is_none() || !tree.state().is_unsaved {
            return;
        }
        let is_small = tree.state().unlisted == 0 && tree.nodes.arena.len() <= UNASKED_SAVE_BYTES;
        if saving == Saving::Always || is_small {
            save_and_share(tree, shelf.subject(None), None, shelf, None).await;
        } else {
            shelf.clear();
        }
    }
}

fn shelf_name(store: &dyn Origin, location: &Location, options: &Options) -> String {
    let commit = store.commit().map(|commit| format!("@{commit}")).unwrap_or_default();
    format!("{}{commit}/{}", options.cache_name(store.identity()), location.prefix)
}

impl Opening {
    pub fn new(
        store: Arc<dyn Origin>,
        location: &Location,
        options: &Options,
        shared: Option<Arc<SharedTier>>,
        handover: &Handover,
    ) -> Self {
        let shelf = Shelf::new(options.cache_dirs.first(), shelf_name(&*store, location, options), handover);
        let (location, options, saves) = (location.clone(), Arc::new(options.clone()), TaskTracker::new());
        Self { store, location, options, seat: Seat::default(), base: 0, shared, shelf, saves }
    }

    pub fn pages(&self) -> &Arc<Pages> {
        &self.shelf.pages
    }

    /// For a part that the last server opened.
    pub fn for_part(&self, prefix: String, seat: Seat, base: u64) -> Self {
        Self { base, ..self.at(prefix, seat) }
    }

    fn at(&self, prefix: String, seat: Seat) -> Self {
        let location = Location { prefix, ..self.location.clone() };
        Self {
            shelf: self.shelf.of(shelf_name(&*self.store, &location, &self.options)),
            location,
            seat,
            ..self.clone()
        }
    }

    /// For each prefix above this one, the nearest first. None where the origin has hashes of its own.
    pub fn above(&self) -> Vec<Self> {
        let prefix = &self.location.prefix;
        let ends = prefix.rmatch_indices('/').map(|(slash, _)| slash + 1).chain([0]).skip(1);
        let one = |end| self.at(prefix[..end].into(), Seat { inner: prefix[end..].into(), outer: "".into() });
        ends.filter(|_| self.store.commit().is_none()).map(one).collect()
    }

    /// For the directory `seat.outer`.
    pub fn below(&self, seat: Seat, base: u64) -> Self {
        let opening = self.at(format!("{}{}", self.location.prefix, seat.outer), seat);
        Self { base, shelf: opening.shelf.with_room(ROOM_BELOW), ..opening }
    }

    /// `listed` is the prefix's `_SUCCESS.json`.
    pub async fn read(&self, listed: Listed) -> Result<Found> {
        self.read_unless_seen(listed, self.load_last_seen().await).await
    }

    /// The same, for a caller that has loaded the `last` revision already.
    pub async fn read_unless_seen(&self, listed: Listed, last: Option<Seen>) -> Result<Found> {
        if let Some(seen) = last.filter(|seen| !listed.etag.is_empty() && seen.manifest_etag == listed.etag) {
            return Ok(Found::Complete(Box::new(seen.prefix)));
        }
        Ok(match manifest::probe(&*self.store, &self.location).await? {
            Some((Some(head), fetched)) if head.is_complete() => {
                // Only LIST gives a time to the millisecond, as a plain mount of the same keys shows it.
                let manifest = if fetched.etag == listed.etag { listed } else { fetched };
                Found::Complete(Box::new(self.open_revision(head, manifest).await?))
            }
            Some((Some(head), _)) => Found::Pending {
                revision: self.revision(head.sha256.to_string(), false),
                is_whole: head.holder.is_some_and(|holder| holder.is_sealing()),
            },
            Some((None, _)) | None => Found::Nothing,
        })
    }

    fn revision(&self, manifest_sha256: String, complete: bool) -> Revision {
        let above = (!self.seat.inner.is_empty()).then(|| self.location.to_string());
        Revision { manifest_sha256, complete, above }
    }

    /// Sends no request.
    pub async fn load_last_seen(&self) -> Option<Seen> {
        self.seen(self.load(false).await?)
    }

    /// The same, or else the saved listing that `index=reuse` asks for.
    pub async fn load_last_seen_or_listed(&self) -> (Option<Seen>, Option<Tree>) {
        match self.load(self.options.index == IndexMode::Reuse).await {
            Some(saved) if saved.subject.manifest_etag.is_none() => (None, Some(saved.tree)),
            saved => (saved.and_then(|saved| self.seen(saved)), None),
        }
    }

    fn seen(&self, Saved { tree, subject, manifest_sha256 }: Saved) -> Option<Seen> {
        let revision = Some(self.revision(manifest_sha256?, true));
        Some(Seen { manifest_etag: subject.manifest_etag?, prefix: self.finish(tree, revision) })
    }

    /// `archive` lies directly in the prefix.
    pub fn open_archive(&self, archive: &Listed) -> Result<Prefix> {
        let tree = self.shelf.new_tree(None)?;
        let (name, mut record) = (&archive.key[self.location.prefix.len()..], Vec::new());
        if name.len() > 255 {
            return Err(IndexError::BadName(name.into()));
        }
        encode_file(&mut record, NodeId::ROOT, Kind::File, name, &Version::of(archive))?;
        let archive = tree.nodes.add(&record)?;
        Ok(self.finish_archive(tree, archive))
    }

    pub fn finish_archive(&self, tree: Tree, archive: NodeId) -> Prefix {
        let options = Arc::new(Options { archives: Default::default(), ..Options::clone(&self.options) });
        let prefix = Self { options, ..self.clone() }.finish(tree, None);
        Prefix {
            archives: Some(self.archives(&prefix.tree, None, Some(archive))),
            saving: Saving::Never,
            ..prefix
        }
    }

    fn archives(&self, tree: &Tree, revision: Option<&Revision>, source: Option<NodeId>) -> Arc<Archives> {
        let revision =
            revision.filter(|it| it.complete).map(|it| (self.location.clone(), it.manifest_sha256.clone()));
        let dir = self.shelf.dir().map(|dir| dir.join("archives"));
        let tables = Tables::new(self.store.clone(), &self.options, self.shared.clone(), dir, revision);
        Archives::new(tree.nodes.clone(), &self.location.prefix, tables, source, self.base)
    }

    pub async fn find_manifest(&self) -> Result<Option<Listed>> {
        find_manifest(&*self.store, &self.location.prefix).await
    }

    async fn load(&self, takes_listing: bool) -> Option<Saved> {
        let shelf = self.shelf.clone();
        blocking(move || Ok(shelf.load(|it| takes_listing || it.manifest_etag.is_some()))).await.ok()?
    }

    /// The index that another node has shared as `name`; else, if this node is to share it, the lease.
    async fn ask_fleet(
        &self,
        name: &str,
        subject: Subject,
    ) -> std::result::Result<Tree, Option<ParcelLease>> {
        let (Some(tier), Ok(file)) =
            (self.shared.as_ref().filter(|tier| tier.is_up()), self.shelf.scratch().map(Arc::new))
        else {
            return Err(None);
        };
        if let Parcel::Missing(lease) =
            tier.parcel(&format!("index-1 {} {name}", subject.source), file.clone()).await
        {
            return Err(Some(lease));
        }
        let (shelf, copy) = (self.shelf.clone(), file.try_clone().map_err(|_| None)?);
        let read = blocking(move || Ok(shelf.read(copy, None, |it| *it == subject).ok().flatten())).await;
        let tree = read.ok().flatten().ok_or(None)?.tree;
        let shelf = self.shelf.clone();
        if shelf.dir().is_some() {
            self.saves.spawn_blocking(move || shelf.keep(&file));
        }
        Ok(tree)
    }

    async fn open_revision(&self, head: Head, manifest: Listed) -> Result<Prefix> {
        let (subject, sha256) = (self.shelf.subject(Some(&manifest.etag)), head.sha256.to_string());
        let revision = Some(self.revision(sha256.clone(), true));
        // A walk through a library of small revisions would push every other index off the shelf.
        let is_worth_saving = self.base == 0 || !head.parts.is_empty();
        let mut lease = None;
        if is_worth_saving {
            match self.ask_fleet(&sha256, subject.clone()).await {
                Ok(tree) => return Ok(self.finish(tree, revision)),
                Err(granted) => lease = granted,
            }
        }
        let parts_at = PartsAt::Store { store: self.store.clone(), prefix: self.location.prefix.clone() };
        let prefix = self.finish(self.shelf.new_tree(None)?, revision);
        sealed::build(prefix.tree.clone(), head, manifest, parts_at).await?;
        if is_worth_saving {
            let shelf = self.shelf.clone();
            self.saves.spawn(save_and_share(prefix.tree.clone(), subject, Some(sha256), shelf, lease));
        }
        Ok(prefix)
    }

    pub fn begin_listing(&self) -> Result<Begun> {
        let prefix = self.finish(self.shelf.new_tree(None)?, None);
        let sweep = prefix.fetcher.sweep(Stamp::ANY)?;
        sweep.want(Want::under("", 1));
        Ok(Begun(prefix, sweep))
    }

    /// `pending` is the unfinished revision that holds the prefix. `tree` is the saved listing, if that is to be used.
    pub async fn open_listing(
        &self,
        pending: Option<Revision>,
        mut tree: Option<Tree>,
        begun: Option<Begun>,
    ) -> Result<Prefix> {
        let (options, subject) = (&self.options, self.shelf.subject(None));
        let mut lease = None;
        if options.access == Access::Rw {
            // Remove the saved index, since it would lack this mount's own writes.
            self.shelf.clear();
        } else if options.index == IndexMode::Reuse && tree.is_none() {
            match tokio::time::timeout(SHARED_LISTING_WAIT, self.ask_fleet("listing", subject)).await {
                Ok(Ok(shared)) => tree = Some(shared),
                Ok(Err(granted)) => lease = granted,
                Err(_) => {}
            }
        }
        if let Some(tree) = tree {
            return Ok(self.finish(tree, pending));
        }
        let Begun(mut prefix, sweep) = begun.map_or_else(|| self.begin_listing(), Ok)?;
        let source = prefix.fetcher.lister.clone();
        prefix.revision = pending;
        let pages = match options.consistency {
            _ if lease.is_some() => UNLIMITED,
            Consistency::Snapshot => FIRST_PAGES - 1,
            Consistency::Ttl | Consistency::Open => FIRST_EXPIRING_PAGES - 1,
        };
        sweep.want(Want::under("", pages));
        let first_page = sweep.rested_or(|| sweep.has_begun() && sweep.has_keys());
        tokio::time::timeout(FIRST_PAGE_WAIT, first_page).await.unwrap_or(Ok(()))?;
        prefix.is_empty = !sweep.has_keys() && !sweep.is_pending("");
        if prefix.is_empty {
            // The next mount must find out for itself, or it would not refuse a mistyped prefix.
            prefix.saving = Saving::Never;
            self.shelf.clear();
        } else if prefix.saving == Saving::Always {
            self.saves.spawn(save_when_whole(source, sweep, self.shelf.clone(), lease));
        }
        Ok(prefix)
    }

    pub fn finish(&self, tree: Tree, revision: Option<Revision>) -> Prefix {
        let (tree, options) = (Arc::new(tree), &*self.options);
        let source = Lister::new(self.store.clone(), self.location.prefix.clone(), tree.clone());
        let saving = match options.index {
            _ if options.access == Access::Rw || revision.as_ref().is_some_and(|found| found.complete) => {
                Saving::Never
            }
            IndexMode::Fresh => Saving::IfSmall,
            IndexMode::Reuse => Saving::Always,
        };
        let archives = (!options.archives.is_empty()).then(|| {
            _ = tree
                .nodes
                .archives
                .set(Shown { patterns: options.archives.clone(), seat: self.seat.clone() });
            self.archives(&tree, revision.as_ref(), None)
        });
        Prefix {
            tree,
            archives,
            fetcher: Fetcher::new(source, options),
            revision,
            is_empty: false,
            refreshing: tokio::sync::Mutex::new(()),
            shelf: self.shelf.clone(),
            saving,
            saves: self.saves.clone(),
        }
    }
}

/// Saves and shares a listing as soon as it is whole: a node may be killed, and others are waiting.
async fn save_when_whole(
    source: Arc<Lister>,
    sweep: Arc<Scan>,
    shelf: Shelf,
    mut lease: Option<ParcelLease>,
) {
    let tree = source.tree.clone();
    loop {
        let mut progress = pin!(source.progress.notified());
        progress.as_mut().enable();
        let is_sweeping = sweep.is_working_on("");
        if tree.state().unlisted == 0 {
            break;
        }
        lease = lease.filter(|_| is_sweeping);
        if source.stop.run_until_cancelled(progress).await.is_none() {
            return;
        }
    }
    save_and_share(tree, shelf.subject(None), None, shelf, lease).await;
}

async fn save_and_share(
    tree: Arc<Tree>,
    subject: Subject,
    manifest_sha256: Option<String>,
    shelf: Shelf,
    lease: Option<ParcelLease>,
) {
    if shelf.dir().is_none() && lease.is_none() {
        return;
    }
    let lifetime = if manifest_sha256.is_some() { SHARED_REVISION_LIFETIME } else { SHARED_LISTING_LIFETIME };
    let image = blocking(move || Ok(shelf.save(&tree, subject, manifest_sha256))).await;
    if let (Ok(Some(image)), Some(lease)) = (image, lease) {
        lease.publish(Arc::new(image), lifetime).await;
    }
}
