//! The region to start in, where neither an option, a variable nor a profile gives one.
//!
//! On EC2 that is the instance's own, since a private subnet reaches no other region's S3.

use std::time::Duration;

use aws_config::imds;
use aws_config::provider_config::ProviderConfig;

use super::target::{FIRST_REGION, behavior};
use crate::config::Connection;
use crate::origin::StoreError;
use crate::origin::transport;

/// The service answers within milliseconds, and off EC2 a mount waits this long for nothing.
const PATIENCE: Duration = Duration::from_secs(1);

pub fn metadata_client(connection: &Connection) -> Result<imds::Client, StoreError> {
    let config = ProviderConfig::without_region()
        .with_behavior_version(Some(behavior()))
        .with_http_client(transport::direct(connection)?);
    Ok(imds::Client::builder().configure(&config).operation_timeout(PATIENCE).build())
}

/// `variable` reads the environment. The instance is asked only on behalf of AWS's default endpoint.
pub async fn choose(
    connection: &Connection,
    variable: impl Fn(&'static str) -> Option<String>,
    metadata: &imds::Client,
) -> String {
    if let Some(region) = &connection.region {
        return region.clone();
    }
    let is_off =
        variable("AWS_EC2_METADATA_DISABLED").is_some_and(|value| value.eq_ignore_ascii_case("true"));
    if is_off || connection.endpoint.is_some() {
        return FIRST_REGION.to_owned();
    }
    let answer = metadata.get("/latest/meta-data/placement/region").await;
    // Other clouds answer at the same address.
    answer.ok().map(String::from).filter(|name| is_region(name)).unwrap_or_else(|| FIRST_REGION.to_owned())
}

/// A region becomes part of a host name.
pub fn is_region(name: &str) -> bool {
    (1..64).contains(&name.len()) && name.bytes().all(|c| c.is_ascii_alphanumeric() || c == b'-')
}

#[cfg(test)]
mod tests {
    use rig::{Proxy, Reply};

    use super::*;

    /// A metadata service on loopback, which gives `reply` for the region.
    fn instance(reply: Reply) -> (Proxy, imds::Client) {
        let service = Proxy::start(([127, 0, 0, 1], rig::free_port()).into());
        let token = Reply::new(200, "token").header("x-aws-ec2-metadata-token-ttl-seconds", 21600);
        service.on(|request| request.target == "/latest/api/token", token);
        service.on(|request| request.target == "/latest/meta-data/placement/region", reply);
        let transport = transport::direct(&Connection::default()).unwrap();
        let config = ProviderConfig::without_region()
            .with_behavior_version(Some(behavior()))
            .with_http_client(transport);
        let client = imds::Client::builder().configure(&config).endpoint(service.url()).unwrap().build();
        (service, client)
    }

    #[tokio::test]
    async fn the_instance_gives_the_region_if_it_has_one() {
        for (reply, region) in [
            (Reply::new(200, "eu-north-1"), "eu-north-1"),
            (Reply::new(200, "<html>Welcome</html>"), FIRST_REGION),
            (Reply::new(404, "none"), FIRST_REGION),
        ] {
            let (service, client) = instance(reply);
            assert_eq!(choose(&Connection::default(), |_| None, &client).await, region);
            assert_eq!(service.total(), 2);
        }
    }

    #[tokio::test]
    async fn a_region_an_endpoint_or_the_switch_leaves_the_instance_unasked() {
        let (service, client) = instance(Reply::new(200, "eu-north-1"));
        let with_region = Connection { region: Some("ap-south-2".into()), ..Connection::default() };
        assert_eq!(choose(&with_region, |_| None, &client).await, "ap-south-2");
        let with_endpoint = Connection { endpoint: Some(service.url()), ..Connection::default() };
        assert_eq!(choose(&with_endpoint, |_| None, &client).await, FIRST_REGION);
        let switch = |name| (name == "AWS_EC2_METADATA_DISABLED").then(|| "True".to_owned());
        assert_eq!(choose(&Connection::default(), switch, &client).await, FIRST_REGION);
        assert_eq!(service.total(), 0);
    }
}
