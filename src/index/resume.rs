//! Taking over the index of the last server, with every id as it was. Sends no request.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::archive::ARCHIVES;
use super::arena::Arena;
use super::error::{IndexError, Result};
use super::open::Notices;
use super::opening::{Opening, Saving};
use super::part::{Part, Seat};
use super::state::Rows;
use super::tree::Tree;
use super::{Index, NodeId, Revision};
use crate::cache::SharedTier;
use crate::config::{Location, Options};
use crate::handover::{Handover, Table, Tag, missing};
use crate::origin::Origin;

/// By number.
const PARTS: Table<u64, SavedPart> = Table::new(Tag::Parts);

#[derive(Serialize, Deserialize)]
struct SavedPart {
    arena: u32,
    prefix: String,
    seat: Seat,
    top: NodeId,
    at: NodeId,
    /// The fields of [`Revision`].
    revision: Option<(String, bool, Option<String>)>,
    saving: Saving,
    source_archive: Option<NodeId>,
}

/// To be called before any of the part's ids is shown.
pub fn keep(part: &Part) {
    let (prefix, arena) = (&part.prefix, &part.prefix.tree.nodes.arena);
    arena.keep();
    let saved = SavedPart {
        arena: arena.id,
        prefix: prefix.fetcher.lister.prefix.to_string(),
        seat: part.seat.clone(),
        top: part.top,
        at: part.outer(part.top),
        revision: prefix.revision.clone().map(|it| (it.manifest_sha256, it.complete, it.above)),
        saving: prefix.saving,
        source_archive: prefix.archives.as_ref().and_then(|archives| archives.source()),
    };
    arena.handover().put(PARTS, &Part::number_of(NodeId(part.base)), &saved);
}

pub fn lost(error: io::Error) -> IndexError {
    IndexError::Lost(error.to_string())
}

impl Index {
    /// `location` is that of `store`.
    pub fn resume(
        store: Arc<dyn Origin>,
        location: &Location,
        options: &Options,
        shared: Option<Arc<SharedTier>>,
        handover: &Handover,
    ) -> Result<Arc<Self>> {
        let opening = Opening::new(store, location, options, shared, handover);
        let parts = handover.take(PARTS).map_err(lost)?;
        let mut arenas = Arena::resume_all(opening.pages(), &parts.iter().map(|it| it.1.arena).collect())?;
        let mut rows = Rows::take(handover, |arena| arenas.contains_key(&arena)).map_err(lost)?;
        let mut entered: HashMap<_, Vec<_>> = HashMap::new();
        for ((arena, archive), found) in handover.take(ARCHIVES).map_err(lost)? {
            entered.entry(arena).or_default().push((archive, found));
        }
        let mut resume = |(number, saved): (u64, SavedPart)| {
            let kept = arenas.remove(&saved.arena).zip(rows.remove(&saved.arena));
            let (arena, rows) = kept.ok_or_else(|| lost(missing("index")))?;
            let base = Part::base_for(NodeId(number)).ok_or(IndexError::Damaged)?;
            let revision = saved.revision.map(|(manifest_sha256, complete, above)| Revision {
                manifest_sha256,
                complete,
                above,
            });
            let opening = opening.for_part(saved.prefix, saved.seat.clone(), base);
            let mut prefix = match saved.source_archive {
                Some(archive) => opening.finish_archive(Tree::resume(arena, rows)?, archive),
                None => opening.finish(Tree::resume(arena, rows)?, revision),
            };
            prefix.saving = saved.saving;
            if let Some(archives) = &prefix.archives {
                archives.resume(entered.remove(&saved.arena).unwrap_or_default());
            }
            Ok((number, Part::new(prefix, saved.seat, base, saved.top, saved.at)))
        };
        let mut parts = parts.into_iter().map(&mut resume).collect::<Result<HashMap<_, _>>>()?;
        let own = parts.remove(&0).ok_or_else(|| lost(missing("index")))?;
        let index = Self::of(own, opening, Notices::new(handover).map_err(lost)?, false);
        index.revisions.resume(parts).map_err(lost)?;
        Ok(index)
    }
}
