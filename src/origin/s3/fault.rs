//! What went wrong with one try, and what could cure it.

use std::error::Error;

use aws_runtime::retries::classifiers::{THROTTLING_ERRORS, TRANSIENT_ERRORS};
use aws_sdk_s3::config::http::HttpResponse;
use aws_sdk_s3::error::{ErrorMetadata, ProvideErrorMetadata, SdkError};
use aws_sdk_s3::operation::create_session::CreateSessionError;

use aws_smithy_xml::decode::{Document, try_data};

use super::region::is_region;
use crate::origin::StoreError;
use crate::origin::error::ARCHIVED;
use crate::origin::policy::{self, Cure};
use crate::origin::wire::{Failure, Response, printable, root_cause};

pub type Fault = policy::Fault<Answer>;

#[derive(Debug, Default)]
pub struct Answer {
    pub status: u16,
    pub code: String,
    pub message: String,
    /// Where the store says the bucket is.
    pub region: Option<String>,
    /// Whether it answers the CreateSession that the SDK sends ahead of a request to a directory bucket.
    pub is_to_session: bool,
}

impl Answer {
    fn read<'a>(
        status: u16,
        header: impl Fn(&'static str) -> Option<&'a str>,
        body: &'a [u8],
        error: &impl ProvideErrorMetadata,
    ) -> Self {
        let body = str::from_utf8(body).ok();
        let region = header("x-amz-bucket-region")
            .or_else(|| Some(body?.split_once("<Region>")?.1.split_once("</Region>")?.0))
            .filter(|name| is_region(name));
        Self {
            status,
            // An answer to HEAD has no body to hold the code.
            code: printable(header("x-minio-error-code").or(error.code()).unwrap_or_default()),
            message: printable(error.message().unwrap_or_default()),
            region: region.map(str::to_owned),
            is_to_session: false,
        }
    }

    /// For a response that the SDK has not seen. It must have kept the headers that `read` looks at.
    pub fn parse(response: &Response, body: &[u8]) -> Self {
        let mut error = ErrorMetadata::builder();
        if let Ok(mut document) = Document::try_from(body)
            && let Ok(mut root) = document.root_element()
        {
            while let Some(mut tag) = root.next_tag() {
                error = match (tag.start_el().local().to_owned().as_str(), try_data(&mut tag)) {
                    ("Code", Ok(code)) => error.code(code),
                    ("Message", Ok(message)) => error.message(message),
                    _ => error,
                };
            }
        }
        Self::read(response.status, |name| response.header(name), body, &error.build())
    }

    fn is_throttle(&self) -> bool {
        // S3 passes on the codes of KMS with this prefix.
        let code = self.code.strip_prefix("KMS.").unwrap_or(&self.code);
        matches!(self.status, 429 | 503) || THROTTLING_ERRORS.contains(&code)
    }

    pub fn is_transient(&self) -> bool {
        // 507 is a full store, and 501 and 505 are missing features.
        self.is_throttle()
            || matches!(self.status, 408 | 499 | 500 | 502 | 504 | 520..=530)
            || TRANSIENT_ERRORS.contains(&self.code.as_str())
            || matches!(
                self.code.as_str(),
                "InternalError" | "IncompleteBody" | "OperationAborted" | "ConditionalRequestConflict"
            )
    }

    /// The body changed on its way, or while it was being read.
    fn is_damaged_body(&self) -> bool {
        matches!(self.code.as_str(), "BadDigest" | "XAmzContentChecksumMismatch")
    }

    fn is_expiry(&self) -> bool {
        matches!(self.code.as_str(), "ExpiredToken" | "ExpiredTokenException" | "TokenRefreshRequired")
    }

    pub fn is_denial(&self) -> bool {
        // These two can come with a 403, though the credentials are good.
        if self.code == ARCHIVED || self.is_throttle() {
            return false;
        }
        matches!(self.status, 401 | 403) || self.is_expiry() || self.code.starts_with("InvalidToken")
    }

    /// The region to sign for, if this answer says that ours is wrong.
    pub fn other_region(&self, ours: &str) -> Option<&str> {
        self.region.as_deref().filter(|region| *region != ours && matches!(self.status, 301 | 307 | 400))
    }
}

