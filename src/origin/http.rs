//! Requests and replies for the origins that have no SDK.

use aws_smithy_runtime_api::client::http::{HttpConnector, SharedHttpConnector};
use aws_smithy_types::body::SdkBody;
use bytes::{Bytes, BytesMut};
use futures_util::TryStreamExt;
use http::{Request, Response};
use http_body_util::BodyExt;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use super::policy::{self, Cure, Pieces, Progress};
use super::ranged::Head;
use super::wire::{printable, root_cause};
use super::{StoreError, figures, transport};
use crate::config::Connection;

pub type Fault = policy::Fault<Refusal>;

const IN_NAME: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
const IN_PATH: &AsciiSet = &IN_NAME.remove(b'/');
/// Of an error's body.
const MOST_EXPLANATION_BYTES: u64 = 64 << 10;

/// For one part of a path, or a value in a query.
pub fn encode_name(text: &str) -> String {
    utf8_percent_encode(text, IN_NAME).to_string()
}

pub fn encode_path(text: &str) -> String {
    utf8_percent_encode(text, IN_PATH).to_string()
}

/// An answer that is no success.
#[derive(Debug)]
pub struct Refusal {
    pub status: u16,
    pub code: String,
    pub message: String,
    pub cure: Cure,
}

impl Refusal {
    pub fn new(status: u16, code: &str, message: &str) -> Self {
        let cure = match status {
            429 | 503 => Cure::FewerRequests,
            408 | 500 | 502 | 504 => Cure::Time,
            _ => Cure::Nothing,
        };
        Self { status, code: printable(code), message: printable(message), cure }
    }

    /// `advice` is for credentials that were not accepted.
    pub fn into_error(self, action: String, endpoint: &str, advice: &'static str) -> StoreError {
        let Self { status, code, message, cure } = self;
        let cause = format!("{status} {code} {message}").split_whitespace().collect::<Vec<_>>().join(" ");
        match (cure, status) {
            (Cure::FewerRequests | Cure::Time, _) => {
                StoreError::Unreachable { action, endpoint: endpoint.into(), cause }
            }
            (_, 401 | 403) => StoreError::Denied { action, cause, advice },
            _ => StoreError::Refused { action, status, code, cause },
        }
    }
}

impl policy::Answer for Refusal {
    fn cure(&self) -> Cure {
        self.cure
    }
}

#[derive(Clone, Debug)]
pub struct Client(SharedHttpConnector);

impl Client {
    pub fn new(connection: &Connection, connections: usize) -> Result<Self, StoreError> {
        transport::for_any_host(connection, connections).map(Self)
    }

    /// Follows no redirect. The error says why there is no answer.
    pub async fn send(&self, request: Request<Bytes>) -> Result<Response<SdkBody>, String> {
        let request = request.map(SdkBody::from).try_into().map_err(|error| root_cause(&error))?;
        let response = self.0.call(request).await.map_err(|error| root_cause(&error))?;
        response.try_into_http1x().map_err(|error| root_cause(&error))
    }
}

pub fn header<'a, B>(response: &'a Response<B>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

pub fn head<B>(response: &Response<B>) -> Head {
    let [etag, range] = ["etag", "content-range"].map(|name| header(response, name).map(str::to_owned));
    Head { etag, range, length: header(response, "content-length").and_then(|length| length.parse().ok()) }
}

pub fn pieces(body: SdkBody) -> Pieces {
    Pieces::new(body.into_data_stream().map_err(|error| root_cause(&*error)))
}

/// All of the body of `key`; [`StoreError::TooLarge`] past `limit`.
pub async fn collect(body: SdkBody, key: &str, limit: u64, progress: &Progress) -> Result<Bytes, Fault> {
    let (mut body, mut bytes) = (body.into_data_stream(), BytesMut::new());
    while let Some(piece) = body.try_next().await.map_err(|error| Fault::Broken(root_cause(&*error)))? {
        progress.touch();
        bytes.extend_from_slice(&piece);
        if bytes.len() as u64 > limit {
            return Err(Fault::Fatal(StoreError::TooLarge {
                key: key.into(),
                size: bytes.len() as u64,
                limit,
            }));
        }
    }
    Ok(bytes.freeze())
}

/// The same for an object's own bytes, which are counted.
pub async fn collect_object(
    body: SdkBody,
    key: &str,
    limit: u64,
    progress: &Progress,
) -> Result<Bytes, Fault> {
    collect(body, key, limit, progress).await.inspect(|bytes| figures::READ_BYTES.add(bytes.len() as u64))
}

/// The body of a refusal, or nothing if it can't be had.
pub async fn explanation(body: SdkBody) -> String {
    let body = http_body_util::Limited::new(body, MOST_EXPLANATION_BYTES as usize).collect().await;
    body.map(|body| String::from_utf8_lossy(&body.to_bytes()).into_owned()).unwrap_or_default()
}

/// A variable that is set, without the spaces or line ending that a file has left on it.
pub fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

/// A server's address from the variable `name`, without a closing `/`.
pub fn endpoint(name: &str, url: &str) -> Result<String, StoreError> {
    let is_plain = |url: &http::Uri| {
        matches!(url.scheme_str(), Some("http" | "https"))
            && url.query().is_none()
            && url.authority().is_some_and(|host| !host.host().is_empty() && !host.as_str().contains('@'))
    };
    match url.parse().is_ok_and(|url| is_plain(&url)) {
        true => Ok(url.trim_end_matches('/').to_owned()),
        false => Err(StoreError::Config(format!(
            "{name} is not a URL such as https://host, without login or query"
        ))),
    }
}
