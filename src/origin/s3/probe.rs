//! Finding out what kind of store this is.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Instant, SystemTime};

use aws_sdk_s3::Client;
use aws_sdk_s3::config::interceptors::BeforeDeserializationInterceptorContextRef;
use aws_sdk_s3::config::{ConfigBag, Intercept, RuntimeComponents};
use aws_sdk_s3::error::BoxError;
use aws_sdk_s3::primitives::{DateTime, DateTimeFormat};
use bytes::Bytes;
use parking_lot::Mutex;

use super::call::{Call, Kind};
use super::{PutOptions, Store};
use crate::origin::{Condition, HIDDEN_DIR, Origin, ServerInfo, StoreError};

fn probe_key(prefix: &str) -> String {
    format!("{prefix}{HIDDEN_DIR}/probe-{:016x}", fastrand::u64(..))
}

pub(super) fn is_probe(key: &str) -> bool {
    key.rsplit_once("/probe-").is_some_and(|(dir, _)| dir.ends_with(HIDDEN_DIR))
}

impl Store {
    /// Whether [`Condition`]s are enforced. Writes and deletes a small object in `prefix`'s hidden directory.
    pub async fn honours_conditions(&self, prefix: &str) -> Result<bool, StoreError> {
        let key = probe_key(prefix);
        self.put(&key, Bytes::from_static(b"first"), &PutOptions::default()).await?;
        let outcome = self.refuses_false_conditions(&key).await;
        self.delete_probe(&key).await;
        outcome
    }

    /// Whether a key that ends in `/` is stored as it is. AIStore drops the slash.
    pub async fn keeps_trailing_slash(&self, prefix: &str) -> Result<bool, StoreError> {
        let bare = probe_key(prefix);
        let key = format!("{bare}/");
        self.put(&key, Bytes::new(), &PutOptions::default()).await?;
        let listed = self.list_all(&bare).await;
        self.delete_probe(&key).await;
        Ok(listed?.iter().all(|listed| listed.key != bare))
    }

    /// A writer may be allowed to put but not to delete.
    async fn delete_probe(&self, key: &str) {
        if let Err(error) = self.delete(key).await {
            tracing::warn!("a probe is left in the bucket, and other deletes may fail too: {error}");
        }
    }

    async fn refuses_false_conditions(&self, key: &str) -> Result<bool, StoreError> {
        for condition in [Condition::IfAbsent, Condition::IfMatch("0".repeat(32))] {
            let options = PutOptions { condition, ..PutOptions::default() };
            match self.put(key, Bytes::from_static(b"second"), &options).await {
                Err(StoreError::Conflict { .. }) => {}
                // Some stores ignore the header, and some refuse it.
                Ok(_) | Err(StoreError::Refused { .. }) => return Ok(false),
                Err(error) => return Err(error),
            }
        }
        Ok(true)
    }

    /// Answers even when the credentials are refused.
    pub(super) async fn head_bucket(&self) -> Result<ServerInfo, StoreError> {
        let seen = &Arc::new(Mutex::new(None));
        let ask = |client: Client| async move {
            let observer = Observer { sent: Instant::now(), seen: seen.clone() };
            Ok(client.head_bucket().bucket(self.bucket()).customize().interceptor(observer).send().await?)
        };
        let mut call = Call::new(self, Kind::Head, "");
        let outcome = call.run(&(), ask).await;
        let info = seen.lock().take();
        match (info, outcome) {
            (Some(info), _) => {
                Ok(ServerInfo { region: self.connection().region.unwrap_or_default(), ..info })
            }
            (None, Err(error)) => Err(error),
            (None, Ok(_)) => {
                Err(StoreError::BadReply { action: call.action(), problem: "it has no headers".into() })
            }
        }
    }
}

#[derive(Debug)]
struct Observer {
    sent: Instant,
    seen: Arc<Mutex<Option<ServerInfo>>>,
}

impl Intercept for Observer {
    fn name(&self) -> &'static str {
        "Observer"
    }

    fn read_after_transmit(
        &self,
        context: &BeforeDeserializationInterceptorContextRef<'_>,
        _: &RuntimeComponents,
        _: &mut ConfigBag,
    ) -> Result<(), BoxError> {
        let headers = context.response().headers();
        let date =
            headers.get("date").and_then(|date| DateTime::from_str(date, DateTimeFormat::HttpDate).ok());
        *self.seen.lock() = Some(ServerInfo {
            name: headers.get("server").map(str::to_owned),
            region: String::new(),
            clock_skew_seconds: date.map(|date| DateTime::from(SystemTime::now()).secs() - date.secs()),
            latency: self.sent.elapsed(),
        });
        Ok(())
    }
}

/// Learns from any reply whether the server is MinIO.
#[derive(Clone, Debug, Default)]
pub(super) struct Make(Arc<AtomicBool>);

impl Make {
    pub fn is_minio(&self) -> bool {
        self.0.load(Relaxed)
    }
}

impl Intercept for Make {
    fn name(&self) -> &'static str {
        "Make"
    }

    fn read_after_transmit(
        &self,
        context: &BeforeDeserializationInterceptorContextRef<'_>,
        _: &RuntimeComponents,
        _: &mut ConfigBag,
    ) -> Result<(), BoxError> {
        let server = context.response().headers().get("server");
        self.0.fetch_or(server.is_some_and(|name| name.starts_with("MinIO")), Relaxed);
        Ok(())
    }
}
