//! Attention and recurrences.

use std::ops::Range;

use super::algebra::{Operand, Product};
use super::buffers::{CudaMatrix, Element};
use super::launch::{Argument, Kernel, launch};
use super::{CudaMath, WARP};
use crate::engine::base::error::{Error, Result};
use crate::engine::kernels::cuda::THREADS;
use crate::engine::math::{Attention, MAX_POSITIONS, Qkv, Window};

/// Of attention, at once. Fewer positions waste less on the scores that the mask hides.
const MAX_SCORES: usize = 1 << 24;
const MAX_QUERY_POSITIONS: usize = 512;
/// Entries of a recurrence's state that one thread keeps in registers.
pub const SCAN_HELD: usize = 16;

/// One call of attention.
pub struct Attending<'a> {
    inputs: Qkv<&'a CudaMatrix>,
    sinks: Option<&'a CudaMatrix>,
    at: Window,
    heads: usize,
    key_heads: usize,
    head_dim: usize,
    value_dim: usize,
    window: usize,
    scale: f32,
}

impl<'a> Attending<'a> {
    pub fn new(
        inputs: Qkv<&'a CudaMatrix>,
        sinks: Option<&'a CudaMatrix>,
        Attention { head_dim, scale, sliding_window }: Attention,
        at: Window,
    ) -> Self {
        let Qkv { queries, keys, values } = inputs;
        let heads = queries.cols / head_dim;
        let key_heads = keys.cols / head_dim;
        let value_dim = values.cols / key_heads;
        let positions = at.first_position + queries.rows / at.sequences;
        assert!(positions <= MAX_POSITIONS && positions * at.sequences <= keys.rows);
        assert!(queries.rows.is_multiple_of(at.sequences));
        assert!(keys.rows == values.rows && heads.is_multiple_of(key_heads));
        assert!(head_dim.is_multiple_of(2) && value_dim.is_multiple_of(2));
        assert!(sinks.is_none_or(|sinks| sinks.len() == heads));
        let window = positions.min(sliding_window.unwrap_or(positions));
        Self { inputs, sinks, at, heads, key_heads, head_dim, value_dim, window, scale }
    }

    pub fn run(&self, math: &CudaMath) -> Result<CudaMatrix> {
        let Self { sinks, heads, key_heads, head_dim, value_dim, window, scale, .. } = *self;
        let Qkv { queries, keys, values } = self.inputs;
        let Window { sequences, first_position } = self.at;
        let output = math.blank(queries.rows, heads * value_dim)?;
        let count = queries.rows / sequences;
        if count == 1 {
            let shared_bytes = window * size_of::<f32>();
            launch!(
                math, Kernel { name: "attend_once", threads: sequences * heads * THREADS, shared_bytes };
                queries, keys, values, sinks, output,
                sequences, first_position + 1 - window, heads, key_heads, head_dim, value_dim, window, scale,
            )?;
            return Ok(output);
        }
        let fitting = MAX_SCORES / (sequences * key_heads * (first_position + count));
        let step = fitting.clamp(1, MAX_QUERY_POSITIONS);
        for first in (0..count).step_by(step) {
            self.by_products(math, first..count.min(first + step), &output)?;
        }
        Ok(output)
    }

    /// For some of the queries' positions. Each product serves every key head of every sequence,
    /// with one of the query heads that share it.
    fn by_products(
        &self,
        math: &CudaMath,
        part: Range<usize>,
        output: &'a CudaMatrix,
    ) -> Result<()> {
        let Self { sinks, key_heads, head_dim, value_dim, window, scale, .. } = *self;
        let Window { sequences, first_position } = self.at;
        let first_key = (first_position + part.start + 1).saturating_sub(window);
        let seen = first_position + part.end - first_key;
        let lead = seen - part.len();
        let batch = sequences * key_heads;
        let sharing = self.heads / key_heads;
        // A row for each position from `first` on.
        let heads = |matrix: &'a CudaMatrix, first: usize, within: usize| {
            Operand::new(matrix.buffer(), Element::F32, sequences * matrix.cols)
                .starting_at(first * sequences * matrix.cols + within)
                .spaced(matrix.cols / key_heads)
        };
        // Tensor cores want their rows aligned.
        let scores = math.blank(batch * part.len(), seen.next_multiple_of(4))?;
        let each_scores = Operand::of(&scores).spaced(part.len() * scores.cols);
        for member in 0..sharing {
            math.algebra.multiply(Product {
                left: heads(self.inputs.queries, part.start, member * head_dim),
                right: heads(self.inputs.keys, first_key, 0).transposed(),
                output: each_scores,
                sizes: [part.len(), head_dim, seen],
                batch,
                adds: false,
            })?;
            launch!(
                math, Kernel::new("causal_softmax", scores.rows * WARP);
                scores, scores.cols, part.len(), lead, window, scale, sinks, key_heads, sharing, member,
            )?;
            math.algebra.multiply(Product {
                left: each_scores,
                right: heads(self.inputs.values, first_key, 0),
                output: heads(output, part.start, member * value_dim),
                sizes: [part.len(), seen, value_dim],
                batch,
                adds: false,
            })?;
        }
        Ok(())
    }
}

pub fn scan(
    math: &CudaMath,
    Qkv { queries, keys, values }: Qkv<&CudaMatrix>,
    decays: &CudaMatrix,
    rates: Option<&CudaMatrix>,
    state: &mut CudaMatrix,
) -> Result<CudaMatrix> {
    let value_dim = values.cols / decays.cols;
    let key_dim = state.cols / values.cols;
    let sharing = decays.cols * key_dim / keys.cols;
    assert!(queries.len() == keys.len() && keys.len() * sharing == decays.len() * key_dim);
    assert!(values.len() == decays.len() * value_dim && values.rows.is_multiple_of(state.rows));
    assert!(rates.is_none_or(|rates| rates.len() == decays.len()));
    let team = key_dim.div_ceil(SCAN_HELD).next_power_of_two();
    if team > WARP {
        return Err(Error::Device(format!(
            "a GPU runs recurrences whose state has at most {} keys, and this model's has {key_dim}; ask for device=cpu",
            WARP * SCAN_HELD
        )));
    }
    let output = math.blank(values.rows, values.cols)?;
    launch!(
        math, Kernel::new("scan", state.rows * values.cols * team);
        queries, keys, values, decays, rates, state.buffer_mut(), output,
        decays.len(), sharing, key_dim, value_dim, team,
    )?;
    Ok(output)
}
