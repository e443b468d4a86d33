//! A signed GET of a range or PUT of a small file, without the SDK's request pipeline, which costs more CPU than all
//! else that a small file takes. It uses the SDK's endpoint rules and signing keys.

use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use aws_credential_types::Credentials;
use aws_sdk_s3::config::endpoint::{DefaultResolver, Params, ResolveEndpoint};
use aws_sigv4::sign::v4::generate_signing_key;
use futures_util::FutureExt;
use hmac::{Hmac, KeyInit, Mac};
use parking_lot::RwLock;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use sha2::{Digest, Sha256};

use super::fault::{Answer, Fault};
use super::target::Target;
use crate::origin::StoreError;
use crate::origin::wire::{self, Host, MOST_REDIRECTS, Request, Response, Wire, root_cause};

const WANTED_HEADERS: [&str; 6] =
    ["etag", "content-range", "location", "x-amz-bucket-region", "x-amz-version-id", "x-minio-error-code"];
/// No more of an error's text is read.
const MOST_ERROR_BYTES: usize = 64 << 10;
const IN_QUERY: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');
pub const IN_PATH: &AsciiSet = &IN_QUERY.remove(b'/');
/// The SHA-256 of no bytes.
const NO_BODY: &str = "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855";
/// In place of a body's hash. Its checksum is signed instead.
const UNSIGNED_BODY: &str = "UNSIGNED-PAYLOAD";

/// What to ask for.
pub struct Ask<'a> {
    pub key: &'a str,
    pub version_id: Option<&'a str>,
    /// Their names are in lower case.
    pub headers: &'a [(&'static str, Option<&'a str>)],
    /// With one, it is a PUT.
    pub body: Option<&'a [u8]>,
}

/// Makes the requests of one session.
pub struct Lean {
    wire: Arc<Wire>,
    host: Arc<Host>,
    upload_host: Arc<Host>,
    /// AWS redirects only to another region, which needs a new signature; the retry loop sees to that.
    follows_redirects: bool,
    /// What comes before a key, with its `/`.
    path: String,
    region: String,
    credentials: Option<Credentials>,
    requester_pays: bool,
    latest: RwLock<Option<Arc<Second>>>,
}

/// What all signatures of one second share.
struct Second {
    number: u64,
    time: String,
    /// The authorization header, up to the names of the signed headers.
    preamble: String,
    /// Has the key, and the text to sign up to the request's hash.
    signer: Hmac<Sha256>,
}

impl Lean {
    /// `None` for a bucket that takes more than a plain signature, such as a directory bucket, or lies beyond a proxy.
    pub fn new(
        target: &Target,
        bucket: &str,
        region: &str,
        credentials: Option<Credentials>,
        wire: &Arc<Wire>,
    ) -> Option<Self> {
        let connection = &target.connection;
        let is_aws_own = connection.endpoint.is_none();
        let params = Params::builder()
            .bucket(bucket)
            .region(region)
            .set_endpoint(target.base_url())
            .force_path_style(target.is_path_style())
            .use_fips(is_aws_own && target.fips == Some(true))
            .use_dual_stack(is_aws_own && target.dual_stack == Some(true))
            .build()
            .ok()?;
        let resolver = DefaultResolver::new();
        let endpoint = ResolveEndpoint::resolve_endpoint(&resolver, &params).now_or_never()?.ok()?;
        let [scheme] = endpoint.auth_schemes() else { return None };
        let says = |name| scheme.get(name)?.as_string();
        let is_plain = scheme.name() == "sigv4"
            && says("signingName") == Some("s3")
            && endpoint.headers().next().is_none();
        let url: http::Uri = endpoint.url().parse().ok().filter(|_| is_plain)?;
        Some(Self {
            wire: wire.clone(),
            host: wire.host(&url, false)?,
            upload_host: wire.host(&url, true)?,
            follows_redirects: !target.is_aws(),
            path: format!("{}/", url.path().trim_end_matches('/')),
            region: says("signingRegion")?.to_owned(),
            credentials,
            requester_pays: connection.requester_pays,
            latest: RwLock::default(),
        })
    }

