//! Time, the job and its faults.
//!
//! A job saves a few times. One fault may strike it, after which it goes on, starts again on the same spools,
//! or is succeeded on other nodes. Then the weather clears, it saves once more, and that must be committed.

mod faults;
mod job;

use std::collections::{BTreeMap, VecDeque};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use fastrand::Rng;

use super::link::Answer;
use super::node::Node;
use super::promises::{Checked, Promises, require};
use super::store::Store;
use super::trainer::{Call, MARKER, SHARDS, Style};
use crate::config::{MountPlan, Settings};
use crate::write::core::Errand;
use crate::write::lease::Wait;
use crate::write::op::{Op, Seq};
use crate::write::plan::{Outcome, Step};
use crate::write::rules::Rules;

const POLL: Duration = Duration::from_millis(250);
const MOST_NODES: usize = 4;
/// Far more than all uploads, retries and silences of a run take together.
const LONGEST_RUN: Duration = Duration::from_secs(900);
const LONGEST_STALL: Duration = Duration::from_secs(3);
/// A file that stays open for good, and that every fork flushes.
const IDLE_FILE: &str = "trace.bin";

/// The default options, for one writer and for many.
static RULES: LazyLock<[Rules; 2]> = LazyLock::new(|| {
    ["rw", "rw,writers=many"].map(|options| {
        let plan = MountPlan::new(Some("s3://bucket"), &[], &Settings::parse(options).unwrap()).unwrap();
        Rules::new("", &plan.mounts[0].options)
    })
});

/// What the model does wrong on purpose, to show that the checks can fail.
#[derive(Clone, Copy, PartialEq)]
pub enum Sabotage {
    None,
    /// Conditions always hold, and no request is stopped.
    NoFence,
    /// The bytes are sent only when the object is to appear.
    NoStaging,
}

pub struct Weather {
    pub latency_ms: u64,
    pub upload_ms: u64,
    /// Each in a hundred requests.
    pub refusals: u8,
    pub lost_answers: u8,
    /// This file of this save is refused for good.
    pub refused: Option<(u32, &'static str)>,
}

pub enum Event {
    Wake,
    Arrive(Step, Instant),
    Return(Step, Outcome),
    ErrandArrives(Errand, String),
    ErrandReturns(Answer),
    /// The predecessors have had their time to stop.
    Succeeded,
    Release(u64),
    Fork(u64),
    /// Reads the other nodes' notes.
    Watch,
    /// These two are the world's, not a node's.
    Train,
    Fault,
}

/// What the job is doing between its calls.
enum Phase {
    Running,
    /// Waits for `sync` of the changes up to here.
    Syncing(Seq),
    /// Waits until this time, and then starts again on the same spools, or on other nodes.
    Down(Instant, bool),
    /// New nodes are finding out who is lost.
    Mounting,
    Draining,
}

#[derive(Debug, PartialEq)]
pub struct Summary {
    pub changes: u64,
    history: u64,
}

/// The node, its life, the event, and whether that has waited.
type Scheduled = (usize, u32, Box<Event>, bool);

pub struct World {
    pub now: Instant,
    pub rng: Rng,
    pub store: Store,
    pub nodes: Vec<Node>,
    pub weather: Weather,
    pub promises: Promises,
    pub sabotage: Sabotage,
    began: Instant,
    events: BTreeMap<(Instant, u64), Scheduled>,
    scheduled: u64,
    is_traced: bool,
    history: DefaultHasher,
    style: Style,
    /// The nodes of the job, by rank.
    job: Vec<usize>,
    phase: Phase,
    script: VecDeque<(usize, Call)>,
    /// The directory of the save that is under way.
    saving: Option<String>,
    /// When the last call began.
    called: Instant,
    /// The step and the number of the last save that was begun, and how many are left.
    step: u32,
    save: u32,
    saves_left: u32,
    faults_left: u32,
    /// Whether the last save has been made a second time.
    has_repeated: bool,
    /// Since when each node's oldest hold has been the same.
    holds: BTreeMap<usize, (Seq, Instant)>,
}

impl World {
    pub fn new(seed: u64, sabotage: Sabotage, is_traced: bool) -> Self {
        let (mut rng, now) = (Rng::with_seed(seed), Instant::now());
        let (style, saves) = (Style::draw(&mut rng), rng.u32(3..7));
        let names = [SHARDS[0], SHARDS[1], SHARDS[2], MARKER];
        let weather = Weather {
            latency_ms: [3, 30, 120][rng.usize(..3)],
            upload_ms: [100, 2000, 12_000][rng.usize(..3)],
            refusals: [0, 0, 0, 4][rng.usize(..4)],
            lost_answers: [0, 0, 0, 4][rng.usize(..4)],
            refused: (rng.u8(..5) == 0).then(|| (rng.u32(1..saves), names[rng.usize(..4)])),
        };
        let mut world = Self {
            faults_left: [0, 1, 1, 2][rng.usize(..4)],
            now,
            rng,
            store: Store::default(),
            nodes: Vec::new(),
            weather,
            promises: Promises::new(style),
            sabotage,
            began: now,
            events: BTreeMap::new(),
            scheduled: 0,
            is_traced,
            history: DefaultHasher::new(),
            style,
            job: Vec::new(),
            phase: Phase::Mounting,
            script: VecDeque::new(),
            saving: None,
            called: now,
            step: 0,
            save: 0,
            saves_left: saves,
            has_repeated: false,
            holds: BTreeMap::new(),
        };
        world.trace(0, format_args!("{style:?}, refusing {:?}", world.weather.refused));
        world.add_nodes();
        world
    }

