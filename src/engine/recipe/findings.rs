//! What planning has to tell the user.

use std::collections::BTreeMap;

use serde::Serialize;
use utoipa::ToSchema;

use crate::engine::base::Warning;
use crate::engine::base::error::{Error, Fault, Result};
use crate::engine::options::Runtime;

/// Something that would make the service refuse the job.
#[derive(Clone, Debug, Serialize, ToSchema)]
pub struct Blocker {
    #[schema(value_type = String)]
    pub code: Fault,
    pub message: String,
    pub tensors: Vec<String>,
}

#[derive(Clone, Default)]
pub struct Findings {
    pub warnings: Vec<Warning>,
    /// Everything that stands in the job's way.
    pub blockers: Vec<Blocker>,
    /// The first reason why each runtime would not load the result right.
    pub objections: BTreeMap<Runtime, String>,
    /// For compressed-tensors, the numbers of GPUs that the result can be split among.
    pub tensor_parallel_sizes: Option<Vec<u64>>,
}

impl Findings {
    pub fn warn(&mut self, code: &str, message: impl Into<String>) {
        self.warnings.push(Warning::new(code, message, Vec::new()));
    }

    /// Says nothing if there are no such tensors.
    pub fn warn_of(&mut self, code: &str, message: impl Into<String>, tensors: Vec<String>) {
        if !tensors.is_empty() {
            self.warnings.push(Warning::new(code, message, tensors));
        }
    }

    pub fn object(&mut self, runtimes: &[Runtime], reason: &str) {
        for &runtime in runtimes {
            self.objections.entry(runtime).or_insert_with(|| reason.to_owned());
        }
    }

    pub fn block(&mut self, code: Fault, message: String, tensors: Vec<String>) {
        self.blockers.push(Blocker { code, message, tensors });
    }

    pub fn is_blocked(&self) -> bool {
        !self.blockers.is_empty()
    }

    /// Turns a fault of the user's into a blocker.
    pub fn unless_blocked<T>(&mut self, result: Result<T>) -> Result<Option<T>> {
        let Err(Error::Input { fault, message }) = result else { return result.map(Some) };
        if self.blockers.iter().all(|known| known.message != message) {
            self.block(fault, message, Vec::new());
        }
        Ok(None)
    }
}
