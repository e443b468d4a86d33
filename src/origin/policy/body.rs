//! The bytes of one range: paced, resumed when they are cut, and asked for again when they are stuck.

use std::ops::Range;

use async_trait::async_trait;
use bytes::{Buf, Bytes};
use futures_util::stream::{BoxStream, Stream, StreamExt};
use tokio::time::{Instant, sleep};

use super::call::{Call, Fault, Service};
use super::gate::{Slot, Ticket};
use super::link::Link;
use super::urgency::Urgency;
use crate::origin::{Result, StoreError, figures};

/// Sizes come from the store or a manifest and may be wrong, so no more than this is allocated before the bytes
/// arrive.
const MOST_PREALLOCATED: u64 = 64 << 20;
const PIECE_BYTES: u64 = 256 << 10;

/// The body of one reply.
pub trait Chunks: Send + 'static {
    /// Returns 0 at the end. Cancel-safe. An error says why the connection broke.
    fn read(&mut self, into: &mut [u8]) -> impl Future<Output = std::result::Result<usize, String>> + Send;
    /// All that was asked for has been read. Returns false if the body is known to go on.
    fn finish(self) -> bool;
}

/// A body that arrives in buffers of its own.
pub struct Pieces {
    stream: BoxStream<'static, std::result::Result<Bytes, String>>,
    /// What is left of the last one.
    piece: Bytes,
}

impl Pieces {
    pub fn new(stream: impl Stream<Item = std::result::Result<Bytes, String>> + Send + 'static) -> Self {
        Self { stream: stream.boxed(), piece: Bytes::new() }
    }
}

impl Chunks for Pieces {
    async fn read(&mut self, into: &mut [u8]) -> std::result::Result<usize, String> {
        while self.piece.is_empty() {
            let Some(next) = self.stream.next().await.transpose()? else { return Ok(0) };
            figures::READ_BYTES.add(next.len() as u64);
            self.piece = next;
        }
        let count = self.piece.len().min(into.len());
        self.piece.copy_to_slice(&mut into[..count]);
        Ok(count)
    }

    fn finish(self) -> bool {
        self.piece.is_empty()
    }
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

/// Is shown all that a buffer holds so far, each time that grows.
type Note<'a> = &'a mut (dyn for<'b> FnMut(&'b [u8]) + Send);

#[async_trait]
trait Flow: Send {
    async fn fill(&mut self, into: &mut [u8], note: Note<'_>) -> Result<()>;
    fn left_bytes(&self) -> u64;
}

#[async_trait]
impl Flow for Bytes {
    async fn fill(&mut self, into: &mut [u8], note: Note<'_>) -> Result<()> {
        let short = |_| StoreError::BadReply { action: "GET".into(), problem: "it ended early".into() };
        self.try_copy_to_slice(into).map(|()| note(into)).map_err(short)
    }

    fn left_bytes(&self) -> u64 {
        self.len() as u64
    }
}

impl Body {
    pub(in crate::origin) fn of(bytes: Bytes) -> Self {
        Self(Box::new(bytes))
    }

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

    /// Fills `into` with the next bytes of the range.
    pub async fn fill(&mut self, into: &mut [u8]) -> Result<()> {
        self.fill_noting(into, &mut |_| {}).await
    }

    pub async fn fill_noting(&mut self, into: &mut [u8], note: Note<'_>) -> Result<()> {
        self.0.fill(into, note).await
    }

    /// The next bytes; `None` only after the whole range.
    pub async fn next(&mut self) -> Result<Option<Bytes>> {
        let mut piece = vec![0; self.0.left_bytes().min(PIECE_BYTES) as usize];
        self.fill(&mut piece).await?;
        Ok((!piece.is_empty()).then(|| piece.into()))
    }

    /// All that is left, in one buffer.
    pub async fn collect(mut self) -> Result<Bytes> {
        let mut bytes = Vec::new();
        while let step @ 1.. = self.0.left_bytes().min(MOST_PREALLOCATED) as usize {
            let start = bytes.len();
            bytes.resize(start + step, 0);
            self.fill(&mut bytes[start..]).await?;
        }
        Ok(bytes.into())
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
    async fn fill(&mut self, into: &mut [u8], note: Note<'_>) -> Result<()> {
        if into.len() as u64 > self.left_bytes() {
            return Err(self.bad_reply("it ended early"));
        }
        let mut filled = 0;
        while filled < into.len() {
            let most = self.pay().await.min((into.len() - filled) as u64) as usize;
            let Some(reply) = &mut self.reply else {
                Box::pin(self.open()).await?;
                continue;
            };
            // Time that the caller spent between reads doesn't count as a stall of the store.
            self.call.progress.touch();
            let call = &self.call;
            let outcome = tokio::select! {
                biased;
                count = reply.chunks.read(&mut into[filled..filled + most]) => count.map_err(Fault::Broken),
                () = async { sleep(call.stall_limit()).await } => Err(Fault::Stalled),
                () = call.link().stuck(true) => {
                    figures::HEDGES.add(1);
                    self.reply = None;
                    continue;
                }
            };
            let fault = match outcome {
                Ok(0) => Fault::Broken("the body ended early".into()),
                Ok(count) => {
                    filled += count;
                    note(&into[..filled]);
                    self.advance(count as u64)?;
                    continue;
                }
                Err(fault) => fault,
            };
            self.reply = None;
            Box::pin(self.call.back_off(fault, &())).await?;
        }
        Ok(())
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

    fn advance(&mut self, bytes: u64) -> Result<()> {
        self.left.start += bytes;
        self.call.advanced();
        let Some(Reply { chunks, began, slot }) = self.reply.take_if(|_| self.left.is_empty()) else {
            return Ok(());
        };
        drop(slot);
        self.call.link().stragglers.iter().for_each(|stragglers| stragglers.finished(began));
        if chunks.finish() { Ok(()) } else { Err(self.bad_reply("the body is longer than its range")) }
    }

    fn bad_reply(&self, problem: &str) -> StoreError {
        StoreError::BadReply { action: self.call.action(), problem: problem.into() }
    }

    /// Charges `read_limit` before receiving, and the first time before the request, since bytes in the kernel's
    /// buffer have already crossed the link. Returns how much may be received.
    async fn pay(&mut self) -> u64 {
        let Some(pacer) = self.call.link().read_pacer() else { return self.left_bytes() };
        if self.paid_until <= self.left.start {
            let until = self.left.start.saturating_add(pacer.quantum()).min(self.left.end);
            Box::pin(pacer.take(until - self.paid_until, &self.call.urgency, self.call.ticket)).await;
            self.paid_until = until;
        }
        self.paid_until - self.left.start
    }
}
