//! Where credentials and endpoints come from, and credentials that change during a mount.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;

use rig::{Action, Proxy, Reply};

use crate::*;

const TOKEN: &str = "x-amz-security-token";

/// A rig with no keys in its environment, whose store takes any token.
fn rig_with_tokens() -> Rig {
    let rig = rig_with(b"bytes");
    rig.bucket.allow_anonymous(&["s3:*"]);
    rig.unset_env("AWS_ACCESS_KEY_ID");
    rig.unset_env("AWS_SECRET_ACCESS_KEY");
    rig
}

fn write_profile(rig: &Rig, token: &str) {
    let profile =
        format!("[job]\naws_access_key_id=dummy\naws_secret_access_key=dummy\naws_session_token={token}\n");
    rig::write_file(rig.path("next"), profile);
    std::fs::rename(rig.path("next"), rig.dir("home/.aws").join("credentials")).unwrap();
}

/// The store's real keys, as lines of a profile.
fn profile_keys(rig: &Rig) -> String {
    let store = &rig.bucket.endpoint;
    format!("aws_access_key_id={}\naws_secret_access_key={}", store.access_key, store.secret_key)
}

fn take_any_token(rig: &Rig) {
    rig.proxy.on(|_| true, Action::Ignore(TOKEN));
}

fn expire(rig: &Rig, token: &'static str) -> rig::Rule {
    rig.proxy.clear_rules();
    let rule = rig.proxy.on(move |r| r.header(TOKEN) == Some(token), Reply::error(400, "ExpiredToken"));
    take_any_token(rig);
    rule
}

#[test]
fn rotated_credentials_are_picked_up_by_reads_and_uploads() {
    let rig = rig_with_tokens();
    write_profile(&rig, "first-token");
    take_any_token(&rig);
    let (data, out) = (rig.mount("data", "profile=job,prefetch=off"), rig.mount("out", "rw,profile=job"));
    write_profile(&rig, "second-token");
    let expired = expire(&rig, "first-token");
    assert_eq!(data.read("file"), b"bytes");
    save(&rig, &out, "file", 1000);
    assert!(expired.fired() >= 2);
    assert!(![data.daemon.log(), out.daemon.log(), out.status().to_string()].concat().contains("-token"));
}

#[test]
fn a_read_waits_for_a_late_rotation() {
    let rig = rig_with_tokens();
    write_profile(&rig, "first");
    take_any_token(&rig);
    let mount = rig.mount("data", "profile=job,prefetch=off");
    let expired = expire(&rig, "first");
    std::thread::scope(|scope| {
        scope.spawn(|| assert_eq!(mount.read("file"), b"bytes"));
        expired.wait_for(5);
        write_profile(&rig, "second");
    });
}

#[test]
fn credentials_that_have_expired_already_stop_the_mount() {
    let rig = rig_with_tokens();
    write_profile(&rig, "first");
    let expired = expire(&rig, "first");
    rig.refused_mount(&rig.url("data"), "profile=job").fails(1, "ExpiredToken");
    assert!(expired.fired() < 5);
}

#[test]
fn credentials_are_renewed_before_they_expire() {
    let rig = rig_with_tokens();
    take_any_token(&rig);
    let issue = |token: &str| {
        let expiry = std::time::SystemTime::now() + std::time::Duration::from_secs(200);
        let issued = serde_json::json!({
            "Version": 1, "AccessKeyId": "dummy", "SecretAccessKey": "dummy", "SessionToken": token,
            "Expiration": humantime::format_rfc3339_seconds(expiry).to_string(),
        });
        rig::write_file(rig.path("issued.json"), issued.to_string());
    };
    issue("first");
    let config = format!("[default]\ncredential_process = cat {}\n", rig.path("issued.json").display());
    rig::write_file(rig.path("home/.aws/config"), config);
    let mount = rig.mount("data", "consistency=open");
    issue("second");
    rig::wait_until("the new token", || {
        std::thread::sleep(std::time::Duration::from_millis(200));
        assert_eq!(mount.read("file"), b"bytes");
        rig.proxy.log().iter().any(|r| r.header(TOKEN) == Some("second"))
    });
}

#[test]
fn missing_credentials_are_named_and_anonymous_needs_none() {
    let rig = rig_with_tokens();
    rig.refused_mount(&rig.url("data"), "").fails(1, "found no credentials");
    rig.refused_mount(&rig.url("data"), "profile=absent").fails(1, "absent");
    assert_eq!(rig.mount("data", "anonymous").read("file"), b"bytes");
    assert!(rig.proxy.log().iter().all(|r| r.header("authorization").is_none()));
}

#[test]
fn a_key_that_is_not_text_stops_the_mount_and_no_profile_signs_in_its_place() {
    let rig = rig_with(b"bytes");
    let keys = profile_keys(&rig);
    rig::write_file(rig.path("home/.aws/credentials"), format!("[default]\n{keys}\n"));
    rig.set_env("AWS_ACCESS_KEY_ID", OsStr::from_bytes(b"key\xff"));
    rig.refused_mount(&rig.url("data"), "").fails(1, "cannot load credentials");
    assert_eq!(rig.proxy.total(), 0);
}

