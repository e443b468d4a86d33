//! Options from text to values, on a made-up host.

use std::path::{Path, PathBuf};
use std::time::Duration;

use proptest::prelude::*;

use super::host::{Host, cgroup_limit};
use super::*;

fn host(variables: &[(&str, &str)]) -> Host {
    let variables = variables.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect();
    Host { variables, memory_bytes: 10 << 30, uid: 3_999_999, gid: 7 }
}

fn options_with(variables: &[(&str, &str)], text: &str) -> Result<Options, ConfigError> {
    Options::resolve_on(&host(variables), &[&Settings::parse(text)?])
}

fn options(text: &str) -> Options {
    options_with(&[("HOME", "/home/u")], text).unwrap()
}

fn refusal(text: &str) -> String {
    options_with(&[], text).unwrap_err().to_string()
}

fn dirs(dirs: &[&str], given: &str) -> Result<MountPlan, ConfigError> {
    let dirs: Vec<_> = dirs.iter().map(|dir| dir.to_string()).collect();
    MountPlan::on(&host(&[]), None, &dirs, &Settings::parse(given)?)
}

fn toml(text: &str, given: &str) -> Result<MountPlan, ConfigError> {
    let file = file::ConfigFile::parse(text, Path::new("/etc/job.toml"))?;
    MountPlan::from_file(
        &host(&[("WARMFS_TIMEOUT", "1s"), ("WARMFS_KEEP_LOCAL", "9")]),
        file,
        &Settings::parse(given)?,
    )
}

#[test]
fn defaults() {
    let found = options("");
    assert_eq!((found.access, found.consistency), (Access::Ro, Consistency::Snapshot));
    assert_eq!(found.cache_dirs, [Path::new("/home/u/.cache/warmfs")]);
    assert_eq!(found.spool_dir, Path::new("/home/u/.local/state/warmfs/spool"));
    assert_eq!((found.cache_size, found.cache_high, found.cache_low), (Amount::Fraction(0.5), 0.9, 0.8));
    assert_eq!((found.ram_cache, found.block_size, found.readahead), (1 << 30, 1 << 20, None));
    assert_eq!(
        (found.timeout.as_secs(), found.metadata_ttl.as_secs(), found.live_interval.as_secs()),
        (120, 5, 30)
    );
    assert_eq!((found.file_mode, found.dir_mode, found.gid), (0o644, 0o755, 7));
    assert!(
        ["a.metadata", "_SUCCESS", "trainer_state.json"]
            .iter()
            .all(|name| found.commit_markers.matches(name))
    );
    assert!(["step-1", "step_20", "checkpoint-5"].iter().all(|name| found.checkpoint_dirs.matches(name)));
    assert!(!found.checkpoint_dirs.matches("steps"));
    assert_eq!(options("rw").consistency, Consistency::Ttl);
    assert_eq!(options("overlay").consistency, Consistency::Snapshot);
}

#[test]
fn directories_need_no_home() {
    let found = options_with(&[("XDG_CACHE_HOME", "relative")], "").unwrap();
    assert_eq!(found.cache_dirs, [Path::new("/var/tmp/warmfs-3999999/cache")]);
    assert_eq!(found.spool_dir, Path::new("/var/tmp/warmfs-3999999/spool"));
    let root = Host { uid: 0, ..host(&[]) };
    assert_eq!(root.spool_dir(), Path::new("/root/.local/state/warmfs/spool"));
}

