//! The revisions below a mount's root.
//!
//! A directory's manifest is read when the directory is first entered. A complete one gets an index of its own, which
//! answers for all below in place of the listing, for as long as the listing has that version of the manifest.

use std::sync::{Arc, OnceLock, Weak};
use std::time::Instant;

use parking_lot::RwLock;
use rustc_hash::{FxHashMap, FxHashSet};
use tokio::sync::OnceCell;

use super::error::{IndexError, Result};
use super::open::Notices;
use super::opening::{Found, Opening};
use super::part::{Part, Seat};
use super::resume;
use super::{Entry, Kind, NodeId, ReadFiles};
use crate::handover::{Table, Tag};
use crate::manifest::MANIFEST_NAME;
use crate::origin::Listed;

/// Each takes address space and mappings, until the unmount.
const MOST_REVISIONS: usize = 10_000;

const KEPT_PLAIN: Table<NodeId, ()> = Table::new(Tag::KeptPlain);

/// What a directory is.
#[derive(Clone)]
pub enum Standing {
    Plain,
    Pending,
    Sealed(Arc<Part>),
}

pub struct Revisions(Arc<Shared>);

struct Shared {
    own: Arc<Part>,
    opening: Opening,
    notices: Notices,
    files: OnceLock<Weak<dyn ReadFiles>>,
    state: RwLock<State>,
}

#[derive(Default)]
struct State {
    /// Each entered directory's last manifest, and what that makes it.
    entered: FxHashMap<NodeId, (NodeId, Arc<OnceCell<Standing>>)>,
    /// By number. They stay, because the kernel may have their ids.
    parts: FxHashMap<u64, Arc<Part>>,
    /// Directories whose manifest this mount has written.
    kept_plain: FxHashSet<NodeId>,
}

impl Revisions {
    pub fn new(own: Arc<Part>, opening: Opening, notices: Notices) -> Self {
        Self(Arc::new(Shared { own, opening, notices, files: OnceLock::new(), state: RwLock::default() }))
    }

    /// Takes in the last server's parts, by number.
    pub fn resume(&self, parts: impl IntoIterator<Item = (u64, Part)>) -> std::io::Result<()> {
        let (prefix, state) = (&self.0.own.prefix, &mut *self.0.state.write());
        state.kept_plain.extend(self.0.opening.pages().handover.take(KEPT_PLAIN)?.into_iter().map(|it| it.0));
        for (number, part) in parts {
            let (dir, manifest, part) = (part.outer(part.top), NodeId(number), Arc::new(part));
            if prefix.try_lookup(dir, MANIFEST_NAME, None).flatten().is_some_and(|now| now.id == manifest) {
                state.entered.insert(dir, (manifest, Arc::new(Standing::Sealed(part.clone()).into())));
            }
            state.parts.insert(number, part);
        }
        Ok(())
    }

    pub fn attach(&self, files: Weak<dyn ReadFiles>) {
        let state = self.0.state.read();
        let archives = state.parts.values().filter_map(|part| part.prefix.archives.as_ref());
        archives.for_each(|archives| archives.attach(files.clone()));
        _ = self.0.files.set(files);
    }

    pub fn part(&self, number: u64) -> Option<Arc<Part>> {
        self.0.state.read().parts.get(&number).cloned()
    }

    pub fn index_bytes(&self) -> u64 {
        self.0.state.read().parts.values().map(|part| part.prefix.tree.nodes.arena.len()).sum()
    }

    pub fn keep_plain(&self, dir: &str) {
        if let Some(dir) = self.dirs_on(dir).last() {
            self.0.opening.pages().handover.put(KEPT_PLAIN, &dir, &());
            self.0.state.write().kept_plain.insert(dir);
        }
    }

    /// Whether `path` is, or lies in, a revision that has been entered.
    pub fn holds(&self, path: &str) -> bool {
        let (prefix, is_held) = (&self.0.own.prefix, |standing| !matches!(standing, Standing::Plain));
        let mut dirs = path.split('/').scan(NodeId::ROOT, |dir, name| {
            *dir = prefix.try_lookup(*dir, name, None)?.filter(|entry| entry.kind == Kind::Dir)?.id;
            Some(*dir)
        });
        let has_any = !self.0.state.read().entered.is_empty();
        has_any && dirs.any(|dir| self.standing(dir, None).is_some_and(is_held))
    }

    /// The listing's ids of each directory on `path`, in the store or not.
    fn dirs_on<'a>(&'a self, path: &'a str) -> impl Iterator<Item = NodeId> + 'a {
        path.split('/').scan(NodeId::ROOT, |dir, name| {
            *dir = self.0.own.prefix.dir_in(*dir, name).ok()?;
            Some(*dir)
        })
    }

