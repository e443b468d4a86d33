//! The bytes of files. The Hub limits how often it may be asked where a file is, so it is asked once.

use std::num::NonZeroUsize;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use lru::LruCache;
use parking_lot::Mutex;
use sha1::{Digest, Sha1};
use tokio::sync::OnceCell;

use super::client::Client;
use crate::origin::http::{self, Fault, encode_path};
use crate::origin::policy::{Call, Kind, Pieces, Ranges, Reply};
use crate::origin::{Body, Listed, ObjectRef, Result, StoreError, Urgency, ranged};

const LOCATED_FILES: NonZeroUsize = NonZeroUsize::new(4096).unwrap();
/// Files kept in git that are being read a part at a time.
const HELD_FILES: NonZeroUsize = NonZeroUsize::new(8).unwrap();
/// The Hub refuses to keep a file of over 10 MiB in git.
const MOST_GIT_BYTES: u64 = 64 << 20;

/// The URL that has a file's bytes. It is replaced when its signature expires.
type Whereabouts = Mutex<Arc<OnceCell<String>>>;

pub struct Downloads {
    commit: String,
    located: Mutex<LruCache<String, Arc<Whereabouts>>>,
    held: Mutex<LruCache<String, Arc<OnceCell<Bytes>>>>,
}

impl Downloads {
    pub fn new(commit: &str) -> Self {
        Self {
            commit: commit.into(),
            located: LruCache::sparse(LOCATED_FILES).into(),
            held: LruCache::new(HELD_FILES).into(),
        }
    }

    /// `range` is within the file.
    pub async fn read(
        &self,
        client: &Client,
        file: &Listed,
        range: Range<u64>,
        urgency: Urgency,
    ) -> Result<Body> {
        if file.sha256.is_some() || range.is_empty() {
            return self.open(client, file, range, urgency).await;
        }
        let whole = || self.checked(client, file, urgency);
        if range == (0..file.size) {
            return whole().await.map(Body::of);
        }
        let held = self.held.lock().get_or_insert(file.key.clone(), Arc::default).clone();
        Ok(Body::of(held.get_or_try_init(whole).await?.slice(range.start as usize..range.end as usize)))
    }

    async fn checked(&self, client: &Client, file: &Listed, urgency: Urgency) -> Result<Bytes> {
        if file.size > MOST_GIT_BYTES {
            return Err(StoreError::TooLarge {
                key: file.key.clone(),
                size: file.size,
                limit: MOST_GIT_BYTES,
            });
        }
        let bytes = self.open(client, file, 0..file.size, urgency).await?.collect().await?;
        let hash = Sha1::new().chain_update(format!("blob {}\0", file.size)).chain_update(&bytes).finalize();
        if hex::encode(hash) == file.etag {
            return Ok(bytes);
        }
        let action = format!("GET hf://{}/{}", client.repository(), file.key);
        Err(StoreError::BadReply { action, problem: "it does not match the Hub's hash".into() })
    }

    async fn open(
        &self,
        client: &Client,
        file: &Listed,
        range: Range<u64>,
        urgency: Urgency,
    ) -> Result<Body> {
        let (endpoint, repository) = (&client.access().endpoint, client.repository());
        let download = Download {
            // A CDN has ETags of its own, and a URL with a commit in it has but one version.
            object: ObjectRef { etag: None, ..file.object() },
            url: format!("{endpoint}/{repository}/resolve/{}/{}", self.commit, encode_path(&file.key)),
            whereabouts: self.located.lock().get_or_insert(file.key.clone(), Arc::default).clone(),
        };
        let call = Call::with_urgency(client, Kind::Get, &file.key, urgency);
        Body::open(download, call, range).await
    }
}

struct Download {
    object: ObjectRef,
    /// At the Hub.
    url: String,
    whereabouts: Arc<Whereabouts>,
}

impl Download {
    async fn get(&self, client: &Client, range: &Range<u64>) -> std::result::Result<Pieces, Fault> {
        let (place, mut first) = (self.whereabouts.lock().clone(), None);
        // The other ranges of the file wait for the first to be answered.
        let answered = &mut first;
        let locate = move || async move {
            let (response, url) = client.get(&self.url, Some(range)).await?;
            *answered = Some(response);
            Ok::<_, Fault>(url)
        };
        let url = place.get_or_try_init(locate).await?;
        let response = match first {
            Some(response) => response,
            None => match client.get(url, Some(range)).await {
                Err(Fault::Answer(refusal))
                    if matches!(refusal.status, 400..=404 | 410) && *url != self.url =>
                {
                    let current = &mut *self.whereabouts.lock();
                    if Arc::ptr_eq(current, &place) {
                        *current = Arc::default();
                    }
                    return Err(Fault::Connect(format!(
                        "the file's signed URL was refused with {}",
                        refusal.status
                    )));
                }
                answered => answered?.0,
            },
        };
        ranged::check(&self.object, range, &http::head(&response))?;
        Ok(http::pieces(response.into_body()))
    }
}

impl Ranges for Download {
    type Service = Client;
    type Chunks = Pieces;

    async fn open(&mut self, call: &mut Call<Client>, range: Range<u64>) -> Result<Reply<Pieces>> {
        let (client, urgency, ticket) = (&call.service.clone(), &call.urgency.clone(), call.ticket);
        let (download, range) = (&*self, &range);
        let get = move |_| {
            crate::origin::policy::hedged(client.link(), (urgency, ticket), move || {
                download.get(client, range)
            })
        };
        let ((chunks, began), slot) = call.hold(&(), get).await?;
        Ok(Reply { chunks, began, slot })
    }
}
