//! A quantized tensor's codes and scales, in a form that follows its transforms.
//!
//! Formats rename, stack, split and permute a release's matrices. As long as that leaves whole the
//! groups that share a scale, the codes can be copied into the result and need no second rounding.

use std::io;
use std::sync::Arc;

use bytemuck::{Pod, Zeroable};

use super::Transform;
use super::transform::Interleaved;
use crate::engine::io::{Span, View};
use crate::engine::scheme::{GlobalScale, ScaleType, ValueType};

/// Says how codes and scales make a weight. The fields mean what they do in a `Layout`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Coding {
    pub value: ValueType,
    pub scale: ScaleType,
    pub global: GlobalScale,
    pub zero_point: bool,
}

/// What one group of weights shares.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
pub struct GroupScale {
    /// This is the scale as it is stored, before any global scale.
    pub scale: f32,
    /// This is a minifloat's global scale, or an integer's zero point. Without either it is 0.
    pub extra: f32,
}

#[derive(Clone)]
pub struct Codes {
    pub coding: Coding,
    pub(super) shape: Vec<u64>,
    /// Runs of `group` weights along this axis share a scale. The last run may be short.
    pub(super) axis: usize,
    pub group: u64,
    /// Each run of so many rows is known to have the same scales.
    pub(super) band: u64,
    /// The global scale may vary along so many of the leading axes.
    pub(super) global_axes: usize,
    /// Each weight has a byte: an integer in two's complement, or a minifloat in the low bits.
    pub(super) levels: View,
    /// Each group has a [`GroupScale`]. The view's shape is the tensor's, with groups along `axis`.
    pub(super) scales: View,
}

impl Codes {
    /// Whether the groups lie within the rows, as every format's do.
    pub fn runs_along_rows(&self) -> bool {
        self.axis + 1 == self.shape.len()
    }

    /// Whether one scale serves each block of this size, when the tensor is taken as one tall matrix.
    pub fn has_scale_for(&self, block_rows: u64, block_cols: u64) -> bool {
        let [.., rows, cols] = self.shape[..] else { return false };
        let covers = |run: u64, len: u64, block: u64| run >= len || run.is_multiple_of(block);
        let stays_in_matrix = self.shape.len() == 2 || rows.is_multiple_of(block_rows);
        self.runs_along_rows()
            && self.global_axes == 0
            && stays_in_matrix
            && covers(self.band, rows, block_rows)
            && covers(self.group, cols, block_cols)
    }

    /// Whether each matrix of a stack has one global scale, and groups of this size along its rows.
    pub fn has_global_scale_per_matrix(&self, group: u64) -> bool {
        self.runs_along_rows() && self.group == group && self.global_axes + 2 <= self.shape.len()
    }

    /// Reads the global scale of one of the tensor's matrices.
    pub fn global_scale(&self, matrix: u64) -> io::Result<f32> {
        let grid = Self::grid(&self.shape, self.axis, self.group);
        let first = matrix * grid.iter().rev().take(2).product::<u64>();
        Ok(bytemuck::pod_read_unaligned::<GroupScale>(&self.scales.read_vec(first, 1)?).extra)
    }

    /// Reads a span's codes. The groups have to [run along the rows](Self::runs_along_rows).
    pub fn levels(&self, span: Span) -> io::Result<Vec<u8>> {
        self.levels.read_vec(span.start(self.shape[self.axis]), span.elements())
    }

    /// Reads the scale of each run of `block_cols` weights in each of a span's rows.
    pub fn scales(&self, span: Span, block_cols: u64) -> io::Result<Vec<GroupScale>> {
        let per_row = self.shape[self.axis].div_ceil(self.group);
        let (first, last) = (span.col / self.group, (span.col + span.cols - 1) / self.group);
        let count = (span.rows - 1) * per_row + last - first + 1;
        let bytes = self.scales.read_vec(span.row * per_row + first, count as usize)?;
        let stored: Vec<GroupScale> = bytemuck::pod_collect_to_vec(&bytes);
        let starts = (span.col..span.col + span.cols).step_by(block_cols as usize);
        let groups = Vec::from_iter(starts.map(|col| col / self.group - first));
        let places =
            (0..span.rows).flat_map(|row| groups.iter().map(move |group| row * per_row + group));
        Ok(places.map(|place| stored[place as usize]).collect())
    }

