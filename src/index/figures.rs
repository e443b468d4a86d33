//! The index's figures.

crate::metrics::figures! {
    LISTED_KEYS: Counter = "index_listed_keys_total", "Keys and prefixes received in directory listings.";
    POINT_LOOKUPS: Counter = "index_point_lookups_total", "Names asked of the store one at a time.";
    WAITS: Histogram = "index_wait_seconds", "Time that lookups and listings waited for the store.";
}
