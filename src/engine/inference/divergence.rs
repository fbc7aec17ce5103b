//! Sums how far a result's outputs lie from the original's.

use std::collections::BTreeMap;

use super::array::{Array, Values};
use super::interpreter::{Interpreter, Program};
use crate::engine::base::error::Result;

/// The sums of one output. A row is a run along its last axis.
#[derive(Clone, Copy, Default)]
pub struct OutputSums {
    pub is_float: bool,
    pub squared_original: f64,
    pub squared_result: f64,
    pub squared_error: f64,
    pub product: f64,
    /// These are the first and the third sum after each row has lost its mean. Only the differences
    /// within a row decide an action or a class.
    centred_original: f64,
    centred_error: f64,
    /// How many rows of floats, or single integers, there were, and at how many the two agree.
    pub decisions: u64,
    pub agreed: u64,
    /// How many of the original's values were finite, and how many were not.
    pub compared: u64,
    pub skipped: u64,
}

#[derive(Clone, Default)]
pub struct Divergence(pub BTreeMap<String, OutputSums>);

fn position_of_largest(row: &[f32]) -> usize {
    (0..row.len()).fold(0, |best, at| if row[at] > row[best] { at } else { best })
}

fn ratio(error: f64, size: f64) -> f64 {
    match error {
        0.0 => 0.0,
        _ if error.is_nan() => f64::INFINITY,
        _ => error / size,
    }
}

impl OutputSums {
    /// An output of another shape, as when a detector finds one more box, counts as all wrong.
    fn add(&mut self, original: &Array, result: &Array) -> Result<()> {
        let is_alike = original.kind == result.kind;
        self.is_float = original.is_float();
        if original.elements() == 0 {
            self.decisions += u64::from(!is_alike);
        } else if self.is_float {
            let found = if is_alike { result.floats()? } else { vec![0.0; original.elements()] };
            let width = if let [_, .., width] = original.shape() { *width } else { 1 };
            for (expected, found) in original.floats()?.chunks(width).zip(found.chunks(width)) {
                self.add_row(expected, found);
                let agrees =
                    is_alike && position_of_largest(expected) == position_of_largest(found);
                self.decisions += u64::from(width > 1);
                self.agreed += u64::from(width > 1 && agrees);
            }
        } else {
            let (expected, found) = (original.read()?, result.read()?);
            let size = expected.len() / original.elements();
            let same =
                expected.chunks(size).zip(found.chunks(size)).filter(|(a, b)| is_alike && a == b);
            self.decisions += original.elements() as u64;
            self.agreed += same.count() as u64;
        }
        Ok(())
    }

    /// Where the original is not finite, as at a masked logit, nothing is compared.
    fn add_row(&mut self, expected: &[f32], found: &[f32]) {
        let [mut count, mut sum, mut squares, mut error_sum, mut error_squares] = [0.0; 5];
        for (&expected, &found) in expected.iter().zip(found).filter(|pair| pair.0.is_finite()) {
            let (expected, found) = (f64::from(expected), f64::from(found));
            count += 1.0;
            sum += expected;
            squares += expected * expected;
            error_sum += found - expected;
            error_squares += (found - expected).powi(2);
            self.squared_result += found * found;
            self.product += expected * found;
        }
        self.compared += count as u64;
        self.skipped += expected.len() as u64 - count as u64;
        self.squared_original += squares;
        self.squared_error += error_squares;
        let centred = |squares: f64, sum: f64| {
            if count > 1.0 { squares - sum * sum / count } else { squares }
        };
        self.centred_original += centred(squares, sum);
        self.centred_error += centred(error_squares, error_sum);
    }

    fn merge(&mut self, other: &Self) {
        self.is_float |= other.is_float;
        self.squared_original += other.squared_original;
        self.squared_result += other.squared_result;
        self.squared_error += other.squared_error;
        self.product += other.product;
        self.centred_original += other.centred_original;
        self.centred_error += other.centred_error;
        self.decisions += other.decisions;
        self.agreed += other.agreed;
        self.compared += other.compared;
        self.skipped += other.skipped;
    }

    /// This is infinite if the result is not finite, and `None` for integers.
    pub fn relative_error(&self) -> Option<f64> {
        self.is_float.then(|| ratio(self.squared_error, self.squared_original).sqrt())
    }

