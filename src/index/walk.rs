//! Visits the files of a subtree.

use std::sync::Arc;
use std::time::Instant;

use super::error::Result;
use super::part::Part;
use super::plan::{UNLIMITED, Want};
use super::scan::Scan;
use super::{Entry, Index, Kind, Listing, NodeId};

/// The regular files below a directory, depth first in name order, with archives as files. Dropping it ends its scan.
pub struct Walk {
    index: Arc<Index>,
    top: NodeId,
    since: Option<Instant>,
    /// The directory to enter next.
    entering: Option<NodeId>,
    /// Each directory on the way down, with the position of its next entry.
    stack: Vec<(Listing, usize)>,
    /// The scan that runs ahead, and the path that it was asked for.
    sweep: Option<(Arc<Scan>, String)>,
}

impl Walk {
    pub(super) fn new(index: Arc<Index>, top: NodeId, since: Option<Instant>) -> Self {
        Self { index, top, since, entering: Some(top), stack: Vec::new(), sweep: None }
    }

    pub async fn next(&mut self) -> Result<Option<Entry>> {
        loop {
            if let Some(dir) = self.entering {
                let listing = self.enter(dir).await?;
                self.stack.push((listing, 0));
                self.entering = None;
            }
            let Some((listing, position)) = self.stack.last_mut() else { return Ok(None) };
            if *position == listing.len() {
                self.stack.pop();
                continue;
            }
            let entry = listing.plain_entry(*position)?;
            *position += 1;
            match entry.kind {
                Kind::File => return Ok(Some(entry)),
                Kind::Dir => self.entering = Some(entry.id),
                Kind::Symlink => {}
            }
        }
    }

    async fn enter(&mut self, dir: NodeId) -> Result<Listing> {
        if let Some(listing) = self.index.try_list(dir, self.since) {
            return Ok(listing);
        }
        let prefix = &self.index.own.prefix;
        let (need, is_listed) = (prefix.need(self.since), Part::number_of(dir) == 0 && !prefix.is_sealed());
        if is_listed && self.sweep.is_none() && prefix.tree.fresh_listing(dir, need)?.is_none() {
            let (sweep, path) = (prefix.fetcher.sweep(need)?, prefix.tree.nodes.key(self.top)?);
            sweep.want(Want { from: prefix.tree.nodes.key(dir)?, ..Want::under(&path, UNLIMITED) });
            self.sweep = Some((sweep, path));
        }
        self.index.list(dir, self.since).await
    }
}

impl Drop for Walk {
    fn drop(&mut self) {
        if let Some((sweep, path)) = &self.sweep {
            sweep.withdraw(path);
        }
    }
}
