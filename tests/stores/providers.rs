//! Mocks of what hosted stores are known to do, in front of a real server.

use std::io::Write;

use rig::{Action, Proxy, Reply, SecureServer};

use crate::*;

fn signed_for(request: &Request, region: &str) -> bool {
    request.header("authorization").is_some_and(|value| value.contains(&format!("/{region}/s3/")))
}

fn refuse_header(rig: &Rig, prefix: &'static str, status: u16, code: &str) -> rig::Rule {
    let has_it = move |r: &Request| r.writes() && r.headers.iter().any(|(name, _)| name.starts_with(prefix));
    let body = format!("<Error><Code>{code}</Code><Message>Unsupported header '{prefix}'</Message></Error>");
    rig.proxy.on(has_it, Reply::new(status, body))
}

fn without_header(name: &'static str) -> Action {
    Action::edit(move |reply| reply.headers.remove(name))
}

#[test]
fn aws_names_the_buckets_region() {
    for (status, code) in
        [(301, "PermanentRedirect"), (307, "TemporaryRedirect"), (400, "AuthorizationHeaderMalformed")]
    {
        let rig = rig_with(b"bytes");
        let redirect = Reply::error(status, code).header("x-amz-bucket-region", &rig.bucket.endpoint.region);
        let redirected = rig.proxy.on(|r| signed_for(r, "eu-west-3"), redirect);
        let mount = rig.mount("data", "region=eu-west-3,prefetch=off");
        let at_mount = redirected.fired();
        assert_eq!(mount.read("file"), b"bytes");
        assert!(at_mount >= 1 && redirected.fired() == at_mount);
    }
}

#[test]
fn aws_requester_pays_is_on_every_request() {
    let rig = rig::new!();
    let mount = rig.mount("out", "rw,requester_pays");
    save(&rig, &mount, "file", LARGE);
    mount.unmount();
    assert!(rig.proxy.log().iter().all(|r| r.header("x-amz-request-payer") == Some("requester")));
}

#[test]
fn aws_throttles_by_code_and_only_a_retry_shows() {
    let rig = rig_with(b"bytes");
    let mount = rig.mount("data", "prefetch=off");
    let throttles =
        [(400, "ThrottlingException"), (400, "KMS.ThrottlingException"), (403, "RequestThrottled")];
    let rules = throttles.map(|(status, code)| rig.proxy.first(1, is_get, Reply::error(status, code)));
    assert_eq!(mount.read("file"), b"bytes");
    assert_eq!(rules.map(|rule| rule.fired()), [1; 3]);
    assert_eq!(mount.figure("store_throttles_total"), 3);
}

#[test]
fn aws_archives_an_object_and_the_credentials_are_not_blamed() {
    let rig = rig_with(b"bytes");
    rig.proxy.on(is_get, Reply::error(403, "InvalidObjectState"));
    let mount = rig.mount("data", "prefetch=off");
    assert_read_fails(&mount, "file", libc::EIO);
    assert_logged(&mount, "the object is archived");
    assert!(!mount.daemon.log().contains("credentials"), "{}", mount.daemon.log());
    let report = rig.warmfs_with(["doctor", &rig.url("data")], "").to_string();
    assert!(report.contains("restore the archived") && !report.contains("s3:GetObject"), "{report}");
}

#[test]
fn aws_refuses_a_directory_buckets_session_and_the_network_is_not_blamed() {
    let source = "s3://fast--usw2-az1--x-s3/data";
    for (status, code, cause) in [
        (403, "AccessDenied", "needs s3express:CreateSession"),
        (404, "NoSuchBucket", "there is no bucket"),
        (404, "NotFound", "refused CreateSession for LIST"),
    ] {
        let rig = rig::new!();
        let refusal = rig.proxy.on(|r| r.query("session").is_some(), Reply::error(status, code));
        let output = rig.refused_mount(source, "").fails(1, cause).to_string();
        assert!(!output.contains("network"), "{output}");
        assert_eq!(refusal.fired(), rig.proxy.total());
    }
}

