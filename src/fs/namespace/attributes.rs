//! Saving the attributes that this mount has changed.
//!
//! A row names the version of its object, which is known only after the upload. So a changed path stays *unsaved*
//! until then. Meanwhile its mode and owner are saved for any version, so that a file which recovery delivers has
//! them. Its mtime is not: beside the old bytes, it would make `rsync` skip the file.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::Namespace;
use super::tree::{Child, Tree};
use crate::attributes::{Binding, MOST_SEGMENT_ROWS, Name, Row, State, encode};
use crate::config::{AttributeLevel, Scheme};
use crate::fs::mounted::Mounted;
use crate::fs::node::Owner;
use crate::handover::{Batch, Handover, Table, Tag};
use crate::index::Kind;
use crate::origin::{Attributes, ObjectRef};
use crate::path::{is_within, split};
use crate::write::{Blob, Writer, key_of, nanos, on_drive};

const UNSAVED: Table<String, Change> = Table::new(Tag::UnsavedAttributes);

/// Some fields of [`Attributes`], a bit for each.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Fields(u8);

impl Fields {
    pub const ALL: Self = Self(0b11111);
    pub const MTIME: Self = Self::of(false, false, false, true);

    pub const fn of(mode: bool, uid: bool, gid: bool, mtime: bool) -> Self {
        Self((mode as u8 * 0b11) | (uid as u8) << 2 | (gid as u8) << 3 | (mtime as u8) << 4)
    }

    fn has(self, field: usize) -> bool {
        self.0 >> field & 1 == 1
    }
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
struct Change {
    fields: Fields,
    /// The `at` of its rows for any version. The rows that name a version have `at + 1`, and so replace those.
    at: u64,
    /// The mtime that a program has set. It is saved only if the file still has it.
    mtime_ns: Option<i64>,
    is_removal: bool,
    /// The rows for any version have been saved.
    is_begun: bool,
}

/// By path.
#[derive(Default)]
pub struct Unsaved(BTreeMap<String, Change>);

/// What has happened to a path.
pub enum Event {
    /// A program has changed these fields. If the mtime is among them, it has set this one.
    Set(Fields, Option<SystemTime>),
    /// It has new content, with this owner, and with this mtime if that was set.
    New(Kind, Owner, Option<SystemTime>),
    Removed,
}

/// The attributes to store for a file with this owner and mode. Defaults are left out, unless the source has
/// attributes of its own that they must override.
fn wanted(mount: &Mounted, kind: Kind, owner: Owner, is_chmod: bool) -> Attributes {
    let has_own = mount.location.scheme == Scheme::File || mount.index.revision().is_some();
    let (default, is_executable) = (Owner::by_default(&mount.options, kind), owner.mode & 0o111 != 0);
    let all = Attributes {
        executable: (kind == Kind::File && (is_executable || has_own && is_chmod)).then_some(is_executable),
        mode: (kind != Kind::Symlink && (has_own || owner.mode != default.mode)).then_some(owner.mode),
        uid: (has_own || owner.uid != default.uid).then_some(owner.uid),
        gid: (has_own || owner.gid != default.gid).then_some(owner.gid),
        mtime_ns: None,
    };
    all.at_level(mount.options.attributes)
}

impl Unsaved {
    pub fn resume(handover: &Handover) -> io::Result<Self> {
        Ok(Self(handover.take(UNSAVED)?.into_iter().collect()))
    }

    pub fn has(&self, path: &str) -> bool {
        self.0.contains_key(path)
    }

