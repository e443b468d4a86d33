//! Readers for the kinds of value in the option table. Each error is the reason, for a person.

use std::net::{SocketAddr, ToSocketAddrs};
use std::ops::RangeInclusive;
use std::time::Duration;

use nix::unistd::{Group, User};
use serde::de::{DeserializeOwned, IntoDeserializer, value};

use super::units::{parse_amount, parse_share};
use super::{Amount, Location, Patterns, Size, parse_duration, parse_size};

type Parsed<T> = Result<T, String>;

pub fn switch(text: &str) -> Parsed<bool> {
    match text.to_ascii_lowercase().as_str() {
        "true" | "yes" | "on" | "1" => Ok(true),
        "false" | "no" | "off" | "0" => Ok(false),
        _ => Err(format!("'{text}' is neither true nor false")),
    }
}

pub fn choice<T: DeserializeOwned>(text: &str) -> Parsed<T> {
    let word = match text.to_ascii_lowercase().replace('-', "_") {
        word if word == "false" => "off".into(),
        word => word,
    };
    T::deserialize(word.into_deserializer())
        .map_err(|error: value::Error| error.to_string().replace("variant", "value").replace('`', "'"))
}

/// `None` for the word that turns an option off or leaves it to warmfs.
pub fn unless<T>(word: &str, text: &str, parse: impl Fn(&str) -> Parsed<T>) -> Parsed<Option<T>> {
    if text.eq_ignore_ascii_case(word) { Ok(None) } else { parse(text).map(Some) }
}

pub fn size(text: &str) -> Parsed<u64> {
    parse_size(text).map_err(|error| error.to_string())
}

pub fn share(text: &str) -> Parsed<f64> {
    parse_share(text).map_err(|error| error.to_string())
}

pub fn amount(text: &str) -> Parsed<Amount> {
    match parse_amount(text).map_err(|error| error.to_string())? {
        Amount::Bytes(bytes) if bytes < 4096 => Err(format!("{bytes} bytes hold nothing; add a unit: 20G")),
        amount => Ok(amount),
    }
}

pub fn block_size(text: &str) -> Parsed<u64> {
    let bytes = size(text)?;
    if bytes.is_power_of_two() && (64 << 10..=64 << 20).contains(&bytes) {
        return Ok(bytes);
    }
    Err(format!("'{text}' is not a power of two from 64K to 64M"))
}

/// Bytes a second.
pub fn rate(text: &str) -> Parsed<u64> {
    match size(text.strip_suffix("/s").unwrap_or(text))? {
        bytes if bytes < 1024 => {
            Err(format!("{} a second would stall; use 'none' or a unit: 100M", Size(bytes)))
        }
        bytes => Ok(bytes),
    }
}

pub fn duration(text: &str) -> Parsed<Duration> {
    parse_duration(text).map_err(|error| error.to_string())
}

pub fn interval(text: &str) -> Parsed<Duration> {
    Some(duration(text)?).filter(|duration| !duration.is_zero()).ok_or("it must be more than zero".into())
}

pub fn count(text: &str, range: RangeInclusive<usize>) -> Parsed<usize> {
    let refusal = || format!("'{text}' is not a whole number from {} to {}", range.start(), range.end());
    text.parse().ok().filter(|number| range.contains(number)).ok_or_else(refusal)
}

pub fn mode(text: &str) -> Parsed<u16> {
    u16::from_str_radix(text.strip_prefix("0o").unwrap_or(text), 8)
        .ok()
        .filter(|mode| *mode <= 0o777)
        .ok_or_else(|| format!("'{text}' is not an octal mode up to 0777"))
}

pub fn user(text: &str) -> Parsed<u32> {
    id(text, || Some(User::from_name(text).ok()??.uid.as_raw())).ok_or(format!("there is no user '{text}'"))
}

pub fn group(text: &str) -> Parsed<u32> {
    id(text, || Some(Group::from_name(text).ok()??.gid.as_raw())).ok_or(format!("there is no group '{text}'"))
}

fn id(text: &str, by_name: impl Fn() -> Option<u32>) -> Option<u32> {
    text.parse().ok().filter(|id| *id != u32::MAX).or_else(by_name)
}

pub fn patterns(text: &str) -> Parsed<Patterns> {
    if text.contains(',') {
        return Err(format!("'{text}' holds a comma; join patterns with ':'"));
    }
    Ok(unless("none", text, str::parse)?.unwrap_or_default())
}

/// A value that is sent in a header or a host name.
pub fn token(text: &str) -> Parsed<String> {
    if text.chars().all(|c| c.is_ascii_graphic()) {
        return Ok(text.into());
    }
    Err(format!("{text:?} holds a space or a character outside ASCII"))
}

pub fn encryption(text: &str) -> Parsed<String> {
    let known = ["AES256", "aws:kms", "aws:kms:dsse"];
    let found = known.into_iter().find(|name| name.eq_ignore_ascii_case(text));
    found.map(String::from).ok_or(format!("'{text}' is not one of {}", known.join(", ")))
}

pub fn endpoint(text: &str) -> Parsed<String> {
    if text.contains(['@', '?']) {
        return Err("the URL can't hold credentials or a query; use the AWS variables or a profile".into());
    }
    match text.parse::<http::Uri>() {
        Ok(url) if matches!(url.scheme_str(), Some("http" | "https")) && url.host() != Some("") => {
            Ok(text.trim_end_matches('/').into())
        }
        _ => Err(format!("'{text}' is not a URL such as https://host or http://host:9000")),
    }
}

/// Never repeats `text`, which may hold a password.
pub fn shared_cache(text: &str) -> Parsed<String> {
    match text.split_once("://") {
        Some(("s3" | "file", _)) => {
            text.parse::<Location>().map(|_| text.into()).map_err(|error| error.to_string())
        }
        Some(("valkey" | "valkeys" | "redis" | "rediss", rest)) if !rest.is_empty() => Ok(text.into()),
        _ => {
            Err("it must be valkey://host:port, valkeys://host:port, s3://bucket/prefix or file:///path"
                .into())
        }
    }
}

pub fn shared_size(text: &str) -> Parsed<u64> {
    let bytes = parse_size(text).map_err(|error| error.to_string())?;
    (bytes >= 64 << 20).then_some(bytes).ok_or_else(|| "it must be at least 64M".into())
}

pub fn sha256(text: &str) -> Parsed<String> {
    let digits = text.strip_prefix("sha256:").unwrap_or(text);
    let bytes = <[u8; 32] as hex::FromHex>::from_hex(digits);
    bytes.map(hex::encode).map_err(|_| format!("'{text}' is not a SHA-256 of 64 hex digits"))
}

pub fn address(text: &str) -> Parsed<SocketAddr> {
    let found = text.to_socket_addrs().ok().and_then(|mut addresses| addresses.next());
    found.ok_or_else(|| format!("'{text}' is not an address such as 127.0.0.1:9400"))
}

pub fn log_level(text: &str) -> Parsed<tracing::Level> {
    text.parse().map_err(|_| format!("'{text}' is not one of error, warn, info, debug, trace"))
}
