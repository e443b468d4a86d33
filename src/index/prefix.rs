//! The index of one prefix: a listing, or a revision's manifest. Its ids and paths are its own.

use std::sync::{Arc, Weak};
use std::time::Instant;

use super::archive::{Archives, Extent, ReadFiles};
use super::commit::{Children, Policy};
use super::error::{IndexError, Result, blocking};
use super::fetch::Fetcher;
use super::listing::Summary;
use super::node::is_showable;
use super::opening::Saving;
use super::record::Record;
use super::shelf::Shelf;
use super::tree::{Stamp, Tree};
use super::{Entry, Kind, Listing, NodeId, Placement, Revision};
use crate::origin::ObjectRef;

pub struct Prefix {
    pub tree: Arc<Tree>,
    pub fetcher: Fetcher,
    /// Absent unless the mount shows some.
    pub archives: Option<Arc<Archives>>,
    pub revision: Option<Revision>,
    pub is_empty: bool,
    pub refreshing: tokio::sync::Mutex<()>,
    pub shelf: Shelf,
    pub saving: Saving,
    pub saves: tokio_util::task::TaskTracker,
}

impl Prefix {
    pub fn is_sealed(&self) -> bool {
        self.revision.as_ref().is_some_and(|revision| revision.complete)
    }

    fn stamp(&self, since: Option<Instant>) -> Option<Stamp> {
        since.filter(|_| !self.is_sealed()).map(|since| self.tree.stamp(since))
    }

    pub fn need(&self, since: Option<Instant>) -> Stamp {
        self.stamp(since).unwrap_or(Stamp::ANY)
    }

    pub fn record(&self, id: NodeId) -> Option<Record<'_>> {
        self.tree.nodes.contains(id).then(|| self.tree.nodes.get(id))?.ok()
    }

    pub fn parent(&self, id: NodeId) -> Option<NodeId> {
        let parent = self.record(id)?.parent.max(NodeId::ROOT);
        Some(self.archives.as_ref().map_or(parent, |archives| archives.shown_as(parent)))
    }

    /// Also enters the archive that is the whole source.
    pub async fn attach(&self, files: Weak<dyn ReadFiles>) -> Result<()> {
        let Some(archives) = &self.archives else { return Ok(()) };
        archives.attach(files);
        match archives.source() {
            Some(source) => archives.enter(source).await,
            None => Ok(()),
        }
    }

    pub fn archive_of(&self, id: NodeId) -> Option<NodeId> {
        self.archives.as_ref()?.holder(id)
    }

    pub fn extent(&self, id: NodeId) -> Option<Extent> {
        self.archives.as_ref()?.extent(id)
    }

    /// The directory that has the listing of `dir`. `None` for an archive that has not been entered.
    fn listed_as(&self, dir: NodeId) -> Option<NodeId> {
        self.archives.as_ref().map_or(Some(dir), |archives| archives.listed_as(dir))
    }

    async fn enter(&self, dir: NodeId) -> Result<NodeId> {
        if let (None, Some(archives)) = (self.listed_as(dir), &self.archives) {
            archives.enter(dir).await?;
        }
        self.listed_as(dir).ok_or(IndexError::NotADirectory)
    }

    pub fn object(&self, id: NodeId) -> Option<ObjectRef> {
        let record = self.record(id).filter(|record| record.kind != Kind::Dir)?;
        self.tree.nodes.object(&record, &self.fetcher.lister.prefix).ok()
    }

    pub fn placement(&self, id: NodeId) -> Placement {
        let record = self.record(id).filter(|record| record.kind != Kind::Dir && self.is_sealed());
        record
            .and_then(|record| self.tree.nodes.placement(&record, &self.fetcher.lister.prefix).ok())
            .unwrap_or_default()
    }

    pub fn try_lookup(&self, dir: NodeId, name: &str, since: Option<Instant>) -> Option<Option<Entry>> {
        self.known(self.listed_as(dir)?, name, self.need(since)).ok()?
    }

    fn known(&self, dir: NodeId, name: &str, need: Stamp) -> Result<Option<Option<Entry>>> {
        if is_showable(name) { self.tree.answer(dir, name, need) } else { Ok(Some(None)) }
    }

    pub async fn lookup(&self, dir: NodeId, name: &str, since: Option<Instant>) -> Result<Option<Entry>> {
        let since = self.stamp(since).map(|since| since.min(self.tree.now()));
        let dir = self.enter(dir).await?;
        loop {
            match self.known(dir, name, since.unwrap_or(Stamp::ANY))? {
                Some(answer) => return Ok(answer),
                None => self.fetch(dir, Some(name), since).await?,
            }
        }
    }

    pub fn try_list(&self, dir: NodeId, since: Option<Instant>) -> Option<Listing> {
        self.tree
            .fresh_listing(self.listed_as(dir)?, self.need(since))
            .ok()?
            .filter(|listing| self.tree.is_sound(listing))
    }

    pub fn listed_at(&self, dir: NodeId) -> Option<Instant> {
        Some(self.tree.instant(self.tree.listing(self.listed_as(dir)?).ok()??.1))
    }

    pub async fn list(&self, dir: NodeId, since: Option<Instant>) -> Result<Listing> {
        let since = self.stamp(since).map(|since| since.min(self.tree.now()));
        let dir = self.enter(dir).await?;
        loop {
            match self.tree.fresh_listing(dir, since.unwrap_or(Stamp::ANY))? {
                Some(listing) if self.tree.is_sound(&listing) => return Ok(listing),
                Some(listing) => {
                    let tree = self.tree.clone();
                    return blocking(move || tree.check(&listing).map(|()| listing)).await;
                }
                None => self.fetch(dir, None, since).await?,
            }
        }
    }

    async fn fetch(&self, dir: NodeId, name: Option<&str>, since: Option<Stamp>) -> Result<()> {
        if !self.is_sealed() {
            return self.fetcher.fetch(dir, name, since).await;
        }
        // Only a directory from `dir_at` lacks a listing here, and the revision has nothing in it.
        let tree = self.tree.clone();
        blocking(move || tree.commit(dir, Children::default(), tree.now(), Policy::Keep)).await
    }

    /// The id of the directory `name` in `parent`, in the store or not.
    pub fn dir_in(&self, parent: NodeId, name: &str) -> Result<NodeId> {
        if !is_showable(name) {
            return Err(IndexError::BadName(name.into()));
        }
        let known = || self.try_lookup(parent, name, None).flatten().filter(|entry| entry.kind == Kind::Dir);
        match self.archives.as_ref().and_then(|_| known()) {
            Some(dir) => Ok(dir.id),
            // The path was found in an earlier version of the archive.
            None if self.archive_of(parent).is_some() => Err(IndexError::Replaced),
            None => self.tree.dir(parent, name),
        }
    }

    /// `known`, the totals of the tree's listings, with what archives and unfinished listings add.
    pub fn all_totals(&self, known: (Summary, bool)) -> (Summary, bool) {
        let (mut totals, mut complete) = known;
        match &self.archives {
            Some(archives) if archives.source().is_some() => (totals, complete) = (archives.totals(), true),
            Some(archives) => totals.hidden += archives.totals().hidden,
            None => {}
        }
        if !complete {
            totals.add(&self.fetcher.unfinished());
        }
        (totals, complete)
    }
}
