//! `az://` sources.

use rig::{Action, MIB, Reply, Request};

use super::azurite::{ACCOUNT, Container, KEY};
use super::*;

#[test]
fn a_connection_string_outranks_the_other_variables_and_a_wrong_key_is_named() {
    let source = Container::new();
    source.put("a", b"bytes");
    source.rig().set_env("AZURE_STORAGE_KEY", "d3Jvbmc=");
    source.rig().refused_mount(&source.url(), "").fails(1, "check the account's key");
    source.rig().set_env("AZURE_STORAGE_KEY", "not base64!");
    source.rig().refused_mount(&source.url(), "").fails(1, "Azure's settings");
    let text = format!("AccountName={ACCOUNT};AccountKey={KEY};BlobEndpoint={}/;\r\n", source.endpoint());
    source.rig().set_env("AZURE_STORAGE_CONNECTION_STRING", text);
    assert_eq!(source.mount("").read("a"), b"bytes");
}

#[test]
fn throttling_cut_bodies_and_lost_answers_lose_nothing() {
    let (source, weights) = (Container::new(), rig::data(1, 20 * MIB));
    let mount = source.mount("rw,writers=many");
    let is_shown = |request: &Request| request.method == "PUT" && request.query("blockid").is_none();
    let lost = ["large", "small"].map(|name| {
        source.proxy.first(
            1,
            move |request| is_shown(request) && request.key.ends_with(name),
            Action::LoseReply,
        )
    });
    let busy = source.proxy.first(2, |request| request.query("blockid").is_some(), Reply::new(503, ""));
    mount.write("large", &weights);
    mount.write("small", "bytes");
    mount.unmount();
    assert_eq!((lost[0].fired(), lost[1].fired(), busy.fired()), (1, 1, 2));
    assert_files(
        &source.files(),
        &[("large".into(), weights.clone()), ("small".into(), b"bytes".into())].into(),
    );

    let cut = source.proxy.first(2, |request| request.range().is_some(), Action::CutBody(1000));
    rig::assert_same(&source.mount_afresh("").read("large"), &weights);
    assert_eq!(cut.fired(), 2);
}

#[test]
fn a_listing_is_followed_over_its_pages() {
    let (source, files) = (Container::new(), small_files(40, |n| format!("name{n}")));
    source.fill(&files);
    source.put("name", b"the prefix of the others");
    let mount = source.mount("consistency=open");
    assert_eq!(mount.read("name"), b"the prefix of the others");

    let page = |name: &str, next: &str| {
        let blob = format!(
            "<Blob><Name>data/{name}</Name><Properties><Content-Length>0</Content-Length></Properties></Blob>"
        );
        Reply::new(
            200,
            format!(
                "<EnumerationResults><Blobs>{blob}</Blobs><NextMarker>{next}</NextMarker></EnumerationResults>"
            ),
        )
    };
    source.proxy.rule(move |request| {
        match (request.query("prefix").as_deref(), request.query("marker").as_deref()) {
            (Some("data/"), None) => page("first", "2!a&amp;b").into(),
            (Some("data/"), Some("2!a&b")) => page("second", "").into(),
            _ => Action::Pass,
        }
    });
    assert_eq!(source.mount_afresh("").list(""), ["first", "second"]);
}

#[test]
fn a_blob_gets_a_type_from_its_name_and_keeps_it_through_an_edit() {
    let source = Container::new();
    let mount = source.mount("rw");
    mount.write("page.html", "a");
    mount.sync().ok();
    let label = Action::edit(|reply| *reply = reply.clone().header("x-ms-meta-by", "them"));
    source.proxy.on(|request: &Request| request.method == "HEAD", label);
    std::io::Write::write_all(
        &mut std::fs::File::options().append(true).open(mount.join("page.html")).unwrap(),
        b"b",
    )
    .unwrap();
    mount.sync().ok();
    let puts =
        source.proxy.log().into_iter().filter(|it| it.method == "PUT" && it.key.ends_with("page.html"));
    let labels = |put: rig::Exchange| {
        ["x-ms-blob-content-type", "x-ms-meta-by"].map(|it| put.header(it).unwrap_or("").to_owned())
    };
    assert_eq!(puts.map(labels).collect::<Vec<_>>(), [["text/html", ""], ["text/html", "them"]]);
}
