//! Large objects: a sparse file with exactly the object's bytes, and a map beside it.
//!
//! - Data is written before its sums, so a sum never describes bytes still to come.
//! - Any number of threads write data at once.
//! - A damaged object is unlinked whole. It is never repaired in place, as it may be mapped.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use nix::errno::Errno;
use nix::fcntl::{FallocateFlags, fallocate};
use parking_lot::Mutex;

use super::dir::{CacheDir, Refusal};
use super::direct::Direct;
use super::filling::Filling;
use super::handles::Handles;
use super::layout::{self, Header, PAGE, Unit, allocated, is_unlinked};
use super::ledger::{Exclusive, Totals};
use super::map::{self, BATCH_GRAINS, State};
use super::marks::Mark;
use super::waiting::{self, Descriptor};
use super::{Found, Run};
use crate::buffer::Buffer;
use crate::cache::checksum::{self, GRAIN, Sum};
use crate::cache::item::Key;
use crate::cache::{Group, Item, figures};

pub struct Object {
    pub data: Descriptor,
    pub map: Descriptor,
    pub group: Group,
    /// A check of the whole file has been asked for since the last write.
    pub check_asked: AtomicBool,
    /// For the map. It is not held while data is written.
    writer: Mutex<()>,
    filling: Mutex<Filling>,
}

impl Object {
    pub fn lock(&self) -> io::Result<Exclusive<'_>> {
        Exclusive::take(&self.map, &self.writer)
    }

    pub fn is_gone(&self) -> bool {
        is_unlinked(&self.data) || is_unlinked(&self.map)
    }

    fn allocated(&self) -> io::Result<u64> {
        Ok(allocated(&self.data.metadata()?) + allocated(&self.map.metadata()?))
    }

    fn is_pinned(&self) -> bool {
        Header::read(&self.map).is_some_and(|header| header.pinned)
    }
}

/// Allocating ahead of the write keeps the ledger exact while the write runs without its lock. Returns false
/// where the drive can't.
fn allocate(file: &File, range: Range<u64>) -> io::Result<bool> {
    match fallocate(file, FallocateFlags::empty(), range.start as _, (range.end - range.start) as _) {
        Ok(()) => Ok(true),
        Err(Errno::EOPNOTSUPP) => Ok(false),
        Err(errno) => Err(errno.into()),
    }
}

enum Reading {
    Sound(Found),
    Absent,
    Damaged,
}

pub struct Objects {
    dir: Arc<CacheDir>,
    open: Handles<Key, Object>,
    direct: Direct,
}

impl Objects {
    pub fn new(dir: Arc<CacheDir>, most_open: usize) -> Self {
        Self { dir, open: Handles::new(most_open), direct: Direct::default() }
    }

    /// Returns the bytes that this frees.
    pub fn unlink(&self, totals: &mut Totals, key: Key) -> io::Result<u64> {
        self.dir.unlink(totals, Unit::Object(key)).inspect(|_| self.open.forget(key))
    }

    pub fn close_unlinked(&self) {
        self.open.forget_if(Object::is_gone);
    }

    /// The object as last opened, which may have been evicted since; its bytes are still right.
    fn pooled(&self, item: &Item) -> io::Result<Option<Arc<Object>>> {
        self.open.get_or_open(item.key, || {
            let open = |path: std::path::PathBuf| layout::if_present(waiting::open(&path, true));
            let Some(map) = open(self.dir.layout.head(Unit::Object(item.key)))? else { return Ok(None) };
            let (Some(header), Some(data)) = (Header::read(&map), open(self.dir.layout.data(item.key))?)
            else {
                return Ok(None);
            };
            let uncut =
                data.metadata()?.len() == item.size && map.metadata()?.len() == map::file_bytes(item.size);
            Ok(uncut.then(|| Object {
                data: data.into(),
                map: map.into(),
                filling: Mutex::default(),
                group: header.group,
                check_asked: false.into(),
                writer: Mutex::new(()),
            }))
        })
    }

    pub fn get(&self, item: &Item) -> io::Result<Option<Arc<Object>>> {
        match self.pooled(item)? {
            Some(object) if object.is_gone() => {
                self.open.forget(item.key);
                self.pooled(item)
            }
            current => Ok(current),
        }
    }

    pub fn sums(&self, object: &Object, grains: &Range<u64>) -> io::Result<Vec<Sum>> {
        let at = map::sums_range(grains);
        let mut bytes = vec![0; (at.end - at.start) as usize];
        self.dir.health.read(&object.map, &mut bytes, at.start)?;
        Ok(Sum::decode(&bytes))
    }

    /// The test that a grain's sum must pass for `item` to count it as present.
    fn visibility(object: &Object, item: &Item) -> fn(Sum) -> bool {
        match item.proof() {
            None => Sum::is_present,
            Some(proof) if State::read(&object.map).proof == proof => Sum::is_verified,
            Some(_) => |_| false,
        }
    }