#[test]
fn sizes_and_durations() {
    for (text, bytes) in
        [("512M", 512 << 20), ("1.5GiB", 3 << 29), ("20 gb", 20_000_000_000), ("2Gi", 2 << 30), ("7", 7)]
    {
        assert_eq!(parse_size(text), Ok(bytes), "{text}");
    }
    for text in ["", "G", "-1G", "1.5", "1,5G", "1e9", "99999999P", "5 é", "1..2M"] {
        assert!(parse_size(text).is_err(), "{text}");
    }
    for (text, millis) in
        [("500ms", 500), ("2h", 7_200_000), ("1.5s", 1500), ("5M", 300_000), ("1m 1s", 61_000), ("3", 3000)]
    {
        assert_eq!(parse_duration(text), Ok(Duration::from_millis(millis)), "{text}");
    }
    for text in ["", "-1", "nan", "inf", "soon", "99999y"] {
        assert!(parse_duration(text).is_err(), "{text}");
    }
    assert_eq!(
        [0, 3 << 29, (1 << 20) - 1].map(|bytes| Size(bytes).to_string()),
        ["0 B", "1.5 GiB", "1.0 MiB"]
    );
}

#[test]
fn spellings() {
    let found = options(
        " Cache-Dir=/a, cache_dir=\"/b,c\" ,cache_dir=~/d,,RAM_CACHE=5%,fast-path=No-Open,read_limit=1MB/s,",
    );
    assert_eq!(found.cache_dirs, ["/a", "/b,c", "/home/u/d"].map(PathBuf::from));
    assert_eq!(
        (found.ram_cache, found.fast_path, found.read_limit),
        (512 << 20, FastPath::NoOpen, Some(1_000_000))
    );
    assert!(options("cache_dir=none").cache_dirs.is_empty());
    assert!(options("spool_dir=here").spool_dir.is_absolute());
    assert_eq!(options("rw,overlay").access, Access::Overlay);
    assert_eq!(options("overlay,rw").access, Access::Overlay);
    assert_eq!(options("uid=root,path_style=false").connection.path_style, Some(false));
    assert_eq!(options("sse_kms_key=k").sse.as_deref(), Some("aws:kms"));
    assert!(options("cache_high=45%").cache_low < 0.45);
    assert!(!options("live_files=").live_files.matches("a.log"));
    assert!(options("live_files=rank[0-3].txt").live_files.matches("rank2.txt"));
}

#[test]
fn generic_mount_options_pass() {
    let found =
        options("defaults,_netdev,nofail,noatime,noexec,exec,dev,suid,user=me,x-systemd.after=\"a,b\"");
    assert!(found.netdev);
    assert_eq!(found.kernel_flags, ["noatime"]);
}

#[test]
fn refusals_name_the_cause() {
    for (text, words) in [
        ("cach_size=1G", "did you mean 'cache_size'"),
        ("endpoint_url=http://a", "did you mean 'endpoint'"),
        ("cachedir=/a", "did you mean 'cache_dir'"),
        ("allow-others", "did you mean 'allow_other'"),
        ("zzz", "--help"),
        ("cache_size", "cache_size=SIZE"),
        ("cache_size=20", "add a unit"),
        ("cache_size=120%", "up to 100%"),
        ("cache_dir=\"/a", "quotes"),
        ("prefetch=some", "'auto', 'off', 'all'"),
        ("endpoint=localhost:9000", "http://host:9000"),
        ("block_size=3M", "power of two"),
        ("block_size=1G", "power of two"),
        ("ram_cache=2M", "ram_cache (2.0 MiB)"),
        ("cache_low=95%", "cache_low (95%) is above cache_high (90%)"),
        ("rw,fast_path=no_open", "needs ro"),
        ("overlay,fast_path=no_open", "needs ro"),
        ("consistency=ttl,fast_path=no_open", "consistency=snapshot"),
        ("overlay,fsync=remote", "contradicts overlay"),
        ("ro=false", "rw or overlay"),
        ("file_mode=999", "octal"),
        ("timeout=0", "more than zero"),
        ("max_requests=0", "from 1"),
        ("shared_cache=valkey://a:1,b:2", "in quotes"),
        ("shared_cache=valkey://a:1,timeot=1s", "did you mean 'timeout'"),
    ] {
        assert!(refusal(text).contains(words), "{text}: {}", refusal(text));
    }
    let error = options_with(&[("WARMFS_READAHEAD", "lots")], "").unwrap_err();
    assert!(error.to_string().starts_with("WARMFS_READAHEAD: option readahead"), "{error}");
}

