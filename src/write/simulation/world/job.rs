//! The training job: it mounts, resumes, saves and syncs.

use std::time::Duration;

use crate::index::Kind;
use crate::path::is_within;
use crate::write::lease::Revoked;
use crate::write::op::Seq;
use crate::write::simulation::mount::{LARGE, Mount};
use crate::write::simulation::node::{Node, read};
use crate::write::simulation::promises::Checked;
use crate::write::simulation::store::Tag;
use crate::write::simulation::trainer::{Call, MARKER, SHARDS};

use super::{Event, IDLE_FILE, LONGEST_STALL, POLL, Phase, World};

impl World {
    /// As `fs::open`, on each node of the job.
    pub(super) fn mount(&mut self) -> Checked<Duration> {
        for &node in &self.job {
            self.nodes[node].read_notes(&self.store, self.now);
        }
        // The ranks that came back with their spools are alive, or will soon prove to be.
        if self.job.iter().any(|&node| self.nodes[node].roster.is_undecided(|_| true)) {
            return Ok(2 * POLL);
        }
        // Nobody can tell an old node that is not lost from a second job, so the scheduler must end it.
        let mut is_ending = false;
        for old in 0..self.job[0] {
            let key = self.nodes[old].note_key();
            let is_lost = |&node: &usize| self.nodes[node].roster.get(&key).map(|seen| seen.is_lost);
            let lost: Option<Vec<_>> = self.job.iter().map(is_lost).collect();
            let is_alive = lost.as_ref().is_some_and(|lost| lost.contains(&false));
            let has_no_lease = lost.is_none() || self.nodes[old].core.lease().is_releasing();
            if self.nodes[old].declared.is_none() && (has_no_lease || is_alive) {
                self.nodes[old].kill();
                self.promises.disturb();
                is_ending |= is_alive;
            }
        }
        if is_ending {
            return Ok(2 * POLL);
        }
        for node in self.job.clone() {
            let lost: Vec<_> = self.nodes[node].roster.lost().map(|(key, _)| key.clone()).collect();
            lost.iter().for_each(|key| self.revoke(node, key, Revoked::Mounted));
            let (store, state) = (&self.store, &mut self.nodes[node]);
            state.predecessors = state.roster.predecessors();
            let exists =
                |dir: &String| store.objects.keys().any(|key| is_within(key, dir)) && store.hides(dir);
            state.claims = state
                .roster
                .incomplete()
                .into_iter()
                .map(|(dir, _)| (dir, true))
                .filter(|(dir, _)| exists(dir) && !state.core.plan().has_below(dir))
                .collect();
            (!state.predecessors.is_empty()).then(|| state.core.expect_succession(state.core.last_seq()));
            state.mount = Mount::open(store, &state.core, self.now, |blob| read(blob, store));
            if self.rng.u8(..4) == 0 {
                let open = |change: &mut crate::write::Change| {
                    state.mount.open_file(change, IDLE_FILE, Tag::default(), 1)
                };
                let file = state.core.change(self.now, open);
                self.schedule(POLL, node, Event::Fork(file));
            }
            (self.style.ranks > 1).then(|| self.schedule(POLL, node, Event::Watch));
            self.pump(node)?;
        }
        self.step = self.resume();
        self.phase = Phase::Running;
        Ok(self.span(0..8000))
    }

    /// The step after which training goes on.
    fn resume(&self) -> u32 {
        let state = &self.nodes[self.job[0]];
        let tag = |path: &str| Some(&state.mount.entries.get(path)?.closed.as_ref()?.0);
        let pointed = [crate::write::simulation::trainer::POINTER, crate::write::simulation::trainer::LINK]
            .into_iter()
            .find_map(tag)
            .map(|it| &it.target);
        let save_of = |step: u32| {
            let dir = self.style.dir(step);
            let last = if self.style.has_marker { MARKER } else { SHARDS[2] };
            let is_offered =
                state.hidden().all(|it| *it != dir) && pointed.is_none_or(|pointed| *pointed == dir);
            tag(&format!("{dir}/{last}")).filter(|_| is_offered).map(|tag| (tag.save, step))
        };
        (1..=self.step).filter_map(save_of).max().map_or(0, |(_, step)| step)
    }

