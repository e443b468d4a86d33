//! Where requests go and how they are signed.
//!
//! A session is an SDK client for one region and one set of credentials. When either changes, a new
//! session replaces it; requests under way finish on the old one.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use aws_config::environment::EnvironmentVariableRegionProvider;
use aws_config::meta::region::RegionProviderChain;
use aws_config::profile::ProfileFileRegionProvider;
use aws_credential_types::Credentials;
use aws_sdk_s3::Client;
use aws_sdk_s3::config::interceptors::BeforeTransmitInterceptorContextMut;
use aws_sdk_s3::config::retry::RetryConfig;
use aws_sdk_s3::config::timeout::TimeoutConfig;
use aws_sdk_s3::config::{
    BehaviorVersion, ConfigBag, IdentityCache, Intercept, Region, RequestChecksumCalculation,
    ResponseChecksumValidation, RuntimeComponents, SharedCredentialsProvider, SharedHttpClient,
    StalledStreamProtectionConfig,
};
use aws_sdk_s3::error::BoxError;
use aws_types::service_config::ServiceConfigKey;
use parking_lot::RwLock;
use tokio::time::Instant;

use super::{StoreError, credentials, transport};
use crate::config::Connection;

/// Signed for until the store names the bucket's own region.
const FIRST_REGION: &str = "us-east-1";
const RENEW_BEFORE_EXPIRY: Duration = Duration::from_secs(300);
const RENEW_INTERVAL: Duration = Duration::from_secs(5);

/// Pinned, since the SDK's defaults move with it.
pub fn behavior() -> BehaviorVersion {
    BehaviorVersion::v2026_12_14()
}

/// The options of a connection, completed from the AWS environment and configuration files.
pub struct Target {
    pub connection: Connection,
    /// Empty for AWS's own endpoints.
    host: String,
    fips: Option<bool>,
    dual_stack: Option<bool>,
}

impl Target {
    pub async fn resolve(given: &Connection) -> Result<Self, StoreError> {
        let variable = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
        let mut connection = given.clone();
        connection.ca_bundle =
            connection.ca_bundle.or_else(|| std::path::absolute(variable("AWS_CA_BUNDLE")?).ok());
        // Noted so that `recover` finds the same credentials; keys in the environment would beat it.
        if variable("AWS_ACCESS_KEY_ID").is_none() {
            connection.profile = connection.profile.or_else(|| variable("AWS_PROFILE"));
        }
        let mut target = Self { connection, host: String::new(), fips: None, dual_stack: None };

        let mut loader = aws_config::defaults(behavior()).no_credentials();
        let mut profile_region = ProfileFileRegionProvider::builder();
        if let Some(profile) = &given.profile {
            loader = loader.profile_name(profile);
            profile_region = profile_region.profile_name(profile);
        }
        // Unlike the SDK's own chain, this one never asks the instance metadata service.
        let region = RegionProviderChain::first_try(given.region.clone().map(Region::new))
            .or_else(EnvironmentVariableRegionProvider::new())
            .or_else(profile_region.build())
            .or_else(FIRST_REGION);
        let found = loader.region(region).http_client(transport::for_credentials(&target)?).load().await;

        target.connection.region = found.region().map(Region::to_string);
        (target.fips, target.dual_stack) = (found.use_fips(), found.use_dual_stack());
        let endpoint = given.endpoint.clone().or_else(|| configured_endpoint(&found));
        if let Some(endpoint) = endpoint.filter(|endpoint| !endpoint.is_empty()) {
            let (endpoint, host) = parse_endpoint(&endpoint)?;
            (target.connection.endpoint, target.host) = (Some(endpoint), host);
        }
        Ok(target)
    }

    pub fn endpoint(&self) -> &str {
        self.connection.endpoint.as_deref().unwrap_or("https://s3.amazonaws.com")
    }

    pub fn is_aws(&self) -> bool {
        self.host.is_empty()
            || [".amazonaws.com", ".amazonaws.com.cn", ".api.aws"].iter().any(|end| self.host.ends_with(end))
    }

    pub fn is_loopback(&self) -> bool {
        let address = self.host.trim_matches(['[', ']']).parse::<std::net::IpAddr>();
        self.host == "localhost" || address.is_ok_and(|address| address.is_loopback())
    }
}

/// S3's own endpoint in the environment or the profile, else the one for all services.
fn configured_endpoint(found: &aws_config::SdkConfig) -> Option<String> {
    let key = ServiceConfigKey::builder().service_id("S3").env("AWS_ENDPOINT_URL").profile("endpoint_url");
    let for_s3 =
        found.service_config().zip(key.build().ok()).and_then(|(config, key)| config.load_config(key));
    for_s3.or_else(|| found.endpoint_url().map(str::to_owned))
}

/// The URL in one spelling, since it is part of cache keys, and its host.
fn parse_endpoint(text: &str) -> Result<(String, String), StoreError> {
    if text.contains(['@', '?']) {
        // Not quoted: it may hold a password.
        return Err(StoreError::Config("the endpoint must hold no user name, password or query".into()));
    }
    let url =
        if text.contains("://") { text.parse() } else { format!("https://{text}").parse::<http::Uri>() };
    let parts = url.as_ref().ok().and_then(|url| Some((url.scheme_str()?, url.authority()?, url.path())));
    match parts {
        Some((scheme @ ("http" | "https"), authority, path)) if !authority.host().is_empty() => {
            let address = authority.as_str().to_ascii_lowercase();
            Ok((
                format!("{scheme}://{address}{}", path.trim_end_matches('/')),
                authority.host().to_ascii_lowercase(),
            ))
        }
        _ => Err(StoreError::Config(format!("the endpoint {text} isn't a URL such as https://host:9000"))),
    }
}

