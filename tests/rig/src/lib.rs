//! Servers, faults and mounts for the tests and benchmarks.
