//! Reads credentials afresh from wherever they are kept.

use std::time::Duration;

use aws_config::ecs::EcsCredentialsProvider;
use aws_config::environment::EnvironmentVariableCredentialsProvider;
use aws_config::imds::credentials::ImdsCredentialsProvider;
use aws_config::meta::credentials::CredentialsProviderChain;
use aws_config::profile::ProfileFileCredentialsProvider;
use aws_config::provider_config::ProviderConfig;
use aws_config::web_identity_token::WebIdentityTokenCredentialsProvider;
use aws_credential_types::Credentials;
use aws_credential_types::provider::error::CredentialsError;
use aws_credential_types::provider::{self, ProvideCredentials};
use aws_sdk_s3::config::Region;

use super::login;
use super::target::{Target, behavior};
use crate::origin::StoreError;
use crate::origin::transport;
use crate::origin::wire::root_cause;

const LOAD_TIMEOUT: Duration = Duration::from_secs(30);

/// `None` for `anonymous`. The providers are new each time, because they keep the files that they parsed.
pub async fn load(target: &Target) -> Result<Option<Credentials>, StoreError> {
    if target.connection.anonymous {
        return Ok(None);
    }
    let chain = chain(target)?;
    let profile = target.connection.profile.as_deref();
    let problem = match (tokio::time::timeout(LOAD_TIMEOUT, ask(chain, profile)).await, profile) {
        (Ok(Ok(credentials)), _) => return Ok(Some(credentials)),
        (Ok(Err(CredentialsError::CredentialsNotLoaded(_))), None) => "found no credentials; set \
            AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or the option profile, or anonymous for a public bucket"
            .to_owned(),
        (Ok(Err(CredentialsError::CredentialsNotLoaded(_))), Some(profile)) => {
            format!("found no credentials in profile {profile}; check ~/.aws/credentials and ~/.aws/config")
        }
        (Ok(Err(error)), _) => format!("cannot load credentials: {}", root_cause(&error)),
        (Err(_), _) => format!("cannot load credentials: their source was silent for {LOAD_TIMEOUT:?}"),
    };
    Err(StoreError::Config(problem))
}

async fn ask(chain: CredentialsProviderChain, profile: Option<&str>) -> provider::Result {
    let outcome = chain.provide_credentials().await;
    // That is what the SDK makes of a profile from `aws login`.
    if matches!(outcome, Err(CredentialsError::InvalidConfiguration(_)))
        && let Some(cli) = login::provider(profile).await
    {
        return cli.provide_credentials().await.map_err(|error| {
            let cause = root_cause(&error);
            CredentialsError::provider_error(format!(
                "a profile from `aws login` needs the AWS CLI on PATH, and a live session: {cause}"
            ))
        });
    }
    outcome
}

fn chain(target: &Target) -> Result<CredentialsProviderChain, StoreError> {
    let config = ProviderConfig::without_region()
        .with_region(target.connection.region.clone().map(Region::new))
        .with_behavior_version(Some(behavior()))
        .with_http_client(transport::for_credentials(&target.connection)?);
    let profile = ProfileFileCredentialsProvider::builder().configure(&config);
    // As in the AWS CLI, a profile that is asked for by name beats keys in the environment.
    if let Some(name) = &target.connection.profile {
        return Ok(CredentialsProviderChain::first_try("profile", profile.profile_name(name).build()));
    }
    let direct = config.clone().with_http_client(transport::direct(&target.connection)?);
    let chain =
        CredentialsProviderChain::first_try("environment", EnvironmentVariableCredentialsProvider::new())
            .or_else("profile", profile.build())
            .or_else(
                "web identity",
                WebIdentityTokenCredentialsProvider::builder().configure(&config).build(),
            )
            .or_else("container", EcsCredentialsProvider::builder().configure(&direct).build());
    // An instance's role is of no use at another store, and off EC2 asking for it stalls for seconds.
    Ok(if target.is_aws() {
        chain.or_else("instance", ImdsCredentialsProvider::builder().configure(&direct).build())
    } else {
        chain
    })
}
