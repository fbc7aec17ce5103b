//! Loops over slices that the other operations share.

use fearless_simd::{Simd, SimdBase, SimdFloat, f32x16};

use crate::engine::kernels::cpu::LANES;
use crate::engine::math::elementwise::exp;

/// Sums in lanes, which the compiler may not do by itself.
#[inline(always)]
pub fn dot(first: &[f32], second: &[f32]) -> f32 {
    let ((first, first_tail), (second, second_tail)) =
        (first.as_chunks::<LANES>(), second.as_chunks::<LANES>());
    let mut sums = [0.0; LANES];
    for (first, second) in first.iter().zip(second) {
        for lane in 0..LANES {
            sums[lane] += first[lane] * second[lane];
        }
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

/// Fills `sums` with the sum of some rows, each times its factor. The rows begin `stride` apart.
#[inline(always)]
pub fn combine_rows<S: Simd>(
    simd: S,
    factors: &[f32],
    rows: &[f32],
    stride: usize,
    sums: &mut [f32],
) {
    // Several vectors of sums keep the processor from waiting for the latest addition.
    const VECTORS: usize = 4;
    for (first, sums) in (0..).step_by(VECTORS * LANES).zip(sums.chunks_mut(VECTORS * LANES)) {
        // So few sums would leave most of the vectors empty.
        if sums.len() <= LANES {
            sums.fill(0.0);
            for (number, &factor) in factors.iter().enumerate() {
                add_multiple(sums, factor, &rows[first + number * stride..]);
            }
            continue;
        }
        let mut totals = [f32x16::splat(simd, 0.0); VECTORS];
        let mut padded = [0.0; VECTORS * LANES];
        for (number, &factor) in factors.iter().enumerate() {
            let row = &rows[first + number * stride..];
            // What lies past the wanted columns is summed too, and dropped.
            let row = match row.first_chunk() {
                Some(row) => row,
                None => {
                    padded[..sums.len()].copy_from_slice(&row[..sums.len()]);
                    &padded
                }
            };
            for (total, values) in totals.iter_mut().zip(row.as_chunks::<LANES>().0) {
                *total = f32x16::from_slice(simd, values).mul_add(factor, *total);
            }
        }
        let totals = totals.map(<[f32; LANES]>::from);
        sums.copy_from_slice(&totals.as_flattened()[..sums.len()]);
    }
}

/// NaN counts as least.
#[inline(always)]
pub fn largest(values: &[f32]) -> f32 {
    let larger = |top: f32, value: f32| if value > top { value } else { top };
    let (vectors, tail) = values.as_chunks::<LANES>();
    let mut tops = [f32::NEG_INFINITY; LANES];
    for vector in vectors {
        for lane in 0..LANES {
            tops[lane] = larger(tops[lane], vector[lane]);
        }
    }
    tops.iter().chain(tail).copied().fold(f32::NEG_INFINITY, larger)
}

#[inline(always)]
pub fn total(values: &[f32]) -> f32 {
    let (vectors, tail) = values.as_chunks::<LANES>();
    let mut sums = [0.0; LANES];
    for vector in vectors {
        for lane in 0..LANES {
            sums[lane] += vector[lane];
        }
    }
    sums.iter().chain(tail).sum()
}

/// `sink` is one more score, whose share is left out.
#[inline(always)]
pub fn softmax(scores: &mut [f32], sink: f32) {
    let top = largest(scores).max(sink);
    scores.iter_mut().for_each(|score| *score = exp(*score - top));
    let share = (total(scores) + exp(sink - top)).recip();
    scores.iter_mut().for_each(|score| *score *= share);
}
