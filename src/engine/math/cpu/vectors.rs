//! Loops over slices that the other operations share.

use crate::engine::kernels::cpu::LANES;

/// Sums in lanes, which the compiler may not do by itself.
#[inline(always)]
pub fn dot(first: &[f32], second: &[f32]) -> f32 {
    let ((first, first_tail), (second, second_tail)) =
        (first.as_chunks::<LANES>(), second.as_chunks::<LANES>());
    let mut sums = [0.0; LANES];
    for (first, second) in first.iter().zip(second) {
        sums = std::array::from_fn(|lane| sums[lane] + first[lane] * second[lane]);
    }
    let tail: f32 = first_tail.iter().zip(second_tail).map(|(a, b)| a * b).sum();
    let four: [f32; 4] =
        std::array::from_fn(|at| (sums[at] + sums[at + 8]) + (sums[at + 4] + sums[at + 12]));
    (four[0] + four[2]) + (four[1] + four[3]) + tail
}

#[inline(always)]
pub fn add_multiple(sums: &mut [f32], factor: f32, values: &[f32]) {
    sums.iter_mut().zip(values).for_each(|(sum, value)| *sum += factor * value);
}

pub fn largest(values: &[f32]) -> f32 {
    values.iter().copied().fold(f32::NEG_INFINITY, f32::max)
}

/// `sink` is one more score, whose share is left out.
#[inline(always)]
pub fn softmax(scores: &mut [f32], sink: f32) {
    let top = largest(scores).max(sink);
    scores.iter_mut().for_each(|score| *score = (*score - top).exp());
    let share = (scores.iter().sum::<f32>() + (sink - top).exp()).recip();
    scores.iter_mut().for_each(|score| *score *= share);
}
