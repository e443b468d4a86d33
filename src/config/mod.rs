//! Options and sources: one table feeds `-o`, TOML, `--help` and the docs.

mod options;

pub use options::*;
