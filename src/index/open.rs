//! Opening and closing: finds the manifest, and takes the index from the cheapest place that has it.
//!
//! In order: this machine's saved index, the shared tier, the manifest or a listing. The store is always
//! asked first, so a saved index shows nothing to credentials that the store refuses.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use tokio_util::task::TaskTracker;

use super::archive::{Archives, Tables};
use super::error::{IndexError, Result, blocking};
use super::fetch::Fetcher;
use super::image::Subject;
use super::plan::{UNLIMITED, Want};
use super::record::encode_file;
use super::scan::Scan;
use super::shelf::Shelf;
use super::source::Source;
use super::tree::{Stamp, Tree};
use super::version::Version;
use super::{Index, Kind, NodeId, Revision, sealed};
use crate::cache::{Blob, BlobLease, SharedTier};
use crate::config::{Access, Consistency, IndexMode, Location, Options};
use crate::manifest::{self, Head, MANIFEST_NAME, PartsAt};
use crate::origin::{ListRequest, Listed, Origin, StoreError};

const FIRST_REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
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

/// When a listing is saved for `index=reuse`.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Saving {
    Never,
    IfSmall,
    Always,
}

struct Opening<'a> {
    store: Arc<dyn Origin>,
    location: &'a Location,
    options: &'a Options,
    shared: Option<Arc<SharedTier>>,
    shelf: Shelf,
    /// Saves that `close` waits for.
    saves: TaskTracker,
}

impl Index {
    /// Returns once the store has answered; listing goes on in the background.
    pub async fn open(
        store: Arc<dyn Origin>,
        location: &Location,
        options: &Options,
        shared: Option<Arc<SharedTier>>,
    ) -> Result<Arc<Self>> {
        let opening = Opening::new(store, location, options, shared);
        let Some(listed) = opening.find_manifest().await? else { return opening.open_listing(None).await };
        if !listed.etag.is_empty()
            && let Some((tree, Some(manifest_sha256))) =
                opening.load(opening.shelf.subject(Some(&listed.etag))).await
        {
            return Ok(Arc::new(opening.finish(tree, Some(Revision { manifest_sha256, complete: true }))));
        }
        match manifest::probe(&*opening.store, location).await? {
            Some((Some(head), fetched)) if head.is_complete() => {
                // Only LIST gives a time to the millisecond, as a plain mount of the same keys shows it.
                let manifest = if fetched.etag == listed.etag { listed } else { fetched };
                opening.open_revision(head, manifest).await
            }
            Some((Some(head), _)) if options.allow_pending => {
                opening
                    .open_listing(Some(Revision {
                        manifest_sha256: head.sha256.to_string(),
                        complete: false,
                    }))
                    .await
            }
            Some((Some(_), _)) => Err(IndexError::Pending(location.clone())),
            Some((None, _)) | None => opening.open_listing(None).await,
        }
    }

    /// For a source that is one archive, which lies directly in `dir`. [`Index::attach`] reads it.
    pub fn of_archive(
        store: Arc<dyn Origin>,
        (dir, archive): (&Location, &Listed),
        options: &Options,
        shared: Option<Arc<SharedTier>>,
    ) -> Result<Arc<Self>> {
        let options = &Options { archives: Default::default(), ..options.clone() };
        let opening = Opening::new(store, dir, options, shared);
        let mut index = opening.finish(Tree::new(opening.shelf.dir(), None)?, None);
        let (name, mut record) = (&archive.key[dir.prefix.len()..], Vec::new());
        if name.len() > 255 {
            return Err(IndexError::BadName(name.into()));
        }
        encode_file(&mut record, NodeId::ROOT, Kind::File, name, &Version::of(archive))?;
        index.archives = Some(opening.archives(&index.tree, None, Some(index.tree.nodes.add(&record)?)));
        index.saving = Saving::Never;
        Ok(Arc::new(index))
    }

    /// Stops all scans and saves what `index=reuse` needs.
    pub async fn close(&self) {
        let source = &self.fetcher.source;
        source.stop.cancel();
        source.progress.notify_waiters();
        self.saves.close();
        self.saves.wait().await;
        self.save_listing().await;
    }

