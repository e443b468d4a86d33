//! MinIO over TLS, with a certificate from an authority of its own.

use std::net::TcpStream;
use std::path::{Path, PathBuf};

use super::{Endpoint, Server, isolated, minio};
use crate::process::run;
use crate::wait::wait_until;

/// The proxy can't stand in front of it, so mounts name it themselves. Killed on drop.
pub struct SecureServer {
    server: Server,
    dir: PathBuf,
}

impl SecureServer {
    /// Its one bucket.
    pub const URL: &str = "s3://secure";

    /// Accepts the credentials of `like`. The authority's `ca.pem` and `ca.key` go into `dir`.
    pub fn start(like: &Endpoint, dir: &Path) -> Self {
        let openssl = |args: &str| {
            let mut command = isolated("openssl", dir);
            command.args("req -x509 -noenc -days 2 -newkey rsa:2048".split(' ')).args(args.split(' '));
            run(command).ok();
        };
        openssl("-subj /CN=authority -keyout ca.key -out ca.pem");
        openssl(
            "-subj /CN=store -CA ca.pem -CAkey ca.key -keyout private.key -out public.crt \
             -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:false",
        );
        // MinIO takes a directory for a bucket.
        std::fs::create_dir_all(dir.join("data/secure")).expect("a bucket's directory");
        let endpoint = Endpoint::on_free_port(&like.region, &like.access_key, &like.secret_key);
        let server = minio::spawn(endpoint, dir, &["--certs-dir".as_ref(), dir.as_os_str()]);
        wait_until("MinIO to listen", || TcpStream::connect(server.endpoint.address).is_ok());
        Self { server, dir: dir.to_owned() }
    }

    /// The option that sends a mount here.
    pub fn endpoint(&self) -> String {
        format!("endpoint=https://{}", self.server.endpoint.address)
    }

    /// That, and the option that trusts this file of the server's directory.
    pub fn trusting(&self, file: &str) -> String {
        format!("{},ca_bundle={}", self.endpoint(), self.dir.join(file).display())
    }
}
