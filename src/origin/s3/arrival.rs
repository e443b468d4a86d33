//! Counts the bytes of a reply as progress, where the SDK reads the whole body before it returns.
//!
//! A listing can be of any length, and a copy or a completed upload is kept alive with spaces.

use aws_sdk_s3::config::interceptors::BeforeDeserializationInterceptorContextMut;
use aws_sdk_s3::config::{ConfigBag, Intercept, RuntimeComponents};
use aws_sdk_s3::error::BoxError;
use aws_sdk_s3::primitives::SdkBody;
use http_body_util::BodyExt;

use crate::origin::policy::Progress;

tokio::task_local! {
    /// All calls share one client, so its interceptor learns here whose reply it sees.
    static PROGRESS: Option<Progress>;
}

/// Runs `request`, and touches `progress` whenever bytes of a reply to it arrive.
pub fn noting<F: Future>(progress: Option<Progress>, request: F) -> impl Future<Output = F::Output> {
    PROGRESS.scope(progress, request)
}

#[derive(Debug)]
pub struct Arrivals;

impl Intercept for Arrivals {
    fn name(&self) -> &'static str {
        "Arrivals"
    }

    fn modify_before_deserialization(
        &self,
        context: &mut BeforeDeserializationInterceptorContextMut<'_>,
        _: &RuntimeComponents,
        _: &mut ConfigBag,
    ) -> Result<(), BoxError> {
        if let Ok(Some(progress)) = PROGRESS.try_with(Option::clone) {
            progress.touch();
            let response = context.response_mut();
            let body = response.take_body().map_frame(move |frame| {
                progress.touch();
                frame
            });
            *response.body_mut() = SdkBody::from_body_1_x(body);
        }
        Ok(())
    }
}
