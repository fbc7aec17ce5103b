//! The operations that make each row of their output from one row of their input.

use super::vectors::{add_multiple, dot};
use crate::engine::math::{Binary, Runs, Unary};

pub fn rearrange(row: &[f32], runs: Runs, output: &mut [f32]) {
    match runs {
        Runs::Slice { run, first, count } => {
            for (run, output) in row.chunks(run).zip(output.chunks_mut(count)) {
                output.copy_from_slice(&run[first..][..count]);
            }
        }
        Runs::Repeat { run, times } => {
            for (number, output) in output.chunks_mut(run).enumerate() {
                output.copy_from_slice(&row[number / times * run..][..run]);
            }
        }
        Runs::Sum { run, times } => {
            for (number, terms) in row.chunks(run).enumerate() {
                add_multiple(&mut output[number / times * run..], 1.0, terms);
            }
        }
    }
}

/// The usual functions get loops of their own, which can be vectorized.
#[inline(always)]
pub fn elementwise(row: &mut [f32], function: Unary) {
    match function {
        Unary::Identity => {}
        Unary::Silu => row.iter_mut().for_each(|value| *value = Unary::Silu.apply(*value)),
        Unary::Scale(factor) => row.iter_mut().for_each(|value| *value *= factor),
        _ => row.iter_mut().for_each(|value| *value = function.apply(*value)),
    }
}

#[inline(always)]
pub fn combine(row: &mut [f32], operation: Binary, other: &[f32]) {
    #[inline(always)]
    fn apply(row: &mut [f32], other: &[f32], operation: impl Fn(&mut f32, f32)) {
        if row.len() == other.len() {
            return row.iter_mut().zip(other).for_each(|(value, &other)| operation(value, other));
        }
        for (run, &other) in row.chunks_mut(row.len() / other.len()).zip(other) {
            run.iter_mut().for_each(|value| operation(value, other));
        }
    }
    match operation {
        Binary::Add => apply(row, other, |value, other| *value += other),
        Binary::Multiply => apply(row, other, |value, other| *value *= other),
    }
}

pub fn inverse_rms(run: &[f32], epsilon: f32) -> f32 {
    (dot(run, run) / run.len() as f32 + epsilon).sqrt().recip()
}

pub fn rms_norm(row: &[f32], run: usize, epsilon: f32, output: &mut [f32]) {
    for (run, output) in row.chunks(run).zip(output.chunks_mut(run)) {
        let factor = inverse_rms(run, epsilon);
        output.iter_mut().zip(run).for_each(|(output, value)| *output = value * factor);
    }
}

/// `angles` is the position's row of the table.
pub fn rope(heads: &[f32], head_dim: usize, angles: &[f32], output: &mut [f32]) {
    let half = angles.len() / 2;
    for (head, output) in heads.chunks(head_dim).zip(output.chunks_mut(head_dim)) {
        for at in 0..half {
            let cosine = angles[at];
            let sine = angles[half + at];
            output[at] = head[at] * cosine - head[half + at] * sine;
            output[half + at] = head[half + at] * cosine + head[at] * sine;
        }
        output[angles.len()..].copy_from_slice(&head[angles.len()..]);
    }
}