#[test]
fn environment_is_weakest() {
    let variables = [
        ("WARMFS_ENDPOINT", "http://127.0.0.1:1"),
        ("WARMFS_REGION", "ours"),
        ("WARMFS_CACHE_DIR", "/a:/b"),
        ("WARMFS_RW", "1"),
    ];
    let found = options_with(&variables, "").unwrap();
    assert_eq!(found.connection.endpoint.as_deref(), Some("http://127.0.0.1:1"));
    assert_eq!(
        (found.connection.region.as_deref(), found.cache_dirs.len(), found.access),
        (Some("ours"), 2, Access::Rw)
    );
    let found = options_with(&variables, "ro,cache_dir=/c").unwrap();
    assert_eq!((found.access, found.cache_dirs), (Access::Ro, vec!["/c".into()]));
}

#[test]
fn passwords_are_taken_but_never_shown() {
    let found =
        options_with(&[("WARMFS_SHARED_PASSWORD", "hunter2@/")], "shared_cache=valkey://u@h:1").unwrap();
    assert_eq!(found.shared_cache.as_deref(), Some("valkey://u:hunter2%40%2F@h:1"));
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "hunter2\r\n").unwrap();
    let text = format!("shared_cache=valkeys://h:1,shared_password_file={}", file.path().display());
    assert_eq!(options(&text).shared_cache.as_deref(), Some("valkeys://:hunter2@h:1"));

    let shown = [
        format!("{found:?}"),
        format!("{:?}", Settings::parse("shared_password=hunter2")),
        refusal("shared_cache=valky://:hunter2@h"),
        refusal("shared_cache=s3://key:hunter2/x@bucket"),
        refusal("shared_cache=valkey://u:12,hunter2,b@h"),
        refusal("shared_password=a,hunter2"),
        refusal("shared_cach=valkey://:hunter2@h"),
        refusal("shared_cache:valkey://:hunter2@h"),
        refusal("endpoint=https://key:hunter2@h"),
        format!("{:?}", toml("shared_password = \"hunter2\nsource = 1", "").unwrap_err()),
    ];
    assert!(shown.iter().all(|text| !text.contains("hunter2")), "{shown:#?}");
}

#[test]
fn locations() {
    for (text, shown) in
        [("s3://b", "s3://b/"), ("S3://b/p/q/", "s3://b/p/q/"), ("s3://b//a b", "s3://b/a b/")]
    {
        assert_eq!(text.parse::<Location>().unwrap().to_string(), shown);
    }
    for text in ["b/p", "s3://", "s3:///p", "s3://b/../p", "s3://b b/p", "https://host/b"] {
        assert!(text.parse::<Location>().is_err(), "{text}");
    }
}

#[test]
fn each_dir_has_its_own_options() {
    let plan = dirs(&["a=s3://b/k=v", "c=\"s3://b/x,y\",rw,fast_path=off"], "ro,fast_path=no_open").unwrap();
    let found: Vec<_> =
        plan.mounts.iter().map(|mount| (mount.source.prefix.as_str(), mount.options.access)).collect();
    assert_eq!(found, [("k=v/", Access::Ro), ("x,y/", Access::Rw)]);
    for (given, words) in [
        (["a=s3://b", "a=s3://c"], "twice"),
        (["a=s3://b", "..=s3://c"], "plain directory name"),
        (["a=s3://b", "x/y=s3://c"], "plain directory name"),
        (["a=s3://b", "s3://c/k=v"], "NAME=s3://"),
        (["a=s3://b", "c=s3://c,cache_size=1G"], "cache_size applies to the whole daemon"),
    ] {
        let error = dirs(&given, "").unwrap_err().to_string();
        assert!(error.contains(words), "{error}");
    }
}

