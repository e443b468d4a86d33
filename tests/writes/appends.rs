//! Two live mounts that change one file.

use std::fs::File;
use std::io::Write;

use rig::{Mount, Rig};

use crate::{hold, set_aside};

const NAME: &str = "results.txt";
const KEY: &str = "out/results.txt";

/// Two nodes that have both read the file.
fn pair() -> [(Rig, Mount); 2] {
    let first = rig::new!();
    first.bucket.put(KEY, "0\n");
    [first.node(), first].map(|rig| {
        let mount = rig.mount("out", "rw");
        assert_eq!(mount.read(NAME), b"0\n");
        (rig, mount)
    })
}

fn append(mount: &Mount, line: &str) {
    File::options().append(true).open(mount.join(NAME)).unwrap().write_all(line.as_bytes()).unwrap();
}

#[test]
fn appending_in_turn_loses_no_line() {
    let [(rig, first), (_other, second)] = pair();
    for (mount, line) in [(&first, "1\n"), (&second, "2\n"), (&first, "3\n"), (&second, "4\n")] {
        append(mount, line);
        mount.sync().ok();
    }
    assert_eq!(String::from_utf8(rig.bucket.get(KEY)).unwrap(), "0\n1\n2\n3\n4\n");
}

#[test]
fn of_two_appends_at_once_the_later_upload_is_set_aside() {
    let [(rig, winner), (slow, loser)] = pair();
    let gate = hold(&slow, NAME);
    append(&loser, "loser\n");
    append(&winner, "winner\n");
    gate.wait_for(1);
    winner.sync().ok();
    gate.open();
    loser.sync().fails(1, NAME);
    assert_eq!(rig.bucket.get(KEY), b"0\nwinner\n");
    assert_eq!(set_aside(&loser, NAME), ("conflict".into(), b"0\nloser\n".into()));
}

#[test]
fn of_two_overwrites_at_once_the_later_upload_wins() {
    let [(rig, early), (slow, late)] = pair();
    let gate = hold(&slow, NAME);
    late.write(NAME, "late");
    early.write(NAME, "early");
    gate.wait_for(1);
    early.sync().ok();
    assert_eq!(rig.bucket.get(KEY), b"early");
    gate.open();
    late.sync().ok();
    assert_eq!(rig.bucket.get(KEY), b"late");
}
