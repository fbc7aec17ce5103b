//! What planning has to tell the user.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;
use serde_json::Value;
use utoipa::ToSchema;

use crate::engine::base::Warning;
use crate::engine::base::error::{Error, Fault, Result};
use crate::engine::options::{Card, Runtime};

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
    pub blockers: Vec<Blocker>,
    /// Holds the first reason why each runtime would not load the result correctly.
    pub unsupported: BTreeMap<Runtime, String>,
    /// These cards cannot run the result in a runtime that loads it on others.
    pub unsupported_cards: BTreeMap<Runtime, BTreeSet<Card>>,
    /// Holds the releases that parts of the result need. A plan names the latest.
    pub needed_versions: Vec<(Runtime, &'static str)>,
    /// A compressed-tensors result has this in its `config.json`.
    pub quantization_config: Option<Value>,
    /// A compressed-tensors result can be split among these numbers of GPUs.
    pub tensor_parallel_sizes: Option<Vec<u64>>,
}

impl Findings {
    pub fn warn(&mut self, code: &str, message: impl Into<String>) {
        self.warnings.push(Warning::new(code, message));
    }

    /// Adds a warning only if `tensors` is not empty.
    pub fn warn_of(&mut self, code: &str, message: impl Into<String>, tensors: Vec<String>) {
        if !tensors.is_empty() {
            self.warnings.push(Warning::about(code, message, tensors));
        }
    }

    pub fn mark_unsupported(&mut self, runtime: Runtime, reason: &str) {
        self.unsupported.entry(runtime).or_insert_with(|| reason.to_owned());
    }

    pub fn mark_all_unsupported(&mut self, runtimes: &[Runtime], reason: &str) {
        runtimes.iter().for_each(|&runtime| self.mark_unsupported(runtime, reason));
    }

    /// Adds the runtimes and the cards that another plan's result does not suit.
    pub fn add_unsupported(&mut self, other: Self) {
        for (runtime, reason) in other.unsupported {
            self.unsupported.entry(runtime).or_insert(reason);
        }
        for (runtime, cards) in other.unsupported_cards {
            self.unsupported_cards.entry(runtime).or_default().extend(cards);
        }
    }

    /// Raises the version that the plan names for a runtime, unless that is later already.
    pub fn require_version(&mut self, runtime: Runtime, version: &'static str) {
        self.needed_versions.push((runtime, version));
    }

    pub fn block(&mut self, code: Fault, message: impl Into<String>) {
        self.block_for(code, message.into(), Vec::new());
    }

    pub fn block_for(&mut self, code: Fault, message: String, tensors: Vec<String>) {
        self.blockers.push(Blocker { code, message, tensors });
    }

    pub fn is_blocked(&self) -> bool {
        !self.blockers.is_empty()
    }

    /// Turns a fault of the user's into a blocker.
    pub fn unless_blocked<T>(&mut self, result: Result<T>) -> Result<Option<T>> {
        let Err(Error::Input { fault, message }) = result else { return result.map(Some) };
        if self.blockers.iter().all(|known| known.message != message) {
            self.block(fault, message);
        }
        Ok(None)
    }
}
