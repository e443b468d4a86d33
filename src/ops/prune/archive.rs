//! Putting a checkpoint's objects at `--to`: by a copy within the store, or else through a file on this machine.

use std::io::Write;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, ensure};
use futures_util::TryStreamExt;

use crate::config::{Location, Options};
use crate::ops::revision::stored;
use crate::origin::{self, Condition, Connected, Fence, Input, ObjectRef, Origin, Staging, StoreError};
use crate::private_dir::private_dir;

pub struct Archive {
    from: Arc<dyn Origin>,
    pub location: Location,
    pub to: Connected,
    is_same_bucket: bool,
    spool_dir: PathBuf,
}

impl Archive {
    pub async fn open(
        from: (&Arc<dyn Origin>, &Location),
        location: &Location,
        options: &Options,
    ) -> anyhow::Result<Self> {
        Ok(Self {
            from: from.0.clone(),
            location: location.clone(),
            to: origin::connect(location, options).await?,
            is_same_bucket: (from.1.scheme, &from.1.bucket) == (location.scheme, &location.bucket),
            spool_dir: options.spool_dir.clone(),
        })
    }

    fn key(&self, path: &str) -> String {
        format!("{}{path}", self.location.prefix)
    }

    /// Whether an earlier run has put it there. Fails if other bytes are in its place.
    pub async fn has(&self, path: &str, object: &ObjectRef) -> anyhow::Result<bool> {
        let Some(found) = self.to.origin.stat(&self.key(path)).await? else { return Ok(false) };
        let found = found.object();
        let hashes = async {
            let (ours, theirs) =
                (stored::sha256(&self.from, object, drop), stored::sha256(&self.to.origin, &found, drop));
            tokio::try_join!(ours, theirs).map(|(ours, theirs)| ours == theirs)
        };
        let has_same_etag = object.etag.is_some() && found.etag == object.etag;
        let is_same = found.size == object.size && (found.size == 0 || has_same_etag || hashes.await?);
        ensure!(is_same, "{}{path} exists, and has other bytes", self.location);
        Ok(true)
    }

    pub async fn add(&self, path: &str, object: &ObjectRef) -> anyhow::Result<()> {
        let (key, sink, fence) = (self.key(path), &self.to.sink, Fence::on(Condition::None));
        if object.size == 0 {
            return Ok(sink.put(&key, Default::default(), &fence).await.map(drop)?);
        }
        if self.is_same_bucket {
            match sink.copy(object, &key, &fence, &()).await {
                Err(StoreError::Refused { .. }) => {}
                copied => return Ok(copied.map(drop)?),
            }
        }
        let spooled = || format!("cannot write in {}", self.spool_dir.display());
        let file = private_dir(&self.spool_dir).and_then(|()| tempfile::tempfile_in(&self.spool_dir));
        let (file, mut pieces) =
            (Arc::new(file.with_context(spooled)?), stored::pieces(&self.from, object, None));
        while let Some(piece) = pieces.try_next().await? {
            let file = file.clone();
            tokio::task::spawn_blocking(move || (&*file).write_all(&piece)).await?.with_context(spooled)?;
        }
        let staged = sink.stage(&key, Input::File(file, object.size), Staging::IfLarge, &()).await?;
        Ok(sink.commit(&staged, &fence, &()).await.map(drop)?)
    }
}
