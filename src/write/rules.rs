//! Classifies names by the options: markers, pointers, live files and checkpoint directories.

use super::op::{Class, dirs_above};
use crate::config::{Access, Options, Patterns, Writers};
use crate::index::Kind;
use crate::origin::HIDDEN_DIR;
use crate::path::split;

#[derive(Clone)]
pub struct Rules {
    /// The prefix of every key.
    pub prefix: String,
    /// False for an overlay.
    pub uploads: bool,
    pub has_peers: bool,
    pub live_interval: std::time::Duration,
    markers: Patterns,
    pointers: Patterns,
    live_files: Patterns,
    checkpoint_dirs: Patterns,
}

impl Rules {
    pub fn new(prefix: &str, options: &Options) -> Self {
        let uploads = options.access != Access::Overlay;
        Self {
            prefix: prefix.to_owned(),
            uploads,
            has_peers: uploads && options.writers == Writers::Many,
            live_interval: options.live_interval,
            markers: options.commit_markers.clone(),
            pointers: options.commit_pointers.clone(),
            live_files: options.live_files.clone(),
            checkpoint_dirs: options.checkpoint_dirs.clone(),
        }
    }

    pub fn class_of(&self, path: &str, kind: Kind) -> Class {
        match kind {
            Kind::Dir => Class::Directory,
            Kind::Symlink => Class::Link,
            Kind::File if split(path).0 == HIDDEN_DIR => Class::Snapshot,
            Kind::File if !self.markers.matches(path) && self.live_files.matches(path) => Class::Live,
            Kind::File if !self.markers.matches(path) => Class::Data,
            Kind::File if self.pointers.matches(path) => Class::Pointer,
            Kind::File => Class::Marker,
        }
    }

    pub fn is_live(&self, path: &str) -> bool {
        self.live_files.matches(path)
    }

    /// The innermost directory of `key` that matches `checkpoint_dirs`.
    pub fn checkpoint_of<'a>(&self, key: &'a str) -> Option<&'a str> {
        dirs_above(key).rev().find(|dir| !dir.is_empty() && self.checkpoint_dirs.matches(dir))
    }
}
