//! What the lease tells other nodes.

use crate::path::split;
use crate::write::lease::{Note, OwedFile};
use crate::write::op::{Class, Op};

use super::Core;

/// Beyond this many files, the note lists their directories instead.
const MOST_FILES: usize = 256;

impl Core {
    pub(super) fn note(&self) -> Note {
        let mut note = Note { host: self.host.clone(), clock: self.last_seq, ..Note::default() };
        let mut hidden = self.plan.unfinished(self.rules.has_peers);
        hidden.extend(self.wanted.iter().map(|dir| (dir.clone(), None)));
        note.hide(hidden);
        if self.rules.has_peers {
            note.files = self.owed_files();
            note.replacing = self.plan.standing_markers().map(|op| op.dir().to_owned()).collect();
            let open = self.drafts.all().filter(|draft| draft.overwrites && !draft.class.is_log());
            let paths = open.map(|draft| draft.path.as_str()).chain(self.plan.mid_save().map(Op::path));
            note.saving = paths
                .map(|path| self.rules.checkpoint_of(path).unwrap_or(split(path).0).to_owned())
                .collect();
        }
        note
    }

    fn owed_files(&self) -> Vec<OwedFile> {
        let open = self.drafts.all().filter(|draft| !draft.class.is_log()).map(|draft| OwedFile {
            path: draft.path.clone(),
            closed: draft.progress.hold(),
            marker: draft.class.is_commit(),
            ..OwedFile::default()
        });
        let closed =
            self.plan.ops().filter(|op| op.is_put() && !matches!(op.class, Class::Snapshot | Class::Kept));
        let closed = closed.map(|op| OwedFile {
            path: op.path().to_owned(),
            closed: Some(op.first),
            marker: op.is_barrier(),
            staged: op.is_staged(),
            stuck: op.is_checkpoint_part() && (op.failure().is_some() || self.plan.is_held_here(op)),
            held: self.plan.is_stalled(op) && !self.plan.is_held_here(op),
        });
        let mut files: Vec<_> = open.chain(closed).collect();
        if files.len() > MOST_FILES {
            files.iter_mut().for_each(|file| file.path = format!("{}/", split(&file.path).0));
        }
        // Of those that differ only in their time, the oldest is kept.
        let kind = |file: &OwedFile| {
            (file.path.clone(), file.closed.is_some(), file.marker, file.staged, file.stuck, file.held)
        };
        files.sort_by_cached_key(|file| (kind(file), file.closed));
        files.dedup_by_key(|file| kind(file));
        files
    }
}