    fn next_save(&mut self) -> Duration {
        if self.saves_left == 0 {
            self.phase = Phase::Draining;
            return POLL;
        }
        (self.saves_left, self.step, self.save) = (self.saves_left - 1, self.step + 1, self.save + 1);
        if self.saves_left == 0 {
            (self.faults_left, self.weather.refusals, self.weather.lost_answers) = (0, 0, 0);
            self.weather.refused.take_if(|(save, _)| *save == self.save);
        }
        self.script = self.style.save(self.step, self.save, &mut self.rng).into();
        if self.rng.u8(..4) == 0 {
            self.script.push_back((0, Call::Sync));
        }
        let training = if self.rng.bool() { self.span(0..1000) } else { self.span(0..6000) };
        self.script.push_back((0, Call::Pause(training)));
        Duration::ZERO
    }

    /// Makes the job's next call, or waits as that call would. Returns the time until the one after.
    pub(super) fn call(&mut self) -> Checked<Duration> {
        let Some((rank, call)) = self.script.front().cloned() else { return Ok(self.next_save()) };
        let (node, now) = (self.job[rank], self.now);
        if self.job.iter().any(|&node| self.nodes[node].core.is_revoked()) {
            self.stop_job();
            self.job.clone().into_iter().for_each(|node| self.nodes[node].kill());
            self.phase = Phase::Down(now, false);
            return Ok(POLL);
        }
        let is_frozen = self.nodes[node].frozen_until > Some(now);
        if let Some(pause) = if is_frozen { Some(POLL) } else { self.wait_before(node, &call) } {
            // A save that stalls for this long is taken to be over, and mirrored as far as it has got.
            if let Some(dir) =
                self.saving.as_ref().filter(|_| self.style.ranks > 1 && now > self.called + LONGEST_STALL)
            {
                self.promises.tear(dir, self.save - 1);
            }
            if !is_frozen {
                self.pump(node)?;
            }
            return Ok(pause);
        }
        self.script.pop_front();
        self.called = now;
        if !matches!(call, Call::Pause(_)) {
            self.trace(node, format_args!("calls {call:?}"));
        }
        let Node { core, mount, .. } = &mut self.nodes[node];
        match call {
            Call::Pause(pause) => return Ok(pause),
            Call::Begin(dir) => {
                // Ranks that save again in the middle of a swap must all get that far before the marker returns.
                let is_behind = self.job.iter().any(|&node| self.nodes[node].core.plan().len() > 0);
                self.promises.overtake(is_behind && self.style.ranks > 1);
                self.saving = Some(dir);
            }
            Call::End => self.saving = None,
            Call::Sync => self.phase = Phase::Syncing(core.hurry(now)),
            Call::Mkdir(path) => {
                core.change(now, |change| mount.make(change, &path, Kind::Dir, Tag::default()))
            }
            Call::Symlink(path, tag) => {
                core.change(now, |change| mount.make(change, &path, Kind::Symlink, tag))
            }
            Call::Open(path, tag, is_large) => {
                core.change(now, |change| {
                    mount.open_file(change, &path, tag, if is_large { LARGE } else { 2 })
                });
            }
            Call::Close(path) => {
                let file = mount.entries[&path].draft.as_ref().unwrap().0;
                core.change(now, |change| change.flush(file));
                let lag = if self.rng.bool() { Duration::ZERO } else { self.span(0..60) };
                self.schedule(lag, node, Event::Release(file));
            }
            Call::Rename(from, to) => {
                core.change(now, |change| mount.rename(change, &from, &to));
                // A mount shows what a writer that came back is adding, and its program may move that.
                let is_whole =
                    SHARDS.iter().all(|shard| mount.entries.contains_key(&format!("{to}/{shard}")));
                if !is_whole && node > 0 && !from.starts_with("tmp-") && !from.contains('/') {
                    self.promises.tear(&to, self.save - 1);
                }
                self.promises.rename(&from, &to);
            }
            Call::Remove(top) => {
                for path in mount.below(core.rules(), &top) {
                    core.change(now, |change| mount.remove(change, &path));
                }
            }
        }
        self.pump(node)?;
        Ok(Duration::from_micros(100))
    }

