//! Gets from the store what the tree doesn't know yet.
//!
//! There are three ways to ask. The *sweep* lists the whole prefix recursively, but only where it is
//! wanted: at the mount, and where [`Heat`] says. A *direct* scan lists one directory. A *point* request
//! asks about one name of a directory too large to wait for, or about a short run of names.
//!
//! A caller that a running scan is going to answer waits for it, unless it can [`Scan::spend`] or has
//! waited long. So a storm of lookups costs about one listing, and a lone lookup is answered at once.

use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::builder::Reach;
use super::commit::{Children, Policy};
use super::error::{IndexError, Result, blocking};
use super::heat::Heat;
use super::lister::{Lister, Order};
use super::listing::Summary;
use super::plan::{PAGE_KEYS, UNLIMITED, Want};
use super::scan::Scan;
use super::tree::Stamp;
use super::{Kind, NodeId, figures};
use crate::config::{Consistency, Options};

/// How long a caller waits for a scan when it could ask for itself.
const PATIENCE: Duration = Duration::from_secs(1);
const POINT_COST: u64 = 1;
const DIRECT_COST: u64 = 2;
/// How many pages each lookup in a large unlisted directory adds to its listing.
const PAGES_FOR_A_LOOKUP: u64 = 4;
/// How many pages of subdirectories the sweep may list in order to reach a directory's own entries.
const DETOUR_PAGES: u64 = 16;
/// An expired large directory is listed again once its point requests exceed the listing's pages by this many.
const EXTRA_POINTS: u64 = 16;
/// The same for strict lookups. A listing can't answer later ones, and serves only to drop the answers that have
/// piled up.
const EXTRA_STRICT_POINTS: u64 = 65_536;
/// A lookup is *strict* if it accepts no answer older than this. It gains nothing from listing ahead.
const STRICT_AGE: Duration = Duration::from_millis(100);

pub struct Fetcher {
    pub lister: Arc<Lister>,
    is_snapshot: bool,
    metadata_ttl: Duration,
    scans: Mutex<Scans>,
}

struct Scans {
    sweep: Option<Arc<Scan>>,
    direct: FxHashMap<NodeId, Arc<Scan>>,
    /// Point requests in each expired directory since it was last listed.
    points: FxHashMap<NodeId, u64>,
    heat: Heat,
    heat_since: Instant,
}

/// One caller's question, and how far it has come.
struct Ask<'a> {
    dir: NodeId,
    path: String,
    /// `None` asks for the whole listing. Cleared if point requests turn out not to work.
    name: Option<&'a str>,
    since: Option<Stamp>,
    /// See [`STRICT_AGE`].
    is_strict: bool,
    began: Instant,
    joined: Option<Joined>,
    has_heated: bool,
    has_tried_sweep: bool,
}

/// The scan that a caller relies on, and whose failure it shares.
struct Joined {
    scan: Arc<Scan>,
    failures: u64,
    /// Whether the directory is large, so that a lookup may overtake the scan.
    is_long: bool,
}

enum Step {
    Wait,
    Point,
    /// The parent's listing of this stamp lacks the directory.
    Absent(Stamp),
}

impl Ask<'_> {
    fn need(&self) -> Stamp {
        self.since.unwrap_or(Stamp::ANY)
    }

    fn policy(&self) -> Policy {
        if self.since.is_some() { Policy::Renew } else { Policy::Keep }
    }

    fn path_in(&self, scan: &Scan) -> &str {
        if scan.reach == Reach::Shallow { "" } else { &self.path }
    }

    fn may_overtake(&self, scan: &Scan, cost: u64) -> bool {
        scan.began < self.need() || self.began.elapsed() >= PATIENCE || scan.spend(cost)
    }

    fn join(&mut self, scan: Arc<Scan>, want: Want, is_long: bool) {
        let failures = scan.failures();
        scan.want(want);
        self.joined = Some(Joined { scan, failures, is_long });
    }

    /// What the joined scan means for this caller, while it runs.
    fn follow(&mut self) -> Result<Option<Step>> {
        let Some(Joined { scan, failures, is_long }) = &self.joined else { return Ok(None) };
        let is_working = scan.is_working_on(self.path_in(scan));
        scan.check(*failures)?;
        if !is_working {
            self.joined = None;
            return Ok(None);
        }
        let overtakes = *is_long && self.name.is_some() && self.may_overtake(scan, POINT_COST);
        Ok(Some(if overtakes { Step::Point } else { Step::Wait }))
    }
}

