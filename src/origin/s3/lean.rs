//! A signed GET of a range, without the SDK's request pipeline, which costs more CPU than all else that a small
//! file takes. It uses the SDK's endpoint rules, its connections and its signature primitives.

use std::fmt::Write;
use std::time::SystemTime;

use aws_credential_types::Credentials;
use aws_sdk_s3::config::endpoint::{DefaultResolver, Params, ResolveEndpoint};
use aws_sdk_s3::primitives::SdkBody;
use aws_sigv4::sign::v4::{calculate_signature, generate_signing_key};
use aws_smithy_runtime_api::client::orchestrator::HttpRequest;
use futures_util::FutureExt;
use parking_lot::RwLock;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use sha2::{Digest, Sha256};

use super::target::Target;

const IN_QUERY: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');
pub const IN_PATH: &AsciiSet = &IN_QUERY.remove(b'/');
/// The SHA-256 of no bytes.
const NO_BODY: &str = "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855";

/// What to ask for.
pub struct Get<'a> {
    pub key: &'a str,
    /// As their headers want them.
    pub range: String,
    pub if_match: Option<String>,
    pub version_id: Option<&'a str>,
}

/// Makes the GETs of one session.
pub struct Signer {
    /// The scheme and the host.
    origin: String,
    host: String,
    /// What comes before a key, with its `/`.
    path: String,
    region: String,
    credentials: Option<Credentials>,
    requester_pays: bool,
    /// The signing key, and the day that it is for.
    key: RwLock<(String, Vec<u8>)>,
}

impl Signer {
    /// `None` for a bucket that takes more than a plain signature, such as a directory bucket.
    pub fn new(
        target: &Target,
        bucket: &str,
        region: &str,
        credentials: Option<Credentials>,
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
        let (protocol, authority) = (url.scheme_str()?, url.authority()?);
        let usual_port = if protocol == "https" { 443 } else { 80 };
        Some(Self {
            origin: format!("{protocol}://{authority}"),
            // The HTTP client leaves the usual port out of the header.
            host: if authority.port_u16() == Some(usual_port) {
                authority.host()
            } else {
                authority.as_str()
            }
            .into(),
            path: format!("{}/", url.path().trim_end_matches('/')),
            region: says("signingRegion")?.to_owned(),
            credentials,
            requester_pays: connection.requester_pays,
            key: RwLock::default(),
        })
    }

    pub fn request(&self, get: &Get, now: SystemTime) -> Result<HttpRequest, Box<dyn std::error::Error>> {
        let path = format!("{}{}", self.path, utf8_percent_encode(get.key, IN_PATH));
        let query = get.version_id.map(|id| format!("versionId={}", utf8_percent_encode(id, IN_QUERY)));
        let time = humantime::format_rfc3339_seconds(now).to_string().replace(['-', ':'], "");
        let if_signed = |value| self.credentials.as_ref().and(value);
        // In the order of their names, as the signature wants them.
        let headers = [
            ("if-match", get.if_match.as_deref()),
            ("range", Some(get.range.as_str())),
            ("x-amz-content-sha256", if_signed(Some(NO_BODY))),
            ("x-amz-date", if_signed(Some(time.as_str()))),
            ("x-amz-request-payer", self.requester_pays.then_some("requester")),
            ("x-amz-security-token", self.credentials.as_ref().and_then(Credentials::session_token)),
        ];
        let headers = || headers.iter().filter_map(|&(name, value)| Some((name, value?)));
        let mut url = [self.origin.as_str(), &path].concat();
        query.iter().for_each(|query| url.extend(["?", query]));
        let mut request =
            http::Request::get(url).header("user-agent", concat!("warmfs/", env!("CARGO_PKG_VERSION")));
        request = headers().fold(request, |request, (name, value)| request.header(name, value));
        if let Some(credentials) = &self.credentials {
            let (mut canonical, mut names) = (String::with_capacity(512), String::from("host"));
            writeln!(canonical, "GET\n{path}\n{}\nhost:{}", query.unwrap_or_default(), self.host)?;
            for (name, value) in headers() {
                canonical.extend([name, ":", value.trim(), "\n"]);
                names.extend([";", name]);
            }
            write!(canonical, "\n{names}\n{NO_BODY}")?;
            let day = time.get(..8).unwrap_or_default();
            let scope = format!("{day}/{}/s3/aws4_request", self.region);
            let text =
                format!("AWS4-HMAC-SHA256\n{time}\n{scope}\n{}", hex::encode(Sha256::digest(canonical)));
            let (id, signature) = (credentials.access_key_id(), self.sign(credentials, day, now, &text));
            request = request.header(
                "authorization",
                format!(
                    "AWS4-HMAC-SHA256 Credential={id}/{scope}, SignedHeaders={names}, Signature={signature}"
                ),
            );
        }
        Ok(request.body(SdkBody::empty())?.try_into()?)
    }

    fn sign(&self, credentials: &Credentials, day: &str, now: SystemTime, text: &str) -> String {
        let known = self.key.read();
        if known.0 == day {
            return calculate_signature(&known.1, text.as_bytes());
        }
        drop(known);
        let key = generate_signing_key(credentials.secret_access_key(), now, &self.region, "s3");
        *self.key.write() = (day.to_owned(), key.as_ref().to_vec());
        calculate_signature(key, text.as_bytes())
    }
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

    fn signer(endpoint: Option<&str>, bucket: &str) -> Option<Signer> {
        let connection = Connection {
            endpoint: endpoint.map(str::to_owned),
            requester_pays: true,
            ..Connection::default()
        };
        Signer::new(&Target::unresolved(connection), bucket, "eu-west-1", Some(credentials()))
    }

    /// What the SDK's own signer makes of the same request.
    fn expected(request: &HttpRequest, now: SystemTime) -> String {
        let mut settings = SigningSettings::default();
        settings.percent_encoding_mode = PercentEncodingMode::Single;
        settings.uri_path_normalization_mode = UriPathNormalizationMode::Disabled;
        let identity = credentials().into();
        let params = SigningParams::builder().identity(&identity).region("eu-west-1").name("s3").time(now);
        let signable =
            SignableRequest::new("GET", request.uri(), request.headers().iter(), SignableBody::empty());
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
            (Some("https://store.example:443"), "data", "https://store.example:443/data/"),
            (Some("http://[::1]:8080/s3"), "data", "http://[::1]:8080/s3/data/"),
        ] {
            let signer = signer(endpoint, bucket).unwrap();
            for (day, key, version_id) in
                [(0, "a/b", None), (0, "a//../é +%?#*\n", Some("v/1+=")), (1, "c", None)]
            {
                let now = SystemTime::UNIX_EPOCH + Duration::from_secs(1_800_000_000 + day * 86_400);
                let get = Get { key, range: "bytes=0-9".into(), if_match: Some("\"v1\"".into()), version_id };
                let request = signer.request(&get, now).unwrap();
                assert!(request.uri().starts_with(start), "{}", request.uri());
                let sent = request.headers().get("authorization").unwrap();
                assert!(sent.ends_with(&expected(&request, now)), "{endpoint:?} {key}");
            }
        }
    }

    #[test]
    fn a_directory_bucket_is_left_to_the_sdk() {
        assert!(signer(None, "data--euw1-az1--x-s3").is_none());
    }
}
