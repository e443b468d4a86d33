//! Which LIST requests a scan sends, and which of the keys that come back are new. Does no I/O.
//!
//! - `ranges` are the keys that no reply has covered: sorted and disjoint. Each key is taken once.
//! - A range is listed only while a [`Want`] with pages left overlaps it.
//! - Keys are relative to the scan's prefix. A *path* is empty or ends in `/`.

use std::hash::BuildHasher;
use std::sync::Arc;

use rustc_hash::{FxBuildHasher, FxHashSet};

use super::keyspace::{Density, Span};

pub const PAGE_KEYS: usize = 1000;
pub const UNLIMITED: u64 = u64::MAX;
/// A guessed start may lie in a gap, so the first request from it is small.
const PROBE_KEYS: u32 = 100;
/// A page with fewer keys can't prove that the store lists in order, so its token is followed and not its last key.
const TELLING_KEYS: usize = 16;
const MAX_LANES: u64 = 64;
/// Each split wastes part of a page where the two ranges meet.
const SPLIT_PAGES: f64 = 5.0;
/// Densities that differ by more than this factor are of different levels of the tree.
const MISMATCH: f64 = 8.0;
const MAX_DENSE_PAGES: u32 = 3;
const MAX_EMPTY_PAGES: u32 = 10_000;

/// A budget for listing the keys under `path`.
#[derive(Clone, Debug)]
pub struct Want {
    pub path: String,
    /// A path at or under `path`, before which nothing is wanted.
    pub from: String,
    pub pages: u64,
    /// If set, a page that holds mostly the directory's own entries doesn't count against `pages`.
    pub is_for_entries: bool,
}