    pub fn trace(&self, node: usize, what: std::fmt::Arguments) {
        if self.is_traced {
            println!("{:8.3} node {node} {what}", (self.now - self.began).as_secs_f64());
        }
    }

    pub fn chance(&mut self, in_a_hundred: u8) -> bool {
        in_a_hundred > 0 && self.rng.u8(..100) < in_a_hundred
    }

    fn span(&mut self, milliseconds: std::ops::Range<u64>) -> Duration {
        Duration::from_millis(self.rng.u64(milliseconds))
    }

    pub fn schedule(&mut self, delay: Duration, node: usize, event: Event) {
        self.scheduled += 1;
        self.events.insert(
            (self.now + delay, self.scheduled),
            (node, self.nodes[node].life, Box::new(event), false),
        );
    }

    fn add_nodes(&mut self) {
        self.job = (self.nodes.len()..self.nodes.len() + self.style.ranks).collect();
        let rules = &RULES[usize::from(self.style.ranks > 1)];
        self.nodes.extend(self.job.iter().map(|&number| Node::new(number, rules.clone())));
    }

    pub fn run(mut self) -> Checked<Summary> {
        self.play().inspect_err(|_| self.trace_debts())
    }

    fn play(&mut self) -> Checked<Summary> {
        self.schedule(Duration::ZERO, 0, Event::Train);
        let first_fault = self.span(0..2500 * u64::from(self.saves_left));
        self.schedule(first_fault, 0, Event::Fault);
        while let Some(((at, _), (node, life, event, has_waited))) = self.events.pop_first() {
            self.now = at;
            require(at < self.began + LONGEST_RUN, 5, || "the run never ends".into())?;
            let version = self.store.version;
            let is_away = |&node: &usize| !self.nodes[node].is_reachable(at);
            self.promises.begin_step(self.style.ranks > 1 && self.job.iter().any(is_away));
            match *event {
                Event::Train => self.train()?,
                Event::Fault => self.strike()?,
                _ if life != self.nodes[node].life => {}
                _ => match self.nodes[node].frozen_until.filter(|&until| until > at) {
                    Some(until) => {
                        self.scheduled += 1;
                        self.events.insert((until, self.scheduled), (node, life, event, true));
                    }
                    None => self.happen(node, *event, has_waited)?,
                },
            }
            if self.store.version != version {
                (at - self.began, self.store.objects.len()).hash(&mut self.history);
                self.promises.after_change(&self.store, at)?;
            }
        }
        self.store.objects.hash(&mut self.history);
        Ok(Summary { changes: self.store.version, history: self.history.finish() })
    }

