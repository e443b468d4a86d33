//! What the write side asks of a place that keeps objects, whatever its kind.

use std::any::Any;
use std::fs::File;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;

use super::{ObjectRef, Result, StoreError};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Condition {
    #[default]
    None,
    IfAbsent,
    /// An ETag without quotes.
    IfMatch(String),
}

/// Follows and steers one upload or copy. `&()` watches nothing.
pub trait Watch: Send + Sync {
    /// A multipart upload is about to be created; its id isn't known yet.
    fn multipart_starting(&self) {}
    fn multipart_started(&self, _id: &str) {}
    /// It was completed or aborted. Not called if the abort failed too.
    fn multipart_ended(&self) {}
    /// So many more bytes are in the store.
    fn sent(&self, _bytes: u64) {}
    /// A request failed and will be tried again.
    fn retrying(&self, _error: &StoreError) {}
    /// Asked once all bytes are read, before the object can appear. False cancels.
    fn may_commit(&self) -> bool {
        true
    }
    /// Whether it changes the object that the key has, whose type and metadata then stay.
    fn is_edit(&self) -> bool {
        false
    }
    /// Polled between parts and between tries.
    fn cancelled(&self) -> bool {
        false
    }
}

impl Watch for () {}

/// The bytes of a new object.
pub enum Input {
    Bytes(Bytes),
    /// So many bytes from the start of this file.
    File(Arc<File>, u64),
    /// Those of another object in the same place.
    Object(ObjectRef),
}

/// How much of the work [`Sink::stage`] must do.
#[derive(Clone, Copy, PartialEq)]
pub enum Staging {
    /// What takes one request may be left for the commit.
    IfLarge,
    /// The commit must be quick, so no bytes may be left for it.
    Always,
}

/// An object that is ready to appear, and that no reader can see.
pub struct Staged {
    pub(super) key: String,
    pub(super) body: Body,
}

impl Staged {
    /// Whether bytes have been sent for it, which dropping it would waste.
    pub fn is_sent(&self) -> bool {
        matches!(self.body, Body::Sent(_))
    }

    /// What the sink that staged it has put in [`Body::Sent`].
    pub(super) fn sent<T: Any>(&self) -> Result<&T> {
        let sent = if let Body::Sent(sent) = &self.body { sent.downcast_ref() } else { None };
        sent.ok_or_else(|| StoreError::Config(format!("{} was not staged here", self.key)))
    }
}

pub(super) enum Body {
    Unsent(Input),
    Sent(Box<dyn Any + Send + Sync>),
}

/// What must hold for a visible change to be made.
#[derive(Clone)]
pub struct Fence {
    /// A failed one gives [`StoreError::Conflict`].
    pub condition: Condition,
    /// Whether the condition is worth a request of its own where the store can't enforce it.
    pub is_strict: bool,
    /// Once this is false the change is given up, with [`StoreError::Cancelled`].
    pub is_open: Arc<dyn Fn() -> bool + Send + Sync>,
}

impl Fence {
    /// A fence that is always open, and has only the condition.
    pub fn on(condition: Condition) -> Self {
        Self { condition, is_strict: true, is_open: Arc::new(|| true) }
    }

    /// Checks the fence before each poll of `change`, so that nothing is sent after a freeze has outlasted the lease.
    pub(super) async fn guard<T>(&self, change: impl Future<Output = Result<T>>) -> Result<T> {
        let mut change = std::pin::pin!(change);
        let mut ticks = tokio::time::interval(Duration::from_millis(200));
        ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Skip);
        std::future::poll_fn(|context| {
            while ticks.poll_tick(context).is_ready() {}
            match (self.is_open)() {
                true => change.as_mut().poll(context),
                false => Poll::Ready(Err(StoreError::Cancelled)),
            }
        })
        .await
    }
}

/// Keys are whole, prefix included. An object appears whole or not at all.
#[async_trait]
pub trait Sink: Send + Sync {
    /// Fails unless a write is taken. Returns whether conditions are enforced.
    async fn probe(&self) -> Result<bool>;

    /// `watch` learns the id of any upload that this opens. Whoever never commits it must abort it.
    ///
    /// A write or delete of the key can void it: Garage then forgets it, and on AWS its commit may succeed and
    /// show nothing.
    async fn stage(&self, key: &str, input: Input, staging: Staging, watch: &dyn Watch) -> Result<Staged>;

    /// May be called again after a failure.
    async fn commit(&self, staged: &Staged, fence: &Fence, watch: &dyn Watch) -> Result<ObjectRef>;

    /// [`StoreError::Replaced`] if that version of the source is gone.
    async fn copy(&self, from: &ObjectRef, key: &str, fence: &Fence, watch: &dyn Watch) -> Result<ObjectRef>;

    /// Succeeds also when the key is absent. The fence's condition is not used.
    async fn delete(&self, key: &str, fence: &Fence) -> Result<()>;

    /// Ends an upload that was staged. Without its id, ends those of this key that hold nothing and are not
    /// `in_use`.
    async fn abort(
        &self,
        key: &str,
        id: Option<&str>,
        in_use: &(dyn for<'a> Fn(&'a str) -> bool + Sync),
    ) -> Result<()>;

    /// The key and id of each upload below `prefix` that was staged and never ended, where the store can tell.
    async fn open_uploads(&self, _prefix: &str) -> Result<Vec<(String, String)>> {
        Ok(Vec::new())
    }

    /// The same sink, but it gives up on a store that is away after this long.
    fn impatient(&self, timeout: Duration) -> Arc<dyn Sink>;

    /// Stages and commits a small object.
    async fn put(&self, key: &str, bytes: Bytes, fence: &Fence) -> Result<ObjectRef> {
        let staged = self.stage(key, Input::Bytes(bytes), Staging::IfLarge, &()).await?;
        self.commit(&staged, fence, &()).await
    }
}

/// The sink of an origin that takes no writes.
pub(super) struct ReadOnly;

fn denied<T>() -> Result<T> {
    let (action, cause) = ("a write".into(), "this kind of source is read-only".into());
    Err(StoreError::Denied { action, cause, advice: "mount it ro or overlay" })
}

#[async_trait]
impl Sink for ReadOnly {
    async fn probe(&self) -> Result<bool> {
        denied()
    }

    async fn stage(&self, _: &str, _: Input, _: Staging, _: &dyn Watch) -> Result<Staged> {
        denied()
    }

    async fn commit(&self, _: &Staged, _: &Fence, _: &dyn Watch) -> Result<ObjectRef> {
        denied()
    }

    async fn copy(&self, _: &ObjectRef, _: &str, _: &Fence, _: &dyn Watch) -> Result<ObjectRef> {
        denied()
    }

    async fn delete(&self, _: &str, _: &Fence) -> Result<()> {
        denied()
    }

    async fn abort(
        &self,
        _: &str,
        _: Option<&str>,
        _: &(dyn for<'a> Fn(&'a str) -> bool + Sync),
    ) -> Result<()> {
        denied()
    }

    fn impatient(&self, _: Duration) -> Arc<dyn Sink> {
        Arc::new(Self)
    }
}