    /// A successful response. `None` if the store has sent us on to a host beyond a proxy.
    pub async fn send(&self, ask: &Ask<'_>) -> Result<Option<Response>, Fault> {
        let unusable = |cause| Fault::Fatal(StoreError::Config(format!("cannot build a request: {cause}")));
        let mut request = self.request(ask, SystemTime::now()).map_err(unusable)?;
        let is_upload = ask.body.is_some();
        let (mut host, mut redirects) = (if is_upload { &self.upload_host } else { &self.host }.clone(), 0);
        loop {
            let mut response = host.send(&request, &WANTED_HEADERS).await?;
            if (200..300).contains(&response.status) {
                if is_upload && response.length != Some(0) {
                    // A store can find that a write has failed after it has sent its status.
                    let answer = Box::pin(answer(&mut response)).await?;
                    return if answer.code.is_empty() {
                        Ok(Some(response))
                    } else {
                        Err(Fault::Answer(answer))
                    };
                }
                return Ok(Some(response));
            }
            let may_follow = self.follows_redirects
                && redirects < MOST_REDIRECTS
                && response.header("x-amz-bucket-region").is_none();
            let location = response.header("location").filter(|_| may_follow);
            let Some(url) = wire::redirect(response.status, location, host.is_secure()) else {
                return Err(Fault::Answer(Box::pin(answer(&mut response)).await?));
            };
            response.body.discard();
            let Some(next) = self.wire.host(&url, is_upload) else { return Ok(None) };
            request.target =
                url.query().into_iter().fold(url.path().into(), |path, query| path + "?" + query);
            (host, redirects) = (next, redirects + 1);
        }
    }

    fn request<'a>(&self, ask: &Ask<'a>, now: SystemTime) -> Result<Request<'a>, String> {
        let mut target = String::with_capacity(self.path.len() + ask.key.len());
        target.extend([self.path.as_str()].into_iter().chain(utf8_percent_encode(ask.key, IN_PATH)));
        let query = ask.version_id.map(|id| format!("versionId={}", utf8_percent_encode(id, IN_QUERY)));
        let second = self.credentials.as_ref().map(|credentials| self.second(credentials, now));
        let body_hash = if ask.body.is_none_or(<[u8]>::is_empty) { NO_BODY } else { UNSIGNED_BODY };
        let own = [
            ("x-amz-content-sha256", second.as_ref().map(|_| body_hash)),
            ("x-amz-date", second.as_ref().map(|second| second.time.as_str())),
            ("x-amz-request-payer", self.requester_pays.then_some("requester")),
            ("x-amz-security-token", self.credentials.as_ref().and_then(Credentials::session_token)),
        ];
        let mut headers = Vec::with_capacity(ask.headers.len() + own.len() + 1);
        headers.extend(ask.headers.iter().chain(&own).filter_map(|&(name, value)| Some((name, value?))));
        let mut request = Request::new(target, ask.body);
        request.header("user-agent", &[concat!("warmfs/", env!("CARGO_PKG_VERSION"))])?;
        headers.iter().try_for_each(|(name, value)| request.header(name, &[value]))?;
        if let Some(second) = &second {
            let (mut text, mut names) = (String::with_capacity(512), String::with_capacity(128));
            text.extend([
                request.method(),
                "\n",
                &request.target,
                "\n",
                query.as_deref().unwrap_or_default(),
                "\n",
            ]);
            headers.push(("host", self.host.name()));
            headers.sort_unstable();
            for (name, value) in headers {
                text.push_str(name);
                // Each run of spaces counts as one.
                let mut words = value.split_ascii_whitespace();
                text.extend([":", words.next().unwrap_or_default()]);
                text.extend(words.flat_map(|word| [" ", word]).chain(["\n"]));
                names.extend([if names.is_empty() { "" } else { ";" }, name]);
            }
            text.extend(["\n", &names, "\n", body_hash]);
            let mut digits = hex::Buffer::<32>::new();
            let signer = second.signer.clone().chain_update(digits.format(&Sha256::digest(&text).into()));
            let signature = digits.format(&signer.finalize().into_bytes().into());
            request.header("authorization", &[&second.preamble, &names, ", Signature=", signature])?;
        }
        query.iter().for_each(|query| request.target.extend(["?", query]));
        Ok(request)
    }

    fn second(&self, credentials: &Credentials, now: SystemTime) -> Arc<Second> {
        let (number, latest) =
            (now.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs(), self.latest.read().clone());
        if let Some(latest) = latest.filter(|latest| latest.number == number) {
            return latest;
        }
        let time = humantime::format_rfc3339_seconds(now).to_string().replace(['-', ':'], "");
        let scope = format!("{}/{}/s3/aws4_request", time.get(..8).unwrap_or_default(), self.region);
        let key = generate_signing_key(credentials.secret_access_key(), now, &self.region, "s3");
        let signer = Hmac::<Sha256>::new_from_slice(key.as_ref()).expect("HMAC takes a key of any length");
        let signer = signer.chain_update(format!("AWS4-HMAC-SHA256\n{time}\n{scope}\n"));
        let preamble =
            format!("AWS4-HMAC-SHA256 Credential={}/{scope}, SignedHeaders=", credentials.access_key_id());
        self.latest.write().insert(Arc::new(Second { number, time, preamble, signer })).clone()
    }
}