    fn trace_debts(&self) {
        for (node, Node { core, .. }) in self.nodes.iter().enumerate() {
            self.trace(node, format_args!("has cuts at {:?}", core.plan().cuts()));
            for op @ Op { seq, key, base, progress, follows, .. } in core.plan().ops() {
                let (verb, held) = (if op.is_put() { "put" } else { "delete" }, core.plan().is_held(op));
                self.trace(
                    node,
                    format_args!(
                        "owes {seq:?}: {verb} {key}, {base:?}, {progress:?}, after {follows:?}, held: {held}"
                    ),
                );
            }
        }
    }

    fn happen(&mut self, node: usize, event: Event, has_waited: bool) -> Checked {
        let (now, state) = (self.now, &mut self.nodes[node]);
        match event {
            Event::Wake if state.wake_at.is_none_or(|at| at > now) => return Ok(()),
            Event::Arrive(step, sent) => return self.arrive(node, step, sent, has_waited),
            Event::ErrandArrives(errand, key) => {
                // The renewer gives up on a request long before the lease can be revoked.
                match has_waited {
                    true => self.schedule(Duration::ZERO, node, Event::ErrandReturns(failed(&errand))),
                    false => self.errand_arrives(node, &errand, &key),
                }
                return Ok(());
            }
            Event::Return(step, outcome) => {
                state.core.finish(&step, outcome, now);
                if state.core.plan().ops().any(|op| op.failure().is_some() && !op.is_retrying()) {
                    self.promises.lose();
                }
            }
            Event::ErrandReturns(Answer::Lease(reply)) => state.core.answer(reply, now),
            Event::ErrandReturns(Answer::Look(found)) => state.core.looked(found, now),
            Event::ErrandReturns(Answer::Succeeded(takeover)) => {
                state.core.succeeded(takeover.clone(), now);
                if let Some(takeover) = takeover {
                    self.schedule(
                        takeover.quiet_at.unwrap_or(now).saturating_duration_since(now),
                        node,
                        Event::Succeeded,
                    );
                }
            }
            Event::Succeeded => self.rely_on_succession(node),
            Event::Release(file) => {
                state.core.change(now, |change| state.mount.release(change, file));
                self.trace(node, format_args!("is told that file {file} is released"));
            }
            Event::Fork(file) => {
                state.core.change(now, |change| change.flush(file));
                let pause = self.span(100..4000);
                self.schedule(pause, node, Event::Fork(file));
            }
            Event::Watch => self.watch(node),
            _ => {}
        }
        self.pump(node)
    }

    fn watch(&mut self, node: usize) {
        let state = &mut self.nodes[node];
        if state.is_reachable(self.now) {
            state.read_notes(&self.store, self.now);
            if let Some((number, gate, wait)) = &mut state.gate
                && wait.get_or_insert_with(|| Wait::new(&state.roster)).has_passed(&state.roster, gate)
            {
                state.core.clear(*number);
                state.gate = None;
            }
        }
        self.schedule(POLL, node, Event::Watch);
    }

