//! The writers of a source. Each keeps its lease at the prefix that it mounted: there, above it or below.

use std::collections::BTreeSet;
use std::sync::Arc;

use futures_util::future::try_join_all;

use super::plan::{Facts, class_of};
use crate::config::Location;
use crate::origin::{Listed, Origin, Sink, StoreError};
use crate::path::{is_within, prefixes_above};
use crate::write::{Class, Holder, Peers, Rules, notes_dir};

pub struct Lease {
    peers: Arc<Peers>,
    /// The prefix that its holder mounted.
    root: String,
    pub holder: Holder,
}

/// Takes up to ten seconds if there are any. `listing` has all below the source.
pub async fn find(
    origin: &Arc<dyn Origin>,
    source: &Location,
    listing: &[Listed],
) -> Result<Vec<Lease>, StoreError> {
    let notes_dir = &notes_dir();
    let below = listing.iter().filter_map(|it| Some(it.key.split_once(notes_dir)?.0));
    let roots: BTreeSet<_> =
        prefixes_above(&source.prefix).chain(below.filter(|it| it.is_empty() || it.ends_with('/'))).collect();
    let at = async |root: &str| {
        let notes = match origin.list_all(&format!("{root}{notes_dir}")).await {
            // Credentials may end at the source.
            Err(StoreError::Denied { .. } | StoreError::Config(_)) if root.len() < source.prefix.len() => {
                Vec::new()
            }
            notes => notes?,
        };
        let peers = Peers::new(
            origin.clone(),
            &Location { prefix: root.into(), ..source.clone() },
            &Default::default(),
        );
        let lease = |holder| Lease { peers: peers.clone(), root: root.into(), holder };
        Ok::<Vec<_>, StoreError>(peers.holders(&notes).await?.into_iter().map(lease).collect())
    };
    Ok(try_join_all(roots.into_iter().map(at)).await?.into_iter().flatten().collect())
}

impl Lease {
    /// The path below the source of one below the holder's root.
    fn within(&self, source: &Location, path: &str) -> Option<String> {
        format!("{}{path}", self.root).strip_prefix(&source.prefix).map(str::to_owned)
    }

    /// `objects` are sorted, and have paths below the source as keys.
    pub fn add_to(&self, facts: &mut Facts, source: &Location, objects: &[Listed], rules: &Rules) {
        if !self.holder.is_lost {
            return facts.busy.extend(self.holder.dirs.iter().filter_map(|dir| self.within(source, dir)));
        }
        let is_stored = |marker: String| {
            let from = objects.partition_point(|it| it.key < marker);
            let mut keys =
                objects[from..].iter().map(|it| &it.key).take_while(|key| key.starts_with(&marker));
            keys.any(|key| *key == marker && !key.ends_with('/') || class_of(rules, key) == Class::Marker)
        };
        for (dir, unless) in &self.holder.unfinished {
            let is_whole =
                unless.as_ref().and_then(|marker| self.within(source, marker)).is_some_and(is_stored);
            facts.abandoned.extend(self.within(source, dir).filter(|_| !is_whole));
        }
    }

    /// Whether it is a lost writer's, all of whose work was in the source.
    pub fn is_to_clear(&self, source: &Location) -> bool {
        let is_inside = self.root.starts_with(&source.prefix);
        let dirs = &self.holder.dirs;
        self.holder.is_lost
            && (is_inside || !dirs.is_empty() && dirs.iter().all(|it| self.within(source, it).is_some()))
    }

    /// Whether the note lists nothing, and remains only to tell its holder that it was replaced.
    pub fn is_spent(&self) -> bool {
        self.holder.is_shut_out && self.holder.dirs.is_empty()
    }

    pub fn concerns(&self, source: &Location, checkpoint: &str) -> bool {
        self.holder
            .dirs
            .iter()
            .any(|dir| self.within(source, dir).is_some_and(|dir| is_within(&dir, checkpoint)))
    }

    /// Revokes the lease, and removes the checkpoints that are `gone` from its note. Returns false if its holder has
    /// come back.
    pub async fn dismiss(
        &self,
        sink: &dyn Sink,
        source: &Location,
        gone: &[&str],
    ) -> Result<bool, StoreError> {
        let is_gone = |dir: String| gone.iter().any(|checkpoint| is_within(&dir, checkpoint));
        self.peers.dismiss(sink, &self.holder.key, |dir| !self.within(source, dir).is_some_and(is_gone)).await
    }
}
