//! What strikes the job, and how it starts again.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::index::Kind;
use crate::write::lease::SILENCE;
use crate::write::simulation::node::Node;
use crate::write::simulation::promises::{Checked, require};

use super::{Event, MOST_NODES, Phase, World};

impl World {
    /// The programs die, wherever they are.
    pub(super) fn stop_job(&mut self) {
        self.saving.take().into_iter().for_each(|dir| self.promises.tear(&dir, self.save));
        self.script.clear();
        self.saves_left = self.saves_left.max(2);
        self.promises.lose();
    }

    pub(super) fn strike(&mut self) -> Checked {
        if self.faults_left == 0 {
            return Ok(());
        }
        let next = self.span(1000..30_000);
        self.schedule(next, 0, Event::Fault);
        if !matches!(self.phase, Phase::Running | Phase::Syncing(_)) {
            return Ok(());
        }
        self.faults_left -= 1;
        self.promises.disturb();
        let (victim, now, kind) = (self.job[self.rng.usize(..self.job.len())], self.now, self.rng.u8(..6));
        let can_move = self.nodes.len() + self.style.ranks <= MOST_NODES;
        let is_succeeded = can_move && matches!(kind, 1 | 3 | 5);
        let longest = if self.style.ranks > 1 { 5000 } else { 25_000 };
        let away = now + if is_succeeded { SILENCE + self.span(2000..40_000) } else { self.span(0..longest) };
        self.trace(
            victim,
            format_args!("meets fault {kind} until {:?}; succeeded: {is_succeeded}", away - self.began),
        );
        if kind < 4 && !is_succeeded {
            let Node { frozen_until, cut_off_until, .. } = &mut self.nodes[victim];
            let until = if kind < 2 { frozen_until } else { cut_off_until };
            *until = Some(away).max(*until);
            self.holds.remove(&victim);
            return Ok(());
        }
        self.stop_job();
        for node in self.job.clone() {
            self.holds.remove(&node);
            match kind {
                1 if is_succeeded => {
                    self.nodes[node].frozen_until = Some(away).max(self.nodes[node].frozen_until)
                }
                3 if is_succeeded => self.nodes[node].cut_off_until = Some(away),
                _ => self.nodes[node].kill(),
            }
        }
        self.phase = Phase::Down(now + self.span(0..3000), !is_succeeded);
        Ok(())
    }

    pub(super) fn start_again(&mut self, is_same_place: bool) -> Checked<Duration> {
        self.phase = Phase::Mounting;
        if !is_same_place {
            self.add_nodes();
            return Ok(Duration::ZERO);
        }
        for node in self.job.clone() {
            let closed = |node: &Node| -> BTreeMap<_, _> {
                let files = node.mount.entries.iter().filter(|(_, entry)| entry.kind != Kind::Dir);
                files
                    .filter_map(|(path, entry)| Some((path.clone(), entry.closed.as_ref()?.0.clone())))
                    .collect()
            };
            let (before, is_alone, state) =
                (closed(&self.nodes[node]), self.nodes.len() == 1, &mut self.nodes[node]);
            let has_lost = state.restart(&self.store, self.now);
            let is_comparable = is_alone && !has_lost && !state.has_given_up;
            require(!is_comparable || closed(state) == before, 4, || {
                "the journal has not kept the mount".into()
            })?;
            if has_lost {
                // As on a disk that lost power, what was under way stays as it is.
                let dirs: Vec<_> =
                    state.core.lease().listed().keys().cloned().chain([self.style.dir(self.step)]).collect();
                dirs.iter().for_each(|dir| self.promises.tear(dir, self.save));
            }
            self.pump(node)?;
        }
        Ok(Duration::ZERO)
    }
}
