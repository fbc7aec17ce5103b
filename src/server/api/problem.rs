//! Errors as RFC 9457 problems.

use std::any::Any;
use std::io;

use axum::Json;
use axum::http::{Method, StatusCode, Uri, header};
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use utoipa::ToSchema;

use crate::engine::base::error::Error as EngineError;
use crate::engine::base::names::excerpt;
use crate::server::error::{Error, Failure, Refusal};

pub const MEDIA_TYPE: &str = "application/problem+json";

/// An error, in the form of RFC 9457.
#[derive(Serialize, ToSchema)]
#[schema(examples(json!({"type": "about:blank", "title": "Unprocessable Entity", "status": 422, "code": "invalid_option",
    "detail": "`scheme`: unknown value `itn8`; did you mean `int8`?"})))]
pub struct Problem {
    /// Always `about:blank`; `code` tells problems apart.
    #[serde(rename = "type")]
    kind: &'static str,
    title: &'static str,
    status: u16,
    /// A stable name for the cause, such as `truncated_file`.
    code: String,
    /// What was found, in which file, tensor or option, and what to do.
    detail: String,
}

fn status_of(error: &Error) -> StatusCode {
    match error {
        Error::Refused { refusal, .. } => match refusal {
            Refusal::InvalidRequest => StatusCode::BAD_REQUEST,
            Refusal::MissingKey | Refusal::InvalidKey => StatusCode::UNAUTHORIZED,
            Refusal::ForeignHost | Refusal::ForeignOrigin => StatusCode::FORBIDDEN,
            Refusal::NotFound => StatusCode::NOT_FOUND,
            Refusal::MethodNotAllowed => StatusCode::METHOD_NOT_ALLOWED,
            Refusal::RequestTimeout => StatusCode::REQUEST_TIMEOUT,
            Refusal::CheckpointInUse
            | Refusal::CheckpointOpen
            | Refusal::CheckpointComplete
            | Refusal::JobNotFinished
            | Refusal::NoResult => StatusCode::CONFLICT,
            Refusal::DamagedData => StatusCode::GONE,
            Refusal::TooLarge | Refusal::StorageQuota => StatusCode::PAYLOAD_TOO_LARGE,
            Refusal::QueueQuota => StatusCode::TOO_MANY_REQUESTS,
            Refusal::UnsupportedMediaType => StatusCode::UNSUPPORTED_MEDIA_TYPE,
            Refusal::RangeNotSatisfiable => StatusCode::RANGE_NOT_SATISFIABLE,
            Refusal::MissingParts
            | Refusal::DigestMismatch
            | Refusal::SourceNotAllowed
            | Refusal::DestinationNotAllowed
            | Refusal::NotPublished
            | Refusal::WebhookNotAllowed
            | Refusal::NoSuchDevice
            | Refusal::IdempotencyKeyReused
            | Refusal::MissingInput
            | Refusal::InvalidPath
            | Refusal::JobFailed
            | Refusal::LimitsMissed => StatusCode::UNPROCESSABLE_ENTITY,
            Refusal::NotReady | Refusal::Overloaded => StatusCode::SERVICE_UNAVAILABLE,
            Refusal::DiskFull => StatusCode::INSUFFICIENT_STORAGE,
        },
        Error::Engine(EngineError::Input { .. }) => StatusCode::UNPROCESSABLE_ENTITY,
        Error::Engine(EngineError::Cancelled) => StatusCode::SERVICE_UNAVAILABLE,
        _ if error.is_disk_full() => StatusCode::INSUFFICIENT_STORAGE,
        _ if error.is_unavailable() => StatusCode::SERVICE_UNAVAILABLE,
        _ => StatusCode::INTERNAL_SERVER_ERROR,
    }
}

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        let error = match self {
            Self::Engine(EngineError::Io(error)) if error.kind() == io::ErrorKind::NotFound => {
                tracing::warn!(%error, "a stored file is gone");
                Refusal::NotFound.because("the files were deleted while they were being read")
            }
            other => other,
        };
        let (status, Failure { code, detail }) = (status_of(&error), error.failure());
        if matches!(error, Self::Refused { refusal: Refusal::Overloaded, .. }) {
            tracing::warn!(%error, "the request was turned away");
        } else if status.is_server_error() {
            tracing::error!(%error, "the request failed");
        }
        let title = status.canonical_reason().unwrap_or_default();
        let problem = Problem { kind: "about:blank", title, status: status.as_u16(), code, detail };
        let advice = match status.as_u16() {
            401 => Some([(header::WWW_AUTHENTICATE, "Bearer")]),
            429 | 503 => Some([(header::RETRY_AFTER, "5")]),
            _ => None,
        };
        (status, advice, [(header::CONTENT_TYPE, MEDIA_TYPE)], Json(problem)).into_response()
    }
}

pub async fn no_such_route(uri: Uri) -> Error {
    Refusal::NotFound
        .because(format!("there is no route {}; /docs lists them", excerpt(uri.path())))
}

pub async fn no_such_method(method: Method, uri: Uri) -> Error {
    Refusal::MethodNotAllowed.because(format!(
        "{} does not take {}",
        excerpt(uri.path()),
        excerpt(method.as_str())
    ))
}

pub fn panicked(_: Box<dyn Any + Send>) -> Response {
    Error::from(io::Error::other("a handler panicked")).into_response()
}
