//! The bytes of one range: paced, resumed when they are cut, and asked for again when they are stuck.

use std::ops::Range;

use async_trait::async_trait;
use bytes::{Bytes, BytesMut};
use tokio::time::{Instant, sleep};

use super::call::{Call, Fault, Service};
use super::gate::{Slot, Ticket};
use super::link::Link;
use super::urgency::Urgency;
use crate::origin::{Result, StoreError, figures};

/// Sizes come from the store or a manifest, so no more than this is allocated on their word.
const MOST_PREALLOCATED: u64 = 64 << 20;

/// The body of one reply.
pub trait Chunks: Send + 'static {
    /// Cancel-safe. An error says why the connection broke.
    fn next(&mut self) -> impl Future<Output = std::result::Result<Option<Bytes>, String>> + Send;
}

/// A reply that has passed its checks.
pub struct Reply<C> {
    pub chunks: C,
    pub began: Instant,
    pub slot: Slot,
}

/// One version of one object, as an origin asks for its ranges.
pub trait Ranges: Send + 'static {
    type Service: Service;
    type Chunks: Chunks;

    fn open(
        &mut self,
        call: &mut Call<Self::Service>,
        range: Range<u64>,
    ) -> impl Future<Output = Result<Reply<Self::Chunks>>> + Send;
}

/// Runs `send`, and once more beside it if that is stuck. Also returns when the one that answered began.
pub async fn hedged<T, E, F: Future<Output = std::result::Result<T, E>>>(
    link: &Link,
    (urgency, ticket): (&Urgency, Ticket),
    send: impl Fn() -> F,
) -> std::result::Result<(T, Instant), E> {
    let timed = || async {
        let began = Instant::now();
        let answer = send().await?;
        link.stragglers.iter().for_each(|stragglers| stragglers.answered(began.elapsed()));
        Ok((answer, began))
    };
    let second = async {
        link.stuck(false).await;
        let _slot = urgency.enter(&link.requests, ticket).await;
        figures::HEDGES.add(1);
        figures::GETS.add(1);
        Box::pin(timed()).await
    };
    tokio::select! {
        biased;
        outcome = timed() => outcome,
        Ok(answer) = second => Ok(answer),
    }
}

/// The bytes of one range, in order. It holds a request slot until it is read to its end or dropped.
pub struct Body(Box<dyn Flow>);

#[async_trait]
trait Flow: Send {
    async fn next(&mut self) -> Result<Option<Bytes>>;
    fn left_bytes(&self) -> u64;
}

impl Body {
    /// Returns once the first reply has passed its checks.
    pub(in crate::origin) async fn open<R: Ranges>(
        ranges: R,
        call: Call<R::Service>,
        range: Range<u64>,
    ) -> Result<Self> {
        let mut flow = Box::new(Resuming { ranges, call, paid_until: range.start, left: range, reply: None });
        if !flow.left.is_empty() {
            flow.pay().await;
            flow.open().await?;
        }
        Ok(Self(flow))
    }

    /// The next bytes; `None` only after the whole range.
    pub async fn next(&mut self) -> Result<Option<Bytes>> {
        self.0.next().await
    }

    /// All that is left, in one buffer.
    pub async fn collect(mut self) -> Result<Bytes> {
        // Copied even from one chunk, which would keep the connection's whole buffer alive.
        let mut bytes = BytesMut::with_capacity(self.0.left_bytes().min(MOST_PREALLOCATED) as usize);
        while let Some(chunk) = self.next().await? {
            bytes.extend_from_slice(&chunk);
        }
        Ok(bytes.freeze())
    }
}

struct Resuming<R: Ranges> {
    ranges: R,
    call: Call<R::Service>,
    left: Range<u64>,
    /// The offset up to which `read_limit` has been charged.
    paid_until: u64,
    reply: Option<Reply<R::Chunks>>,
}

#[async_trait]
impl<R: Ranges> Flow for Resuming<R> {
    async fn next(&mut self) -> Result<Option<Bytes>> {
        while !self.left.is_empty() {
            self.pay().await;
            let Some(reply) = &mut self.reply else {
                Box::pin(self.open()).await?;
                continue;
            };
            // The time that the caller took isn't the store's.
            self.call.progress.touch();
            let outcome = tokio::select! {
                biased;
                chunk = reply.chunks.next() => chunk.map_err(Fault::Broken),
                () = sleep(self.call.stall_limit()) => Err(Fault::Stalled),
                () = self.call.link().stuck(true) => {
                    figures::HEDGES.add(1);
                    self.reply = None;
                    continue;
                }
            };
            let fault = match outcome {
                Ok(Some(chunk)) if chunk.is_empty() => continue,
                Ok(Some(chunk)) if chunk.len() as u64 <= self.left_bytes() => {
                    self.advance(chunk.len() as u64);
                    return Ok(Some(chunk));
                }
                Ok(Some(_)) => Fault::Fatal(StoreError::BadReply {
                    action: self.call.action(),
                    problem: "the body is longer than its range".into(),
                }),
                Ok(None) => Fault::Broken("the body ended early".into()),
                Err(fault) => fault,
            };
            self.reply = None;
            self.call.back_off(fault, &()).await?;
        }
        Ok(None)
    }

    fn left_bytes(&self) -> u64 {
        self.left.end.saturating_sub(self.left.start)
    }
}

impl<R: Ranges> Resuming<R> {
    async fn open(&mut self) -> Result<()> {
        self.reply = Some(self.ranges.open(&mut self.call, self.left.clone()).await?);
        Ok(())
    }

    fn advance(&mut self, bytes: u64) {
        self.left.start += bytes;
        self.call.advanced();
        if self.left.is_empty()
            && let Some(Reply { began, slot, .. }) = self.reply.take()
        {
            drop(slot);
            self.call.link().stragglers.iter().for_each(|stragglers| stragglers.finished(began));
        }
    }

    /// Pays ahead of receiving, the first time before the request: what the kernel has buffered has
    /// crossed the link already.
    async fn pay(&mut self) {
        let Some(pacer) = &self.call.link().read_pacer else { return };
        if self.paid_until <= self.left.start {
            let until = self.left.start.saturating_add(pacer.quantum()).min(self.left.end);
            pacer.take(until - self.paid_until, &self.call.urgency, self.call.ticket).await;
            self.paid_until = until;
        }
    }
}