async fn answer(response: &mut Response) -> Result<Answer, Fault> {
    let (mut text, mut piece) = (Vec::new(), [0; 1024]);
    while text.len() < MOST_ERROR_BYTES {
        match response.body.read(&mut piece).await {
            Ok(0) => break,
            Ok(count) => text.extend_from_slice(&piece[..count]),
            Err(error) => return Err(Fault::Broken(root_cause(&error))),
        }
    }
    Ok(Answer::parse(response, &text))
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use aws_sigv4::http_request::{
        PercentEncodingMode, SignableBody, SignableRequest, SigningSettings, UriPathNormalizationMode, sign,
    };
    use aws_sigv4::sign::v4::SigningParams;

    use super::*;
    use crate::config::Connection;

    fn credentials() -> Credentials {
        Credentials::new("id", "secret", Some("to/ken+".into()), None, "test")
    }

    fn signer(endpoint: Option<&str>, bucket: &str) -> Option<Lean> {
        let connection = Connection {
            endpoint: endpoint.map(str::to_owned),
            requester_pays: true,
            ..Connection::default()
        };
        let wire = Arc::new(Wire::new(wire::Authorities::of(None).unwrap(), false, 1));
        Lean::new(&Target::unresolved(connection), bucket, "eu-west-1", Some(credentials()), &wire)
    }

    /// What the SDK's own signer makes of the same request.
    fn expected(url: &str, request: &Request, now: SystemTime) -> String {
        let mut settings = SigningSettings::default();
        settings.percent_encoding_mode = PercentEncodingMode::Single;
        settings.uri_path_normalization_mode = UriPathNormalizationMode::Disabled;
        let identity = credentials().into();
        let params = SigningParams::builder().identity(&identity).region("eu-west-1").name("s3").time(now);
        let body =
            if request.method() == "PUT" { SignableBody::UnsignedPayload } else { SignableBody::empty() };
        let headers = request.headers().filter(|(name, _)| *name != "content-length");
        let signable = SignableRequest::new(request.method(), url, headers, body);
        sign(signable.unwrap(), &params.settings(settings).build().unwrap().into())
            .unwrap()
            .signature()
            .into()
    }

    #[test]
    fn requests_are_addressed_and_signed_as_by_the_sdk() {
        for (endpoint, bucket, start) in [
            (None, "data", "https://data.s3.eu-west-1.amazonaws.com/"),
            (None, "with.dots", "https://s3.eu-west-1.amazonaws.com/with.dots/"),
            (Some("https://store.example:443"), "data", "https://store.example/data/"),
            (Some("http://[::1]:8080/s3"), "data", "http://[::1]:8080/s3/data/"),
        ] {
            let signer = signer(endpoint, bucket).unwrap();
            for (day, key, version_id, body) in [
                (0, "a/b", None, None),
                (0, "a//../é +%?#*\n", Some("v/1+="), None),
                (1, "c", None, None),
                (1, "d", None, Some(&b"body"[..])),
            ] {
                let now = SystemTime::UNIX_EPOCH + Duration::from_secs(1_800_000_000 + day * 86_400);
                let headers =
                    &[("x-amz-storage-class", Some("a  b")), ("range", None), ("content-md5", Some("c="))];
                let request = signer.request(&Ask { key, version_id, headers, body }, now).unwrap();
                let scheme = if signer.host.is_secure() { "https" } else { "http" };
                let url = format!("{scheme}://{}{}", signer.host.name(), request.target);
                assert!(url.starts_with(start), "{url}");
                let (_, sent) = request.headers().find(|(name, _)| *name == "authorization").unwrap();
                assert!(sent.ends_with(&expected(&url, &request, now)), "{endpoint:?} {key}");
            }
        }
    }

    #[test]
    fn a_directory_bucket_is_left_to_the_sdk() {
        assert!(signer(None, "data--euw1-az1--x-s3").is_none());
    }
}
