//! Tells a Parquet file's readahead where its column chunks end, once a program has read the footer.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;

use super::fetch::Route;
use super::format::Format;
use super::streams::LargeFile;
use super::subject::Subject;
use super::{Reader, blocking, parquet};

impl Reader {
    /// Fetches nothing: until the footer is on this node or on its way, each call looks again.
    pub(super) async fn learn_columns(self: &Arc<Self>, file: &LargeFile, subject: &Arc<Subject>) {
        if Format::of(&subject.target.object.key) != Format::Parquet {
            return;
        }
        let learn = async || {
            let size = subject.size();
            let trailer = self.load_present(subject, size - parquet::TRAILER_BYTES..size).await?;
            if let Some(range) = parquet::footer_range(size, &trailer) {
                let footer = self.load_present(subject, range).await?;
                let chunks = blocking(move || parquet::column_chunks(&footer)).await.map_err(drop)?;
                file.policy.lock().expect_chunks(chunks.unwrap_or_default());
            }
            Ok::<_, ()>(())
        };
        _ = file.columns_learnt.get_or_try_init(learn).await;
    }

    async fn load_present(self: &Arc<Self>, subject: &Arc<Subject>, range: Range<u64>) -> Result<Bytes, ()> {
        if !self.is_here_or_coming(subject, range.clone()).await {
            return Err(());
        }
        self.load(subject, range, Route::USUAL, |_| {}).await.map(|parts| self.join(parts)).map_err(drop)
    }
}