impl Fetcher {
    pub fn new(lister: Lister, options: &Options) -> Self {
        let (is_snapshot, metadata_ttl) =
            (options.consistency == Consistency::Snapshot, options.metadata_ttl);
        let (direct, points, heat) = Default::default();
        let scans = Scans { sweep: None, direct, points, heat, heat_since: Instant::now() };
        Self { lister: Arc::new(lister), is_snapshot, metadata_ttl, scans: Mutex::new(scans) }
    }

    /// Returns once the tree has the listing of `dir`, or with a `name` any answer about that.
    pub async fn fetch(&self, dir: NodeId, name: Option<&str>, since: Option<Stamp>) -> Result<()> {
        let (lister, tree) = (&self.lister, &self.lister.tree);
        let (path, began) = (tree.nodes.key(dir)?, Instant::now());
        let is_strict =
            since.zip(began.checked_sub(STRICT_AGE)).is_some_and(|(since, at)| since > tree.stamp(at));
        let mut ask = Ask {
            dir,
            path,
            name,
            since,
            is_strict,
            began,
            joined: None,
            has_heated: false,
            has_tried_sweep: false,
        };
        loop {
            let mut progress = pin!(lister.progress.notified());
            progress.as_mut().enable();
            // Check the scan before the tree: a scan that has ended has already put its results there.
            let following = ask.follow();
            let is_answered = match name {
                Some(name) => tree.answer(dir, name, ask.need())?.is_some(),
                None => tree.fresh_listing(dir, ask.need())?.is_some(),
            };
            if is_answered {
                figures::WAITS.record(began.elapsed());
                return Ok(());
            } else if lister.stop.is_cancelled() {
                return Err(IndexError::Closed);
            }
            let step = match following? {
                Some(step) => Some(step),
                None => self.choose(&mut ask)?,
            };
            match (step, ask.name) {
                (None, _) => tokio::task::yield_now().await,
                (Some(Step::Point), Some(name)) => {
                    if !self.ask_run(&ask, name).await? && !lister.ask(dir, name, ask.policy()).await? {
                        (ask.name, ask.joined) = (None, None);
                    }
                }
                (Some(Step::Absent(stamp)), _) => {
                    let (tree, policy) = (tree.clone(), ask.policy());
                    blocking(move || tree.commit(dir, Children::default(), stamp, policy)).await?;
                }
                (Some(_), _) => _ = tokio::time::timeout(PATIENCE, progress).await,
            }
        }
    }

    /// Renews the names from `name` on, if the one before it was renewed a moment ago: a program such as `rm -r`
    /// is working through an expired directory. Returns whether that has answered.
    async fn ask_run(&self, ask: &Ask<'_>, name: &str) -> Result<bool> {
        let tree = &self.lister.tree;
        let is_possible = !ask.is_strict && self.lister.order() == Order::Sorted;
        let Some((listing, listed_at)) = tree.listing(ask.dir)?.filter(|_| is_possible) else {
            return Ok(false);
        };
        let Some(before) = listing.before(name)? else { return Ok(false) };
        match tree.last_answer(ask.dir, before)? {
            Some(answer) if answer.stamp > listed_at => {
                self.lister.ask_run(ask.dir, before, name, ask.policy()).await
            }
            _ => Ok(false),
        }
    }

