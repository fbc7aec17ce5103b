//! A fast orthogonal transform of any width, which gives the same bits on every CPU.
//!
//! A width is an odd number times a power of two. The transform is the Kronecker product of a Hartley
//! matrix of the first size and a Walsh-Hadamard matrix of the second. So every input reaches every
//! output, and no entry is over √2 times the size that all would have in a Hadamard matrix.
//!
//! Vectors and scalars take the same steps in the same order, with no fused operation.

use std::f64::consts::TAU;

use fearless_simd::f32x16;
use fearless_simd::prelude::*;

use super::{LANES, grown};

/// This many terms give the sine and the cosine of up to a whole turn to more than F32's precision.
const SERIES_TERMS: u32 = 40;

/// The transform without its normalization, which is left to the factors that it is given.
pub struct Mixing {
    /// This is the largest power of two that divides the width.
    block: usize,
    /// The Hartley matrix has entry `i * j` of this, modulo its length, in row `i` and column `j`.
    hartley: Vec<f32>,
}

impl Mixing {
    pub fn new(width: usize) -> Self {
        let odd = Self::odd_factor(width);
        let entry = |step: usize| sine_plus_cosine(TAU * step as f64 / odd as f64) as f32;
        Self { block: width / odd, hartley: (0..odd).map(entry).collect() }
    }

    /// Each value costs this many products.
    pub fn odd_factor(width: usize) -> usize {
        width >> width.trailing_zeros()
    }

    pub fn width(&self) -> usize {
        self.block * self.hartley.len()
    }
}

/// The last bits of the standard library's functions depend on the platform.
fn sine_plus_cosine(angle: f64) -> f64 {
    let mut term = 1.0;
    let mut sum = 0.0;
    for power in 0..SERIES_TERMS {
        sum += if power % 4 < 2 { term } else { -term };
        term *= angle / f64::from(power + 1);
    }
    sum
}

/// `values` are arrays of the shape `[width, inner]`, and each is transformed along its first axis.
#[inline(always)]
pub fn rotate<S: Simd>(
    simd: S,
    (mixing, factors): (&Mixing, &[f32]),
    values: &mut [f32],
    inner: usize,
    scratch: &mut Vec<f32>,
) {
    let block = mixing.block * inner;
    for array in values.chunks_exact_mut(mixing.width() * inner) {
        if inner == 1 {
            array.iter_mut().zip(factors).for_each(|(value, factor)| *value *= factor);
        } else {
            for (line, factor) in array.chunks_exact_mut(inner).zip(factors) {
                line.iter_mut().for_each(|value| *value *= factor);
            }
        }
        for part in array.chunks_exact_mut(block) {
            walsh_hadamard(simd, part, inner);
        }
        if mixing.hartley.len() > 1 {
            let copy = grown(scratch, array.len());
            copy.copy_from_slice(array);
            hartley(simd, &mixing.hartley, copy, array);
        }
    }
}

#[inline(always)]
fn walsh_hadamard<S: Simd>(simd: S, values: &mut [f32], mut stride: usize) {
    if stride == 1 && values.len() >= 2 * LANES {
        within_pairs_of_vectors(simd, values);
        stride = 2 * LANES;
    }
    while stride < values.len() {
        for pair in values.chunks_exact_mut(2 * stride) {
            let (low, high) = pair.split_at_mut(stride);
            butterflies(simd, low, high);
        }
        stride *= 2;
    }
}

/// Each round pairs neighbours and moves the next bit of the position to the lowest place, so the
/// values are in their own order again after the last.
#[inline(always)]
fn within_pairs_of_vectors<S: Simd>(simd: S, values: &mut [f32]) {
    for [first, second] in values.as_chunks_mut::<LANES>().0.as_chunks_mut().0 {
        let mut low = f32x16::load_array_ref(simd, first);
        let mut high = f32x16::load_array_ref(simd, second);
        for _ in 0..(2 * LANES).ilog2() {
            let (even, odd) = low.deinterleave(high);
            (low, high) = (even + odd, even - odd);
        }
        low.store_array(first);
        high.store_array(second);
    }
}

#[inline(always)]
fn butterflies<S: Simd>(simd: S, low: &mut [f32], high: &mut [f32]) {
    let (low, low_tail) = low.as_chunks_mut::<LANES>();
    let (high, high_tail) = high.as_chunks_mut::<LANES>();
    for (low, high) in low.iter_mut().zip(high) {
        let first = f32x16::load_array_ref(simd, low);
        let second = f32x16::load_array_ref(simd, high);
        (first + second).store_array(low);
        (first - second).store_array(high);
    }
    for (low, high) in low_tail.iter_mut().zip(high_tail) {
        (*low, *high) = (*low + *high, *low - *high);
    }
}

/// Mixes the blocks of `input`, of which there is one for each entry of `table`.
#[inline(always)]
fn hartley<S: Simd>(simd: S, table: &[f32], input: &[f32], output: &mut [f32]) {
    let block = input.len() / table.len();
    for (row, sums) in output.chunks_exact_mut(block).enumerate() {
        sums.fill(0.0);
        let (sums, tail_sums) = sums.as_chunks_mut::<LANES>();
        let mut position = 0;
        for terms in input.chunks_exact(block) {
            let entry = table[position];
            let (terms, tail_terms) = terms.as_chunks::<LANES>();
            for (sum, term) in sums.iter_mut().zip(terms) {
                let product = f32x16::load_array_ref(simd, term) * entry;
                (f32x16::load_array_ref(simd, sum) + product).store_array(sum);
            }
            tail_sums.iter_mut().zip(tail_terms).for_each(|(sum, term)| *sum += term * entry);
            position += row;
            if position >= table.len() {
                position -= table.len();
            }
        }
    }
}
