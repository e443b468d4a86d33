//! Small objects: records appended to segment files.
//!
//! A record is its key (16 bytes), its size (8), the SHA-256 prefix that it was checked against (16),
//! a sum for each grain, padding, and the object. A segment belongs to one group, is pinned or not as
//! a whole, and is appended to only by the daemon that made it.

use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use bytes::{Buf, BufMut};
use parking_lot::Mutex;
use rustc_hash::{FxHashMap, FxHashSet};

use super::Found;
use super::appends::Append;
use super::dir::{CacheDir, Refusal};
use super::handles::Handles;
use super::layout::{self, Header, PAGE, Unit, allocated, is_unlinked};
use super::ledger::Totals;
use super::marks::Mark;
use super::table::{ALIGN, Bucket, Place, Table};
use super::waiting::{self, Descriptor};
use crate::buffer::Buffer;
use crate::cache::checksum::{self, GRAIN, SUM_BYTES, Sum};
use crate::cache::item::Key;
use crate::cache::{Group, Item, figures};

/// The most that small objects are gathered to for one write.
const RUN_BYTES: u64 = 1 << 20;
const RUN_OBJECTS: usize = 256;
const PROOF_AT: u64 = 24;
const SUMS_AT: u64 = 40;

fn head_bytes(size: u64) -> u64 {
    (SUMS_AT + size.div_ceil(GRAIN) * SUM_BYTES).next_multiple_of(ALIGN)
}

pub fn record_bytes(size: u64) -> u64 {
    head_bytes(size) + size.next_multiple_of(ALIGN)
}

fn encode(item: &Item, proof: Option<Key>, bytes: &[u8]) -> Buffer {
    let mut record = Buffer::aligned(record_bytes(item.size) as usize);
    encode_into(&mut record, item, proof, bytes);
    record
}

fn encode_into(records: &mut Buffer, item: &Item, proof: Option<Key>, bytes: &[u8]) {
    let mut head = Vec::with_capacity(head_bytes(item.size) as usize);
    head.put_u128_le(item.key.0);
    head.put_u64_le(item.size);
    head.put_u128_le(proof.unwrap_or_default().0);
    head.extend(Sum::encode(Sum::over(item.key, 0, bytes)));
    head.resize(head_bytes(item.size) as usize, 0);
    let padding = (item.size.next_multiple_of(ALIGN) - item.size) as usize;
    for part in [&head, bytes, &[0; ALIGN as usize][..padding]] {
        records.fill(part);
    }
}

/// The record's proof, zero for none, if `head` is the start of the object's record.
fn identify(mut head: &[u8], item: &Item) -> Option<Key> {
    (head.get_u128_le() == item.key.0 && head.get_u64_le() == item.size).then(|| Key(head.get_u128_le()))
}

struct Segment {
    file: Descriptor,
    header: Header,
    /// The length last seen.
    bytes: AtomicU64,
}

/// A record whose head has been read.
struct Record {
    segment: Arc<Segment>,
    place: Place,
    proof: Key,
}

pub struct Segments {
    dir: Arc<CacheDir>,
    tables: Handles<(), Table>,
    open: Handles<u32, Segment>,
    /// The segment being filled, by group and by whether it is pinned.
    appending: Mutex<FxHashMap<(Group, bool), u32>>,
}

impl Segments {
    pub fn new(dir: Arc<CacheDir>, most_open: usize) -> Self {
        Self { dir, tables: Handles::new(1), open: Handles::new(most_open), appending: Mutex::default() }
    }

    /// Returns the bytes that this frees.
    pub fn unlink(&self, totals: &mut Totals, id: u32) -> io::Result<u64> {
        let freed = self.dir.unlink(totals, Unit::Segment(id))?;
        self.open.forget(id);
        self.dir.usage.forget_segment(id);
        Ok(freed)
    }

    pub fn close_unlinked(&self) {
        self.tables.forget_if(|table| is_unlinked(&table.file));
        self.open.forget_if(|segment| is_unlinked(&segment.file));
    }

    fn table(&self) -> io::Result<Option<Arc<Table>>> {
        self.tables.get_or_open((), || Table::open(&self.dir.layout))
    }

    fn current_table(&self) -> io::Result<Option<Arc<Table>>> {
        if self.table()?.is_some_and(|table| is_unlinked(&table.file)) {
            self.tables.forget(());
        }
        self.table()
    }

    fn read_bucket(&self, table: &Table, key: Key) -> io::Result<Bucket> {
        let mut bucket = table.bucket(key);
        if self.dir.health.read(&table.file, &mut bucket.bytes, bucket.offset)? {
            self.dir.usage.cold_read(None, table.bytes, || self.dir.layout.file("table"));
        }
        Ok(bucket)
    }