#[test]
fn aistore_redirects_to_the_node_that_holds_the_object() {
    let rig = rig_with(b"bytes");
    rig.bucket.allow_anonymous(&["s3:*"]);
    let node = Proxy::start(rig.bucket.endpoint.address);
    node.on(|_| true, Action::Ignore("authorization"));
    let url = node.url();
    rig.proxy.rule(move |request| match request.kind {
        Kind::List => Action::Pass,
        _ => Reply::new(307, "").header("location", format!("{url}{}", request.target)).into(),
    });
    assert_eq!(rig.mount("data", "").read("file"), b"bytes");
    let mount = rig.mount("out", "rw");
    save(&rig, &mount, "small", 1000);
    save(&rig, &mount, "large", LARGE);
    assert_eq!(node.count(Kind::UploadPart), 3);
}

#[test]
fn endless_redirects_are_an_error() {
    let rig = rig::new!();
    let url = rig.proxy.url();
    rig.proxy.rule(move |r| Reply::new(307, "").header("location", format!("{url}{}", r.target)).into());
    rig.refused_mount(&rig.url("data"), "").fails(1, "HTTP 307");
}

/// GCS, Cloudian and older B2 and Ceph refuse what the AWS SDKs send by default.
#[test]
fn gcs_and_others_get_plain_bodies_with_content_md5() {
    let rig = rig::new!();
    rig.proxy.on(|_| true, without_header("server"));
    let mount = rig.mount("out", "rw");
    for len in [0, 1000, LARGE] {
        save(&rig, &mount, "file", len);
    }
    for request in rig.proxy.log() {
        let is_modern =
            |name: &str| name.contains("checksum") || name == "x-amz-trailer" || name.ends_with("-encoding");
        assert!(!request.headers.iter().any(|(name, _)| is_modern(name)), "{:?}", request.headers);
        assert_eq!(
            request.header("content-md5").is_some(),
            matches!(request.kind, Kind::Put | Kind::UploadPart)
        );
    }
}

#[test]
fn parts_carry_a_crc_to_a_minio_that_says_it_checks_them_and_md5_to_an_older_one() {
    for (is_old, header, uploads) in [(false, "x-amz-checksum-crc32", 2), (true, "content-md5", 3)] {
        let rig = rig::new!();
        rig.proxy.on(move |_| is_old, without_header("x-amz-checksum-algorithm"));
        let mount = rig.mount("out", "rw");
        ["first", "second"].into_iter().for_each(|name| _ = save(&rig, &mount, name, LARGE));
        let parts = rig.proxy.log().into_iter().filter(|request| request.kind == Kind::UploadPart);
        assert_eq!(parts.map(|part| part.header(header).is_some()).collect::<Vec<_>>(), [true; 6]);
        assert_eq!(rig.proxy.count(Kind::CreateUpload), uploads);
        assert!(rig.bucket.open_uploads().is_empty());
    }
}

#[test]
fn a_refused_checksum_is_changed_for_the_other_once() {
    for (option, header) in [("crc32", "x-amz-checksum"), ("auto", "content-md5")] {
        let rig = rig::new!();
        let refused = refuse_header(&rig, header, 400, "InvalidArgument");
        let mount = rig.mount("out", &format!("rw,upload_checksum={option}"));
        save(&rig, &mount, "small", 1000);
        save(&rig, &mount, "large", LARGE);
        assert_eq!(refused.fired(), 1);
    }
}

#[test]
fn a_store_that_takes_no_checksum_stops_the_mount_and_names_the_option() {
    let rig = rig::new!();
    refuse_header(&rig, "x-amz-checksum", 501, "NotImplemented");
    refuse_header(&rig, "content-md5", 501, "NotImplemented");
    rig.refused_mount(&rig.url("out"), "rw").fails(1, "upload_checksum");
    save(&rig, &rig.mount("out", "rw,upload_checksum=off"), "file", LARGE);
}

