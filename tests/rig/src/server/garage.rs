//! Garage as a cluster of one node.

use std::path::Path;
use std::process::Command;

use super::{Endpoint, Server, isolated, launch};
use crate::data::write_file;
use crate::process::{Process, free_port, run};

pub(super) fn start(dir: &Path) -> Server {
    let server = launch(|| spawn(dir), "/", 403);
    let admin = |args: &[&str]| run(garage(dir, args)).ok().stdout;
    let node = admin(&["node", "id", "--quiet"]);
    let node = node.split('@').next().expect("the node's id");
    admin(&["layout", "assign", "--zone", "test", "--capacity", "100G", node]);
    admin(&["layout", "apply", "--version", "1"]);
    let Endpoint { access_key, secret_key, .. } = &server.endpoint;
    admin(&["key", "import", "--yes", access_key, secret_key]);
    admin(&["key", "allow", "--create-bucket", access_key]);
    server
}

fn spawn(dir: &Path) -> Server {
    // Garage takes only keys of the shape that it would make itself.
    let endpoint = Endpoint::on_free_port("garage", &format!("GK{}", "0".repeat(24)), &"1".repeat(64));
    let (rpc_port, rpc_secret) = (free_port(), "2".repeat(64));
    let Endpoint { address, region, .. } = &endpoint;
    let config = format!(
        r#"
        metadata_dir = "meta"
        data_dir = "data"
        replication_factor = 1
        compression_level = "none"
        rpc_bind_addr = "127.0.0.1:{rpc_port}"
        rpc_public_addr = "127.0.0.1:{rpc_port}"
        rpc_secret = "{rpc_secret}"
        [s3_api]
        api_bind_addr = "{address}"
        s3_region = "{region}"
        "#
    );
    write_file(dir.join("garage.toml"), config);
    Server { endpoint, process: Process::spawn(garage(dir, &["server"])) }
}

fn garage(dir: &Path, args: &[&str]) -> Command {
    let mut command = isolated("garage", dir);
    command.args(["--config", "garage.toml"]).args(args).env("RUST_LOG", "warn");
    command
}
