//! The ways in which programs save checkpoints.

use std::time::Duration;

use fastrand::Rng;

use super::store::Tag;

pub const SHARDS: [&str; 3] = ["shard-0", "shard-1", "sub/shard-2"];
pub const MARKER: &str = ".metadata";
pub const POINTER: &str = "latest";
pub const LINK: &str = "newest";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Layout {
    /// A new name each time; so many are kept.
    Fresh(u32),
    /// The same, but written under a temporary name and renamed.
    Temporary(u32),
    /// Two directories in turn, each emptied first or overwritten.
    Slots { is_emptied: bool },
    /// `last` becomes `prev`, and a temporary directory `last`.
    Rotation,
    /// One directory, overwritten with or without its marker.
    InPlace { is_withdrawn: bool },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Pointer {
    None,
    File,
    Symlink,
}

#[derive(Clone, Copy, Debug)]
pub struct Style {
    pub layout: Layout,
    pub has_marker: bool,
    pub pointer: Pointer,
    /// Whether the names match `checkpoint_dirs`.
    pub is_named: bool,
    pub ranks: usize,
}

#[derive(Clone, Debug)]
pub enum Call {
    /// A save that changes this directory begins, or has ended.
    Begin(String),
    End,
    Mkdir(String),
    /// Opens for writing, with `O_TRUNC`.
    Open(String, Tag, bool),
    Close(String),
    Symlink(String, Tag),
    Rename(String, String),
    /// Removes a file, or a directory and all in it.
    Remove(String),
    Sync,
    Pause(Duration),
}

/// Each call with the rank that makes it. One returns before the next begins, as if behind a barrier.
pub type Script = Vec<(usize, Call)>;

impl Style {
    pub fn draw(rng: &mut Rng) -> Self {
        let layout = match rng.u8(..10) {
            0..3 => Layout::Fresh(rng.u32(1..3)),
            3..5 => Layout::Temporary(rng.u32(1..3)),
            5..7 => Layout::Slots { is_emptied: rng.bool() },
            7 => Layout::Rotation,
            _ => Layout::InPlace { is_withdrawn: rng.bool() },
        };
        let can_point = matches!(layout, Layout::Fresh(_) | Layout::Temporary(_) | Layout::Slots { .. });
        let pointer =
            [Pointer::None, Pointer::File, Pointer::Symlink][if can_point { rng.usize(..3) } else { 0 }];
        let is_renamed = matches!(layout, Layout::Temporary(_) | Layout::Rotation);
        let has_marker = !is_renamed && pointer == Pointer::None || rng.bool();
        let can_share = has_marker && matches!(layout, Layout::Fresh(_) | Layout::InPlace { .. });
        let ranks = if can_share && rng.u8(..3) == 0 { rng.usize(2..4) } else { 1 };
        Self { layout, has_marker, pointer, is_named: rng.bool(), ranks }
    }

    /// Whether the mount has a whole checkpoint at every moment after the first.
    pub fn always_has_one(&self) -> bool {
        !matches!(self.layout, Layout::InPlace { .. })
    }

    /// Whether a directory is a commit by its mere existence.
    pub fn is_renamed(&self) -> bool {
        matches!(self.layout, Layout::Temporary(_) | Layout::Rotation)
    }

    pub fn dir(&self, step: u32) -> String {
        let name = match self.layout {
            Layout::Fresh(_) | Layout::Temporary(_) => step.to_string(),
            Layout::Slots { .. } => (step % 2).to_string(),
            Layout::Rotation | Layout::InPlace { .. } => "last".into(),
        };
        self.named(&name)
    }

    fn named(&self, name: &str) -> String {
        format!("{}-{name}", if self.is_named { "checkpoint" } else { "saved" })
    }

    /// The calls that store training step `step`, as the save with the number `save`.
    pub fn save(&self, step: u32, save: u32, rng: &mut Rng) -> Script {
        let (dir, tag) = (self.dir(step), Tag { save, target: String::new() });
        let at = if self.is_renamed() { format!("tmp-{save}") } else { dir.clone() };
        let mut script = vec![(0, Call::Begin(dir.clone()))];
        match self.layout {
            Layout::Slots { is_emptied: true } | Layout::Fresh(_) if self.ranks == 1 => {
                script.push((0, Call::Remove(at.clone())))
            }
            Layout::InPlace { is_withdrawn: true } => {
                script.push((0, Call::Remove(format!("{at}/{MARKER}"))))
            }
            _ => {}
        }
        for rank in 0..self.ranks {
            script.extend([(rank, Call::Mkdir(at.clone())), (rank, Call::Mkdir(format!("{at}/sub")))]);
        }
        let mut write = |script: &mut Script, rank, path: String, tag: &Tag, is_large| {
            let writing = Duration::from_millis(if is_large { rng.u64(..1200) } else { rng.u64(..3) });
            script.push((rank, Call::Open(path.clone(), tag.clone(), is_large)));
            script.extend([(rank, Call::Pause(writing)), (rank, Call::Close(path))]);
            script.push((rank, Call::Pause(Duration::from_millis([0, 0, 5, 700][rng.usize(..4)]))));
        };
        for (number, shard) in SHARDS.iter().enumerate() {
            write(&mut script, number % self.ranks, format!("{at}/{shard}"), &tag, number != 1);
        }
        if self.has_marker && save.is_multiple_of(2) {
            write(&mut script, 0, format!("{at}/{MARKER}"), &tag, false);
        } else if self.has_marker {
            write(&mut script, 0, format!("{at}/marker.tmp"), &tag, false);
            script.push((0, Call::Rename(format!("{at}/marker.tmp"), format!("{at}/{MARKER}"))));
        }
        if self.layout == Layout::Rotation {
            let previous = self.named("prev");
            script.extend(
                [Call::Remove(previous.clone()), Call::Rename(dir.clone(), previous)].map(|call| (0, call)),
            );
        }
        if self.is_renamed() {
            script.extend([Call::Remove(dir.clone()), Call::Rename(at, dir.clone())].map(|call| (0, call)));
        }
        let pointer = Tag { save, target: dir };
        match self.pointer {
            Pointer::None => {}
            Pointer::File => write(&mut script, 0, POINTER.into(), &pointer, false),
            Pointer::Symlink => {
                script.extend([(0, Call::Remove(LINK.into())), (0, Call::Symlink(LINK.into(), pointer))])
            }
        }
        if let Layout::Fresh(kept) | Layout::Temporary(kept) = self.layout {
            script.extend((0..=step.saturating_sub(kept)).map(|old| (0, Call::Remove(self.dir(old)))));
        }
        script.push((0, Call::End));
        script
    }
}
