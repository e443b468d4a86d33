//! The tree and its saved image, without a store.

use std::collections::BTreeSet;

use crate::index::builder::{Builder, Reach};
use crate::index::commit::Policy;
use crate::index::image::{self, Subject};
use crate::index::pages::Pages;
use crate::index::tree::Answer;
use crate::index::tree::{Stamp, Tree};
use crate::index::version::Version;
use crate::index::*;

fn empty_tree() -> Arc<Tree> {
    Arc::new(Tree::new(&Pages::new(None, &Default::default()), None, crate::index::arena::MAX_BYTES).unwrap())
}

/// Lists `objects`, each a key and a size, into `tree`.
fn list(tree: &Arc<Tree>, policy: Policy, objects: &[(&str, u64)]) {
    let mut builder = Builder::new(tree.clone(), NodeId::ROOT, Reach::Deep, policy);
    for (key, size) in objects {
        let etag = Some("0123456789abcdef0123456789abcdef".into());
        builder.add(key, Some(&Version { size: *size, mtime: 1, etag, ..Version::default() })).unwrap();
    }
    builder.close(tree.now(), |_| true).unwrap();
}

fn find(tree: &Tree, path: &str) -> Option<Entry> {
    let root = tree.nodes.entry(&tree.nodes.get(NodeId::ROOT).unwrap()).unwrap();
    path.split('/').try_fold(root, |dir, name| tree.answer(dir.id, name, Stamp::ANY).unwrap().unwrap())
}

fn image_of(tree: &Tree) -> Vec<u8> {
    let mut bytes = Vec::new();
    image::write(tree, Subject::default(), None, &mut bytes).unwrap();
    bytes
}

#[test]
fn a_relist_keeps_ids_and_writes_only_what_changed() {
    let tree = empty_tree();
    let objects = [("a", 1), ("a/b", 2), ("c", 3), ("d/e/f", 4)];
    list(&tree, Policy::Renew, &objects);
    let before = ["a/b", "c", "d/e"].map(|path| find(&tree, path).unwrap());
    let (arena_bytes, listing) = (tree.nodes.arena.len(), tree.listing(NodeId::ROOT).unwrap().unwrap().0);

    list(&tree, Policy::Renew, &objects);
    assert_eq!(tree.nodes.arena.len(), arena_bytes);
    assert_eq!(tree.listing(NodeId::ROOT).unwrap().unwrap().0.id(), listing.id());

    list(&tree, Policy::Renew, &[("a/b", 2), ("c", 30)]);
    assert_eq!(find(&tree, "a/b"), Some(before[0]));
    assert_ne!(find(&tree, "c").unwrap().id, before[1].id);
    assert_eq!(tree.nodes.get(before[1].id).unwrap().size(), 3);
    assert_eq!((find(&tree, "d"), listing.len()), (None, 3));
    let (totals, complete) = tree.totals_under(NodeId::ROOT).unwrap();
    assert_eq!((totals.files, totals.bytes, totals.dirs, totals.hidden, complete), (2, 32, 1, 0, true));

    list(&tree, Policy::Renew, &objects);
    assert_eq!(find(&tree, "d/e").unwrap().id, before[2].id);
}

#[test]
fn a_snapshot_listing_gives_way_to_earlier_answers() {
    let tree = empty_tree();
    let dir = tree.dir(NodeId::ROOT, "deleted").unwrap();
    for (name, node) in [("created", None), ("deleted", Some(dir))] {
        tree.settle(NodeId::ROOT, name, Answer { node, stamp: tree.now() }, Policy::Keep).unwrap();
    }
    list(&tree, Policy::Keep, &[("created", 1), ("other", 1)]);
    let listing = tree.listing(NodeId::ROOT).unwrap().unwrap().0;
    assert_eq!([0, 1].map(|position| listing.get(position).unwrap().0), ["deleted", "other"]);
    assert_eq!((listing.get(2), find(&tree, "deleted").unwrap().id), (None, dir));
}

#[test]
fn an_object_takes_under_100_bytes_also_in_small_directories() {
    let dir = tempfile::tempdir().unwrap();
    let tree = Arc::new(
        Tree::new(&Pages::new(Some(dir.path()), &Default::default()), None, crate::index::arena::MAX_BYTES)
            .unwrap(),
    );
    let keys: Vec<_> = (0..60_000).map(|n| format!("episode_{:07}/sample_{n:09}.jpg", n / 5)).collect();
    list(&tree, Policy::Keep, &keys.iter().map(|key| (key.as_str(), 7)).collect::<Vec<_>>());
    // The lower bound is past the part of the arena that is always anonymous.
    assert!((4 << 20..100 * keys.len() as u64).contains(&tree.nodes.arena.len()));
    assert!(keys.iter().step_by(97).all(|key| find(&tree, key).unwrap().size == 7));
}

#[test]
fn an_image_holds_relisted_directories() {
    let tree = empty_tree();
    list(&tree, Policy::Renew, &[("a/b", 1), ("c", 1)]);
    list(&tree, Policy::Renew, &[("a/b", 1), ("a/x.warmfs-symlink", 1), ("d", 1)]);
    let keys: BTreeSet<_> = image::read_everything(&image_of(&tree)).unwrap().into_iter().collect();
    assert_eq!(keys, ["a/b", "a/x.warmfs-symlink", "d"].map(String::from).into());
}

#[test]
fn any_damage_to_an_image_is_an_error() {
    let tree = empty_tree();
    list(&tree, Policy::Keep, &[("a/b", 1), ("c", 2)]);
    let whole = image_of(&tree);
    for position in 0..whole.len() {
        let mut flipped = whole.clone();
        flipped[position] ^= 1 << (position % 8);
        assert!(image::read_everything(&flipped).is_err(), "flipped at {position}");
        assert!(image::read_everything(&whole[..position]).is_err(), "cut at {position}");
    }
}

#[test]
fn nonsense_with_right_checksums_is_survived() {
    let tree = empty_tree();
    list(&tree, Policy::Keep, &[("a/b", 1), ("a/c/d", 2), ("e", 3)]);
    let arena = tree.nodes.arena.bytes(0, tree.nodes.arena.len()).unwrap();
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..1000 {
        let mut bytes = arena.to_vec();
        for _ in 0..3 {
            bytes[random.usize(..arena.len())] = [random.u8(..), random.u8(..32)][random.usize(..2)];
        }
        fuzz(&bytes);
    }
}

#[test]
fn an_image_of_format_1_still_opens() {
    let keys = image::read_everything(include_bytes!("../../../tests/fixtures/index-1.index")).unwrap();
    assert_eq!(keys, ["c", "link.warmfs-symlink", "a/b"]);
}
