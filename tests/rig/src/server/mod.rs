//! Real S3 servers on loopback.

mod garage;
mod minio;
mod seaweedfs;
mod secure;

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpStream};
use std::path::Path;
use std::process::Command;
use std::sync::LazyLock;
use std::time::Duration;

pub use self::secure::SecureServer;
use crate::process::{Process, free_port};
use crate::scratch::TempDir;
use crate::wait::wait_until;

/// Where a server listens, and the made-up credentials that it accepts.
#[derive(Clone, Debug)]
pub struct Endpoint {
    pub address: SocketAddr,
    pub region: String,
    pub access_key: String,
    pub secret_key: String,
}

impl Endpoint {
    fn on_free_port(region: &str, access_key: &str, secret_key: &str) -> Self {
        Self {
            address: (Ipv4Addr::LOCALHOST, free_port()).into(),
            region: region.to_owned(),
            access_key: access_key.to_owned(),
            secret_key: secret_key.to_owned(),
        }
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.address)
    }
}

/// A running server. Killed on drop.
pub struct Server {
    pub endpoint: Endpoint,
    pub process: Process,
}

impl Server {
    /// The value of `RIG_STORE`: `minio` (the default), `garage` or `seaweedfs`.
    pub fn kind() -> String {
        std::env::var("RIG_STORE").unwrap_or_else(|_| "minio".to_owned())
    }

    /// The server that all tests of this process use, started at the first call.
    pub fn shared() -> &'static Self {
        static SHARED: LazyLock<(Server, TempDir)> = LazyLock::new(|| {
            let dir = TempDir::new();
            (Server::start(&Server::kind(), &dir), dir)
        });
        &SHARED.0
    }

    /// Returns once the server takes requests. It keeps its data in `dir`.
    pub fn start(kind: &str, dir: &Path) -> Self {
        match kind {
            "minio" => minio::start(dir),
            "garage" => garage::start(dir),
            "seaweedfs" => seaweedfs::start(dir),
            other => panic!("RIG_STORE names an unknown server: {other}"),
        }
    }
}

/// Spawns a server until one of them comes to answer a GET of `probe` with `status`.
fn launch(spawn: impl Fn() -> Server, probe: &str, status: u16) -> Server {
    let mut log = String::new();
    // Another process can take a port before the server binds it.
    for _ in 0..3 {
        let server = spawn();
        let Server { endpoint, process } = &server;
        let is_ready = || answers(endpoint.address, probe, status).unwrap_or(false);
        wait_until("the server to start", || !process.is_running() || is_ready());
        if process.is_running() {
            return server;
        }
        log = process.wait().to_string();
    }
    panic!("the server does not start: {log}");
}

fn answers(address: SocketAddr, path: &str, status: u16) -> io::Result<bool> {
    let mut stream = TcpStream::connect(address)?;
    stream.set_read_timeout(Some(Duration::from_secs(5)))?;
    stream.write_all(format!("GET {path} HTTP/1.0\r\nHost: localhost\r\n\r\n").as_bytes())?;
    let mut start = [0; 12];
    stream.read_exact(&mut start)?;
    Ok(start.ends_with(status.to_string().as_bytes()))
}

/// `program` with nothing of the user's environment, at home in `dir`.
fn isolated(program: &str, dir: &Path) -> Command {
    let mut command = Command::new(program);
    command.env_clear().env("PATH", std::env::var_os("PATH").unwrap_or_default()).env("HOME", dir);
    command.current_dir(dir);
    command
}