#[test]
fn toml_ranks_between_command_line_and_environment() {
    let text = "\u{feff}timeout = '2s'\r\nCache-Dir = ['fast', '/slow']\r\nrw = true\r\nuid = 1\r\n\r\n\
        [dir.z]\r\nsource = 's3://b/z'\r\nrw = false\r\nfile_mode = 0o600\r\nuid = 2\r\n\
        [dir.a]\r\nsource = 's3://b/a'\r\nfile_mode = 640\r\nlive_files = ['*.a', '*.b']\r\n";
    let plan = toml(text, "uid=3").unwrap();
    assert_eq!(plan.daemon.cache_dirs, ["/etc/fast", "/slow"].map(PathBuf::from));
    let [z, a] = [0, 1].map(|at| &plan.mounts[at].options);
    assert_eq!(
        (z.access, z.file_mode, z.uid, z.timeout.as_secs(), z.keep_local),
        (Access::Ro, 0o600, 3, 2, 9)
    );
    assert_eq!((a.access, a.file_mode, a.live_files.matches("x.b")), (Access::Rw, 0o640, true));
    assert_eq!(toml("source = 's3://b'", "").unwrap().mounts[0].name, None);
}

#[test]
fn toml_refusals_name_the_line() {
    for (text, words) in [
        ("source = 's3://b'\n\ncache_sise = '1G'", "job.toml:3: unknown option 'cache_sise'"),
        ("source = 's3://b'\ncache_size = 'big'", "job.toml:2: option cache_size"),
        ("source = 's3://b'\ncache_size = 1G", "job.toml:2"),
        ("source = 's3://b'\nregion = ['a']", "not a list"),
        ("", "needs source"),
        ("[dir.a]\nrw = true", "[dir.a] with source"),
        ("[[dir]]\nname = 'a'", "[dir.NAME]"),
        ("source = 's3://b'\n[dir.a]\nsource = 's3://b'", "not both"),
        ("[dir.a]\nsource = 's3://b'\nmetrics = '127.0.0.1:1'", "whole daemon"),
    ] {
        let error = toml(text, "").unwrap_err().to_string();
        assert!(error.contains(words), "{error}");
    }
}

#[test]
fn the_example_in_the_docs_is_valid() {
    let docs = options_markdown();
    let example = docs.split("```toml").nth(1).unwrap().split("```").next().unwrap();
    assert_eq!(toml(example, "").unwrap().mounts.len(), 2);
}

#[test]
fn rw_from_mount_8_can_fall_back() {
    let helper =
        |text| MountPlan::for_helper("s3://b", &Settings::parse(text).unwrap()).unwrap().mounts.remove(0);
    assert_eq!(helper("rw").read_only.unwrap().consistency, Consistency::Snapshot);
    assert_eq!(helper("rw,fast_path=no_open").options.access, Access::Ro);
    assert!(helper("rw,overlay").read_only.is_none());
}

#[test]
fn the_tightest_cgroup_limit_counts() {
    let root = tempfile::tempdir().unwrap();
    for (file, limit) in
        [("a/b/memory.max", "max\n"), ("a/memory.max", "500\n"), ("memory/memory.limit_in_bytes", "300\n")]
    {
        let file = root.path().join(file);
        std::fs::create_dir_all(file.parent().unwrap()).unwrap();
        std::fs::write(file, limit).unwrap();
    }
    assert_eq!(cgroup_limit(root.path(), "0::/a/b\n"), Some(500));
    assert_eq!(cgroup_limit(root.path(), "3:cpu:/a\n4:memory:/docker/unseen\n"), Some(300));
    assert_eq!(cgroup_limit(root.path(), "0::/\n"), None);
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 32, rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn any_value_is_taken_or_refused_by_name(value in "[0-9a-zGM.%:é\\[\\] -]{1,12}") {
        // `metrics` would look the value up as a host name.
        for opt in table::all().filter(|opt| opt.name != "metrics") {
            if let Err(error) = options_with(&[], &format!("{}={value}", opt.name)) {
                prop_assert!(error.to_string().contains(opt.name), "{error}");
            }
        }
    }
}
