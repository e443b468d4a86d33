//! The command line. One file per command: parse, call, print.

use std::process::ExitCode;

pub fn main() -> ExitCode {
    ExitCode::from(2)
}
