//! The task that starts the steps and lease requests that the core decides on, and reports their outcomes to it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::task::JoinSet;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::aside::Aside;
use super::books::{Books, vital_task};
use super::core::World;
use super::lease::{BEAT, Peers, Renewer};
use super::plan::{Outcome, Step};
use super::siblings::Siblings;
use super::upload::Uploader;

/// The least time between two decisions. Each looks at every waiting change, so a storm of closes must not cause one
/// each.
const PASS_PAUSE: Duration = Duration::from_millis(1);
const IDLE: Duration = Duration::from_secs(3600);
const SIBLINGS_PAUSE: Duration = Duration::from_millis(100);
/// How long the end of a mount waits for a store that doesn't answer, for each thing that it tidies up.
pub const LAST_REQUESTS: Duration = Duration::from_secs(4);

pub struct Dispatcher {
    pub books: Arc<Books>,
    pub uploader: Arc<Uploader>,
    pub renewer: Arc<Renewer>,
    pub peers: Arc<Peers>,
    pub siblings: Arc<Siblings>,
    pub aside: Arc<Aside>,
}

impl Dispatcher {
    pub async fn run(self, stop: CancellationToken) {
        let (mut steps, mut errands, mut waits) = (JoinSet::new(), JoinSet::new(), JoinSet::new());
        let (mut world, mut finished) = (World::default(), Vec::new());
        let (mut readings, mut asked_siblings, mut asked_peers) = (0, None, Instant::now());
        loop {
            if self.books.rules().has_peers {
                self.peers.update(&mut world, &mut readings);
            }
            // Held commits go on when a lost node returns, or its note is cleared.
            if !world.others.broken.is_empty() && asked_peers.elapsed() >= BEAT && waits.is_empty() {
                let peers = self.peers.clone();
                waits.spawn(async move { drop(peers.read().await) });
                asked_peers = Instant::now();
            }
            let is_due = |at: Instant| {
                at.elapsed() >= SIBLINGS_PAUSE && self.books.read(|it| it.plan().has_deletes_due())
            };
            if asked_siblings.is_none_or(is_due) {
                (asked_siblings, world.elsewhere) =
                    (Some(Instant::now()), self.siblings.owed_beside(&self.books));
            }

            // One lock covers both, so that a waiting `sync` never sees an idle moment between one step's end and the
            // next's start.
            let (decision, errand, _done) = self.books.edit_in_memory(|core| {
                let now = Instant::now();
                let done: Vec<_> = finished
                    .drain(..)
                    .filter_map(|(step, outcome): (Step, _)| core.finish(&step, outcome, now))
                    .collect();
                self.aside.stored(&done);
                let (decision, errand) = core.decide(now, &world);
                errand.iter().for_each(|errand| self.renewer.composed(errand));
                self.uploader.drop_staged(Some(core));
                (decision, errand, done)
            });
            self.books.flushed().await;
            drop(_done);
            for step in decision.steps {
                let uploader = self.uploader.clone();
                steps.spawn(vital_task(async move { (uploader.run(&step).await, step) }));
            }
            if let Some(errand) = errand {
                let renewer = self.renewer.clone();
                errands.spawn(vital_task(async move { drop(renewer.run(errand).await) }));
            }
            if let Some((number, gate)) = decision.gate {
                let renewer = self.renewer.clone();
                waits.spawn(vital_task(async move { renewer.pass(number, &gate).await }));
            }
            self.books.progressed();

            tokio::time::sleep(PASS_PAUSE).await;
            let wake_at = decision
                .wake_at
                .unwrap_or(Instant::now() + if world.others.broken.is_empty() { IDLE } else { BEAT });
            let turn = |(outcome, step): (Outcome, Step)| (step, outcome);
            tokio::select! {
                () = stop.cancelled() => break,
                Some(step) = steps.join_next() => finished.extend(step.map(turn)),
                Some(_) = errands.join_next() => {}
                Some(_) = waits.join_next() => {}
                () = self.books.work() => {}
                () = tokio::time::sleep_until(wake_at.into()) => {}
            }
            finished.extend(std::iter::from_fn(|| steps.try_join_next()).flatten().map(turn));
        }
        waits.shutdown().await;
        self.wind_down(steps, errands).await;
    }

    /// Cancelled uploads abort their multipart uploads. If the store doesn't answer, the journal remembers.
    async fn wind_down(&self, mut steps: JoinSet<(Outcome, Step)>, errands: JoinSet<()>) {
        self.books.read(|core| core.plan().cancel_all());
        let book = async {
            while let Some(Ok((outcome, step))) = steps.join_next().await {
                drop(self.books.edit_quietly(|core| core.finish(&step, outcome, Instant::now())));
            }
        };
        _ = timeout(LAST_REQUESTS, book).await;
        steps.shutdown().await;
        self.uploader.drop_staged(None);
        _ = self.aside.collect(&self.books).await;
        _ = tokio::join!(
            timeout(LAST_REQUESTS, self.uploader.abort_strays()),
            timeout(LAST_REQUESTS, self.release(errands))
        );
    }

    /// A lease that is still needed stays, so that what is half stored will be hidden.
    async fn release(&self, errands: JoinSet<()>) {
        errands.join_all().await;
        loop {
            let now = Instant::now();
            let errand = self.books.edit_quietly(|core| {
                let is_over = core.conclude(true, now) || core.needs_lease();
                (!is_over).then(|| core.errand(now))
            });
            match errand {
                None => return,
                Some(None) => tokio::time::sleep(BEAT / 10).await,
                Some(Some(errand)) => drop(self.renewer.run(errand).await),
            }
        }
    }
}