#[test]
fn a_named_profile_beats_keys_in_the_environment_and_gives_the_region() {
    let rig = rig_with(b"bytes");
    let keys = profile_keys(&rig);
    rig::write_file(rig.path("home/.aws/config"), format!("[profile job]\nregion=ap-south-2\n{keys}\n"));
    rig.set_env("AWS_SECRET_ACCESS_KEY", "a-wrong-secret");
    rig.unset_env("AWS_REGION");
    assert_eq!(rig.mount("data", "profile=job").read("file"), b"bytes");
    assert!(rig.proxy.log()[0].header("authorization").unwrap().contains("/ap-south-2/"));
}

#[test]
fn a_profiles_endpoint_for_s3_beats_its_general_one() {
    let rig = rig_with(b"bytes");
    let (general, for_s3) = (format!("http://127.0.0.1:{}", rig::free_port()), rig.proxy.url());
    let services = format!("[services own]\ns3 =\n  endpoint_url = {for_s3}\n");
    let config = format!("[default]\nendpoint_url = {general}\nservices = own\n{services}");
    rig::write_file(rig.path("home/.aws/config"), config);
    rig.unset_env("AWS_ENDPOINT_URL");
    // Should the profile be ignored, requests meant for AWS end at a closed port.
    rig.set_env("HTTPS_PROXY", &general);
    rig.warmfs(["bench", &rig.url("data")]).ok();
}

/// Credentials as both a `credential_process` and a container's service give them.
fn issued(token: &str) -> String {
    let issued = serde_json::json!({
        "Version": 1, "AccessKeyId": "dummy", "SecretAccessKey": "dummy", "SessionToken": token, "Token": token,
        "Expiration": "2999-01-01T00:00:00Z",
    });
    issued.to_string()
}

fn last_token(rig: &Rig) -> String {
    rig.proxy.log().last().unwrap().header(TOKEN).unwrap().to_owned()
}

#[test]
fn a_login_profile_and_a_role_on_it_are_exported_by_the_aws_cli() {
    let rig = rig_with_tokens();
    take_any_token(&rig);
    let config = "[default]\nlogin_session = arn:aws:iam::000000000000:user/ada\n\
        [profile role]\nrole_arn = arn:aws:iam::000000000000:role/job\nsource_profile = default\n";
    rig::write_file(rig.path("home/.aws/config"), config);
    let cli = rig.dir("bin").join("aws");
    let answer =
        r#"test "$1 $2 $3 $4" = "configure export-credentials --format process" && cat "$HOME/${5#*=}""#;
    rig::write_file(&cli, format!("#!/bin/sh\n{answer}\n"));
    std::fs::set_permissions(&cli, std::fs::Permissions::from_mode(0o755)).unwrap();
    rig.set_env("PATH", format!("{}:{}", rig.path("bin").display(), std::env::var("PATH").unwrap()));

    rig.refused_mount(&rig.url("data"), "").fails(1, "`aws login` needs");
    for (profile, options) in [("default", ""), ("role", "profile=role")] {
        rig::write_file(rig.path("home").join(profile), issued(profile));
        assert_eq!(rig.mount("data", options).read("file"), b"bytes");
        assert_eq!(last_token(&rig), profile);
    }
}

#[test]
fn a_containers_credentials_bypass_the_proxy_and_a_distant_sts_does_not() {
    let rig = rig_with_tokens();
    take_any_token(&rig);
    let answering = |body: String| {
        let server = Proxy::start(rig.bucket.endpoint.address);
        server.on(|_| true, Reply::new(200, body));
        server
    };
    let container = answering(issued("container"));
    let web_proxy = answering(
        "<AssumeRoleResponse><AssumeRoleResult><Credentials><AccessKeyId>dummy</AccessKeyId>\
         <SecretAccessKey>dummy</SecretAccessKey><SessionToken>role</SessionToken>\
         <Expiration>2999-01-01T00:00:00Z</Expiration></Credentials></AssumeRoleResult></AssumeRoleResponse>"
            .into(),
    );
    rig.set_env("AWS_CONTAINER_CREDENTIALS_FULL_URI", container.url() + "/credentials");
    rig.set_env("HTTP_PROXY", web_proxy.url());
    rig.set_env("HTTPS_PROXY", web_proxy.url());
    assert_eq!(rig.mount("data", "").read("file"), b"bytes");
    assert_eq!((last_token(&rig).as_str(), web_proxy.total()), ("container", 0));

    // This counts as distant, though without the proxy it would lead to a closed port on this machine.
    rig.set_env("AWS_ENDPOINT_URL_STS", format!("http://0.0.0.0:{}", rig::free_port()));
    let role = "role_arn = arn:aws:iam::000000000000:role/job\ncredential_source = EcsContainer";
    rig::write_file(rig.path("home/.aws/config"), format!("[default]\n{role}\n"));
    assert_eq!(rig.mount("data", "").read("file"), b"bytes");
    assert_eq!(last_token(&rig), "role");
    assert!(web_proxy.log().iter().all(|r| r.header(TOKEN) == Some("container")));
}

#[test]
fn a_closed_port_is_named() {
    let rig = rig::new!();
    let endpoint = format!("http://127.0.0.1:{}", rig::free_port());
    rig.refused_mount(&rig.url("data"), &format!("endpoint={endpoint}"))
        .fails(1, &endpoint)
        .fails(1, "refused");
}
