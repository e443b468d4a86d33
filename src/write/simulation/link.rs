//! Requests between a node and the store, as the uploader and the renewer make them.

use std::time::{Duration, Instant};

use super::mount::LARGE;
use super::node::read;
use super::promises::Checked;
use super::store::holds;
use super::world::{Event, Sabotage, World};
use crate::origin::Condition;
use crate::write::core::Errand;
use crate::write::journal::Record;
use crate::write::lease::{Note, Reply, Request, Revoked};
use crate::write::plan::{Outcome, Step, Task};
use crate::write::succession::Takeover;

/// How long a request is retried while the store is away.
const TIMEOUT: Duration = Duration::from_secs(12);
const RETRY: Duration = Duration::from_millis(900);

pub enum Answer {
    Lease(Reply),
    Look(Option<std::collections::HashMap<crate::write::op::Key, String>>),
    Succeeded(Option<Takeover>),
}

impl World {
    fn latency(&mut self) -> Duration {
        Duration::from_millis(self.rng.u64(1..=self.weather.latency_ms))
    }

    pub fn send(&mut self, node: usize, step: Step) {
        let is_staged = self.nodes[node].staged.contains_key(&(step.key.clone(), step.seq));
        let is_long = match (&step.task, self.sabotage) {
            (Task::Stage, Sabotage::NoStaging) | (Task::Delete | Task::Withdraw, _) => false,
            (Task::Fetch(blob), _) => blob.len() == LARGE,
            (Task::Put | Task::Stage, _) => {
                !is_staged && step.blob.as_ref().is_some_and(|blob| blob.len() == LARGE)
            }
        };
        let upload = Duration::from_millis(if is_long { self.rng.u64(..=self.weather.upload_ms) } else { 0 });
        let delay = upload + self.latency();
        self.schedule(delay, node, Event::Arrive(step, self.now));
    }

    /// `has_waited`: the node was frozen while the request was on its way.
    pub fn arrive(&mut self, node: usize, step: Step, sent: Instant, has_waited: bool) -> Checked {
        let (now, state) = (self.now, &self.nodes[node]);
        let is_fenced =
            step.task.is_visible() && step.needs_lease && state.core.lease().valid_until() <= Some(now);
        // The rest of a request can leave with the first moment after a freeze. Its condition must stop it.
        let slips_through = has_waited
            && matches!(step.task, Task::Put)
            && step.condition != Condition::None
            && step.overwrites;
        let outcome = if step.cancel.load(std::sync::atomic::Ordering::SeqCst) && self.rng.bool()
            || is_fenced && self.sabotage != Sabotage::NoFence && !(slips_through && state.declared.is_none())
        {
            Outcome::Interrupted
        } else if state.cut_off_until > Some(now) {
            if now < sent + TIMEOUT {
                self.schedule(RETRY, node, Event::Arrive(step, sent));
                return Ok(());
            }
            self.fail("no answer", false)
        } else if self.chance(self.weather.refusals) {
            self.fail("busy", false)
        } else {
            let outcome = self.carry_out(node, &step)?;
            if self.chance(self.weather.lost_answers) {
                self.fail("the answer was lost", false)
            } else {
                outcome
            }
        };
        if let Outcome::Failed { cause, .. } = &outcome {
            self.trace(node, format_args!("fails at {}: {cause}", step.key));
        }
        let delay = self.latency();
        self.schedule(delay, node, Event::Return(step, outcome));
        Ok(())
    }

    fn fail(&mut self, cause: &str, is_lasting: bool) -> Outcome {
        self.promises.disturb();
        Outcome::Failed { cause: cause.into(), is_lasting }
    }

    pub fn carry_out(&mut self, node: usize, step: &Step) -> Checked<Outcome> {
        let (key, place) = (&*step.key, (step.key.clone(), step.seq));
        let present = self.store.objects.get(key).cloned();
        let blob = match (&step.task, &step.blob) {
            (Task::Fetch(blob), _) | (Task::Put | Task::Stage, Some(blob)) => blob,
            _ => {
                self.promises.before_change(&self.nodes[node], key, present.is_some())?;
                self.trace(node, format_args!("deletes {key}"));
                self.store.delete(key);
                self.void_staged(key);
                return Ok(Outcome::Done(None));
            }
        };
        let staged = self.nodes[node].staged.get(&place).filter(|_| !matches!(step.task, Task::Fetch(_)));
        let Some(tag) = staged.cloned().or_else(|| read(blob, &self.store)) else {
            if !step.cancel.load(std::sync::atomic::Ordering::SeqCst) {
                self.promises.source_is_gone(&self.nodes, key)?;
            }
            return Ok(self.fail("its source is gone", true));
        };
        if let Task::Fetch(blob) = &step.task {
            blob.places().inline = Some(tag.encode());
            self.nodes[node].core.journal(Record::blob(blob));
            return Ok(Outcome::Done(None));
        }
        if self.weather.refused.is_some_and(|(save, name)| tag.save == save && key.ends_with(name)) {
            return Ok(self.fail("refused for good", true));
        }
        if matches!(step.task, Task::Stage) {
            self.trace(node, format_args!("stages {key} {} as {:?}", tag.save, step.seq));
            self.nodes[node].staged.extend((self.sabotage != Sabotage::NoStaging).then_some((place, tag)));
            return Ok(Outcome::Done(None));
        }
        if self.sabotage != Sabotage::NoFence && !holds(&step.condition, present.as_ref().map(|it| &it.etag))
        {
            self.trace(node, format_args!("meets a conflict at {key}"));
            self.promises.disturb();
            let own = present.filter(|it| step.was_tried && it.tag == tag && it.size < LARGE);
            return Ok(own.map_or(Outcome::Conflict, |own| Outcome::Done(Some(own.reference(key)))));
        }
        self.promises.before_change(&self.nodes[node], key, present.is_some() && !key.ends_with('/'))?;
        self.trace(node, format_args!("puts {key} {} as {:?}", tag.save, step.seq));
        self.void_staged(key);
        Ok(Outcome::Done(Some(self.store.put(key, tag, blob.len()))))
    }

