//! Adds the product of two thin matrices, as merging a LoRA does.

/// So many sums stay in registers while the rank is gone through.
const TILE: usize = 64;

/// Each sum runs over the rank in order, with no fused operation.
#[inline(always)]
pub fn add(values: &mut [f32], cols: usize, scale: f32, [left, right]: [&[f32]; 2]) {
    let rank = right.len() / cols;
    let mut panel = vec![[0.0; TILE]; rank];
    for first in (0..cols).step_by(TILE) {
        let width = TILE.min(cols - first);
        for (line, row) in panel.iter_mut().zip(right.chunks(cols)) {
            line[..width].copy_from_slice(&row[first..first + width]);
        }
        for (row, factors) in values.chunks_mut(cols).zip(left.chunks(rank)) {
            let mut sums = [0.0; TILE];
            for (factor, line) in factors.iter().zip(&panel) {
                sums.iter_mut().zip(line).for_each(|(sum, value)| *sum += factor * value);
            }
            row[first..].iter_mut().zip(sums).for_each(|(value, sum)| *value += scale * sum);
        }
    }
}