    fn segment(&self, id: u32) -> io::Result<Option<Arc<Segment>>> {
        self.open.get_or_open(id, || {
            let opened = layout::if_present(waiting::open(&self.dir.layout.head(Unit::Segment(id)), true))?;
            let Some((header, file)) = opened.and_then(|file| Header::read(&file).zip(Some(file))) else {
                return Ok(None);
            };
            Ok(Some(Segment { bytes: file.metadata()?.len().into(), file: file.into(), header }))
        })
    }

    fn locate(&self, table: Option<Arc<Table>>, key: Key) -> io::Result<Option<(Arc<Segment>, Place)>> {
        let Some(table) = table else { return Ok(None) };
        let Some(place) = self.read_bucket(&table, key)?.place() else { return Ok(None) };
        Ok(self.segment(place.segment)?.map(|segment| (segment, place)))
    }

    fn record(&self, item: &Item) -> io::Result<Option<Record>> {
        let Some((segment, place)) = self.locate(self.current_table()?, item.key)? else { return Ok(None) };
        if is_unlinked(&segment.file) {
            self.open.forget(place.segment);
            return Ok(None);
        }
        let mut head = [0; SUMS_AT as usize];
        self.dir.health.read(&segment.file, &mut head, place.offset)?;
        Ok(identify(&head, item).map(|proof| Record { segment, place, proof }))
    }

    pub fn unit_of(&self, item: &Item) -> Option<Unit> {
        Some(Unit::Segment(self.record(item).ok()??.place.segment))
    }

    pub fn has(&self, item: &Item) -> io::Result<bool> {
        Ok(self.record(item)?.is_some_and(|record| item.accepts(Some(record.proof))))
    }

    pub fn read(&self, item: &Item, range: Range<u64>) -> io::Result<Option<Found>> {
        let Some(table) = self.table()? else { return Ok(None) };
        let found = self.read_through(Some(table.clone()), item, &range)?;
        if found.is_none() && is_unlinked(&table.file) {
            return self.read_through(self.current_table()?, item, &range);
        }
        Ok(found)
    }

    fn read_through(
        &self,
        table: Option<Arc<Table>>,
        item: &Item,
        range: &Range<u64>,
    ) -> io::Result<Option<Found>> {
        let Some((segment, place)) = self.locate(table, item.key)? else { return Ok(None) };
        let found = self.read_record(&segment, place, item, range)?;
        if found.is_some() {
            let segment_bytes = segment.bytes.load(Relaxed);
            self.dir.usage.segment_read(place.segment, range.end - range.start, segment_bytes);
            self.dir.note_borrowed(segment.header.group, item);
        }
        Ok(found)
    }

    fn read_record(
        &self,
        segment: &Segment,
        place: Place,
        item: &Item,
        range: &Range<u64>,
    ) -> io::Result<Option<Found>> {
        let grains = checksum::grains(range);
        let span = checksum::span(&grains, item.size);
        let head_len = head_bytes(item.size);
        let mut buffer = Buffer::aligned((head_len + span.end - span.start) as usize);
        let cold = if span.start == 0 {
            self.dir.health.read(&segment.file, buffer.space(), place.offset)?
        } else {
            let (head, body) = buffer.space().split_at_mut(head_len as usize);
            self.dir.health.read(&segment.file, head, place.offset)?;
            self.dir.health.read(&segment.file, body, place.offset + head_len + span.start)?
        };
        if cold {
            let path = || self.dir.layout.head(Unit::Segment(place.segment));
            self.dir.usage.cold_read(Some(place.segment), segment.bytes.load(Relaxed), path);
        }
        let (head, body) = buffer.space().split_at(head_len as usize);
        if !identify(head, item).is_some_and(|proof| item.accepts(Some(proof))) {
            return Ok(None);
        }
        let sum_at = |grain| (SUMS_AT + grain * SUM_BYTES) as usize;
        let sums = Sum::decode(&head[sum_at(grains.start)..sum_at(grains.end)]);
        if !Sum::all_match(&sums, item.key, grains.start, body) {
            waiting::wait()?;
            figures::CORRUPT.add(1);
            // Erasing the key makes the record absent, and needs no lock.
            segment.file.write_all_at(&[0; 16], place.offset)?;
            return Ok(None);
        }
        let start = (head_len + range.start - span.start) as usize;
        Ok(Some((buffer, start..start + (range.end - range.start) as usize)))
    }