    async fn save_listing(&self) {
        let (tree, shelf, saving) = (self.tree.clone(), self.shelf.clone(), self.saving);
        if saving == Saving::Never || shelf.dir().is_none() || !tree.state.read().is_unsaved {
            return;
        }
        let is_small = tree.state.read().unlisted == 0 && tree.nodes.arena.len() <= UNASKED_SAVE_BYTES;
        if saving == Saving::Always || is_small {
            save_and_share(tree, shelf.subject(None), None, shelf, None).await;
        } else {
            shelf.clear();
        }
    }
}

impl<'a> Opening<'a> {
    fn new(
        store: Arc<dyn Origin>,
        location: &'a Location,
        options: &'a Options,
        shared: Option<Arc<SharedTier>>,
    ) -> Self {
        let commit = store.commit().map(|commit| format!("@{commit}")).unwrap_or_default();
        let source = format!("{}{commit}/{}", store.identity(), location.prefix);
        let shelf = Shelf::new(options.cache_dirs.first(), source);
        Self { store, location, options, shared, shelf, saves: TaskTracker::new() }
    }

    fn archives(&self, tree: &Tree, revision: Option<&Revision>, source: Option<NodeId>) -> Arc<Archives> {
        let revision =
            revision.filter(|it| it.complete).map(|it| (self.location.clone(), it.manifest_sha256.clone()));
        let dir = self.shelf.dir().map(|dir| dir.join("archives"));
        let tables = Tables::new(self.store.clone(), self.shared.clone(), dir, revision);
        Archives::new(tree.nodes.clone(), &self.location.prefix, tables, source)
    }

    /// Looks for `_SUCCESS.json` with LIST, so that a plain prefix costs no GET and no HEAD.
    async fn find_manifest(&self) -> Result<Option<Listed>> {
        let store = self.store.impatient(FIRST_REQUEST_TIMEOUT);
        let key = format!("{}{MANIFEST_NAME}", self.location.prefix);
        let request = ListRequest { prefix: key.clone(), delimiter: true, ..ListRequest::default() };
        match store.list(&request).await {
            Ok(page) => match page.objects.into_iter().find(|object| object.key == key) {
                None if page.next.is_some() => Ok(store.stat(&key).await?),
                found => Ok(found),
            },
            // A directory bucket takes no such prefix.
            Err(StoreError::Refused { .. }) => Ok(store.stat(&key).await?),
            // A revision can be read without leave to list.
            Err(denied @ StoreError::Denied { .. }) => {
                store.stat(&key).await.ok().flatten().map(Some).ok_or(denied.into())
            }
            Err(cause) => Err(cause.into()),
        }
    }

    async fn load(&self, subject: Subject) -> Option<(Tree, Option<String>)> {
        let shelf = self.shelf.clone();
        blocking(move || Ok(shelf.load(&subject))).await.ok()?
    }

    /// The index that another node has shared as `name`; else, if this node is to share it, the lease.
    async fn ask_fleet(&self, name: &str, subject: Subject) -> std::result::Result<Tree, Option<BlobLease>> {
        let (Some(tier), Ok(file)) =
            (self.shared.as_ref().filter(|tier| tier.is_up()), self.shelf.scratch().map(Arc::new))
        else {
            return Err(None);
        };
        if let Blob::Missing(lease) =
            tier.blob(&format!("index-1 {} {name}", subject.source), file.clone()).await
        {
            return Err(Some(lease));
        }
        let (shelf, copy) = (self.shelf.clone(), file.try_clone().map_err(|_| None)?);
        let read = blocking(move || Ok(shelf.read(copy, None, &subject).ok().flatten())).await;
        let (tree, _) = read.ok().flatten().ok_or(None)?;
        let shelf = self.shelf.clone();
        if shelf.dir().is_some() {
            self.saves.spawn_blocking(move || shelf.keep(&file));
        }
        Ok(tree)
    }