#[test]
fn b2_refuses_conditions_and_gcs_ignores_them_and_publish_says_so() {
    for refuses in [true, false] {
        let rig = rig::new!();
        rig.bucket.allow_anonymous(&["s3:*"]);
        let rule = match refuses {
            true => refuse_header(&rig, "if-", 501, "NotImplemented"),
            false => rig.proxy.on(|r| r.header("if-none-match").is_some(), Action::Ignore("if-none-match")),
        };
        let dir = rig.dir("source");
        rig::write_file(dir.join("file"), "bytes");
        let published = rig.warmfs_with(["publish", dir.to_str().unwrap(), &rig.url("rev")], "").ok();
        assert!(published.to_string().contains("conditional"), "{published}");
        assert_eq!(rule.fired(), 1);
        assert_eq!(rig.bucket.list("rev/"), ["rev/_SUCCESS.json", "rev/file"]);
    }
}

#[test]
fn r2_gets_equal_parts_from_uploads_appends_and_copies() {
    let rig = rig::new!();
    rig.set_env("WARMFS_COPY_LIMIT", MIB.to_string());
    let mount = rig.mount("out", "rw");
    let mut bytes = save(&rig, &mount, "old", LARGE);
    let more = rig::data(2, 9 * MIB);
    std::fs::File::options().append(true).open(mount.join("old")).unwrap().write_all(&more).unwrap();
    bytes.extend(more);
    mount.sync().ok();
    std::fs::rename(mount.join("old"), mount.join("new")).unwrap();
    mount.sync().ok();
    rig::assert_same(&rig.bucket.get("out/new"), &bytes);

    let copied_bytes = |range: &str| {
        let (first, last) = range.trim_start_matches("bytes=").split_once('-').unwrap();
        last.parse::<usize>().unwrap() + 1 - first.parse::<usize>().unwrap()
    };
    let log = rig.proxy.log();
    let completions = rig.proxy.requests(Kind::CompleteUpload);
    assert_eq!((completions.len(), rig.proxy.count(Kind::CopyPart)), (3, 4));
    for completion in completions {
        let of_this = log.iter().filter(|r| r.query("uploadId") == completion.query("uploadId"));
        let parts: std::collections::BTreeMap<u32, usize> = of_this
            .filter_map(|r| {
                let size = r.header("x-amz-copy-source-range").map_or(r.body_bytes(), copied_bytes);
                Some((r.query("partNumber")?.parse().ok()?, size))
            })
            .collect();
        assert!(parts.values().rev().skip(1).all(|size| *size == parts[&1]), "{parts:?}");
    }
}

#[test]
fn a_private_authority_is_trusted_only_through_ca_bundle() {
    let rig = rig::new!();
    let dir = rig.dir("tls");
    let server = SecureServer::start(&rig.bucket.endpoint, &dir);
    let (source, untrusting) = (SecureServer::URL, server.endpoint());
    rig.refused_mount(source, &untrusting).fails(1, "ca_bundle");
    rig.refused_mount(source, &server.trusting("ca.key")).fails(1, "no PEM certificate");
    let bytes = rig::data(1, LARGE);
    let mount = rig.mount_at(&rig.mount_point(), [source], &format!("rw,{}", server.trusting("ca.pem")));
    mount.write("file", &bytes);
    let mount = mount.remount_with(&format!("cache_dir=none,{}", server.trusting("ca.pem")));
    rig::assert_same(&mount.read("file"), &bytes);

    let of_profile = |file| format!("[default]\nca_bundle = {}\n", dir.join(file).display());
    let mount_untrusting = || rig.mount_at(&rig.mount_point(), [source], &untrusting);
    rig::write_file(rig.path("home/.aws/config"), of_profile("ca.pem"));
    assert_eq!(mount_untrusting().list(""), ["file"]);
    rig::write_file(rig.path("home/.aws/config"), of_profile("ca.key"));
    rig.set_env("AWS_CA_BUNDLE", dir.join("ca.pem"));
    assert_eq!(mount_untrusting().list(""), ["file"]);
}
