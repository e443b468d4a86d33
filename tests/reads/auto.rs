//! `prefetch=auto`.

use rig::{Action, Kind, Link, Reply};

use crate::*;

/// A store of `count` files of 8 KB in `data/`, which need not be uploaded.
fn mock_files(rig: &Rig, count: usize) -> impl Fn(usize) -> (String, Vec<u8>) + use<> {
    rig.proxy.rule(move |request| match request.kind {
        Kind::List => Reply::listing(request, count, |at| (format!("data/{at:07}"), 8000)).into(),
        Kind::Get | Kind::Head if !request.key.ends_with(".json") => {
            Reply::object(request, &[7; 8000]).into()
        }
        _ => Action::Pass,
    });
    move |at| (format!("{:07}", at * 7919 % count), vec![7; 8000])
}

#[test]
fn a_shuffled_walk_of_classes_warms_them_all_and_fetches_each_file_once() {
    let rig = rig::new!();
    let files = store_images(&rig, 40, 600);
    store(&rig, "val/c0/unused.jpg", 5000);
    let mount = rig.mount("data", "");
    rig.proxy.set_link(Link { latency_ms: 20, ..Link::default() });
    // A slow loader, so that the rest can only have come by prefetching.
    let mut next = files.iter().take(300);
    rig::wait_until("all files to be fetched", || {
        next.next().inspect(|(name, bytes)| rig::assert_same(&mount.read(name), bytes));
        gets(&rig) >= files.len()
    });
    epoch(&mount, &files);
    wait_for_quiet(&rig, Duration::from_millis(300));
    assert_eq!(gets(&rig), files.len());
}

#[test]
fn ten_files_do_not_prefetch_a_million() {
    let rig = rig::new!();
    let file = mock_files(&rig, 1_000_000);
    let mount = rig.mount("data", "");
    epoch(&mount, &(0..10).map(file).collect::<Vec<_>>());
    std::thread::sleep(Duration::from_millis(1500));
    assert_eq!(gets(&rig), 10);
}

#[test]
fn warming_is_in_proportion_to_the_reads_and_stops_with_them() {
    let rig = rig::new!();
    let file = mock_files(&rig, 20_000);
    let mount = rig.mount("data", "");
    assert_eq!(mount.list("").len(), 20_000);
    epoch(&mount, &(0..24).map(&file).collect::<Vec<_>>());
    wait_for_quiet(&rig, Duration::from_millis(1500));
    let fetched = gets(&rig);
    assert!((25..=24 * 65 + 1).contains(&fetched), "{fetched} files");

    let mut more = (24..).map(file);
    rig::wait_until("warming to go on", || {
        epoch(&mount, more.next().as_slice());
        gets(&rig) > fetched + 200
    });
}

#[test]
fn nothing_is_warmed_when_it_is_off_or_would_not_fit() {
    for options in ["prefetch=off", "cache_size=64M"] {
        let rig = rig::new!();
        let file = mock_files(&rig, 20_000);
        let mount = rig.mount("data", options);
        assert_eq!(mount.list("").len(), 20_000);
        epoch(&mount, &(0..100).map(file).collect::<Vec<_>>());
        wait_for_quiet(&rig, Duration::from_millis(500));
        assert_eq!(gets(&rig), 100, "{options}");
    }
}
