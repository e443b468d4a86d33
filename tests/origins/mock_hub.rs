//! The parts of the Hub that a mount uses, and a CDN at another address.

use std::sync::Arc;

use parking_lot::Mutex;
use rig::{Action, Proxy, Reply, Request};
use serde_json::json;
use sha1::{Digest, Sha1};

use super::*;

const PAGE_ENTRIES: usize = 500;
/// Larger files are on the CDN.
const GIT_BYTES: usize = 3 << 20;

pub struct Hub {
    rig: Rig,
    pub hub: Proxy,
    pub cdn: Proxy,
    pub state: Arc<Mutex<State>>,
}

#[derive(Default)]
pub struct State {
    /// Each commit's files. `main` is the last.
    pub commits: Vec<Files>,
    /// The one that a request must bring.
    pub token: Option<String>,
    /// The CDN takes no URL with another.
    pub signature: u32,
    /// Sent in place of a file's bytes.
    pub forged: Files,
    /// How many requests to the Hub are yet to get a 429.
    pub limited: u32,
}

pub fn commit(number: usize) -> String {
    format!("{number:040x}")
}

fn refusal(status: u16, code: &str) -> Reply {
    Reply::new(status, "{}").header("x-error-code", code).header("x-error-message", "as the Hub says it")
}

fn entry(path: &str, bytes: &[u8]) -> serde_json::Value {
    let oid = hex::encode(
        Sha1::new().chain_update(format!("blob {}\0", bytes.len())).chain_update(bytes).finalize(),
    );
    let lfs = (bytes.len() > GIT_BYTES).then(|| json!({"oid": rig::sha256(bytes), "size": bytes.len()}));
    json!({"type": "file", "path": path, "size": bytes.len(), "oid": oid, "lfs": lfs})
}

impl State {
    fn file(&self, commit: &str, path: &str) -> &[u8] {
        self.forged
            .get(path)
            .unwrap_or_else(|| &self.commits[usize::from_str_radix(commit, 16).unwrap()][path])
    }

    fn answer(&mut self, request: &Request, cdn: &str) -> Reply {
        if let Some(left) = self.limited.checked_sub(1) {
            self.limited = left;
            return Reply::new(429, "").header("ratelimit", "\"resolvers\";r=0;t=2");
        }
        if request.header("authorization")
            != self.token.as_ref().map(|token| format!("Bearer {token}")).as_deref()
        {
            return refusal(401, "");
        }
        let path = format!("{}/{}", request.bucket, request.key);
        let bare = request.target.split('?').next().unwrap();
        let Some((kind, rest)) = path.split_once("org/name/") else { return refusal(404, "RepoNotFound") };
        let (verb, rest) = rest.split_once('/').unwrap();
        let (at, within) = rest.split_once('/').unwrap_or((rest, ""));
        match (kind, verb) {
            ("api/models/" | "api/datasets/", "revision") => match rest {
                "main" => Reply::new(200, json!({"sha": commit(self.commits.len() - 1)}).to_string()),
                "refs/pr/1" if bare.ends_with("refs%2Fpr%2F1") => {
                    Reply::new(200, json!({"sha": commit(0)}).to_string())
                }
                _ => refusal(404, "RevisionNotFound"),
            },
            ("api/models/" | "api/datasets/", "tree") => {
                let files = self.commits[usize::from_str_radix(at, 16).unwrap()].iter();
                let files: Vec<_> = files
                    .filter(|(path, _)| within.is_empty() || path.starts_with(&format!("{within}/")))
                    .collect();
                let cursor = request.query("cursor").map_or(0, |cursor| cursor.parse().unwrap());
                let page = files
                    .iter()
                    .rev()
                    .skip(cursor)
                    .take(PAGE_ENTRIES)
                    .map(|(path, bytes)| entry(path, bytes));
                let reply = Reply::new(200, json!(Vec::from_iter(page)).to_string());
                let next = format!(
                    "http://{}{bare}?recursive=true&cursor={}",
                    request.header("host").unwrap(),
                    cursor + PAGE_ENTRIES
                );
                match files.len() {
                    0 => refusal(404, "EntryNotFound"),
                    count if count > cursor + PAGE_ENTRIES => {
                        reply.header("link", format!("<{next}>; rel=\"next\""))
                    }
                    _ => reply,
                }
            }
            ("" | "datasets/", "resolve") if self.file(at, within).len() > GIT_BYTES => {
                let file = bare.split_once("/resolve/").unwrap().1;
                Reply::new(302, "Found")
                    .header("location", format!("{cdn}/{file}?signature={}", self.signature))
            }
            ("" | "datasets/", "resolve") => {
                Reply::new(307, "").header("location", format!("/api/resolve-cache{bare}"))
            }
            ("api/resolve-cache/" | "api/resolve-cache/datasets/", "resolve") => {
                Reply::object(request, self.file(at, within))
            }
            _ => refusal(404, ""),
        }
    }
}

impl Source for Hub {
    fn new() -> Self {
        let (rig, state) =
            (rig::new!(), Arc::new(Mutex::new(State { commits: vec![Files::new()], ..State::default() })));
        let [hub, cdn] = [(); 2].map(|()| Proxy::start(rig.bucket.endpoint.address));
        let (shared, cdn_url) = (state.clone(), cdn.url());
        hub.rule(move |request| Action::Reply(shared.lock().answer(request, &cdn_url)));
        let shared = state.clone();
        cdn.rule(move |request| {
            let state = shared.lock();
            match request.query("signature") == Some(state.signature.to_string()) {
                true => Reply::object(request, state.file(&request.bucket, &request.key)).into(),
                false => Reply::new(403, "expired").into(),
            }
        });
        rig.set_env("HF_ENDPOINT", hub.url());
        Self { rig, hub, cdn, state }
    }

    fn rig(&self) -> &Rig {
        &self.rig
    }

    fn url(&self) -> String {
        "hf://org/name".into()
    }

    fn put(&self, path: &str, bytes: &[u8]) {
        self.state.lock().commits.last_mut().unwrap().insert(path.into(), bytes.into());
    }

    fn missing(&self) -> (String, &'static str) {
        ("hf://org/other".into(), "there is no repository org/other")
    }
}
