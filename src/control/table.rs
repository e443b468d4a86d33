//! The kernel's mount table, and path resolution that stops touching the disk at a warmfs mount.

use std::ffi::OsString;
use std::io;
use std::os::fd::RawFd;
use std::os::unix::ffi::OsStringExt;
use std::path::{Component, Path, PathBuf};

use serde::{Deserialize, Serialize};

/// As many as the kernel follows.
const MAX_SYMLINKS: usize = 40;

/// The same for every view of one mount, in every namespace.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Device {
    pub major: u32,
    pub minor: u32,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct MountEntry {
    pub id: u64,
    parent: u64,
    pub device: Device,
    /// What is shown at the mount point: `/`, or a directory below it for a bind mount.
    pub root: PathBuf,
    pub mount_point: PathBuf,
    pub read_only: bool,
    kind: String,
    pub source: String,
    /// The user that a FUSE mount belongs to.
    pub owner: Option<u32>,
}

impl MountEntry {
    pub fn is_warmfs(&self) -> bool {
        self.kind == "fuse.warmfs"
    }

    /// Also true for a plain `fuse` mount, since a helper that mounts a descriptor for warmfs may omit the subtype.
    pub(super) fn may_be_warmfs(&self) -> bool {
        self.is_warmfs() || self.kind == "fuse"
    }

    fn parse(line: &[u8]) -> Option<Self> {
        let mut fields = line.split(|&byte| byte == b' ').map(unescape);
        let id = fields.next()?.to_str()?.parse().ok()?;
        let parent = fields.next()?.to_str()?.parse().ok()?;
        let device = fields.next()?;
        let (major, minor) = device.to_str()?.split_once(':')?;
        let (root, mount_point) = (fields.next()?.into(), fields.next()?.into());
        let mut rest = fields.skip_while(|field| field != "-").skip(1).map(|f| f.display().to_string());
        let (kind, source, options) = (rest.next()?, rest.next()?, rest.next()?);
        Some(Self {
            id,
            parent,
            device: Device { major: major.parse().ok()?, minor: minor.parse().ok()? },
            root,
            mount_point,
            read_only: options.split(',').any(|option| option == "ro"),
            kind,
            source,
            owner: options.split(',').find_map(|option| option.strip_prefix("user_id=")?.parse().ok()),
        })
    }
}

/// The kernel writes spaces, tabs, newlines and backslashes as `\` and three octal digits.
fn unescape(mut field: &[u8]) -> OsString {
    let mut bytes = Vec::with_capacity(field.len());
    while let [first, rest @ ..] = field {
        field = if let [b'\\', a @ b'0'..=b'3', b @ b'0'..=b'7', c @ b'0'..=b'7', rest @ ..] = field {
            bytes.push((a & 7) << 6 | (b & 7) << 3 | (c & 7));
            rest
        } else {
            bytes.push(*first);
            rest
        };
    }
    OsString::from_vec(bytes)
}

/// The `N` of a mount point written `/dev/fd/N`.
pub fn descriptor_named(mount_point: &Path) -> Option<RawFd> {
    mount_point.strip_prefix("/dev/fd").ok()?.to_str()?.parse().ok().filter(|fd| *fd >= 0)
}

pub struct MountTable(Vec<MountEntry>);

impl MountTable {
    pub fn read() -> io::Result<Self> {
        Ok(Self::parse(&std::fs::read("/proc/self/mountinfo")?))
    }

    fn parse(text: &[u8]) -> Self {
        Self(text.split(|&byte| byte == b'\n').filter_map(MountEntry::parse).collect())
    }

    /// The mount that holds a resolved `path`, passing over those that later mounts hide.
    pub fn holding(&self, path: &Path) -> Option<&MountEntry> {
        let mut current: Option<&MountEntry> = None;
        for step in path.ancestors().collect::<Vec<_>>().into_iter().rev() {
            let here: Vec<_> = self.0.iter().filter(|entry| entry.mount_point == step).collect();
            let is_lowest =
                |entry: &MountEntry| !here.iter().any(|e| e.id == entry.parent && e.id != entry.id);
            while let Some(next) = here.iter().find(|entry| match current {
                Some(below) => entry.parent == below.id && entry.id != below.id,
                None => is_lowest(entry),
            }) {
                current = Some(next);
            }
        }
        current
    }

    /// The visible mount whose mount point is `path`.
    pub fn at(&self, path: &Path) -> Option<&MountEntry> {
        self.holding(path).filter(|entry| entry.mount_point == path)
    }

