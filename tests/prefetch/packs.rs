//! Packs as the cold path.

use rig::{Action, Gate};

use crate::*;

fn plain_fetches(rig: &Rig) -> Vec<String> {
    fetched(rig).into_iter().filter(|name| !name.ends_with(".tar")).collect()
}

fn packed(count: usize) -> (Rig, Files) {
    let (rig, files) = (rig::new!(), images(count));
    publish(&rig, &files, &["--pack"]);
    (rig, files)
}

#[test]
fn prefetch_and_auto_fill_the_cache_with_a_few_large_requests() {
    let (rig, files) = packed(800);
    let mut names: Vec<_> = files.keys().map(String::as_str).collect();
    fastrand::Rng::with_seed(1).shuffle(&mut names);
    for by_list in [false, true] {
        let node = rig.node();
        let mount = node.mount("data", "prefetch=off");
        let (root, shuffled) = (mount.arg(""), list(&node, names.join("\n")));
        node.warmfs(&["prefetch", &root, "--from-list", &shuffled][..if by_list { 4 } else { 2 }]).ok();
        assert_files(&mount, &files);
        assert!(plain_fetches(&node).is_empty() && fetched(&node).len() <= 4, "{:?}", fetched(&node));
    }

    let mount = rig.mount("data", "");
    let (first, rest) = names.split_at(16);
    first.iter().for_each(|name| rig::assert_same(&mount.read(name), &files[*name]));
    rig::wait_until("the packs to be asked for", || fetched(&rig).len() >= 18);
    rest.iter().for_each(|name| rig::assert_same(&mount.read(name), &files[*name]));
    assert!(fetched(&rig).len() <= 20, "{:?}", fetched(&rig));
}

#[test]
fn a_reader_joins_the_fetch_of_a_pack() {
    let (rig, files) = packed(40);
    let mount = rig.mount("data", "prefetch=off");
    let gate = Gate::closed();
    rig.proxy.on(|r| r.key.ends_with(".tar"), Action::Hold(gate.clone()));
    rig.warmfs(["prefetch", "--background", &mount.arg("")]).ok();
    gate.wait_for(1);
    std::thread::scope(|scope| {
        scope.spawn(|| assert_files(&mount, &files));
        rig::wait_until("the reader to wait", || mount.figure("read_waiting") > 0);
        gate.open();
    });
    assert_eq!(fetched(&rig).len(), 1);
}

#[test]
fn a_damaged_or_missing_pack_falls_back_to_the_plain_objects() {
    let (rig, files) = packed(40);
    let key = rig.bucket.list("data/.warmfs/packs/").remove(0);
    let mut pack = rig.bucket.get(&key);
    let victim = &files["c2/0010.jpg"];
    let at = pack.windows(64).position(|window| window == &victim[..64]).unwrap();
    pack[at + 100] ^= 1;
    let plain_after_prefetch = |options| {
        let node = rig.node();
        let mount = node.mount("data", options);
        node.warmfs(["prefetch", &mount.arg("")]).ok();
        let plain = plain_fetches(&node);
        assert_files(&mount, &files);
        assert_eq!(plain_fetches(&node), plain);
        plain
    };
    rig.bucket.put(&key, &pack);
    assert_eq!(plain_after_prefetch("verify=require"), ["c2/0010.jpg"]);
    assert_eq!(plain_after_prefetch("verify=off"), ["c2/0010.jpg"]);
    rig.bucket.put(&key, &pack[..pack.len() / 2]);
    assert!(plain_after_prefetch("").len() >= files.len() / 2);
    rig.bucket.delete(&key);
    assert_eq!(plain_after_prefetch("").len(), files.len());
}
