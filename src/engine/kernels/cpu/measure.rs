//! Error sums: in F32 lanes over short runs, and in F64 across them.

use fearless_simd::prelude::*;
use fearless_simd::{f32x16, i32x16};

use super::LANES;
use crate::engine::kernels::ErrorSums;

const RUN_VECTORS: usize = 256;

#[inline(always)]
pub fn measure<S: Simd>(simd: S, original: &[f32], output: &[f32]) -> ErrorSums {
    let (original, original_tail) = original.as_chunks::<LANES>();
    let (output, output_tail) = output.as_chunks::<LANES>();
    let mut sums = measure_in_f64(original_tail, output_tail);
    for (original, output) in original.chunks(RUN_VECTORS).zip(output.chunks(RUN_VECTORS)) {
        let mut run = measure_in_f32(simd, original, output);
        if !run.survived_f32() {
            run = measure_in_f64(original.as_flattened(), output.as_flattened());
        }
        sums.merge(&run);
    }
    sums
}

#[inline(always)]
fn measure_in_f32<S: Simd>(
    simd: S,
    original: &[[f32; LANES]],
    output: &[[f32; LANES]],
) -> ErrorSums {
    let [mut abs_error, mut max_error, mut squared_error] = [f32x16::splat(simd, 0.0); 3];
    let [mut squared_original, mut squared_output, mut product] = [f32x16::splat(simd, 0.0); 3];
    let [mut positive, mut negative] = [i32x16::splat(simd, 0); 2];
    for (original, output) in original.iter().zip(output) {
        let original = f32x16::load_array_ref(simd, original);
        let output = f32x16::load_array_ref(simd, output);
        let error = (original - output).abs();
        abs_error += error;
        max_error = max_error.max(error);
        squared_error = error.mul_add(error, squared_error);
        squared_original = original.mul_add(original, squared_original);
        squared_output = output.mul_add(output, squared_output);
        product = original.mul_add(output, product);
        positive -= output.simd_gt(0.0).to_vector();
        negative -= output.simd_lt(0.0).to_vector();
    }
    ErrorSums {
        count: (original.len() * LANES) as u64,
        abs_error: abs_error.reduce_sum().into(),
        max_error: max_error.reduce_max().into(),
        squared_error: squared_error.reduce_sum().into(),
        squared_original: squared_original.reduce_sum().into(),
        squared_output: squared_output.reduce_sum().into(),
        product: product.reduce_sum().into(),
        positive: positive.reduce_sum() as u64,
        negative: negative.reduce_sum() as u64,
        ..ErrorSums::default()
    }
}

fn measure_in_f64(original: &[f32], output: &[f32]) -> ErrorSums {
    let mut sums = ErrorSums::default();
    for (&original, &output) in original.iter().zip(output) {
        sums.add_pair(original.into(), output.into());
    }
    sums
}
