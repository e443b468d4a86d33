//! One request to a container, and Azure's part in the retry loop.

use std::sync::Arc;
use std::time::Duration;

use aws_smithy_types::body::SdkBody;
use bytes::Bytes;
use http::{Method, Request, Response};
use tokio::time::Instant;

use super::account::Account;
use crate::config::Options;
use crate::origin::error::{ARCHIVED, UPLOAD_GONE};
use crate::origin::http::{self as plain, Fault, Refusal, encode_name, encode_path, header};
use crate::origin::policy::{Contact, Cure, Kind, Link, Service};
use crate::origin::{Result, StoreError};

#[derive(Clone)]
pub struct Container {
    shared: Arc<Shared>,
    contact: Contact,
}

struct Shared {
    account: Account,
    name: String,
    address: String,
    http: plain::Client,
}

/// A request, less what each try adds.
pub struct Ask {
    method: Method,
    /// The path below the container, and the query.
    target: String,
    headers: Vec<(String, String)>,
    body: Bytes,
}

impl Ask {
    pub fn container() -> Self {
        Self { target: "?restype=container".into(), ..Self::blob(Method::GET, "") }
    }

    pub fn blob(method: Method, key: &str) -> Self {
        Self { method, target: format!("/{}", encode_path(key)), headers: Vec::new(), body: Bytes::new() }
    }

    pub fn query(mut self, name: &str, value: Option<&str>) -> Self {
        if let Some(value) = value {
            let joint = if self.target.contains('?') { "&" } else { "?" };
            self.target.extend([joint, name, "=", &encode_name(value)]);
        }
        self
    }

    /// In place of an earlier one of that name.
    pub fn header(mut self, name: &str, value: Option<String>) -> Self {
        self.headers.retain(|(earlier, _)| earlier != name);
        self.headers.extend(value.map(|value| (name.to_owned(), value)));
        self
    }

    pub fn body(self, body: Bytes) -> Self {
        let length = Some(body.len().to_string());
        Self { body, ..self }.header("content-length", length)
    }
}

impl Container {
    pub fn new(name: &str, options: &Options) -> Result<Self> {
        let account = Account::from_environment(name, &options.connection)?;
        let link = Link::to(&account.endpoint, options);
        let http = plain::Client::new(&options.connection, link.most_requests)?;
        let shared =
            Shared { address: format!("{}/{name}", account.endpoint), account, name: name.into(), http };
        Ok(Self { shared: Arc::new(shared), contact: Contact::new(link, options.timeout) })
    }

    pub fn address(&self) -> &str {
        &self.shared.address
    }

    pub fn link(&self) -> &Link {
        &self.contact.link
    }

    pub fn impatient(&self, timeout: Duration) -> Self {
        Self { shared: self.shared.clone(), contact: self.contact.impatient(timeout) }
    }

    /// One try.
    pub async fn send(&self, ask: &Ask) -> std::result::Result<Response<SdkBody>, Fault> {
        let request = Request::builder().method(&ask.method).uri([self.address(), &ask.target].concat());
        let request = ask.headers.iter().fold(request, |request, (name, value)| request.header(name, value));
        let request = request.body(ask.body.clone()).map_err(|error| Fault::BadReply(error.to_string()))?;
        let response =
            self.shared.http.send(self.shared.account.sign(request).await?).await.map_err(Fault::Broken)?;
        if response.status().is_success() {
            return Ok(response);
        }
        let (status, code) =
            (response.status().as_u16(), header(&response, "x-ms-error-code").unwrap_or_default().to_owned());
        let text = plain::explanation(response.into_body()).await;
        let message = text.split_once("<Message>").and_then(|(_, rest)| rest.split(['\n', '<']).next());
        let mut refusal = Refusal::new(status, &code, message.unwrap_or_default());
        if code == "Md5Mismatch" {
            refusal.cure = Cure::Repeating;
        }
        Err(Fault::Answer(refusal))
    }
}

impl Service for Container {
    type Session = ();
    type Answer = Refusal;

    fn contact(&self) -> &Contact {
        &self.contact
    }

    fn endpoint(&self) -> &str {
        &self.shared.account.endpoint
    }

    fn url(&self, key: &str) -> String {
        format!("az://{}/{key}", self.shared.name)
    }

    async fn session(&self) -> Arc<()> {
        Arc::default()
    }

    async fn renew(&self, _: Kind, _: &Refusal, (): &(), _: Instant) -> bool {
        false
    }

    fn explain(&self, action: String, mut refusal: Refusal) -> StoreError {
        let (name, endpoint) = (&self.shared.name, self.endpoint());
        match &*refusal.code {
            "ContainerNotFound" => {
                return StoreError::NoSource(format!(
                    "there is no container {name} at {endpoint}; check its name and the account"
                ));
            }
            "BlobArchived" => refusal.code = ARCHIVED.into(),
            "InvalidBlockList" => refusal.code = UPLOAD_GONE.into(),
            _ => {}
        }
        refusal.into_error(action, endpoint, "check the account's key, the SAS token or the identity's role")
    }
}
