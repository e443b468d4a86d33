//! The attributes that mounts have stored for the objects of a prefix, whichever prefix each of them had mounted.

use std::collections::BTreeSet;
use std::sync::Arc;

use crate::attributes::{Binding, Name, Stored, segment_stem};
use crate::config::AttributeLevel;
use crate::origin::{Attributes, Listed, Origin, StoreError};
use crate::path::prefixes_above;
use crate::write::path_of;

pub struct Gathered {
    /// By the prefix that was mounted, the innermost first.
    tables: Vec<(String, Stored)>,
    level: AttributeLevel,
}

impl Gathered {
    /// `listing` has all below `prefix`.
    pub async fn read(
        origin: &Arc<dyn Origin>,
        prefix: &str,
        listing: &[Listed],
        level: AttributeLevel,
    ) -> anyhow::Result<Self> {
        let (stem, mut tables) = (segment_stem(), Vec::new());
        let below = listing.iter().filter_map(|listed| Some(listed.key.split_once(&stem)?.0));
        let roots: BTreeSet<_> = prefixes_above(prefix).chain(below).collect();
        // Nothing mounts such an origin to write.
        for root in
            roots.into_iter().rev().filter(|_| level != AttributeLevel::Off && origin.commit().is_none())
        {
            let stored = Stored::new(origin.clone(), root, &Default::default())?;
            match stored.read(None, drop).await {
                // Credentials may end at the prefix.
                Err(StoreError::Denied { .. } | StoreError::Config(_)) if root.len() < prefix.len() => {}
                read => read?,
            }
            tables.extend(stored.is_used().then(|| (root.to_owned(), stored)));
        }
        Ok(Self { tables, level })
    }

    pub fn of(&self, listed: &Listed) -> Attributes {
        let stored = self.tables.iter().filter_map(|(root, stored)| {
            let name = Name::of(path_of(listed.key.strip_prefix(root)?).0);
            Some(stored.table().get(name, || Binding::to(&listed.object())))
        });
        stored.fold(Attributes::default(), Attributes::or).or(listed.attributes).at_level(self.level)
    }
}
