//! Presents every scheme alike, as a grid of values, so that weights can be rounded outside the
//! kernels that choose their scales.

use super::Chunk;
use super::quantize::TensorEncoder;
use crate::engine::base::error::Result;
use crate::engine::io::{Part, Span, Tiling};
use crate::engine::kernels::blocks::{self, EncodeBlocks};
use crate::engine::kernels::cpu::{CpuKernels, pack_lines, unpack};
use crate::engine::kernels::{CodeFormat, Encode, Encoded, Lane, Quantizer};
use crate::engine::math::Grid;
use crate::engine::recipe::{Action, BlockRecipe, Tiles};
use crate::engine::scheme::{BlockType, FloatType, Group, Levels, ScaleGrid, ScaleType};
use crate::engine::tensor::{FloatReader, Tensor};

pub struct GridEncoder {
    encoding: Encoding,
    pub tiles: Tiles,
    /// Every level in ascending order, and the code of each.
    levels: Vec<f32>,
    codes: [u8; 256],
    /// Whether the tensor keeps a release's codes, and so is not rounded at all.
    is_carried: bool,
}

enum Encoding {
    Scaled(TensorEncoder),
    Blocks { reader: FloatReader, kind: BlockType, search: bool },
}

/// The scales of some rows.
pub struct FittedScales {
    span: Span,
    pub scales: Vec<[f32; 2]>,
    /// All that is stored of the rows, with codes that are still to be replaced.
    chunk: Chunk,
    groups: Vec<Group>,
}

/// Scales an importance to a mean of 1, so that the kernels' sums stay in the range of F32.
pub fn with_unit_mean(importance: &[f32]) -> Vec<f32> {
    let mean = importance.iter().sum::<f32>() / importance.len() as f32;
    importance.iter().map(|share| share / mean).collect()
}

fn scaled_levels(format: CodeFormat) -> Vec<(f32, u8)> {
    let Some(float) = format.value.minifloat() else {
        let (low, high) = format.value.range();
        let origin = if format.minimum { low } else { 0.0 };
        let levels = low as i32..=high as i32;
        return levels
            .map(|level| (level as f32 - origin, (level + format.bias()) as u8))
            .collect();
    };
    let (per_binade, sign) = (1 << float.mantissa_bits, 1 << (format.value.bits() - 1));
    let magnitude = |code: u32| {
        let binade = (code / per_binade).max(1) - 1;
        ((code - binade * per_binade) << binade) as f32 / per_binade as f32 * float.min_normal
    };
    let negative = (1..=float.max_code).rev().map(|code| (-magnitude(code), (code | sign) as u8));
    negative.chain((0..=float.max_code).map(|code| (magnitude(code), code as u8))).collect()
}

fn scaled_fit(
    encoder: &TensorEncoder,
    encoded: Encoded,
    span: Span,
    tiling: Tiling,
) -> FittedScales {
    let scale = |block: usize| {
        let step = encoder.quantizer.step(encoded.scales[block]);
        let zero_point = encoded.zero_points.get(block).copied().unwrap_or(0);
        let minimum = encoded.minimums.get(block).copied().unwrap_or(0.0);
        [step, step * f32::from(zero_point) - minimum]
    };
    let firsts = (0..tiling.rows).map(|row| row / tiling.block_rows * tiling.blocks_per_row());
    let blocks = firsts.flat_map(|first| first..first + tiling.blocks_per_row());
    let scales = blocks.map(scale).collect();
    FittedScales { span, scales, chunk: encoder.chunk(encoded, span, true), groups: Vec::new() }
}

fn block_fit(groups: Vec<Group>, chunk: Chunk, span: Span) -> FittedScales {
    let scales = groups.iter().map(|g| [g.d * g.scale, g.dmin * g.min]).collect();
    FittedScales { span, scales, chunk, groups }
}

/// Multiplies the stored scale of the `group`th group, and rounds it to its type again. It never becomes 0.
///
/// Most factors are too close to 1 to reach the next BF16, and only help in their sum. So the rounding
/// is dithered, which keeps each scale's change on average.
fn rescale(scale: f32, factor: f32, group: usize, grid: ScaleGrid) -> f32 {
    const GOLDEN_RATIO: u32 = 0x9e37_79b9;
    let wanted = scale.abs() * factor;
    let above = grid.round(wanted, true);
    let spacing = grid.round(above.next_up(), true) - above;
    let dither = (group as u32).wrapping_mul(GOLDEN_RATIO) as i32 as f32 / u32::MAX as f32;
    let rounded =
        if above == wanted { above } else { grid.round(wanted + dither * spacing, false) };
    if factor == 1.0 || rounded <= 0.0 { scale } else { rounded.copysign(scale) }
}

/// Looks bytes up in a table that has an entry for each of them.
fn translate(bytes: &[u8], table: &[u8; 256]) -> Vec<u8> {
    bytes.iter().map(|&byte| table[usize::from(byte)]).collect()
}

