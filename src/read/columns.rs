//! Finds where a Parquet file's column chunks end, once a program has read the footer.

use std::ops::Range;
use std::sync::Arc;

use super::content::Content;
use super::fetch::{Fetcher, Route};
use super::parquet;
use super::tasks::blocking;

/// Fetches nothing: `None` until the footer is on this node or on its way.
pub async fn chunks(fetcher: &Arc<Fetcher>, content: &Arc<Content>) -> Option<Vec<Range<u64>>> {
    let size = content.size();
    let trailer = load_present(fetcher, content, size - parquet::TRAILER_BYTES..size).await?;
    let Some(range) = parquet::footer_range(size, &trailer) else { return Some(Vec::new()) };
    let footer = load_present(fetcher, content, range).await?;
    Some(blocking(move || parquet::column_chunks(&footer)).await.ok()?.unwrap_or_default())
}

async fn load_present(fetcher: &Arc<Fetcher>, content: &Arc<Content>, range: Range<u64>) -> Option<Vec<u8>> {
    if !fetcher.is_here_or_coming(content, range.clone()).await {
        return None;
    }
    Some(fetcher.load(content, range, Route::USUAL, |_| {}).await.ok()?.concat())
}
