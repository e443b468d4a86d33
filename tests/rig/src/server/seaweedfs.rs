//! SeaweedFS with its master, volume server, filer and S3 gateway in one process.
//!
//! It leaves four empty socket files in `/tmp`, and has no setting to put them elsewhere.

use std::path::Path;

use super::{Endpoint, Server, isolated, launch};
use crate::data::write_file;
use crate::process::{Process, free_port};

const PORTS: [&str; 7] = [
    "master.port",
    "master.port.grpc",
    "volume.port",
    "volume.port.grpc",
    "filer.port",
    "filer.port.grpc",
    "s3.port.grpc",
];

pub(super) fn start(dir: &Path) -> Server {
    launch(|| spawn(dir), "/status", 200)
}

fn spawn(dir: &Path) -> Server {
    let endpoint = Endpoint::on_free_port("us-east-1", "rig-access-key", "rig-dummy-secret");
    let identities = serde_json::json!({"identities": [{
        "name": "rig",
        "credentials": [{"accessKey": endpoint.access_key, "secretKey": endpoint.secret_key}],
        "actions": ["Admin", "Read", "Write", "List"],
    }]});
    write_file(dir.join("s3.json"), identities.to_string());
    let mut command = isolated("weed", dir);
    command.args([
        "-logtostderr",
        "server",
        "-dir=.",
        "-ip=127.0.0.1",
        "-master.peers=none",
        "-master.telemetry=false",
    ]);
    command.args(["-s3", "-s3.config=s3.json", "-s3.port.iceberg=0"]);
    command.args(["-s3.localSocket=s3.sock", "-filer.localSocket=filer.sock"]);
    command.arg(format!("-s3.port={}", endpoint.address.port()));
    command.args(PORTS.map(|name| format!("-{name}={}", free_port())));
    // Each bucket has volumes of its own, seven at a time unless told otherwise.
    command
        .args(["-volume.max=2000", "-master.volumeSizeLimitMB=1024"])
        .env("WEED_MASTER_VOLUME_GROWTH_COPY_1", "1");
    Server { endpoint, process: Process::spawn(command) }
}
