//! How requests are signed.
//!
//! A session is an SDK client for one region and one set of credentials. When either changes, a new
//! session replaces it; requests under way finish on the old one.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use aws_credential_types::Credentials;
use aws_sdk_s3::Client;
use aws_sdk_s3::config::interceptors::BeforeTransmitInterceptorContextMut;
use aws_sdk_s3::config::retry::RetryConfig;
use aws_sdk_s3::config::timeout::TimeoutConfig;
use aws_sdk_s3::config::{
    ConfigBag, IdentityCache, Intercept, Region, RequestChecksumCalculation, ResponseChecksumValidation,
    RuntimeComponents, SharedCredentialsProvider, StalledStreamProtectionConfig,
};
use aws_sdk_s3::error::BoxError;
use aws_smithy_runtime_api::client::http::SharedHttpConnector;
use parking_lot::RwLock;
use tokio::time::Instant;

use super::arrival::Arrivals;
use super::credentials;
use super::lean::Lean;
use super::probe::Make;
use super::target::{FIRST_REGION, Target, behavior};
use crate::config::Connection;
use crate::origin::StoreError;
use crate::origin::transport;
use crate::origin::wire::{Authorities, Wire};

const RENEW_BEFORE_EXPIRY: Duration = Duration::from_secs(300);
const RENEW_INTERVAL: Duration = Duration::from_secs(5);

pub struct Session {
    pub client: Client,
    pub region: String,
    /// Absent where only the SDK can sign, or reach the store.
    pub lean: Option<Lean>,
    credentials: Option<Credentials>,
}

/// The two ways to the store.
struct Transport {
    general: SharedHttpConnector,
    wire: Arc<Wire>,
    make: Make,
}

pub struct Sessions {
    target: Target,
    bucket: String,
    transport: Transport,
    current: RwLock<Arc<Session>>,
    /// When the last load of credentials began. Held while loading, so that one load serves all.
    loaded: tokio::sync::Mutex<Instant>,
}

impl Sessions {
    pub async fn open(target: Target, bucket: &str, connections: usize) -> Result<Self, StoreError> {
        let authorities = Authorities::of(target.connection.ca_bundle.as_deref())?;
        let wire = Arc::new(Wire::new(authorities, !target.is_loopback(), connections));
        // AWS redirects to another region, which needs a new signature; the retry loop sees to that.
        let general =
            transport::for_store(&target.connection, target.is_loopback(), connections, !target.is_aws())?;
        let transport = Transport { general, wire, make: Make::default() };
        let loaded = Instant::now().into();
        let credentials = credentials::load(&target).await?;
        let region = target.connection.region.as_deref().unwrap_or(FIRST_REGION);
        let current = RwLock::new(Session::new(&target, bucket, &transport, region, credentials));
        Ok(Self { target, bucket: bucket.to_owned(), transport, current, loaded })
    }

    pub fn bucket(&self) -> &str {
        &self.bucket
    }

    pub fn endpoint(&self) -> &str {
        self.target.endpoint()
    }

    /// As far as its replies have shown.
    pub fn is_minio(&self) -> bool {
        self.transport.make.is_minio()
    }

    pub fn connection(&self) -> Connection {
        Connection { region: Some(self.current.read().region.clone()), ..self.target.connection.clone() }
    }

    /// Near the credentials' expiry one caller renews them, while the others go on with the old ones.
    pub async fn current(&self) -> Arc<Session> {
        let expiry = self.current.read().credentials.as_ref().and_then(Credentials::expiry);
        if expiry.is_some_and(|expiry| expiry < SystemTime::now() + RENEW_BEFORE_EXPIRY)
            && let Ok(mut loaded) = self.loaded.try_lock()
            && loaded.elapsed() > RENEW_INTERVAL
        {
            Box::pin(self.load(&mut loaded)).await;
        }
        self.current.read().clone()
    }

    /// After `refused` was refused at a request sent at `sent`: whether there are other credentials now.
    pub async fn reload(&self, refused: &Session, sent: Instant) -> bool {
        let changed = || self.current.read().credentials != refused.credentials;
        let mut loaded = self.loaded.lock().await;
        if !changed() && *loaded <= sent {
            self.load(&mut loaded).await;
        }
        changed()
    }

    async fn load(&self, loaded: &mut Instant) {
        let began = Instant::now();
        match Box::pin(credentials::load(&self.target)).await {
            Ok(credentials) => {
                let mut current = self.current.write();
                if current.credentials != credentials {
                    *current = Session::new(
                        &self.target,
                        &self.bucket,
                        &self.transport,
                        &current.region,
                        credentials,
                    );
                }
            }
            Err(error) => tracing::warn!("keeping the credentials in use: {error}"),
        }
        *loaded = began;
    }

    pub fn move_to(&self, region: &str) {
        let mut current = self.current.write();
        if current.region != region {
            tracing::info!("the bucket is in region {region}");
            *current = Session::new(
                &self.target,
                &self.bucket,
                &self.transport,
                region,
                current.credentials.clone(),
            );
        }
    }
}

impl Session {
    fn new(
        target: &Target,
        bucket: &str,
        transport: &Transport,
        region: &str,
        credentials: Option<Credentials>,
    ) -> Arc<Self> {
        let connection = &target.connection;
        // Retries, timeouts, checksums and the keeping of credentials are all ours.
        let mut config = aws_sdk_s3::Config::builder()
            .behavior_version(behavior())
            .http_client(transport::client(transport.general.clone()))
            .region(Region::new(region.to_owned()))
            .force_path_style(target.is_path_style())
            .retry_config(RetryConfig::disabled())
            .timeout_config(TimeoutConfig::disabled())
            .stalled_stream_protection(StalledStreamProtectionConfig::disabled())
            .request_checksum_calculation(RequestChecksumCalculation::WhenRequired)
            .response_checksum_validation(ResponseChecksumValidation::WhenRequired)
            .interceptor(Arrivals)
            .interceptor(transport.make.clone())
            .identity_cache(IdentityCache::no_cache());
        match target.base_url() {
            Some(url) => config.set_endpoint_url(Some(url)),
            None => config.set_use_fips(target.fips).set_use_dual_stack(target.dual_stack),
        };
        config.set_credentials_provider(credentials.clone().map(SharedCredentialsProvider::new));
        if credentials.is_none() {
            config = config.allow_no_auth();
        }
        if connection.requester_pays {
            config = config.interceptor(RequesterPays);
        }
        let lean = Lean::new(target, bucket, region, credentials.clone(), &transport.wire);
        Arc::new(Self {
            client: Client::from_conf(config.build()),
            region: region.to_owned(),
            lean,
            credentials,
        })
    }
}

#[derive(Debug)]
struct RequesterPays;

impl Intercept for RequesterPays {
    fn name(&self) -> &'static str {
        "RequesterPays"
    }

    fn modify_before_signing(
        &self,
        context: &mut BeforeTransmitInterceptorContextMut<'_>,
        _: &RuntimeComponents,
        _: &mut ConfigBag,
    ) -> Result<(), BoxError> {
        context.request_mut().headers_mut().insert("x-amz-request-payer", "requester");
        Ok(())
    }
}