    /// Picks the way to ask. `None`: the caller has joined a scan.
    fn choose(&self, ask: &mut Ask) -> Result<Option<Step>> {
        if let Some(stamp) = self.absence(ask)? {
            return Ok(Some(Step::Absent(stamp)));
        }
        if self.lister.order() == Order::Plain {
            ask.name = None;
        }
        let expired_len = self.lister.tree.listing(ask.dir)?.map(|(listing, _)| listing.len());
        let mut scans = self.scans.lock();
        let direct = scans.direct.get(&ask.dir).filter(|scan| scan.is_pending("")).cloned();
        if let Some(len) = expired_len.filter(|len| *len >= PAGE_KEYS) {
            return self.choose_in_expired(&mut scans, ask, direct, len);
        }
        let sweep =
            scans.sweep.clone().filter(|scan| scan.reach == Reach::Deep && scan.is_pending(&ask.path));
        // A scan that is too old to answer a lookup still shows that the directory is large. Continuing it also
        // avoids a second copy of its entries in the arena.
        let serves =
            |scan: &Arc<Scan>| scan.began >= ask.need() || ask.name.is_some() && expired_len.is_none();
        let begun = direct.clone().filter(serves).filter(|scan| scan.has_begun());
        let sweep = sweep.filter(|scan| serves(scan) && self.may_sweep(ask) && !ask.has_tried_sweep);
        let seen = |scan: &Option<Arc<Scan>>| {
            let partials = scan.as_ref().map(|scan| scan.partials()).unwrap_or_default();
            partials.into_iter().find(|(dir, _)| *dir == ask.dir).map(|(_, seen)| seen).unwrap_or_default()
        };
        let (seen_directly, swept) = (seen(&begun), seen(&sweep));
        // The sweep will list a directory of files anyway, so let it, and don't list the directory twice.
        let is_flat = |seen: Summary| seen.files >= PAGE_KEYS as u64 / 2 && seen.files > seen.dirs;
        let suits_sweep =
            (is_flat(swept) || is_flat(seen_directly)) && seen_directly.files <= PAGE_KEYS as u64;
        let pages = if ask.name.is_some() { PAGES_FOR_A_LOOKUP } else { UNLIMITED };
        match (sweep.filter(|_| suits_sweep), begun) {
            (Some(sweep), _) => {
                let want = match ask.name {
                    Some(_) => Want::under(&ask.path, pages),
                    None => Want { is_for_entries: true, ..Want::under(&ask.path, DETOUR_PAGES) },
                };
                ask.has_tried_sweep = ask.name.is_none();
                ask.join(sweep, want, true);
            }
            (None, Some(begun)) => ask.join(begun, Want::under("", pages), true),
            (None, None) => return self.choose_in_small(&mut scans, ask, direct, expired_len.is_some()),
        }
        Ok(None)
    }

    /// For a directory that isn't known to be large: one page may well be all of it.
    fn choose_in_small(
        &self,
        scans: &mut Scans,
        ask: &mut Ask,
        direct: Option<Arc<Scan>>,
        is_expired: bool,
    ) -> Result<Option<Step>> {
        if let Some(direct) = direct.filter(|scan| scan.began >= ask.need()) {
            let pages = u64::from(!direct.is_working_on(""));
            ask.join(direct, Want::under("", pages), false);
            return Ok(None);
        }
        let reach = if is_expired { Reach::Known } else { Reach::Deep };
        if !std::mem::replace(&mut ask.has_heated, true) && self.may_sweep(ask) {
            self.heat_up(scans, ask, reach)?;
        }
        if let Some(sweep) = &scans.sweep
            && (sweep.reach == Reach::Deep || is_expired)
            && sweep.is_working_on(&ask.path)
            && !ask.may_overtake(sweep, DIRECT_COST)
        {
            return Ok(Some(Step::Wait));
        }
        let direct = self.new_direct(scans, ask)?;
        ask.join(direct, Want::under("", 1), false);
        Ok(None)
    }