    pub fn put(&self, item: &Item, bytes: &[u8], pinned: bool) -> Result<(), Refusal> {
        let record = encode(item, item.proof(), bytes);
        self.dir.ledger.edit(|totals| match self.record(item)? {
            Some(old) if old.segment.header.pinned || !pinned => {
                match self.read_record(&old.segment, old.place, item, &(0..item.size))? {
                    Some(_) => Ok(()),
                    None => self.append(totals, item, record.as_ref(), old.segment.header.pinned),
                }
            }
            _ => self.append(totals, item, record.as_ref(), pinned),
        })
    }

    /// Appends the first few of `appends` with one write, if they are new and fit without eviction. Returns whether
    /// each of those was stored. The result has at least one entry.
    pub fn put_run(&self, appends: &[Append]) -> Vec<bool> {
        let header = Header { group: appends[0].item.group, pinned: appends[0].pinned, dead_bytes: 0 };
        let (most_bytes, mut bytes) = (RUN_BYTES.min(self.dir.known_space().segment_bytes() / 4), 0);
        let joins = |append: &&Append| {
            bytes += record_bytes(append.item.size);
            bytes <= most_bytes && (append.item.group, append.pinned) == (header.group, header.pinned)
        };
        let run = &appends[..appends.iter().take(RUN_OBJECTS).take_while(joins).count().max(1)];
        let mut stored = vec![false; run.len()];
        // An error can be ignored: each object that wasn't stored is then written alone, and meets it again.
        _ = self.dir.ledger.edit(|totals| self.append_run(totals, header, run, &mut stored));
        stored
    }

    fn append_run(
        &self,
        totals: &mut Totals,
        header: Header,
        run: &[Append],
        stored: &mut [bool],
    ) -> Result<(), Refusal> {
        let Some(table) = self.current_table()? else { return Ok(()) };
        let mut new = Vec::with_capacity(run.len());
        for (append, stored) in run.iter().zip(stored) {
            let bucket = self.read_bucket(&table, append.item.key)?;
            new.extend(
                (bucket.place().is_none() && bucket.slot().is_some()).then_some((append, stored, bucket)),
            );
        }
        let bytes = new.iter().map(|(append, ..)| record_bytes(append.item.size)).sum::<u64>();
        if bytes == 0 {
            return Ok(());
        }
        let space = self.dir.admit(totals, bytes + 2 * PAGE)?;
        let mut records = Buffer::aligned(bytes as usize);
        new.iter().for_each(|(it, ..)| encode_into(&mut records, &it.item, it.item.proof(), &it.bytes));
        let mut place = self.write_records(totals, header, space.segment_bytes(), records.as_ref())?;
        let mut changed = FxHashSet::default();
        for (Append { item, .. }, stored, mut bucket) in new {
            // Another of the run may have taken the slot.
            if !changed.insert(bucket.offset) {
                bucket = self.read_bucket(&table, item.key)?;
            }
            match bucket.slot().filter(|_| bucket.place().is_none()) {
                Some(slot) => {
                    self.enter(&table, &mut bucket, slot, place, item)?;
                    *stored = true;
                }
                None => self.bury(totals, Some(place), item)?,
            }
            place.offset += record_bytes(item.size);
        }
        Ok(())
    }

    fn write_records(
        &self,
        totals: &mut Totals,
        header: Header,
        full_bytes: u64,
        records: &[u8],
    ) -> io::Result<Place> {
        let (id, segment) = self.open_segment(totals, header, full_bytes)?;
        let before = segment.file.metadata()?;
        let offset = before.len().next_multiple_of(ALIGN);
        let written = segment.file.write_all_at(records, offset);
        totals.resize(allocated(&before), allocated(&segment.file.metadata()?), header.pinned);
        written?;
        segment.bytes.store(offset + records.len() as u64, Relaxed);
        Ok(Place { segment: id, offset })
    }

    fn enter(
        &self,
        table: &Table,
        bucket: &mut Bucket,
        slot: usize,
        place: Place,
        item: &Item,
    ) -> io::Result<()> {
        bucket.set(slot, Some(place));
        table.write(bucket)?;
        self.dir.marks.locate(item.key, Unit::Segment(place.segment));
        figures::WRITTEN_BYTES.add(item.size);
        Ok(())
    }

    fn append(&self, totals: &mut Totals, item: &Item, record: &[u8], pinned: bool) -> Result<(), Refusal> {
        let space = self.dir.admit(totals, record.len() as u64 + 2 * PAGE)?;
        let (table, mut bucket, slot) = self.free_slot(totals, item.key)?;
        let header = Header { group: item.group, pinned, dead_bytes: 0 };
        let (place, replaced) =
            (self.write_records(totals, header, space.segment_bytes(), record)?, bucket.place());
        self.enter(&table, &mut bucket, slot, place, item)?;
        Ok(self.bury(totals, replaced, item)?)
    }

