//! The files of one commit.

use std::collections::HashSet;
use std::time::{SystemTime, UNIX_EPOCH};

use hex::FromHex;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::client::{Client, follow};
use crate::origin::http::{Fault, collect, encode_name, encode_path, header};
use crate::origin::policy::{Call, Kind, Service};
use crate::origin::{ListPage, ListRequest, Listed, Result, StoreError};

/// The answer about a revision names every file of the repository.
const MOST_ANSWER_BYTES: u64 = 256 << 20;

pub struct Tree {
    pub commit: String,
    /// Sorted by key.
    files: Vec<Listed>,
}

#[derive(Deserialize)]
struct Revision {
    sha: String,
    #[serde(rename = "lastModified")]
    modified: Option<String>,
}

#[derive(Deserialize)]
struct Entry {
    r#type: String,
    path: String,
    #[serde(default)]
    size: u64,
    /// Git's hash.
    #[serde(default)]
    oid: String,
    lfs: Option<Large>,
}

#[derive(Deserialize)]
struct Large {
    /// The SHA-256 of the content.
    oid: String,
}

impl Tree {
    /// `revision` is as in a source, where `/` may be written `%2F`.
    pub async fn fetch(client: &Client, revision: &str, prefix: &str) -> Result<Self> {
        let (repository, endpoint) = (client.repository(), &client.access().endpoint);
        let api = format!(
            "{endpoint}/api/{}{repository}",
            if repository.starts_with("datasets/") { "" } else { "models/" }
        );
        let missing = |error: StoreError, what: String| match &error {
            StoreError::Refused { status: 404, code, .. } => {
                let what = if code == "RepoNotFound" { format!("repository {repository}") } else { what };
                StoreError::NoSource(format!(
                    "there is no {what} at {endpoint}, or the token may not read it"
                ))
            }
            _ => error,
        };
        let revision = percent_encoding::percent_decode_str(revision).decode_utf8_lossy();
        let url = format!("{api}/revision/{}", encode_name(&revision));
        let found = ask::<Revision>(client, prefix, &url).await;
        let Revision { sha: commit, modified } =
            found.map_err(|error| missing(error, format!("revision {revision} of {repository}")))?.0;
        if commit.is_empty() || !commit.bytes().all(|digit| digit.is_ascii_hexdigit()) {
            return Err(bad(client, prefix, "it names no commit".into()));
        }
        let modified =
            modified.and_then(|time| humantime::parse_rfc3339_weak(&time).ok()).unwrap_or(UNIX_EPOCH);
        let path = encode_path(format!("/{prefix}").trim_end_matches('/'));
        let mut next = Some(format!("{api}/tree/{commit}{path}?recursive=true&limit=1000"));
        let (mut files, mut seen) = (Vec::new(), HashSet::new());
        while let Some(url) = next {
            let page = ask::<Vec<Entry>>(client, prefix, &url).await;
            let entries;
            (entries, next) =
                page.map_err(|error| missing(error, format!("directory {prefix:?} in {repository}")))?;
            for entry in
                entries.into_iter().filter(|entry| entry.r#type == "file" && entry.path.starts_with(prefix))
            {
                files.push(entry.listed(client, modified)?);
            }
            if !seen.insert(url) {
                return Err(StoreError::endless_listing(repository, prefix));
            }
        }
        files.sort_unstable_by(|a, b| a.key.cmp(&b.key));
        files.dedup_by(|a, b| a.key == b.key);
        Ok(Self { commit, files })
    }

    pub fn file(&self, key: &str) -> Option<&Listed> {
        self.files.get(self.files.binary_search_by(|file| file.key.as_str().cmp(key)).ok()?)
    }

    pub fn page(&self, request: &ListRequest) -> ListPage {
        let (prefix, after, mut page) = (&request.prefix, request.after(), ListPage::default());
        let mut left =
            &self.files[self.files.partition_point(|file| file.key < *prefix || *file.key <= *after)..];
        let mut last = after;
        while let Some(file) = left.first().filter(|file| file.key.starts_with(prefix)) {
            if page.objects.len() + page.prefixes.len() == request.most_keys() {
                page.next = Some(last.to_owned());
                break;
            }
            match file.key[prefix.len()..].find('/').filter(|_| request.delimiter) {
                Some(slash) => {
                    last = &file.key[..=prefix.len() + slash];
                    page.prefixes.extend((last > after).then(|| last.to_owned()));
                    left = &left[left.partition_point(|file| file.key.starts_with(last))..];
                }
                None => {
                    (last, left) = (&file.key, &left[1..]);
                    page.objects.push(file.clone());
                }
            }
        }
        page
    }
}

impl Entry {
    fn listed(self, client: &Client, modified: SystemTime) -> Result<Listed> {
        let Self { path: key, size, oid, lfs, .. } = self;
        let (etag, sha256) = match lfs {
            // That is how the Hub lists a gated repository to those who may not read it.
            Some(Large { oid }) if oid.starts_with('*') => {
                let refusal = crate::origin::http::Refusal::new(403, "GatedRepo", "the repository is gated");
                return Err(client.explain(format!("GET {}", client.url(&key)), refusal));
            }
            Some(Large { oid }) => (oid.clone(), <[u8; 32]>::from_hex(oid).map(Some)),
            None => (oid.clone(), <[u8; 20]>::from_hex(oid).map(|_| None)),
        };
        let sha256 = sha256.map_err(|_| bad(client, &key, "it gives no hash for the file".into()))?;
        if i64::try_from(size).is_err() {
            return Err(bad(client, &key, "it is larger than a file can be".into()));
        }
        Ok(Listed {
            key,
            size,
            etag: etag.to_ascii_lowercase(),
            modified,
            sha256,
            attributes: Default::default(),
        })
    }
}

fn bad(client: &Client, key: &str, problem: String) -> StoreError {
    StoreError::BadReply { action: format!("LIST {}", client.url(key)), problem }
}

/// The answer, and the URL of its next page.
async fn ask<T: DeserializeOwned + Send>(
    client: &Client,
    prefix: &str,
    url: &str,
) -> Result<(T, Option<String>)> {
    let mut call = Call::new(client, Kind::List, prefix);
    let progress = &call.progress.clone();
    let ask = |_| async move {
        let (response, url) = client.get(url, None).await?;
        let links =
            header(&response, "link").unwrap_or_default().split('<').filter_map(|link| link.split_once('>'));
        let next =
            links.filter(|(_, kind)| kind.replace('"', "").contains("rel=next")).map(|(url, _)| url).next();
        let next = next.map(|next| follow(&url.parse().unwrap_or_default(), next)).transpose()?;
        let text = collect(response.into_body(), "the Hub's answer", MOST_ANSWER_BYTES, progress).await?;
        let problem =
            |error| Fault::BadReply(format!("it isn't what the Hub sends, so check HF_ENDPOINT: {error}"));
        Ok((serde_json::from_slice(&text).map_err(problem)?, next))
    };
    Ok(call.hold(&(), ask).await?.0)
}
