crate::metrics::figures! {
    FILES: Counter = "write_files_total", "Files that reached the store.";
    BYTES: Counter = "write_bytes_total", "Bytes of the files that reached the store.";
    SKIPPED: Counter = "write_skipped_total", "Closed files that were replaced or removed before their upload.";
    FAILURES: Counter = "write_failures_total", "Uploads, copies and deletes that failed and will be tried again.";
    SPOOL_WAIT: Histogram = "spool_wait_seconds", "Time that writers waited for room in the spool.";
}
