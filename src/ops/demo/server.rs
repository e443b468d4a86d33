//! The embedded store on a loopback port.

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use anyhow::Context;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::TokioIo;
use s3s::auth::SimpleAuth;
use s3s::service::{S3Service, S3ServiceBuilder};
use tokio::net::TcpListener;
use tokio_util::task::AbortOnDropHandle;

use super::memory::Memory;

/// Stops taking connections when dropped.
pub struct Server {
    pub memory: Memory,
    /// What an S3 client needs in its environment to use this store.
    pub variables: [(&'static str, String); 5],
    requests: Arc<AtomicU64>,
    _accepting: AbortOnDropHandle<()>,
}

impl Server {
    /// Every answer is `latency` late.
    pub async fn start(latency: Duration) -> anyhow::Result<Self> {
        let listener =
            TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.context("cannot listen on loopback")?;
        let (access_key, secret_key) = ("demo".to_owned(), format!("{:032x}", fastrand::u128(..)));
        let memory = Memory::default();
        let mut service = S3ServiceBuilder::new(memory.clone());
        service.set_auth(SimpleAuth::from_single(&access_key, secret_key.as_str()));
        let variables = [
            ("AWS_ENDPOINT_URL", format!("http://{}", listener.local_addr()?)),
            ("AWS_ACCESS_KEY_ID", access_key),
            ("AWS_SECRET_ACCESS_KEY", secret_key),
            ("AWS_REGION", "us-east-1".to_owned()),
            ("AWS_EC2_METADATA_DISABLED", "true".to_owned()),
        ];
        let requests = Arc::default();
        let accepting = tokio::spawn(accept(listener, service.build(), Arc::clone(&requests), latency));
        Ok(Self { memory, variables, requests, _accepting: AbortOnDropHandle::new(accepting) })
    }

    /// How many have arrived so far.
    pub fn requests(&self) -> u64 {
        self.requests.load(Relaxed)
    }

    /// Variables of this process that could lead a client to another store, or to other credentials.
    pub fn rival_variables(&self) -> Vec<String> {
        let names = std::env::vars_os().filter_map(|(name, _)| name.into_string().ok());
        names
            .filter(|name| name.starts_with("AWS_") || name.starts_with("WARMFS_"))
            .filter(|name| name.bytes().all(|c| c.is_ascii_alphanumeric() || c == b'_'))
            .filter(|name| self.variables.iter().all(|(ours, _)| ours != name))
            .collect()
    }
}

async fn accept(listener: TcpListener, service: S3Service, requests: Arc<AtomicU64>, latency: Duration) {
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            // Out of descriptors, most likely, until a connection closes.
            tokio::time::sleep(Duration::from_millis(10)).await;
            continue;
        };
        let _ = stream.set_nodelay(true);
        let (service, requests) = (service.clone(), requests.clone());
        let answer = service_fn(move |request| {
            requests.fetch_add(1, Relaxed);
            let answer = Service::call(&service, request);
            async move {
                if !latency.is_zero() {
                    tokio::time::sleep(latency).await;
                }
                answer.await
            }
        });
        tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), answer));
    }
}
