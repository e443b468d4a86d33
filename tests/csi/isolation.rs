//! What pods share, and what a volume can't reach.

use std::fs;
use std::os::unix::fs::MetadataExt;

use rig::{Action, Kind, Process, Proxy, Reply, Request};
use serde_json::{Value, json};

use crate::kubelet::*;

const TOKEN: &str = "x-amz-security-token";

/// The store takes any session token, so that rules can stand for the rights of each.
fn node_with_tokens(refuses: impl Fn(&Request, &str) -> bool + Send + Sync + 'static) -> Node {
    let node = Node::new();
    node.rig.bucket.allow_anonymous(&["s3:*"]);
    node.rig.proxy.rule(move |r| match refuses(r, r.header(TOKEN).unwrap_or_default()) {
        true => Reply::error(403, "AccessDenied").into(),
        false => Action::Ignore(TOKEN),
    });
    node
}

fn with_token(node: &Node, pod: &str, token: &str) -> Value {
    let mut volume = node.volume(pod, "data", "ro,prefetch=off,timeout=2s");
    volume["secrets"]["AWS_SESSION_TOKEN"] = token.into();
    volume
}

fn device(node: &Node, pod: &str) -> u64 {
    fs::metadata(node.target(pod)).unwrap().dev()
}

#[test]
fn readers_with_one_identity_share_a_mount_and_later_ones_the_cache() {
    let (node, pods) = (Node::new(), ["one", "two", "three"]);
    let driver = node.start();
    let publish = |pod| {
        Process::spawn(node.command(
            "csi.sock",
            "csi.v1.Node/NodePublishVolume",
            &node.volume(pod, "data", "ro"),
        ))
    };
    pods.map(publish).iter().for_each(|call| drop(call.wait().ok()));
    assert_eq!(
        (pods.map(|pod| device(&node, pod)), driver.processes("server").len()),
        ([device(&node, "one"); 3], 1)
    );
    for pod in pods {
        assert_eq!(node.pod(pod, "cat a").wait().ok().stdout, "alpha");
        node.unpublish(pod).ok();
    }
    assert_eq!((node.count("mounts"), driver.processes("server").len()), (0, 0));
    node.publish(&node.volume("later", "data", "rw")).ok();
    assert_eq!(node.read("later", "a").unwrap(), "alpha");
    assert_eq!(node.rig.proxy.requests(Kind::Get).iter().filter(|r| r.key == "data/a").count(), 1);
}

#[test]
fn credentials_that_can_list_a_file_and_not_read_it_get_nothing_from_the_cache() {
    let node = node_with_tokens(|r, token| token == "lister" && r.key == "data/a");
    let _driver = node.start();
    node.publish(&with_token(&node, "reader", "reader")).ok();
    assert_eq!(node.read("reader", "a").unwrap(), "alpha");
    node.publish(&with_token(&node, "lister", "lister")).ok();
    assert_eq!(fs::metadata(node.target("lister").join("a")).unwrap().len(), 5);
    assert!(node.read("lister", "a").is_err());
}

#[test]
fn revoked_credentials_cannot_join_a_mount_that_they_made() {
    let node = Node::new();
    let _driver = node.start();
    node.publish(&node.volume("one", "data", "ro")).ok();
    node.rig.proxy.on(|_| true, Reply::error(403, "InvalidAccessKeyId"));
    node.publish(&node.volume("two", "data", "ro")).fails(PERMISSION_DENIED, "InvalidAccessKeyId");
    assert_eq!(node.count("mounts"), 1);
}

#[test]
fn new_keys_reach_a_shared_mount_once_all_its_pods_have_shown_them() {
    let node = node_with_tokens(|r, token| token == "old" && r.key == "data/b");
    node.rig.bucket.put("data/b", "beta");
    let _driver = node.start();
    ["one", "two"].iter().for_each(|pod| drop(node.publish(&with_token(&node, pod, "old")).ok()));
    node.publish(&with_token(&node, "one", "new")).ok();
    assert!(node.read("two", "b").is_err());
    node.publish(&with_token(&node, "two", "new")).ok();
    rig::wait_until("it can be read", || node.read("two", "b").is_ok_and(|text| text == "beta"));
    node.publish(&with_token(&node, "three", "old")).ok();
    assert_ne!(device(&node, "three"), device(&node, "one"));
}

