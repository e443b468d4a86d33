//! Whole jobs that need no running daemon.

pub mod batch;
pub mod bench;
pub mod demo;
pub mod doctor;
pub mod revision;
