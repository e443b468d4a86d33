//! What this process has asked of its stores.

crate::metrics::figures! {
    GETS: Counter = "store_get_total", "GET requests sent.";
    HEADS: Counter = "store_head_total", "HEAD requests sent.";
    LISTS: Counter = "store_list_total", "LIST requests sent.";
    PUTS: Counter = "store_put_total", "PUT, copy and multipart requests sent.";
    DELETES: Counter = "store_delete_total", "DELETE requests sent.";
    READ_BYTES: Counter = "store_read_bytes_total", "Bytes of objects received.";
    WRITTEN_BYTES: Counter = "store_written_bytes_total", "Bytes of objects that the store accepted.";
    RETRIES: Counter = "store_retries_total", "Requests sent again after a failure.";
    HEDGES: Counter = "store_hedges_total", "Requests sent again because the first was slow.";
    THROTTLES: Counter = "store_throttles_total", "Answers of 503, 429 or a throttling code.";
    FAILURES: Counter = "store_failures_total", "Calls given up because the store was unreachable or refused them.";
    IN_FLIGHT: Gauge = "store_requests_in_flight", "Requests under way.";
    LIMIT: Gauge = "store_request_limit", "Requests allowed at once.";
    READ_WINDOW: Gauge = "store_read_window", "Requests of readahead and prefetching that run at once.";
    WRITE_WINDOW: Gauge = "store_write_window", "Parts of uploads that are sent at once.";
    LATENCY: Histogram = "store_latency_seconds", "Time to the first byte of GET, HEAD and LIST answers.";
}
