//! The storage account and its credentials, from the variables that Azure's own tools read.

use std::fmt::Display;

use async_trait::async_trait;
use bytes::Bytes;
use http_body_util::BodyExt;
use object_store::azure::{
    AzureAuthorizer, AzureConfigKey as Key, AzureCredential, AzureCredentialProvider, MicrosoftAzureBuilder,
};
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpRequestBody, HttpResponse,
    HttpService,
};
use object_store::{ClientOptions, RetryConfig};

use crate::config::Connection;
use crate::origin::http::{Client, Fault, endpoint, variable};
use crate::origin::wire::{printable, root_cause};
use crate::origin::{Result, StoreError};

/// For requests that nothing signs. The signer names its own.
const API_VERSION: &str = "2023-11-03";

pub struct Account {
    name: String,
    /// Without a closing `/`.
    pub endpoint: String,
    /// Absent for a public container.
    credentials: Option<AzureCredentialProvider>,
}

fn unusable(cause: impl Display) -> StoreError {
    StoreError::Config(format!("cannot use Azure's settings: {cause}"))
}

/// `object_store`'s names, and over them the Azure CLI's.
fn settings() -> Result<MicrosoftAzureBuilder> {
    let mut builder = MicrosoftAzureBuilder::new();
    let names = std::env::vars_os().filter_map(|(name, _)| name.into_string().ok());
    for name in names.filter(|name| name.starts_with("AZURE_") || name == "IDENTITY_ENDPOINT") {
        if let (Ok(key), Some(value)) = (name.to_ascii_lowercase().parse(), variable(&name)) {
            builder = builder.with_config(key, value);
        }
    }
    for (name, key) in [("AZURE_STORAGE_ACCOUNT", Key::AccountName), ("AZURE_STORAGE_KEY", Key::AccessKey)] {
        builder = variable(name).into_iter().fold(builder, |builder, value| builder.with_config(key, value));
    }
    let Some(text) = variable("AZURE_STORAGE_CONNECTION_STRING") else { return Ok(builder) };
    let fields: Vec<_> = text.split(';').filter_map(|field| field.split_once('=')).collect();
    let field = |name: &str| {
        fields.iter().find(|field| field.0.trim().eq_ignore_ascii_case(name)).map(|field| field.1.trim())
    };
    let made = field("AccountName").map(|name| {
        let suffix = field("EndpointSuffix").unwrap_or("core.windows.net");
        format!("{}://{name}.blob.{suffix}", field("DefaultEndpointsProtocol").unwrap_or("https"))
    });
    let url = field("BlobEndpoint").or(made.as_deref());
    let url = url.ok_or_else(|| {
        unusable("AZURE_STORAGE_CONNECTION_STRING has neither AccountName nor BlobEndpoint")
    })?;
    // A shared access signature needs no account's name.
    let mut builder =
        builder.with_endpoint(url.into()).with_account(field("AccountName").unwrap_or("unnamed"));
    for (name, key) in [("AccountKey", Key::AccessKey), ("SharedAccessSignature", Key::SasKey)] {
        builder = field(name).into_iter().fold(builder, |builder, value| builder.with_config(key, value));
    }
    Ok(builder)
}

impl Account {
    pub fn from_environment(container: &str, connection: &Connection) -> Result<Self> {
        let builder = settings()?.with_use_emulator(false);
        let name = builder.get_config_value(&Key::AccountName);
        let name =
            name.ok_or_else(|| unusable("set AZURE_STORAGE_ACCOUNT or AZURE_STORAGE_CONNECTION_STRING"))?;
        if !name.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
            return Err(unusable("the name of a storage account has only letters and digits"));
        }
        let url = builder
            .get_config_value(&Key::Endpoint)
            .unwrap_or_else(|| format!("https://{name}.blob.core.windows.net"));
        let endpoint = endpoint("Azure's endpoint", &url)?;
        let store = builder
            .with_container_name(container)
            .with_http_connector(ForTokens(Client::new(connection, 1)?))
            .with_retry(RetryConfig { max_retries: 0, ..RetryConfig::default() })
            .build()
            .map_err(unusable)?;
        Ok(Self { name, endpoint, credentials: (!connection.anonymous).then(|| store.credentials().clone()) })
    }

    pub async fn sign(
        &self,
        request: http::Request<Bytes>,
    ) -> std::result::Result<http::Request<Bytes>, Fault> {
        let (head, body) = request.into_parts();
        let mut request = HttpRequest::from_parts(head, HttpRequestBody::empty());
        let Some(credentials) = &self.credentials else {
            request.headers_mut().insert("x-ms-version", http::HeaderValue::from_static(API_VERSION));
            return Ok(request.map(|_| body));
        };
        let credential = credentials.get_credential().await.map_err(|error| {
            let cause = printable(&error.to_string());
            Fault::Connect(format!(
                "no key or SAS token is set, and no other credentials could be had: {cause}"
            ))
        })?;
        // The signer would panic on it.
        if matches!(&*credential, AzureCredential::BearerToken(token) if http::HeaderValue::from_str(token).is_err())
        {
            return Err(Fault::Fatal(unusable("the token holds characters that no token has")));
        }
        AzureAuthorizer::new(&credential, &self.name)
            .try_authorize(&mut request)
            .map_err(|error| Fault::Fatal(unusable(error)))?;
        Ok(request.map(|_| body))
    }
}

/// Lets `object_store` fetch tokens with our client.
#[derive(Clone, Debug)]
struct ForTokens(Client);

impl HttpConnector for ForTokens {
    fn connect(&self, _: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(self.clone()))
    }
}

#[async_trait]
impl HttpService for ForTokens {
    async fn call(&self, request: HttpRequest) -> std::result::Result<HttpResponse, HttpError> {
        let failed = |cause: String| HttpError::new(HttpErrorKind::Unknown, std::io::Error::other(cause));
        let (head, body) = request.into_parts();
        let request = http::Request::from_parts(head, body.collect().await?.to_bytes());
        let (head, body) = self.0.send(request).await.map_err(failed)?.into_parts();
        let body = body.collect().await.map_err(|error| failed(root_cause(&*error)))?;
        Ok(HttpResponse::from_parts(head, body.to_bytes().into()))
    }
}
