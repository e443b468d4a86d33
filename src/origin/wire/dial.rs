//! Making a connection: the name's addresses, TCP and TLS.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::future::BoxFuture;
use http::Uri;
use hyper_util::client::legacy::connect::{HttpConnector, dns::Name};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::{ClientConfig, RootCertStore};
use tokio::io::BufReader;
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tokio_util::either::Either;
use tower_service::Service;

use super::{Failure, root_cause};
use crate::origin::StoreError;

pub const CONNECT_TIMEOUT: Duration = Duration::from_secs(4);
/// Takes a small file with its head in one call. Longer reads go past it.
const PLAIN_BUFFER_BYTES: usize = 16 << 10;
/// Left alone, rustls asks the kernel for less than a record at a time.
const CIPHER_BUFFER_BYTES: usize = 64 << 10;

pub type Connection = BufReader<Either<TcpStream, Box<TlsStream<BufReader<TcpStream>>>>>;

/// Those that are trusted beside the system's.
#[derive(Clone, Debug)]
pub struct Authorities {
    pub pem: Option<Vec<u8>>,
    roots: RootCertStore,
}

impl Authorities {
    pub fn of(bundle: Option<&Path>) -> Result<Self, StoreError> {
        let mut roots = RootCertStore::empty();
        let Some(bundle) = bundle else { return Ok(Self { pem: None, roots }) };
        let unusable = |cause: &dyn std::fmt::Display| {
            StoreError::Config(format!("cannot use ca_bundle {}: {cause}", bundle.display()))
        };
        let pem = std::fs::read(bundle).map_err(|error| unusable(&error))?;
        for certificate in CertificateDer::pem_slice_iter(&pem) {
            roots.add(certificate.map_err(|error| unusable(&error))?).map_err(|error| unusable(&error))?;
        }
        if roots.is_empty() {
            return Err(unusable(&"it holds no PEM certificate"));
        }
        Ok(Self { pem: Some(pem), roots })
    }

    #[allow(deprecated, reason = "ring is the provider that the SDK's client has too")]
    fn config(&self) -> Result<Arc<ClientConfig>, rustls::Error> {
        let mut roots = self.roots.clone();
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        let builder = ClientConfig::builder_with_provider(rustls::crypto::ring::default_provider().into());
        Ok(builder
            .with_safe_default_protocol_versions()?
            .with_root_certificates(roots)
            .with_no_client_auth()
            .into())
    }
}

pub struct Dialer {
    tcp: HttpConnector<InTurn>,
    authorities: Authorities,
    /// Made at first use: reading the system's certificates takes longer than a whole mount.
    tls: OnceLock<Result<Arc<ClientConfig>, rustls::Error>>,
}

impl Dialer {
    pub fn new(authorities: Authorities) -> Self {
        let mut tcp = HttpConnector::new_with_resolver(InTurn::default());
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        // Shared out among the addresses, so that a dead one doesn't take it all.
        tcp.set_connect_timeout(Some(CONNECT_TIMEOUT));
        Self { tcp, authorities, tls: OnceLock::new() }
    }

    pub async fn dial(&self, url: &Uri) -> Result<Connection, Failure> {
        let failed = |error: &(dyn std::error::Error + 'static)| Failure::Connect(root_cause(error));
        let tcp = self.tcp.clone().call(url.clone()).await.map_err(|error| failed(&error))?.into_inner();
        if url.scheme_str() != Some("https") {
            return Ok(BufReader::with_capacity(PLAIN_BUFFER_BYTES, Either::Left(tcp)));
        }
        let config =
            self.tls.get_or_init(|| self.authorities.config()).clone().map_err(|error| failed(&error))?;
        let name = url.host().unwrap_or_default().trim_matches(['[', ']']).to_owned();
        let name = ServerName::try_from(name).map_err(|error| failed(&error))?;
        let handshake =
            TlsConnector::from(config).connect(name, BufReader::with_capacity(CIPHER_BUFFER_BYTES, tcp));
        let tls =
            handshake.await.map_err(|error| match error.get_ref().and_then(|it| it.downcast_ref()) {
                Some(rustls::Error::InvalidCertificate(_)) => Failure::Untrusted(root_cause(&error)),
                _ => failed(&error),
            })?;
        Ok(BufReader::with_capacity(PLAIN_BUFFER_BYTES, Either::Right(Box::new(tls))))
    }
}

/// Gives each new connection another of a name's addresses to try first. One server can't fill a fast link.
#[derive(Clone, Debug, Default)]
pub struct InTurn(Arc<AtomicUsize>);

impl InTurn {
    pub async fn addresses(&self, name: &str) -> io::Result<Vec<IpAddr>> {
        let found = tokio::net::lookup_host((name, 0)).await?;
        let mut addresses: Vec<_> = found.map(|address| address.ip()).collect();
        // The system has put the family that works best first.
        let is_ipv4 = addresses.first().map(IpAddr::is_ipv4);
        let preferred = addresses.iter().take_while(|address| Some(address.is_ipv4()) == is_ipv4).count();
        addresses[..preferred].sort();
        addresses[..preferred].rotate_left(self.0.fetch_add(1, Relaxed) % preferred.max(1));
        Ok(addresses)
    }
}

impl Service<Name> for InTurn {
    type Response = std::vec::IntoIter<SocketAddr>;
    type Error = io::Error;
    type Future = BoxFuture<'static, io::Result<Self::Response>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, name: Name) -> Self::Future {
        let turns = self.clone();
        Box::pin(async move {
            let addresses = turns.addresses(name.as_str()).await?;
            Ok(addresses.into_iter().map(|address| (address, 0).into()).collect::<Vec<_>>().into_iter())
        })
    }
}
