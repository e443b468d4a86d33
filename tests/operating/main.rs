//! What an operator sees and relies on.

mod doctor;
mod monitoring;
mod privacy;
