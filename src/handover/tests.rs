use std::collections::BTreeMap;
use std::os::unix::fs::FileExt;

use super::*;

const ROWS: Table<u16, Vec<u8>> = Table::new(Tag::Nodes);

#[derive(Default)]
struct Shelf(Mutex<BTreeMap<String, File>>);

impl Holder for Shelf {
    fn hold(&self, name: &str, file: BorrowedFd) {
        self.0.lock().insert(name.into(), file.try_clone_to_owned().unwrap().into());
    }

    fn release(&self, prefix: &str) {
        self.0.lock().retain(|name, _| !name.starts_with(prefix));
    }

    fn inherited(&self, name: &str) -> Option<File> {
        Some(self.0.lock().get(name)?.try_clone().unwrap())
    }

    fn forfeit(&self, cause: String) {
        panic!("{cause}");
    }
}

fn resume(holder: &Arc<dyn Holder>) -> (Handover, BTreeMap<u16, Vec<u8>>) {
    let handover = Handover::resume(holder, "test").unwrap();
    let rows = handover.take(ROWS).unwrap().into_iter().collect();
    (handover, rows)
}

#[test]
fn each_successor_finds_the_rows_and_the_files_stay_in_proportion_to_them() {
    let (mut rng, holder) = (fastrand::Rng::with_seed(1), Arc::new(Shelf::default()) as Arc<dyn Holder>);
    let (mut handover, mut model) = (Handover::begin(&holder, "test", true), BTreeMap::new());
    for step in 0..20_000 {
        let key = rng.u16(..200);
        if rng.bool() {
            let value = vec![step as u8; if step % 2000 == 0 { 400_000 } else { rng.usize(..1000) }];
            handover.put(ROWS, &key, &value);
            model.insert(key, value);
        } else {
            handover.remove(ROWS, &key);
            model.remove(&key);
        }
        if rng.u16(..500) == 0 {
            let rows;
            (handover, rows) = resume(&holder);
            assert!(rows == model, "at step {step}");
        }
    }
    let len = |name| holder.inherited(name).unwrap().metadata().unwrap().len();
    assert!(len("test/log-0") + len("test/log-1") < 2 << 20);
}

#[test]
fn what_a_dying_server_left_of_a_frame_never_counts() {
    let holder = Arc::new(Shelf::default()) as Arc<dyn Holder>;
    let handover = Handover::begin(&holder, "test", true);
    handover.record(|batch| (0..50).for_each(|key| batch.put(ROWS, &key, &vec![1; 4])));
    holder.inherited("test/log-0").unwrap().write_all_at(&[0; 4], 8).unwrap();
    for count in 0..50 {
        let (handover, rows) = resume(&holder);
        assert_eq!(rows, (0..count).map(|key| (key, vec![])).collect());
        handover.put(ROWS, &count, &vec![]);
    }
}
