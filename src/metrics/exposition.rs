//! Prometheus text, from the tables of figures and from the daemon's status.
//!
//! Every number and flag in the status becomes a gauge named after its place there, so a figure
//! can't be in `status --json` and missing here.

use std::collections::BTreeMap;
use std::fmt;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, MetricEncoder, NoLabelSet, text};
use prometheus_client::metrics::MetricType;
use prometheus_client::registry::Registry;
use serde::Serialize;
use serde_json::{Map, Number, Value as Json};

use super::snapshot::upper_seconds;
use super::{Figure, Value};

/// Lists whose elements each get series of their own: the member, what replaces it in metric names
/// and labels the series, and the member that identifies an element. Other lists show their length.
const LABELLED: [(&str, &str, &str); 2] = [("mounts", "mount", "mount_point"), ("drives", "drive", "path")];

/// Words that change seldom enough to be labels of an `_info` metric.
const DESCRIPTIVE: [&str; 5] = ["version", "last_restart_cause", "source", "access", "fast_path"];

type Labels = Vec<(String, String)>;

#[derive(Debug)]
struct Family {
    help: &'static str,
    samples: Vec<(Labels, Sample)>,
}

#[derive(Debug)]
enum Sample {
    Number(Number),
    /// The count in each bucket, and the sum in seconds.
    Durations(Vec<u64>, f64),
}

/// The text for `/metrics`. The `figures` member of `status` is skipped, since `tables` has it.
pub fn exposition(tables: &[&[Figure]], status: &impl Serialize) -> String {
    let mut families = Families::default();
    if let Ok(Json::Object(mut status)) = serde_json::to_value(status) {
        status.remove("figures");
        families.add_object("warmfs", &status, &Labels::new());
    }
    for figure in tables.iter().copied().flatten() {
        let sample = match figure.value {
            Value::Counter(counter) => Sample::Number(counter.get().into()),
            Value::Gauge(gauge) => Sample::Number(gauge.get().into()),
            Value::Histogram(it) => Sample::Durations(it.counts().into(), it.total().as_secs_f64()),
        };
        let family = Family { help: figure.help, samples: vec![(Labels::new(), sample)] };
        families.0.insert(format!("warmfs_{}", figure.name), family);
    }
    let (mut registry, mut text) = (Registry::default(), String::new());
    registry.register_collector(Box::new(families));
    _ = text::encode_registry(&mut text, &registry);
    text
}

#[derive(Debug, Default)]
struct Families(BTreeMap<String, Family>);

impl Families {
    fn add_object(&mut self, prefix: &str, object: &Map<String, Json>, labels: &Labels) {
        let mut info = labels.clone();
        for (member, value) in object {
            let name = format!("{prefix}_{member}");
            match value {
                Json::Number(number) => self.add(name, labels, number.clone()),
                Json::Bool(flag) => self.add(name, labels, u8::from(*flag)),
                Json::Object(inner) => self.add_object(&name, inner, labels),
                Json::Array(items) => self.add_list(prefix, member, items, labels),
                Json::String(word) if DESCRIPTIVE.contains(&member.as_str()) => {
                    info.push((member.clone(), word.clone()))
                }
                Json::String(_) | Json::Null => {}
            }
        }
        if info.len() > labels.len() {
            self.add(format!("{prefix}_info"), &info, 1);
        }
    }

    fn add_list(&mut self, prefix: &str, member: &str, items: &[Json], labels: &Labels) {
        let Some(&(_, singular, key)) = LABELLED.iter().find(|(list, ..)| *list == member) else {
            return self.add(format!("{prefix}_{member}"), labels, items.len());
        };
        for item in items.iter().filter_map(Json::as_object) {
            let own = (singular.into(), item.get(key).and_then(Json::as_str).unwrap_or_default().into());
            self.add_object(&format!("{prefix}_{singular}"), item, &[&labels[..], &[own]].concat());
        }
    }

    fn add(&mut self, name: String, labels: &Labels, value: impl Into<Number>) {
        let empty = Family { help: "The figure of this name in warmfs status --json.", samples: Vec::new() };
        self.0.entry(name).or_insert(empty).samples.push((labels.clone(), Sample::Number(value.into())));
    }
}

impl Collector for Families {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        for (name, Family { help, samples }) in &self.0 {
            let kind = match samples.first() {
                Some((_, Sample::Durations(..))) => MetricType::Histogram,
                _ if name.ends_with("_total") => MetricType::Counter,
                _ => MetricType::Gauge,
            };
            let mut family = encoder.encode_descriptor(name, help, None, kind)?;
            for (labels, sample) in samples {
                match labels.is_empty() {
                    true => sample.encode(&mut family)?,
                    false => sample.encode(&mut family.encode_family(labels)?)?,
                }
            }
        }
        Ok(())
    }
}

impl Sample {
    /// A counter is written like a gauge: in this format, unlike OpenMetrics, its name already ends in `_total`.
    fn encode(&self, encoder: &mut MetricEncoder) -> fmt::Result {
        match self {
            Self::Number(number) => match number.as_i64() {
                Some(whole) => encoder.encode_gauge(&whole),
                None => encoder.encode_gauge(&number.as_f64().unwrap_or_default()),
            },
            Self::Durations(counts, sum) => {
                let bound = |at| if at + 1 < counts.len() { upper_seconds(at) } else { f64::INFINITY };
                let buckets: Vec<_> =
                    counts.iter().enumerate().map(|(at, count)| (bound(at), *count)).collect();
                encoder.encode_histogram::<NoLabelSet>(*sum, counts.iter().sum(), &buckets, None)
            }
        }
    }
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
            "warmfs_took_seconds_bucket{le=\"0.000001\"} 0",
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
