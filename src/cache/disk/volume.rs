//! One `cache_dir` while it is open: its parts, and the work that takes several of them.

use std::fs::File;
use std::io;
use std::path::Path;
use std::sync::Arc;

use parking_lot::Mutex;

use super::Run;
use super::adopt::Adoption;
use super::appends::Append;
use super::dir::{CacheDir, Limits};
use super::evictor::Evictor;
use super::health::Health;
use super::layout::{Layout, Unit};
use super::object::Objects;
use super::segment::Segments;
use super::whole::Seals;
use crate::cache::policy::Claim;
use crate::cache::{CacheError, Group, Item};
use crate::config::Size;

pub struct Volume {
    pub dir: Arc<CacheDir>,
    pub objects: Arc<Objects>,
    pub segments: Arc<Segments>,
    pub evictor: Evictor,
    seals: Arc<Seals>,
    pub rival: Mutex<Option<Rival>>,
}

/// Another daemon on this directory has a limit far from ours.
#[derive(Clone, Copy)]
pub struct Rival {
    ours: u64,
    pub theirs: u64,
}

impl Rival {
    pub fn notice(self, dir: &Path) -> String {
        let (ours, theirs, least) = (Size(self.ours), Size(self.theirs), Size(self.ours.min(self.theirs)));
        format!(
            "this mount's cache_size allows {ours} in {}, and another's {theirs}: both mounts' files are evicted \
             down to {least}; give them the same cache_size, or each its own cache_dir",
            dir.display()
        )
    }
}

impl Volume {
    pub fn open(layout: &Layout, limits: Limits, health: Arc<Health>) -> Result<Self, CacheError> {
        layout.prepare()?;
        let open = || {
            let dir = Arc::new(CacheDir::open(layout, limits, health)?);
            let objects = Arc::new(Objects::new(dir.clone(), limits.descriptors / 4));
            let segments = Arc::new(Segments::new(dir.clone(), limits.descriptors / 2));
            let evictor = Evictor::open(dir.clone(), objects.clone(), segments.clone())?;
            Ok(Self {
                seals: Seals::new(dir.clone(), objects.clone()),
                rival: Mutex::default(),
                dir,
                objects,
                segments,
                evictor,
            })
        };
        open().map_err(|cause| CacheError::Unusable { dir: layout.dir.clone(), cause })
    }

    pub fn attach(&self, group: Group, source: &str) {
        self.dir.marks.mount(group);
        super::sources::label(&self.dir.layout, group, source);
    }

    /// Shows our limit to the other daemons, and looks at theirs.
    pub fn compare_limits(&self) {
        let ours = self.dir.last_space().limit;
        let rival = self.dir.marks.compare_limit(ours).map(|theirs| Rival { ours, theirs });
        if let (None, Some(rival)) = (std::mem::replace(&mut *self.rival.lock(), rival), rival) {
            tracing::warn!("{}", rival.notice(&self.dir.layout.dir));
        }
    }

    pub fn put_small(&self, item: &Item, bytes: &[u8], claim: Claim, pinned: bool) -> bool {
        self.evictor.with_room(claim, None, || self.segments.put(item, bytes, pinned))
    }

    pub fn put_run(&self, run: &Run, claim: Claim, pinned: bool) -> bool {
        let claim =
            run.placed().fold(claim, |claim, (at, block)| self.evictor.note_miss(run.item, at, block, claim));
        // A reader's block may evict its own object, since the reader may have moved on to another part of it.
        let spare = (!claim.is_of_reader()).then_some(Unit::Object(run.item.key));
        self.evictor.with_room(claim, spare, || self.objects.put(run, pinned))
    }

    /// Says of each whether it was stored.
    pub fn put_all(&self, appends: &[Append]) -> Vec<bool> {
        let mut stored = Vec::with_capacity(appends.len());
        while stored.len() < appends.len() {
            let rest = &appends[stored.len()..];
            let finish = |(is_stored, Append { item, bytes, claim, pinned }): (bool, &Append)| {
                let claim = self.evictor.note_miss(item, 0, bytes, *claim);
                is_stored || self.put_small(item, bytes, claim, *pinned)
            };
            stored.extend(self.segments.put_run(rest).into_iter().zip(rest).map(finish));
        }
        stored
    }

    pub fn pin(&self, item: &Item, pinned: bool) -> io::Result<bool> {
        match item.is_small() {
            true => self.segments.pin(item, pinned, |copy| self.evictor.with_room(Claim::Forced, None, copy)),
            false => self.objects.pin(item, pinned),
        }
    }

    pub fn whole_file(&self, item: &Item) -> Option<File> {
        self.seals.whole_file(item)
    }

    pub fn adopt(&self, item: &Item, path: &Path) -> bool {
        self.adoption(item).take(path)
    }

    pub fn rekey(&self, from: &Item, to: &Item) -> io::Result<()> {
        self.whole_file(from).map_or(Ok(()), |file| self.adoption(to).take_over(from, &file))
    }

    fn adoption<'a>(&'a self, item: &'a Item) -> Adoption<'a> {
        Adoption { dir: &self.dir, objects: &self.objects, evictor: &self.evictor, item }
    }

    pub fn unit_of(&self, item: &Item) -> Option<Unit> {
        if item.is_small() {
            return self.segments.unit_of(item);
        }
        self.objects.get(item).ok()?.map(|_| Unit::Object(item.key))
    }

    pub fn hold(&self, item: &Item) {
        self.dir.marks.hold(item.key);
        let unit = if item.is_small() { self.segments.unit_of(item) } else { Some(Unit::Object(item.key)) };
        unit.into_iter().for_each(|unit| self.dir.marks.locate(item.key, unit));
    }

    pub fn upkeep(&self) {
        self.dir.usage.flush(&self.dir.layout);
        self.dir.usage.end_quiet_runs();
        self.segments.close_unlinked();
        self.objects.close_unlinked();
        self.dir.attempt(|| self.evictor.tidy());
        self.compare_limits();
    }

    /// Keeps what eviction has learnt.
    pub fn save(&self) {
        self.dir.usage.flush(&self.dir.layout);
        self.dir.attempt(|| self.evictor.save_ghosts());
    }
}
