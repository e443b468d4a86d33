//! What large trees cost in requests.

use rig::{Action, Gate, Kind, Link, Reply, Rig};

use crate::{Mock, figure, index_status, is_later_page, numbered, on_list, size, wait_for_rest, walk};

/// Serves `count` objects of one byte. `key` must ascend.
fn serve(rig: &Rig, count: usize, key: impl Fn(usize) -> String + Send + Sync + 'static) {
    on_list(rig, move |request| Reply::listing(request, count, |number| (key(number), 1)).into());
}

/// Stats every path, in a shuffled order, from eight threads.
fn storm(mount: &rig::Mount, mut paths: Vec<String>) {
    fastrand::Rng::with_seed(1).shuffle(&mut paths);
    std::thread::scope(|scope| {
        for share in paths.chunks(paths.len() / 8) {
            scope.spawn(move || share.iter().for_each(|path| assert_eq!(size(mount, path), Some(1))));
        }
    });
}

#[test]
fn a_flat_directory_is_listed_in_parallel_and_once() {
    let rig = rig::new!();
    serve(&rig, 40_000, |number| format!("data/image_{number:08}.jpg"));
    rig.proxy.set_link(Link { latency_ms: 50, ..Link::default() });
    let mount = rig.mount("data", "");
    assert_eq!(mount.list("").len(), 40_000);
    assert!(rig.proxy.peak_in_flight() >= 3);
    assert!(rig.proxy.total() <= 70, "{} requests", rig.proxy.total());
    assert!(figure(&mount, "index_bytes") <= 100 * 40_000);
}

#[test]
fn a_stat_storm_ahead_of_the_listing_costs_about_one_listing() {
    let flat = |number| format!("{number:05}");
    let nested = |number| format!("{:04}/{}", number / 10, number % 10);
    for path in [flat as fn(usize) -> String, nested] {
        let rig = rig::new!();
        serve(&rig, 20_000, move |number| format!("data/{}", path(number)));
        rig.proxy.set_link(Link { latency_ms: 20, ..Link::default() });
        let mount = rig.mount("data", "");
        storm(&mount, (0..20_000).step_by(3).map(path).collect());
        assert_eq!((rig.proxy.count(Kind::Head), rig.proxy.count(Kind::Get)), (0, 0));
        assert!(rig.proxy.total() <= 200, "{} requests", rig.proxy.total());
    }
}

#[test]
fn the_mount_is_usable_before_its_listing_is_whole_and_its_answers_hold() {
    let (rig, gate) = (rig::new!(), Gate::closed());
    let hold = rig.proxy.on(is_later_page, Action::Hold(gate.clone()));
    let names = numbered("", 1500);
    rig.bucket.put_many(names.iter().map(|name| (format!("data/{name}"), name)));
    let mount = rig.mount("data", "prefetch=off");
    hold.wait_for(1);
    assert_eq!(mount.read("01400"), b"01400");
    assert_eq!((size(&mount, "01401"), size(&mount, "later")), (Some(5), None));
    assert_eq!(index_status(&mount)["complete"], false);

    rig.bucket.delete("data/01401");
    rig.bucket.put("data/later", "");
    gate.open();
    assert_eq!(mount.list(""), names);
    assert_eq!(index_status(&mount)["complete"], true);
    assert_eq!(rig.proxy.count(Kind::Head), 0);
}

/// Fifty million objects, of which a job uses 2,000 small directories in the middle.
#[test]
fn a_bucket_is_listed_where_it_is_walked_and_small_directories_share_requests() {
    let rig = rig::new!();
    serve(&rig, 50_000_000, |n| format!("set{:04}/episode{:04}/{}", n / 10_000, n / 5 % 2000, n % 5));
    // The smaller first listing of this mode keeps the test short.
    let mount = rig.mount("", "consistency=ttl,metadata_ttl=1h");
    wait_for_rest(&rig);
    assert!(rig.proxy.total() <= 34, "{} requests", rig.proxy.total());

    rig.proxy.reset();
    assert_eq!(walk(&mount.join("set2500")).len(), 10_000);
    wait_for_rest(&rig);
    assert!(rig.proxy.total() <= 100, "{} requests", rig.proxy.total());
    assert!(figure(&mount, "files") < 60_000);
    assert_eq!(index_status(&mount)["complete"], false);
}

#[test]
fn an_expired_large_directory_answers_a_lookup_without_a_relist() {
    let rig = rig::new!();
    let mock = Mock::new(numbered("data/", 10_000)).serve(&rig);
    let mount = rig.mount("data", "consistency=ttl,metadata_ttl=1s");
    assert_eq!(mount.list("").len(), 10_000);
    wait_for_rest(&rig);

    rig.proxy.reset();
    mock.set("data/new", Some(7));
    rig::wait_until("the new file shows", || size(&mount, "new") == Some(7));
    let lists = rig.proxy.log();
    assert!(lists.iter().all(|list| list.query("prefix").as_deref() == Some("data/new")), "{lists:?}");
}

#[test]
fn removing_a_directory_whose_listing_outlasts_the_ttl_takes_few_requests() {
    const FILES: usize = 1200;
    let rig = rig::new!();
    rig.bucket.put_many((0..FILES).map(|number| (format!("data/d/{number:05}"), "")));
    let is_page =
        |r: &rig::Request| r.kind == Kind::List && r.query("max-keys").is_none_or(|keys| keys.len() > 3);
    rig.proxy.on(is_page, Action::Delay(std::time::Duration::from_secs(2)));
    let mount = rig.mount("data", "rw,metadata_ttl=2s");
    rig.proxy.reset();
    std::fs::remove_dir_all(mount.join("d")).unwrap();
    assert!(rig.proxy.count(Kind::List) < FILES / 20, "{} requests", rig.proxy.count(Kind::List));
    mount.sync().ok();
    assert_eq!(rig.bucket.list("data/d/"), [""; 0]);
}
