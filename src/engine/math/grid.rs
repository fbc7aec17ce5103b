//! The values that a scheme lets the weights of a matrix take.

use crate::engine::scheme::Codebook;

/// Each weight becomes `step * level - offset`.
pub struct Grid {
    /// There are at most 256 levels, in ascending order.
    pub levels: Vec<f32>,
    /// So many neighbours in a row share a step and an offset. A row's last group may be short.
    pub group: usize,
    /// Each group's step and offset, row by row.
    pub scales: Vec<[f32; 2]>,
    /// With a codebook, a vector's levels have to be among its entries, and there are no offsets.
    pub codebook: Option<&'static Codebook>,
}

impl Grid {
    /// The index of the level that comes nearest to `weight`, and the value that it stands for.
    pub fn nearest(&self, weight: f32, scale: [f32; 2]) -> (u8, f32) {
        let [step, offset] = scale;
        let scaled = if step == 0.0 { 0.0 } else { (weight + offset) / step };
        let levels = &self.levels;
        let above = levels.partition_point(|&level| level < scaled).clamp(1, levels.len() - 1);
        let index = above - usize::from(scaled - levels[above - 1] < levels[above] - scaled);
        (index as u8, self.value(index as u8, scale))
    }

    pub fn of_rows(&self, rows: &[u32], cols: usize) -> Self {
        let groups = cols.div_ceil(self.group);
        let scales = rows.iter().flat_map(|&row| &self.scales[row as usize * groups..][..groups]);
        Self { levels: self.levels.clone(), scales: scales.copied().collect(), ..*self }
    }

    /// Fills `values` with what the indices of some rows of a matrix of `cols` columns stand for.
    pub fn decode(&self, first_row: usize, indices: &[u8], cols: usize, values: &mut [f32]) {
        let scales = &self.scales[first_row * cols.div_ceil(self.group)..];
        let rows = values.chunks_mut(cols).zip(indices.chunks(cols));
        let groups = rows.flat_map(|(values, indices)| {
            values.chunks_mut(self.group).zip(indices.chunks(self.group))
        });
        // With an entry for every byte, no index has to be checked.
        let levels: [f32; 256] =
            std::array::from_fn(|at| self.levels.get(at).copied().unwrap_or(0.0));
        for ((values, indices), [step, offset]) in groups.zip(scales) {
            for (value, &index) in values.iter_mut().zip(indices) {
                *value = step * levels[usize::from(index)] - offset;
            }
        }
    }

    pub fn value(&self, index: u8, [step, offset]: [f32; 2]) -> f32 {
        step * self.levels[usize::from(index)] - offset
    }
}
