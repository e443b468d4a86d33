//! What an operator sees and relies on.

mod doctor;
mod housekeeping;
mod monitoring;
mod privacy;
mod prune;
