//! Lists again what is known of a subtree, and nothing else.

use futures_util::{StreamExt, TryStreamExt, stream};

use super::NodeId;
use super::builder::Reach;
use super::commit::Policy;
use super::error::{Result, blocking};
use super::plan::{PAGE_KEYS, Want};
use super::prefix::Prefix;
use super::scan::Scan;
use super::tree::Stamp;

const REQUESTS_AT_ONCE: usize = 16;
const SPARE_PAGES: u64 = 16;

impl Prefix {
    /// See [`super::Index::refresh`].
    pub async fn refresh(&self, dir: NodeId) -> Result<Vec<(NodeId, String)>> {
        if self.is_sealed() || self.archive_of(dir).is_some() {
            return Ok(Vec::new());
        }
        let _only = self.refreshing.lock().await;
        let tree = self.tree.clone();
        let (now, (known, is_whole)) = blocking(move || {
            let now = tree.now();
            {
                let (_edit, mut state) = (tree.edit.lock(), tree.change());
                // A resting scan holds old pages, and must not finish a directory with them later.
                state.floor = now;
                state.collect_changes();
            }
            Ok((now, tree.totals_under(dir)?))
        })
        .await?;
        let pages = (known.files + known.dirs) / PAGE_KEYS as u64 * 2 + SPARE_PAGES;
        if known.dirs > 0 && (is_whole || known.dirs > pages) {
            self.scan_known(dir, pages).await?;
        }
        let mut level = vec![dir];
        while !level.is_empty() {
            let renewed = stream::iter(level).map(|dir| self.renew(dir, now));
            level = renewed.buffer_unordered(REQUESTS_AT_ONCE).try_concat().await?;
        }
        Ok(self.tree.change().take_changes())
    }

    /// One recursive listing is cheaper than one for each directory, unless it meets much that is new.
    async fn scan_known(&self, dir: NodeId, pages: u64) -> Result<()> {
        let scan = Scan::new(&self.fetcher.lister, dir, Reach::Known, Policy::Renew)?;
        scan.want(Want::under("", pages));
        scan.rested_or(|| false).await
    }

    /// Brings one directory up to `now`. Returns its subdirectories.
    async fn renew(&self, dir: NodeId, now: Stamp) -> Result<Vec<NodeId>> {
        if self.tree.listing(dir)?.is_some() {
            self.fetcher.fetch(dir, None, Some(now)).await?;
        } else {
            let answers = self.tree.state().answers(dir).cloned().unwrap_or_default();
            let ask = |name: Box<str>| async move { self.fetcher.fetch(dir, Some(&name), Some(now)).await };
            stream::iter(answers.into_keys())
                .map(ask)
                .buffer_unordered(REQUESTS_AT_ONCE)
                .try_collect::<()>()
                .await?;
        }
        match self.tree.listing(dir)? {
            Some((listing, _)) => listing.subdirs().collect(),
            None => self.tree.loose_dirs(dir),
        }
    }
}
