//! Which groups are mounted, which units are held and what each daemon's limit is, for every daemon to see.
//!
//! A mark is a shared lock on one byte of the ledger, far beyond its end. The kernel removes a dead
//! daemon's locks, so nothing is ever left marked.

use std::fs::File;

use nix::fcntl::{FcntlArg, fcntl};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::layout::Unit;
use crate::cache::Group;
use crate::cache::item::Key;

const NAMES: u64 = (1 << 60) - 1;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Mark {
    Mounted(Group),
    Held(Unit),
    /// In bytes.
    Limit(u64),
}

impl Mark {
    fn lock(self, kind: libc::c_int) -> libc::flock {
        let (class, name) = match self {
            Self::Mounted(group) => (1, group.0),
            Self::Held(Unit::Segment(id)) => (2, id.into()),
            Self::Held(Unit::Object(key)) => (3, key.short()),
            Self::Limit(bytes) => (4, bytes.min(NAMES)),
        };
        let l_start = (class << 60 | name & NAMES) as libc::off_t;
        libc::flock { l_type: kind as _, l_whence: libc::SEEK_SET as _, l_start, l_len: 1, l_pid: 0 }
    }
}

#[derive(Default)]
struct Own {
    counts: FxHashMap<Mark, usize>,
    /// Held objects, with their unit once they have one.
    held: FxHashMap<Key, Option<Unit>>,
    limit: Option<u64>,
}

pub struct Marks {
    file: File,
    own: Mutex<Own>,
}

impl Marks {
    pub fn new(ledger: File) -> Self {
        Self { file: ledger, own: Mutex::default() }
    }

    pub fn is_set(&self, mark: Mark) -> bool {
        let ours = self.own.lock().counts.contains_key(&mark);
        ours || self.is_set_by_others(mark)
    }

    pub fn is_set_by_others(&self, mark: Mark) -> bool {
        let mut lock = mark.lock(libc::F_WRLCK);
        fcntl(&self.file, FcntlArg::F_OFD_GETLK(&mut lock)).is_ok()
            && lock.l_type != libc::F_UNLCK as libc::c_short
    }

    /// Publishes our limit. Returns another daemon's if it is far from ours: the lowest if that is much lower, or
    /// else one that is much higher. Small differences are normal, since limits may be shares of the free space.
    pub fn compare_limit(&self, bytes: u64) -> Option<u64> {
        let (bytes, earlier) = (bytes.min(NAMES / 2), self.own.lock().limit.replace(bytes.min(NAMES / 2)));
        if earlier != Some(bytes) {
            let _ = fcntl(&self.file, FcntlArg::F_OFD_SETLK(&Mark::Limit(bytes).lock(libc::F_RDLCK)));
            earlier.map(|it| fcntl(&self.file, FcntlArg::F_OFD_SETLK(&Mark::Limit(it).lock(libc::F_UNLCK))));
        }
        let within = |from: u64, until: u64| {
            let mut lock =
                libc::flock { l_len: (until - from) as _, ..Mark::Limit(from).lock(libc::F_WRLCK) };
            (from < until).then(|| fcntl(&self.file, FcntlArg::F_OFD_GETLK(&mut lock)).ok())??;
            (lock.l_type != libc::F_UNLCK as libc::c_short).then_some(lock.l_start as u64 & NAMES)
        };
        let least = std::iter::successors(within(0, bytes / 5 * 4), |&found| within(0, found)).last();
        least.or_else(|| within(bytes / 4 * 5 + 5, NAMES))
    }

    pub fn mount(&self, group: Group) {
        self.raise(&mut self.own.lock(), Mark::Mounted(group));
    }

    pub fn holds(&self, key: Key) -> bool {
        self.own.lock().held.contains_key(&key)
    }

    pub fn hold(&self, key: Key) {
        self.own.lock().held.entry(key).or_default();
    }

    /// Says where an object now is. No effect unless it is held.
    pub fn locate(&self, key: Key, unit: Unit) {
        let mut own = self.own.lock();
        let Some(place) = own.held.get_mut(&key) else { return };
        let earlier = place.replace(unit);
        self.raise(&mut own, Mark::Held(unit));
        self.lower(&mut own, earlier);
    }

    pub fn release(&self, key: Key) {
        let mut own = self.own.lock();
        let unit = own.held.remove(&key).flatten();
        self.lower(&mut own, unit);
    }

    fn raise(&self, own: &mut Own, mark: Mark) {
        let count = own.counts.entry(mark).or_default();
        *count += 1;
        if *count == 1 {
            let _ = fcntl(&self.file, FcntlArg::F_OFD_SETLK(&mark.lock(libc::F_RDLCK)));
        }
    }

    fn lower(&self, own: &mut Own, unit: Option<Unit>) {
        let Some(mark) = unit.map(Mark::Held) else { return };
        let Some(count) = own.counts.get_mut(&mark) else { return };
        *count -= 1;
        if *count == 0 {
            own.counts.remove(&mark);
            let _ = fcntl(&self.file, FcntlArg::F_OFD_SETLK(&mark.lock(libc::F_UNLCK)));
        }
    }
}
