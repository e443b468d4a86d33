//! How keys become names.

use std::time::{Duration, SystemTime};

use rig::{Action, Gate, Kind, Reply};

use crate::{Mock, figure, is_later_page, numbered, on_list, size, walk};

#[test]
fn unusual_characters_show_and_open() {
    let rig = rig::new!();
    let long = "n".repeat(255);
    let mut names =
        ["a+b", "a b", "a%2Bb", "100%", "a\u{8}b", "a&b<c>", "ünï 日本語 🦀", " edge ", ".dot", &long];
    names.sort_unstable();
    rig.bucket.put_many(names.map(|name| (format!("da ta+/{name}/{name}"), name)));
    let mount = rig.mount("da ta+", "");
    assert_eq!(mount.list(""), names);
    for name in names {
        assert_eq!(mount.read(&format!("{name}/{name}")), name.as_bytes());
    }
    assert_eq!(figure(&mount, "hidden_keys"), 0);
}

/// The same keys are reached by the mount's recursive listing, and once it expires, directory by directory.
#[test]
fn keys_that_cannot_be_shown_are_counted() {
    for options in ["", "consistency=ttl,metadata_ttl=1ms"] {
        let rig = rig::new!();
        let long = "n".repeat(256);
        let shown = ["both/inner", "plain", "x.warmfs-symlink/file"];
        let hidden =
            ["both", "/lead", "gap//file", "./file", "up/../file", "..", &long, "nul\0", "full/", ".warmfs"];
        let reserved = [".warmfs/note", "up/.warmfs/packs/1.tar"];
        let keys = shown.iter().chain(&hidden).chain(&reserved).map(|key| format!("data/{key}"));
        Mock::new(keys).serve(&rig).set("data/marked/", Some(0));
        let mount = rig.mount("data", options);
        assert_eq!(mount.list(""), ["both", "full", "gap", "marked", "plain", "up", "x.warmfs-symlink"]);
        assert_eq!(walk(mount.path()), shown);
        assert_eq!((size(&mount, ".warmfs"), size(&mount, "up/.warmfs")), (None, None));
        assert_eq!(figure(&mount, "hidden_keys"), hidden.len() as u64);
        assert!(mount.daemon.log().contains(r#"the key "gap//file" cannot be shown"#));
    }
}

#[test]
fn a_key_with_the_suffix_is_a_symlink() {
    let rig = rig::new!();
    rig.bucket.put_many([("data/step-2/weights", "bytes"), ("data/last.warmfs-symlink", "step-2")]);
    let mount = rig.mount("data", "");
    assert_eq!(mount.list(""), ["last", "step-2"]);
    assert_eq!(mount.join("last").read_link().unwrap().to_str(), Some("step-2"));
    assert_eq!(mount.read("last/weights"), b"bytes");
    assert_eq!(size(&mount, "last.warmfs-symlink"), None);
}

/// Each name is the start of many keys, so one small page can't settle it.
#[test]
fn a_lookup_ahead_of_the_listing_agrees_with_it() {
    let rig = rig::new!();
    let crowds = ["dir-", "file-", "link-", "none-"].into_iter().flat_map(|start| numbered(start, 40));
    let names = ["dir", "dir/inner", "file", "link.warmfs-symlink"].map(String::from);
    let keys = numbered("a", 2500).into_iter().chain(crowds).chain(names).map(|key| format!("data/{key}"));
    let (mock, gate) = (Mock::new(keys), Gate::closed());
    let held = gate.clone();
    // The second page gets through, and proves the store's order.
    on_list(&rig, move |request| match request.query("start-after") {
        Some(after) if after != "data/a00999" => Action::Hold(held.clone()),
        _ => mock.page(request).into(),
    });
    let mount = rig.mount("data", "");
    rig::wait_until("the second page", || figure(&mount, "files") >= 2000);
    let kind = |name| mount.join(name).symlink_metadata().unwrap().file_type();
    assert!(kind("dir").is_dir() && kind("file").is_file() && kind("link").is_symlink());
    assert_eq!(size(&mount, "none"), None);
    assert!(rig.proxy.requests(Kind::List).iter().any(|list| is_later_page(list) && list.status.is_none()));
}

#[test]
fn a_directory_has_its_markers_time_or_its_newest_files() {
    let rig = rig::new!();
    let objects = [("bare/new", 30), ("bare/old", 20), ("marked/", 10), ("marked/file", 40)];
    on_list(&rig, move |request| {
        let mut page = Reply::listing(request, objects.len(), |at| (format!("data/{}", objects[at].0), 0));
        for (key, second) in objects {
            let start = format!("<Key>data/{key}</Key><LastModified>");
            page.replace(
                &format!("{start}2026-01-01T00:00:00"),
                &format!("{start}1970-01-01T00:00:{second}"),
            );
        }
        page.into()
    });
    let mount = rig.mount("data", "");
    for (path, second) in [("bare", 30), ("bare/old", 20), ("marked", 10)] {
        let expected = SystemTime::UNIX_EPOCH + Duration::from_secs(second);
        assert_eq!(mount.join(path).metadata().unwrap().modified().unwrap(), expected, "{path}");
    }
}