    /// HOT. Does nothing for a path whose attributes are the defaults and have always been.
    pub fn note(&mut self, mount: &Mounted, path: &str, event: Event, batch: &mut Batch) {
        let (table, earlier) = (mount.attributes.table(), self.0.get(path).copied());
        let states = if table.is_empty() { Default::default() } else { table.states(Name::of(path)) };
        let (fields, mtime, may_need_rows) = match event {
            Event::Set(fields, mtime) => (fields, mtime, fields != Fields::MTIME || mtime.is_some()),
            Event::New(kind, owner, mtime) => (
                Fields::ALL,
                mtime,
                mtime.is_some() || wanted(mount, kind, owner, false) != Attributes::default(),
            ),
            Event::Removed => (Fields::ALL, None, false),
        };
        let has_rows =
            (0..).zip(states).any(|(field, it)| fields.has(field) && it.is_some_and(|it| it.value.is_some()));
        let has_changes = earlier.is_some_and(|earlier| earlier.fields.0 & fields.0 != 0);
        if mount.options.attributes == AttributeLevel::Off || !(may_need_rows || has_rows || has_changes) {
            return;
        }
        let latest = states.iter().flatten().map(|it| it.at).chain(earlier.map(|it| it.at)).max();
        let change = Change {
            fields: Fields(fields.0 | earlier.map_or(0, |earlier| earlier.fields.0)),
            at: nanos(SystemTime::now()).max(latest.unwrap_or(0).saturating_add(2)),
            mtime_ns: match fields.has(Attributes::MTIME) {
                true => Attributes::default().with_mtime(mtime).mtime_ns,
                false => earlier.and_then(|earlier| earlier.mtime_ns),
            },
            is_removal: matches!(event, Event::Removed),
            is_begun: false,
        };
        self.set(path, Some(change), batch);
    }

    fn set(&mut self, path: &str, change: Option<Change>, batch: &mut Batch) {
        batch.set(UNSAVED, &path.to_owned(), change.as_ref());
        match change {
            Some(change) => self.0.insert(path.to_owned(), change),
            None => self.0.remove(path),
        };
    }