#[test]
fn a_service_accounts_token_is_exchanged_and_renewed() {
    let node = node_with_tokens(|r, token| token == "for-first" && r.key == "data/b");
    node.rig.bucket.put("data/b", "beta");
    let sts = Proxy::start(node.rig.bucket.endpoint.address);
    sts.rule(|r| {
        let form = String::from_utf8_lossy(r.body.as_deref().unwrap_or_default()).into_owned();
        let token = form.split('&').find_map(|field| field.strip_prefix("WebIdentityToken=")).unwrap();
        assert!(form.contains("role%2Fjob"), "{form}");
        let issued = format!(
            "<AssumeRoleWithWebIdentityResponse><AssumeRoleWithWebIdentityResult><Credentials>\
             <AccessKeyId>dummy</AccessKeyId><SecretAccessKey>dummy</SecretAccessKey>\
             <SessionToken>for-{token}</SessionToken><Expiration>2999-01-01T00:00:00Z</Expiration>\
             </Credentials></AssumeRoleWithWebIdentityResult></AssumeRoleWithWebIdentityResponse>"
        );
        Reply::new(200, issued).into()
    });
    node.rig.set_env("AWS_ENDPOINT_URL_STS", sts.url());
    let (_driver, mut volume) = (node.start(), node.volume("one", "data", "ro,prefetch=off"));
    volume["secrets"] = json!({});
    volume["volume_context"]["roleArn"] = "arn:aws:iam::000000000000:role/job".into();
    node.publish(&volume).fails(INVALID_ARGUMENT, "tokenRequests");
    for (token, name, text) in [("first", "a", "alpha"), ("second", "b", "beta")] {
        let tokens =
            json!({"sts.amazonaws.com": {"token": token, "expirationTimestamp": "2999-01-01T00:00:00Z"}});
        volume["volume_context"]["csi.storage.k8s.io/serviceAccount.tokens"] = tokens.to_string().into();
        node.publish(&volume).ok();
        assert_eq!(node.read("one", name).unwrap(), text);
    }
    assert!(node.rig.proxy.log().iter().all(|r| r.header(TOKEN).is_some()));
}

#[test]
fn a_volume_names_no_path_of_the_node() {
    let node = Node::new();
    let (_driver, place) = (node.start(), node.rig.path("place").display().to_string());
    let names = [
        "log_file",
        "Cache-Dir",
        "spool_dir",
        "ca_bundle",
        "shared_password_file",
        "shared_cache",
        "profile",
    ];
    for name in names {
        let mut volume = node.volume("one", "data", &format!("{name}={place}"));
        node.publish(&volume).fails(INVALID_ARGUMENT, "can't set");
        volume["volume_capability"]["mount"]["mount_flags"] = json!([volume["volume_context"]["options"]]);
        volume["volume_context"]["options"] = "".into();
        node.publish(&volume).fails(INVALID_ARGUMENT, "can't set");
    }
    let changes = [
        ("volume_context", "source", format!("file://{place}"), "file://"),
        ("volume_context", "source", format!("{place}.toml"), "is not s3://"),
        ("secrets", "AWS_REGION", format!("a\",log_file=\"{place}"), "can't set log_file"),
        ("secrets", "AWS_REGION", "127.0.0.1/".into(), "plain name"),
        ("secrets", "AWS_SESSION_TOKEN", format!("a\ncredential_process = touch {place}"), "one line"),
    ];
    for (map, name, value, cause) in changes {
        let mut volume = node.volume("one", "data", "");
        volume[map][name] = value.into();
        node.publish(&volume).fails(INVALID_ARGUMENT, cause);
    }
    assert!(!node.rig.path("place").exists() && node.rig.proxy.total() == 0);
}

#[test]
fn the_drivers_credentials_serve_only_static_volumes_at_the_drivers_endpoint() {
    let node = Node::new();
    let (_driver, other) = (node.start(), Proxy::start(node.rig.bucket.endpoint.address));
    let without_secret = |options: &str, is_inline: bool| {
        let mut volume = node.volume("one", "data", options);
        volume["secrets"] = json!({});
        volume["volume_context"]["csi.storage.k8s.io/ephemeral"] = is_inline.to_string().into();
        volume
    };
    node.publish(&without_secret("ro", true)).fails(INVALID_ARGUMENT, "inline volume");
    let elsewhere = format!("ro,endpoint={}", other.url());
    node.publish(&without_secret(&elsewhere, false)).fails(INVALID_ARGUMENT, "volume's endpoint");
    let mut by_secret = without_secret("ro", false);
    by_secret["secrets"]["AWS_ENDPOINT_URL"] = other.url().into();
    node.publish(&by_secret).fails(INVALID_ARGUMENT, "no credentials");
    assert_eq!(other.total(), 0);
    node.publish(&without_secret(&format!("{elsewhere},anonymous"), true)).fails(PERMISSION_DENIED, "denied");
    assert!(other.total() > 0 && other.log().iter().all(|r| r.header("authorization").is_none()));

    node.publish(&without_secret("ro", false)).ok();
    assert_eq!(node.read("one", "a").unwrap(), "alpha");
}
