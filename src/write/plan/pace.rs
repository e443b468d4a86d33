//! When the open batch is cut, if no commit does it: once the program has paused.

use std::time::{Duration, Instant};

use super::GRACE;
use super::backlog::LONGEST_BURST;
use crate::path::is_within;
use crate::write::draft::{Draft, Drafts};
use crate::write::op::{Class, Key, Op};

/// A save with no file open and none closed for this long is over, with or without a commit.
const SAVE_END: Duration = Duration::from_secs(5);
/// Nothing waits longer than this for the end of a save.
const LONGEST_SAVE: Duration = Duration::from_secs(600);

/// The changes in the open batch that wait for a cut.
#[derive(Clone, Copy)]
struct Burst {
    began: Instant,
    ended: Instant,
    /// They remove or overwrite what may be the only checkpoint, so they wait for the end of the save that replaces
    /// it.
    is_mid_save: bool,
}

#[derive(Default)]
pub struct Pace {
    burst: Option<Burst>,
    /// The directory of the last commit, until something in it is removed or overwritten.
    whole: Option<Key>,
    /// When a file was last closed that was not owed already.
    last_new_file: Option<Instant>,
    last_close: Option<Instant>,
    /// When the daemon last came out of a freeze. The program was frozen too, so that time is no pause in its save.
    thawed: Option<Instant>,
    is_peer_committing: bool,
}

impl Pace {
    pub fn note(&mut self, op: &Op, now: Instant) {
        if op.is_commit() {
            self.whole = if op.class.is_pointer() { op.follows.clone() } else { Some(op.dir().into()) };
        } else if op.is_guarded || op.is_barrier() {
            self.whole.take_if(|dir| is_within(op.dir(), dir));
            let takes_checkpoint = op.was_removed || op.is_vouched;
            self.wait_for_cut(
                now,
                op.is_guarded && (op.is_vouched || !op.overwrites())
                    || takes_checkpoint && self.whole.is_none(),
            );
        }
        if op.is_put() && op.class == Class::Data {
            self.last_close = Some(now);
            self.last_new_file = self.last_new_file.max(Some(op.since));
        }
    }

    pub fn wait_for_cut(&mut self, now: Instant, is_mid_save: bool) {
        let burst = self.burst.get_or_insert(Burst { began: now, ended: now, is_mid_save });
        (burst.ended, burst.is_mid_save) = (now, burst.is_mid_save || is_mid_save);
    }

    pub fn thaw(&mut self, now: Instant) {
        self.thawed = Some(now);
    }

    pub fn see_peers(&mut self, are_committing: bool) {
        self.is_peer_committing = are_committing;
    }

    pub fn was_cut(&mut self) {
        self.burst = None;
    }

    /// When the open batch is due, and whether that is because a save has ended.
    pub fn cut_at(&self, drafts: &Drafts) -> Option<(Instant, bool)> {
        let Burst { began, ended, is_mid_save } = self.burst?;
        let at = if is_mid_save {
            self.save_end(began, drafts)
        } else {
            (ended + GRACE).min(began + LONGEST_BURST)
        };
        Some((at, is_mid_save))
    }

    /// When the save that was under way at `since` counts as over, if no more files come.
    pub fn save_end(&self, since: Instant, drafts: &Drafts) -> Instant {
        // Two kinds of open file don't prolong the save: one that was opened long before it, and a new one once
        // another node has closed its marker.
        let is_part = |draft: &Draft| {
            draft.opened + SAVE_END >= since && (draft.overwrites || !self.is_peer_committing)
        };
        let is_writing = drafts.all().any(|draft| !draft.class.is_log() && is_part(draft));
        let since =
            self.thawed.filter(|_| !self.is_peer_committing).map_or(since, |thawed| thawed.max(since));
        let quiet = self.last_new_file.map_or(since, |last| last.max(since)) + SAVE_END;
        if is_writing { since + LONGEST_SAVE } else { quiet.min(since + LONGEST_SAVE) }
    }

    /// When the last file was closed. Absent while one is being written.
    pub fn last_close(&self, drafts: &Drafts) -> Option<Instant> {
        self.last_close.filter(|_| drafts.all().all(|draft| draft.class.is_log()))
    }
}
