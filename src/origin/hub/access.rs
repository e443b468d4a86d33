//! The Hub's address and the user's token, from where the Hub's own client takes them.

use std::path::PathBuf;

use http::HeaderValue;

use crate::origin::http::{endpoint, variable};
use crate::origin::{Result, StoreError};

pub struct Access {
    /// Without a closing `/`.
    pub endpoint: String,
    authorization: Option<HeaderValue>,
}

impl Access {
    pub fn from_environment(is_anonymous: bool) -> Result<Self> {
        let url = variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into());
        let is_withheld = variable("HF_HUB_DISABLE_IMPLICIT_TOKEN")
            .is_some_and(|value| matches!(&*value.to_lowercase(), "1" | "on" | "yes" | "true"));
        let token = if is_anonymous || is_withheld { None } else { token()? };
        let header = |(place, token): (String, String)| match HeaderValue::try_from(format!("Bearer {token}"))
        {
            Ok(header) if token.bytes().all(|byte| byte.is_ascii_graphic()) => Ok(header),
            _ => Err(StoreError::Config(format!("the token in {place} holds characters that no token has"))),
        };
        Ok(Self { endpoint: endpoint("HF_ENDPOINT", &url)?, authorization: token.map(header).transpose()? })
    }

    /// The header for a request to `url`, if that has the Hub's scheme, host and port.
    pub fn authorization(&self, url: &http::Uri) -> Option<&HeaderValue> {
        let hub: http::Uri = self.endpoint.parse().ok()?;
        self.authorization
            .as_ref()
            .filter(|_| (url.scheme(), url.authority()) == (hub.scheme(), hub.authority()))
    }

    pub fn has_token(&self) -> bool {
        self.authorization.is_some()
    }
}

/// Where it was found, and the token.
fn token() -> Result<Option<(String, String)>> {
    let given = ["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"]
        .into_iter()
        .find_map(|name| Some((name.into(), variable(name)?)));
    let (None, Some(path)) = (&given, token_path()) else { return Ok(given) };
    match std::fs::read_to_string(&path) {
        Ok(text) => {
            let token = text.trim_start_matches('\u{feff}').trim();
            Ok((!token.is_empty()).then(|| (path.display().to_string(), token.to_owned())))
        }
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(None),
        Err(error) => {
            Err(StoreError::Config(format!("cannot read the token in {}: {error}", path.display())))
        }
    }
}

fn token_path() -> Option<PathBuf> {
    let path = |name| {
        let given = PathBuf::from(variable(name)?);
        given.strip_prefix("~").map_or(Some(given.clone()), |rest| Some(std::env::home_dir()?.join(rest)))
    };
    let cache = || path("XDG_CACHE_HOME").or_else(|| Some(std::env::home_dir()?.join(".cache")));
    let home = || path("HF_HOME").or_else(|| Some(cache()?.join("huggingface")));
    path("HF_TOKEN_PATH").or_else(|| Some(home()?.join("token")))
}
