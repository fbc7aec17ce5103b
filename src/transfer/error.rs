//! Why a transfer is refused, or fails.

use std::io;

use crate::engine::base::error::Error as EngineError;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    SourceNotAllowed(String),
    #[error("{0}")]
    DestinationNotAllowed(String),
    #[error("{0}")]
    TooLarge(String),
    #[error("{0}")]
    InvalidPath(String),
    #[error("{0}")]
    DigestMismatch(String),
    #[error(transparent)]
    Engine(#[from] EngineError),
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Self::Engine(error.into())
    }
}