    /// How long `fs` would keep this call waiting, if at all.
    fn wait_before(&mut self, node: usize, call: &Call) -> Option<Duration> {
        let (now, state) = (self.now, &self.nodes[node]);

        let is_shared = self.style.ranks > 1;
        let (Call::Begin(path)
        | Call::Mkdir(path)
        | Call::Open(path, ..)
        | Call::Close(path)
        | Call::Remove(path)) = call
        else {
            return None;
        };
        let is_announced = |node: &Node| {
            let note = self.store.notes.get(&node.note_key()).filter(|_| node.core.lease().allows_steps(now));
            note.is_some_and(|(_, note)| note.files.iter().any(|it| it.path == *path))
        };
        let others_owe = |top: &str| {
            let mut others =
                self.job.iter().filter(|&&other| other != node).map(|&other| &self.nodes[other].core);
            others.any(|core| {
                core.plan().ops().any(|op| {
                    op.is_put()
                        && is_within(op.path(), top)
                        && op.failure().is_none()
                        && !core.plan().is_stalled(op)
                })
            })
        };
        let must_wait = match call {
            Call::Open(..) => state.mount.entries.get(path).is_some_and(|entry| entry.draft.is_some()),
            Call::Close(_) => is_shared && !is_announced(state),
            Call::Remove(_) => is_shared && others_owe(path),
            _ => false,
        };
        if must_wait || is_shared && !state.is_reachable(now) {
            return Some(POLL / 5);
        }
        let hidden = state.hidden().find(|dir| is_within(path, dir)).cloned();
        if let Some(dir) = hidden {
            return self.take_over(node, &dir);
        }
        let state = &mut self.nodes[node];
        if state.is_reachable(now) && (is_shared || matches!(call, Call::Begin(_))) {
            state.mount.refresh(&self.store, &state.core, now);
        }
        None
    }

    /// As `Incomplete::claim`. The remains are removed where the real mount would rename them.
    fn take_over(&mut self, node: usize, dir: &str) -> Option<Duration> {
        let (now, state) = (self.now, &mut self.nodes[node]);
        state.core.take_over(dir, now);
        // If its writer came back to finish it, the program now takes away what may be the only checkpoint.
        self.promises.tear(dir, self.save - 1);
        if !state.core.lease().listed().contains_key(dir) || !state.is_reachable(now) {
            return Some(POLL);
        }
        state.claims.insert(dir.to_owned(), false);
        let pause = self.succeed(node).quiet_at.unwrap_or(now).saturating_duration_since(now);
        if self.style.ranks == 1 {
            self.script.push_front((0, Call::Remove(dir.to_owned())));
        }
        self.script.push_front((0, Call::Begin(self.saving.clone().unwrap_or(dir.to_owned()))));
        Some(pause)
    }

    pub(super) fn sync(&mut self, through: Seq) -> Checked<Duration> {
        let (node, now) = (self.job[0], self.now);
        let state = &mut self.nodes[node];
        if state.frozen_until > Some(now) {
            return Ok(POLL);
        }
        state.core.force("", through, now);
        let is_owed =
            state.core.plan().len() > 0 || state.core.drafts().oldest_hold().is_some_and(|it| it <= through);
        if !is_owed && state.core.conclude(true, now) {
            self.phase = Phase::Running;
            if !state.has_given_up && self.style.ranks == 1 {
                self.promises.is_delivered(&self.nodes[node], &self.store, self.nodes.len() == 1)?;
            }
        } else if state.core.plan().len() > 0 && state.is_idle() {
            self.phase = Phase::Running;
        }
        self.pump(node)?;
        Ok(POLL / 2)
    }
}