impl policy::Answer for Answer {
    fn cure(&self) -> Cure {
        match () {
            () if self.is_throttle() => Cure::FewerRequests,
            () if self.is_transient() => Cure::Time,
            () if self.is_expiry() => Cure::NewCredentials,
            () if self.is_damaged_body() => Cure::Repeating,
            () => Cure::Nothing,
        }
    }
}

impl std::fmt::Display for Answer {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "HTTP {}", self.status)?;
        if !self.code.is_empty() {
            write!(f, " {}", self.code)?;
        }
        if !self.message.is_empty() {
            write!(f, " ({})", self.message.trim_end_matches('.'))?;
        }
        match (self.code.as_str(), self.status) {
            ("RequestTimeTooSkewed", _) => write!(f, "; set this machine's clock"),
            (ARCHIVED, _) => write!(f, "; the object is archived, so restore it first"),
            ("AccessDenied", _) if self.is_to_session => {
                write!(f, "; a directory bucket needs s3express:CreateSession")
            }
            ("InvalidStorageClass", _) => write!(f, "; check the option storage_class"),
            ("AuthorizationHeaderMalformed", _) | (_, 300..400) => {
                write!(f, "; check the options region and endpoint")
            }
            _ => Ok(()),
        }
    }
}

impl<E: ProvideErrorMetadata + Error + 'static> From<SdkError<E, HttpResponse>> for Fault {
    fn from(error: SdkError<E, HttpResponse>) -> Self {
        // The SDK reports a failure to get a session as if our own request had not got through.
        let of_session = causes(&error).skip(1).find_map(|cause| cause.downcast_ref());
        match of_session.map(Self::of::<CreateSessionError>) {
            Some(Self::Answer(answer)) => Self::Answer(Answer { is_to_session: true, ..answer }),
            Some(fault) => fault,
            None => Self::of(&error),
        }
    }
}

impl From<Failure> for Fault {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Connect(cause) => Self::Connect(cause),
            Failure::Broken(cause) => Self::Broken(cause),
            Failure::Untrusted(cause) => Self::untrusted(&cause),
        }
    }
}

impl Fault {
    fn of<E: ProvideErrorMetadata + Error + 'static>(error: &SdkError<E, HttpResponse>) -> Self {
        match error {
            SdkError::ServiceError(service) => {
                let (raw, body) = (service.raw(), service.raw().body().bytes().unwrap_or_default());
                let answer =
                    Answer::read(raw.status().as_u16(), |name| raw.headers().get(name), body, service.err());
                if answer.status < 300 && answer.code.is_empty() {
                    return Self::BadReply(format!("it isn't what S3 sends ({})", root_cause(error)));
                }
                Self::Answer(answer)
            }
            SdkError::ConstructionFailure(_) => Self::config("cannot build a request", error, ""),
            SdkError::DispatchFailure(failure) => {
                let mentions = |text| causes(error).any(|cause| cause.to_string().contains(text));
                if mentions("invalid peer certificate") {
                    Self::untrusted(&root_cause(error))
                } else if mentions("endpoint") && !failure.is_io() && !failure.is_timeout() {
                    Self::config("cannot address the bucket", error, "; check its name, region and endpoint")
                } else if mentions("(Connect)") {
                    Self::Connect(root_cause(error))
                } else {
                    Self::Broken(root_cause(error))
                }
            }
            _ => Self::Broken(root_cause(error)),
        }
    }

    fn untrusted(cause: &str) -> Self {
        Self::Fatal(StoreError::Config(format!(
            "cannot trust the store: {cause}; name its authority in ca_bundle"
        )))
    }

    fn config(what: &str, error: &(dyn Error + 'static), advice: &str) -> Self {
        Self::Fatal(StoreError::Config(format!("{what}: {}{advice}", root_cause(error))))
    }
}

fn causes<'a>(error: &'a (dyn Error + 'static)) -> impl Iterator<Item = &'a (dyn Error + 'static)> {
    std::iter::successors(Some(error), |&error| error.source())
}
