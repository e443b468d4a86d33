//! What the read path counts.

crate::metrics::figures! {
    SERVED_BYTES: Counter = "read_served_bytes_total",
        "Bytes the daemon handed to readers. The page cache and passthrough serve more, unseen.";
    MISS_BYTES: Counter = "read_miss_bytes_total", "The part of the served bytes that waited for a fetch.";
    STORE_WAIT: Histogram = "read_store_wait_seconds", "Time a read waited for the store or the shared tier.";
    WAITING: Gauge = "read_waiting", "Reads that are waiting for a fetch now.";
    DRIVE_WAIT: Histogram = "read_drive_wait_seconds", "Time a read waited for the local cache.";
    READAHEAD_BYTES: Counter = "read_readahead_bytes_total", "Bytes fetched ahead of a reader.";
    PREFETCH_BYTES: Counter = "read_prefetch_bytes_total", "Bytes fetched by prefetching, asked for or automatic.";
    HASH_FAILURES: Counter = "read_hash_failures_total", "Times that bytes did not match the manifest's SHA-256.";
}
