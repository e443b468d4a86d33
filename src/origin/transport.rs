//! The general HTTP client, which the SDK uses too: connection pools, TLS, proxies and redirects.

use std::net::IpAddr;
use std::sync::{Arc, OnceLock};

use aws_smithy_http_client::Connector;
use aws_smithy_http_client::proxy::ProxyConfig;
use aws_smithy_http_client::tls::rustls_provider::CryptoMode;
use aws_smithy_http_client::tls::{Provider, TlsContext, TrustStore};
use aws_smithy_runtime_api::client::dns::{DnsFuture, ResolveDns, ResolveDnsError};
use aws_smithy_runtime_api::client::http::{
    HttpConnector, HttpConnectorFuture, HttpConnectorSettings, SharedHttpClient, SharedHttpConnector,
    http_client_fn,
};
use aws_smithy_runtime_api::client::orchestrator::{HttpRequest, HttpResponse};

use crate::config::Connection;
use crate::origin::StoreError;
use crate::origin::wire::{
    self, Authorities, CONNECT_TIMEOUT, IDLE_TIMEOUT, InTurn, MOST_REDIRECTS, UPLOAD_IDLE_TIMEOUT,
};

pub fn for_store(
    connection: &Connection,
    is_loopback: bool,
    connections: usize,
    follows_redirects: bool,
) -> Result<SharedHttpConnector, StoreError> {
    let proxy = if is_loopback { ProxyConfig::disabled() } else { ProxyConfig::from_env() };
    Pools::connector(connection, proxy, connections, follows_redirects)
}

/// For the instance's and the container's services. A proxy would reach its own, and see the secrets.
pub fn direct(connection: &Connection) -> Result<SharedHttpClient, StoreError> {
    Pools::connector(connection, ProxyConfig::disabled(), 1, false).map(client)
}

/// For a profile or a web identity, which may lead to those services, or to STS and SSO beyond a proxy.
pub fn for_credentials(connection: &Connection) -> Result<SharedHttpClient, StoreError> {
    for_any_host(connection, 1).map(client)
}

/// Follows no redirect. Only hosts that are not this machine's own are reached through a proxy.
pub fn for_any_host(connection: &Connection, connections: usize) -> Result<SharedHttpConnector, StoreError> {
    let route = |proxy| Pools::connector(connection, proxy, connections, false);
    let routes = Routes { local: route(ProxyConfig::disabled())?, remote: route(ProxyConfig::from_env())? };
    Ok(SharedHttpConnector::new(routes))
}

pub fn client(connector: SharedHttpConnector) -> SharedHttpClient {
    http_client_fn(move |_, _| connector.clone())
}

#[derive(Debug)]
struct Routes {
    local: SharedHttpConnector,
    remote: SharedHttpConnector,
}

impl HttpConnector for Routes {
    fn call(&self, request: HttpRequest) -> HttpConnectorFuture {
        let is_local = request.uri().parse::<http::Uri>().is_ok_and(|uri| uri.host().is_some_and(is_local));
        if is_local { self.local.call(request) } else { self.remote.call(request) }
    }
}

pub fn is_loopback(host: &str) -> bool {
    let address = host.trim_matches(['[', ']']).parse::<IpAddr>();
    host == "localhost" || address.is_ok_and(|address| address.is_loopback())
}

/// Whether the host is another one on each machine: loopback, link-local, or EC2's IPv6 counterpart.
fn is_local(host: &str) -> bool {
    is_loopback(host)
        || match host.trim_matches(['[', ']']).parse() {
            Ok(IpAddr::V4(address)) => address.is_link_local(),
            Ok(IpAddr::V6(address)) => address.segments().starts_with(&[0xfd00, 0xec2]),
            Err(_) => false,
        }
}

/// Each pool is built at first use: reading the system's certificates takes longer than a whole mount.
#[derive(Debug)]
struct Pools {
    tls: TlsContext,
    proxy: ProxyConfig,
    connections: usize,
    follows_redirects: bool,
    /// Of each, the second is for uploads.
    plain: [OnceLock<Connector>; 2],
    secure: [OnceLock<Connector>; 2],
}

