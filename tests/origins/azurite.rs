//! Azure's emulator on loopback, and a container in it behind a proxy.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpStream};
use std::process::Command;
use std::sync::LazyLock;

use object_store::azure::{AzureAccessKey, AzureAuthorizer, AzureCredential};
use object_store::client::HttpRequestBody;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use rig::{Process, Proxy, TempDir};

use super::*;

pub const ACCOUNT: &str = "rigaccount";
/// Made up.
pub const KEY: &str = "cmlnLWR1bW15LXNlY3JldA==";

static SERVER: LazyLock<(SocketAddr, Process, TempDir)> = LazyLock::new(|| {
    let (address, dir) = (SocketAddr::from((Ipv4Addr::LOCALHOST, rig::free_port())), TempDir::new());
    let mut command = Command::new("azurite-blob");
    command.args(["--disableTelemetry", "--skipApiVersionCheck", "--inMemoryPersistence", "--silent"]);
    command.args(["--blobHost", "127.0.0.1", "--blobPort", &address.port().to_string()]);
    command.env("AZURITE_ACCOUNTS", format!("{ACCOUNT}:{KEY}")).current_dir(&*dir);
    let process = Process::spawn(command);
    rig::wait_until("Azurite to start", || !process.is_running() || TcpStream::connect(address).is_ok());
    assert!(process.is_running(), "{}", process.wait());
    (address, process, dir)
});

pub struct Container {
    rig: Rig,
    pub name: String,
    pub proxy: Proxy,
}

impl Container {
    /// The body of the answer, which must be a success.
    fn call(&self, method: &str, target: &str, body: &[u8]) -> Vec<u8> {
        let target = format!("/{ACCOUNT}/{}{target}", self.name);
        let request = http::Request::builder().method(method).uri(format!("http://{}{target}", SERVER.0));
        let request = request.header("x-ms-blob-type", "BlockBlob").header("content-length", body.len());
        let mut request = request.body(HttpRequestBody::empty()).unwrap();
        let key = AzureCredential::AccessKey(AzureAccessKey::try_new(KEY).unwrap());
        AzureAuthorizer::new(&key, ACCOUNT).try_authorize(&mut request).unwrap();
        let headers =
            request.headers().iter().map(|(name, value)| format!("{name}: {}\r\n", value.to_str().unwrap()));
        let head =
            format!("{method} {target} HTTP/1.0\r\nhost: {}\r\n{}\r\n", SERVER.0, String::from_iter(headers));
        let (mut stream, mut answer) = (TcpStream::connect(SERVER.0).unwrap(), Vec::new());
        stream
            .write_all(&[head.as_bytes(), body].concat())
            .and_then(|()| stream.read_to_end(&mut answer))
            .unwrap();
        assert_eq!(answer[9], b'2', "{}", String::from_utf8_lossy(&answer));
        answer.split_off(answer.windows(4).position(|four| four == b"\r\n\r\n").unwrap() + 4)
    }

    fn blob(path: &str) -> String {
        format!("/data/{}", utf8_percent_encode(path, NON_ALPHANUMERIC)).replace("%2F", "/")
    }

    pub fn endpoint(&self) -> String {
        format!("{}/{ACCOUNT}", self.proxy.url())
    }
}

impl Source for Container {
    fn new() -> Self {
        let container = Self {
            rig: rig::new!(),
            name: format!("c{:016x}", fastrand::u64(..)),
            proxy: Proxy::start(SERVER.0),
        };
        container.call("PUT", "?restype=container", b"");
        container.rig.set_env("AZURE_STORAGE_ACCOUNT", ACCOUNT);
        container.rig.set_env("AZURE_STORAGE_KEY", KEY);
        container.rig.set_env("AZURE_STORAGE_ENDPOINT", container.endpoint());
        container
    }

    fn rig(&self) -> &Rig {
        &self.rig
    }

    fn url(&self) -> String {
        format!("az://{}/data", self.name)
    }

    fn put(&self, path: &str, bytes: &[u8]) {
        self.call("PUT", &Self::blob(path), bytes);
    }

    fn missing(&self) -> (String, &'static str) {
        ("az://no-such-container/data".into(), "there is no container")
    }
}

impl Writable for Container {
    fn files(&self) -> Files {
        let listing = String::from_utf8(self.call("GET", "?restype=container&comp=list", b"")).unwrap();
        let paths = listing.split("<Name>data/").skip(1).map(|rest| rest.split_once('<').unwrap().0);
        paths
            .filter(|path| is_data(path))
            .map(|path| (path.into(), self.call("GET", &Self::blob(path), b"")))
            .collect()
    }
}
