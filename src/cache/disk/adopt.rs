//! Taking a finished upload's file into the cache.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::Path;

use super::Run;
use super::dir::{CacheDir, Refusal};
use super::evictor::Evictor;
use super::layout::{Header, Unit, allocated};
use super::map::{self, State};
use super::object::Objects;
use crate::buffer::Buffer;
use crate::cache::checksum::{GRAIN, Sum};
use crate::cache::policy::Claim;
use crate::cache::{Item, figures};

const PIECE_BYTES: u64 = 1 << 20;
/// Files on their way into the cache.
pub const TEMPORARY_PREFIX: &str = "draft-";

/// Calls `each` on the file's pieces in order, until it returns false.
fn for_each_piece(
    file: &File,
    item: &Item,
    mut each: impl FnMut(u64, &[u8]) -> io::Result<bool>,
) -> io::Result<bool> {
    let mut buffer = Buffer::aligned(PIECE_BYTES as usize);
    for piece in item.blocks(0..item.size, PIECE_BYTES) {
        let bytes = &mut buffer.space()[..(piece.end - piece.start) as usize];
        file.read_exact_at(bytes, piece.start)?;
        if !each(piece.start, bytes)? {
            return Ok(false);
        }
    }
    Ok(true)
}

/// Makes a file the cache's copy of `item`.
pub struct Adoption<'a> {
    pub dir: &'a CacheDir,
    pub objects: &'a Objects,
    pub evictor: &'a Evictor,
    pub item: &'a Item,
}

impl Adoption<'_> {
    pub fn take(&self, path: &Path) -> bool {
        let item = self.item;
        let Ok(file) = File::open(path) else { return false };
        if !file.metadata().is_ok_and(|found| found.len() == item.size) {
            return false;
        }
        let adopt = || {
            let beside = self.dir.layout.shares_file_system_with(path);
            // A file that can't stay whole would only push out everything else.
            if super::footprint(item.size) > self.dir.space()?.room() + if beside { item.size } else { 0 } {
                return Ok(false);
            }
            if beside && let Some(moved) = self.move_in(&file, path)? {
                return Ok(moved);
            }
            let claim = Claim::Written(item.group);
            let copied = for_each_piece(&file, item, |offset, bytes| {
                let run = Run::alone(item, offset, bytes);
                let put = || self.objects.put(&run, false);
                Ok(self.evictor.with_room(claim, Some(Unit::Object(item.key)), put))
            })?;
            Ok(copied && fs::remove_file(path).is_ok())
        };
        self.dir.attempt(adopt).unwrap_or(false)
    }

    /// Takes the data `file` of another item out of the cache and adopts it again, since sums are salted with the key.
    pub fn take_over(&self, from: &Item, file: &File) -> io::Result<()> {
        let loose = tempfile::Builder::new()
            .prefix(TEMPORARY_PREFIX)
            .tempfile_in(self.dir.layout.objects())?
            .into_temp_path();
        self.dir.ledger.edit(|totals| {
            let unit = Unit::Object(from.key);
            let pinned = self.dir.inspect(unit).is_some_and(|facts| facts.pinned);
            fs::rename(self.dir.layout.data(from.key), &loose)?;
            totals.resize(allocated(&file.metadata()?), 0, pinned);
            self.objects.unlink(totals, from.key)
        })?;
        self.take(&loose);
        Ok(())
    }

    /// `None` if the file can't be renamed, as across two bind mounts of one drive.
    fn move_in(&self, file: &File, path: &Path) -> io::Result<Option<bool>> {
        let item = self.item;
        let temporary =
            tempfile::Builder::new().prefix(TEMPORARY_PREFIX).tempfile_in(self.dir.layout.objects())?;
        let (map, verified) = (temporary.as_file(), item.proof().is_some());
        let before = map::fingerprint(&file.metadata()?);
        for_each_piece(file, item, |offset, bytes| {
            let sums = Sum::over(item.key, offset / GRAIN, bytes).map(|sum| sum.with_verified(verified));
            map::write_sums(map, offset / GRAIN, sums).map(|()| true)
        })?;
        Header { group: item.group, pinned: false, dead_bytes: 0 }.write(map)?;
        if map::fingerprint(&file.metadata()?) != before {
            return Ok(Some(false));
        }

        let (unit, mut renamable) = (Unit::Object(item.key), true);
        let bytes = allocated(&file.metadata()?) + allocated(&map.metadata()?);
        let install = || {
            self.dir.ledger.edit(|totals| {
                if self.dir.inspect(unit).is_some_and(|old| old.pinned) {
                    renamable = false;
                    return Ok(());
                }
                self.objects.unlink(totals, item.key)?;
                self.dir.admit_resident(totals, bytes)?;
                fs::hard_link(temporary.path(), self.dir.layout.head(unit))?;
                totals.resize(0, allocated(&map.metadata()?), false);
                renamable = fs::rename(path, self.dir.layout.data(item.key)).is_ok();
                if renamable {
                    totals.resize(0, allocated(&file.metadata()?), false);
                } else {
                    self.objects.unlink(totals, item.key)?;
                }
                Ok::<_, Refusal>(())
            })
        };
        if !self.evictor.with_room(Claim::Written(item.group), None, install) {
            return Ok(Some(false));
        }
        if !renamable {
            return Ok(None);
        }
        figures::WRITTEN_BYTES.add(item.size);
        // The file is in the cache now. If this step fails, it only stays unsealed, and is checked before
        // passthrough.
        self.dir.attempt(|| {
            file.set_permissions(Permissions::from_mode(0o600))?;
            let grains = item.size.div_ceil(GRAIN);
            let state = State {
                present_grains: grains,
                verified_grains: if verified { grains } else { 0 },
                proof: item.proof().unwrap_or_default(),
                seal: map::fingerprint(&file.metadata()?),
            };
            state.write(map)
        });
        Ok(Some(true))
    }
}