    /// `mtime`, if a program has set it at `path`.
    pub fn if_set(&self, mount: &Mounted, path: &str, mtime: SystemTime) -> Option<SystemTime> {
        let table = mount.attributes.table();
        let saved = || (!table.is_empty()).then(|| table.states(Name::of(path))[Attributes::MTIME]?.value)?;
        let unsaved = self.0.get(path).filter(|change| change.fields.has(Attributes::MTIME));
        let mtime_ns = unsaved.map_or_else(saved, |change| change.mtime_ns);
        Attributes { mtime_ns, ..Attributes::default() }.mtime().filter(|set| *set == mtime)
    }
}

/// What the mount has at a path.
struct Present {
    kind: Kind,
    owner: Owner,
    mtime: SystemTime,
    is_open: bool,
    object: Option<ObjectRef>,
}

fn present(tree: &Tree, mount: &Mounted, path: &str) -> Option<Present> {
    let (dir, name) = split(path);
    let child = if path.is_empty() { tree.get(tree.dir_id("")?).ok()? } else { tree.slot(dir, name)?? };
    match child {
        Child::Node(node) => {
            let state = node.state();
            let is_here = |it: &ObjectRef| {
                it.key.strip_prefix(&mount.location.prefix) == Some(&key_of(path, node.kind))
            };
            let object = state
                .blob
                .as_ref()
                .and_then(|blob| blob.object())
                .filter(|it| node.kind != Kind::Dir && is_here(it));
            Some(Present {
                kind: node.kind,
                owner: state.owner,
                mtime: state.mtime,
                is_open: state.draft.is_some(),
                object,
            })
        }
        Child::Resting(file) => {
            let object = Some(file.object(&mount.location.prefix));
            Some(Present {
                kind: Kind::File,
                owner: file.owner(),
                mtime: file.mtime(),
                is_open: false,
                object,
            })
        }
        Child::Listed(_) => None,
    }
}

/// Adds the rows that can be saved now. Returns what is then left of the change.
fn advance(
    tree: &Tree,
    mount: &Mounted,
    writer: &Writer,
    (path, change): (&str, Change),
    rows: &mut Vec<Row>,
) -> Option<Change> {
    let found = present(tree, mount, path).filter(|_| !change.is_removal);
    let is_waiting = match &found {
        Some(found) => found.is_open || found.kind != Kind::Dir && writer.owes(path, &[found.kind]),
        None => change.is_removal && writer.owes(path, &[Kind::File, Kind::Symlink, Kind::Dir]),
    };
    if is_waiting && (change.is_begun || change.is_removal) {
        return Some(change);
    }
    // Another writer's version has taken the name.
    let is_lost =
        |it: &Present| !is_waiting && it.kind == Kind::File && it.object.is_none() && writer.rules().uploads;
    let found = found.filter(|found| !is_lost(found));
    let values = found.as_ref().map(|found| {
        let set = Attributes::default()
            .with_mtime(Some(found.mtime))
            .mtime_ns
            .filter(|it| Some(*it) == change.mtime_ns);
        let own =
            wanted(mount, found.kind, found.owner, change.fields.has(0) && change.fields != Fields::ALL);
        Attributes { mtime_ns: set.filter(|_| !is_waiting), ..own }.values()
    });
    let object = found.as_ref().and_then(|found| found.object.as_ref()).filter(|_| !is_waiting);
    let (name, version) = (Name::of(path), object.map_or(Binding::ANY, Binding::to));
    let stored =
        Attributes::of_values([Some(0); Attributes::FIELDS]).at_level(mount.options.attributes).values();
    for (field, known) in mount.attributes.table().states(name).into_iter().enumerate() {
        let state = State {
            at: change.at.saturating_add(u64::from(!is_waiting)),
            version,
            value: values.and_then(|it| it[field]),
        };
        let known = known.filter(|known| known.value.is_some());
        let is_needed = match (state.value, known) {
            (Some(_), known) => {
                known.is_none_or(|known| (known.version, known.value) != (version, state.value))
            }
            (None, None) => false,
            // Our file never reached the store, so remove only the rows that we wrote for it.
            (None, Some(known)) if found.is_none() && !change.is_removal => known.at == change.at,
            (None, Some(_)) => !is_waiting && (stored[field].is_some() || change.fields == Fields::ALL),
        };
        rows.extend((is_needed && change.fields.has(field)).then_some((name.key(field), state)));
    }
    is_waiting.then_some(Change { is_begun: true, ..change })
}

/// Hands the writer what can be saved at and below `scope`. Returns the segments.
pub fn save(names: &Namespace, writer: &Writer, scope: &str) -> Vec<Arc<Blob>> {
    let paths: Vec<_> = {
        let tree = names.tree.lock();
        let near = tree
            .unsaved
            .0
            .range(scope.to_owned()..)
            .map(|(path, _)| path)
            .take_while(|it| it.starts_with(scope));
        near.filter(|path| is_within(path, scope)).cloned().collect()
    };
    if paths.is_empty() {
        return Vec::new();
    }
    on_drive(|| {
        let _saving = names.saving_attributes.lock();
        let saved =
            paths.chunks(MOST_SEGMENT_ROWS / Attributes::FIELDS).map(|paths| save_now(names, writer, paths));
        let saved =
            saved.map(|it| it.inspect_err(|error| tracing::warn!("cannot save attributes yet: {error}")));
        let segments = saved.flatten().flatten().collect();
        writer.flush();
        segments
    })
}

/// Blocking.
fn save_now(names: &Namespace, writer: &Writer, paths: &[String]) -> io::Result<Option<Arc<Blob>>> {
    let (mount, mut rows, mut steps) = (&names.mount, Vec::new(), Vec::new());
    for path in paths {
        let tree = names.tree.lock();
        let Some(&change) = tree.unsaved.0.get(path) else { continue };
        let left = advance(&tree, mount, writer, (path, change), &mut rows);
        steps.extend((left != Some(change)).then_some((path, change, left)));
    }
    let encoded = (!rows.is_empty()).then(|| encode(&rows)).transpose()?;
    let segment = encoded.map(|(path, bytes)| writer.spool(&bytes).map(|blob| (path, blob))).transpose()?;
    let tree = &mut *names.tree.lock();
    if let Some((path, blob)) = &segment {
        tree.change(writer, |change| change.put_bookkeeping(path, blob, None));
        mount.attributes.add(path, &rows, &mut tree.unrecorded.batch);
    }
    for (path, before, left) in steps {
        if tree.unsaved.0.get(path) == Some(&before) {
            tree.unsaved.set(path, left, &mut tree.unrecorded.batch);
        }
    }
    Ok(segment.map(|(_, blob)| blob))
}