    /// `None` if [`Self::enter`] is needed. That a directory is plain is never asked again: its next listing tells.
    pub fn standing(&self, dir: NodeId, since: Option<Instant>) -> Option<Standing> {
        let prefix = &self.0.own.prefix;
        if dir == NodeId::ROOT || Part::number_of(dir) != 0 || prefix.is_sealed() {
            return Some(Standing::Plain);
        }
        let Some(manifest) = self.manifest(dir, prefix.try_lookup(dir, MANIFEST_NAME, None)?) else {
            return Some(Standing::Plain);
        };
        let known = self.0.state.read().entered.get(&dir).filter(|it| it.0 == manifest.id)?.1.get()?.clone();
        let is_fresh = || since.is_none() || prefix.try_lookup(dir, MANIFEST_NAME, since).is_some();
        (matches!(known, Standing::Plain) || is_fresh()).then_some(known)
    }

    fn manifest(&self, dir: NodeId, entry: Option<Entry>) -> Option<Entry> {
        entry.filter(|entry| {
            entry.kind == Kind::File
                && self.0.own.prefix.archive_of(dir).is_none()
                && !self.0.state.read().kept_plain.contains(&dir)
        })
    }

    /// If the future is dropped, the work goes on. A failed request is not remembered.
    pub async fn enter(&self, dir: NodeId, since: Option<Instant>) -> Result<Standing> {
        if let Some(standing) = self.standing(dir, since) {
            return Ok(standing);
        }
        let entry = self.0.own.prefix.lookup(dir, MANIFEST_NAME, since).await?;
        let Some(manifest) = self.manifest(dir, entry) else { return Ok(Standing::Plain) };
        let cell = {
            let entered = &mut self.0.state.write().entered;
            if entered.get(&dir).is_none_or(|(known, _)| *known != manifest.id) {
                entered.insert(dir, (manifest.id, Arc::default()));
            }
            entered[&dir].1.clone()
        };
        let shared = self.0.clone();
        let open = async move { cell.get_or_try_init(|| shared.open(dir, manifest)).await.cloned() };
        tokio::spawn(open).await?
    }
}

impl Shared {
    async fn open(&self, dir: NodeId, manifest: Entry) -> Result<Standing> {
        // A version that comes back, after a listing had another, has its old id.
        if let Some(part) = self.state.read().parts.get(&manifest.id.0) {
            return Ok(Standing::Sealed(part.clone()));
        }
        let prefix = &self.own.prefix;
        let seat = Seat { inner: String::new(), outer: prefix.tree.nodes.key(dir)? };
        let unchecked = |source: &Opening, why: &dyn std::fmt::Display| {
            self.notices.add(format!("nothing in {} is checked: {why}", source.location));
            Ok(Standing::Plain)
        };
        let has_room = self.state.read().parts.len() < MOST_REVISIONS;
        let Some(base) = Part::base_for(manifest.id).filter(|_| has_room) else {
            let why = format!("a mount enters at most {MOST_REVISIONS} revisions; mount it by itself");
            return unchecked(&self.opening.below(seat, 0), &why);
        };
        let (opening, object) = (self.opening.below(seat.clone(), base), prefix.object(manifest.id));
        let object = object.ok_or(IndexError::Damaged)?;
        let (key, etag) = (object.key, object.etag.unwrap_or_default());
        let listed = Listed {
            key,
            size: object.size,
            etag,
            modified: manifest.mtime,
            sha256: object.sha256,
            attributes: Default::default(),
        };
        match opening.read(listed).await {
            Ok(Found::Complete(prefix)) => {
                let part = Arc::new(Part::new(*prefix, seat, base, NodeId::ROOT, dir));
                if let Some(files) = self.files.get() {
                    part.prefix.attach(files.clone()).await?;
                }
                resume::keep(&part);
                self.state.write().parts.insert(manifest.id.0, part.clone());
                Ok(Standing::Sealed(part))
            }
            Ok(Found::Pending { is_whole: false, .. }) if !opening.options.allow_pending => {
                let source = &opening.location;
                self.notices.add(format!("{source} was found pending, and shows as empty while it is"));
                Ok(Standing::Pending)
            }
            Ok(Found::Pending { .. } | Found::Nothing) => Ok(Standing::Plain),
            Err(error) if error.is_lasting() => unchecked(&opening, &error),
            Err(error) => Err(error),
        }
    }
}
