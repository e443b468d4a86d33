//! Why a manifest is refused.

use crate::origin::StoreError;

#[derive(Clone, Debug, thiserror::Error)]
pub enum ManifestError {
    #[error("_SUCCESS.json has format {0}, and this warmfs reads format 1: upgrade warmfs")]
    Newer(u64),
    /// `name` is `_SUCCESS.json` or a part.
    #[error("invalid manifest: {name}: {reason}")]
    Invalid { name: String, reason: String },
    #[error(transparent)]
    Store(#[from] StoreError),
}

impl ManifestError {
    pub(super) fn invalid(name: &str, reason: impl std::fmt::Display) -> Self {
        // Parsers quote what they were given, which can be megabytes. The position comes last.
        const KEPT: usize = 300;
        let mut reason = reason.to_string();
        if reason.len() > 2 * KEPT {
            let cut = reason.floor_char_boundary(KEPT)..reason.floor_char_boundary(reason.len() - KEPT);
            reason.replace_range(cut, " ... ");
        }
        Self::Invalid { name: name.to_owned(), reason }
    }
}
