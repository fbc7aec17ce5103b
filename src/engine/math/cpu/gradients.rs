//! The backward pass's own operations, on the CPU.

use candle_core::Tensor;
use rayon::prelude::*;

use super::products::{CpuWeights, Lines, by_segment};
use super::vectors::{dot, softmax};
use super::{CpuMath, change_rows, matrix, with_attention, with_values, with_values_mut};
use crate::engine::base::error::Result;
use crate::engine::math::{
    AdamStep, AttentionSettings, Binary, Gradients, Math, Qkv, Runs, ScoreTerms, Segment,
    TUNING_STATE, Unary, Window,
};

#[inline(always)]
fn multiply_by_derivative(slopes: &mut [f32], values: &[f32], function: Unary) {
    slopes.iter_mut().zip(values).for_each(|(slope, &value)| *slope *= function.derivative(value));
}

impl Gradients for CpuMath {
    fn loss_gradient(&self, logits: &Tensor, labels: &[u32]) -> Result<Tensor> {
        let mut gradient = self.copy(logits)?;
        change_rows!(gradient, |number, row| {
            softmax(row, f32::NEG_INFINITY);
            row[labels[number] as usize] -= 1.0;
        })?;
        Ok(gradient)
    }

    fn matmul_gradient(
        &self,
        gradient: &Tensor,
        segments: &[Segment<CpuWeights>],
    ) -> Result<Tensor> {
        by_segment(gradient, segments, |gradient, weights| {
            self.product([Lines::Rows(gradient), Lines::Columns(&weights.floats)])
        })
    }

    fn weight_gradients(
        &self,
        gradient: &Tensor,
        inputs: &Tensor,
        rows: &[usize],
    ) -> Result<Vec<Tensor>> {
        let mut end = 0;
        let of_segment = |&count: &usize| {
            end += count;
            let part = |matrix: &Tensor| matrix.narrow(0, end - count, count);
            self.product([Lines::Columns(&part(gradient)?), Lines::Columns(&part(inputs)?)])
        };
        rows.iter().map(of_segment).collect()
    }

    fn tune_scales(
        &self,
        state: &mut Tensor,
        weights: &CpuWeights,
        gradient: &Tensor,
        step: AdamStep,
    ) -> Result<()> {
        let group = TUNING_STATE * gradient.elem_count() / state.elem_count();
        with_values([&weights.floats, gradient], |[weights, gradient]| {
            with_values_mut(state, |state| {
                let groups = weights.par_chunks(group).zip(gradient.par_chunks(group));
                let states = state.as_chunks_mut().0.par_iter_mut().zip(groups);
                states.for_each(|(state, (weights, gradient))| {
                    step.apply(state, dot(weights, gradient))
                });
            })
        })?
    }

    fn with_tuned_scales(&self, weights: &CpuWeights, state: &Tensor) -> Result<CpuWeights> {
        let changes =
            self.rearrange(state, Runs::Slice { run: TUNING_STATE, first: 0, count: 1 })?;
        let factors = self.elementwise(changes, Unary::Shift(1.0), None)?;
        Ok(self.combine(self.copy(&weights.floats)?, Binary::Multiply, &factors)?.into())
    }

    fn function_gradient(
        &self,
        mut gradient: Tensor,
        values: &Tensor,
        function: Unary,
    ) -> Result<Tensor> {
        with_values([values], |[values]| {
            change_rows!(gradient, |number, row| match (function, &values[number * row.len()..]) {
                // The usual function gets a loop of its own, which can be vectorized.
                (Unary::Silu, values) => multiply_by_derivative(row, values, Unary::Silu),
                (_, values) => multiply_by_derivative(row, values, function),
            })
        })??;
        Ok(gradient)
    }

    fn attention_gradients(
        &self,
        gradient: &Tensor,
        inputs: Qkv<&Tensor>,
        terms: ScoreTerms<&Tensor>,
        attention: AttentionSettings,
        sequences: usize,
    ) -> Result<Qkv<Tensor>> {
        let at = Window { sequences, first_position: 0 };
        let found = with_attention(inputs, terms, (attention, at), |attending| {
            with_values([gradient], |[gradient]| attending.gradients(gradient))
        })?;
        Ok(Qkv {
            queries: matrix(found.queries, inputs.queries.dim(1)?)?,
            keys: matrix(found.keys, inputs.keys.dim(1)?)?,
            values: matrix(found.values, inputs.values.dim(1)?)?,
        })
    }
}
