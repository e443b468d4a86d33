//! Concurrent callers on seeded trees, behind a mock store whose pages are short. Whichever way an
//! answer is reached, it must be what the keys say, and a name must keep its id.

use std::collections::BTreeMap;

use parking_lot::{Mutex, RwLock};
use rig::{Action, Proxy, Reply};

use crate::config::{Consistency, Location, Options};
use crate::index::*;
use crate::origin::s3::Store;

/// Sizes by key. No key is also a directory.
type Objects = BTreeMap<String, u64>;

fn random_path(random: &mut fastrand::Rng) -> String {
    let dirs: String =
        (0..random.usize(..4)).map(|_| ["a/", "a.b/", "a0/", "b/", "é/"][random.usize(..5)]).collect();
    format!(
        "{dirs}{}{}",
        ["a-", "f", "z"][random.usize(..3)],
        random.u32(..if dirs.len() < 3 { 600 } else { 3 })
    )
}

/// The names in the directory `path`, and the sizes of those that are files.
fn children(objects: &Objects, path: &str) -> BTreeMap<String, Option<u64>> {
    let below = objects.iter().filter_map(|(key, size)| Some((key.strip_prefix(path)?, *size)));
    below
        .map(|(rest, size)| {
            rest.split_once('/').map_or((rest.into(), Some(size)), |dir| (dir.0.into(), None))
        })
        .collect()
}

async fn ask_at_random(
    index: &Arc<Index>,
    objects: &Objects,
    since: Option<Instant>,
    seed: u64,
    ids: &Mutex<Objects>,
) {
    let mut random = fastrand::Rng::with_seed(seed);
    let check_id = |path: &str, entry: Entry| {
        let version = format!("{path} {}", entry.size);
        assert_eq!(*ids.lock().entry(version).or_insert(entry.id.0), entry.id.0, "{path}");
        assert_eq!(index.path(entry.id).unwrap(), path);
    };
    for _ in 0..12 {
        let path = random_path(&mut random);
        let found = index.resolve(&path, since).await.unwrap();
        assert_eq!(found.map(|entry| entry.size), objects.get(&path).copied(), "{path}");
        found.into_iter().for_each(|entry| check_id(&path, entry));
        let dir = &path[..path.rfind('/').map_or(0, |slash| slash + 1)];
        if random.u8(..4) == 0 {
            let listing = index.list(index.dir_at(dir).unwrap(), since).await.unwrap();
            let entries = (0..listing.len()).map(|position| listing.get(position).unwrap());
            let entries = entries.inspect(|(name, entry)| check_id(&format!("{dir}{name}"), *entry));
            let sizes =
                entries.map(|(name, entry)| (name.into(), (entry.kind == Kind::File).then_some(entry.size)));
            assert!(sizes.eq(children(objects, dir)), "{dir}");
        } else if random.u8(..16) == 0 {
            let (mut walk, mut count) = (index.files_under(index.dir_at(dir).unwrap(), since), 0);
            while walk.next().await.unwrap().is_some() {
                count += 1;
            }
            assert_eq!(count, objects.keys().filter(|key| key.starts_with(dir)).count(), "{dir}");
        }
    }
}

async fn run(seed: u64, consistency: Consistency, page_keys: usize) {
    let mut random = fastrand::Rng::with_seed(seed);
    let mut objects: Objects = (0..6000).map(|_| (random_path(&mut random), 1)).collect();
    let served = Arc::new(RwLock::new(Vec::from_iter(objects.clone())));
    // The rule answers every request, so the upstream address is never used.
    let (proxy, listed) = (Proxy::start(([127, 0, 0, 1], rig::free_port()).into()), served.clone());
    proxy.rule(move |request| {
        let mut request = request.clone();
        if request.query("max-keys").is_none_or(|asked| asked.parse::<usize>().unwrap() > page_keys) {
            request.target =
                format!("{}&max-keys={page_keys}", request.target.replace("max-keys", "ignored"));
        }
        let listed = listed.read();
        Action::Reply(Reply::listing(&request, listed.len(), |position| listed[position].clone()))
    });
    let dir = tempfile::tempdir().unwrap();
    let mut options = Options { consistency, ..Options::for_test(dir.path()) };
    (options.connection.endpoint, options.connection.region) = (Some(proxy.url()), Some("us-east-1".into()));
    options.connection.anonymous = true;
    let store = Store::connect("bucket", &options).await.unwrap();
    let location = Location { scheme: Default::default(), bucket: "bucket".into(), prefix: String::new() };
    let index = Index::open(Inquiry::start(store.origin(), &location), &options, None, &Default::default())
        .await
        .unwrap();

    let ids = Mutex::default();
    for round in 1..=2 {
        let since = (consistency != Consistency::Snapshot).then(Instant::now);
        let callers = (0..6).map(|_| ask_at_random(&index, &objects, since, random.u64(..), &ids));
        futures_util::future::join_all(callers).await;
        objects.retain(|key, _| !key.starts_with("b/a") && random.u8(..20) > 0);
        objects.extend((0..100).map(|_| (random_path(&mut random), 1 + round)));
        *served.write() = Vec::from_iter(objects.clone());
        // A file that is deleted and comes back is a new version, whatever its size.
        ids.lock().retain(|version, _| {
            version.split_once(' ').is_some_and(|(key, size)| size == "0" || objects.contains_key(key))
        });
        if since.is_none() || round == 2 {
            index.refresh(NodeId::ROOT).await.unwrap();
        }
    }
    let mut walk = index.files_under(NodeId::ROOT, None);
    while walk.next().await.unwrap().is_some() {}
    let stats = index.stats();
    assert_eq!(
        (stats.files, stats.bytes, stats.complete),
        (objects.len() as u64, objects.values().sum(), true)
    );
    index.close().await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn every_way_of_asking_gives_the_same_answers() {
    let modes = [Consistency::Snapshot, Consistency::Ttl, Consistency::Open];
    for seed in 0..6 {
        run(seed, modes[seed as usize % 3], [30, 600][seed as usize % 2]).await;
    }
}
