//! Sizes, shares and durations as people write them.

use std::time::Duration;

use super::{Amount, ConfigError};

/// Longer than this could overflow when added to the time of day.
const LONGEST: Duration = Duration::from_secs(200 * 365 * 24 * 3600);

/// Bytes that display as `1.5 GiB`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Size(pub u64);

impl std::fmt::Display for Size {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        if self.0 < 1024 {
            return f.pad(&format!("{} B", self.0));
        }
        let mut value = self.0 as f64 / 1024.0;
        let mut units = ["KiB", "MiB", "GiB", "TiB", "PiB", "EiB"].as_slice();
        while value >= 1023.95 && units.len() > 1 {
            value /= 1024.0;
            units = &units[1..];
        }
        f.pad(&format!("{value:.1} {}", units[0]))
    }
}

/// Parses `4096`, `512M`, `1.5GiB` or `20 gb`. Only units such as `GB` count in thousands.
pub fn parse_size(text: &str) -> Result<u64, ConfigError> {
    let refuse = || ConfigError::Malformed(format!("'{text}' is not a size such as 512M, 1.5GiB or 20GB"));
    let plain = text.trim().replace('_', "").to_ascii_lowercase();
    let digits = plain.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(plain.len());
    let (number, unit) = plain.split_at(digits);
    let scale = unit_bytes(unit.trim()).ok_or_else(refuse)?;
    let bytes = match number.parse::<u64>() {
        Ok(whole) => whole.saturating_mul(scale),
        Err(_) if scale == 1 => return Err(refuse()),
        Err(_) => (number.parse::<f64>().map_err(|_| refuse())? * scale as f64) as u64,
    };
    // Leaves room to add a few sizes together.
    if bytes > 1 << 60 {
        return Err(ConfigError::Malformed(format!("'{text}' is too large")));
    }
    Ok(bytes)
}

fn unit_bytes(unit: &str) -> Option<u64> {
    if matches!(unit, "" | "b") {
        return Some(1);
    }
    let (letter, rest) = unit.split_at_checked(1)?;
    let power = "kmgtp".find(letter)? as u32 + 1;
    match rest {
        "" | "i" | "ib" => Some(1024u64.pow(power)),
        "b" => Some(1000u64.pow(power)),
        _ => None,
    }
}

/// Parses `500ms`, `30s`, `2h` or `1h 30m`. A bare number is seconds.
pub fn parse_duration(text: &str) -> Result<Duration, ConfigError> {
    // In lower case, or humantime would take `5M` for months.
    let plain = text.trim().to_ascii_lowercase();
    let parsed = match plain.parse::<f64>() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => humantime::parse_duration(&plain).ok(),
    };
    match parsed {
        Some(duration) if duration <= LONGEST => Ok(duration),
        Some(_) => Err(ConfigError::Malformed(format!("'{text}' is too long"))),
        None => Err(ConfigError::Malformed(format!("'{text}' is not a duration such as 500ms, 30s or 2h"))),
    }
}

/// Parses `90%` or `0.9`.
pub(super) fn parse_share(text: &str) -> Result<f64, ConfigError> {
    let share = match text.trim().strip_suffix('%') {
        Some(percent) => percent.trim().parse::<f64>().map(|percent| percent / 100.0),
        None => text.trim().parse(),
    };
    share
        .ok()
        .filter(|share| *share > 0.0 && *share <= 1.0)
        .ok_or_else(|| ConfigError::Malformed(format!("'{text}' is not a share above 0% and up to 100%")))
}

/// Parses a size or a percentage.
pub(super) fn parse_amount(text: &str) -> Result<Amount, ConfigError> {
    if text.trim().ends_with('%') {
        parse_share(text).map(Amount::Fraction)
    } else {
        parse_size(text).map(Amount::Bytes)
    }
}