fn block_levels(kind: BlockType) -> Vec<(f32, u8)> {
    kind.levels().into_iter().map(|level| (level.into(), level as u8)).collect()
}

impl GridEncoder {
    /// [`TensorEncoder::new`] explains `peak`.
    pub fn new(
        tensor: &Tensor,
        action: &Action,
        peak: impl FnOnce() -> Result<f32>,
    ) -> Result<Self> {
        let (levels, tiles, encoding) = match action {
            Action::Quantize(recipe) => {
                let encoder = TensorEncoder::new(tensor, recipe, peak)?;
                (scaled_levels(encoder.quantizer.format), encoder.tiles, Encoding::Scaled(encoder))
            }
            Action::Blocks(recipe) => {
                let BlockRecipe { kind, search, .. } = *recipe;
                let cols = tensor.shape[tensor.shape.len() - 1];
                let rows = tensor.elements() / cols;
                let block_cols = kind.shape().group as u64;
                let encoding = Encoding::Blocks { reader: FloatReader::new(tensor)?, kind, search };
                (block_levels(kind), Tiles { rows, cols, block_rows: 1, block_cols }, encoding)
            }
            _ => return Err(std::io::Error::other("only a quantized tensor has a grid").into()),
        };
        let codes = std::array::from_fn(|index| levels.get(index).map_or(0, |level| level.1));
        let levels = levels.into_iter().map(|level| level.0).collect();
        Ok(Self { encoding, tiles, levels, codes, is_carried: action.is_carried() })
    }

    pub fn reader(&self) -> &FloatReader {
        let (Encoding::Scaled(TensorEncoder { reader, .. }) | Encoding::Blocks { reader, .. }) =
            &self.encoding;
        reader
    }

    pub fn grid(&self, scales: Vec<[f32; 2]>) -> Grid {
        let codebook = match self.encoding {
            Encoding::Blocks { kind, .. } => kind.codebook(),
            Encoding::Scaled(_) => None,
        };
        Grid {
            levels: self.levels.clone(),
            group: self.tiles.block_cols as usize,
            scales,
            codebook,
        }
    }

    /// Rounds the `weights` of one row that `fit` was made for, without error feedback.
    pub fn rounded(&self, fit: FittedScales, weights: &[f32]) -> Vec<f32> {
        let grid = self.grid(fit.scales);
        let scale = |col: usize| grid.scales[col / grid.group];
        match self.encoding {
            _ if self.is_carried => weights.to_vec(),
            Encoding::Blocks { kind, .. } if grid.codebook.is_some() => {
                let (levels, _) = blocks::unpack(kind, &fit.chunk.parts[0].1);
                (0..).zip(levels).map(|(col, level)| scale(col)[0] * f32::from(level)).collect()
            }
            _ => (0..)
                .zip(weights)
                .map(|(col, &weight)| grid.nearest(weight, scale(col)).1)
                .collect(),
        }
    }

    /// The largest magnitude that the global scale covers, if there is one.
    pub fn global_peak(&self) -> Option<f32> {
        match &self.encoding {
            Encoding::Scaled(encoder) => encoder.global_peak,
            Encoding::Blocks { .. } => None,
        }
    }

    /// Chooses scales for the F32 weights in the lane's input, which stand in for the span's own and
    /// are within [`Self::global_peak`]. `importance` has a figure for each of its columns, or none.
    pub fn fit(&self, lane: &mut dyn Lane, span: Span, importance: &[f32]) -> Result<FittedScales> {
        let input = FloatType::F32;
        match self.encoding {
            Encoding::Scaled(ref encoder) => {
                let tiling = span.tiling(self.tiles.block_rows, self.tiles.block_cols);
                let quantizer = &encoder.quantizer;
                let encoded =
                    lane.encode(&Encode { quantizer, input, tiling, preset: None, importance })?;
                Ok(scaled_fit(encoder, encoded, span, tiling))
            }
            Encoding::Blocks { kind, search, .. } => {
                let count = span.elements();
                let encoded =
                    lane.encode_blocks(&EncodeBlocks { kind, search, input, count, importance })?;
                let (_, groups) = blocks::unpack(kind, &encoded.bytes);
                let mut chunk = Chunk::of_data(encoded.bytes, span, Default::default());
                chunk.measured.scales = encoded.scales;
                Ok(block_fit(groups, chunk, span))
            }
        }
    }

