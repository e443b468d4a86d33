//! Real S3 servers on loopback.

mod minio;

use std::net::SocketAddr;
use std::path::Path;
use std::sync::LazyLock;

use crate::process::Process;
use crate::scratch::TempDir;

/// Where a server listens, and the made-up credentials that it accepts.
#[derive(Clone, Debug)]
pub struct Endpoint {
    pub address: SocketAddr,
    pub region: String,
    pub access_key: String,
    pub secret_key: String,
}

impl Endpoint {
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
    /// The value of `WARMFS_TEST_STORE`, `minio` by default.
    pub fn kind() -> String {
        std::env::var("WARMFS_TEST_STORE").unwrap_or_else(|_| "minio".to_owned())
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
            other => panic!("WARMFS_TEST_STORE names an unknown server: {other}"),
        }
    }
}
