//! `hf://` sources.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use rig::MIB;

use super::mock_hub::{Hub, commit};
use super::*;

fn model() -> (Hub, Vec<u8>) {
    let (hub, weights) = (Hub::new(), rig::data(1, 40 * MIB));
    hub.put("model.bin", &weights);
    hub.put("sub/config.json", b"{}");
    (hub, weights)
}

fn resolves(hub: &Hub) -> usize {
    hub.hub.log().iter().filter(|request| request.target.contains("/resolve/")).count()
}

#[test]
fn the_first_file_takes_four_requests_and_a_large_one_is_resolved_once() {
    let (hub, weights) = model();
    let mount = hub.mount("prefetch=off");
    assert_eq!(mount.read("sub/config.json"), b"{}");
    assert_eq!(hub.hub.total() + hub.cdn.total(), 4);
    hub.hub.reset();
    rig::assert_same(&mount.read("model.bin"), &weights);
    assert_eq!(resolves(&hub), 1);
    assert!(hub.cdn.total() > 4);
}

#[test]
fn an_expired_url_is_resolved_again() {
    let (hub, weights) = model();
    let mount = hub.mount("prefetch=off");
    File::open(mount.join("model.bin")).unwrap().read_exact_at(&mut [0; 10], 20 * MIB as u64).unwrap();
    hub.state.lock().signature += 1;
    rig::assert_same(&mount.read("model.bin"), &weights);
    assert_eq!(resolves(&hub), 2);
}

#[test]
fn a_mount_stays_at_its_commit_and_the_next_commit_finds_the_cache() {
    let (hub, weights) = model();
    let mount = hub.mount("prefetch=off,index=reuse,consistency=open");
    rig::assert_same(&mount.read("model.bin"), &weights);
    let files = hub.state.lock().commits[0].clone();
    hub.state.lock().commits.push(files);
    hub.put("sub/config.json", b"[]");
    assert_eq!(mount.read("sub/config.json"), b"{}");
    assert_eq!(mount.status()["mounts"][0]["commit"], commit(0));
    assert!(hub.rig().warmfs(["status", &mount.arg("")]).ok().stdout.contains(&commit(0)));

    let mount = mount.remount_with("prefetch=off,index=reuse");
    hub.cdn.reset();
    assert_eq!(mount.read("sub/config.json"), b"[]");
    rig::assert_same(&mount.read("model.bin"), &weights);
    assert_eq!(hub.cdn.total(), 0);

    let (point, report) = (hub.rig().mount_point(), hub.rig().path("report.json"));
    let [point, file] = [&point, &report].map(|path| path.to_str().unwrap());
    let source = "hf://datasets/org/name@refs/pr/1/sub";
    let run = ["run", source, point, "--report", file, "--", "cat", &format!("{point}/config.json")];
    assert_eq!(hub.rig().warmfs_with(run, "").ok().stdout, "{}");
    let report: serde_json::Value = serde_json::from_slice(&fs::read(report).unwrap()).unwrap();
    assert_eq!(report["inputs"], serde_json::json!([{"source": format!("{source}/"), "commit": commit(0)}]));
}

#[test]
fn the_token_is_found_as_the_hubs_client_finds_it_and_goes_only_to_the_hub() {
    let (hub, weights) = model();
    hub.state.lock().token = Some("hf_secret".into());
    hub.rig().refused_mount(&hub.url(), "").fails(1, "a private one needs a token");
    rig::write_file(hub.rig().path("home/.cache/huggingface/token"), "\u{feff}hf_secret\r\n");
    let mount = hub.mount("");
    rig::assert_same(&mount.read("model.bin"), &weights);
    assert_eq!(mount.read("sub/config.json"), b"{}");
    assert!(hub.cdn.log().iter().all(|request| request.header("authorization").is_none()));

    for (token, cause) in
        [("hf_wrong", "that the token is valid"), ("hf_a\nx-other: b", "characters that no token has")]
    {
        hub.rig().set_env("HF_TOKEN", token);
        assert!(!hub.rig().refused_mount(&hub.url(), "").fails(1, cause).stderr.contains("hf_"));
    }
}

#[test]
fn a_file_that_does_not_match_the_hubs_hash_is_neither_read_nor_published() {
    let (hub, mut weights) = model();
    weights[30 * MIB] ^= 1;
    hub.state.lock().forged =
        [("model.bin".into(), weights), ("sub/config.json".into(), b"[]".into())].into();
    for options in ["verify=auto", "verify=require"] {
        let mount = hub.mount_afresh(options);
        for path in ["model.bin", "sub/config.json"] {
            assert_eq!(
                fs::read(mount.join(path)).map(drop).unwrap_err().raw_os_error(),
                Some(libc::EIO),
                "{path}"
            );
        }
    }
    hub.state.lock().forged.remove("sub/config.json");
    hub.rig()
        .warmfs_with(["publish", &hub.url(), &hub.rig().url("rev")], "")
        .fails(1, "does not match its SHA-256");
    assert!(!hub.rig().bucket.exists("rev/model.bin") && hub.rig().bucket.open_uploads().is_empty());
}

#[test]
fn a_rate_limit_is_waited_out_even_past_the_timeout() {
    let (hub, _) = model();
    let mount = hub.mount("prefetch=off,timeout=1s");
    hub.hub.reset();
    hub.state.lock().limited = 1;
    let began = std::time::Instant::now();
    assert_eq!(mount.read("sub/config.json"), b"{}");
    assert!(began.elapsed().as_secs() >= 2);
    assert_eq!((hub.hub.total(), figure(&mount, "throttles")), (3, 1));
}

#[test]
fn mistakes_are_named() {
    let (hub, _) = model();
    hub.rig().refused_mount("hf://org/name@nope", "").fails(1, "there is no revision nope");
    hub.rig().refused_mount("hf://org", "").fails(2, "ORG/NAME");
    hub.rig().refused_mount(&hub.url(), "rw").fails(1, "read-only");
    let overlay = hub.mount("overlay");
    overlay.write("notes", "mine");
    assert_eq!(overlay.list(""), ["model.bin", "notes", "sub"]);
    hub.rig().set_env("HF_ENDPOINT", format!("http://127.0.0.1:{}", rig::free_port()));
    hub.rig().refused_mount(&hub.url(), "").fails(1, "refused");
}
