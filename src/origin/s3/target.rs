//! Where requests go: the endpoint and the region, from the options and the AWS configuration.

use aws_config::environment::EnvironmentVariableRegionProvider;
use aws_config::meta::region::RegionProviderChain;
use aws_config::profile::ProfileFileRegionProvider;
use aws_sdk_s3::config::{BehaviorVersion, Region};
use aws_types::service_config::ServiceConfigKey;

use super::region;
use crate::config::Connection;
use crate::origin::StoreError;
use crate::origin::transport;

/// Signed for until the store names the bucket's own region.
pub const FIRST_REGION: &str = "us-east-1";

/// Pinned, since the SDK's defaults move with it.
pub fn behavior() -> BehaviorVersion {
    BehaviorVersion::v2026_12_14()
}

/// The options of a connection, completed from the AWS environment and configuration files.
pub struct Target {
    pub connection: Connection,
    /// Empty for AWS's own endpoints.
    host: String,
    pub fips: Option<bool>,
    pub dual_stack: Option<bool>,
}

impl Target {
    pub async fn resolve(given: &Connection) -> Result<Self, StoreError> {
        let variable = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
        let mut connection = given.clone();
        // Noted so that `recover` finds the same credentials; keys in the environment would beat it.
        if variable("AWS_ACCESS_KEY_ID").is_none() {
            connection.profile = connection.profile.or_else(|| variable("AWS_PROFILE"));
        }
        let mut target = Self::unresolved(connection);

        let mut loader = aws_config::defaults(behavior()).no_credentials();
        let mut profile_region = ProfileFileRegionProvider::builder();
        if let Some(profile) = &given.profile {
            loader = loader.profile_name(profile);
            profile_region = profile_region.profile_name(profile);
        }
        // The SDK's own chain would go on to ask the instance, whatever the endpoint.
        let configured_region = RegionProviderChain::first_try(given.region.clone().map(Region::new))
            .or_else(EnvironmentVariableRegionProvider::new())
            .or_else(profile_region.build());
        let found = loader.region(configured_region).http_client(transport::direct(given)?).load().await;

        target.connection.region = found.region().map(Region::to_string);
        let ca_bundle = || std::path::absolute(setting(&found, "AWS_CA_BUNDLE", "ca_bundle")?).ok();
        target.connection.ca_bundle = given.ca_bundle.clone().or_else(ca_bundle);
        (target.fips, target.dual_stack) = (found.use_fips(), found.use_dual_stack());
        let endpoint = given.endpoint.clone().or_else(|| configured_endpoint(&found));
        if let Some(endpoint) = endpoint.filter(|endpoint| !endpoint.is_empty()) {
            let (endpoint, host) = parse_endpoint(&endpoint)?;
            (target.connection.endpoint, target.host) = (Some(endpoint), host);
        }
        let metadata = region::metadata_client(&target.connection)?;
        target.connection.region = Some(region::choose(&target.connection, variable, &metadata).await);
        Ok(target)
    }

    pub fn unresolved(connection: Connection) -> Self {
        Self { connection, host: String::new(), fips: None, dual_stack: None }
    }

    pub fn is_path_style(&self) -> bool {
        self.connection.path_style.unwrap_or(self.connection.endpoint.is_some())
    }

    /// For the SDK, which joins a bucket's name to the endpoint's path as it is.
    pub fn base_url(&self) -> Option<String> {
        self.connection.endpoint.as_ref().map(|endpoint| format!("{endpoint}/"))
    }

    pub fn endpoint(&self) -> &str {
        self.connection.endpoint.as_deref().unwrap_or("https://s3.amazonaws.com")
    }

    pub fn is_aws(&self) -> bool {
        self.host.is_empty()
            || [".amazonaws.com", ".amazonaws.com.cn", ".api.aws"].iter().any(|end| self.host.ends_with(end))
    }

    pub fn is_loopback(&self) -> bool {
        transport::is_loopback(&self.host)
    }
}

/// What holds for S3 in the environment, or else in the profile.
fn setting(found: &aws_config::SdkConfig, variable: &str, property: &str) -> Option<String> {
    let key = ServiceConfigKey::builder().service_id("S3").env(variable).profile(property);
    found.service_config()?.load_config(key.build().ok()?)
}

/// S3's own endpoint in the environment or the profile, else the one for all services.
fn configured_endpoint(found: &aws_config::SdkConfig) -> Option<String> {
    setting(found, "AWS_ENDPOINT_URL", "endpoint_url").or_else(|| found.endpoint_url().map(str::to_owned))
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