    pub fn read(&self, item: &Item, range: Range<u64>) -> io::Result<Option<Found>> {
        let Some(mut object) = self.pooled(item)? else { return Ok(None) };
        let mut reading = self.read_grains(&object, item, &range)?;
        // Read again before calling it damage: the sum may have been read while it was written, or the file replaced.
        if matches!(reading, Reading::Damaged) || (matches!(reading, Reading::Absent) && object.is_gone()) {
            let Some(current) = self.get(item)? else { return Ok(None) };
            reading = self.read_grains(&current, item, &range)?;
            object = current;
        }
        match reading {
            Reading::Sound(found) => {
                self.dir.usage.touch(Unit::Object(item.key));
                self.dir.note_borrowed(object.group, item);
                Ok(Some(found))
            }
            Reading::Absent => Ok(None),
            Reading::Damaged => self.drop_damaged(&object, item).map(|()| None),
        }
    }

    fn read_grains(&self, object: &Object, item: &Item, range: &Range<u64>) -> io::Result<Reading> {
        let grains = checksum::grains(range);
        let sums = self.sums(object, &grains)?;
        if !sums.iter().copied().all(Self::visibility(object, item)) {
            return Ok(Reading::Absent);
        }
        let span = checksum::span(&grains, item.size);
        let mut buffer = Buffer::aligned((span.end - span.start) as usize);
        // An unreadable sector is damage too: fetching the object again puts it elsewhere.
        let read =
            self.dir.health.read_outcome(self.dir.health.read(&object.data, buffer.space(), span.start));
        if read.is_none() || !Sum::all_match(&sums, item.key, grains.start, buffer.space()) {
            return Ok(Reading::Damaged);
        }
        Ok(Reading::Sound((buffer, (range.start - span.start) as usize..(range.end - span.start) as usize)))
    }

    pub fn drop_damaged(&self, object: &Object, item: &Item) -> io::Result<()> {
        self.dir.ledger.edit(|totals| {
            if !object.is_gone() {
                figures::CORRUPT.add(1);
                tracing::warn!(
                    "{} fails its checksum; dropping it",
                    self.dir.layout.data(item.key).display()
                );
                self.unlink(totals, item.key)?;
            }
            Ok(())
        })
    }

    pub fn gaps(&self, item: &Item, range: Range<u64>) -> io::Result<Vec<Range<u64>>> {
        let Some(object) = self.get(item)? else { return Ok(vec![range]) };
        let visible = Self::visibility(&object, item);
        let mut gaps: Vec<Range<u64>> = Vec::new();
        for batch in map::batches(checksum::grains(&range), BATCH_GRAINS) {
            for (_, grain) in
                self.sums(&object, &batch)?.into_iter().zip(batch).filter(|(sum, _)| !visible(*sum))
            {
                let bytes = checksum::span(&(grain..grain + 1), item.size);
                match gaps.last_mut() {
                    Some(gap) if gap.end == bytes.start => gap.end = bytes.end,
                    _ => gaps.push(bytes),
                }
            }
        }
        Ok(gaps)
    }

    fn create(&self, item: &Item, first_bytes: u64) -> Result<Arc<Object>, Refusal> {
        self.dir.ledger.edit(|totals| {
            if let Some(object) = self.get(item)? {
                return Ok(object);
            }
            self.dir.admit(totals, first_bytes + 4 * PAGE)?;
            let unit = Unit::Object(item.key);
            self.unlink(totals, item.key)?;
            let create = || {
                let data = layout::private().create_new(true).open(self.dir.layout.data(item.key))?;
                data.set_len(item.size)?;
                let map = layout::private().create_new(true).open(self.dir.layout.head(unit))?;
                map.set_len(map::file_bytes(item.size))?;
                State { seal: map::fingerprint(&data.metadata()?), ..State::default() }.write(&map)?;
                // The header comes last: until it is there, no reader takes the pair for an object.
                Header { group: item.group, pinned: false, dead_bytes: 0 }.write(&map)?;
                map.metadata()
            };
            let map = create().inspect_err(|_| drop(self.unlink(&mut Totals::default(), item.key)))?;
            totals.resize(0, allocated(&map), false);
            self.get(item)?.ok_or(Refusal::Evicted)
        })
    }

    /// Each block must start and end at grain boundaries.
    pub fn put(&self, run: &Run, pinned: bool) -> Result<(), Refusal> {
        let (item, range) = (run.item, run.offset..run.offset + run.bytes());
        let object = match self.get(item)? {
            Some(object) => object,
            None => self.create(item, run.bytes())?,
        };
        if pinned && !object.is_pinned() {
            self.pin(item, true)?;
        }
        let (grains, new) = (checksum::grains(&range), &run.sums);
        let fingerprint = || Ok::<_, io::Error>(map::fingerprint(&object.data.metadata()?));

        let mut lock = object.lock()?;
        let (mut state, mut old) = self.compare(&object, item, &grains, new)?;
        if !old.iter().all(|sum| sum.is_present()) {
            object.filling.lock().enter(|| fingerprint().map(|found| found == state.seal))?;
            drop(lock);
            let written = self.write_data(&object, run, &range);
            let relocked = object.lock();
            let is_sealed = object.filling.lock().leave();
            lock = relocked?;
            (state, old) = self.compare(&object, item, &grains, new)?;
            state.seal = if is_sealed { fingerprint()? } else { Key::default() };
            written.inspect_err(|_| _ = state.write(&object.map))?;
            figures::WRITTEN_BYTES.add(run.bytes());
        }
        let is_checked = item.proof().is_some();
        let new: Vec<_> = new
            .iter()
            .zip(&old)
            .map(|(new, old)| new.with_verified(is_checked || old.is_verified()))
            .collect();
        state.count(&old, &new);
        map::write_sums(&object.map, grains.start, new)?;
        state.write(&object.map)?;
        object.check_asked.store(false, Relaxed);
        drop(lock);
        Ok(())
    }

