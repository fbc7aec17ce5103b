//! Finds the shift of a matrix's target, and keeps only as much of it as helps on other tokens.
//!
//! Some rows of every batch are held out of the regression. The shift is then scaled by the factor
//! from 0 to 1 that leaves those rows the least error, but by no factor that would harm most of
//! them: a few huge rows can make up all of the error.

use super::hessian::Hessian;
use super::token_weights::row_rms;
use crate::engine::base::Progress;
use crate::engine::base::error::Result;
use crate::engine::math::{Binary, NormalEquations, Observed, Quantizing, Unary};
use crate::engine::model::HELD_OUT_ROWS;

/// At most one row in so many is held out.
const MIN_SPACING: usize = 8;

pub struct Regression<'a, M: Quantizing> {
    math: &'a M,
    sums: NormalEquations<M::Matrix>,
    /// The errors have so many columns.
    outputs: usize,
    tokens: usize,
    spacing: usize,
    batches: usize,
    /// The held-out rows, each multiplied by its weight. Spare rows are zeros.
    held_out_inputs: M::Matrix,
    held_out_errors: M::Matrix,
    held_out_rows: usize,
}

impl<'a, M: Quantizing> Regression<'a, M> {
    /// The inputs will have `width` columns, and the errors `outputs` columns.
    pub fn new(
        math: &'a M,
        width: usize,
        outputs: usize,
        tokens: usize,
        batches: usize,
    ) -> Result<Self> {
        let spacing = tokens.div_ceil(HELD_OUT_ROWS).max(MIN_SPACING);
        let room = tokens / spacing + batches;
        Ok(Self {
            math,
            sums: NormalEquations::new(math, width, outputs)?,
            outputs,
            tokens,
            spacing,
            batches: 0,
            held_out_inputs: math.zeros(room, width)?,
            held_out_errors: math.zeros(room, outputs)?,
            held_out_rows: 0,
        })
    }

    /// Takes a batch's inputs and output errors, with a factor for each of their rows.
    pub fn add(
        &mut self,
        inputs: &M::Matrix,
        errors: &M::Matrix,
        mut weights: Vec<f32>,
    ) -> Result<()> {
        let math = self.math;
        // Rows go by position and then by sequence, so one start could meet the same kind of sequence
        // in every batch.
        let rows = (self.batches % self.spacing..weights.len()).step_by(self.spacing);
        let take = |row: usize| (row as u32, std::mem::take(&mut weights[row]));
        let (rows, factors): (Vec<_>, Vec<_>) = rows.map(take).unzip();
        if !rows.is_empty() {
            let factors = math.upload(factors, 1)?;
            for (held, all) in
                [(&mut self.held_out_inputs, inputs), (&mut self.held_out_errors, errors)]
            {
                let rows =
                    math.combine(math.select_rows(all, &rows)?, Binary::Multiply, &factors)?;
                math.set_rows(held, self.held_out_rows, &rows)?;
            }
        }
        self.held_out_rows += rows.len();
        self.batches += 1;
        let weights = &math.upload(weights, 1)?;
        math.add_observed(&mut self.sums, Observed { inputs, errors, weights })
    }

    /// Returns the Hessian of all the tokens, and the matrix that predicts the errors from the
    /// inputs, unless that is of no help on the held-out tokens.
    pub fn finish(
        self,
        weight_name: &'a str,
        is_checked: bool,
        progress: &Progress,
    ) -> Result<(Hessian<'a, M>, Option<M::Matrix>)> {
        let Self { math, outputs, held_out_inputs, held_out_errors, .. } = self;
        let fitted = Hessian::new(math, weight_name, self.sums.hessian)?;
        let shift =
            fitted.regress(self.sums.products, self.tokens - self.held_out_rows, progress)?;
        let predicted = math.matmul(&held_out_inputs, &math.to_weights(math.copy(&shift)?)?)?;
        let sizes = |rows: &M::Matrix| row_rms(math, rows, outputs);
        let before = sizes(&held_out_errors)?;
        let change = sizes(&predicted)?;
        let after = sizes(&math.subtract(&held_out_errors, predicted)?)?;
        let factor = if is_checked { helpful_factor(&before, &change, &after) } else { 1.0 };
        let scaled = |shift| math.elementwise(shift, Unary::Scale(factor as f32), None);
        let shift = (factor > 0.0).then(|| scaled(shift)).transpose()?;
        Ok((fitted.with_more(&held_out_inputs)?, shift))
    }
}

/// Takes the RMS of each row's error before the shift, of what the shift adds, and of the error
/// after it.
fn helpful_factor(before: &[f32], change: &[f32], after: &[f32]) -> f64 {
    // With a factor `f`, a row's squared error falls by `f gain - f² cost`.
    let gain_and_cost = |((&before, &change), &after): ((&f32, &f32), &f32)| {
        let [before, change, after] = [before, change, after].map(|size| f64::from(size).powi(2));
        (before + change - after, change)
    };
    let rows = before.iter().zip(change).zip(after).map(gain_and_cost);
    let (gains, costs): (Vec<_>, Vec<_>) = rows.filter(|(_, cost)| *cost != 0.0).unzip();
    let best = gains.iter().sum::<f64>() / (2.0 * costs.iter().sum::<f64>());
    if best.is_nan() {
        return 0.0;
    }
    let mut harmless = Vec::from_iter(gains.iter().zip(costs).map(|(gain, cost)| gain / cost));
    harmless.sort_by(f64::total_cmp);
    best.min(harmless[harmless.len() / 2]).clamp(0.0, 1.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each row is a single error, and what the whole shift takes off it.
    fn factor(rows: &[(f32, f32)]) -> f64 {
        let sizes = |size: fn(&(f32, f32)) -> f32| Vec::from_iter(rows.iter().map(size));
        let after = sizes(|(error, change)| (error - change).abs());
        helpful_factor(&sizes(|row| row.0.abs()), &sizes(|row| row.1.abs()), &after)
    }

    #[test]
    fn a_shift_is_kept_as_far_as_it_helps_the_held_out_rows() {
        assert_eq!(factor(&[(2.0, 1.0), (-3.0, -1.0), (0.0, 0.0)]), 1.0);
        assert_eq!(factor(&[(1.0, 4.0), (-1.0, -4.0)]), 0.25);
        assert_eq!(factor(&[(1.0, -1.0), (-2.0, 1.0)]), 0.0);
        assert_eq!(factor(&[(1.0, 0.0)]), 0.0);
        assert_eq!(factor(&[(1.0, f32::NAN), (1.0, 1.0)]), 0.0);
    }

    #[test]
    fn a_shift_that_serves_one_huge_row_at_the_others_cost_is_dropped() {
        assert_eq!(factor(&[(1000.0, 1000.0), (1.0, -5.0), (-1.0, 5.0)]), 0.0);
    }
}
