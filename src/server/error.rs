//! The service's errors. `api::problem` gives each its HTTP status.
//!
//! A [`Refusal`], like the engine's `Fault`, is an answer to the user. Anything else is logged.

use std::io;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::engine::base::error::Error as EngineError;
use crate::engine::base::names::{excerpt, named_enum};
use crate::transfer::error::Error as TransferError;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{message}")]
    Refused { refusal: Refusal, message: String },
    #[error(transparent)]
    Engine(#[from] EngineError),
    #[error("the database failed: {0}")]
    Database(#[from] sqlx::Error),
    #[error("a stored record cannot be read: {0}")]
    Record(#[from] serde_json::Error),
    #[error("a task stopped unexpectedly: {0}")]
    Task(#[from] tokio::task::JoinError),
}

named_enum! {
    /// Each reason to turn a request down has a stable error `code` as its name.
    pub enum Refusal {
        InvalidRequest = "invalid_request",
        RequestTimeout = "request_timeout",
        MissingKey = "missing_key",
        InvalidKey = "invalid_key",
        ForeignHost = "foreign_host",
        ForeignOrigin = "foreign_origin",
        NotFound = "not_found",
        MethodNotAllowed = "method_not_allowed",
        UnsupportedMediaType = "unsupported_media_type",
        TooLarge = "too_large",
        RangeNotSatisfiable = "range_not_satisfiable",
        MissingInput = "missing_input",
        InvalidPath = "invalid_path",
        MissingParts = "missing_parts",
        DigestMismatch = "digest_mismatch",
        SourceNotAllowed = "source_not_allowed",
        DestinationNotAllowed = "destination_not_allowed",
        CheckpointOpen = "checkpoint_open",
        CheckpointComplete = "checkpoint_complete",
        CheckpointInUse = "checkpoint_in_use",
        JobNotFinished = "job_not_finished",
        NoResult = "no_result",
        JobFailed = "job_failed",
        LimitsMissed = "limits_missed",
        NotPublished = "not_published",
        NoSuchDevice = "no_such_device",
        WebhookNotAllowed = "webhook_not_allowed",
        IdempotencyKeyReused = "idempotency_key_reused",
        StorageQuota = "storage_quota",
        QueueQuota = "queue_quota",
        DamagedData = "damaged_data",
        DiskFull = "disk_full",
        Overloaded = "overloaded",
        NotReady = "not_ready",
    }
}

impl Refusal {
    pub fn because(self, message: impl Into<String>) -> Error {
        Error::Refused { refusal: self, message: message.into() }
    }
}

pub fn not_found(kind: &str, id: &str) -> Error {
    Refusal::NotFound.because(format!("there is no {kind} `{}`", excerpt(id)))
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Self::Engine(error.into())
    }
}

impl From<TransferError> for Error {
    fn from(error: TransferError) -> Self {
        match error {
            TransferError::SourceNotAllowed(why) => Refusal::SourceNotAllowed.because(why),
            TransferError::DestinationNotAllowed(why) => {
                Refusal::DestinationNotAllowed.because(why)
            }
            TransferError::TooLarge(why) => Refusal::TooLarge.because(why),
            TransferError::InvalidPath(why) => Refusal::InvalidPath.because(why),
            TransferError::DigestMismatch(why) => Refusal::DigestMismatch.because(why),
            TransferError::Engine(error) => error.into(),
        }
    }
}

impl From<object_store::Error> for Error {
    fn from(error: object_store::Error) -> Self {
        io::Error::from(error).into()
    }
}

/// Why a job or a comparison failed.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Failure {
    /// A stable name for the cause, such as `non_finite_weights`.
    pub code: String,
    pub detail: String,
}

impl Error {
    /// Returns what the user is told. The cause of an internal error is for the log alone.
    pub fn failure(&self) -> Failure {
        let (code, detail) = match self {
            Self::Refused { refusal, message } => (refusal.to_string(), message.clone()),
            Self::Engine(EngineError::Input { fault, message }) => {
                (fault.to_string(), message.clone())
            }
            Self::Engine(error @ EngineError::Device(_)) => {
                ("device_error".into(), error.to_string())
            }
            Self::Engine(EngineError::Cancelled) => {
                (Refusal::NotReady.to_string(), "the server is stopping; try again".into())
            }
            _ if self.is_disk_full() => {
                let detail = "the server's disk is full; nothing stored was lost. Delete old jobs or checkpoints, and try again";
                (Refusal::DiskFull.to_string(), detail.into())
            }
            _ if self.is_unavailable() => {
                let detail = "the server's database or store is not answering; try again";
                (Refusal::NotReady.to_string(), detail.into())
            }
            _ => (
                "internal_error".into(),
                "an internal error occurred; the server's log has the cause".into(),
            ),
        };
        Failure { code, detail }
    }

    /// Returns whether the same work may succeed later.
    pub fn is_unavailable(&self) -> bool {
        // These are PostgreSQL's error classes for connections, transaction state, rollback, resources and
        // operators.
        const TRANSIENT: [&str; 5] = ["08", "25", "40", "53", "57"];
        match self {
            Self::Database(sqlx::Error::Database(error)) => error.code().is_some_and(|code| {
                code.len() == 5 && TRANSIENT.iter().any(|class| code.starts_with(class))
            }),
            Self::Database(error) => matches!(
                error,
                sqlx::Error::Io(_)
                    | sqlx::Error::Tls(_)
                    | sqlx::Error::PoolTimedOut
                    | sqlx::Error::PoolClosed
            ),
            Self::Engine(EngineError::Io(error)) => error.kind() == io::ErrorKind::HostUnreachable,
            Self::Refused { refusal, .. } => *refusal == Refusal::NotReady,
            _ => false,
        }
    }

    pub fn is_disk_full(&self) -> bool {
        const SQLITE_FULL: &str = "13";
        match self {
            Self::Database(sqlx::Error::Database(error)) => {
                error.code().as_deref() == Some(SQLITE_FULL)
            }
            Self::Engine(EngineError::Io(error)) => {
                let mut causes =
                    std::iter::successors(Some(error as &dyn std::error::Error), |error| {
                        error.source()
                    });
                causes.any(|cause| {
                    let kind = cause.downcast_ref::<io::Error>().map(io::Error::kind);
                    matches!(kind, Some(io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded))
                })
            }
            _ => false,
        }
    }
}
