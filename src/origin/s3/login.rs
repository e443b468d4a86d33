//! Profiles that `aws login` made. The AWS CLI keeps and renews their sessions, so it is asked.

use std::iter::successors;

use aws_config::credential_process::CredentialProcessProvider;
use aws_runtime::env_config::file::EnvConfigFiles;
use aws_types::os_shim_internal::{Env, Fs};

/// The source of credentials for the profile in use, if that rests on a login, itself or through roles.
pub async fn provider(profile: Option<&str>) -> Option<CredentialProcessProvider> {
    let chosen = profile.map(|name| name.to_owned().into());
    let all = aws_config::profile::load(&Fs::real(), &Env::real(), &EnvConfigFiles::default(), chosen)
        .await
        .ok()?;
    let used = all.get_profile(all.selected_profile())?;
    let sources = successors(Some(used), |profile| all.get_profile(profile.get("source_profile")?));
    // Profiles can name each other in a circle.
    sources.take(all.profiles().count()).find(|profile| profile.get("login_session").is_some())?;
    // The parser admits no name that a shell would read as anything else.
    let command = format!("aws configure export-credentials --format process --profile={}", used.name());
    Some(CredentialProcessProvider::new(command))
}
