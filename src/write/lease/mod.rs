//! The lease: an object in the bucket, the *note*, which says that this writer is alive and lists the directories
//! that it has not finished.
//!
//! - It is held while anything but logs is owed, and renewed every second with a conditional write.
//! - A visible step is allowed for [`VALID`] after the last successful renewal was sent. Other nodes treat a writer
//!   as lost after the longer [`SILENCE`]. So the two periods never overlap, and no two clocks are compared.
//! - A successor revokes the lease by changing or deleting the note. That makes the next renewal fail.
//! - Each new lease has a new key, so a late request for the old one can't touch it.
//!
//! [`Lease`] and [`Roster`] do no I/O and read no clock.

mod announce;
mod note;
mod peers;
mod renewer;
mod roster;

use std::time::{Duration, Instant};

pub use note::{Note, OwedFile, Revoked, notes_dir};
pub use peers::Peers;
pub use renewer::{Renewer, TakingOver};
pub use roster::Holder;
#[cfg(test)]
pub use roster::{Claims, Roster, Wait};

use super::journal::LeaseRecord;
use super::plan::Hidden;
use crate::origin::Condition;

/// The time between renewals. R2 and GCS allow one write a second to a key.
pub const BEAT: Duration = Duration::from_secs(1);
pub const VALID: Duration = Duration::from_secs(8);
pub const SILENCE: Duration = Duration::from_secs(10);
/// The lease is kept this long after the last change, so that the next change need not wait for a new one.
const LINGER: Duration = Duration::from_secs(5);

#[derive(Clone, Debug)]
pub enum Request {
    Read,
    /// The write must not be sent after this time. By then a successor may have deleted the note, and some stores
    /// accept `If-Match` on a key that doesn't exist.
    Write(Box<Note>, Condition, Instant),
    /// Delete the note, or empty it if that is not allowed.
    Release,
}

pub enum Reply {
    /// The note's ETag, and the note unless it was emptied.
    Found(Option<(String, Option<Note>)>),
    Written(String),
    /// With the ETag of the empty object, if one is left.
    Released(Option<String>),
    Conflict,
    Failed,
}

#[derive(Clone, Debug, PartialEq)]
enum State {
    /// There is no note. An empty object may have this ETag.
    Free(Option<String>),
    /// Its last known ETag, and when the last write that succeeded was sent.
    Held {
        etag: String,
        renewed: Option<Instant>,
    },
    Releasing,
    /// The lease was revoked or abandoned, and this writer sends no more requests for it.
    Lost,
}

pub struct Lease {
    term: u64,
    beat: u64,
    state: State,
    /// The last request may or may not have taken effect, so the note is read before the next write.
    must_read: bool,
    read_at: Option<Instant>,
    asked: Option<(Request, Instant)>,
    /// No request is sent before this.
    pause_until: Option<Instant>,
    written_at: Option<Instant>,
    needed_at: Option<Instant>,
    /// Steps wait for a renewal that was sent after this.
    doubted_at: Option<Instant>,
    revoked: Option<Revoked>,
    /// The directories that the stored note lists however the requests in flight end. `maybe_listed` has those that
    /// it lists in at least one outcome.
    listed: Hidden,
    maybe_listed: Hidden,
}

impl Default for Lease {
    fn default() -> Self {
        Self {
            term: 0,
            beat: 0,
            state: State::Free(None),
            must_read: false,
            read_at: None,
            asked: None,
            pause_until: None,
            written_at: None,
            needed_at: None,
            doubted_at: None,
            revoked: None,
            listed: Hidden::new(),
            maybe_listed: Hidden::new(),
        }
    }
}

impl Lease {
    /// As an earlier daemon left it. `listed` is what its note was known to list.
    pub fn inherited(record: LeaseRecord, listed: Hidden) -> Self {
        let held = State::Held { etag: String::new(), renewed: None };
        let state = if record.is_held { held } else { State::Free(None) };
        Self { term: record.term, state, must_read: true, listed, ..Self::default() }
    }

    /// This must be in the journal before a request is sent or a step allowed.
    pub fn record(&self) -> LeaseRecord {
        LeaseRecord { term: self.term, is_held: matches!(self.state, State::Held { .. } | State::Lost) }
    }

    /// The note's name, for the spool with this id.
    pub fn name(&self, id: &str) -> String {
        if self.term == 0 { id.to_owned() } else { format!("{id}-{}", self.term) }
    }

    pub fn listed(&self) -> &Hidden {
        &self.listed
    }

    pub fn maybe_listed(&self) -> &Hidden {
        &self.maybe_listed
    }

    pub fn revoked(&self) -> Option<Revoked> {
        self.revoked
    }

    pub fn renewed(&self) -> Option<Instant> {
        if let State::Held { renewed, .. } = self.state { renewed } else { None }
    }

    pub fn valid_until(&self) -> Option<Instant> {
        self.renewed().map(|renewed| renewed + VALID)
    }

    pub fn allows_steps(&self, now: Instant) -> bool {
        self.valid_until() > Some(now) && self.renewed() >= self.doubted_at
    }

    /// Whether the store certainly has no note that this writer must still renew or release.
    pub fn is_absent(&self) -> bool {
        matches!(self.state, State::Free(_) | State::Lost) && !self.must_read && self.asked.is_none()
    }

    #[cfg(test)]
    pub fn is_releasing(&self) -> bool {
        self.state == State::Releasing
    }

    pub fn is_unsure(&self) -> bool {
        self.must_read
    }