    /// The same, if it is a warmfs mount.
    pub fn warmfs_at(&self, path: &Path) -> Option<&MountEntry> {
        self.at(path).filter(|entry| entry.is_warmfs())
    }

    pub fn all_warmfs(&self) -> impl Iterator<Item = &MountEntry> {
        self.0.iter().filter(|entry| entry.is_warmfs() && self.at(&entry.mount_point) == Some(entry))
    }

    /// The visible warmfs mounts directly below `path`.
    pub fn warmfs_below(&self, path: &Path) -> Vec<&MountEntry> {
        self.all_warmfs().filter(|entry| entry.mount_point.parent() == Some(path)).collect()
    }

    /// Where a mount is now. Ids and devices are both reused, so both must match.
    pub fn find(&self, mount: &MountEntry) -> Option<&MountEntry> {
        self.0
            .iter()
            .find(|entry| entry.id == mount.id && entry.device == mount.device && entry.may_be_warmfs())
    }

    /// Makes `path` absolute and follows its symlinks, except inside a warmfs mount. It need not exist.
    pub fn resolve(&self, path: &Path) -> io::Result<PathBuf> {
        if descriptor_named(path).is_some() {
            return Ok(path.into());
        }
        let mut resolved = PathBuf::new();
        let mut left = std::path::absolute(path)?;
        let mut links = 0;
        loop {
            let mut components = left.components();
            let Some(next) = components.next() else { return Ok(resolved) };
            match next {
                Component::ParentDir => _ = resolved.pop(),
                Component::CurDir => {}
                other => resolved.push(other),
            }
            left = components.as_path().into();
            if self.holding(&resolved).is_some_and(MountEntry::is_warmfs) {
                continue;
            }
            if let Ok(target) = std::fs::read_link(&resolved) {
                links += 1;
                if links > MAX_SYMLINKS {
                    return Err(io::Error::from_raw_os_error(libc::ELOOP));
                }
                resolved.pop();
                left = target.join(left);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TABLE: &[u8] = b"\
26 32 0:24 / /proc rw - proc proc rw
32 2 254:0 / / rw shared:1 - ext4 /dev/vda rw
40 32 0:50 / /mnt/a\\040b ro shared:7 master:2 - fuse.warmfs s3://b/p\\040q/ ro,user_id=1000,group_id=5
41 32 0:51 / /hidden/data rw - fuse.warmfs s3://b/ rw,user_id=0
42 32 0:52 / /hidden rw - tmpfs tmpfs rw
43 32 0:53 / /stack rw - tmpfs tmpfs rw
44 43 0:54 /sub /stack rw - fuse.warmfs s3://b/ rw,user_id=0
not a mount
";

    #[test]
    fn entries_are_unescaped() {
        let table = MountTable::parse(TABLE);
        let entry = table.holding(Path::new("/mnt/a b/c")).unwrap();
        assert_eq!((entry.source.as_str(), entry.owner, entry.read_only), ("s3://b/p q/", Some(1000), true));
        assert_eq!(table.warmfs_below(Path::new("/mnt")), [entry]);
    }

    #[test]
    fn only_visible_mounts_hold_paths() {
        let table = MountTable::parse(TABLE);
        let holder = |path| table.holding(Path::new(path)).unwrap().id;
        assert_eq!([holder("/hidden/data/x"), holder("/stack/x"), holder("/mnt/a bc")], [42, 44, 32]);
        assert!(table.warmfs_below(Path::new("/hidden")).is_empty());
    }

    #[test]
    fn symlinks_are_followed_up_to_a_warmfs_mount() {
        let temp = tempfile::tempdir().unwrap();
        let dir = temp.path().canonicalize().unwrap();
        std::fs::create_dir(dir.join("mnt")).unwrap();
        for (target, link) in [("mnt", "link"), ("/elsewhere", "mnt/inner"), ("loop", "loop")] {
            std::os::unix::fs::symlink(target, dir.join(link)).unwrap();
        }
        let line = format!("9 1 0:9 / {}/mnt rw - fuse.warmfs s3://b/ rw", dir.display());
        let table = MountTable::parse(line.as_bytes());
        assert_eq!(table.resolve(&dir.join("link/./a/../inner/")).unwrap(), dir.join("mnt/inner"));
        assert!(table.resolve(&dir.join("loop")).is_err());
    }
}
