crate::metrics::figures! {
    REQUESTS: Counter = "fuse_requests_total", "Lookups, opens, reads, writes and the like that the kernel sent.";
    ERRORS: Counter = "fuse_errors_total", "Requests that failed with an I/O error.";
}
