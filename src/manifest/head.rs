//! `_SUCCESS.json`: telling ours from someone else's, and reading it.

use std::borrow::Cow;
use std::collections::HashSet;
use std::io::Read;
use std::path::Path;

use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

use super::file::{self, settle_version};
use super::{ArchiveTable, Digest, FORMAT, File, MANIFEST_NAME, MAX_HEAD_BYTES, ManifestError, Pack, Part};
use crate::config::Location;

/// How much of a broken or oversized `_SUCCESS.json` is searched for signs that it is a manifest.
pub(super) const SNIFF_BYTES: usize = 64 << 10;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    #[default]
    #[serde(alias = "PENDING", alias = "Pending")]
    Pending,
    #[serde(alias = "COMPLETE", alias = "Complete")]
    Complete,
}

/// A revision that another was made from.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Input {
    pub source: String,
    /// Absent for a prefix that had no manifest.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub manifest_sha256: Option<Digest>,
    /// For a repository on the Hub.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub commit: Option<String>,
}

/// The process that is writing a pending revision.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Holder {
    /// Random, and the same for one whole run.
    pub id: String,
    /// `publish` or `seal`.
    pub command: String,
    pub host: String,
    /// Names one boot and one process namespace: where it is equal, `pid` means the same.
    pub machine: String,
    pub pid: u32,
    /// Grows while the process lives.
    pub beat: u64,
    /// How long others wait for a beat before they take over. 0 once it has given up.
    pub lease_seconds: u64,
}

impl Holder {
    pub fn is_sealing(&self) -> bool {
        self.command == "seal"
    }
}

/// A parsed `_SUCCESS.json`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Head {
    /// The manifest hash: of the stored bytes, which name every part by its own hash.
    #[serde(skip)]
    pub sha256: Digest,
    /// Whether it was found somewhere other than its `location`.
    #[serde(skip)]
    pub(super) is_copy: bool,
    pub status: Status,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub created: Option<String>,
    /// Where it was written, and so where its ETags and version ids hold.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub location: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub holder: Option<Holder>,
    #[serde(default, deserialize_with = "or_empty", skip_serializing_if = "Vec::is_empty")]
    pub inputs: Vec<Input>,
    /// The number of entries. [`Files`](super::Files) checks it at the end; until then it is a hint.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub file_count: Option<u64>,
    /// A hint.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub total_bytes: Option<u64>,
    #[serde(default, deserialize_with = "or_empty", skip_serializing_if = "Vec::is_empty")]
    pub packs: Vec<Pack>,
    #[serde(default, deserialize_with = "tables_or_none", skip_serializing_if = "Vec::is_empty")]
    pub archives: Vec<ArchiveTable>,
    /// Whether the parts, one after another, are in path order and so can be streamed.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub sorted: bool,
    #[serde(default, deserialize_with = "or_empty", skip_serializing_if = "Vec::is_empty")]
    pub parts: Vec<Part>,
    /// The entries, sorted, where there are no parts. [`Files`](super::Files) reads either form.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub files: Option<Vec<File>>,
}

fn or_empty<'de, D: serde::Deserializer<'de>, T: Deserialize<'de>>(from: D) -> Result<Vec<T>, D::Error> {
    Ok(Option::deserialize(from)?.unwrap_or_default())
}

/// Another tool's manifest may have a field of that name, and unknown fields are ignored.
fn tables_or_none<'de, D: serde::Deserializer<'de>>(from: D) -> Result<Vec<ArchiveTable>, D::Error> {
    Ok(serde_json::from_value(serde_json::Value::deserialize(from)?).unwrap_or_default())
}

/// The fields that tell a manifest of any format from other JSON.
#[derive(Deserialize)]
struct Marks {
    format: f64,
    status: Option<String>,
    files: Option<IgnoredAny>,
    parts: Option<IgnoredAny>,
}

impl Head {
    /// Reads the `_SUCCESS.json` found at `location`. `None`: it is someone else's, an ordinary file.
    pub fn parse(bytes: &[u8], location: &Location) -> Result<Option<Self>, ManifestError> {
        Self::parse_at(bytes, Some(location))
    }

    /// Blocking. Reads the `_SUCCESS.json` of a local copy. `None`: there is none, or it is someone else's.
    pub fn read(directory: &Path) -> Result<Option<Self>, ManifestError> {
        let (path, mut bytes) = (directory.join(MANIFEST_NAME), Vec::new());
        if !path.is_file() {
            return Ok(None);
        }
        std::fs::File::open(path)
            .and_then(|stored| stored.take(MAX_HEAD_BYTES + 1).read_to_end(&mut bytes))
            .map_err(|cause| ManifestError::invalid(MANIFEST_NAME, cause))?;
        Self::parse_at(&bytes, None)
    }

    pub fn pending(holder: Holder) -> Self {
        Self { holder: Some(holder), ..Self::default() }
    }

