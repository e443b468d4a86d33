//! Counters that go on from one server to the next.

use std::time::Duration;

use super::{Figure, Value};
use crate::handover::{Handover, Table, Tag};

const COUNTERS: Table<(), Vec<(String, u64)>> = Table::new(Tag::Figures);
/// What a server counted in less than this before its death is lost.
const INTERVAL: Duration = Duration::from_secs(1);

/// Adds the last server's counts to ours, and keeps ours for the next. Needs a tokio context.
pub fn carry_over(tables: &'static [&[Figure]], handover: &Handover) -> std::io::Result<()> {
    let counters = move || {
        tables.iter().copied().flatten().filter_map(|figure| match figure.value {
            Value::Counter(counter) => Some((figure.name, counter)),
            _ => None,
        })
    };
    for (name, count) in handover.take_one(COUNTERS)?.into_iter().flatten() {
        counters().filter(|(known, _)| *known == name).for_each(|(_, counter)| counter.add(count));
    }
    let handover = handover.clone();
    tokio::spawn(async move {
        let mut recorded = Vec::new();
        while handover.is_on() {
            let counts = counters().map(|(name, counter)| (name.to_owned(), counter.get())).collect();
            if std::mem::replace(&mut recorded, counts) != recorded {
                handover.put(COUNTERS, &(), &recorded);
            }
            tokio::time::sleep(INTERVAL).await;
        }
    });
    Ok(())
}