    pub(super) fn grid(shape: &[u64], axis: usize, group: u64) -> Vec<u64> {
        let mut grid = shape.to_vec();
        grid[axis] = grid[axis].div_ceil(group);
        grid
    }

    /// Returns `None` if the step changes the values or breaks up a group.
    pub(super) fn after(&self, step: &Transform) -> Option<Self> {
        let shape = step.shape_after(&self.shape);
        let (axis, on_scales) = self.step_of_scales(step)?;
        let grid = Self::grid(&shape, axis, self.group);
        let rank = self.shape.len();
        let keeps_bands = match step {
            Transform::Index(_) => rank > 2,
            Transform::Slice { axis, range, step } if axis + 2 == rank => {
                *step == 1 && range.start.is_multiple_of(self.band)
            }
            _ => false,
        };
        let global_axes = match step {
            Transform::Index(_) => self.global_axes.saturating_sub(1),
            Transform::Reshape(_) if self.global_axes > 0 => shape.len(),
            Transform::Transpose if self.global_axes + 2 > rank => rank,
            _ => self.global_axes,
        };
        Some(Self {
            coding: self.coding,
            axis,
            group: self.group,
            band: if keeps_bands { self.band } else { 1 },
            global_axes,
            levels: step.rearrange(self.levels.clone(), &shape),
            scales: on_scales.rearrange(self.scales.clone(), &grid),
            shape,
        })
    }

    /// Returns the axis of the groups after a step, and the step that moves their scales alike.
    fn step_of_scales(&self, step: &Transform) -> Option<(usize, Transform)> {
        let Self { ref shape, axis, group, .. } = *self;
        let rank = shape.len();
        Some(match step {
            Transform::Map(_) => return None,
            Transform::Index(_) => (axis.checked_sub(1)?, step.clone()),
            Transform::Transpose if axis + 2 >= rank => (2 * rank - 3 - axis, step.clone()),
            Transform::Reshape(wanted) => {
                let moved = wanted.strip_suffix(&shape[axis + 1..])?.len().checked_sub(1)?;
                let lengths = [shape[axis], wanted[moved]];
                let stay_whole = lengths.iter().all(|len| len.is_multiple_of(group));
                (stay_whole || lengths[0] == lengths[1]).then_some(())?;
                (moved, Transform::Reshape(Self::grid(wanted, moved, group)))
            }
            Transform::Slice { axis: cut, range, step } if *cut == axis => {
                (*step == 1 && range.start.is_multiple_of(group)).then_some(())?;
                let range = range.start / group..range.end.div_ceil(group);
                (axis, Transform::Slice { axis, range, step: 1 })
            }
            Transform::Permute { axis: permuted, order } if *permuted == axis => {
                let source_of = |run: &[u32]| {
                    let source = u64::from(run[0]) / group;
                    run.iter().all(|&at| u64::from(at) / group == source).then_some(source as u32)
                };
                let order = order.chunks(group as usize).map(source_of).collect::<Option<_>>()?;
                (axis, Transform::Permute { axis, order })
            }
            _ => (axis, step.clone()),
        })
    }

    /// Returns `None` unless the parts are coded alike, and each ends with a whole group.
    pub(super) fn concatenate(parts: &[Arc<Self>], along: usize, shape: &[u64]) -> Option<Self> {
        let Self { coding, axis, group, .. } = **parts.first()?;
        let fits = |part: &Arc<Self>| {
            (part.coding, part.axis, part.group) == (coding, axis, group)
                && (along != axis || part.shape[axis].is_multiple_of(group))
        };
        parts.iter().all(fits).then_some(())?;
        let join = |view_of: fn(&Self) -> &View, shape: &[u64]| {
            let views = Vec::from_iter(parts.iter().map(|part| view_of(part).clone()));
            let bits = views[0].bits;
            let source = Interleaved::new(views, shape[..along].iter().product());
            View::contiguous(Arc::new(source), 0, bits, shape)
        };
        let between_parts = if coding.global == GlobalScale::None { 0 } else { along + 1 };
        Some(Self {
            coding,
            shape: shape.to_vec(),
            axis,
            group,
            band: 1,
            global_axes: parts.iter().map(|part| part.global_axes).fold(between_parts, usize::max),
            levels: join(|part| &part.levels, shape),
            scales: join(|part| &part.scales, &Self::grid(shape, axis, group)),
        })
    }
}