    /// Stores the levels that were chosen for whole rows, and measures their error.
    pub fn finish(&self, fit: FittedScales, indices: &[u8]) -> Result<Chunk> {
        const STRIP: usize = 1 << 15;
        let FittedScales { span, scales, mut chunk, groups } = fit;
        let grid = self.grid(scales);
        let cols = span.cols as usize;
        let kernels = CpuKernels::default();
        let mut buffers = Default::default();
        let mut values = Vec::new();
        let height = STRIP.div_ceil(cols);
        chunk.measured.errors = Default::default();
        for (row, strip) in (0..).step_by(height).zip(indices.chunks(height * cols)) {
            values.resize(strip.len(), 0.0);
            grid.decode(row, strip, cols, &mut values);
            let start = span.start(span.cols) + (row * cols) as u64;
            let original =
                self.reader().read_f32(start..start + strip.len() as u64, &mut buffers)?;
            chunk.measured.errors.merge(&kernels.measure(original, &values));
        }
        let codes = translate(indices, &self.codes);
        let stored = &mut chunk.parts[0].1;
        match &self.encoding {
            Encoding::Scaled(encoder) => {
                pack_lines(encoder.quantizer.format.packing, cols, &codes, stored)
            }
            Encoding::Blocks { kind, .. } => {
                *stored = blocks::pack(*kind, bytemuck::cast_slice(&codes), &groups)
            }
        }
        Ok(chunk)
    }

    /// How many neighbours in a row share a scale, if that is fine enough to be tuned by a fraction of
    /// a percent. With 8 bits, the error is too small for that to matter.
    pub fn tunable_group(&self) -> Option<usize> {
        let Tiles { cols, block_rows, block_cols, .. } = self.tiles;
        match &self.encoding {
            _ if self.levels.len() > 64 => None,
            Encoding::Scaled(encoder) => {
                let is_fine = encoder.scale_type.bits() >= 16;
                (is_fine && block_rows == 1 && cols.is_multiple_of(block_cols))
                    .then_some(block_cols as usize)
            }
            Encoding::Blocks { kind, .. } => {
                (kind.shape().levels != Levels::E2m1).then_some(kind.shape().weights)
            }
        }
    }

    /// Undoes [`Self::finish`]. If there are `factors`, each [tunable group](Self::tunable_group) has one,
    /// by which its values are multiplied.
    pub fn reopen(&self, chunk: Chunk, span: Span, factors: &[f32]) -> (FittedScales, Vec<u8>) {
        let part = |wanted| {
            chunk.parts.iter().find(|(part, _)| *part == wanted).map_or(&[][..], |it| &it.1)
        };
        let factor = |group: usize| factors.get(group).copied().unwrap_or(1.0);
        let (fit, codes, mask) = match &self.encoding {
            Encoding::Scaled(encoder) => {
                let Quantizer { format, grid, .. } = encoder.quantizer;
                let tiling = span.tiling(self.tiles.block_rows, self.tiles.block_cols);
                let scales = |kind| {
                    let stored = encoder.scale_type.values_of(part(kind)).into_iter().enumerate();
                    Vec::from_iter(
                        stored.map(|(group, scale)| rescale(scale, factor(group), group, grid)),
                    )
                };
                let (mut codes, mut scratch) = (Vec::with_capacity(span.elements()), Vec::new());
                for line in part(Part::Data).chunks(format.line_bytes(tiling.cols)) {
                    codes.extend_from_slice(
                        &unpack(format.packing.bits, line, &mut scratch)[..tiling.cols],
                    );
                }
                let encoded = Encoded {
                    codes: part(Part::Data).to_vec(),
                    scales: scales(Part::Scales),
                    zero_points: part(Part::ZeroPoints)
                        .iter()
                        .map(|&it| format.integer(it))
                        .collect(),
                    minimums: scales(Part::Minimums),
                    errors: chunk.measured.errors,
                    floored_blocks: chunk.measured.scales.floored,
                    saturated_blocks: chunk.measured.scales.saturated,
                };
                (
                    scaled_fit(encoder, encoded, span, tiling),
                    codes,
                    u8::MAX >> (8 - format.value.bits()),
                )
            }
            Encoding::Blocks { kind, .. } => {
                let (levels, mut groups) = blocks::unpack(*kind, part(Part::Data));
                for (number, group) in groups.iter_mut().enumerate() {
                    let block = number / kind.shape().groups();
                    [group.d, group.dmin] = [group.d, group.dmin]
                        .map(|it| rescale(it, factor(block), block, ScaleType::F16.grid()));
                }
                (block_fit(groups, chunk, span), bytemuck::cast_vec(levels), u8::MAX)
            }
        };
        // Unpacking leaves anything in the bits above a code.
        let known = &self.codes[..self.levels.len()];
        let index = |code: usize| known.iter().position(|known| (known ^ code as u8) & mask == 0);
        (fit, translate(&codes, &std::array::from_fn(|code| index(code).unwrap_or(0) as u8)))
    }

    pub fn last_chunk(&self) -> Chunk {
        match &self.encoding {
            Encoding::Scaled(encoder) => encoder.global_scale(),
            Encoding::Blocks { .. } => Chunk::default(),
        }
    }
}
