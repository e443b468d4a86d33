//! Valkey, alone or as a Cluster. Requests are pipelined on one multiplexed connection to each node.

use std::path::Path;
use std::sync::LazyLock;
use std::time::Duration;

use bytes::Bytes;
use crc_fast::CrcAlgorithm;
use futures_util::FutureExt;
use futures_util::future::select_ok;
use redis::aio::MultiplexedConnection;
use redis::cluster::ClusterClient;
use redis::cluster_async::ClusterConnection;
use redis::io::tcp::TcpSettings;
use redis::{AsyncConnectionConfig, Client, Cmd, ConnectionInfo, FromRedisValue, IntoConnectionInfo};
use redis::{RedisError, TlsCertificates, cmd};

use super::backend::{Backend, Fault, LEASE_TIME};
use crate::cache::item::Key;

const SILENCE: Duration = Duration::from_secs(1);
const CONNECT_PATIENCE: Duration = Duration::from_secs(2);
/// The breaker gives up first; this only ends what it has abandoned.
const RESPONSE_PATIENCE: Duration = Duration::from_secs(15);
/// Longer lifetimes than this overflow the server's clock arithmetic.
const LIFETIME_MAX: Duration = Duration::from_secs(365 * 24 * 3600);
const SLOTS: usize = 16384;
/// A cluster gives each node runs of slots, so a lane of neighbouring slots seldom spans two nodes.
const LANE_SLOTS: usize = SLOTS / 64;

/// For each slot, a hash tag that falls in it. A CRC is linear, so two small tables give all of them.
static TAGS: LazyLock<Vec<[u8; 2]>> = LazyLock::new(|| {
    let bytes = || (0..=u8::MAX).filter(|byte| *byte != b'}');
    let lows: Vec<_> = bytes().map(|low| (low, slot_of(&[0, low]))).collect();
    let mut tags = vec![[0; 2]; SLOTS];
    for high in bytes() {
        let base = slot_of(&[high, 0]);
        lows.iter().for_each(|(low, slot)| tags[base ^ slot] = [high, *low]);
    }
    tags
});

fn slot_of(tag: &[u8]) -> usize {
    crc_fast::checksum(CrcAlgorithm::Crc16Xmodem, tag) as usize % SLOTS
}

fn probe_key(slot: usize) -> Vec<u8> {
    [b"warmfs:probe:{", &TAGS[slot][..], b"}"].concat()
}

/// The braces make a cluster place a value and its lease by the name alone.
fn value_key(name: Key) -> String {
    format!("warmfs:1:{{{name}}}")
}

fn lease_key(name: Key) -> String {
    value_key(name) + ":lease"
}

impl From<RedisError> for Fault {
    fn from(error: RedisError) -> Self {
        match error.code() {
            Some("OOM" | "READONLY" | "NOPERM" | "MISCONF") => Self::Declined(error.to_string()),
            _ => Self::Down(error.to_string()),
        }
    }
}

pub struct Address {
    pub public: String,
    seeds: Vec<ConnectionInfo>,
    certificates: Option<TlsCertificates>,
}

impl Address {
    /// `valkey[s]://[user:password@]host[:port][,host[:port]]...[/database]`
    pub fn parse(url: &str, ca_bundle: Option<&Path>) -> Result<Self, String> {
        let malformed = || "it is not of the form valkey://[user:password@]host[:port]".to_owned();
        let (scheme, rest) = url.split_once("://").ok_or_else(malformed)?;
        let tls = matches!(scheme, "valkeys" | "rediss");
        let (login, place) = rest.split_at(rest.rfind('@').map_or(0, |at| at + 1));
        let (hosts, database) = place.split_at(place.find('/').unwrap_or(place.len()));
        // Options after the host could hold a password, or turn off certificate checks.
        if place.contains(['?', '#']) {
            return Err(malformed());
        }
        let seed = |host: &str| {
            let url = format!("{}://{login}{}{database}", if tls { "rediss" } else { "redis" }, host.trim());
            let info = url.into_connection_info().map_err(|_| malformed())?;
            Ok(info.set_tcp_settings(TcpSettings::default().set_nodelay(true)))
        };
        let read = |path: &Path| {
            std::fs::read(path).map_err(|error| format!("cannot read {}: {error}", path.display()))
        };
        let root_cert = ca_bundle.filter(|_| tls).map(read).transpose()?;
        Ok(Self {
            public: format!("{scheme}://{place}"),
            seeds: hosts.split(',').map(seed).collect::<Result<_, String>>()?,
            certificates: root_cert.map(|pem| TlsCertificates { client_tls: None, root_cert: Some(pem) }),
        })
    }

    /// Asks the first seed that answers whether it is part of a cluster.
    pub async fn connect(&self) -> Result<Valkey, Fault> {
        let ((single, info), _) = select_ok(self.seeds.iter().map(|seed| self.greet(seed).boxed())).await?;
        if !info.contains("cluster_enabled:1") {
            if self.seeds.len() > 1 {
                return Err(Fault::Down("several hosts are named, but they are not a Cluster".to_owned()));
            }
            return Ok(Valkey::Single(single));
        }
        let mut cluster = ClusterClient::builder(self.seeds.clone())
            .connection_timeout(CONNECT_PATIENCE)
            .response_timeout(RESPONSE_PATIENCE)
            .tcp_settings(TcpSettings::default().set_nodelay(true))
            // Enough to follow a slot that has moved.
            .retries(2)
            .min_retry_wait(1)
            .max_retry_wait(20);
        if let Some(certificates) = &self.certificates {
            cluster = cluster.certs(certificates.clone());
        }
        Ok(Valkey::Cluster(cluster.build()?.get_async_connection().await?))
    }