#[cfg(test)]
mod tests {
    use safetensors::Dtype;

    use super::*;
    use crate::engine::io::{Axis, Source};
    use crate::engine::scheme::{Layout, Packing};
    use crate::engine::tensor::{FloatReader, Function, Quantized, Storage, Tensor};

    /// Makes 4-bit integers in groups of 8, each of which has a scale of its own.
    fn quantized(shape: [u64; 3], seed: u8) -> Tensor {
        let layout = Layout {
            value: ValueType::Q4F,
            shape: shape.to_vec(),
            block: vec![1, 1, 8],
            scale: ScaleType::F32,
            global: GlobalScale::None,
            zero_point: false,
            minimum: false,
            packing: Packing { offset_binary: true, ..Packing::dense(4, 4) },
        };
        let codes = Vec::from_iter((0..layout.code_bytes()).map(|at| (at * 37 % 251) as u8 ^ seed));
        let scales = Vec::from_iter((1..=layout.blocks()).map(|at| at as f32 + f32::from(seed)));
        let view = |bytes: Vec<u8>, bits, axes| {
            let source: Arc<dyn Source> = Arc::new(bytes);
            View { source, offset: 0, bits, axes }
        };
        let stored = Quantized {
            scheme: String::new(),
            codes: view(codes, 8, Axis::row_major(&[layout.code_bytes()])),
            scales: view(ScaleType::F32.to_bytes(&scales), 32, layout.scale_axes_by_line()),
            zero_points: None,
            minimums: None,
            global: None,
            layout,
        };
        Tensor::new(String::new(), shape.into(), Dtype::F32, Storage::Quantized(stored.into()), 0)
    }

    fn assert_codes_give_values(tensor: &Tensor) {
        let codes = tensor.codes().unwrap();
        assert!(codes.has_scale_for(1, 8) && !codes.has_scale_for(1, 16));
        let cols = tensor.shape[tensor.shape.len() - 1];
        let whole = Span { row: 0, rows: tensor.elements() / cols, col: 0, cols };
        let (levels, scales) = (codes.levels(whole).unwrap(), codes.scales(whole, 1).unwrap());
        let products =
            levels.iter().zip(scales).map(|(&it, group)| f32::from(it as i8) * group.scale);
        let (reader, mut buffers) = (FloatReader::new(tensor).unwrap(), Default::default());
        let values = reader.read_f32(0..tensor.elements(), &mut buffers).unwrap();
        assert_eq!(Vec::from_iter(products), values);
    }

    #[test]
    fn codes_and_scales_move_with_the_values() {
        let tensor = quantized([2, 6, 32], 0);
        let odd_rows = Transform::Slice { axis: 1, range: 1..6, step: 2 };
        let odd_columns = Transform::Slice { axis: 2, range: 1..6, step: 2 };
        for steps in [
            vec![Transform::Index(1), Transform::rows(2..5)],
            vec![odd_rows],
            vec![Transform::Transpose, odd_columns, Transform::Transpose],
            vec![Transform::Slice { axis: 2, range: 8..32, step: 1 }],
            vec![Transform::transpose_positions(1, [1, 2, 3]), Transform::Reshape(vec![24, 16])],
            vec![Transform::Permute { axis: 2, order: (0..32).rev().collect() }],
        ] {
            assert_codes_give_values(&tensor.transformed(&steps).unwrap());
        }
        let parts = [tensor, quantized([2, 6, 32], 5)];
        assert_codes_give_values(&Tensor::stack(&parts).unwrap());
        for axis in 0..3 {
            assert_codes_give_values(&Tensor::concatenate(&parts, axis).unwrap());
        }
    }

    #[test]
    fn a_step_that_breaks_up_groups_leaves_only_values() {
        let tensor = quantized([2, 6, 32], 0);
        for step in [
            Transform::Slice { axis: 2, range: 4..20, step: 1 },
            Transform::Slice { axis: 2, range: 0..32, step: 2 },
            Transform::transpose_positions(2, [1, 2, 16]),
            Transform::Reshape(vec![32, 12]),
            Transform::Map(Function::Add(1.0)),
        ] {
            assert!(tensor.transformed(&[step]).unwrap().codes().is_none());
        }
        let transposed = tensor.transformed(&[Transform::Transpose]).unwrap();
        assert!(!transposed.codes().unwrap().has_scale_for(1, 1));
    }
}
