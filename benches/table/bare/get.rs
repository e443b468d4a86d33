//! Signed GETs on one blocking connection.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::ops::Range;
use std::time::SystemTime;

use aws_sigv4::sign::v4::{calculate_signature, generate_signing_key};
use sha2::{Digest, Sha256};

pub struct Connection {
    stream: BufReader<TcpStream>,
    host: String,
    time: String,
    scope: String,
    id: String,
    key: Vec<u8>,
}

impl Connection {
    /// Its signatures last for a quarter of an hour.
    pub fn open() -> Self {
        let variable = |name| std::env::var(name).expect(name);
        let (host, region) = (variable("AWS_ENDPOINT_URL").replace("http://", ""), variable("AWS_REGION"));
        let now = SystemTime::now();
        let time = humantime::format_rfc3339_seconds(now).to_string().replace(['-', ':'], "");
        Self {
            stream: BufReader::with_capacity(16 << 10, TcpStream::connect(&host).expect("a connection")),
            scope: format!("{}/{region}/s3/aws4_request", &time[..8]),
            id: variable("AWS_ACCESS_KEY_ID"),
            key: generate_signing_key(&variable("AWS_SECRET_ACCESS_KEY"), now, &region, "s3")
                .as_ref()
                .to_vec(),
            host,
            time,
        }
    }

    /// Returns the stream, at the first byte of the range.
    pub fn get(&mut self, path: &str, range: &Range<usize>) -> &mut BufReader<TcpStream> {
        let Self { stream, host, time, scope, id, key } = self;
        let names = "host;x-amz-content-sha256;x-amz-date";
        let headers = format!("host:{host}\nx-amz-content-sha256:UNSIGNED-PAYLOAD\nx-amz-date:{time}\n");
        let digest =
            hex::encode(Sha256::digest(format!("GET\n{path}\n\n{headers}\n{names}\nUNSIGNED-PAYLOAD")));
        let signature =
            calculate_signature(key, format!("AWS4-HMAC-SHA256\n{time}\n{scope}\n{digest}").as_bytes());
        let request = format!(
            "GET {path} HTTP/1.1\r\n{}range:bytes={}-{}\r\nauthorization:AWS4-HMAC-SHA256 Credential={id}/{scope}, \
             SignedHeaders={names}, Signature={signature}\r\n\r\n",
            headers.replace('\n', "\r\n"),
            range.start,
            range.end - 1
        );
        stream.get_mut().write_all(request.as_bytes()).expect("sending a request");
        let mut head = Vec::with_capacity(1024);
        while !head.ends_with(b"\r\n\r\n") {
            assert!(stream.read_until(b'\n', &mut head).expect("a response") > 0, "the store hung up");
        }
        assert!(head.starts_with(b"HTTP/1.1 206"), "{}", String::from_utf8_lossy(&head));
        stream
    }
}