    /// Makes steps wait for the next renewal, after a sign that another writer has been active.
    pub fn doubt(&mut self, now: Instant) {
        self.doubted_at = Some(now);
    }

    /// Forgets the last renewal, as when the machine was suspended and its clock stood still.
    pub fn lapse(&mut self) {
        if let State::Held { renewed, .. } = &mut self.state {
            (*renewed, self.read_at) = (None, None);
        }
    }

    pub fn hurry(&mut self) {
        self.pause_until = None;
    }

    /// Stops renewing, and leaves the note in the store.
    pub fn abandon(&mut self) {
        (self.state, self.must_read, self.maybe_listed) = (State::Lost, false, Hidden::new());
    }

    /// Releases the lease as soon as it is not needed, without waiting for `LINGER`.
    pub fn end_soon(&mut self) {
        self.needed_at = None;
    }

    /// When [`Self::next`] may have a request due.
    pub fn wake_at(&self, now: Instant) -> Option<Instant> {
        let due = self.pause_until.max(self.written_at.map(|at| at + BEAT));
        due.filter(|&due| due > now && self.asked.is_none() && self.state != State::Lost)
    }

    /// The request that is due, if any. `compose` may hold a write back by giving no note.
    pub fn next(
        &mut self,
        now: Instant,
        is_needed: bool,
        compose: impl FnOnce() -> Option<Note>,
    ) -> Option<Request> {
        self.needed_at = if is_needed { Some(now) } else { self.needed_at };
        if self.asked.is_some() || self.pause_until > Some(now) {
            return None;
        }
        let is_valid = self.valid_until() > Some(now);
        let is_over = self.needed_at.is_none_or(|at| now >= at + LINGER);
        let request = match &self.state {
            State::Lost => return None,
            _ if self.must_read => Request::Read,
            State::Free(_) if !is_needed => return None,
            State::Releasing => Request::Release,
            State::Held { .. } if is_valid && is_over => Request::Release,
            _ if self.written_at.is_some_and(|at| now < at + BEAT) => return None,

            State::Held { .. } if !is_valid && self.read_at.is_none_or(|at| now > at + BEAT) => Request::Read,
            State::Held { etag, .. } | State::Free(Some(etag)) => {
                self.write(compose()?, Condition::IfMatch(etag.clone()), now)
            }
            State::Free(None) => self.write(compose()?, Condition::IfAbsent, now),
        };
        if matches!(request, Request::Release) {
            (self.state, self.listed) = (State::Releasing, Hidden::new());
        }
        self.asked = Some((request.clone(), now));
        Some(request)
    }

    fn write(&mut self, mut note: Note, condition: Condition, now: Instant) -> Request {
        self.beat += 1;
        (note.format, note.beat, note.revoked) = (note::FORMAT, self.beat, self.revoked);
        note.is_first = matches!(self.state, State::Free(_));
        let dirs = note.hidden();
        self.listed.retain(|dir, _| dirs.contains_key(dir));
        self.listed.iter_mut().for_each(|(dir, unless)| *unless = dirs[dir].clone().or(unless.take()));
        self.maybe_listed.extend(dirs);
        let after_reading = now + if note.is_first { VALID } else { VALID / 2 };
        let deadline = self.valid_until().filter(|&until| until > now).unwrap_or(after_reading);
        Request::Write(Box::new(note), condition, deadline)
    }

    pub fn answer(&mut self, reply: Reply, now: Instant) {
        let Some((request, sent)) = self.asked.take().filter(|_| self.state != State::Lost) else { return };
        if !matches!(request, Request::Read) {
            self.written_at = Some(now);
        }
        match (reply, request) {
            (Reply::Written(etag), Request::Write(note, ..)) => {
                self.state = State::Held { etag, renewed: Some(sent) };
                (self.listed, self.maybe_listed) = (note.hidden(), note.hidden());
            }
            (Reply::Released(emptied), _) => self.free(emptied),
            (Reply::Found(found), _) => {
                (self.must_read, self.read_at) = (false, Some(now));
                self.found(found);
            }
            (Reply::Conflict, _) => {
                self.lapse();
                self.must_read = true;
            }
            _ => (self.must_read, self.pause_until) = (true, Some(now + BEAT)),
        }
    }

    fn free(&mut self, emptied: Option<String>) {
        if emptied.is_none() {
            (self.term, self.written_at) = (self.term + 1, None);
        }
        (self.state, self.maybe_listed) = (State::Free(emptied), Hidden::new());
    }

    fn found(&mut self, found: Option<(String, Option<Note>)>) {
        let (etag, note) = found.map_or((None, None), |(etag, note)| (Some(etag), note));
        match (note.zip(etag.clone()), &self.state) {
            (None, State::Held { .. }) => self.revoked = Some(Revoked::Writing),
            (None, State::Releasing) => self.free(etag),
            (None, _) => self.state = State::Free(etag),
            (Some((note, etag)), state) => {
                // A successor of an older release sets no `revoked`. It only removes the directories that it takes
                // over from our note.
                let is_struck = self.listed.keys().any(|dir| !note.checkpoints.contains(dir));
                self.revoked = self.revoked.max(note.revoked).max(is_struck.then_some(Revoked::Writing));
                (self.beat, self.maybe_listed) = (self.beat.max(note.beat), note.hidden());
                if *state != State::Releasing {
                    self.state =
                        State::Held { etag, renewed: self.renewed().filter(|_| self.revoked.is_none()) };
                }
            }
        }
        if self.revoked == Some(Revoked::Writing) {
            self.abandon();
        }
    }
}
