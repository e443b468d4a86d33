//! MinIO on one drive, with no console and no calls home.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpStream};
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use super::{Endpoint, Server};
use crate::process::{Process, free_port};
use crate::wait::wait_until;

const SETTINGS: [(&str, &str); 5] = [
    ("MINIO_BROWSER", "off"),
    ("MINIO_UPDATE", "off"),
    // Skips setting aside gigabytes of buffers.
    ("MINIO_CI_CD", "on"),
    // The server shares its disk and cores with what is measured.
    ("MINIO_API_ODIRECT", "off"),
    ("MINIO_SCANNER_SPEED", "slowest"),
];

pub(super) fn start(dir: &Path) -> Server {
    let mut log = String::new();
    // Another process can take the port before MinIO binds it.
    for _ in 0..3 {
        let server = spawn(dir);
        let Server { endpoint, process } = &server;
        wait_until("MinIO to start", || !process.is_running() || is_ready(endpoint.address).unwrap_or(false));
        if process.is_running() {
            return server;
        }
        log = process.wait().to_string();
    }
    panic!("MinIO does not start: {log}");
}

fn spawn(dir: &Path) -> Server {
    let endpoint = Endpoint {
        address: (Ipv4Addr::LOCALHOST, free_port()).into(),
        region: "us-east-1".to_owned(),
        access_key: "rig-access-key".to_owned(),
        secret_key: "rig-dummy-secret".to_owned(),
    };
    let mut command = Command::new("minio");
    command.args(["server", "--quiet", "--address", &endpoint.address.to_string()]).arg(dir.join("data"));
    command.env_clear().env("PATH", std::env::var_os("PATH").unwrap_or_default()).env("HOME", dir);
    command.envs(SETTINGS);
    command.env("MINIO_ROOT_USER", &endpoint.access_key).env("MINIO_ROOT_PASSWORD", &endpoint.secret_key);
    Server { endpoint, process: Process::spawn(command) }
}

fn is_ready(address: SocketAddr) -> io::Result<bool> {
    let mut stream = TcpStream::connect(address)?;
    stream.set_read_timeout(Some(Duration::from_secs(5)))?;
    stream.write_all(b"GET /minio/health/cluster HTTP/1.0\r\nHost: localhost\r\n\r\n")?;
    let mut start = [0; 12];
    stream.read_exact(&mut start)?;
    Ok(start.ends_with(b"200"))
}