    async fn greet(&self, seed: &ConnectionInfo) -> Result<(MultiplexedConnection, String), RedisError> {
        let client = match &self.certificates {
            Some(certificates) => Client::build_with_tls(seed.clone(), certificates.clone())?,
            None => Client::open(seed.clone())?,
        };
        let config = AsyncConnectionConfig::new()
            .set_connection_timeout(Some(CONNECT_PATIENCE))
            .set_response_timeout(Some(RESPONSE_PATIENCE));
        let mut connection = client.get_multiplexed_async_connection_with_config(&config).await?;
        let info = cmd("INFO").arg("cluster").query_async(&mut connection).await?;
        Ok((connection, info))
    }
}

pub enum Valkey {
    Single(MultiplexedConnection),
    Cluster(ClusterConnection),
}

impl Valkey {
    async fn run<T: FromRedisValue>(&self, command: &Cmd) -> Result<T, RedisError> {
        match self {
            Self::Single(connection) => command.query_async(&mut connection.clone()).await,
            Self::Cluster(connection) => command.query_async(&mut connection.clone()).await,
        }
    }
}

#[async_trait::async_trait]
impl Backend for Valkey {
    fn lanes(&self) -> u32 {
        if matches!(self, Self::Cluster(_)) { (SLOTS / LANE_SLOTS) as u32 } else { 1 }
    }

    fn lane_of(&self, name: Key) -> u32 {
        if matches!(self, Self::Cluster(_)) {
            (slot_of(name.to_string().as_bytes()) / LANE_SLOTS) as u32
        } else {
            0
        }
    }

    fn silence(&self) -> Duration {
        SILENCE
    }

    async fn probe(&self, lane: u32) -> Result<(), Fault> {
        let first = lane as usize * LANE_SLOTS;
        for slot in [first, first + LANE_SLOTS - 1] {
            self.run::<()>(cmd("GETRANGE").arg(probe_key(slot)).arg(0).arg(0)).await?;
        }
        Ok(())
    }

    /// A range, so that a huge value under our name can't exhaust memory.
    async fn get(&self, name: Key, max_bytes: u64) -> Result<Option<Bytes>, Fault> {
        match self.run::<Vec<u8>>(cmd("GETRANGE").arg(value_key(name)).arg(0).arg(max_bytes)).await {
            Err(error) if error.code() == Some("WRONGTYPE") => Ok(None),
            value => Ok(Some(Bytes::from(value?)).filter(|value| !value.is_empty())),
        }
    }

    async fn put(&self, name: Key, value: Bytes, lifetime: Option<Duration>) -> Result<(), Fault> {
        let mut set = Cmd::with_capacity(5, value.len() + 128);
        set.arg("SET").arg(value_key(name)).arg(&value[..]);
        drop(value);
        if let Some(lifetime) = lifetime {
            set.arg("PX").arg(lifetime.min(LIFETIME_MAX).as_millis().max(1) as u64);
        }
        Ok(self.run(&set).await?)
    }

    async fn acquire(&self, name: Key) -> Result<bool, Fault> {
        let millis = LEASE_TIME.as_millis() as u64;
        let taken: Option<String> =
            self.run(cmd("SET").arg(lease_key(name)).arg(1).arg("NX").arg("PX").arg(millis)).await?;
        Ok(taken.is_some())
    }

    async fn renew(&self, name: Key) -> Result<(), Fault> {
        Ok(self
            .run(cmd("SET").arg(lease_key(name)).arg(1).arg("PX").arg(LEASE_TIME.as_millis() as u64))
            .await?)
    }

    async fn release(&self, name: Key) -> Result<(), Fault> {
        Ok(self.run(cmd("DEL").arg(lease_key(name))).await?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_password_shows_in_neither_the_address_nor_an_error() {
        let address = Address::parse("valkeys://me:hunter2%40@a:1,b/0", None).unwrap();
        assert_eq!((address.public.as_str(), address.seeds.len()), ("valkeys://a:1,b/0", 2));
        assert_eq!(address.seeds[1].redis_settings().password(), Some("hunter2@"));
        for bad in ["valkey://:hunter2@a:port", "valkey://:hunter2@", "valkey://a?pass=hunter2"] {
            assert!(!Address::parse(bad, None).err().unwrap().contains("hunter2"));
        }
    }

    #[test]
    fn slots_are_the_cluster_clients() {
        use redis::cluster_routing::Slot;
        assert!((0..SLOTS).all(|slot| Some(Slot::for_key(probe_key(slot))) == Slot::new(slot as u16)));
        let name = Key::of(&[b"any"]);
        assert_eq!(
            Some(Slot::for_key(lease_key(name))),
            Slot::new(slot_of(name.to_string().as_bytes()) as u16)
        );
    }
}
