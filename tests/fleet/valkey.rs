//! Valkey servers on loopback.

use std::path::Path;
use std::process::Command;

use rig::{Process, TempDir};

pub struct Valkey {
    pub process: Process,
    pub port: u16,
    dir: TempDir,
}

impl Valkey {
    pub fn start(settings: &[&str]) -> Self {
        Self::start_on(rig::free_port(), settings)
    }

    pub fn start_on(port: u16, settings: &[&str]) -> Self {
        let dir = TempDir::new();
        let mut server = Command::new("valkey-server");
        server.args(["--bind", "127.0.0.1", "--save", "", "--port", &port.to_string()]);
        server.args(settings).current_dir(&*dir);
        let valkey = Self { process: Process::spawn(server), port, dir };
        rig::wait_until("Valkey listens", || std::net::TcpStream::connect(("127.0.0.1", port)).is_ok());
        valkey
    }

    /// Three nodes that share the slots evenly.
    pub fn cluster() -> [Self; 3] {
        let buses = [(); 3].map(|()| rig::free_port().to_string());
        let nodes = buses.each_ref().map(|bus| {
            Self::start(&[
                "--cluster-enabled",
                "yes",
                "--cluster-require-full-coverage",
                "no",
                "--cluster-port",
                bus,
            ])
        });
        let slots = [["0", "5460"], ["5461", "10922"], ["10923", "16383"]];
        for ((node, bus), [first, last]) in nodes.iter().zip(&buses).zip(slots) {
            node.ask(&["cluster", "addslotsrange", first, last]);
            for other in &nodes {
                other.ask(&["cluster", "meet", "127.0.0.1", &node.port.to_string(), bus]);
            }
        }
        let agrees = |node: &Self| {
            let info = node.ask(&["cluster", "info"]);
            info.contains("cluster_state:ok") && info.contains("cluster_slots_ok:16384")
        };
        rig::wait_until("the cluster forms", || nodes.iter().all(agrees));
        nodes
    }

    pub fn option(&self) -> String {
        format!("shared_cache=valkey://127.0.0.1:{}", self.port)
    }

    pub fn ask(&self, command: &[&str]) -> String {
        let mut client = Command::new("valkey-cli");
        client.args(["-h", "127.0.0.1", "-p", &self.port.to_string()]).args(command).current_dir(&*self.dir);
        rig::run(client).ok().stdout
    }

    pub fn keys(&self, pattern: &str) -> usize {
        self.ask(&["keys", pattern]).split_whitespace().count()
    }
}

/// Writes `ca.pem`, and `server.pem` and `server.key` for 127.0.0.1.
pub fn make_certificates(dir: &Path) {
    let request = "req -x509 -nodes -days 2 -newkey ec -pkeyopt ec_paramgen_curve:P-256";
    let authority = "-subj /CN=test-ca -keyout ca.key -out ca.pem";
    let server = "-subj /CN=valkey -keyout server.key -out server.pem -CA ca.pem -CAkey ca.key \
        -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE";
    for arguments in [authority, server] {
        let mut openssl = Command::new("openssl");
        openssl.args(request.split_whitespace()).args(arguments.split_whitespace()).current_dir(dir);
        rig::run(openssl).ok();
    }
}
