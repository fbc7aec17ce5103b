//! What users are told of a job that still runs.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

pub const MAX_NAMED_TENSORS: usize = 100;

/// Something to know about a result.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Warning {
    pub code: String,
    pub message: String,
    /// Up to 100 of the tensors concerned.
    pub tensors: Vec<String>,
}

impl Warning {
    pub fn new(code: &str, message: impl Into<String>) -> Self {
        Self::about(code, message, Vec::new())
    }

    pub fn about(code: &str, message: impl Into<String>, mut tensors: Vec<String>) -> Self {
        tensors.truncate(MAX_NAMED_TENSORS);
        Self { code: code.to_owned(), message: message.into(), tensors }
    }
}
