//! `prune`: keeping the newest whole checkpoints, and clearing what lost nodes left.
//!
//! - A checkpoint's markers leave first and arrive last, so one that is cut off halfway is never taken for whole.
//! - A lost writer is shut out before its files go, so it can't come back and put a marker over what is missing.
//! - Running it again finishes what an earlier run began.

mod archive;
mod leases;
mod plan;

use std::collections::BTreeSet;
use std::fmt;

use anyhow::{Context, ensure};
use futures_util::{StreamExt, TryStreamExt, stream};
use serde::Serialize;

use self::archive::Archive;
use self::leases::Lease;
use self::plan::{Checkpoint, Facts, Verdict, class_of};
use crate::config::{Location, Options, Size};
use crate::manifest::{self, MANIFEST_NAME, ManifestError};
use crate::origin::{self, Condition, Connected, Fence, Listed, Origin, StoreError};
use crate::path::{is_within, prefixes_above, split};
use crate::write::{Class, Rules};

const OBJECTS_AT_ONCE: usize = 16;
const MOST_POINTER_BYTES: u64 = 1 << 20;

pub struct Request {
    pub source: Location,
    pub keep: usize,
    pub to: Option<Location>,
    pub dry_run: bool,
}

/// What was done, or in a dry run would be.
#[derive(Default, Serialize)]
pub struct Pruned {
    dry_run: bool,
    checkpoints: Vec<Outcome>,
    /// The keys of lost nodes' leases, and of their open multipart uploads.
    leases: Vec<String>,
    uploads: Vec<String>,
    pub errors: Vec<String>,
}

#[derive(Serialize)]
struct Outcome {
    path: String,
    action: Action,
    reason: Verdict,
    objects: usize,
    bytes: u64,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
enum Action {
    Keep,
    Delete,
    Move,
    Failed,
}

struct Job<'a> {
    source: &'a Location,
    store: Connected,
    rules: Rules,
    archive: Option<Archive>,
    leases: Vec<Lease>,
}

pub async fn prune(request: &Request, options: &Options) -> anyhow::Result<Pruned> {
    let (source, rules) = (&request.source, Rules::new("", options));
    let store = origin::connect(source, options).await?;
    refuse_revision(&*store.origin, source).await?;
    let mut archive = None;
    if let Some(to) = &request.to {
        ensure!(to != source, "--to must be another place than {source}");
        let opened = Archive::open((&store.origin, source), to, options).await?;
        refuse_revision(&*opened.to.origin, to).await?;
        archive = Some(opened);
    }
    let mut listing = store.origin.list_all(&source.prefix).await?;
    ensure!(!listing.is_empty(), "there are no objects under {source}");
    let leases = leases::find(&store.origin, source, &listing).await?;
    if !leases.is_empty() {
        listing = store.origin.list_all(&source.prefix).await?;
    }
    let job = Job { source, store, rules, archive, leases };
    let objects = job.below_source(listing);
    let checkpoints = plan::checkpoints(&objects, &job.rules);
    let facts = job.facts(&objects, checkpoints.keys()).await?;

    let mut pruned = Pruned { dry_run: request.dry_run, ..Pruned::default() };
    for (path, reason) in plan::decide(&checkpoints, &facts, request.keep) {
        let (checkpoint, moves) =
            (&checkpoints[&path], job.archive.is_some() && reason != Verdict::Abandoned);
        let mut action = if moves { Action::Move } else { Action::Delete };
        if reason.stays() {
            action = Action::Keep;
        } else if !request.dry_run
            && let Err(error) = job.remove(&path, checkpoint, moves).await
        {
            pruned.errors.push(format!("cannot prune {source}{path}: {error:#}"));
            action = Action::Failed;
        }
        let bytes = checkpoint.objects.iter().fold(0, |sum: u64, object| sum.saturating_add(object.size));
        pruned.checkpoints.push(Outcome { path, action, reason, objects: checkpoint.objects.len(), bytes });
    }
    if let Err(error) = job.clear_remains(&facts, &checkpoints.into_keys().collect(), &mut pruned).await {
        pruned.errors.push(format!("cannot clear what lost nodes left: {error}"));
    }
    Ok(pruned)
}

