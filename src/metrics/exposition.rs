//! Prometheus text, from the tables of figures and from the daemon's status.
//!
//! Every number and flag in the status becomes a gauge named after its place there, so a figure
//! can't be in `status --json` and missing here.

use std::collections::BTreeMap;

use serde::Serialize;
use serde_json::{Map, Value as Json};

use super::snapshot::upper_seconds;
use super::{Figure, Histogram, Value};

/// Lists whose elements each get series of their own: the member, what replaces it in metric names
/// and labels the series, and the member that identifies an element. Other lists show their length.
const LABELLED: [(&str, &str, &str); 2] = [("mounts", "mount", "mount_point"), ("drives", "drive", "path")];

/// Words that change seldom enough to be labels of an `_info` metric.
const DESCRIPTIVE: [&str; 4] = ["version", "source", "access", "fast_path"];

struct Family {
    kind: &'static str,
    help: String,
    samples: String,
}

/// The text for `/metrics`. The `figures` member of `status` is skipped, since `tables` has it.
pub fn exposition(tables: &[&[Figure]], status: &impl Serialize) -> String {
    let mut families = Families::default();
    if let Ok(Json::Object(mut status)) = serde_json::to_value(status) {
        status.remove("figures");
        families.add_object("warmfs", &status, &[]);
    }
    for figure in tables.iter().copied().flatten() {
        let name = format!("warmfs_{}", figure.name);
        let (kind, samples) = match figure.value {
            Value::Counter(counter) => ("counter", format!("{name} {}\n", counter.get())),
            Value::Gauge(gauge) => ("gauge", format!("{name} {}\n", gauge.get())),
            Value::Histogram(histogram) => ("histogram", histogram_samples(&name, histogram)),
        };
        families.0.insert(name, Family { kind, help: figure.help.into(), samples });
    }
    let text = |(name, Family { kind, help, samples })| {
        format!("# HELP {name} {help}\n# TYPE {name} {kind}\n{samples}")
    };
    families.0.into_iter().map(text).collect()
}

#[derive(Default)]
struct Families(BTreeMap<String, Family>);

impl Families {
    fn add_object(&mut self, prefix: &str, object: &Map<String, Json>, labels: &[String]) {
        let mut info = labels.to_vec();
        for (member, value) in object {
            let name = format!("{prefix}_{member}");
            match value {
                Json::Number(number) => self.add(name, labels, number),
                Json::Bool(flag) => self.add(name, labels, u8::from(*flag)),
                Json::Object(inner) => self.add_object(&name, inner, labels),
                Json::Array(items) => self.add_list(prefix, member, items, labels),
                Json::String(word) if DESCRIPTIVE.contains(&member.as_str()) => {
                    info.push(label(member, word))
                }
                Json::String(_) | Json::Null => {}
            }
        }
        if info.len() > labels.len() {
            self.add(format!("{prefix}_info"), &info, 1);
        }
    }

    fn add_list(&mut self, prefix: &str, member: &str, items: &[Json], labels: &[String]) {
        let Some((_, singular, key)) = LABELLED.iter().find(|(list, ..)| *list == member) else {
            return self.add(format!("{prefix}_{member}"), labels, items.len());
        };
        for item in items.iter().filter_map(Json::as_object) {
            let own = label(singular, item.get(*key).and_then(Json::as_str).unwrap_or_default());
            self.add_object(&format!("{prefix}_{singular}"), item, &[labels, &[own]].concat());
        }
    }

    fn add(&mut self, name: String, labels: &[String], value: impl std::fmt::Display) {
        let labels = if labels.is_empty() { String::new() } else { format!("{{{}}}", labels.join(",")) };
        let sample = format!("{name}{labels} {value}\n");
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        let help = "The figure of this name in warmfs status --json.".into();
        self.0.entry(name).or_insert(Family { kind, help, samples: String::new() }).samples += &sample;
    }
}

fn label(name: &str, value: &str) -> String {
    format!("{name}=\"{}\"", value.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n"))
}

fn histogram_samples(name: &str, histogram: &Histogram) -> String {
    let (mut text, mut count) = (String::new(), 0);
    for (bucket, samples) in histogram.counts().into_iter().enumerate() {
        count += samples;
        let last = bucket == Histogram::BUCKETS - 1;
        let bound = if last { "+Inf".into() } else { upper_seconds(bucket).to_string() };
        text += &format!("{name}_bucket{{le=\"{bound}\"}} {count}\n");
    }
    text + &format!("{name}_sum {}\n{name}_count {count}\n", histogram.total().as_secs_f64())
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::metrics::Snapshot;

    crate::metrics::figures! {
        HELD: Gauge = "cache_bytes", "Held.";
        TOOK: Histogram = "took_seconds", "Took.";
    }

    #[test]
    fn tables_and_status_become_series() {
        HELD.set(7);
        (0..99).for_each(|_| TOOK.record(Duration::from_millis(20)));
        TOOK.record(Duration::from_secs(9000));
        let status = serde_json::json!({
            "cache": {"bytes": 7, "drives": [{"path": "/d", "bytes": 3}]},
            "figures": {"cache_bytes": 7},
            "mounts": [
                {"mount_point": "/a\"b", "fast_path": "off", "uploads": {"failures": ["x", "y"]}},
                {"mount_point": "/c", "mounted": true, "uploads": {"failures": []}},
            ],
        });
        let text = exposition(&[FIGURES], &status);
        for line in [
            "warmfs_cache_bytes 7",
            "warmfs_cache_drive_bytes{drive=\"/d\"} 3",
            "warmfs_mount_info{mount=\"/a\\\"b\",fast_path=\"off\"} 1",
            "warmfs_mount_mounted{mount=\"/c\"} 1",
            "# TYPE warmfs_mount_uploads_failures gauge",
            "warmfs_mount_uploads_failures{mount=\"/a\\\"b\"} 2",
            "warmfs_took_seconds_bucket{le=\"0.016384\"} 0",
            "warmfs_took_seconds_bucket{le=\"0.032768\"} 99",
            "warmfs_took_seconds_bucket{le=\"+Inf\"} 100",
        ] {
            assert_eq!(text.lines().filter(|found| *found == line).count(), 1, "{line} in {text}");
        }
        assert!(!text.contains("warmfs_figures"));

        let sent = serde_json::to_string(&Snapshot::of(&[FIGURES])).unwrap();
        let took = serde_json::from_str::<Snapshot>(&sent).unwrap().distribution("took_seconds");
        assert!((16..33).contains(&took.quantile(0.5).unwrap().as_millis()));
        assert_eq!(took.since(&took).quantile(0.5), None);
    }
}
