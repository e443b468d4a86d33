//! `diff`: what differs between two revisions, by their manifests alone.

use std::cmp::Ordering;
use std::fmt;
use std::sync::Arc;

use serde::Serialize;

use super::{complete_head, write_paths};
use crate::config::{Location, Options, Size};
use crate::manifest::{Digest, File, Files, PartsAt};
use crate::origin;

/// The lists are sorted, and have paths as manifests do.
#[derive(Debug, Default, Serialize)]
pub struct Difference {
    pub same: bool,
    pub manifest_sha256: [Digest; 2],
    pub added: Vec<String>,
    pub removed: Vec<String>,
    pub changed: Vec<String>,
    pub unchanged_files: u64,
    /// Of what was added or changed.
    pub new_bytes: u64,
}

/// A manifest's entries, one at a time.
struct Entries {
    files: Files,
    batch: std::vec::IntoIter<File>,
}

impl Entries {
    async fn open(location: &Location, options: &Options) -> anyhow::Result<(Digest, Self)> {
        let store = origin::connect(location, options).await?.origin;
        let head = Arc::new(complete_head(&*store, location).await?);
        let files = Files::new(head.clone(), PartsAt::Store { store, prefix: location.prefix.clone() });
        Ok((head.sha256, Self { files, batch: Default::default() }))
    }

    async fn next(&mut self) -> anyhow::Result<Option<File>> {
        while self.batch.len() == 0
            && let Some(batch) = self.files.next().await?
        {
            self.batch = batch.into_iter();
        }
        Ok(self.batch.next())
    }
}

/// An mtime alone is no difference.
fn likeness(file: &File) -> impl PartialEq + use<> {
    (file.size, file.sha256, file.attributes().with_mtime(None))
}

pub async fn diff(from: &Location, to: &Location, options: &Options) -> anyhow::Result<Difference> {
    let ((first, mut olds), (second, mut news)) =
        tokio::try_join!(Entries::open(from, options), Entries::open(to, options))?;
    let mut found = Difference { manifest_sha256: [first, second], ..Difference::default() };
    let (mut old, mut new) = (olds.next().await?, news.next().await?);
    loop {
        let order = match (&old, &new) {
            (Some(old), Some(new)) => old.path.cmp(&new.path),
            (Some(_), None) => Ordering::Less,
            (None, Some(_)) => Ordering::Greater,
            (None, None) => break,
        };
        let before = if order.is_le() { std::mem::replace(&mut old, olds.next().await?) } else { None };
        let after = if order.is_ge() { std::mem::replace(&mut new, news.next().await?) } else { None };
        match (before, after) {
            (Some(before), Some(after)) if likeness(&before) == likeness(&after) => {
                found.unchanged_files += u64::from(!after.is_directory());
            }
            (before, Some(after)) => {
                found.new_bytes = found.new_bytes.saturating_add(after.size);
                if before.is_some() { &mut found.changed } else { &mut found.added }.push(after.path);
            }
            (before, None) => found.removed.extend(before.map(|file| file.path)),
        }
    }
    found.same = [&found.added, &found.removed, &found.changed].iter().all(|paths| paths.is_empty());
    Ok(found)
}

impl fmt::Display for Difference {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { added, removed, changed, unchanged_files, .. } = self;
        write_paths(f, [("added", added), ("removed", removed), ("changed", changed)])?;
        let [added, removed, changed] = [added, removed, changed].map(Vec::len);
        write!(
            f,
            "{added} added, {removed} removed, {changed} changed, {unchanged_files} unchanged; {} new",
            Size(self.new_bytes)
        )
    }
}
