//! The files that `prefetch`, `evict` and `batch` are given: as paths, or as a list of names below one.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};

use crate::control::{Client, MountEntry, MountTable, Place, Selection};

/// Far more than a key's 1,024 bytes and a mount point, and still quick to refuse in a file that is no list.
const MAX_LINE_BYTES: u64 = 16 << 10;

/// The names in a `--from-list` file, relative to a directory and in the file's order.
pub struct List {
    lines: Box<dyn BufRead>,
    label: String,
    line_number: u64,
    has_names: bool,
    /// The ways in which an absolute name may spell the directory.
    bases: [PathBuf; 2],
}

impl List {
    /// `-` is standard input.
    pub fn open(list: &Path, base: &Path) -> anyhow::Result<Self> {
        let label = list.display().to_string();
        let lines: Box<dyn BufRead> = match label.as_str() {
            "-" => Box::new(io::stdin().lock()),
            _ => Box::new(BufReader::new(File::open(list).with_context(|| format!("cannot open {label}"))?)),
        };
        let bases = [std::path::absolute(base)?, MountTable::read()?.resolve(base)?];
        Ok(Self { lines, label, line_number: 0, has_names: false, bases })
    }

    fn next_name(&mut self) -> anyhow::Result<Option<String>> {
        loop {
            self.line_number += 1;
            let mut line = Vec::new();
            if io::Read::take(&mut self.lines, MAX_LINE_BYTES).read_until(b'\n', &mut line)? == 0 {
                // An export that failed leaves such a file.
                ensure!(self.has_names, "the list ends without naming a file");
                return Ok(None);
            }
            ensure!((line.len() as u64) < MAX_LINE_BYTES, "the line is too long for a name");
            let text = str::from_utf8(&line).ok().filter(|text| !text.contains('\0'));
            let text = text.context("the list must be UTF-8 text with one name a line")?;
            let name = text.trim_start_matches('\u{feff}').trim_end_matches(['\n', '\r']);
            if !name.trim().is_empty() {
                self.has_names = true;
                return self.relative(name).map(Some);
            }
        }
    }

    fn relative(&self, name: &str) -> anyhow::Result<String> {
        let inside = match name.starts_with('/') {
            true => self.bases.iter().find_map(|base| Path::new(name).strip_prefix(base).ok()?.to_str()),
            false => Some(name),
        };
        let parts: Option<Vec<_>> =
            inside.map(|path| path.split('/').filter(|part| !["", "."].contains(part)).collect());
        match parts {
            Some(parts) if !parts.contains(&"..") => Ok(parts.join("/")),
            _ => bail!("{name:?} is not below {}", self.bases[0].display()),
        }
    }
}

impl Iterator for List {
    type Item = anyhow::Result<String>;

    fn next(&mut self) -> Option<Self::Item> {
        self.next_name().with_context(|| format!("{}, line {}", self.label, self.line_number)).transpose()
    }
}

/// What one daemon is asked about.
pub struct Errand {
    pub client: Client,
    pub selections: Vec<Selection>,
}

impl Errand {
    fn add(&mut self, place: &Place, name: &str) {
        let path = [place.path.as_str(), name].join("/").trim_matches('/').to_owned();
        match self.selections.iter_mut().find(|selection| selection.mount == place.mount) {
            Some(selection) => selection.paths.push(path),
            None => self.selections.push(Selection { mount: place.mount, paths: vec![path] }),
        }
    }
}

#[derive(Default)]
pub struct Errands(pub Vec<Errand>);

impl Errands {
    pub fn for_paths(paths: &[PathBuf]) -> anyhow::Result<Self> {
        let mut errands = Self::default();
        for path in paths {
            let (errand, places) = errands.locate(path)?;
            places.iter().for_each(|place| errands.0[errand].add(place, ""));
        }
        Ok(errands)
    }

    pub fn for_list(list: &Path, base: &Path) -> anyhow::Result<Self> {
        let table = MountTable::read()?;
        let is_in_mount = table.holding(&table.resolve(base)?).is_some_and(MountEntry::is_warmfs);
        let mut errands = Self::default();
        let mut located = std::collections::HashMap::from([(String::new(), errands.locate(base)?)]);
        for name in List::open(list, base)? {
            let name = name?;
            // Above `--dir` mounts, a name's first part picks the mount.
            let (dir, rest) =
                if is_in_mount { ("", &*name) } else { name.split_once('/').unwrap_or((&name, "")) };
            if !located.contains_key(dir) {
                located.insert(dir.to_owned(), errands.locate(&base.join(dir))?);
            }
            let (errand, places) = &located[dir];
            places.iter().for_each(|place| errands.0[*errand].add(place, rest));
        }
        Ok(errands)
    }

    /// The position of the errand for the daemon that serves `path`, and what the path is to that daemon.
    fn locate(&mut self, path: &Path) -> anyhow::Result<(usize, Vec<Place>)> {
        let client = Client::connect(path)?;
        let places = client.places().to_vec();
        // Daemons in other PID namespaces all show as 0, and so can't be told apart.
        let known = self.0.iter().position(|errand| client.pid() != 0 && errand.client.pid() == client.pid());
        let errand = known.unwrap_or_else(|| {
            self.0.push(Errand { client, selections: Vec::new() });
            self.0.len() - 1
        });
        Ok((errand, places))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn names(text: &[u8]) -> Result<Vec<String>, String> {
        let list = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&list, text).unwrap();
        let names = List::open(list.path(), Path::new("/mnt/data")).unwrap();
        names.collect::<anyhow::Result<_>>().map_err(|error| format!("{error:#}"))
    }

    #[test]
    fn lists_are_read_as_people_save_them() {
        let text = "\u{feff}./b.jpg\r\n\r\n  \n/mnt/data/a//x y.jpg\nb.jpg\n#c";
        assert_eq!(names(text.as_bytes()).unwrap(), ["b.jpg", "a/x y.jpg", "b.jpg", "#c"]);
    }

    #[test]
    fn a_bad_line_is_named() {
        for (text, cause) in [
            (&b"a\n../b\n"[..], "line 2: \"../b\" is not below /mnt/data"),
            (b"/mnt/database/a", "line 1: \"/mnt/database/a\" is not below"),
            (b"\xff\xfea\0\n\0", "line 1: the list must be UTF-8"),
            (b"\r\n", "without naming a file"),
            (&[b'a'; 100_000], "line 1: the line is too long"),
        ] {
            let error = names(text).unwrap_err();
            assert!(error.contains(cause), "{error}");
        }
    }
}
