//! What a plan has to know of the device that will run it.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Processor {
    Cpu { threads: usize },
    Gpu,
}

#[derive(Clone, Copy)]
pub struct Hardware {
    pub processor: Processor,
    /// The memory that is free for running a model.
    pub free_bytes: u64,
    /// Whether the files are at hand and the job is about to run, so that the plan may read weights.
    pub reads_weights: bool,
}

impl Processor {
    pub fn this_cpu() -> Self {
        Self::Cpu { threads: std::thread::available_parallelism().map_or(1, usize::from) }
    }

    pub fn describe(self) -> String {
        match self {
            Self::Cpu { threads } => format!("{threads} CPU threads"),
            Self::Gpu => "a GPU".to_owned(),
        }
    }
}

impl Hardware {
    /// Assumes unlimited memory, for a plan that is made before a worker has taken the job.
    pub fn any(processor: Processor) -> Self {
        Self { processor, free_bytes: u64::MAX, reads_weights: false }
    }
}

impl Default for Hardware {
    fn default() -> Self {
        Self::any(Processor::this_cpu())
    }
}