pub struct Session {
    pub client: Client,
    pub region: String,
    credentials: Option<Credentials>,
}

pub struct Sessions {
    target: Target,
    transport: SharedHttpClient,
    current: RwLock<Arc<Session>>,
    /// When the last load of credentials began. Held while loading, so that one load serves all.
    loaded: tokio::sync::Mutex<Instant>,
}

impl Sessions {
    pub async fn open(target: Target, transport: SharedHttpClient) -> Result<Self, StoreError> {
        let loaded = Instant::now().into();
        let credentials = credentials::load(&target).await?;
        let region = target.connection.region.as_deref().unwrap_or(FIRST_REGION);
        let current = RwLock::new(Session::new(&target, &transport, region, credentials));
        Ok(Self { target, transport, current, loaded })
    }

    pub fn endpoint(&self) -> &str {
        self.target.endpoint()
    }

    pub fn connection(&self) -> Connection {
        Connection { region: Some(self.current.read().region.clone()), ..self.target.connection.clone() }
    }

    /// Near the credentials' expiry one caller renews them, while the others go on with the old ones.
    pub async fn current(&self) -> Arc<Session> {
        let expiry = self.current.read().credentials.as_ref().and_then(Credentials::expiry);
        if expiry.is_some_and(|expiry| expiry < SystemTime::now() + RENEW_BEFORE_EXPIRY)
            && let Ok(mut loaded) = self.loaded.try_lock()
            && loaded.elapsed() > RENEW_INTERVAL
        {
            self.load(&mut loaded).await;
        }
        self.current.read().clone()
    }

    /// After `refused` was refused at a request sent at `sent`: whether there are other credentials now.
    pub async fn reload(&self, refused: &Session, sent: Instant) -> bool {
        let changed = || self.current.read().credentials != refused.credentials;
        let mut loaded = self.loaded.lock().await;
        if !changed() && *loaded <= sent {
            self.load(&mut loaded).await;
        }
        changed()
    }

    async fn load(&self, loaded: &mut Instant) {
        let began = Instant::now();
        match Box::pin(credentials::load(&self.target)).await {
            Ok(credentials) => {
                let mut current = self.current.write();
                if current.credentials != credentials {
                    *current = Session::new(&self.target, &self.transport, &current.region, credentials);
                }
            }
            Err(error) => tracing::warn!("keeping the credentials in use: {error}"),
        }
        *loaded = began;
    }

    pub fn move_to(&self, region: &str) {
        let mut current = self.current.write();
        if current.region != region {
            tracing::info!("the bucket is in region {region}");
            *current = Session::new(&self.target, &self.transport, region, current.credentials.clone());
        }
    }
}

impl Session {
    fn new(
        target: &Target,
        transport: &SharedHttpClient,
        region: &str,
        credentials: Option<Credentials>,
    ) -> Arc<Self> {
        let connection = &target.connection;
        // Retries, timeouts, checksums and the keeping of credentials are all ours.
        let mut config = aws_sdk_s3::Config::builder()
            .behavior_version(behavior())
            .http_client(transport.clone())
            .region(Region::new(region.to_owned()))
            .force_path_style(connection.path_style.unwrap_or(connection.endpoint.is_some()))
            .retry_config(RetryConfig::disabled())
            .timeout_config(TimeoutConfig::disabled())
            .stalled_stream_protection(StalledStreamProtectionConfig::disabled())
            .request_checksum_calculation(RequestChecksumCalculation::WhenRequired)
            .response_checksum_validation(ResponseChecksumValidation::WhenRequired)
            .identity_cache(IdentityCache::no_cache());
        match &connection.endpoint {
            Some(endpoint) => config.set_endpoint_url(Some(endpoint.clone())),
            None => config.set_use_fips(target.fips).set_use_dual_stack(target.dual_stack),
        };
        config.set_credentials_provider(credentials.clone().map(SharedCredentialsProvider::new));
        if credentials.is_none() {
            config = config.allow_no_auth();
        }
        if connection.requester_pays {
            config = config.interceptor(RequesterPays);
        }
        Arc::new(Self { client: Client::from_conf(config.build()), region: region.to_owned(), credentials })
    }
}

#[derive(Debug)]
struct RequesterPays;

impl Intercept for RequesterPays {
    fn name(&self) -> &'static str {
        "RequesterPays"
    }

    fn modify_before_signing(
        &self,
        context: &mut BeforeTransmitInterceptorContextMut<'_>,
        _: &RuntimeComponents,
        _: &mut ConfigBag,
    ) -> Result<(), BoxError> {
        context.request_mut().headers_mut().insert("x-amz-request-payer", "requester");
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn endpoints_get_one_spelling() {
        for (given, url) in [
            ("http://LocalHost:9000/", "http://localhost:9000"),
            ("store.example:9000", "https://store.example:9000"),
            ("http://[::1]:8080/s3/", "http://[::1]:8080/s3"),
        ] {
            assert_eq!(parse_endpoint(given).unwrap().0, url);
        }
    }

    #[test]
    fn bad_endpoints_are_refused_without_showing_a_password() {
        for given in ["ftp://host", "http://", "http://a b", "https://me:hunter2@host"] {
            assert!(!parse_endpoint(given).unwrap_err().to_string().contains("hunter2"));
        }
    }
}
