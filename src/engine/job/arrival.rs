//! Orders the work on an input that is still being uploaded.
//!
//! A read waits for its bytes in any case. But a lane or a writer that waits is lost to the files whose
//! bytes are there, so work is handed out only once it can begin.

use std::sync::Mutex;
use std::time::Duration;

use super::work::Work;
use crate::engine::base::error::Result;
use crate::engine::base::{Progress, lock};
use crate::engine::recipe::OutputFile;
use crate::engine::tensor::Tensor;

const POLL_INTERVAL: Duration = Duration::from_millis(2);

pub fn wait_for(tensor: &Tensor, progress: &Progress) -> Result<()> {
    while !tensor.has_arrived() {
        progress.check()?;
        std::thread::sleep(POLL_INTERVAL);
    }
    Ok(())
}

/// This holds the files that no writer has taken yet.
pub struct FileQueue<'a> {
    work: Work<'a>,
    in_turn: Mutex<Vec<&'a OutputFile>>,
}

impl<'a> FileQueue<'a> {
    pub fn new(work: Work<'a>, in_turn: Vec<&'a OutputFile>) -> Self {
        Self { work, in_turn: Mutex::new(in_turn) }
    }

    /// Waits for a file whose first tensor has arrived. A cancelled run gets any, which then fails.
    pub fn take(&self) -> Option<&'a OutputFile> {
        let Work { plan, progress, .. } = self.work;
        let can_begin = |file: &&OutputFile| {
            let first = plan.tensors[file.tensors.clone()].first();
            first.is_none_or(|planned| planned.tensor.has_arrived()) || progress.check().is_err()
        };
        // The lock is held while waiting, so that only one writer polls.
        let mut in_turn = lock(&self.in_turn);
        while !in_turn.is_empty() {
            match in_turn.iter().position(can_begin) {
                Some(index) => return Some(in_turn.remove(index)),
                None => std::thread::sleep(POLL_INTERVAL),
            }
        }
        None
    }
}