impl Pools {
    fn connector(
        connection: &Connection,
        proxy: ProxyConfig,
        connections: usize,
        follows_redirects: bool,
    ) -> Result<SharedHttpConnector, StoreError> {
        let tls = trusting(Authorities::of(connection.ca_bundle.as_deref())?)?;
        let pools = Self {
            tls,
            proxy,
            connections,
            follows_redirects,
            plain: Default::default(),
            secure: Default::default(),
        };
        Ok(SharedHttpConnector::new(Transport(Arc::new(pools))))
    }

    fn send(&self, request: HttpRequest) -> HttpConnectorFuture {
        // The lease is renewed too seldom to keep such a connection open.
        let is_upload = request.method() == "PUT" && !request.uri().contains("/.warmfs/");
        let builder = || {
            Connector::builder()
                .connector_settings(HttpConnectorSettings::builder().connect_timeout(CONNECT_TIMEOUT).build())
                .pool_idle_timeout(if is_upload { UPLOAD_IDLE_TIMEOUT } else { IDLE_TIMEOUT })
                .pool_max_idle_per_host(self.connections)
                .proxy_config(self.proxy.clone())
        };
        let pool = |tls| {
            builder()
                .tls_provider(Provider::Rustls(CryptoMode::Ring))
                .tls_context(tls)
                .build_with_resolver(InTurn::default())
        };
        let pool = if is_secure(request.uri()) {
            self.secure[usize::from(is_upload)].get_or_init(|| pool(self.tls.clone()))
        } else {
            // Only a connector with TLS takes a resolver. This one trusts nobody, and so reads no certificate.
            let nobody =
                || TlsContext::builder().with_trust_store(TrustStore::empty()).build().unwrap_or_default();
            self.plain[usize::from(is_upload)].get_or_init(|| pool(nobody()))
        };
        pool.call(request)
    }
}

impl ResolveDns for InTurn {
    fn resolve_dns<'a>(&'a self, name: &'a str) -> DnsFuture<'a> {
        DnsFuture::new(async move { self.addresses(name).await.map_err(ResolveDnsError::new) })
    }
}

#[derive(Debug)]
struct Transport(Arc<Pools>);

impl HttpConnector for Transport {
    fn call(&self, mut request: HttpRequest) -> HttpConnectorFuture {
        if !self.0.follows_redirects {
            return self.0.send(request);
        }
        let pools = self.0.clone();
        HttpConnectorFuture::new(async move {
            for _ in 0..MOST_REDIRECTS {
                let again = request.try_clone();
                let response = pools.send(request).await?;
                match again.and_then(|again| redirected(again, &response)) {
                    Some(next) => request = next,
                    None => return Ok(response),
                }
            }
            pools.send(request).await
        })
    }
}

/// The request to send next. An answer that names a region needs a new signature, which the retry loop sees to.
fn redirected(mut request: HttpRequest, response: &HttpResponse) -> Option<HttpRequest> {
    let headers = response.headers();
    let location = headers.get("location").filter(|_| !headers.contains_key("x-amz-bucket-region"));
    request.set_uri(wire::redirect(response.status().as_u16(), location, is_secure(request.uri()))?).ok()?;
    Some(request)
}

fn is_secure(uri: &str) -> bool {
    uri.starts_with("https:")
}

/// The HTTP client panics on a certificate that it can't parse, but these have been tried.
fn trusting(authorities: Authorities) -> Result<TlsContext, StoreError> {
    let trust = authorities.pem.into_iter().fold(TrustStore::default(), TrustStore::with_pem_certificate);
    let context = TlsContext::builder().with_trust_store(trust).build();
    context.map_err(|error| StoreError::Config(format!("cannot use ca_bundle: {error}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_machines_own_addresses_are_local() {
        for host in ["localhost", "127.0.0.2", "[::1]", "169.254.169.254", "169.254.170.23", "[fd00:ec2::23]"]
        {
            assert!(is_local(host), "{host}");
        }
        for host in ["sts.amazonaws.com", "169.254.example", "10.0.0.1", "[fd00:1::23]"] {
            assert!(!is_local(host), "{host}");
        }
    }
}
