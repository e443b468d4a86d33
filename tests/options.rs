//! Options as the command takes them, and the documents made from their table.

use std::os::unix::fs::MetadataExt;

#[test]
fn the_options_page_is_current() {
    let generated = rig::new!().warmfs(["generate", "options"]).ok().stdout;
    assert!(
        generated == include_str!("../docs/options.md"),
        "run: warmfs generate options > docs/options.md"
    );
}

#[test]
fn help_man_pages_and_completions_come_from_the_tables() {
    let rig = rig::new!();
    assert!(rig.warmfs(["mount", "--help"]).ok().stdout.contains("consistency=snapshot|ttl|open"));
    rig.warmfs(["generate", "man", "pages"]).ok();
    let pages = rig::files_under(rig.path("pages"));
    assert!(String::from_utf8_lossy(&pages["warmfs-mount.1"]).contains("metadata_ttl"));
    assert!(!pages.contains_key("warmfs-generate.1"));
    assert!(rig.warmfs(["generate", "completions", "bash"]).ok().stdout.contains("--epoch-time"));
}

#[test]
fn a_bad_option_is_a_usage_error_before_any_request() {
    let rig = rig::new!();
    for (options, cause) in [
        ("cach_size=1G", "did you mean 'cache_size'"),
        ("ram_cache=lots", "option ram_cache"),
        ("rw,fast_path=no_open", "fast_path=no_open needs ro"),
    ] {
        rig.refused_mount(&rig.url("data"), options).fails(2, cause);
    }
    assert_eq!(rig.proxy.total(), 0);
}

#[test]
fn command_line_outranks_toml_which_outranks_the_environment() {
    let rig = rig::new!();
    rig.bucket.put("data/a", "bytes");
    for name in ["WARMFS_UID", "WARMFS_GID", "WARMFS_FILE_MODE"] {
        rig.set_env(name, "400");
    }
    let file = rig.path("job.toml");
    let (data, out) = (rig.url("data"), rig.url("out"));
    let text = format!(
        "\u{feff}UID = 2\r\ngid = 2\r\n\r\n[dir.data]\r\nsource = '{data}'\r\n\
         [dir.out]\r\nsource = '{out}'\r\nrw = true\r\n"
    );
    rig::write_file(&file, text);

    let mount = rig.mount_at(&rig.mount_point(), [&file], "uid=3,defaults,noatime,x-systemd.automount");
    let found = mount.join("data/a").metadata().unwrap();
    assert_eq!((found.uid(), found.gid(), found.mode() & 0o777), (3, 2, 0o400));
    assert_eq!(std::fs::write(mount.join("data/b"), "").unwrap_err().raw_os_error(), Some(libc::EROFS));
    mount.write("out/b", "more");
    mount.unmount();
    assert_eq!(rig.bucket.get("out/b"), b"more");
}
