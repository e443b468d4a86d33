use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpListener;

use super::*;

/// Answers each request with the same bytes, `step` at a time. It hangs up after those that end in `!`.
struct Server {
    host: Arc<Host>,
    connections: Arc<AtomicUsize>,
}

impl Server {
    async fn start(answer: &[u8], step: usize) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap()).parse().unwrap();
        let (connections, answer) = (Arc::new(AtomicUsize::new(0)), Arc::<[u8]>::from(answer));
        let count = connections.clone();
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                count.fetch_add(1, SeqCst);
                stream.set_nodelay(true).unwrap();
                tokio::spawn(serve(BufReader::new(stream), answer.clone(), step));
            }
        });
        Self {
            host: Wire::new(Authorities::of(None).unwrap(), false, 4).host(&url, false).unwrap(),
            connections,
        }
    }

    async fn get(&self) -> Result<(Option<String>, Vec<u8>), String> {
        let response = self.host.send(&Request::new("/key".into(), None), &["etag"]).await;
        let (mut response, mut body, mut piece) =
            (response.map_err(|it| format!("{it:?}"))?, Vec::new(), [0; 3]);
        while let count @ 1.. = response.body.read(&mut piece).await.map_err(|it| it.to_string())? {
            body.extend_from_slice(&piece[..count]);
        }
        Ok((response.take_header("etag"), body))
    }
}

async fn serve(
    mut stream: BufReader<tokio::net::TcpStream>,
    answer: Arc<[u8]>,
    step: usize,
) -> std::io::Result<()> {
    let mut line = String::new();
    while stream.read_line(&mut line).await? > 0 {
        if std::mem::take(&mut line) == "\r\n" {
            for piece in answer.strip_suffix(b"!").unwrap_or(&answer).chunks(step) {
                stream.write_all(piece).await?;
                tokio::task::yield_now().await;
            }
            if answer.ends_with(b"!") {
                break;
            }
        }
    }
    Ok(())
}

const CHUNKED: &str = "HTTP/1.1 206 OK\r\nETag: v1\r\nTransfer-Encoding: chunked\r\n\r\n\
                       2\r\nhe\r\n8;name=value\r\nllo\r\n0\r\n\r\n0\r\nsum: 1\r\n\r\n";

#[tokio::test]
async fn every_framing_gives_the_same_bytes_however_it_is_cut() {
    for (answer, connections) in [
        ("HTTP/1.1 206 OK\r\nETag: v1\r\nContent-Length: 10\r\n\r\nhello\r\n0\r\n", 1),
        (
            "HTTP/1.1 103 Hint\r\n\r\nHTTP/1.1 206 OK\r\netag: v1\r\ncontent-length: 10\r\n\r\nhello\r\n0\r\n",
            1,
        ),
        (CHUNKED, 1),
        ("HTTP/1.1 206 OK\r\nETag: v1\r\nConnection: Close\r\nContent-Length: 10\r\n\r\nhello\r\n0\r\n", 3),
        ("HTTP/1.0 206 OK\r\nETag: v1\r\n\r\nhello\r\n0\r\n!", 3),
    ] {
        for step in [1, 2, 7, 1000] {
            let server = Server::start(answer.as_bytes(), step).await;
            for _ in 0..3 {
                assert_eq!(server.get().await, Ok((Some("v1".into()), b"hello\r\n0\r\n".into())), "{answer}");
            }
            assert_eq!(server.connections.load(SeqCst), connections, "{answer}");
        }
    }
}

#[tokio::test]
async fn a_response_that_is_cut_short_or_malformed_is_an_error() {
    let cuts = (0..CHUNKED.len()).map(|len| format!("{}!", &CHUNKED[..len]));
    let malformed = [
        "HTTP/1.1 200 OK\r\nContent-Length: 5\r\n\r\nhell!",
        "HTTP/1.1 200 OK\r\nContent-Length: 5\r\nContent-Length: 4\r\n\r\nhello",
        "HTTP/1.1 200 OK\r\nContent-Length: -5\r\n\r\nhello",
        "HTTP/1.1 200 OK\r\nTransfer-Encoding: gzip, chunked\r\n\r\n5\r\nhello\r\n0\r\n\r\n",
        "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n4\r\nhello\r\n0\r\n\r\n",
        "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\nfffffffffffffffff\r\nhello",
        "SSH-2.0-OpenSSH\r\n",
    ];
    let endless = format!("HTTP/1.1 200 OK\r\nName: {}", "x".repeat(1 << 20));
    for answer in cuts.chain(malformed.map(String::from)).chain([endless]) {
        assert!(Server::start(answer.as_bytes(), 1 << 16).await.get().await.is_err(), "{answer:.200}");
    }
}

#[tokio::test]
async fn a_connection_that_was_closed_or_has_stray_bytes_is_not_used_again() {
    for after in ["!", "HTTP/1.1 200 OK\r\nContent-Length: 5\r\n\r\nwrong"] {
        let answer = format!("HTTP/1.1 200 OK\r\nContent-Length: 5\r\n\r\nright{after}");
        let server = Server::start(answer.as_bytes(), 1000).await;
        for _ in 0..3 {
            assert_eq!(server.get().await, Ok((None, b"right".into())));
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        assert_eq!(server.connections.load(SeqCst), 3);
    }
}

#[test]
fn a_value_cannot_end_its_header() {
    assert!(Request::new("/".into(), None).header("if-match", &["v1\r\nrange: bytes=0-0"]).is_err());
}

#[tokio::test]
async fn a_refusal_is_heard_from_a_server_that_hangs_up_on_the_body() {
    for (answer, status) in [("403 No", Some(403)), ("200 OK", None)] {
        let answer = format!("HTTP/1.1 {answer}\r\ncontent-length: 0\r\n\r\n!");
        // So long that the write fails every time.
        let (server, body) = (Server::start(answer.as_bytes(), 100).await, vec![0; 64 << 20]);
        let response = server.host.send(&Request::new("/key".into(), Some(&body)), &[]).await;
        assert_eq!(response.ok().map(|response| response.status), status);
    }
}
