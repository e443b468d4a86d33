//! MinIO on one drive, with no console and no calls home.

use std::ffi::OsStr;
use std::path::Path;

use super::{Endpoint, Server, isolated, launch};
use crate::process::Process;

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
    let endpoint = || Endpoint::on_free_port("us-east-1", "rig-access-key", "rig-dummy-secret");
    launch(|| spawn(endpoint(), dir, &[]), "/minio/health/cluster", 200)
}

pub(super) fn spawn(endpoint: Endpoint, dir: &Path, flags: &[&OsStr]) -> Server {
    let mut command = isolated("minio", dir);
    command.args(["server", "--quiet", "--address", &endpoint.address.to_string()]).args(flags);
    command.arg(dir.join("data")).envs(SETTINGS);
    command.env("MINIO_ROOT_USER", &endpoint.access_key).env("MINIO_ROOT_PASSWORD", &endpoint.secret_key);
    Server { endpoint, process: Process::spawn(command) }
}