    fn free_slot(&self, totals: &mut Totals, key: Key) -> Result<(Arc<Table>, Bucket, usize), Refusal> {
        loop {
            let table = self.current_table()?;
            if let Some(table) = &table {
                let mut bucket = self.read_bucket(table, key)?;
                if bucket.slot().is_none() {
                    bucket.sweep(|id| self.dir.layout.head(Unit::Segment(id)).exists());
                }
                if let Some(slot) = bucket.slot() {
                    return Ok((table.clone(), bucket, slot));
                }
                self.dir.admit(totals, 2 * table.bytes)?;
            }
            Table::replace(&self.dir.layout, table.as_deref(), totals)?;
            self.tables.forget(());
        }
    }

    /// The segment to append to, which is a new one if the last is full or gone.
    fn open_segment(
        &self,
        totals: &mut Totals,
        header: Header,
        full_bytes: u64,
    ) -> io::Result<(u32, Arc<Segment>)> {
        let mut appending = self.appending.lock();
        if let Some(&id) = appending.get(&(header.group, header.pinned))
            && let Some(segment) = self.segment(id)?
            && segment.bytes.load(Relaxed) < full_bytes
            && !is_unlinked(&segment.file)
        {
            return Ok((id, segment));
        }
        let (id, file) = loop {
            let id = fastrand::u32(1..);
            match layout::private().create_new(true).open(self.dir.layout.head(Unit::Segment(id))) {
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
                created => break (id, created?),
            }
        };
        header
            .write(&file)
            .inspect_err(|_| drop(std::fs::remove_file(self.dir.layout.head(Unit::Segment(id)))))?;
        totals.resize(0, allocated(&file.metadata()?), header.pinned);
        appending.insert((header.group, header.pinned), id);
        Ok((id, self.segment(id)?.ok_or(io::ErrorKind::NotFound)?))
    }

    /// Counts a record as dead, and removes a segment that has no others.
    fn bury(&self, totals: &mut Totals, place: Option<Place>, item: &Item) -> io::Result<()> {
        let Some(place) = place else { return Ok(()) };
        let Some(segment) = self.segment(place.segment)? else { return Ok(()) };
        let Some(mut header) = Header::read(&segment.file) else { return Ok(()) };
        header.dead_bytes += record_bytes(item.size);
        if Header::BYTES + header.dead_bytes >= segment.file.metadata()?.len() {
            return self.unlink(totals, place.segment).map(drop);
        }
        header.write(&segment.file)
    }

    pub fn mark(&self, strict: &Item) -> io::Result<()> {
        let (Some(record), Some(proof)) = (self.record(strict)?, strict.proof()) else { return Ok(()) };
        record.segment.file.write_all_at(&proof.0.to_le_bytes(), record.place.offset + PROOF_AT)
    }

    /// Moves the record to a segment of the other kind. `with_room` runs that write, evicting if need be.
    pub fn pin(
        &self,
        item: &Item,
        pinned: bool,
        with_room: impl FnOnce(&dyn Fn() -> Result<(), Refusal>) -> bool,
    ) -> io::Result<bool> {
        let Some(old) = self.record(item)? else { return Ok(false) };
        if old.segment.header.pinned == pinned {
            return Ok(true);
        }
        let Some((mut buffer, at)) = self.read_record(&old.segment, old.place, item, &(0..item.size))? else {
            return Ok(false);
        };
        let record = encode(item, Some(old.proof), &buffer.space()[at]);
        let copy = || self.dir.ledger.edit(|totals| self.append(totals, item, record.as_ref(), pinned));
        // Unpinning must work even when pinned data leaves no room for the copy.
        Ok(with_room(&copy) || (!pinned && self.remove(item, true)? > 0))
    }

    pub fn remove(&self, item: &Item, even_if_kept: bool) -> io::Result<u64> {
        self.dir.ledger.edit(|totals| {
            let (Some(record), Some(table)) = (self.record(item)?, self.table()?) else { return Ok(0) };
            let held = Mark::Held(Unit::Segment(record.place.segment));
            // Another daemon's hold covers the whole segment, since its mark doesn't say which record it is for.
            let kept = record.segment.header.pinned
                || self.dir.marks.holds(item.key)
                || self.dir.marks.is_set_by_others(held);
            let mut bucket = self.read_bucket(&table, item.key)?;
            let Some(slot) = bucket.slot().filter(|_| even_if_kept || !kept) else { return Ok(0) };
            bucket.set(slot, None);
            table.write(&bucket)?;
            record.segment.file.write_all_at(&[0; 16], record.place.offset)?;
            self.bury(totals, Some(record.place), item)?;
            Ok(item.size)
        })
    }
}
