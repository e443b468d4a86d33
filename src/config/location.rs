//! `s3://bucket/prefix`.

use std::str::FromStr;

use super::ConfigError;

/// S3's limit.
pub const MAX_KEY_BYTES: usize = 1024;

/// A bucket and a key prefix that is empty or ends in `/`. Displays as `s3://bucket/prefix/`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Location {
    pub bucket: String,
    pub prefix: String,
}

impl std::fmt::Display for Location {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "s3://{}/{}", self.bucket, self.prefix)
    }
}

impl FromStr for Location {
    type Err = ConfigError;

    fn from_str(text: &str) -> Result<Self, ConfigError> {
        let refuse = |why: &str| {
            // A secret key may hold `/`, so with any `@` none of the text is repeated.
            let shown = if text.contains('@') { "the source".into() } else { format!("'{text}'") };
            Err(ConfigError::Malformed(format!("{shown} {why}")))
        };
        let rest = match text.split_once("://") {
            Some((scheme, rest)) if scheme.eq_ignore_ascii_case("s3") => rest,
            Some((scheme, _)) if scheme.starts_with("http") => {
                return refuse("is not s3://bucket/prefix; a server's address goes in -o endpoint=URL");
            }
            _ => return refuse("is not s3://bucket/prefix"),
        };
        let (bucket, prefix) = rest.split_once('/').unwrap_or((rest, ""));
        if bucket.is_empty() {
            return refuse("names no bucket");
        }
        if bucket.len() > 255 || !bucket.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c)) {
            return refuse("has a bad bucket name: use letters, digits, '.', '_' and '-'");
        }
        let prefix = prefix.trim_matches('/');
        if prefix.len() >= MAX_KEY_BYTES {
            return Err(ConfigError::Malformed(format!("a prefix must be under {MAX_KEY_BYTES} bytes")));
        }
        if prefix.split('/').any(|part| part == "." || part == "..") {
            return refuse("has '.' or '..' in its prefix");
        }
        let prefix = if prefix.is_empty() { String::new() } else { format!("{prefix}/") };
        Ok(Self { bucket: bucket.into(), prefix })
    }
}
