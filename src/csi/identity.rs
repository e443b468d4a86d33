//! Whose credentials a volume uses, and how they reach its daemon.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::Path;

use anyhow::{Context, bail, ensure};
use serde::{Deserialize, Serialize};

use super::messages::Publish;
use super::records::{digest, write_private};
use crate::config::{Patterns, Scheme};

/// The profile that has a volume's own S3 credentials. With a profile named, the AWS chain tries nothing else.
pub const PROFILE: &str = "volume";
const TOKENS: &str = "csi.storage.k8s.io/serviceAccount.tokens";
const NAMESPACE: &str = "csi.storage.k8s.io/pod.namespace";
const ACCOUNT: &str = "csi.storage.k8s.io/serviceAccount.name";

/// Keys of a Secret, and their names in a profile.
const KEYS: [(&str, &str); 3] = [
    ("AWS_ACCESS_KEY_ID", "aws_access_key_id"),
    ("AWS_SECRET_ACCESS_KEY", "aws_secret_access_key"),
    ("AWS_SESSION_TOKEN", "aws_session_token"),
];
/// Keys of a Secret that its daemon gets as they are.
const VARIABLES: &str = "AWS_ENDPOINT_URL_STS:HF_TOKEN:HF_ENDPOINT:AZURE_STORAGE_ACCOUNT:AZURE_STORAGE_ENDPOINT:\
    AZURE_STORAGE_KEY:AZURE_STORAGE_SAS_TOKEN";
/// Of the driver's variables for stores, only these reach a daemon that has other credentials.
const STORE_VARIABLES: &str = "AWS_*:AZURE_*:HF_*:HUGGING_FACE_*:IDENTITY_*:WARMFS_*";
const ADDRESSES: &str = "AWS_*REGION:AWS_ENDPOINT_URL*:AWS_CA_BUNDLE:AWS_USE_*:AWS_EC2_METADATA_DISABLED:\
    HF_ENDPOINT";

/// What stays the same while a volume is mounted.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Identity {
    Driver,
    Own { variables: BTreeMap<String, String> },
}

/// What a pod has shown. It may show others later.
pub struct Credentials {
    pub identity: Identity,
    /// Equal for pods that may read the same. A new token leaves it as it is, and new keys don't.
    pub digest: String,
    /// Lines of the profile.
    keys: Vec<(&'static str, String)>,
    token: Option<String>,
}

#[derive(Deserialize)]
struct Token {
    token: String,
}

/// The first of `names` that the volume's Secret has, less the newline that `echo` adds.
pub fn secret<'a>(request: &'a Publish, names: &[&str]) -> anyhow::Result<Option<&'a str>> {
    let given = |name: &&str| Some(request.secrets.get(*name)?.trim_start_matches('\u{feff}').trim());
    let value = names.iter().filter_map(given).find(|value| !value.is_empty());
    ensure!(
        !value.is_some_and(|it| it.contains(char::is_control)),
        "the secret's {} is not one line",
        names[0]
    );
    Ok(value)
}

impl Credentials {
    pub fn of(request: &Publish, scheme: Scheme, is_anonymous: bool) -> anyhow::Result<Self> {
        let (mut variables, mut keys, mut token, mut account) = (BTreeMap::new(), Vec::new(), None, None);
        for name in VARIABLES.split(':') {
            variables.extend(secret(request, &[name])?.map(|value| (name.to_owned(), value.to_owned())));
        }
        for (name, line) in KEYS {
            keys.extend(secret(request, &[name])?.map(|value| (line, value.to_owned())));
        }
        let has = |line: usize| keys.iter().any(|(name, _)| *name == KEYS[line].1);
        ensure!(keys.is_empty() || has(0) && has(1), "the secret needs both {} and {}", KEYS[0].0, KEYS[1].0);
        let role = request.context.get("roleArn").map(|role| role.trim());
        if let (true, Some(role)) = (keys.is_empty(), role.or(secret(request, &["AWS_ROLE_ARN"])?)) {
            ensure!(role.bytes().all(|byte| byte.is_ascii_graphic()), "roleArn is not an ARN");
            keys.push(("role_arn", role.to_owned()));
            token = Some(service_account_token(request)?);
            account = request.context.get(ACCOUNT).or(token.as_ref());
        }
        let is_own = is_anonymous
            || match scheme {
                Scheme::S3 => !keys.is_empty(),
                Scheme::Az => ["KEY", "SAS_TOKEN"]
                    .iter()
                    .any(|it| variables.contains_key(&format!("AZURE_STORAGE_{it}"))),
                Scheme::Hf | Scheme::File => true,
            };
        if !is_own {
            ensure!(
                request.secrets.keys().all(|name| name == TOKENS),
                "the secret has no credentials that warmfs knows"
            );
            return Ok(Self {
                identity: Identity::Driver,
                digest: "driver".into(),
                keys: Vec::new(),
                token: None,
            });
        }
        // Any pod can name any Secret of its namespace, so nothing finer than that can be kept apart.
        let namespace = request.context.get(NAMESPACE).filter(|_| !is_anonymous);
        let digest = digest(&(namespace, account, &keys, &variables, is_anonymous));
        Ok(Self { identity: Identity::Own { variables }, digest, keys, token })
    }

    /// Puts them where a daemon of `dir` looks when its own are refused or about to expire.
    pub fn store(&self, dir: &Path) -> std::io::Result<()> {
        let mut profile = format!("[{PROFILE}]\n");
        profile.extend(self.keys.iter().map(|(name, value)| format!("{name} = {value}\n")));
        if let Some(token) = &self.token {
            write_private(&dir.join("token"), token.as_bytes())?;
            profile += &format!("web_identity_token_file = {}\n", dir.join("token").display());
        }
        write_private(&dir.join("credentials"), profile.as_bytes())
    }
}

fn service_account_token(request: &Publish) -> anyhow::Result<String> {
    let text = request.secrets.get(TOKENS).or(request.context.get(TOKENS));
    let text = text.context("a role needs the pod's token: give the CSIDriver `tokenRequests`")?;
    // serde's message could quote it.
    let Ok(tokens) = serde_json::from_str::<BTreeMap<String, Token>>(text) else {
        bail!("{TOKENS} is malformed")
    };
    let token = tokens.get("sts.amazonaws.com").or(tokens.values().next());
    Ok(token.with_context(|| format!("{TOKENS} is empty"))?.token.clone())
}

impl Identity {
    /// The environment of a daemon whose credentials are in `dir`.
    pub fn environment(&self, dir: &Path) -> Vec<(OsString, OsString)> {
        let mut all: Vec<_> = std::env::vars_os().collect();
        let Self::Own { variables } = self else { return all };
        let (for_stores, addresses) = (Patterns::new(STORE_VARIABLES), Patterns::new(ADDRESSES));
        all.retain(|(name, _)| {
            let name = name.to_string_lossy().to_uppercase();
            !for_stores.matches(&name) || addresses.matches(&name)
        });
        all.extend(variables.iter().map(|(name, value)| (name.into(), value.into())));
        let places = [("HOME", ""), ("HF_HOME", ""), ("AWS_SHARED_CREDENTIALS_FILE", "credentials")];
        all.extend(places.map(|(name, file)| (name.into(), dir.join(file).into())));
        all
    }
}
