//! Puts an archive's members into the index, as directories whose listings never expire. All of it blocks.
//!
//! A later member replaces an earlier one of the same path, as when the archive is unpacked.

use std::io;
use std::sync::atomic::Ordering::Relaxed;

use rustc_hash::FxHashMap;

use super::scan::MOST_MEMBERS;
use super::table::{Member, Method, Sort};
use crate::index::listing::{Listing, Summary};
use crate::index::node::is_showable;
use crate::index::record::{Nodes, encode_file};
use crate::index::version::Version;
use crate::index::{Kind, NodeId};

/// A zip may unpack to so many times its size, beyond the first GiB.
const MOST_EXPANSION: u64 = 200;
const FREE_BYTES: u64 = 1 << 30;
/// A stamp that is later than any request.
const FOR_GOOD: u64 = u64::MAX / 2;
/// Directories, and hard links, are held in memory until the end.
const MOST_HELD: usize = MOST_MEMBERS as usize / 10;

struct Dir {
    id: NodeId,
    parent: usize,
    slots: Vec<u32>,
    mtime: u64,
}

struct Graft<'a> {
    nodes: &'a Nodes,
    archive: NodeId,
    /// The first is the top, and each comes after its parent.
    dirs: Vec<Dir>,
    by_name: FxHashMap<(usize, Box<str>), usize>,
    hidden: u64,
    record: Vec<u8>,
}

/// Fails if the members don't fit an archive of `size` bytes, or exceed a limit.
pub fn check(members: impl Iterator<Item = io::Result<Member>>, size: u64) -> io::Result<()> {
    let (mut packed, mut unpacked) = (0u64, 0u64);
    for (count, member) in (1..).zip(members) {
        let Member { path, kind, size: own, offset, zipped, .. } = member?;
        let own = if kind == Sort::File || zipped.is_some() { own } else { 0 };
        let bytes = zipped.map_or(own, |zipped| zipped.bytes);
        (packed, unpacked) = (packed.saturating_add(bytes), unpacked.saturating_add(own));
        let problem = if offset.saturating_add(bytes) > size {
            format!("it is cut short in {path:?}")
        } else if zipped.is_some_and(|zipped| zipped.method == Method::Stored && zipped.bytes != own) {
            format!("it gives two sizes for {path:?}")
        } else if packed > size {
            "its members overlap".into()
        } else if unpacked > size.saturating_mul(MOST_EXPANSION).saturating_add(FREE_BYTES) {
            format!("it unpacks to more than 1 GiB and {MOST_EXPANSION} times its size")
        } else if count > MOST_MEMBERS {
            format!("it has more than {MOST_MEMBERS} members")
        } else {
            continue;
        };
        return Err(io::Error::other(problem));
    }
    Ok(())
}

/// Gives the directory `top` the members, which have been checked. Returns their totals.
pub fn graft(
    nodes: &Nodes,
    archive: NodeId,
    top: NodeId,
    members: impl Iterator<Item = io::Result<Member>>,
) -> io::Result<Summary> {
    let mtime = nodes.get(archive).map_err(io::Error::other)?.file_mtime();
    let dirs = vec![Dir { id: top, parent: 0, slots: Vec::new(), mtime }];
    let mut graft =
        Graft { nodes, archive, dirs, by_name: FxHashMap::default(), hidden: 0, record: Vec::new() };
    let mut links = Vec::new();
    for member in members {
        let member = member?;
        match member.kind {
            Sort::HardLink => links.push(member),
            _ => graft.add(&member).map_err(io::Error::other)?,
        }
        if graft.dirs.len() + links.len() > MOST_HELD {
            return Err(io::Error::other(format!("it has more than {MOST_HELD} directories and hard links")));
        }
    }
    graft.link(links).and_then(|()| graft.finish()).map_err(io::Error::other)
}

/// `None` for a path that leads outside, or has a name that can't be shown.
fn names(path: &str) -> Option<Vec<&str>> {
    let names: Vec<_> = path.split('/').filter(|name| !matches!(*name, "" | ".")).collect();
    (!path.starts_with('/') && names.iter().all(|name| is_showable(name))).then_some(names)
}

type Result<T> = crate::index::Result<T>;

