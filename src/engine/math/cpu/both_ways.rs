//! Attention without a mask, which is two plain products for each head.

use candle_core::{IndexOp, Tensor};
use rayon::prelude::*;

use super::vectors::softmax;
use super::{matrix, with_values};
use crate::engine::base::error::Result;
use crate::engine::math::{AttentionSettings, Qkv};

pub fn attend(
    inputs: Qkv<&Tensor>,
    settings: AttentionSettings,
    sequences: usize,
) -> Result<Tensor> {
    let (rows, width) = inputs.queries.dims2()?;
    let positions = rows / sequences;
    let heads = width / settings.head_dim;
    let key_heads = inputs.keys.dim(1)? / settings.head_dim;
    // A slot is one head of one sequence.
    let part = |all: &Tensor, count: usize, slot: usize| {
        let slots = all.reshape((positions, sequences * count, ()))?;
        slots.i((.., slot / (heads / count)))?.contiguous()
    };
    let of_slot = |slot: usize| -> Result<Tensor> {
        let queries = part(inputs.queries, heads, slot)?.affine(settings.scale.into(), 0.0)?;
        let scores = queries.matmul(&part(inputs.keys, key_heads, slot)?.t()?)?;
        let mut weights = with_values([&scores], |[scores]| scores.to_vec())?;
        weights.chunks_mut(positions).for_each(|row| softmax(row, f32::NEG_INFINITY));
        Ok(matrix(weights, positions)?.matmul(&part(inputs.values, key_heads, slot)?)?)
    };
    let outputs =
        (0..sequences * heads).into_par_iter().map(of_slot).collect::<Result<Vec<_>>>()?;
    Ok(Tensor::cat(&outputs, 1)?.contiguous()?.reshape((rows, ()))?)
}