    /// What the dispatcher does after each event.
    fn pump(&mut self, node: usize) -> Checked {
        let (now, adopts, rewrites) = (self.now, self.rng.bool(), self.rng.u8(..) == 0);
        let state = &mut self.nodes[node];
        state.settle(adopts);
        let (decision, errand) = state.core.decide(now, &state.world);
        state.world.abandoned.clear();
        let is_busy = !state.core.given_up().is_empty();
        state.settle(adopts);
        rewrites.then(|| state.rewrite_journal());
        if let Some((_, gate)) = decision.gate.as_ref().filter(|_| self.is_traced) {
            println!("         node {node} waits until the others have {gate:?}");
        }
        state.gate = decision.gate.map(|(number, gate)| (number, gate, None)).or(state.gate.take());
        let wake_at = if is_busy { Some(now) } else { decision.wake_at };
        let wake_at = wake_at.map(|at| at.max(now + Duration::from_millis(1)));
        let (hold, pending) = (state.core.drafts().oldest_hold(), state.wake_at.filter(|&at| at > now));
        state.wake_at = pending.into_iter().chain(wake_at).min();
        if let Some(at) = state.wake_at.filter(|&at| Some(at) != pending) {
            self.schedule(at - now, node, Event::Wake);
        }
        decision.steps.into_iter().for_each(|step| self.send(node, step));
        errand.into_iter().for_each(|errand| self.send_errand(node, errand));
        let since =
            self.holds.remove(&node).filter(|(held, _)| Some(*held) == hold).map_or(now, |(_, since)| since);
        self.holds.extend(hold.map(|hold| (node, (hold, since))));
        self.promises.holds_are_bounded(now - since)
    }

    fn train(&mut self) -> Checked {
        let pause = match self.phase {
            Phase::Running => self.call()?,
            Phase::Syncing(through) => self.sync(through)?,
            Phase::Down(until, _) if self.now < until => until - self.now,
            Phase::Down(_, is_same_place) => self.start_again(is_same_place)?,
            Phase::Mounting => self.mount()?,
            Phase::Draining => match self.is_drained()? {
                true => {
                    self.events.clear();
                    return Ok(());
                }
                false => POLL,
            },
        };
        self.schedule(pause, 0, Event::Train);
        Ok(())
    }

    /// Promise 5: whatever went before, the last save is committed, and the ones that it replaces are pruned.
    fn is_drained(&mut self) -> Checked<bool> {
        let is_back = |node: &Node| !node.is_running || node.is_reachable(self.now);
        let has_holds = |node: &Node| node.core.drafts().all().any(|draft| draft.path != IDLE_FILE);
        let is_done = |node: &Node| {
            is_back(node)
                && node.is_idle()
                && (!node.is_running || node.core.plan().len() == 0 || node.core.is_revoked())
        };
        let is_committed =
            self.promises.whole(&self.store).get(&self.style.dir(self.step)) == Some(&self.save);
        let is_job_done =
            self.job.iter().all(|&node| !has_holds(&self.nodes[node]) && self.nodes[node].is_idle());
        let others_are_done =
            self.nodes[..self.job[0]].iter().all(|node| is_done(node) || is_back(node) && node.is_idle());
        if self.job.iter().any(|&node| self.nodes[node].core.is_revoked()) {
            self.phase = Phase::Running;
            self.script.push_back((0, Call::End));
            return Ok(false);
        }
        // A job that was cut off may have had to set its last save aside, for one that its predecessor finished.
        let is_beaten = self.job[0] > 0 && self.job.iter().any(|&node| self.nodes[node].has_given_up);
        if is_beaten && is_job_done && !is_committed && !std::mem::replace(&mut self.has_repeated, true) {
            (self.saves_left, self.phase) = (1, Phase::Running);
            return Ok(false);
        }
        let is_pruned =
            self.weather.refused.is_some() || self.job.iter().all(|&node| is_done(&self.nodes[node]));
        if !(is_committed && is_job_done && others_are_done && is_pruned) {
            return Ok(false);
        }
        let first = &self.nodes[self.job[0]];
        if first.core.plan().len() == 0 && !first.has_given_up && self.style.ranks == 1 {
            self.promises.is_delivered(first, &self.store, self.nodes.len() == 1)?;
        }
        Ok(true)
    }
}

fn failed(errand: &Errand) -> Answer {
    match errand {
        Errand::Lease(_) => Answer::Lease(crate::write::lease::Reply::Failed),
        Errand::Look(_) => Answer::Look(None),
        Errand::Succeed(_) => Answer::Succeeded(None),
    }
}