impl Graft<'_> {
    fn add(&mut self, member: &Member) -> Result<()> {
        let (mtime, link) = (member.mtime.saturating_mul(1_000_000_000).max(1), member.link.as_deref());
        let (kind, names) = match (member.kind, names(&member.path)) {
            (Sort::Dir, Some(names)) => return self.dir(&names).map(|dir| self.dirs[dir].mtime = mtime),
            (Sort::File, Some(names)) => (Kind::File, names),
            (Sort::Symlink, Some(names)) if link.is_some() || member.zipped.is_some() => {
                (Kind::Symlink, names)
            }
            _ => (Kind::File, Vec::new()),
        };
        let Some((name, above)) = names.split_last() else {
            self.hidden += 1;
            return Ok(());
        };
        let version = Version {
            size: link.map_or(member.size, |link| link.len() as u64),
            mtime,
            version_id: link,
            pack: Some((self.archive, member.offset)),
            zipped: member.zipped,
            ..Version::default()
        };
        let dir = self.dir(above)?;
        encode_file(&mut self.record, self.dirs[dir].id, kind, name, &version)?;
        self.dirs[dir].slots.push(self.nodes.add(&self.record)?.slot());
        Ok(())
    }

    fn dir(&mut self, names: &[&str]) -> Result<usize> {
        names.iter().try_fold(0, |parent, name| {
            let key = (parent, Box::from(*name));
            if let Some(dir) = self.by_name.get(&key) {
                return Ok(*dir);
            }
            let id = self.nodes.add_dir(self.dirs[parent].id, name)?;
            self.dirs[parent].slots.push(id.slot());
            self.dirs.push(Dir { id, parent, slots: Vec::new(), mtime: self.dirs[0].mtime });
            self.by_name.insert(key, self.dirs.len() - 1);
            Ok(self.dirs.len() - 1)
        })
    }

    /// By name, and then as they lie in the archive.
    fn sort(&mut self) {
        let nodes = self.nodes;
        let name = |slot: &u32| nodes.at(*slot).map_or("", |record| record.name);
        let offset = |slot: &u32| {
            nodes.at(*slot).and_then(|record| nodes.version(&record)).ok().and_then(|it| it.pack)
        };
        let order = |a: &u32, b: &u32| name(a).cmp(name(b)).then_with(|| offset(a).cmp(&offset(b)));
        self.dirs.iter_mut().for_each(|dir| dir.slots.sort_unstable_by(order));
    }

    /// A hard link has the bytes of the last member before it that has its target's path.
    fn link(&mut self, links: Vec<Member>) -> Result<()> {
        self.sort();
        let targets: Vec<_> = links.iter().map(|link| self.target(link)).collect();
        for (link, target) in links.into_iter().zip(targets) {
            let linked =
                target.map(|(offset, size)| Member { kind: Sort::File, size, offset, link: None, ..link });
            self.add(&linked.unwrap_or(Member { kind: Sort::Other, ..Member::default() }))?;
        }
        self.sort();
        Ok(())
    }

    fn target(&self, link: &Member) -> Option<(u64, u64)> {
        let names = names(link.link.as_deref()?)?;
        let (name, above) = names.split_last()?;
        let dir = above
            .iter()
            .try_fold(0, |parent, name| self.by_name.get(&(parent, Box::from(*name))).copied())?;
        let extent = |slot: &u32| {
            Some((self.nodes.version(&self.nodes.at(*slot).ok()?).ok()?.pack?.1, self.nodes.at(*slot).ok()?))
        };
        let is_before = |slot: &u32| {
            let own = self.nodes.at(*slot).map_or("", |record| record.name);
            (own, extent(slot).map(|(offset, _)| offset)) < (*name, Some(link.offset))
        };
        let slots = &self.dirs[dir].slots;
        let (offset, record) = extent(slots[..slots.partition_point(is_before)].last()?)?;
        (record.name == *name && record.kind == Kind::File).then(|| (offset, record.size()))
    }

    fn finish(mut self) -> Result<Summary> {
        let (nodes, mut totals, mut is_shown) = (self.nodes, Summary::default(), vec![true; self.dirs.len()]);
        let name = |slot: &u32| nodes.at(*slot).map_or("", |record| record.name);
        // The top comes last: once it has a listing, the whole tree can be seen.
        let mut listings = Vec::new();
        for (number, dir) in self.dirs.iter().enumerate() {
            is_shown[number] &= is_shown[dir.parent];
            let (mut slots, mut summary) = (Vec::new(), Summary::default());
            for namesakes in dir.slots.chunk_by(|a, b| name(a) == name(b)) {
                // A directory sorts first, so it gives way to a symlink or a file, with all that is below it.
                let (first, last) = (nodes.at(namesakes[0])?, nodes.at(namesakes[namesakes.len() - 1])?);
                if first.kind == Kind::Dir && last.kind != Kind::Dir {
                    is_shown[self.by_name[&(number, first.name.into())]] = false;
                }
                summary.count(last.kind, last.size());
                slots.push(last.id.slot());
            }
            if !is_shown[number] {
                self.hidden += summary.files;
                continue;
            }
            totals.add(&summary);
            listings.push((dir, Listing::write(nodes, &summary, &slots)?));
        }
        for (dir, offset) in listings.into_iter().rev() {
            let cells = nodes.dir(dir.id)?;
            cells.mtime.store(dir.mtime, Relaxed);
            cells.stamp.store(FOR_GOOD, Relaxed);
            cells.listing.store(offset, Relaxed);
        }
        Ok(Summary { hidden: self.hidden, ..totals })
    }
}