async fn is_revision(origin: &dyn Origin, location: &Location) -> Result<bool, ManifestError> {
    Ok(manifest::probe(origin, location).await?.is_some_and(|(head, _)| head.is_some()))
}

async fn refuse_revision(origin: &dyn Origin, location: &Location) -> anyhow::Result<()> {
    let refusal = |at: &Location| format!("{at} is a revision, which is never changed");
    ensure!(!is_revision(origin, location).await?, refusal(location));
    for prefix in prefixes_above(&location.prefix) {
        let above = Location { prefix: prefix.into(), ..location.clone() };
        // Credentials may end at the source.
        ensure!(!is_revision(origin, &above).await.unwrap_or(false), refusal(&above));
    }
    Ok(())
}

impl Job<'_> {
    fn key(&self, path: &str) -> String {
        format!("{}{path}", self.source.prefix)
    }

    /// Makes the keys paths below the source, and leaves out what was moved to a place in it.
    fn below_source(&self, listing: Vec<Listed>) -> Vec<Listed> {
        let archive = self.archive.as_ref().map(|archive| archive.location.to_string());
        let archive = archive.as_ref().and_then(|it| it.strip_prefix(&self.source.to_string()));
        let relative =
            |it: Listed| Some(Listed { key: it.key.strip_prefix(&self.source.prefix)?.into(), ..it });
        listing
            .into_iter()
            .filter_map(relative)
            .filter(|it| archive.is_none_or(|dir| !it.key.starts_with(dir)))
            .collect()
    }

    async fn facts(
        &self,
        objects: &[Listed],
        checkpoints: impl Iterator<Item = &String>,
    ) -> anyhow::Result<Facts> {
        let (mut facts, origin) = (Facts::default(), &*self.store.origin);
        self.leases.iter().for_each(|lease| lease.add_to(&mut facts, self.source, objects, &self.rules));
        let parents: BTreeSet<_> = checkpoints.map(|dir| split(dir).0).collect();
        for object in objects {
            let (dir, name) = split(&object.key);
            if name == MANIFEST_NAME {
                let prefix = self.key(&object.key[..object.key.len() - name.len()]);
                // One that can't be read may be a revision's.
                if is_revision(origin, &Location { prefix, ..self.source.clone() }).await.unwrap_or(true) {
                    facts.revisions.insert(dir.into());
                }
            } else if class_of(&self.rules, &object.key).is_pointer()
                && object.size <= MOST_POINTER_BYTES
                && parents.iter().any(|parent| is_within(parent, dir))
                && let Some((text, _)) = origin.read_small(&self.key(&object.key), MOST_POINTER_BYTES).await?
            {
                facts.pointers.push((dir.into(), String::from_utf8_lossy(&text).into()));
            }
        }
        Ok(facts)
    }

    async fn remove(&self, dir: &str, checkpoint: &Checkpoint, moves: bool) -> anyhow::Result<()> {
        let sink = &*self.store.sink;
        for lease in self.leases.iter().filter(|it| it.holder.is_lost && it.concerns(self.source, dir)) {
            ensure!(
                lease.dismiss(sink, self.source, &[]).await?,
                "the node that was writing it has come back"
            );
        }
        // A marker deeper down vouches for less than one above it.
        let rank = |object: &Listed| match class_of(&self.rules, &object.key) {
            Class::Directory => (0, object.key.matches('/').count() as isize),
            class if class.is_commit() => (2, -(object.key.matches('/').count() as isize)),
            _ => (1, 0),
        };
        let mut objects: Vec<_> = checkpoint.objects.iter().collect();
        objects.sort_by_cached_key(|object| rank(object));
        let whole = |object: &Listed| Listed { key: self.key(&object.key), ..object.clone() }.object();
        if let Some(archive) = self.archive.as_ref().filter(|_| moves) {
            let look =
                async |&object: &&Listed| archive.has(&object.key, &whole(object)).await.map(|has| !has);
            let lacks: Vec<_> =
                stream::iter(&objects).map(look).buffered(OBJECTS_AT_ONCE).try_collect().await?;
            let missing: Vec<_> = objects.iter().zip(lacks).filter(|it| it.1).map(|it| *it.0).collect();
            for round in missing.chunk_by(|a, b| rank(a) == rank(b)) {
                let add = async |object: &Listed| archive.add(&object.key, &whole(object)).await;
                each(round, add).await.with_context(|| format!("in the copy to {}", archive.location))?;
            }
        }
        for round in objects.chunk_by(|a, b| rank(a) == rank(b)).rev() {
            each(round, async |object| {
                Ok(sink.delete(&self.key(&object.key), &Fence::on(Condition::None)).await?)
            })
            .await?;
        }
        Ok(())
    }

    /// `found` are the checkpoints that had any file.
    async fn clear_remains(
        &self,
        facts: &Facts,
        found: &BTreeSet<String>,
        pruned: &mut Pruned,
    ) -> Result<(), StoreError> {
        let removed =
            pruned.checkpoints.iter().filter(|it| matches!(it.action, Action::Delete | Action::Move));
        let is_checkpoint = |dir: &&String| self.rules.checkpoint_of(&format!("{dir}/")).is_some();
        let is_unused =
            |dir: &&String| !found.iter().chain(&facts.busy).any(|it| is_within(dir, it) || it == *dir);
        let never_stored = facts.abandoned.iter().filter(is_checkpoint).filter(is_unused);
        let gone: Vec<_> = removed.map(|it| &it.path).chain(never_stored).map(String::as_str).collect();
        let sink = &*self.store.sink;
        for lease in self.leases.iter().filter(|it| it.is_to_clear(self.source) && !it.is_spent()) {
            if pruned.dry_run || lease.dismiss(sink, self.source, &gone).await? {
                pruned.leases.push(lease.holder.key.clone());
            }
        }
        let uploads = match sink.open_uploads(&self.source.prefix).await {
            Err(error @ (StoreError::Denied { .. } | StoreError::Refused { .. })) => {
                tracing::warn!("leaving any open multipart uploads: {error}");
                Vec::new()
            }
            uploads => uploads?,
        };
        for (key, id) in
            uploads.into_iter().filter(|(key, _)| gone.iter().any(|dir| is_within(key, &self.key(dir))))
        {
            if !pruned.dry_run {
                sink.abort(&key, Some(&id), &|_| false).await?;
            }
            pruned.uploads.push(key);
        }
        Ok(())
    }
}

async fn each(objects: &[&Listed], step: impl AsyncFn(&Listed) -> anyhow::Result<()>) -> anyhow::Result<()> {
    stream::iter(objects).map(|object| step(object)).buffer_unordered(OBJECTS_AT_ONCE).try_collect().await
}

impl fmt::Display for Pruned {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        for Outcome { path, action, reason, bytes, .. } in &self.checkpoints {
            let action = match action {
                Action::Keep => "keep",
                Action::Delete => "delete",
                Action::Move => "move",
                Action::Failed => "FAILED",
            };
            writeln!(f, "{action:8}{path} ({}): {}", Size(*bytes), reason.reason())?;
        }
        self.leases.iter().try_for_each(|key| writeln!(f, "revoke  {key}: a lost node's lease"))?;
        self.uploads.iter().try_for_each(|key| writeln!(f, "abort   {key}: an open multipart upload"))?;
        if self.checkpoints.is_empty() {
            writeln!(f, "no directory here matches checkpoint_dirs")?;
        }
        f.write_str(if self.dry_run { "This was a dry run: nothing has changed." } else { "" })
    }
}