    /// Returns the object's state and its stored sums for `grains`. If those differ from `new`, the object is
    /// dropped.
    fn compare(
        &self,
        object: &Object,
        item: &Item,
        grains: &Range<u64>,
        new: &[Sum],
    ) -> Result<(State, Vec<Sum>), Refusal> {
        let (mut state, old) = (State::read(&object.map), self.sums(object, grains)?);
        let differs = |(old, new): (&Sum, &Sum)| old.is_present() && old.with_verified(false) != *new;
        if old.iter().zip(new).any(differs) || item.proof().is_some_and(|proof| !state.adopts(proof)) {
            self.drop_damaged(object, item)?;
            return Err(Refusal::Evicted);
        }
        Ok((state, old))
    }

    fn write_data(&self, object: &Object, run: &Run, range: &Range<u64>) -> Result<(), Refusal> {
        if !object.filling.lock().has_room_for(range) {
            self.dir.ledger.edit(|totals| self.allocate_run(totals, object, range, &run.request))?;
        }
        #[cfg(test)]
        self.dir.health.before_write.get().into_iter().for_each(|hook| hook());
        let written =
            if run.skips_page_cache { self.direct.write(&object.data, &run.blocks, run.offset) } else { 0 };
        Ok(run.placed().skip(written).try_for_each(|(at, block)| object.data.write_all_at(block, at))?)
    }

    /// Allocates the run's whole request if that evicts nothing, so that its other blocks need not lock the ledger.
    fn allocate_run(
        &self,
        totals: &mut Totals,
        object: &Object,
        run: &Range<u64>,
        request: &Range<u64>,
    ) -> Result<(), Refusal> {
        if object.is_gone() {
            return Err(Refusal::Evicted);
        } else if object.filling.lock().has_room_for(run) {
            return Ok(());
        }
        let admit = |range: &Range<u64>| self.dir.admit(totals, range.end - range.start + 2 * PAGE);
        let range = admit(request).map(|_| request).or_else(|_| admit(run).map(|_| run))?;
        let before = object.allocated()?;
        let outcome = allocate(&object.data, range.clone())
            .and_then(|_| allocate(&object.map, map::sums_range(&checksum::grains(range))));
        // Without fallocate, the writes that follow take the space.
        let after = if matches!(outcome, Ok(false)) {
            before + range.end - range.start
        } else {
            object.allocated()?
        };
        totals.resize(before, after, object.is_pinned());
        outcome?;
        object.filling.lock().reserve(range.clone());
        Ok(())
    }

    pub fn mark(&self, strict: &Item, range: Range<u64>) -> io::Result<()> {
        let (Some(object), Some(proof)) = (self.get(strict)?, strict.proof()) else { return Ok(()) };
        let _lock = object.lock()?;
        let mut state = State::read(&object.map);
        if !state.adopts(proof) {
            return self.drop_damaged(&object, strict);
        }
        let end = if range.end == strict.size { range.end.div_ceil(GRAIN) } else { range.end / GRAIN };
        for batch in map::batches(range.start.div_ceil(GRAIN)..end, BATCH_GRAINS) {
            let old = self.sums(&object, &batch)?;
            let new: Vec<_> = old.iter().map(|sum| sum.with_verified(true)).collect();
            if new != old {
                state.count(&old, &new);
                map::write_sums(&object.map, batch.start, new)?;
            }
        }
        state.write(&object.map)
    }

    pub fn pin(&self, item: &Item, pinned: bool) -> io::Result<bool> {
        self.dir.ledger.edit(|totals| {
            let Some(object) = self.get(item)? else { return Ok(false) };
            if object.is_pinned() != pinned {
                Header { group: object.group, pinned, dead_bytes: 0 }.write(&object.map)?;
                let bytes = object.allocated()?;
                totals.pinned =
                    if pinned { totals.pinned + bytes } else { totals.pinned.saturating_sub(bytes) };
            }
            Ok(true)
        })
    }

    pub fn remove(&self, item: &Item, even_if_kept: bool) -> io::Result<u64> {
        self.dir.ledger.edit(|totals| {
            let (Some(object), unit) = (self.get(item)?, Unit::Object(item.key)) else { return Ok(0) };
            if !even_if_kept && (object.is_pinned() || self.dir.marks.is_set(Mark::Held(unit))) {
                return Ok(0);
            }
            self.unlink(totals, item.key)?;
            Ok((State::read(&object.map).present_grains * GRAIN).min(item.size))
        })
    }
}