impl Want {
    pub fn under(path: &str, pages: u64) -> Self {
        Self { path: path.into(), from: path.into(), pages, is_for_entries: false }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Request {
    range: u64,
    pub start_after: Option<String>,
    pub token: Option<String>,
    pub max_keys: Option<u32>,
    /// Every key of the reply must sort after this.
    floor: Option<String>,
    /// Whether the page before promised more keys.
    expects_keys: bool,
}

#[derive(Debug, PartialEq)]
pub enum Fault {
    /// Keys out of order, or from before `start-after`.
    Disorder,
    Endless(&'static str),
}

#[derive(Default)]
struct Range {
    id: u64,
    span: Span,
    is_busy: bool,
    next: Next,
    density: Option<Arc<Density>>,
    /// Pages in a row that were far denser than `density` says.
    dense_pages: u32,
}

/// What the next request for a range is.
#[derive(Default)]
enum Next {
    #[default]
    Page,
    Probe,
    /// The page after one that was cut short; `trimmed` if by our own estimate of the range's end.
    Rest {
        trimmed: bool,
    },
    Token(String),
}

impl Range {
    fn pages_left(&self) -> Option<f64> {
        Some(self.density.as_ref()?.pages_between(self.span.after.as_deref()?, self.span.until.as_deref()))
    }

    /// A page from inside one directory says nothing of the gaps between directories, so a coarser
    /// density stays until several pages have contradicted it.
    fn learn(&mut self, found: &Arc<Density>, is_probe: bool) {
        let least = if is_probe { 1.0 } else { 1.0 / MISMATCH };
        let is_dense = self.density.as_ref().is_some_and(|density| found.relative_to(density) < least);
        self.dense_pages = if is_dense { self.dense_pages + 1 } else { 0 };
        if !is_dense || self.dense_pages > MAX_DENSE_PAGES {
            (self.density, self.dense_pages) = (Some(found.clone()), 0);
        }
    }

    fn request(&mut self) -> Request {
        self.is_busy = true;
        let (start_after, floor) = (self.span.after.clone(), self.span.after.clone());
        let mut request = Request { range: self.id, start_after, floor, ..Request::default() };
        match &self.next {
            Next::Page => {}
            Next::Probe => request.max_keys = Some(PROBE_KEYS),
            Next::Rest { trimmed } => {
                request.expects_keys = true;
                // LIST takes no end key, so asking for fewer is the only way not to run into the next range.
                let left =
                    self.pages_left().filter(|left| *left < 0.7 && !trimmed && self.span.until.is_some());
                request.max_keys = left.map(|left| PROBE_KEYS + 1 + (left * 1.2 * PAGE_KEYS as f64) as u32);
            }
            Next::Token(token) => (request.start_after, request.token) = (None, Some(token.clone())),
        }
        request
    }
}

pub struct Plan {
    ranges: Vec<Range>,
    wants: Vec<Want>,
    /// One chain of tokens, for a store whose order can't be used.
    is_plain: bool,
    last_id: u64,
    in_flight: u64,
    pages: u64,
    empty_pages: u32,
    /// Hashes of the tokens followed and of their pages' first keys.
    seen: FxHashSet<u64>,
}

impl Plan {
    pub fn new(is_plain: bool) -> Self {
        let (ranges, wants, seen) = (vec![Range::default()], Vec::new(), FxHashSet::default());
        Self { ranges, wants, is_plain, last_id: 0, in_flight: 0, pages: 0, empty_pages: 0, seen }
    }

    /// A plan that follows tokens from the first key, with those of the wants that such a plan can serve.
    pub fn plainly(&self) -> Self {
        let mut plan = Self::new(true);
        for want in &self.wants {
            plan.want(Want { pages: want.pages.saturating_add(1), ..want.clone() });
        }
        plan
    }

    pub fn is_plain(&self) -> bool {
        self.is_plain
    }

    pub fn is_done(&self) -> bool {
        self.ranges.is_empty()
    }

    /// Replies taken so far.
    pub fn pages(&self) -> u64 {
        self.pages
    }

    /// The keys that may still come.
    pub fn pending(&self) -> Vec<Span> {
        self.ranges.iter().map(|range| range.span.clone()).collect()
    }

    /// Whether keys under `path` may still come.
    pub fn is_pending(&self, path: &str) -> bool {
        self.ranges.iter().any(|range| range.span.overlaps(path, path))
    }

    /// Whether keys under `path` are being listed, or will be without a new want.
    pub fn is_working_on(&self, path: &str) -> bool {
        let is_moving = |range: &Range| range.is_busy || self.payer(range).is_some();
        self.ranges.iter().any(|range| range.span.overlaps(path, path) && is_moving(range))
    }

    pub fn want(&mut self, want: Want) {
        // A plain listing can't begin in the middle.
        if self.is_plain && !want.path.is_empty() {
            return;
        }
        let ranges = &self.ranges;
        self.wants.retain(|old| {
            old.pages > 0 && ranges.iter().any(|range| range.span.overlaps(&old.path, &old.from))
        });
        let same = |old: &&mut Want| old.path == want.path && old.is_for_entries == want.is_for_entries;
        match self.wants.iter_mut().find(same) {
            Some(old) if want.is_for_entries => old.pages = old.pages.max(want.pages),
            Some(old) => {
                old.pages = old.pages.saturating_add(want.pages);
                old.from = want.from.min(std::mem::take(&mut old.from));
            }
            None => self.wants.push(want),
        }
    }

    /// Ends the wants for `path`, or with `None` all wants.
    pub fn withdraw(&mut self, path: Option<&str>) {
        self.wants.retain(|want| path.is_some_and(|path| want.path != path || want.is_for_entries));
    }

    /// The position of the want whose budget is charged for listing `range`. The widest is charged first.
    fn payer(&self, range: &Range) -> Option<usize> {
        let payers = self.wants.iter().enumerate();
        let payers = payers.filter(|(_, want)| want.pages > 0 && range.span.overlaps(&want.path, &want.from));
        payers.min_by_key(|(_, want)| (want.path.len(), want.is_for_entries)).map(|(position, _)| position)
    }

    /// The next request to send now, if any.
    pub fn next_request(&mut self) -> Option<Request> {
        // Start with few requests at once. A short listing ends before more would help.
        let lanes = (4 + self.pages / 4).min(MAX_LANES);
        while self.in_flight < lanes {
            let mut idle = self.ranges.iter().enumerate().filter(|(_, range)| !range.is_busy);
            let Some((position, payer)) = idle.find_map(|(at, range)| Some((at, self.payer(range)?))) else {
                self.split()?;
                continue;
            };
            if self.cut_to_fit(position, payer) {
                continue;
            }
            if self.wants[payer].pages != UNLIMITED {
                self.wants[payer].pages -= 1;
            }
            self.in_flight += 1;
            return Some(self.ranges[position].request());
        }
        None
    }

    /// Cuts off what the want doesn't cover. Returns whether it did.
    fn cut_to_fit(&mut self, position: usize, payer: usize) -> bool {
        let want = &self.wants[payer];
        // `.` and `0` are the neighbours of `/`.
        let bounds = [(&want.from, ".~"), (&want.path, "0")];
        let cuts = bounds.map(|(path, ending)| Some([path.strip_suffix('/')?, ending].concat()));
        !self.is_plain && cuts.into_iter().flatten().any(|at| self.cut(position, at, Next::Page))
    }

    /// Divides a range, if `at` lies inside it.
    fn cut(&mut self, position: usize, at: String, next: Next) -> bool {
        let range = &mut self.ranges[position];
        let is_inside = range.span.after.as_ref().is_none_or(|after| *after < at)
            && range.span.until.as_ref().is_none_or(|until| at < *until);
        if is_inside {
            self.last_id += 1;
            let until = range.span.until.replace(at.clone());
            let (span, density) = (Span { after: Some(at), until }, range.density.clone());
            let upper = Range { id: self.last_id, span, next, density, ..Range::default() };
            self.ranges.insert(position + 1, upper);
        }
        is_inside
    }

    /// Divides the wanted range that seems longest. `None` if none is worth it.
    fn split(&mut self) -> Option<()> {
        loop {
            // Until its probe is back, a range may hold nothing at all.
            let is_candidate =
                |range: &Range| !matches!(range.next, Next::Probe) && self.payer(range).is_some();
            let wanted = self.ranges.iter().enumerate().filter(|(_, range)| is_candidate(range));
            let lengths = wanted.filter_map(|(position, range)| Some((position, range.pages_left()?)));
            let (position, pages) =
                lengths.filter(|length| length.1 >= SPLIT_PAGES).max_by(|a, b| a.1.total_cmp(&b.1))?;
            // Keys come in clumps, so the estimate can be too high by many powers of ten. Taking its
            // root finds the real size in a few probes, and still leaves long runs when it is right.
            let range = &self.ranges[position];
            let at = range.density.as_ref()?.ahead(range.span.after.as_deref()?, pages.sqrt() + 1.0);
            if at.is_some_and(|at| self.cut(position, at, Next::Probe)) {
                return Some(());
            }
            self.ranges[position].density = None;
        }
    }

    /// `request` got no reply. Its range waits for a new want.
    pub fn fail(&mut self, request: &Request) {
        self.finish(request);
        self.withdraw(None);
    }

    fn finish(&mut self, request: &Request) -> Option<&mut Range> {
        self.in_flight = self.in_flight.saturating_sub(1);
        let range = self.ranges.iter_mut().find(|range| range.id == request.range)?;
        range.is_busy = false;
        Some(range)
    }

    /// Takes a reply's objects and common prefixes, each in the store's order. Returns where
    /// its new keys are.
    pub fn absorb(
        &mut self,
        request: &Request,
        objects: &[&str],
        prefixes: &[&str],
        token: Option<&str>,
    ) -> Result<Vec<Span>, Fault> {
        self.finish(request);
        self.pages += 1;
        let mut keys = [objects, prefixes].concat();
        let is_whole_listing = request.start_after.is_none() && request.token.is_none() && token.is_none();
        if self.is_plain || is_whole_listing && self.pages == 1 {
            match token {
                Some(token) => self.follow(request, token, keys.first(), None)?,
                None => self.ranges.clear(),
            }
            return Ok(vec![Span::default()]);
        }
        let floor = request.floor.as_deref();
        let is_late = |key: &&str| floor.is_none_or(|floor| *key > floor);
        // A range that begins inside a directory may be told of that directory again.
        let in_order = objects.iter().all(is_late)
            && prefixes
                .iter()
                .all(|prefix| is_late(prefix) || floor.is_some_and(|floor| floor.starts_with(prefix)));
        if !(in_order && objects.is_sorted() && prefixes.is_sorted()) {
            return Err(Fault::Disorder);
        }
        keys.retain(is_late);
        keys.sort();
        self.refund(&keys);
        let Some(token) = token else { return Ok(self.cover(floor, None)) };
        let spans = keys.last().map(|last| self.cover(floor, Some(last))).unwrap_or_default();
        if keys.len() < TELLING_KEYS {
            self.follow(request, token, keys.first(), keys.last().copied().or(floor))?;
            return Ok(spans);
        }
        let found = Density::of(floor, &keys, PAGE_KEYS).map(Arc::new);
        for range in &mut self.ranges {
            let goes_on = range.span.after.as_deref() == keys.last().copied();
            if goes_on {
                range.next =
                    Next::Rest { trimmed: request.max_keys.is_some_and(|asked| asked != PROBE_KEYS) };
            }
            // A probe that jumped a gap shows that the range before it ends in one.
            let ends_in_gap = |found: &Density| {
                floor.is_some()
                    && range.span.until.as_deref() == floor
                    && range.density.as_ref().is_some_and(|density| found.relative_to(density) > MISMATCH)
            };
            if let Some(found) = found.as_ref().filter(|found| goes_on || ends_in_gap(found)) {
                range.learn(found, request.max_keys == Some(PROBE_KEYS));
            }
        }
        Ok(spans)
    }

    /// Whether a reply with `keys` keys shows that `start-after` works, or that it loses keys.
    pub fn judge(request: &Request, keys: usize, is_last: bool) -> Option<bool> {
        (request.expects_keys && (keys > 0 || is_last)).then_some(keys > 0)
    }

    /// Takes the keys after `floor`, up to `last`, out of every range. A page that runs on into the
    /// next range moves that one along too, so it isn't wasted.
    fn cover(&mut self, floor: Option<&str>, last: Option<&str>) -> Vec<Span> {
        let mut spans = Vec::new();
        self.ranges.retain_mut(|range| {
            if range.span.after.as_deref() < floor || last.is_some() && range.span.after.as_deref() >= last {
                return true;
            }
            let Some(last) =
                last.filter(|last| range.span.until.as_deref().is_none_or(|until| *last < until))
            else {
                spans.push(std::mem::take(&mut range.span));
                return false;
            };
            spans.push(Span { after: range.span.after.replace(last.into()), until: Some(last.into()) });
            range.next = Next::Page;
            true
        });
        spans
    }

    /// Goes on by `token` from the key `reached`.
    fn follow(
        &mut self,
        request: &Request,
        token: &str,
        first_key: Option<&&str>,
        reached: Option<&str>,
    ) -> Result<(), Fault> {
        // An unordered store may name a common prefix on many pages.
        let first_object = first_key.filter(|key| !key.ends_with('/'));
        let marks = [Some((0, token)), first_object.map(|key| (1, *key))];
        let mut marks = marks.into_iter().flatten().map(|mark| FxBuildHasher.hash_one((request.range, mark)));
        if !marks.all(|mark| self.seen.insert(mark)) {
            return Err(Fault::Endless("it repeats a page"));
        }
        self.empty_pages = if first_key.is_none() { self.empty_pages + 1 } else { 0 };
        if self.empty_pages > MAX_EMPTY_PAGES {
            return Err(Fault::Endless("its empty pages never end"));
        }
        // If another reply has taken the range further, this token would only lead back.
        let is_at_token =
            |range: &&mut Range| range.id == request.range && range.span.after.as_deref() == reached;
        if let Some(range) = self.ranges.iter_mut().find(is_at_token) {
            range.next = Next::Token(token.into());
        }
        Ok(())
    }

    fn refund(&mut self, keys: &[&str]) {
        for want in self.wants.iter_mut().filter(|want| want.is_for_entries) {
            let entries =
                keys.iter().filter_map(|key| key.strip_prefix(&want.path)).filter(|name| !name.contains('/'));
            // Give back two pages, to cover also the probes that found nothing.
            want.pages += if entries.count() * 2 > keys.len() { 2 } else { 0 };
        }
    }
}

#[cfg(test)]
mod tests;