    fn parse_at(bytes: &[u8], location: Option<&Location>) -> Result<Option<Self>, ManifestError> {
        let invalid = |reason: &dyn std::fmt::Display| ManifestError::invalid(MANIFEST_NAME, reason);
        if bytes.len() as u64 > MAX_HEAD_BYTES {
            return Self::oversized(bytes);
        }
        let text = utf8(bytes);
        // Taking a damaged manifest for an ordinary file would silently turn the checks off.
        let signs = Signs::of(&text);
        let is_object = text.trim_ascii_start().starts_with(b"{");
        let marks: Marks = match serde_json::from_slice(&text) {
            Ok(marks) if is_object => marks,
            Err(cause) if signs.are_clear() || is_object && !cause.is_data() && signs.are_likely() => {
                return Err(invalid(&cause));
            }
            _ => return Ok(None),
        };
        let has_status = marks.status.is_some_and(|s| matches!(&*s.to_lowercase(), "pending" | "complete"));
        if marks.format > FORMAT as f64 && (has_status || marks.files.is_some() || marks.parts.is_some()) {
            return Err(ManifestError::Newer(marks.format.ceil() as u64));
        }
        if marks.format != FORMAT as f64 || !has_status && !signs.are_clear() {
            return Ok(None);
        }
        let mut head: Self = serde_json::from_slice(&text).map_err(|cause| invalid(&cause))?;
        head.sha256 = Digest::of(bytes);
        head.is_copy = head.location.is_some() && head.location != location.map(Location::to_string);
        head.settle().map_err(|reason| invalid(&reason))?;
        Ok(Some(head))
    }

    /// Judges a `_SUCCESS.json` above the size limit by its first bytes.
    pub(super) fn oversized(start: &[u8]) -> Result<Option<Self>, ManifestError> {
        if !Signs::of(&utf8(&start[..start.len().min(SNIFF_BYTES)])).are_likely() {
            return Ok(None);
        }
        let reason = format!("it is over the limit of {} MiB; list the files in parts", MAX_HEAD_BYTES >> 20);
        Err(ManifestError::invalid(MANIFEST_NAME, reason))
    }

    pub fn is_complete(&self) -> bool {
        self.status == Status::Complete
    }

    /// The bytes to store.
    pub fn encode(&self) -> serde_json::Result<Vec<u8>> {
        #[derive(Serialize)]
        struct Stored<'a> {
            format: u64,
            #[serde(flatten)]
            head: &'a Head,
        }
        let mut bytes = serde_json::to_vec(&Stored { format: FORMAT, head: self })?;
        bytes.push(b'\n');
        Ok(bytes)
    }

    fn settle(&mut self) -> Result<(), String> {
        match &self.files {
            None if self.parts.is_empty() && self.is_complete() => {
                return Err("it is complete, but has neither \"files\" nor \"parts\"".into());
            }
            Some(files) if !files.is_empty() && !self.parts.is_empty() => {
                return Err("it has both \"files\" and \"parts\"".into());
            }
            _ => {}
        }
        let mut seen = HashSet::new();
        if let Some(part) = self.parts.iter().find(|part| !seen.insert(part.sha256)) {
            return Err(file::duplicate(&part.path()));
        }
        for pack in &mut self.packs {
            settle_version(&mut pack.etag, &mut pack.version_id, self.is_copy)
                .map_err(|reason| format!("{} {reason}", pack.path()))?;
        }
        if let Some(mut files) = self.files.take() {
            files.iter_mut().try_for_each(|file| file.settle(self))?;
            file::sort(&mut files)?;
            self.files = Some(files);
        }
        Ok(())
    }
}

/// Without its byte order mark. Windows PowerShell saves UTF-16.
fn utf8(bytes: &[u8]) -> Cow<'_, [u8]> {
    let (rest, unit): (_, fn([u8; 2]) -> u16) = match bytes {
        [0xff, 0xfe, rest @ ..] => (rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => (rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => return Cow::Borrowed(rest),
    };
    let units: Vec<u16> = rest.as_chunks().0.iter().copied().map(unit).collect();
    Cow::Owned(String::from_utf16_lossy(&units).into_bytes())
}

/// What the start of a text shows of being meant as a manifest, whether or not it parses.
struct Signs {
    format: bool,
    status: bool,
    list: bool,
}

impl Signs {
    fn of(text: &[u8]) -> Self {
        let mut start = String::from_utf8_lossy(&text[..text.len().min(SNIFF_BYTES)]).into_owned();
        start.retain(|c| !c.is_whitespace() && !matches!(c, '"' | '\''));
        let has = |sign: &str| start.contains(sign);
        Self {
            format: ('1'..='9')
                .any(|digit| has(&format!("{{format:{digit}")) || has(&format!(",format:{digit}"))),
            status: has("status:complete") || has("status:pending"),
            list: (has("files:[{") && has("path:") || has("parts:[{")) && has("sha256:"),
        }
    }

    fn are_clear(&self) -> bool {
        self.format && self.list
    }

    /// Enough for a text that breaks off, since the other signs may be in what is missing.
    fn are_likely(&self) -> bool {
        self.format && self.status || self.list
    }
}
