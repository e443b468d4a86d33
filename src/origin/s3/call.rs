//! S3's part in the retry loop: sessions, and what its answers mean.

use std::sync::Arc;

use aws_sdk_s3::Client;
use tokio::time::Instant;

use super::fault::{Answer, Fault};
use super::session::Session;
use super::{Store, arrival};
pub use crate::origin::policy::Kind;
use crate::origin::policy::{self, Contact, Service};
use crate::origin::{StoreError, Watch};

pub type Call = policy::Call<Store>;

impl Call {
    /// Tries a request of the SDK's until it succeeds.
    pub async fn run<T, F>(&mut self, watch: &dyn Watch, send: impl Fn(Client) -> F) -> Result<T, StoreError>
    where
        F: Future<Output = Result<T, Fault>>,
    {
        // The body of a GET is read by our own code, which notes its progress.
        let progress = (self.kind() != Kind::Get).then(|| self.progress.clone());
        let send = |session: Arc<Session>| arrival::noting(progress.clone(), send(session.client.clone()));
        Ok(self.hold(watch, send).await?.0)
    }
}

impl Service for Store {
    type Session = Session;
    type Answer = Answer;

    fn contact(&self) -> &Contact {
        &self.contact
    }

    fn endpoint(&self) -> &str {
        self.shared.sessions.endpoint()
    }

    fn url(&self, key: &str) -> String {
        format!("s3://{}/{key}", self.bucket())
    }

    async fn session(&self) -> Arc<Session> {
        self.shared.sessions.current().await
    }

    async fn renew(&self, kind: Kind, answer: &Answer, used: &Session, sent: Instant) -> bool {
        let sessions = &self.shared.sessions;
        if let Some(region) = answer.other_region(&used.region) {
            sessions.move_to(region);
            return true;
        }
        // To HEAD, AWS reports an expired token as a bare 400.
        (answer.is_denial() || kind == Kind::Head && answer.status == 400)
            && sessions.reload(used, sent).await
    }

    fn explain(&self, action: String, answer: Answer) -> StoreError {
        let (cause, endpoint) = (answer.to_string(), self.endpoint().to_owned());
        let action = if answer.is_to_session { format!("CreateSession for {action}") } else { action };
        if answer.code == "NoSuchBucket" {
            let bucket = self.bucket();
            StoreError::NoSource(format!(
                "there is no bucket {bucket} at {endpoint}; check its name and the endpoint"
            ))
        } else if answer.is_denial() {
            StoreError::Denied { action, cause, advice: "check the credentials and the bucket's policy" }
        } else if answer.is_transient() {
            StoreError::Unreachable { action, endpoint, cause }
        } else if answer.is_to_session {
            // Drop the status, or callers would read a 404 for the session as one for their key.
            StoreError::Config(format!("the store refused {action}: {cause}"))
        } else {
            StoreError::Refused { action, status: answer.status, code: answer.code, cause }
        }
    }
}
