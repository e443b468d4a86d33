//! GETs to the Hub and to wherever it sends us, and the Hub's part in the retry loop.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use aws_smithy_types::body::SdkBody;
use bytes::Bytes;
use http::{Request, Response, Uri};
use parking_lot::Mutex;
use tokio::time::Instant;

use super::access::Access;
use crate::config::Options;
use crate::origin::http::{self as plain, Fault, Refusal, header};
use crate::origin::policy::{Contact, Kind, Link, Service};
use crate::origin::{Result, StoreError};

/// A renamed repository, then its cache, then the CDN.
const MOST_REDIRECTS: usize = 5;
/// Twice the Hub's own window for its limits.
const LONGEST_PAUSE: Duration = Duration::from_secs(600);

#[derive(Clone)]
pub struct Client {
    shared: Arc<Shared>,
    contact: Contact,
}

struct Shared {
    access: Access,
    /// `org/name` or `datasets/org/name`.
    repository: String,
    http: plain::Client,
    /// The Hub has asked for no request before this.
    paused_until: Mutex<Instant>,
}

impl Client {
    pub fn new(repository: &str, options: &Options) -> Result<Self> {
        let access = Access::from_environment(options.connection.anonymous)?;
        let link = Link::to(&access.endpoint, options);
        let http = plain::Client::new(&options.connection, link.most_requests)?;
        let shared =
            Shared { access, repository: repository.into(), http, paused_until: Instant::now().into() };
        Ok(Self { shared: Arc::new(shared), contact: Contact::new(link, options.timeout) })
    }

    pub fn access(&self) -> &Access {
        &self.shared.access
    }

    pub fn repository(&self) -> &str {
        &self.shared.repository
    }

    pub fn link(&self) -> &Link {
        &self.contact.link
    }

    pub fn impatient(&self, timeout: Duration) -> Self {
        Self { shared: self.shared.clone(), contact: self.contact.impatient(timeout) }
    }

    /// One try. Also returns the URL that answered.
    pub async fn get(
        &self,
        url: &str,
        range: Option<&Range<u64>>,
    ) -> std::result::Result<(Response<SdkBody>, String), Fault> {
        let mut url = url.to_owned();
        for _ in 0..=MOST_REDIRECTS {
            // A signed URL is a secret, so no message repeats one.
            let uri: Uri =
                url.parse().map_err(|_| Fault::BadReply("it leads to something that is no URL".into()))?;
            let mut request =
                Request::get(&uri).header("user-agent", concat!("warmfs/", env!("CARGO_PKG_VERSION")));
            if let Some(range) = range {
                request = request.header("range", format!("bytes={}-{}", range.start, range.end - 1));
            }
            if let Some(authorization) = self.access().authorization(&uri) {
                request = request.header("authorization", authorization);
            }
            let request = request.body(Bytes::new()).map_err(|error| Fault::BadReply(error.to_string()))?;
            let response = self.shared.http.send(request).await.map_err(Fault::Broken)?;
            match (response.status().as_u16(), header(&response, "location")) {
                (200..=299, _) => return Ok((response, url)),
                (301..=303 | 307 | 308, Some(location)) => url = follow(&uri, location)?,
                _ => return Err(Fault::Answer(self.refusal(response).await)),
            }
            plain::explanation(response.into_body()).await;
            Kind::Get.count();
        }
        Err(Fault::BadReply("its redirects never end".into()))
    }

    async fn refusal(&self, response: Response<SdkBody>) -> Refusal {
        let status = response.status().as_u16();
        if let Some(pause) = pause(&response).filter(|_| status == 429) {
            let (until, paused) =
                (Instant::now() + pause.min(LONGEST_PAUSE), &mut *self.shared.paused_until.lock());
            if *paused <= Instant::now() {
                tracing::warn!("the Hub's rate limit is reached, so requests wait for {} s", pause.as_secs());
            }
            *paused = until.max(*paused);
        }
        let [code, message] =
            ["x-error-code", "x-error-message"].map(|name| header(&response, name).unwrap_or_default());
        let refusal = Refusal::new(status, code, message);
        plain::explanation(response.into_body()).await;
        refusal
    }
}

/// From `RateLimit: "api";r=0;t=55`, or else `Retry-After`.
fn pause<B>(response: &Response<B>) -> Option<Duration> {
    let limit = header(response, "ratelimit")
        .and_then(|text| text.split([';', ',']).find_map(|part| part.trim().strip_prefix("t=")));
    limit.or(header(response, "retry-after"))?.trim().parse().ok().map(Duration::from_secs)
}

/// Where `location` leads from `from`.
pub fn follow(from: &Uri, location: &str) -> std::result::Result<String, Fault> {
    let next = url::Url::parse(&from.to_string()).and_then(|from| from.join(location));
    match next {
        Ok(next) if next.scheme() == "https" || Some(next.scheme()) == from.scheme_str() => Ok(next.into()),
        _ => Err(Fault::BadReply("it leads out of TLS, or to something that is no URL".into())),
    }
}

impl Service for Client {
    type Session = ();
    type Answer = Refusal;

    fn contact(&self) -> &Contact {
        &self.contact
    }

    fn endpoint(&self) -> &str {
        &self.access().endpoint
    }

    fn url(&self, key: &str) -> String {
        format!("hf://{}/{key}", self.repository())
    }

    async fn session(&self) -> Arc<()> {
        let paused_until = || *self.shared.paused_until.lock();
        while paused_until() > Instant::now() {
            tokio::time::sleep_until(paused_until()).await;
        }
        Arc::default()
    }

    /// A pause that the Hub has named doesn't count against `timeout`.
    async fn renew(&self, _: Kind, answer: &Refusal, (): &(), _: Instant) -> bool {
        answer.status == 429 && *self.shared.paused_until.lock() > Instant::now()
    }

    fn explain(&self, action: String, refusal: Refusal) -> StoreError {
        let advice = match (&*refusal.code, self.access().has_token()) {
            ("GatedRepo", _) => {
                "accept the repository's terms on the Hub, and give that account's token in HF_TOKEN"
            }
            (_, true) => "check the repository's name, and that the token is valid and may read it",
            (_, false) => "check the repository's name; a private one needs a token in HF_TOKEN",
        };
        refusal.into_error(action, self.endpoint(), advice)
    }
}
