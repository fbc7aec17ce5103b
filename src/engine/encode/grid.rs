//! Presents every scheme alike, as a grid of values, so that weights can be rounded outside the
//! kernels that choose their scales.

use super::Chunk;
use super::quantize::TensorEncoder;
use crate::engine::base::error::Result;
use crate::engine::io::Span;
use crate::engine::kernels::blocks::{self, EncodeBlocks};
use crate::engine::kernels::cpu::{CpuKernels, pack_lines};
use crate::engine::kernels::{CodeFormat, Encode, Lane};
use crate::engine::math::Grid;
use crate::engine::recipe::{Action, BlockRecipe, Tiles};
use crate::engine::scheme::{BlockType, FloatType, Group};
use crate::engine::tensor::{FloatReader, Tensor};

pub struct GridEncoder {
    encoding: Encoding,
    pub tiles: Tiles,
    /// Every level in ascending order, and the code of each.
    levels: Vec<f32>,
    codes: Vec<u8>,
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
        let (levels, codes) = levels.into_iter().unzip();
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
                let scale = |block: usize| {
                    let step = encoder.quantizer.step(encoded.scales[block]);
                    let zero_point = encoded.zero_points.get(block).copied().unwrap_or(0);
                    let minimum = encoded.minimums.get(block).copied().unwrap_or(0.0);
                    [step, step * f32::from(zero_point) - minimum]
                };
                let firsts =
                    (0..tiling.rows).map(|row| row / tiling.block_rows * tiling.blocks_per_row());
                let blocks = firsts.flat_map(|first| first..first + tiling.blocks_per_row());
                let scales = blocks.map(scale).collect();
                let chunk = encoder.chunk(encoded, span, true);
                Ok(FittedScales { span, scales, chunk, groups: Vec::new() })
            }
            Encoding::Blocks { kind, search, .. } => {
                let count = span.elements();
                let encoded =
                    lane.encode_blocks(&EncodeBlocks { kind, search, input, count, importance })?;
                let (_, groups) = blocks::unpack(kind, &encoded.bytes);
                let scales = groups.iter().map(|g| [g.d * g.scale, g.dmin * g.min]).collect();
                let mut chunk = Chunk::of_data(encoded.bytes, span, Default::default());
                chunk.measured.scales = encoded.scales;
                Ok(FittedScales { span, scales, chunk, groups })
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
        let codes: Vec<_> = indices.iter().map(|&index| self.codes[usize::from(index)]).collect();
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

    pub fn last_chunk(&self) -> Chunk {
        match &self.encoding {
            Encoding::Scaled(encoder) => encoder.global_scale(),
            Encoding::Blocks { .. } => Chunk::default(),
        }
    }
}
