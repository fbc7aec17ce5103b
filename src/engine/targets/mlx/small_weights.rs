//! Finds the tensors whose weights are too small for MLX's `nvfp4`.
//!
//! mlx-lm has no global scale for dense layers, so a block's E4M3 scale has to carry the weights' whole
//! magnitude. Under 2^-6 those scales are multiples of 2^-9, and a block that peaks under 0.006 would
//! round its scale to zero.

use std::collections::HashSet;

use crate::engine::base::error::Result;
use crate::engine::base::supervisor;
use crate::engine::scheme::ScaleType;
use crate::engine::tensor::{FloatReader, Tensor};

const BLOCK: u64 = 16;
const SAMPLES: u64 = 8;
const SAMPLE_BLOCKS: u64 = 64;
/// A block with this peak has a scale of 5 * 2^-9. With fine scales `nvfp4` loses about as much as `int4`,
/// which has the same size, and here its error has grown by a twentieth.
const LEAST_PEAK: f32 = 5.0 * 6.0 / 512.0;

/// Returns the names of the matrices in which most blocks peak too low, going by a sample of each.
pub fn find(tensors: &[Tensor]) -> Result<HashSet<String>> {
    let mut names = HashSet::new();
    for tensor in tensors.iter().filter(|tensor| is_at_risk(tensor)) {
        if supervisor::streaming(|| median_peak(tensor))?.is_some_and(|peak| peak < LEAST_PEAK) {
            names.insert(tensor.name.clone());
        }
    }
    Ok(names)
}

/// Weights that are in MLX's `nvfp4` already lose nothing more by it.
fn is_at_risk(tensor: &Tensor) -> bool {
    let is_exact = tensor
        .quantized()
        .is_some_and(|it| it.layout.scale == ScaleType::Ue4m3 && it.global.is_none());
    tensor.unwanted.is_none() && tensor.is_float() && tensor.shape.len() > 1 && !is_exact
}

/// Blocks of zeros do not count, since any scale holds them.
fn median_peak(tensor: &Tensor) -> Result<Option<f32>> {
    let reader = FloatReader::new(tensor)?;
    let blocks = tensor.elements() / BLOCK;
    let (mut buffers, mut peaks) = (Default::default(), Vec::new());
    for sample in 0..SAMPLES {
        let first = blocks * (2 * sample + 1) / (2 * SAMPLES);
        let range = first * BLOCK..(first + SAMPLE_BLOCKS).min(blocks) * BLOCK;
        let peak = |block: &[f32]| block.iter().fold(0f32, |peak, weight| peak.max(weight.abs()));
        let sampled = reader.read_f32(range, &mut buffers)?.chunks(BLOCK as usize);
        peaks.extend(sampled.map(peak).filter(|&peak| peak > 0.0));
    }
    peaks.sort_by(f32::total_cmp);
    Ok(peaks.get(peaks.len() / 2).copied())
}
