//! A tier that fails in mid-read: right bytes, and no error.

use rig::{Action, Gate, Kind, Signal};

use super::*;

/// Reads the start of a shared file, applies `fault`, and reads all of it.
fn read_across(fault: impl FnOnce(&Valkey)) -> (Fleet, Valkey, Mount) {
    let (fleet, valkey) = (Fleet::new(32 * MIB), Valkey::start(&[]));
    fleet.fill(&valkey.option());
    let mount = fleet.join(&format!("{},readahead=4M", valkey.option()));
    fleet.read_part(&mount, 0..4 * MIB);
    assert!(shared(&mount, "hits_total") >= 4);
    fault(&valkey);
    assert!(fleet.copies_fetched([&mount]) > 0.5, "the fault had no effect");
    (fleet, valkey, mount)
}

#[test]
fn killed_and_started_again() {
    let (_fleet, valkey, mount) = read_across(|valkey| valkey.process.kill());
    assert!(problem(&mount).is_some());
    let _again = Valkey::start_on(valkey.port, &[]);
    rig::wait_until("the tier is back", || problem(&mount).is_none() && shared(&mount, "up") == 1);
}

#[test]
fn frozen_and_thawed() {
    let (fleet, valkey, mount) = read_across(|valkey| valkey.process.signal(Signal::SIGSTOP));
    // Only the requests that were under way waited for it.
    assert!((1..=8).contains(&shared(&mount, "errors_total")));
    assert_eq!(fleet.copies_fetched([&fleet.mount(&valkey.option())]), 1.0);
    valkey.process.signal(Signal::SIGCONT);
    rig::wait_until("the tier is back", || problem(&mount).is_none());
}

#[test]
fn flushed() {
    let (_fleet, valkey, mount) = read_across(|valkey| drop(valkey.ask(&["flushall"])));
    assert!(problem(&mount).is_none() && valkey.keys("warmfs:1:*}") > 0);
}

#[test]
fn full() {
    let (_fleet, _valkey, mount) = read_across(|valkey| {
        valkey.ask(&["flushall"]);
        valkey.ask(&["config", "set", "maxmemory", "1"]);
    });
    assert!(problem(&mount).is_some_and(|text| text.contains("takes no data")));
    assert_eq!(shared(&mount, "up"), 1);
}

#[test]
fn wrong_bytes_are_replaced() {
    // Some values are damaged, some are another block's sound value, and some aren't strings at all.
    let script = "local keys = redis.call('keys', 'warmfs:1:*}') local first = redis.call('get', keys[1]) \
        for i, key in ipairs(keys) do \
          if i % 3 == 1 then redis.call('setrange', key, 100, 'wrong bytes') \
          elseif i % 3 == 2 then redis.call('set', key, first) \
          else redis.call('del', key) redis.call('lpush', key, 'a list') end \
        end";
    let (fleet, valkey, mount) = read_across(|valkey| drop(valkey.ask(&["eval", script, "0"])));
    assert!(shared(&mount, "corrupt_total") > 0 && problem(&mount).is_none());
    mount.unmount();
    assert!(fleet.copies_fetched([&fleet.join(&valkey.option())]) < 0.5);
}

#[test]
fn the_others_go_on_when_a_lease_holder_is_killed() {
    let (fleet, valkey) = (Fleet::new(8 * MIB), Valkey::start(&[]));
    let [holder, others @ ..] = [(); 3].map(|()| fleet.join(&valkey.option()));
    let gate = Gate::closed();
    let held = fleet.origin.proxy.on(|request| request.kind == Kind::Get, Action::Hold(gate.clone()));
    thread::scope(|scope| {
        scope.spawn(|| std::fs::read(holder.join("weights")).unwrap_err());
        gate.wait_for(1);
        assert!(valkey.keys("*:lease") > 0);
        holder.kill();
    });
    held.remove();
    assert!(fleet.copies_fetched(&others) <= 1.1);
}
