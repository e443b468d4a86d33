//! Options and sources: one table feeds `-o`, TOML, the environment, `--help` and the docs.
//!
//! - Text becomes [`Settings`], whose names are checked; layers of settings become [`Options`].
//! - No error and no `Debug` output holds a password.

mod change;
mod error;
mod file;
mod host;
mod location;
mod options;
mod patterns;
mod plan;
mod reference;
mod resolve;
mod settings;
mod table;
#[cfg(test)]
mod tests;
mod units;
mod values;

pub use change::CHANGEABLE;
pub use error::ConfigError;
pub use host::{boot_id, cores, host_name, supply_home};
pub use location::{Location, MAX_KEY_BYTES, Scheme};
pub use options::*;
pub use patterns::Patterns;
pub use plan::{MountPlan, MountSpec};
pub use reference::{options_help, options_markdown};
pub use settings::{Settings, option_for_flag};
pub use table::secret_variables;
pub use units::{Size, parse_duration, parse_size};