    fn choose_in_expired(
        &self,
        scans: &mut Scans,
        ask: &mut Ask,
        direct: Option<Arc<Scan>>,
        len: usize,
    ) -> Result<Option<Step>> {
        if ask.name.is_some() && !direct.as_ref().is_some_and(|scan| scan.is_working_on("")) {
            let extra = if ask.is_strict { EXTRA_STRICT_POINTS } else { EXTRA_POINTS };
            let points = scans.points.entry(ask.dir).or_default();
            *points += 1;
            if *points <= extra + (len / PAGE_KEYS) as u64 {
                return Ok(Some(Step::Point));
            }
        }
        let serves =
            |scan: &Arc<Scan>| scan.began >= ask.need() || ask.name.is_some() && scan.is_working_on("");
        let direct = direct.filter(serves).map_or_else(|| self.new_direct(scans, ask), Ok)?;
        ask.join(direct, Want::under("", UNLIMITED), true);
        Ok(None)
    }

    /// The stamp of a fresh listing of the parent that lacks the directory.
    fn absence(&self, ask: &Ask) -> Result<Option<Stamp>> {
        let tree = &self.lister.tree;
        let record = tree.nodes.get(ask.dir)?;
        if ask.dir == NodeId::ROOT {
            return Ok(None);
        }
        let need = ask.need().max(tree.state().floor);
        let Some(answer) =
            tree.last_answer(record.parent, record.name)?.filter(|answer| answer.stamp >= need)
        else {
            return Ok(None);
        };
        let kind = answer.node.map(|id| tree.nodes.get(id)).transpose()?.map(|record| record.kind);
        Ok((kind != Some(Kind::Dir)).then_some(answer.stamp))
    }

    fn new_direct(&self, scans: &mut Scans, ask: &Ask) -> Result<Arc<Scan>> {
        let scan = Scan::new(&self.lister, ask.dir, Reach::Shallow, ask.policy())?;
        if scans.direct.len() == scans.direct.capacity() {
            scans.direct.retain(|_, scan| scan.is_pending(""));
        }
        scans.direct.insert(ask.dir, scan.clone());
        scans.points.remove(&ask.dir);
        Ok(scan)
    }

    /// A snapshot's sweep renews nothing.
    fn may_sweep(&self, ask: &Ask) -> bool {
        if self.is_snapshot { ask.since.is_none() } else { !ask.is_strict }
    }

    fn heat_up(&self, scans: &mut Scans, ask: &Ask, reach: Reach) -> Result<()> {
        // Listings that expire are missed again and again; only misses close together mean a walk.
        if !self.is_snapshot && scans.heat_since.elapsed() > self.metadata_ttl {
            (scans.heat, scans.heat_since) = (Heat::default(), Instant::now());
        }
        if let Some(want) = scans.heat.on_miss(&ask.path) {
            self.sweep_in(scans, ask.need(), reach)?.want(want);
        }
        Ok(())
    }

    /// The sweep, replaced first if it is older than `need` or can't go on.
    pub fn sweep(&self, need: Stamp) -> Result<Arc<Scan>> {
        self.sweep_in(&mut self.scans.lock(), need, Reach::Deep)
    }

    fn sweep_in(&self, scans: &mut Scans, need: Stamp, reach: Reach) -> Result<Arc<Scan>> {
        let serves = |scan: &&Arc<Scan>| {
            scan.began >= need && scan.is_pending("") && (scan.reach == Reach::Deep || reach == Reach::Known)
        };
        if let Some(sweep) = scans.sweep.as_ref().filter(serves) {
            return Ok(sweep.clone());
        }
        let policy = if self.is_snapshot { Policy::Keep } else { Policy::Renew };
        Ok(scans.sweep.insert(Scan::new(&self.lister, NodeId::ROOT, reach, policy)?).clone())
    }

    /// The entries that the sweep has seen in directories that have no listing yet.
    pub fn unfinished(&self) -> Summary {
        let sweep = self.scans.lock().sweep.clone();
        let mut total = Summary::default();
        for (dir, summary) in sweep.iter().flat_map(|sweep| sweep.partials()) {
            if matches!(self.lister.tree.listing(dir), Ok(None)) {
                total.add(&summary);
            }
        }
        total
    }
}

impl Drop for Fetcher {
    fn drop(&mut self) {
        self.lister.stop.cancel();
    }
}
