//! Whole jobs that run in the command's own process.

pub mod batch;
pub mod bench;
pub mod demo;
pub mod doctor;
pub mod prune;
pub mod revision;
