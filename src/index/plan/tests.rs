//! Runs plans against a simulated store: every key must come exactly once, at little extra cost.

use std::collections::{BTreeSet, VecDeque};

use proptest::prelude::*;

use super::*;

/// What a simulated scan cost. Time is in pages: a request takes a quarter of one, plus its keys.
#[derive(Debug, Default)]
struct Cost {
    requests: usize,
    listed_keys: usize,
    time: f64,
}

/// Up to `limit` of the sorted `keys` after `after`, and whether more follow.
fn reply<'a>(keys: &'a [String], after: Option<&str>, limit: usize) -> (Vec<&'a str>, bool) {
    let rest = &keys[keys.partition_point(|key| Some(key.as_str()) <= after)..];
    (rest.iter().take(limit).map(String::as_str).collect(), rest.len() > limit)
}

/// Runs `plan` until it rests. Returns the keys that it took.
fn run<'a>(plan: &mut Plan, keys: &'a [String], page_keys: usize) -> (Vec<&'a str>, Cost) {
    let (mut taken, mut cost, mut in_flight) = (Vec::new(), Cost::default(), VecDeque::new());
    loop {
        while let Some(request) = plan.next_request() {
            let limit = request.max_keys.map_or(page_keys, |asked| page_keys.min(asked as usize));
            let (page, more) =
                reply(keys, request.token.as_deref().or(request.start_after.as_deref()), limit);
            let arrives = cost.time + 0.25 + page.len() as f64 / page_keys as f64;
            let position = in_flight.partition_point(|other: &(f64, _, _, _)| other.0 <= arrives);
            in_flight.insert(position, (arrives, request, page, more));
        }
        let Some((arrives, request, page, more)) = in_flight.pop_front() else { break };
        cost =
            Cost { requests: cost.requests + 1, listed_keys: cost.listed_keys + page.len(), time: arrives };
        let spans = plan.absorb(&request, &page, &[], page.last().copied().filter(|_| more)).unwrap();
        taken.extend(page.into_iter().filter(|key| spans.iter().any(|span| span.contains(key))));
    }
    taken.sort_unstable();
    (taken, cost)
}

fn wanting(want: Want) -> Plan {
    let mut plan = Plan::new(false);
    plan.want(want);
    plan
}

fn sorted(count: usize, key: impl Fn(usize) -> String) -> Vec<String> {
    (0..count).map(key).collect::<BTreeSet<_>>().into_iter().collect()
}

#[test]
fn common_layouts_are_listed_in_parallel_with_little_waste() {
    let hash = |n: usize| fastrand::Rng::with_seed(n as u64).u64(..);
    let layouts: [(&str, &dyn Fn(usize) -> String); 8] = [
        ("flat", &|n| format!("img_{n:08}.jpg")),
        ("unpadded", &|n| format!("{n}.jpg")),
        ("hashes", &|n| format!("{:016x}", hash(n))),
        ("small classes", &|n| format!("train/class_{:04}/img_{:05}.jpg", n / 200, n % 200)),
        ("large classes", &|n| format!("n{:08}/n{0:08}_{}.JPEG", n / 1300 * 7919, hash(n) % 100_000)),
        ("striped", &|n| format!("d{:03}/f{n:07}.bin", n % 20)),
        ("splits", &|n| format!("{}/{n:07}.wav", ["test", "train", "train", "train", "val"][n % 5])),
        ("episodes", &|n| {
            format!("episode_{:06}/{}", n / 3, ["meta.json", "steps.parquet", "top.mp4"][n % 3])
        }),
    ];
    for (count, least_speedup) in [(20_000, 1.5), (200_000, 5.0)] {
        for (layout, key) in layouts {
            let keys = sorted(count, key);
            let (taken, cost) = run(&mut wanting(Want::under("", UNLIMITED)), &keys, PAGE_KEYS);
            assert!(taken == keys, "{layout}");
            let pages = keys.len() / PAGE_KEYS;
            let (speedup, listed) =
                (pages as f64 * 1.25 / cost.time, cost.listed_keys as f64 / keys.len() as f64);
            println!(
                "{layout}, {count}: {speedup:.1}x as fast, {listed:.2}x the keys, {} requests",
                cost.requests
            );
            assert!(speedup >= least_speedup && listed <= 1.3 && cost.requests <= 2 * pages + 10);
        }
    }
}

#[test]
fn a_want_lists_its_subtree_and_rests_when_its_pages_are_spent() {
    let keys = sorted(90_000, |n| format!("{}/{n:05}", ["a", "b", "c"][n % 3]));
    let mut plan = wanting(Want::under("b/", 5));
    let (mut taken, cost) = run(&mut plan, &keys, PAGE_KEYS);
    assert_eq!(cost.requests, 5);
    assert!(plan.is_pending("b/") && !plan.is_working_on("b/"));

    plan.want(Want::under("b/", UNLIMITED));
    taken.extend(run(&mut plan, &keys, PAGE_KEYS).0);
    assert!(!plan.is_pending("b/") && plan.is_pending("a/") && plan.is_pending("c/"));
    assert_eq!(taken.iter().filter(|key| key.starts_with("b/")).count(), 30_000);
    assert!(taken.len() <= 30_000 + 2 * PAGE_KEYS);
}

#[test]
fn disorder_and_loops_are_noticed() {
    let first = |plan: &mut Plan| plan.next_request().unwrap();
    let mut plan = wanting(Want::under("", UNLIMITED));
    let request = first(&mut plan);
    assert_eq!(plan.absorb(&request, &["b", "a"], &[], Some("next")).err(), Some(Fault::Disorder));

    let mut plan = plan.plainly();
    let request = first(&mut plan);
    plan.absorb(&request, &["b", "a"], &[], Some("next")).unwrap();
    let request = first(&mut plan);
    assert_eq!((request.token.as_deref(), &request.start_after), (Some("next"), &None));
    assert!(matches!(plan.absorb(&request, &["b", "a"], &[], Some("other")), Err(Fault::Endless(_))));
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 64,
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn every_key_is_taken_once(
        keys in prop::collection::btree_set("[ab0-3./~é\u{10ffff}]{1,7}", 0..1500),
        page_keys in 1..60_usize,
        first in "[ab0]/",
    ) {
        let keys: Vec<_> = keys.into_iter().collect();
        let mut plan = wanting(Want::under(&first, 3));
        let mut taken = run(&mut plan, &keys, page_keys).0;
        plan.want(Want::under("", UNLIMITED));
        taken.extend(run(&mut plan, &keys, page_keys).0);
        taken.sort_unstable();
        prop_assert!(plan.is_done());
        prop_assert_eq!(&taken, &keys);
    }
}