    pub fn agreement(&self) -> Option<f64> {
        (self.decisions > 0).then(|| self.agreed as f64 / self.decisions as f64)
    }

    /// Returns `None` for integers, and for floats that have no rows.
    pub fn centred_error(&self) -> Option<f64> {
        // Below this, a row's spread is the rounding of F32.
        let spread = self.centred_original.max(1e-10 * self.squared_original);
        let error = ratio(self.centred_error, spread).max(0.0).sqrt();
        (self.is_float && self.decisions > 0).then_some(error)
    }

    /// Returns the larger of the two errors of floats, or the share of the integers that have changed. The
    /// place of a row's largest float says too little: in a smooth row, any error moves it.
    fn change(&self) -> f64 {
        let of_integers = || 1.0 - self.agreement().unwrap_or(1.0);
        self.relative_error().unwrap_or_else(of_integers).max(self.centred_error().unwrap_or(0.0))
    }
}

impl Divergence {
    /// Runs a program on some `batches`, for which the original gave the `expected` outputs.
    pub fn of(
        interpreter: &mut Interpreter,
        program: Program,
        batches: &[Values],
        expected: &[Values],
    ) -> Result<Self> {
        let names = Vec::from_iter(expected.iter().take(1).flat_map(Values::keys).cloned());
        let (mut found, mut expected) = (Self::default(), expected.iter());
        interpreter.run(program, batches, &names, |values| {
            expected.next().map_or(Ok(()), |it| found.add(it, &values))
        })?;
        Ok(found)
    }

    pub fn add(&mut self, original: &Values, result: &Values) -> Result<()> {
        original.iter().try_for_each(|(name, expected)| {
            self.0.entry(name.clone()).or_default().add(expected, &result[name])
        })
    }

    pub fn merged(mut self, other: &Self) -> Self {
        other.0.iter().for_each(|(name, sums)| self.0.entry(name.clone()).or_default().merge(sums));
        self
    }

    /// Returns the largest relative error of any output of floats.
    pub fn relative_error(&self) -> Option<f64> {
        self.0.values().filter_map(OutputSums::relative_error).reduce(f64::max)
    }

    /// Returns the lowest agreement of any output that has one.
    pub fn agreement(&self) -> Option<f64> {
        self.0.values().filter_map(OutputSums::agreement).reduce(f64::min)
    }

    /// Returns how much the output has changed that has changed most.
    pub fn worst_change(&self) -> f64 {
        self.0.values().map(OutputSums::change).fold(0.0, f64::max)
    }

    /// Returns a squared relative error. Those of separate weights add up to about that of them all.
    pub fn loss(&self) -> f64 {
        const MAX_LOSS: f64 = 1e6;
        self.0.values().map(|sums| sums.change().powi(2)).sum::<f64>().min(MAX_LOSS)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::super::array::{ArrayType, Element};
    use super::*;

    fn compare(shape: &[usize], original: &[f32], result: &[f32]) -> Divergence {
        let values = |floats: &[f32]| {
            let kind = ArrayType { element: Element::F32, shape: shape.to_vec() };
            Values::from([(
                "y".into(),
                Array { kind, bytes: Arc::new(bytemuck::cast_slice(floats).to_vec()) },
            )])
        };
        let mut divergence = Divergence::default();
        divergence.add(&values(original), &values(result)).unwrap();
        divergence
    }

    #[test]
    fn values_with_a_common_offset_have_a_small_error_and_a_large_change() {
        let found = compare(&[2, 2], &[30.0, 31.0, 31.0, 30.0], &[31.0, 30.0, 31.0, 30.0]);
        assert_eq!(found.relative_error(), Some((2.0f64 / 3722.0).sqrt()));
        assert_eq!((found.agreement(), found.worst_change()), (Some(0.5), 2f64.sqrt()));
    }

    #[test]
    fn a_masked_logit_is_left_out_and_a_result_that_is_not_finite_has_no_bound() {
        let masked =
            compare(&[1, 3], &[3.0, f32::NEG_INFINITY, 4.0], &[3.0, f32::NEG_INFINITY, 5.0]);
        assert_eq!((masked.relative_error(), masked.agreement()), (Some(0.2), Some(1.0)));
        let broken = compare(&[2], &[1.0, 2.0], &[1.0, f32::NAN]);
        assert_eq!((broken.relative_error(), broken.agreement()), (Some(f64::INFINITY), None));
    }
}
