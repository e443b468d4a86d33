//! Opening a mount's index: finds the revision that the prefix is, or lies in.
//!
//! A saved index is shown only after the store's answer, so credentials that the store refuses see nothing of it.

use std::sync::Arc;

use futures_util::future::join_all;
use parking_lot::Mutex;

use super::error::{IndexError, Result};
use super::inquiry::Inquiry;
use super::opening::{Found, Opening, Seen};
use super::part::{Part, Seat};
use super::prefix::Prefix;
use super::resume::{self, lost};
use super::revisions::Revisions;
use super::tree::Tree;
use super::{Index, Kind, NodeId, Revision};
use crate::cache::SharedTier;
use crate::config::{Access, IndexMode, Location, Options};
use crate::handover::{Handover, Table, Tag};
use crate::origin::{Listed, Origin};

/// The log has the rest.
const MOST_NOTICES: usize = 20;

const NOTICES: Table<(), Vec<String>> = Table::new(Tag::Notices);

#[derive(Clone)]
pub struct Notices(Arc<Mutex<Vec<String>>>, Handover);

impl Notices {
    /// With those of the last server.
    pub fn new(handover: &Handover) -> std::io::Result<Self> {
        Ok(Self(Arc::new(handover.take_one(NOTICES)?.unwrap_or_default().into()), handover.clone()))
    }

    pub fn add(&self, text: String) {
        let known = &mut *self.0.lock();
        if !known.contains(&text) {
            tracing::warn!("{text}");
            known.extend((known.len() < MOST_NOTICES).then_some(text));
            self.1.put(NOTICES, &(), known);
        }
    }

    pub fn all(&self) -> Vec<String> {
        self.0.lock().clone()
    }
}

impl Index {
    /// Returns once the store has answered; listing goes on in the background.
    pub async fn open(
        inquiry: Inquiry,
        options: &Options,
        shared: Option<Arc<SharedTier>>,
        handover: &Handover,
    ) -> Result<Arc<Self>> {
        let opening = Opening::new(inquiry.store.clone(), &inquiry.location, options, shared, handover);
        let location = &opening.location;
        let notices = Notices::new(handover).map_err(lost)?;
        // Loaded while the store is being asked.
        let (mut last, listing) = opening.load_last_seen_or_listed().await;
        let answer = inquiry.answer().await;
        // `last` stays only for a store that hasn't answered.
        let found = match (last.take_if(|_| answer.is_ok()), answer) {
            (seen, Ok(Some(listed))) => opening.read_unless_seen(listed, seen).await,
            (_, other) => other.map(|_| Found::Nothing),
        };
        let (own, is_offline) = match found {
            Ok(Found::Complete(prefix)) => (whole(*prefix), false),
            Ok(Found::Pending { revision, .. }) if options.allow_pending => {
                (whole(opening.open_listing(Some(revision), listing, None).await?), false)
            }
            Ok(Found::Pending { .. }) => return Err(IndexError::Pending(location.clone())),
            Ok(Found::Nothing) => (look_above(&opening, listing, &notices).await?, false),
            Err(IndexError::Store(cause)) if cause.is_unreachable() && options.access != Access::Rw => {
                let Some(part) = saved(&opening, last).await else { return Err(cause.into()) };
                notices.add(format!(
                    "{location} was mounted as this machine last saw it, and only cached files can be read until \
                     the store answers: {cause}"
                ));
                (part, true)
            }
            Err(error) => return Err(error),
        };
        resume::keep(&own);
        Ok(Self::of(own, opening, notices, is_offline))
    }

    /// For a source that is one archive, which lies directly in `dir`. [`Index::attach`] reads it.
    pub fn of_archive(
        store: Arc<dyn Origin>,
        (dir, archive): (&Location, &Listed),
        options: &Options,
        shared: Option<Arc<SharedTier>>,
        handover: &Handover,
    ) -> Result<Arc<Self>> {
        let opening = Opening::new(store, dir, options, shared, handover);
        let own = whole(opening.open_archive(archive)?);
        resume::keep(&own);
        Ok(Self::of(own, opening, Notices::new(handover).map_err(lost)?, false))
    }

    pub(super) fn of(own: Part, opening: Opening, notices: Notices, is_offline: bool) -> Arc<Self> {
        let own = Arc::new(own);
        let revisions = Revisions::new(own.clone(), opening, notices.clone());
        Arc::new(Self { own, revisions, notices, is_offline })
    }
}

fn whole(prefix: Prefix) -> Part {
    Part::at_root(prefix, Seat::default(), NodeId::ROOT)
}

/// The directory of the revision that `opening` is for. `None` if its manifest has no such directory.
fn top_in(revision: &Prefix, opening: &Opening) -> Option<NodeId> {
    opening.seat.inner.split_terminator('/').try_fold(NodeId::ROOT, |dir, name| {
        Some(revision.try_lookup(dir, name, None)?.filter(|entry| entry.kind == Kind::Dir)?.id)
    })
}

/// The nearest revision that holds the prefix, or else its listing, which may have been `saved`.
async fn look_above(own: &Opening, saved: Option<Tree>, notices: &Notices) -> Result<Part> {
    let above = own.above();
    // Most prefixes lie in no revision, so the first page doesn't wait for the answers.
    let begun = (own.options.index == IndexMode::Fresh).then(|| own.begin_listing()).transpose()?;
    let manifests = join_all(above.iter().map(Opening::find_manifest)).await;
    let (mut doubt, mut pending): (Option<String>, Option<Revision>) = (None, None);
    for (opening, manifest) in above.iter().zip(manifests) {
        let source = &opening.location;
        let found = match manifest {
            Ok(Some(listed)) => opening.read(listed).await,
            other => other.map(|_| Found::Nothing),
        };
        match found {
            Ok(Found::Nothing) => continue,
            Ok(Found::Complete(prefix)) => match top_in(&prefix, opening) {
                Some(top) => return Ok(Part::at_root(*prefix, opening.seat.clone(), top)),
                None if own.options.access == Access::Rw => return Err(IndexError::Sealed(source.clone())),
                None => {
                    doubt = Some(format!("it lies in the revision {source}, whose manifest doesn't list it"))
                }
            },
            Ok(Found::Pending { revision, is_whole }) if is_whole || own.options.allow_pending => {
                pending = Some(revision)
            }
            Ok(Found::Pending { .. }) => return Err(IndexError::Pending(source.clone())),
            Err(error) if error.is_lasting() => {
                doubt.get_or_insert(format!("cannot tell whether {source} is a revision: {error}"));
                continue;
            }
            Err(error) => return Err(error),
        }
        break;
    }
    if let Some(doubt) = doubt {
        notices.add(format!("nothing in {} is checked against a manifest above it: {doubt}", own.location));
    }
    own.open_listing(pending, saved, begun).await.map(whole)
}

/// A revision never changes, so its saved index is good without the store.
async fn saved(own: &Opening, last: Option<Seen>) -> Option<Part> {
    if let Some(seen) = last {
        return Some(whole(seen.prefix));
    }
    for opening in own.above() {
        if let Some(Seen { prefix, .. }) = opening.load_last_seen().await {
            let top = top_in(&prefix, &opening)?;
            return Some(Part::at_root(prefix, opening.seat.clone(), top));
        }
    }
    None
}
