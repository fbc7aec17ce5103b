//! The memory that each way of running a model needs on its device. Every value there is an F32.

use super::probe::PROBE_TOKENS;
use super::sample::AT_ONCE;
use super::statistics::BATCH_TOKENS;
use super::{LINEARS, Model};

/// Weights of one matrix that are rounded at once.
pub const SLAB_WEIGHTS: usize = 1 << 25;
/// For buffers that do not grow with the model.
const FIXED_BYTES: u64 = 256 << 20;

fn bytes(values: usize) -> u64 {
    4 * values as u64
}

impl Model {
    pub(super) fn layer_bytes(&self) -> u64 {
        bytes(self.hidden * (2 * self.query_width + 2 * self.key_width + 3 * self.intermediate))
    }

    fn head_bytes(&self) -> u64 {
        bytes(self.hidden * self.vocabulary)
    }

    /// What a layer holds while `tokens` pass it.
    fn passing_bytes(&self, tokens: usize) -> u64 {
        let widths =
            5 * self.hidden + 3 * self.query_width + 3 * self.key_width + 3 * self.intermediate;
        FIXED_BYTES + self.layer_bytes() + bytes(tokens * widths)
    }

    pub fn sampling_bytes(&self) -> u64 {
        let cache = 2 * self.layers * AT_ONCE * self.calibration_length() * self.key_width;
        self.passing_bytes(AT_ONCE)
            + 2 * self.head_bytes()
            + bytes(cache + AT_ONCE * self.vocabulary)
    }

    /// What it takes to round the readers of one input.
    pub fn rounding_bytes(&self) -> u64 {
        let widest = self.input_widths().into_iter().max().unwrap_or(0);
        let largest = self.hidden * widest.max(self.vocabulary);
        bytes(2 * widest * widest + 3 * largest.min(SLAB_WEIGHTS))
    }

    /// With one input being rounded meanwhile.
    pub fn survey_bytes(&self, tokens: usize) -> u64 {
        let squares = self.input_widths().map(|width| width * width);
        // A sum of products may need room for two more of its size.
        let hessians = squares.iter().sum::<usize>() + 2 * squares.into_iter().max().unwrap_or(0);
        let step = self.passing_bytes(BATCH_TOKENS).max(FIXED_BYTES + self.head_bytes());
        bytes(tokens * self.hidden + hessians) + step + self.rounding_bytes()
    }

    pub fn probing_bytes(&self) -> u64 {
        let held = PROBE_TOKENS * (self.layers * LINEARS.len() * self.hidden + 2 * self.vocabulary);
        bytes(held)
            + self.passing_bytes(PROBE_TOKENS)
            + self.layer_bytes().max(2 * self.head_bytes())
    }

    pub fn evaluation_bytes(&self, tokens: usize) -> u64 {
        let heads = FIXED_BYTES + 2 * (self.head_bytes() + bytes(self.positions * self.vocabulary));
        2 * bytes(tokens * self.hidden) + heads.max(self.passing_bytes(self.positions))
    }
}
