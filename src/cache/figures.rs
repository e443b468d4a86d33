//! The cache's figures.

crate::metrics::figures! {
    RAM_HITS: Counter = "cache_ram_hits_total", "Reads served from the RAM tier.";
    RAM_HIT_BYTES: Counter = "cache_ram_hit_bytes_total", "Bytes served from the RAM tier.";
    RAM_BYTES: Gauge = "cache_ram_bytes", "Bytes in the RAM tier.";
    DISK_HITS: Counter = "cache_disk_hits_total", "Reads served from the disk tier by the daemon.";
    DISK_HIT_BYTES: Counter = "cache_disk_hit_bytes_total", "Bytes served from the disk tier by the daemon.";
    DISK_BYTES: Gauge = "cache_disk_bytes", "Bytes allocated in the cache directories, by all daemons.";
    DISK_LIMIT_BYTES: Gauge = "cache_disk_limit_bytes", "The limit that cache_size sets.";
    WRITTEN_BYTES: Counter = "cache_written_bytes_total", "Bytes admitted to the disk tier.";
    DIRECT_BYTES: Counter = "cache_direct_bytes_total", "The part of the admitted bytes that was written past the page cache.";
    EVICTIONS: Counter = "cache_evictions_total", "Large objects and segments evicted to make room.";
    EVICTED_BYTES: Counter = "cache_evicted_bytes_total", "Bytes evicted to make room.";
    REFUSED: Counter = "cache_refused_total", "Blocks that the disk tier did not admit.";
    CORRUPT: Counter = "cache_corrupt_total", "Entries that failed their checksum and were dropped.";
    DRIVE_ERRORS: Counter = "cache_drive_errors_total", "Failed reads and writes of a cache drive.";
    DRIVES_DEGRADED: Gauge = "cache_drives_degraded", "Cache drives passed over for being slow or failing.";
    SHARED_HITS: Counter = "cache_shared_hits_total", "Blocks served by the shared tier.";
    SHARED_HIT_BYTES: Counter = "cache_shared_hit_bytes_total", "Bytes served by the shared tier.";
    SHARED_MISSES: Counter = "cache_shared_misses_total", "Blocks that the shared tier could not serve.";
    SHARED_WRITTEN_BYTES: Counter = "cache_shared_written_bytes_total", "Bytes stored in the shared tier.";
    SHARED_CORRUPT: Counter = "cache_shared_corrupt_total", "Shared blocks that failed their checksum.";
    SHARED_ERRORS: Counter = "cache_shared_errors_total", "Requests that the shared tier failed or left unanswered.";
    SHARED_UP: Gauge = "cache_shared_up", "1 while the shared tier is in use.";
}