    fn void_staged(&mut self, changed: &str) {
        self.nodes.iter_mut().for_each(|node| node.staged.retain(|(key, _), _| &**key != changed));
    }

    pub fn send_errand(&mut self, node: usize, errand: Errand) {
        let delay = self.latency();
        self.schedule(delay, node, Event::ErrandArrives(errand, self.nodes[node].note_key()));
    }

    pub fn errand_arrives(&mut self, node: usize, errand: &Errand, key: &str) {
        let is_away = self.nodes[node].cut_off_until > Some(self.now) || self.chance(self.weather.refusals);
        let delay = if is_away { 3 * RETRY } else { self.latency() };
        let answer = match errand {
            Errand::Lease(request) => {
                let reply = if is_away { Reply::Failed } else { self.lease_request(node, request, key) };
                Answer::Lease(if self.chance(self.weather.lost_answers) { Reply::Failed } else { reply })
            }
            Errand::Look(keys) => {
                let found = keys
                    .iter()
                    .filter_map(|key| Some((key.clone(), self.store.objects.get(&**key)?.etag.clone())));
                Answer::Look((!is_away).then(|| found.collect()))
            }
            Errand::Succeed(taken) => {
                self.nodes[node].claims.extend(taken.iter().map(|dir| (dir.clone(), false)));
                Answer::Succeeded((!is_away).then(|| self.succeed(node)))
            }
        };
        if matches!(answer, Answer::Lease(Reply::Failed)) {
            self.promises.disturb();
        }
        self.schedule(delay, node, Event::ErrandReturns(answer));
    }

    fn lease_request(&mut self, node: usize, request: &Request, key: &str) -> Reply {
        let stored = self.store.notes.get(key).cloned();
        let is_deaf = self.sabotage == Sabotage::NoFence;
        match request {
            Request::Read if is_deaf && self.nodes[node].core.lease().record().is_held => {
                let mut note = Note::default();
                note.hide(self.nodes[node].core.lease().listed().clone());
                Reply::Found(Some((String::new(), Some(note))))
            }
            Request::Read => Reply::Found(stored.map(|(etag, note)| (etag, Some(Note::clone(&note))))),
            Request::Write(note, condition, _)
                if is_deaf || holds(condition, stored.as_ref().map(|(etag, _)| etag)) =>
            {
                if stored
                    .is_none_or(|(_, old)| old.hidden() != note.hidden() || old.replacing != note.replacing)
                {
                    self.trace(
                        node,
                        format_args!("lists {:?} in {key}, replacing {:?}", note.hidden(), note.replacing),
                    );
                }
                Reply::Written(self.store.set_note(key, Some(Note::clone(note))))
            }
            Request::Write(..) => Reply::Conflict,
            Request::Release => {
                self.trace(node, format_args!("releases {key}"));
                self.store.set_note(key, None);
                Reply::Released(None)
            }
        }
    }

    /// Revokes a predecessor's lease.
    pub fn revoke(&mut self, node: usize, key: &str, level: Revoked) {
        self.nodes[node].read_notes(&self.store, self.now);
        let state = &self.nodes[node];
        let Some(left) = state.roster.get(key).map(|seen| seen.revoked(level, &state.claims)) else { return };
        self.trace(node, format_args!("revokes {key}: {level:?}"));
        self.store.set_note(key, left);
        let holder = self.nodes.iter_mut().find(|holder| key.starts_with(&holder.id)).unwrap();
        holder.declared = holder.declared.max(Some(Revoked::Mounted));
    }

    pub fn succeed(&mut self, node: usize) -> Takeover {
        for key in self.nodes[node].predecessors.clone() {
            self.revoke(node, &key, Revoked::Writing);
        }
        let state = &mut self.nodes[node];
        state.read_notes(&self.store, self.now);
        state.roster.takeover(&state.predecessors, &state.claims)
    }

    /// From now on, `node` counts on its predecessors' keeping out.
    pub fn rely_on_succession(&mut self, node: usize) {
        for key in self.nodes[node].predecessors.clone() {
            self.nodes
                .iter_mut()
                .filter(|it| key.starts_with(&it.id))
                .for_each(|it| it.declared = Some(Revoked::Writing));
        }
    }
}
