//! Sources: `s3://bucket/prefix`, `file:///path`, `hf://org/name@revision/path` and `az://container/prefix`.

use std::str::FromStr;

use super::ConfigError;

/// S3's limit.
pub const MAX_KEY_BYTES: usize = 1024;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Scheme {
    #[default]
    S3,
    File,
    Hf,
    Az,
}

impl Scheme {
    pub fn is_s3(&self) -> bool {
        *self == Self::S3
    }
}

/// Displays as `scheme://bucket/prefix`.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Location {
    pub scheme: Scheme,
    /// A bucket, a container, or a repository with its revision. Empty for a directory.
    pub bucket: String,
    /// Empty, or ends in `/`. A directory's is its absolute path without the first `/`.
    pub prefix: String,
}

impl Location {
    /// The same repository at that commit, if there is one.
    pub fn at_commit(self, commit: Option<&str>) -> Self {
        let repository = self.bucket.split('@').next().unwrap_or_default();
        Self { bucket: commit.map_or(self.bucket.clone(), |commit| format!("{repository}@{commit}")), ..self }
    }

    /// Where a `file://` source is.
    pub fn directory(&self) -> Option<std::path::PathBuf> {
        (self.scheme == Scheme::File).then(|| format!("/{}", self.prefix).into())
    }
}

impl std::fmt::Display for Location {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        serde::Serialize::serialize(&self.scheme, &mut *f)?;
        write!(f, "://{}/{}", self.bucket, self.prefix)
    }
}

impl FromStr for Location {
    type Err = ConfigError;

    fn from_str(text: &str) -> Result<Self, ConfigError> {
        parse(text).map_err(|why| {
            // A secret key may hold `/`, so with any `@` none of the text is repeated.
            let shown = if text.contains('@') { "the source".into() } else { format!("'{text}'") };
            ConfigError::Malformed(format!("{shown} {why}"))
        })
    }
}

fn parse(text: &str) -> Result<Location, String> {
    let (scheme, rest) = text.split_once("://").unwrap_or_default();
    let (scheme, (bucket, prefix)) = match &*scheme.to_ascii_lowercase() {
        "s3" | "s3a" => (Scheme::S3, bucket(rest, "bucket")?),
        "az" => (Scheme::Az, bucket(rest, "container")?),
        "hf" => (Scheme::Hf, repository(rest)?),
        "file" if rest.starts_with('/') => (Scheme::File, ("", rest)),
        "file" => return Err("needs an absolute path, and so three slashes: file:///path".into()),
        "http" | "https" => {
            return Err("is not s3://bucket/prefix; a server's address goes in -o endpoint=URL".into());
        }
        _ => {
            return Err(
                "is not s3://bucket/prefix, file:///path, hf://org/name or az://container/prefix".into()
            );
        }
    };
    // In a bucket, `a//b` is another key than `a/b`.
    let names = prefix.trim_matches('/').split_terminator('/');
    let names: Vec<_> = names.filter(|name| scheme != Scheme::File || !name.is_empty()).collect();
    if names.iter().any(|name| matches!(*name, "." | "..")) {
        return Err("has '.' or '..' in its prefix".into());
    }
    let prefix: String = names.into_iter().flat_map(|name| [name, "/"]).collect();
    if prefix.len() > MAX_KEY_BYTES {
        return Err(format!("is too long: a prefix must be under {MAX_KEY_BYTES} bytes"));
    }
    Ok(Location { scheme, bucket: bucket.into(), prefix })
}

fn is_plain(name: &str) -> bool {
    (1..=255).contains(&name.len()) && name.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
}

fn bucket<'a>(rest: &'a str, word: &str) -> Result<(&'a str, &'a str), String> {
    match rest.split_once('/').unwrap_or((rest, "")) {
        ("", _) => Err(format!("names no {word}")),
        (name, prefix) if is_plain(name) => Ok((name, prefix)),
        _ => Err(format!("has a bad {word} name: use letters, digits, '.', '_' and '-'")),
    }
}

/// Splits off `[datasets/]ORG/NAME[@REVISION]`. As in the Hub's own client, a `/` in a revision is written `%2F`,
/// except in `refs/pr/1` and `refs/convert/parquet`.
fn repository(rest: &str) -> Result<(&str, &str), String> {
    let parts: Vec<_> = rest.split('/').collect();
    let kind = usize::from(parts[0] == "datasets");
    let bad = || "is not hf://[datasets/]ORG/NAME[@REVISION][/PATH]".to_owned();
    let [org, named, after @ ..] = &parts[kind..] else { return Err(bad()) };
    let (name, revision) = named.split_once('@').unwrap_or((named, "main"));
    if ![*org, name].iter().all(|name| is_plain(name) && !name.starts_with('.')) || revision.is_empty() {
        return Err(bad());
    }
    let is_ref = revision == "refs" && matches!(after, ["pr" | "convert", _, ..]);
    let len: usize = parts[..kind + if is_ref { 4 } else { 2 }].iter().map(|part| part.len() + 1).sum();
    Ok(rest.split_at(len - 1))
}
