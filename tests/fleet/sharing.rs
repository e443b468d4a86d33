//! One origin read for the whole fleet, on each engine.

use rig::{Bucket, GIB, Kind, Link};

use super::*;

#[test]
fn eight_mounts_fetch_one_cold_gibibyte_once() {
    let (fleet, valkey) = (Fleet::new(GIB), Valkey::start(&[]));
    let mounts = [(); 8].map(|()| fleet.join(&format!("{},cache_dir=none,ram_cache=128M", valkey.option())));
    let copies = fleet.copies_fetched(&mounts);
    assert!(copies <= 1.1, "the origin sent {copies} copies");
    assert!(mounts.iter().all(|mount| mount.daemon.memory("VmHWM") < (128 + 150) * MIB as u64));
}

#[test]
fn a_lease_outlasts_a_slow_origin() {
    let (fleet, valkey) = (Fleet::new(MIB), Valkey::start(&[]));
    let mounts = [(); 3].map(|()| fleet.join(&valkey.option()));
    fleet.origin.proxy.set_link(Link { total_down: 150_000, ..Link::default() });
    assert_eq!(fleet.copies_fetched(&mounts), 1.0);
}

#[test]
fn a_replaced_object_is_not_served_from_its_old_blocks() {
    let (mut fleet, valkey) = (Fleet::new(3 * MIB), Valkey::start(&[]));
    fleet.fill(&valkey.option());
    fleet.weights.reverse();
    fleet.origin.bucket.put("data/weights", &fleet.weights);
    assert_eq!(fleet.copies_fetched([&fleet.join(&valkey.option())]), 1.0);
}

#[test]
fn a_cluster_spreads_the_blocks_and_survives_a_node() {
    let (fleet, nodes) = (Fleet::new(32 * MIB), Valkey::cluster());
    let mounts = [(); 3].map(|()| fleet.join(&nodes[0].option()));
    let copies = fleet.copies_fetched(&mounts);
    assert!(copies <= 1.1, "the origin sent {copies} copies");
    assert!(nodes.iter().all(|node| node.keys("warmfs:1:*}") > 0));

    let late = fleet.join(&nodes[0].option());
    nodes[2].process.kill();
    assert!(fleet.copies_fetched([&late]) > 0.0);

    let after = fleet.mount(&nodes[0].option());
    rig::wait_until("the living nodes are found", || {
        problem(&after).is_some_and(|text| text.contains("a part"))
    });
    let copies = fleet.copies_fetched([&after]);
    assert!(0.0 < copies && copies < 0.8, "the origin sent {copies} copies");
}

#[test]
fn tls_and_a_password() {
    let fleet = Fleet::new(4 * MIB);
    let (dir, port) = (fleet.origin.dir("tls"), rig::free_port());
    valkey::make_certificates(&dir);
    let dir = dir.display();
    let settings = format!(
        "--requirepass s3cr@t --tls-port {port} --tls-auth-clients no \
         --tls-cert-file {dir}/server.pem --tls-key-file {dir}/server.key"
    );
    let _valkey = Valkey::start(&settings.split_whitespace().collect::<Vec<_>>());
    let url = |password: &str| format!("shared_cache=valkeys://:{password}@127.0.0.1:{port}");
    let trusting = |password| format!("{},shared_ca_bundle={dir}/ca.pem", url(password));
    fleet.fill(&trusting("s3cr%40t"));
    assert_eq!(fleet.copies_fetched([&fleet.join(&trusting("s3cr%40t"))]), 0.0);

    for (options, cause) in [(trusting("s3cr3t"), "password"), (url("s3cr%40t"), "certificate")] {
        let refused = fleet.mount(&options);
        rig::wait_until(cause, || problem(&refused).is_some_and(|text| text.to_lowercase().contains(cause)));
        assert_eq!(fleet.copies_fetched([&refused]), 1.0);
        assert!(!format!("{}{}", refused.status(), refused.daemon.log()).contains("s3cr"));
    }
}

#[test]
fn a_nearby_s3_store() {
    let (fleet, near) = (Fleet::new(16 * MIB), rig::new!(Bucket::fresh()));
    let options = format!("shared_cache={},shared_endpoint={}", near.url("tier"), near.proxy.url());
    let mounts = [(); 3].map(|()| fleet.join(&options));
    let copies = fleet.copies_fetched(&mounts);
    assert!(copies <= 1.1, "the origin sent {copies} copies");
    rig::wait_until("no lease is left", || {
        near.bucket.list("tier/").iter().all(|key| !key.ends_with(".lease"))
    });

    let late = fleet.join(&options);
    near.proxy.set_down(true);
    assert_eq!(fleet.copies_fetched([&late]), 1.0);
    assert!(problem(&late).is_some());
}

#[test]
fn sharded_prefetches_fill_the_tier_together() {
    let (fleet, valkey) = (Fleet::new(96 * MIB), Valkey::start(&[]));
    for shard in 0..3 {
        let mount = fleet.join(&valkey.option());
        fleet.origin.proxy.reset();
        fleet.origin.warmfs(["prefetch", &mount.arg(""), "--shard", &format!("{shard}/3")]).ok();
        assert!(fleet.origin.proxy.bytes_down() < fleet.weights.len() as u64);
        mount.unmount();
    }
    assert_eq!(fleet.copies_fetched([&fleet.join(&valkey.option())]), 0.0);
}

#[test]
fn an_upload_is_written_through_for_other_nodes() {
    let (fleet, valkey) = (Fleet::new(1), Valkey::start(&[]));
    let files = [("shard", rig::data(2, 5 * MIB + 1)), ("config", rig::data(3, 900))];
    let writer = fleet.join(&format!("{},rw,shared_write", valkey.option()));
    files.iter().for_each(|(name, bytes)| writer.write(name, bytes));
    writer.unmount();

    let reader = fleet.join(&valkey.option());
    fleet.origin.proxy.reset();
    files.iter().for_each(|(name, bytes)| rig::assert_same(&reader.read(name), bytes));
    assert_eq!(fleet.origin.proxy.count(Kind::Get), 0);
}
