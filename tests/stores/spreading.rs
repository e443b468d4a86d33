//! Connections to a name with several addresses.

use std::net::{Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use rig::Link;

/// Passes connections on to `upstream`, and counts them.
fn forward(listener: TcpListener, upstream: SocketAddr) -> Arc<AtomicUsize> {
    let connections = Arc::new(AtomicUsize::new(0));
    let counted = connections.clone();
    std::thread::spawn(move || {
        for client in listener.incoming().flatten() {
            counted.fetch_add(1, SeqCst);
            let server = TcpStream::connect(upstream).unwrap();
            for (mut from, mut to) in
                [(client.try_clone().unwrap(), server.try_clone().unwrap()), (server, client)]
            {
                std::thread::spawn(move || (std::io::copy(&mut from, &mut to), to.shutdown(Shutdown::Both)));
            }
        }
    });
    connections
}

#[test]
fn a_name_with_four_addresses_gets_connections_on_all() {
    let rig = rig::new!();
    let addresses = [2, 3, 4, 5].map(|last| Ipv4Addr::new(127, 0, 0, last));
    let port = rig.proxy.address().port();
    let counts =
        addresses.map(|address| forward(TcpListener::bind((address, port)).unwrap(), rig.proxy.address()));
    rig::write_file(rig.path("hosts"), addresses.map(|address| format!("{address} store.test\n")).concat());
    (0..32).for_each(|number| rig::write_file(rig.path("files").join(number.to_string()), "bytes"));
    rig.proxy.set_link(Link { latency_ms: 100, ..Link::default() });

    // Only this one process sees that hosts file.
    let mut publish = rig.program("unshare");
    publish
        .args(["--mount", "sh", "-c", r#"mount --bind "$0" /etc/hosts && exec "$@""#])
        .arg(rig.path("hosts"));
    publish.arg(rig.binary()).arg("publish").arg(rig.path("files")).arg(rig.url("revision"));
    publish.args(["-o", &rig.options(&format!("endpoint=http://store.test:{port}"))]).env("NO_PROXY", "*");
    rig::run(publish).ok();
    let counts = counts.map(|count| count.load(SeqCst));
    assert!(counts.iter().all(|&count| count >= 2), "{counts:?}");
}