    async fn open_revision(self, head: Head, manifest: Listed) -> Result<Arc<Index>> {
        let (subject, sha256) = (self.shelf.subject(Some(&manifest.etag)), head.sha256.to_string());
        let revision = Some(Revision { manifest_sha256: sha256.clone(), complete: true });
        let lease = match self.ask_fleet(&sha256, subject.clone()).await {
            Ok(tree) => return Ok(Arc::new(self.finish(tree, revision))),
            Err(lease) => lease,
        };
        let parts_at = PartsAt::Store { store: self.store.clone(), prefix: self.location.prefix.clone() };
        let index = self.finish(Tree::new(self.shelf.dir(), None)?, revision);
        sealed::build(index.tree.clone(), head, manifest, parts_at).await?;
        self.saves.spawn(save_and_share(index.tree.clone(), subject, Some(sha256), self.shelf, lease));
        Ok(Arc::new(index))
    }

    async fn open_listing(self, revision: Option<Revision>) -> Result<Arc<Index>> {
        let (options, subject) = (self.options, self.shelf.subject(None));
        let reuses = options.index == IndexMode::Reuse;
        let mut tree = if reuses { self.load(subject.clone()).await.map(|saved| saved.0) } else { None };
        let mut lease = None;
        if options.access == Access::Rw {
            // This mount's own writes would be missing from it.
            self.shelf.clear();
        } else if reuses && tree.is_none() {
            match tokio::time::timeout(SHARED_LISTING_WAIT, self.ask_fleet("listing", subject)).await {
                Ok(Ok(shared)) => tree = Some(shared),
                Ok(Err(granted)) => lease = granted,
                Err(_) => {}
            }
        }
        if let Some(tree) = tree {
            return Ok(Arc::new(self.finish(tree, revision)));
        }
        let mut index = self.finish(Tree::new(self.shelf.dir(), None)?, revision);
        let (source, sweep) = (index.fetcher.source.clone(), index.fetcher.sweep(Stamp::ANY)?);
        let pages = match options.consistency {
            _ if lease.is_some() => UNLIMITED,
            Consistency::Snapshot => FIRST_PAGES,
            Consistency::Ttl | Consistency::Open => FIRST_EXPIRING_PAGES,
        };
        sweep.want(Want::under("", pages));
        let first_page = sweep.rested_or(|| sweep.has_begun() && sweep.has_keys());
        tokio::time::timeout(FIRST_PAGE_WAIT, first_page).await.unwrap_or(Ok(()))?;
        index.is_empty_prefix = !sweep.has_keys() && !sweep.is_pending("");
        if index.is_empty_prefix {
            // The next mount must find out for itself, or it would not refuse a mistyped prefix.
            index.saving = Saving::Never;
            self.shelf.clear();
        } else if index.saving == Saving::Always {
            self.saves.spawn(save_when_whole(source, sweep, self.shelf, lease));
        }
        Ok(Arc::new(index))
    }

    fn finish(&self, tree: Tree, revision: Option<Revision>) -> Index {
        let (tree, options) = (Arc::new(tree), self.options);
        let source = Source::new(self.store.clone(), self.location.prefix.clone(), tree.clone());
        let saving = match options.index {
            _ if options.access == Access::Rw || revision.as_ref().is_some_and(|found| found.complete) => {
                Saving::Never
            }
            IndexMode::Fresh => Saving::IfSmall,
            IndexMode::Reuse => Saving::Always,
        };
        let archives = (!options.archives.is_empty()).then(|| {
            _ = tree.nodes.archives.set(options.archives.clone());
            self.archives(&tree, revision.as_ref(), None)
        });
        Index {
            tree,
            archives,
            fetcher: Fetcher::new(source, options),
            revision,
            is_empty_prefix: false,
            refreshing: tokio::sync::Mutex::new(()),
            shelf: self.shelf.clone(),
            saving,
            saves: self.saves.clone(),
        }
    }
}

/// Saves and shares a listing as soon as it is whole: a node may be killed, and others are waiting.
async fn save_when_whole(source: Arc<Source>, sweep: Arc<Scan>, shelf: Shelf, mut lease: Option<BlobLease>) {
    let tree = source.tree.clone();
    loop {
        let mut progress = pin!(source.progress.notified());
        progress.as_mut().enable();
        let is_sweeping = sweep.is_working_on("");
        if tree.state.read().unlisted == 0 {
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
    lease: Option<BlobLease>,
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
